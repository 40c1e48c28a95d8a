"""The engine's loop: schedule a step, launch it, then read the one before.

There is no background thread. Whichever caller is waiting takes the next turn, for all requests.
"""

import collections
import contextlib
import queue
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import jax

from jax_infer.engine.capacity import Capacity
from jax_infer.engine.generation import Caller, Generation
from jax_infer.engine.outputs import Stats
from jax_infer.engine.runner.compilation import CompilationMeter, warm_up
from jax_infer.engine.runner.model_runner import Launched, ModelRunner
from jax_infer.engine.runner.step import StepResults
from jax_infer.engine.scheduler import Scheduler, StepPlan
from jax_infer.sampling import FinishReason

_PATIENCE_SECONDS = 0.005  # until a waiting thread looks whether it has to take the turns
_STOP, _LENGTH, _ERROR = (
    FinishReason.STOP.value,
    FinishReason.LENGTH.value,
    FinishReason.ERROR.value,
)


class Loop:
    def __init__(self, runner: ModelRunner, capacity: Capacity) -> None:
        self._runner, self._capacity = runner, capacity
        self._meter, self._counts = CompilationMeter(), collections.Counter[str]()
        # Arrivals and cancellations. These need no lock, as the garbage collector may cancel.
        self._inbox = collections.deque[Sequence[Generation]]()
        self._turn = threading.Lock()
        self._unfinished: dict[Generation, None] = {}
        self._scheduler = self._new_scheduler()
        self._in_flight: Launched | None = None
        self._scheduler_is_sound = self._runner_is_sound = True

    @contextlib.contextmanager
    def serving(self, generations: Sequence[Generation]) -> Iterator[None]:
        """Queue the generations for `advance`, and cancel what is left of them at the end."""
        try:
            self._inbox.append(generations)
            yield
        finally:
            self.cancel(generations)

    def cancel(self, generations: Sequence[Generation]) -> None:
        """From any thread, and whether or not they have started or finished."""
        for generation in generations:
            generation.over = True
        self._inbox.append(generations)
        self._tidy()

    def advance(self, caller: Caller) -> None:
        """Take a turn, or if another thread is taking one, wait a little for news."""
        if self._turn.locked():
            with contextlib.suppress(queue.Empty):
                caller.news.get(timeout=_PATIENCE_SECONDS)
            return
        with self._turn, self._runner.devices.scope():
            self._begin()
            with jax.profiler.TraceAnnotation("schedule"):
                step = self._scheduler.schedule()
            with jax.profiler.TraceAnnotation("launch"), self._meter.watching():
                launched = self._launch(step) if step else None
            earlier, self._in_flight = self._in_flight, launched
            if launched:
                self._count(launched)
            if earlier:
                with jax.profiler.TraceAnnotation("collect"):
                    out = self._runner.read(earlier)
                    if fault := _disagreement(earlier.step, out):
                        return self._fail([*earlier.step.drawing, *self._scheduler.running], fault)
                    self._collect(earlier, out)
            elif not launched and self._unfinished:
                return self._fail(
                    self._unfinished, "a request is unfinished, but nothing is scheduled"
                )
            self._scheduler_is_sound = self._runner_is_sound = True

    def warm_up(self, *, progress: bool) -> None:
        with self._turn, self._runner.devices.scope():
            self._runner.weights.check_alive()
            self._begin()
            warm_up(list(self._runner.warmup_tasks()), self._meter, progress=progress)
            self._scheduler_is_sound = self._runner_is_sound = True

    def update_weights(self, state: Any) -> None:
        with self._turn, self._runner.devices.scope():
            arrays = self._runner.weights.updated(state)
            # What the running requests have in the caches came from the old weights.
            self._scheduler_is_sound = False
            self._runner.weights.arrays = arrays

    def release_cache(self) -> None:
        with self._turn:
            self._scheduler_is_sound = self._runner_is_sound = False
            self._runner.release()

    def stats(self) -> Stats:
        self._tidy()
        pages = self._capacity.num_pages if self._capacity.has_kv_cache else 0
        return Stats(
            compilations=self._meter.compilations,
            compile_seconds=self._meter.seconds,
            running=len(self._scheduler.running),
            waiting=len(self._scheduler.waiting),
            used_pages=pages and pages - len(self._scheduler.free_pages),
            total_pages=pages,
            **self._counts,
        )

    def _launch(self, step: StepPlan[Generation]) -> Launched:
        try:
            return self._runner.launch(step)
        except (RuntimeError, ValueError):
            self._runner.weights.check_alive()  # which is too slow to do before every step
            raise

    def _begin(self) -> None:
        """An exception can come at any line, so nothing counts as sound until the turn ends."""
        self._read_inbox()
        if not self._runner_is_sound:
            self._runner.reset()
        self._scheduler_is_sound = self._runner_is_sound = False

    def _tidy(self) -> None:
        if not self._turn.locked():
            with self._turn:
                self._read_inbox()

    def _read_inbox(self) -> None:
        sound, self._scheduler_is_sound = self._scheduler_is_sound, False
        if not sound:
            self._start_over()
        while self._inbox:
            for generation in self._inbox[0]:
                if generation.over:
                    self._retire(generation)
                else:
                    self._unfinished[generation] = None
                    self._scheduler.add(generation)
            self._inbox.popleft()
        if not self._unfinished:
            self._in_flight = None
        self._scheduler_is_sound = True

    def _start_over(self) -> None:
        """Treat every request as preempted. A lost token is drawn again, from the same seed."""
        self._scheduler, self._in_flight = self._new_scheduler(), None
        for generation in list(self._unfinished):
            generation.restart()
            if generation.over or generation.finish_reason:
                self._retire(generation)
            else:
                self._scheduler.add(generation)

    def _fail(self, generations: Iterable[Generation], fault: str) -> None:
        """Nothing on the device can be trusted now, so the turn ends without counting as sound."""
        for generation in generations:
            if not generation.over:
                generation.fault = fault
                generation.over = True

    def _collect(self, launched: Launched, out: StepResults) -> None:
        if launched.scores:
            launched.scores.deliver()
        step, now, tokens = launched.step, time.perf_counter(), 0
        for generation, row, length in zip(step.drawing, step.rows, step.lengths, strict=True):
            if generation.over:  # it may have ended while this step was in flight
                continue
            generation.add(out, row, now)
            tokens += out.token_ids[row] >= 0
            caller = generation.caller
            caller.settled += generation.end - length if generation.finish_reason else 1
            if generation.finish_reason:
                self._retire(generation)
            if caller.news.empty():
                caller.news.put(None)
        self._counts["generated_tokens"] += tokens

    def _count(self, launched: Launched) -> None:
        step = launched.step
        self._counts["steps"] += 1
        self._counts["preemptions"] += step.preempted
        self._counts["batch_size"] = step.size
        for generation in step.started:
            self._counts["prompt_tokens"] += 0 if generation.started else len(generation.prompt)
            generation.started = True

    def _retire(self, generation: Generation) -> None:
        generation.over = True
        self._scheduler.remove(generation)
        self._unfinished.pop(generation, None)

    def _new_scheduler(self) -> Scheduler[Generation]:
        return Scheduler(
            sizes=self._capacity.row_buckets().sizes,
            step_tokens=self._capacity.max_num_batched_tokens,
            pages=self._capacity.num_pages,
            page_size=self._capacity.page_size,
        )


def _disagreement(step: StepPlan[Generation], out: StepResults) -> str | None:
    """How a step's results contradict the scheduler's count of tokens, if they do."""
    for generation, row, length in zip(step.drawing, step.rows, step.lengths, strict=True):
        reason = out.finish_reason[row]
        if generation.over or reason == _ERROR:
            continue
        if out.token_ids[row] < 0:
            return "a running request got no token"
        if out.seq_lens[row] != length + 1:
            return f"a request should have {length + 1} tokens, and has {out.seq_lens[row]}"
        if reason != _STOP and (reason == _LENGTH) != (length + 1 == generation.end):
            return f"they differ on whether a request ends at {length + 1} tokens"
    return None
