"""The engine's loop: read the inbox, schedule a step, launch it, then collect the step before."""

import collections
import contextlib
import dataclasses
import hashlib
import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import CancelledError
from typing import Any

import jax

from jax_infer.engine import thread
from jax_infer.engine.cache.capacity import Capacity
from jax_infer.engine.cache.manager import CacheManager
from jax_infer.engine.events import Events, notify, wait_for_commands
from jax_infer.engine.outputs import Stats
from jax_infer.engine.runner.model_runner import LaunchedStep, ModelRunner
from jax_infer.engine.runner.step import StepResults
from jax_infer.engine.scheduler import Scheduler, StepPlan
from jax_infer.engine.sequence import Sequence
from jax_infer.engine.speculative.planner import RoundPlan, RoundPlanner
from jax_infer.ops.attention.kv_cache import PAGE_SIZE
from jax_infer.sampling import FinishReason

_STOP, _LENGTH, _ERROR = (FinishReason[name].value for name in ("STOP", "LENGTH", "ERROR"))


@dataclasses.dataclass(frozen=True)
class _Message:
    """Asks the engine's thread to run `handler(core, message)`, and then to end `events`."""

    handler: Callable[["EngineCore", "_Message"], None]
    sequences: list[Sequence] = dataclasses.field(default_factory=list)
    argument: Any = None
    events: Events = dataclasses.field(default_factory=Events)
    jax_settings: thread.JaxSettings = dataclasses.field(default_factory=thread.jax_settings)

    def is_abandoned(self) -> bool:
        return self.events.has_ended or thread.is_exiting.is_set()


class EngineCore:
    """Owns the scheduler, the runner and the steps in flight.

    Only `step` touches those, and only the engine's thread calls it. Every other public method is
    for any thread, and works by leaving a message in the inbox. A command returns its `Events`.

    On a mesh of several processes, each one schedules for itself, and all must launch the same
    collectives in the same order, the caller's own included. So there the engine runs in lockstep
    with its caller: it generates only while the caller is blocked, and stops at the step that ends
    the wait, which is the same step in every process.
    """

    def __init__(self, runner: ModelRunner, capacity: Capacity) -> None:
        self.is_lockstep = runner.devices.spans_processes
        self.weight_version = 0
        self._runner, self._capacity = runner, capacity
        self._inbox = collections.deque[_Message]()
        self._thread_is_running = threading.Lock()
        self._jax_settings: thread.JaxSettings = ()  # those of the latest request's caller
        self._start_scheduling()
        self._unfinished: dict[Sequence, None] = {}
        self._in_flight: LaunchedStep | None = None
        self._is_paused = False  # until a caller submits, waits or updates the weights
        # Whether calls have overlapped since the engine was last idle. Batching then depends on
        # timing anyway, so the engine may also work around programs that are still compiling.
        self._has_overlap = False
        self._counts = collections.Counter[str]()

    # For any thread

    def add(self, sequences: list[Sequence]) -> None:
        """Queue these in one message, so that how they are batched does not depend on timing."""
        message = _Message(EngineCore._add, sequences)
        if self.is_lockstep:
            self._call(message)
        else:
            self._post(message)

    def cancel(self, sequences: list[Sequence]) -> None:
        """Free these sequences, and wake their callers now. Finished ones keep their results."""
        if not all(sequence.is_retired for sequence in sequences):
            self._post(_Message(EngineCore._cancel, sequences))
        _end_as_cancelled(sequences)

    def resume(self, is_ready: Callable[[], bool]) -> None:
        """A caller is about to wait until `is_ready()`. In lockstep, this blocks until then."""
        if self.is_lockstep:
            self._call(_Message(EngineCore._generate_until, argument=is_ready))
            return
        self._is_paused = False
        if self.has_work:
            self._wake()

    def warm_up(self, *, progress: bool) -> Events:
        return self._post(_Message(EngineCore._warm_up, argument=progress))

    def check_weights(self, state: Any) -> Events:
        return self._post(_Message(EngineCore._check_weights, argument=state))

    def update_weights(self, state: Any, version: int) -> Events:
        return self._post(_Message(EngineCore._update_weights, argument=(state, version)))

    def release_cache(self) -> Events:
        return self._post(_Message(EngineCore._release_cache))

    def reset_prefix_cache(self) -> Events:
        return self._post(_Message(EngineCore._reset_prefix_cache))

    @property
    def load(self) -> int:
        """Roughly, how many sequences are unfinished."""
        queued = (message for message in list(self._inbox) if message.handler is EngineCore._add)
        return len(self._unfinished) + sum(len(message.sequences) for message in queued)

    def stats(self) -> Stats:
        """A request that was just submitted or cancelled counts as if the engine had seen that."""
        queued = [s for message in list(self._inbox) for s in message.sequences]
        sequences = {*queued, *list(self._unfinished)}
        live = [s for s in sequences if not (s.is_retired or s.events.has_ended)]
        running = [sequence for sequence in live if sequence.row >= 0]
        return Stats(
            compilations=self._runner.compiler.compilations,
            compile_seconds=self._runner.compiler.seconds,
            running=len(running),
            waiting=len(live) - len(running),
            used_pages=len({page for sequence in running for page in sequence.pages}),
            total_pages=self._capacity.num_pages,
            **dict(self._counts),
        )

    def stop(self) -> None:
        """Fail all work, so that nobody waits for a thread that will not run again."""
        error = RuntimeError("the engine has stopped, since Python is exiting")
        for message in list(self._inbox):
            _fail_message(message, error)
        for sequence in list(self._unfinished):
            sequence.events.end(error)

    def _post(self, message: _Message) -> Events:
        self._inbox.append(message)
        self._wake()
        return message.events

    def _call(self, message: _Message) -> None:
        wait_for_commands(map(self._post, [message]))

    def _wake(self) -> None:
        if thread.is_exiting.is_set():
            self.stop()
        elif not self._thread_is_running.locked():
            thread.EngineThread(self, self._thread_is_running).start()

    # For the engine's thread

    @property
    def has_work(self) -> bool:
        return bool(self._inbox) or self._is_generating

    @property
    def _is_generating(self) -> bool:
        return bool(self._unfinished) and not (self._is_paused or self.is_lockstep)

    def step(self) -> None:
        """Never raises: an error goes to the callers whose work it has ended."""
        for _ in range(len(self._inbox)):
            self._handle_next_message()
        if self._is_generating:
            self._generate_or_recover()

    def _handle_next_message(self) -> None:
        message = self._inbox[0]  # it stays there for `stats` until it has been handled
        try:
            if not message.events.has_ended:
                with thread.applied(message.jax_settings), self._runner.devices.scope():
                    message.handler(self, message)
        except BaseException as error:
            _fail_message(message, error)
        self._inbox.popleft()
        message.events.end()

    def _add(self, message: _Message) -> None:
        if self.is_lockstep:
            self._check_processes_agree(message.sequences)
        self._jax_settings, self._is_paused = message.jax_settings, False
        self._has_overlap = bool(self._unfinished) and not self.is_lockstep
        if self._rounds and not self._unfinished:  # so that a call is scheduled alike every time
            self._rounds.policy.reset()
        for sequence in message.sequences:
            self._unfinished[sequence] = None
            self._scheduler.add(sequence)

    def _check_processes_agree(self, sequences: list[Sequence]) -> None:
        digest = hashlib.sha256(repr((self._capacity, self._runner.row_format)).encode())
        for request in (sequence.request for sequence in sequences):
            settings = request.params, request.salt, request.fork_position
            digest.update(request.prompt.tobytes() + repr(settings).encode())
        if len(set(self._runner.devices.all_gather(int.from_bytes(digest.digest()[:8])))) > 1:
            raise ValueError(
                "the processes of this mesh differ in their prompts, settings or limits: each has "
                "to make the same calls"
            )

    def _cancel(self, message: _Message) -> None:
        for sequence in message.sequences:
            self._retire(sequence)
        _end_as_cancelled(message.sequences)  # in case Ctrl-C kept `cancel` from doing so

    def _generate_until(self, message: _Message) -> None:
        """Run at least one step, so that polling a request makes progress too."""
        is_ready = message.argument
        while self._unfinished and not message.is_abandoned():
            self._generate_or_recover()
            if is_ready():
                return

    def _warm_up(self, message: _Message) -> None:
        self._runner.weights.check_alive()
        try:
            longest = max((sequence.length for sequence in self._scheduler.running), default=0)
            self._runner.warm_up(longest, message.is_abandoned, progress=message.argument)
        except BaseException:
            self._drop_device_state()
            raise

    def _check_weights(self, message: _Message) -> None:
        self._runner.weights.checked(message.argument)

    def _update_weights(self, message: _Message) -> None:
        state, version = message.argument
        given = self._runner.weights.checked(state)
        self._finish_with_old_weights()
        self._runner.weights.update(given)
        for sequence in self._unfinished:
            sequence.record_weight_version(self.weight_version)
        self.weight_version = max(version, self.weight_version + 1)
        for sequence in self._scheduler.running:
            sequence.restarted_at = len(sequence.token_ids)
        self._preempt_all()  # all that the caches hold came from the old weights
        self._is_paused = False

    def _finish_with_old_weights(self) -> None:
        """Let the sequences that the last update preempted draw a token, so that none starves."""
        while any(s.restarted_at == len(s.token_ids) for s in self._unfinished):
            if self._is_paused or not self._runner.weights.are_alive:
                break
            self._generate_or_recover()
            if not (self._in_flight and self._in_flight.plan.chunks):
                break  # the others are waiting for room, which could take long
        if self._in_flight:
            self._generate_or_recover(launch=False)

    def _reset_prefix_cache(self, _: _Message) -> None:
        self._scheduler.cache.forget_prefixes()

    def _release_cache(self, _: _Message) -> None:
        self._drop_device_state()
        # A request that nobody is waiting for must not take the memory straight back. The flag
        # is set first, so that a caller who starts to wait during the check clears it.
        self._is_paused = True
        if any(sequence.events.has_waiter for sequence in self._unfinished):
            self._is_paused = False

    def _generate_or_recover(self, *, launch: bool = True) -> None:
        try:
            with thread.applied(self._jax_settings), self._runner.devices.scope():
                self._generate(launch)
        except BaseException as error:
            self._recover(error)

    def _generate(self, launch: bool) -> None:
        with jax.profiler.TraceAnnotation("schedule"):
            plan = self._schedule() if launch else None
        earlier, self._in_flight = self._in_flight, None
        if plan:
            with jax.profiler.TraceAnnotation("launch"):
                self._in_flight = self._runner.launch(plan, may_substitute=self._has_overlap)
            self._count(plan)
        if earlier:
            with jax.profiler.TraceAnnotation("collect"):
                self._collect(earlier)
        elif not plan:
            raise _disagreement("a request is unfinished, but nothing is scheduled")
        if self._rounds and isinstance(plan or (earlier and earlier.plan), RoundPlan):
            self._rounds.settle(plan)

    def _schedule(self) -> StepPlan | None:
        if self._rounds:
            in_flight = self._in_flight.plan if self._in_flight else None
            can_run_round = self._runner.prepare_round if self._has_overlap else None
            plan = self._rounds.schedule(in_flight, can_run_round)
            if plan or isinstance(in_flight, RoundPlan):  # a plain step needs exact lengths
                return plan
        can_run = self._runner.prepare_step if self._has_overlap else None
        return self._scheduler.schedule(can_run, self._decode_steps)

    def _decode_steps(self, plan: StepPlan) -> int:
        steps = self._capacity.decode_steps(plan.size, self._scheduler.cache.used_pages)
        return (
            1 if steps > 1 and self._has_overlap and not self._runner.prepare_loop(plan) else steps
        )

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
        self._counts["draft_rounds"] += len(rows)
        self._counts["draft_tokens"] += sum(p.drafts[row] >= 0 for p in positions for row in rows)
        for index, (results, drafts) in enumerate(positions):
            drawing = [sequences[row] for row in rows]
            step = StepPlan(drawing=drawing, rows=rows, lengths=[s.num_known for s in drawing])
            _check_agreement(step, results, 0)
            accepted = [row for row in rows if results.token_ids[row] == drafts[row] >= 0]
            self._counts["accepted_tokens"] += len(accepted)
            if index + 1 < len(positions):
                self._rounds.record(drawing, len(accepted))
            self._append(step, results)
            rows = [row for row in accepted if not sequences[row].is_retired]

    def _append(self, plan: StepPlan, results: StepResults) -> None:
        now, tokens, finished = time.perf_counter(), 0, []
        for sequence, row in zip(plan.drawing, plan.rows, strict=True):
            if sequence.is_retired:  # while this step was in flight
                continue
            sequence.append(results, row, now)
            tokens += results.token_ids[row] >= 0
            if sequence.finish_reason:
                finished.append(sequence)
            if sequence.events.token_listeners:
                notify(sequence.events.token_listeners)
        self._counts["generated_tokens"] += tokens
        for sequence in finished:
            self._retire(sequence)
            sequence.events.unfinished_outputs -= 1
            if not sequence.events.unfinished_outputs:
                sequence.events.end()

    def _count(self, plan: StepPlan) -> None:
        self._counts["steps"] += 1 if isinstance(plan, RoundPlan) else plan.steps
        self._counts["preemptions"] += plan.preempted
        self._counts["batch_size"] = plan.size
        for sequence in plan.started:
            if not sequence.has_started:
                self._counts["prompt_tokens"] += len(sequence.request.prompt)
                self._counts["cached_tokens"] += sequence.num_cached or 0
            sequence.has_started = True

    def _recover(self, error: BaseException) -> None:
        """Nothing on the device can be trusted after a step has failed."""
        failed: Iterable[Sequence] = self._unfinished
        try:
            self._runner.weights.check_alive()  # which is too slow to do before every step
        except ValueError as donated:
            # `update_weights` may follow, so only the requests that someone waits for fail now.
            self._is_paused, error = True, donated
            failed = (sequence for sequence in failed if sequence.events.has_waiter)
        failed = list(failed)
        for sequence in failed:
            self._retire(sequence)
        with contextlib.suppress(Exception):  # a broken device fails again, and `error` says why
            self._drop_device_state()
        for sequence in failed:
            sequence.events.end(error)

    def _drop_device_state(self) -> None:
        self._preempt_all()
        self._runner.release()

    def _preempt_all(self) -> None:
        """A token that was in flight is drawn again, from the same seed."""
        self._start_scheduling()
        self._in_flight = None
        for sequence in self._unfinished:
            sequence.unschedule()
            self._scheduler.add(sequence)

    def _retire(self, sequence: Sequence) -> None:
        sequence.is_retired = True
        sequence.record_weight_version(self.weight_version)
        self._scheduler.remove(sequence)
        self._unfinished.pop(sequence, None)
        if not self._unfinished:
            self._in_flight = None

    def _start_scheduling(self) -> None:
        capacity = self._capacity
        cache = CacheManager(
            pages=capacity.num_pages, state_slots=capacity.num_state_slots, page_size=PAGE_SIZE
        )
        rows, tokens = capacity.row_buckets().sizes, capacity.token_buckets().sizes
        self._scheduler: Scheduler = Scheduler(cache, row_buckets=rows, token_buckets=tokens)
        drafts = capacity.draft_limits
        self._rounds: RoundPlanner | None = (
            RoundPlanner(self._scheduler, drafts) if drafts else None
        )


def _fail_message(message: _Message, error: BaseException) -> None:
    for events in (message.events, *(sequence.events for sequence in message.sequences)):
        events.end(error)


def _end_as_cancelled(sequences: list[Sequence]) -> None:
    for sequence in sequences:
        if not sequence.events.has_ended:
            sequence.events.end(CancelledError("the request was cancelled"))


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
