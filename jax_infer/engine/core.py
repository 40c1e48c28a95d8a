"""The engine's loop: read the inbox, schedule a step, launch it, then collect the step before."""

import collections
import hashlib
import random
import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import CancelledError
from typing import Any, NamedTuple

import jax

from jax_infer.engine import thread
from jax_infer.engine.capacity import Capacity
from jax_infer.engine.events import Events, notify, wait
from jax_infer.engine.outputs import Stats
from jax_infer.engine.runner.compilation import CompilationMeter, warm_up
from jax_infer.engine.runner.model_runner import LaunchedStep, ModelRunner
from jax_infer.engine.runner.step import StepResults
from jax_infer.engine.scheduler import Scheduler, StepPlan
from jax_infer.engine.sequence import Sequence
from jax_infer.sampling import FinishReason
from jax_infer.sampling.params import reseeded

# On a mesh of several processes, reading the inbox takes an all-gather, so it is done less often.
_STEPS_BETWEEN_ALL_GATHERS = 8
_STOP, _LENGTH, _ERROR = (FinishReason[name].value for name in ("STOP", "LENGTH", "ERROR"))


class _Message(NamedTuple):
    """Asks the engine's thread to run `handler(core, message)`."""

    handler: Callable[["EngineCore", "_Message"], None]
    sequences: list[Sequence]
    argument: Any
    events: Events  # which ends once the message has been handled
    jax_settings: thread.JaxSettings


class EngineCore:
    """Owns the scheduler, the runner and the steps in flight.

    Only `step` touches those, and only the engine's thread calls it. Every other public method is
    for any thread, and works by leaving a message in the inbox.
    """

    def __init__(self, runner: ModelRunner, capacity: Capacity, seed: int) -> None:
        self._runner, self._capacity, self._seeds = runner, capacity, random.Random(seed)
        self._inbox = collections.deque[_Message]()
        self._thread_is_running = threading.Lock()
        self._jax_settings: thread.JaxSettings = []  # those of the latest request's caller
        self._scheduler = self._new_scheduler()
        self._unfinished: dict[Sequence, None] = {}
        self._in_flight: LaunchedStep | None = None
        self._is_paused = False  # until a caller submits, waits or updates the weights
        self._meter, self._counts = CompilationMeter(), collections.Counter[str]()

    # For any thread

    def add(self, sequences: list[Sequence]) -> None:
        """They enter together, so how they are scheduled does not depend on any clock."""
        self._post(EngineCore._add, sequences)

    def cancel(self, sequences: list[Sequence]) -> None:
        """Whether or not they have started or finished."""
        spans_processes = self._runner.devices.spans_processes
        if spans_processes or not all(sequence.is_retired for sequence in sequences):
            handled = self._post(EngineCore._cancel, sequences)
            # The caller's next collective must not cross one of these sequences' steps.
            if spans_processes and not isinstance(threading.current_thread(), thread.EngineThread):
                wait(handled.on_end, lambda: handled.has_ended)
        for sequence in sequences:
            if not sequence.events.has_ended:
                sequence.events.end(CancelledError("the request was cancelled"))

    def resume(self) -> None:
        """Callers that are about to wait for a request call this, once they are listening."""
        self._is_paused = False
        if self.has_work:
            self._wake()

    def warm_up(self, *, progress: bool) -> None:
        self._call(EngineCore._warm_up, progress)

    def update_weights(self, state: Any) -> None:
        self._call(EngineCore._update_weights, state)

    def release_cache(self) -> None:
        self._call(EngineCore._release_cache)

    def stats(self) -> Stats:
        """A request that was just submitted or cancelled counts as if the engine had seen that."""
        queued = [s for message in list(self._inbox) for s in message.sequences]
        sequences = {*queued, *list(self._unfinished)}
        live = [s for s in sequences if not (s.is_retired or s.events.has_ended)]
        running = [sequence for sequence in live if sequence.row >= 0]
        has_pages = self._capacity.has_kv_cache
        return Stats(
            compilations=self._meter.compilations,
            compile_seconds=self._meter.seconds,
            running=len(running),
            waiting=len(live) - len(running),
            used_pages=sum(len(sequence.pages) for sequence in running) if has_pages else 0,
            total_pages=self._capacity.num_pages if has_pages else 0,
            **dict(self._counts),
        )

    def _post(
        self, handler: Callable[..., None], sequences: list[Sequence], argument: Any = None
    ) -> Events:
        message = _Message(handler, sequences, argument, Events(), thread.jax_settings())
        if thread.is_exiting.is_set():
            _fail_message(message, RuntimeError("the engine has stopped, since Python is exiting"))
        else:
            self._inbox.append(message)
            self._wake()
        return message.events

    def _call(self, handler: Callable[..., None], argument: Any = None) -> None:
        handled = self._post(handler, [], argument)
        try:
            wait(handled.on_end, lambda: handled.has_ended)
        finally:
            handled.end(CancelledError())  # which counts only if this caller was interrupted
        handled.raise_if_failed()

    def _wake(self) -> None:
        if not self._thread_is_running.locked():
            thread.EngineThread(self, self._thread_is_running).start()

    # For the engine's thread

    @property
    def has_work(self) -> bool:
        return bool(self._inbox) or self._is_generating

    @property
    def _is_generating(self) -> bool:
        return bool(self._unfinished) and not self._is_paused

    def step(self) -> None:
        """Never raises: an error goes to the callers whose work it has ended."""
        try:
            with self._runner.devices.scope():
                self._read_inbox()
                if self._is_generating:
                    with thread.applied(self._jax_settings):
                        self._generate()
        except BaseException as error:
            self._recover(error)

    def _read_inbox(self) -> None:
        count = len(self._inbox)
        if self._runner.devices.spans_processes:
            count = self._messages_all_processes_have(count)
        for _ in range(count):
            message = self._inbox[0]  # it stays there for `stats` until it has been handled
            try:
                if not message.events.has_ended:
                    with thread.applied(message.jax_settings):
                        message.handler(self, message)
            except BaseException as error:
                _fail_message(message, error)
            self._inbox.popleft()
            message.events.end()

    def _messages_all_processes_have(self, count: int) -> int:
        """Each process schedules for itself, so all have to take the same ones at the same step."""
        if self._is_generating and self._counts["steps"] % _STEPS_BETWEEN_ALL_GATHERS:
            return 0
        all_gather = self._runner.devices.all_gather
        messages = [self._inbox[i] for i in range(min(all_gather(count)))]
        digest = hashlib.sha256(repr((self._capacity, self._runner.row_format)).encode())
        for message in messages:
            digest.update(message.handler.__name__.encode())
            for request in (sequence.request for sequence in message.sequences):
                digest.update(request.prompt.tobytes() + repr(request.params).encode())
        if messages and len(set(all_gather(int.from_bytes(digest.digest()[:8])))) > 1:
            error = ValueError(
                "the processes of this mesh differ in their prompts, settings or limits: each has "
                "to make the same calls"
            )
            for message in messages:
                _fail_message(message, error)
        return len(messages)

    def _add(self, message: _Message) -> None:
        self._jax_settings, self._is_paused = message.jax_settings, False
        for sequence in message.sequences:
            # With a seed of its own, a sequence draws the same tokens however it is scheduled.
            if sequence.row_params.seed is None:
                sequence.row_params = reseeded(sequence.row_params, self._seeds.getrandbits(64))
            self._unfinished[sequence] = None
            self._scheduler.add(sequence)

    def _cancel(self, message: _Message) -> None:
        for sequence in message.sequences:
            self._retire(sequence)

    def _warm_up(self, message: _Message) -> None:
        def is_cancelled() -> bool:
            return message.events.has_ended or thread.is_exiting.is_set()

        self._runner.weights.check_alive()
        try:
            tasks = list(self._runner.warmup_tasks())
            warm_up(tasks, self._meter, is_cancelled, progress=message.argument)
        except BaseException:
            self._drop_device_state()
            raise

    def _update_weights(self, message: _Message) -> None:
        self._runner.weights.update(message.argument)
        self._preempt_all()  # what they have in the caches came from the old weights
        self._is_paused = False

    def _release_cache(self, _: _Message) -> None:
        self._drop_device_state()
        # A request that nobody is waiting for must not take the memory straight back. On several
        # processes it has to, since they could not agree on when to go on.
        self._is_paused = not self._runner.devices.spans_processes
        if any(sequence.events.has_listeners for sequence in self._unfinished):
            self._is_paused = False

    def _generate(self) -> None:
        with jax.profiler.TraceAnnotation("schedule"):
            plan = self._scheduler.schedule()
        earlier, self._in_flight = self._in_flight, None
        if plan:
            with jax.profiler.TraceAnnotation("launch"), self._meter.watching():
                self._in_flight = self._runner.launch(plan)
            self._count(plan)
        if earlier:
            with jax.profiler.TraceAnnotation("collect"):
                self._collect(earlier)
        elif not plan:
            raise _disagreement("a request is unfinished, but nothing is scheduled")

    def _collect(self, step: LaunchedStep) -> None:
        results, plan = self._runner.read(step), step.plan
        _check_agreement(plan, results)
        if step.prompt_scores:
            step.prompt_scores.deliver()
        now, tokens, finished = time.perf_counter(), 0, []
        for sequence, row in zip(plan.drawing, plan.rows, strict=True):
            if sequence.is_retired:  # while this step was in flight
                continue
            sequence.append(results, row, now)
            tokens += results.token_ids[row] >= 0
            if sequence.finish_reason:
                finished.append(sequence)
            if sequence.events.on_token:
                notify(sequence.events.on_token)
        self._counts["generated_tokens"] += tokens
        for sequence in finished:
            self._retire(sequence)
            sequence.events.unfinished_outputs -= 1
            if not sequence.events.unfinished_outputs:
                sequence.events.end()

    def _count(self, plan: StepPlan) -> None:
        self._counts["steps"] += 1
        self._counts["preemptions"] += plan.preempted
        self._counts["batch_size"] = plan.size
        for sequence in plan.started:
            if not sequence.has_started:
                self._counts["prompt_tokens"] += len(sequence.request.prompt)
            sequence.has_started = True

    def _recover(self, error: BaseException) -> None:
        """Nothing on the device can be trusted after a step has failed."""
        failed: Iterable[Sequence] = self._unfinished
        try:
            self._runner.weights.check_alive()  # which is too slow to do before every step
        except ValueError as donated:
            # `update_weights` may follow, so only the requests that someone waits for fail now.
            self._is_paused, error = True, donated
            failed = (sequence for sequence in failed if sequence.events.has_listeners)
        else:
            while self._inbox and self._runner.devices.spans_processes:  # its all-gather may fail
                _fail_message(self._inbox.popleft(), error)
        failed = list(failed)
        for sequence in failed:
            self._retire(sequence)
        try:
            self._drop_device_state()
        finally:
            for sequence in failed:
                sequence.events.end(error)

    def _drop_device_state(self) -> None:
        self._preempt_all()
        self._runner.release()

    def _preempt_all(self) -> None:
        """A token that was in flight is drawn again, from the same seed."""
        self._scheduler, self._in_flight = self._new_scheduler(), None
        for sequence in self._unfinished:
            sequence.unschedule()
            self._scheduler.add(sequence)

    def _retire(self, sequence: Sequence) -> None:
        sequence.is_retired = True
        self._scheduler.remove(sequence)
        self._unfinished.pop(sequence, None)
        if not self._unfinished:
            self._in_flight = None

    def _new_scheduler(self) -> Scheduler:
        return Scheduler(
            row_buckets=self._capacity.row_buckets().sizes,
            step_tokens=self._capacity.max_num_batched_tokens,
            pages=self._capacity.num_pages,
            page_size=self._capacity.page_size,
        )


def _fail_message(message: _Message, error: BaseException) -> None:
    for events in (message.events, *(sequence.events for sequence in message.sequences)):
        events.end(error)


def _check_agreement(plan: StepPlan, results: StepResults) -> None:
    """The device and the scheduler each count a sequence's tokens, and must get the same."""
    for sequence, row, length in zip(plan.drawing, plan.rows, plan.lengths, strict=True):
        reason = results.finish_reason[row]
        if sequence.is_retired or reason == _ERROR:
            continue
        if results.token_ids[row] < 0:
            raise _disagreement("a running request got no token")
        if (actual := results.seq_lens[row]) != length + 1:
            raise _disagreement(f"a request should have {length + 1} tokens, and has {actual}")
        if reason != _STOP and (reason == _LENGTH) != (actual == sequence.max_length):
            raise _disagreement(f"they differ on whether a request ends at {actual} tokens")


def _disagreement(fault: str) -> RuntimeError:
    return RuntimeError(
        f"the host and the device disagree ({fault}), so the output cannot be trusted. This is a "
        "fault in jax_infer or below it. The LLM can be used again."
    )
