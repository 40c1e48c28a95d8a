"""One turn of the engine's loop: schedule a step, launch it, then collect the step before."""

import collections
import time

import jax

from jax_infer.engine.batching.scheduler import Scheduler, StepPlan
from jax_infer.engine.batching.sequence import Sequence, any_grammar
from jax_infer.engine.cache.capacity import Capacity
from jax_infer.engine.cache.manager import CacheManager
from jax_infer.engine.events import notify
from jax_infer.engine.runner.model_runner import LaunchedStep, ModelRunner, PausedStep
from jax_infer.engine.runner.step import StepResults
from jax_infer.engine.speculative.inputs import RoundShape
from jax_infer.engine.speculative.planner import RoundPlan, RoundPlanner
from jax_infer.ops.attention.kv_cache import PAGE_SIZE
from jax_infer.sampling import FinishReason
from jax_infer.text.matcher import advance

_STOP, _LENGTH, _ERROR = (FinishReason[name].value for name in ("STOP", "LENGTH", "ERROR"))


class Stepper:
    """Owns the unfinished sequences and the step in flight. Only the engine's thread calls it."""

    def __init__(self, runner: ModelRunner, capacity: Capacity) -> None:
        self.unfinished: dict[Sequence, None] = {}
        self.in_flight: LaunchedStep | None = None
        self.weight_version = 0
        self.counts = collections.Counter[str]()  # by the names of the fields of `Stats`
        self._runner, self._capacity = runner, capacity
        # Whether calls have overlapped since the engine was last idle. Batching then depends on
        # timing anyway, so the engine may also work around programs that are still compiling.
        self._has_overlap = False
        self._start_scheduling()

    def add(self, sequences: list[Sequence]) -> None:
        """Those of one call."""
        self._has_overlap = bool(self.unfinished) and not self._runner.devices.spans_processes
        if self._rounds and not self.unfinished:  # so that a call is scheduled alike every time
            self._rounds.policy.reset()
        for sequence in sequences:
            self.unfinished[sequence] = None
            self.scheduler.add(sequence)

    def step(self, *, launch: bool = True) -> None:
        """Without `launch`, only collect the step in flight."""
        with jax.profiler.TraceAnnotation("schedule"):
            plan = self._schedule() if launch else None
        earlier, self.in_flight = self.in_flight, None
        if plan:
            with jax.profiler.TraceAnnotation("launch"):
                launched = self._runner.launch(plan, may_substitute=self._has_overlap)
            self._count(plan)
        if earlier:
            with jax.profiler.TraceAnnotation("collect"):
                self._collect(earlier)
        elif not plan:
            raise _disagreement("a request is unfinished, but nothing is scheduled")
        if plan and self.unfinished:
            if isinstance(launched, PausedStep):  # its grammars have now got their last tokens
                with jax.profiler.TraceAnnotation("masks"):
                    launched = launched.resume()
            self.in_flight = launched
        if self._rounds and isinstance(plan or (earlier and earlier.plan), RoundPlan):
            self._rounds.settle(plan)

    def drop_device_state(self) -> None:
        self.preempt_all()
        self._runner.release()

    def preempt_all(self) -> None:
        """A token that was in flight is drawn again, from the same seed."""
        self._start_scheduling()
        self.in_flight = None
        for sequence in self.unfinished:
            sequence.unschedule()
            self.scheduler.add(sequence)

    def retire(self, sequence: Sequence) -> None:
        sequence.is_retired = True
        sequence.record_weight_version(self.weight_version)
        self.scheduler.remove(sequence)
        self.unfinished.pop(sequence, None)
        if not self.unfinished:
            self.in_flight = None

    def _schedule(self) -> StepPlan | None:
        if self._rounds:
            in_flight = self.in_flight.plan if self.in_flight else None
            plan = self._rounds.schedule(in_flight, self._can_run if self._has_overlap else None)
            if plan or isinstance(in_flight, RoundPlan):  # a plain step needs exact lengths
                return plan
        can_run = self._runner.prepare_step if self._has_overlap else None
        return self.scheduler.schedule(can_run, self._decode_steps)

    def _can_run(self, shape: RoundShape, longest: int) -> bool:
        return self._runner.prepare_round(shape, longest, any_grammar(self.scheduler.running))

    def _decode_steps(self, plan: StepPlan) -> int:
        if plan.has_grammars:
            return 1
        steps = self._capacity.decode_steps(plan.size, self.scheduler.cache.used_pages)
        is_compiling = steps > 1 and self._has_overlap and not self._runner.prepare_loop(plan)
        return 1 if is_compiling else steps

    def _collect(self, launched: LaunchedStep) -> None:
        if isinstance(launched.plan, RoundPlan):
            self._collect_round(launched)
            return
        for index, results in enumerate(self._runner.read(launched)):
            _check_agreement(launched.plan, results, index)
            if launched.prompt_scores:
                launched.prompt_scores.deliver()
            self._append(launched.plan, results)

    def _collect_round(self, launched: LaunchedStep) -> None:
        """Each position is taken as a step, of the rows whose drafts were right until there."""
        assert self._rounds is not None
        sequences, positions = launched.plan.drawing, self._runner.read_round(launched)
        rows = [row for row, sequence in enumerate(sequences) if not sequence.is_retired]
        self.counts["draft_rounds"] += len(rows)
        self.counts["draft_tokens"] += sum(p.drafts[row] >= 0 for p in positions for row in rows)
        for index, (results, drafts) in enumerate(positions):
            drawing = [sequences[row] for row in rows]
            step = StepPlan(drawing=drawing, rows=rows, lengths=[s.num_known for s in drawing])
            _check_agreement(step, results, 0)
            accepted = [row for row in rows if results.token_ids[row] == drafts[row] >= 0]
            self.counts["accepted_tokens"] += len(accepted)
            if index + 1 < len(positions):
                self._rounds.record(drawing, len(accepted))
            self._append(step, results)
            rows = [row for row in accepted if not sequences[row].is_retired]

    def _append(self, plan: StepPlan, results: StepResults) -> None:
        now, tokens, finished = time.perf_counter(), 0, []
        if plan.has_grammars:
            _advance_grammars(plan, results)
        for sequence, row in zip(plan.drawing, plan.rows, strict=True):
            if sequence.is_retired:  # while this step was in flight
                continue
            sequence.append(results, row, now)
            tokens += results.token_ids[row] >= 0
            if sequence.finish_reason:
                finished.append(sequence)
            if sequence.events.token_listeners:
                notify(sequence.events.token_listeners)
        self.counts["generated_tokens"] += tokens
        for sequence in finished:
            self.retire(sequence)
            sequence.events.unfinished_outputs -= 1
            if not sequence.events.unfinished_outputs:
                sequence.events.end()

    def _count(self, plan: StepPlan) -> None:
        self.counts["steps"] += 1 if isinstance(plan, RoundPlan) else plan.steps
        self.counts["preemptions"] += plan.preempted
        self.counts["batch_size"] = plan.size
        for sequence in plan.started:
            if not sequence.has_started:
                self.counts["prompt_tokens"] += len(sequence.request.prompt)
                self.counts["cached_tokens"] += sequence.num_cached or 0
            sequence.has_started = True

    def _start_scheduling(self) -> None:
        capacity = self._capacity
        cache = CacheManager(
            pages=capacity.num_pages,
            state_slots=capacity.num_state_slots,
            page_size=PAGE_SIZE,
            windows=capacity.windows,
            adapter_slots=capacity.adapter_slots,
        )
        rows, tokens = capacity.row_buckets().sizes, capacity.token_buckets().sizes
        self.scheduler: Scheduler = Scheduler(cache, row_buckets=rows, token_buckets=tokens)
        drafts = capacity.draft_limits
        self._rounds: RoundPlanner | None = RoundPlanner(self.scheduler, drafts) if drafts else None


def _advance_grammars(plan: StepPlan, results: StepResults) -> None:
    drawn = zip(plan.drawing, (results.token_ids[row] for row in plan.rows), strict=True)
    advance(
        [(s.matcher, token) for s, token in drawn if s.matcher and token >= 0 and not s.is_retired]
    )


def _check_agreement(plan: StepPlan, results: StepResults, step: int) -> None:
    """The device and the scheduler each count a sequence's tokens, and must get the same."""
    for sequence, row, length in zip(plan.drawing, plan.rows, plan.lengths, strict=True):
        reason = results.finish_reason[row]
        if sequence.is_retired or reason == _ERROR:
            continue
        if results.token_ids[row] < 0:
            raise _disagreement("a running request got no token")
        if (actual := results.seq_lens[row]) != (expected := length + step + 1):
            raise _disagreement(f"a request should have {expected} tokens, and has {actual}")
        if reason != _STOP and (reason == _LENGTH) != (actual == sequence.max_length):
            raise _disagreement(f"they differ on whether a request ends at {actual} tokens")


def _disagreement(fault: str) -> RuntimeError:
    return RuntimeError(
        f"the host and the device disagree ({fault}), so the output cannot be trusted. This is a "
        "fault in jax_infer or below it. The LLM can be used again."
    )
