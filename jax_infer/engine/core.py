"""An engine's inbox, whose requests and commands its thread handles between steps."""

import collections
import contextlib
import dataclasses
import hashlib
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import CancelledError
from typing import Any

from jax_infer.engine import thread
from jax_infer.engine.batching.sequence import Sequence
from jax_infer.engine.batching.stepper import Stepper
from jax_infer.engine.cache.capacity import Capacity
from jax_infer.engine.events import Events, wait_for_commands
from jax_infer.engine.outputs import Stats
from jax_infer.engine.runner.model_runner import ModelRunner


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
    """Owns the runner and the `Stepper`.

    Only `step` changes those, and only the engine's thread calls it. Every other public method is
    for any thread, and only reads or leaves a message in the inbox. A command returns its `Events`.

    On a mesh of several processes, each one schedules for itself, and all must launch the same
    collectives in the same order, the caller's own included. So there the engine runs in lockstep
    with its caller: it generates only while the caller is blocked, and stops at the step that ends
    the wait, which is the same step in every process.
    """

    def __init__(self, runner: ModelRunner, capacity: Capacity) -> None:
        self.is_lockstep = runner.devices.spans_processes
        self._runner, self._capacity = runner, capacity
        self._stepper = Stepper(runner, capacity)
        self._inbox = collections.deque[_Message]()
        self._thread_is_running = threading.Lock()
        self._jax_settings: thread.JaxSettings = ()  # those of the latest request's caller
        self._is_paused = False  # until a caller submits, waits or updates the weights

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

    def warm_up(self, **options: bool) -> Events:
        return self._post(_Message(EngineCore._warm_up, argument=options))

    def check_weights(self, state: Any) -> Events:
        return self._post(_Message(EngineCore._check_weights, argument=state))

    def update_weights(self, state: Any, version: int) -> Events:
        return self._post(_Message(EngineCore._update_weights, argument=(state, version)))

    def release_cache(self) -> Events:
        return self._post(_Message(EngineCore._release_cache))

    def reset_prefix_cache(self) -> Events:
        return self._post(_Message(EngineCore._reset_prefix_cache))

    @property
    def weight_version(self) -> int:
        return self._stepper.weight_version

    @property
    def load(self) -> int:
        """Roughly, how many sequences are unfinished."""
        queued = (message for message in list(self._inbox) if message.handler is EngineCore._add)
        return len(self._stepper.unfinished) + sum(len(message.sequences) for message in queued)

    def stats(self) -> Stats:
        """A request that was just submitted or cancelled counts as if the engine had seen that."""
        queued = [s for message in list(self._inbox) for s in message.sequences]
        sequences = {*queued, *list(self._stepper.unfinished)}
        live = [s for s in sequences if not (s.is_retired or s.events.has_ended)]
        running = [sequence for sequence in live if sequence.row >= 0]
        used_pages, total_pages = self._stepper.scheduler.cache.usage
        return Stats(
            compilations=self._runner.compiler.compilations,
            compile_seconds=self._runner.compiler.seconds,
            running=len(running),
            waiting=len(live) - len(running),
            used_pages=used_pages if running else 0,  # cancelled requests may still hold some
            total_pages=total_pages,
            **dict(self._stepper.counts),
        )

    def stop(self) -> None:
        """Fail all work, so that nobody waits for a thread that will not run again."""
        error = RuntimeError("the engine has stopped, since Python is exiting")
        for message in list(self._inbox):
            _fail_message(message, error)
        for sequence in list(self._stepper.unfinished):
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
        return bool(self._stepper.unfinished) and not (self._is_paused or self.is_lockstep)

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
        self._stepper.add(message.sequences)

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
            self._stepper.retire(sequence)
        _end_as_cancelled(message.sequences)  # in case Ctrl-C kept `cancel` from doing so

    def _generate_until(self, message: _Message) -> None:
        """Run at least one step, so that polling a request makes progress too."""
        is_ready = message.argument
        while self._stepper.unfinished and not message.is_abandoned():
            self._generate_or_recover()
            if is_ready():
                break
        # A GPU queues the caller's next collective behind the step's. A CPU may interleave the two.
        if self._runner.devices.local.platform == "cpu":
            if self._stepper.in_flight:
                self._generate_or_recover(launch=False)
            self._runner.wait()

    def _warm_up(self, message: _Message) -> None:
        self._runner.weights.check_alive()
        try:
            longest = max((s.length for s in self._stepper.scheduler.running), default=0)
            self._runner.warm_up(longest, message.is_abandoned, **message.argument)
        except BaseException:
            self._stepper.drop_device_state()
            raise

    def _check_weights(self, message: _Message) -> None:
        self._runner.weights.checked(message.argument)

    def _update_weights(self, message: _Message) -> None:
        (state, version), stepper = message.argument, self._stepper
        given = self._runner.weights.checked(state)
        self._finish_with_old_weights()
        self._runner.weights.update(given)
        for sequence in stepper.unfinished:
            sequence.record_weight_version(stepper.weight_version)
        stepper.weight_version = max(version, stepper.weight_version + 1)
        for sequence in stepper.scheduler.running:
            sequence.restarted_at = len(sequence.token_ids)
        stepper.preempt_all()  # all that the caches hold came from the old weights
        self._is_paused = False

    def _finish_with_old_weights(self) -> None:
        """Let the sequences that the last update preempted draw a token, so that none starves."""
        while any(s.restarted_at == len(s.token_ids) for s in self._stepper.unfinished):
            if self._is_paused or not self._runner.weights.are_alive:
                break
            self._generate_or_recover()
            if not (self._stepper.in_flight and self._stepper.in_flight.plan.chunks):
                break  # the others are waiting for room, which could take long
        if self._stepper.in_flight:
            self._generate_or_recover(launch=False)

    def _reset_prefix_cache(self, _: _Message) -> None:
        self._stepper.scheduler.cache.forget_prefixes()

    def _release_cache(self, _: _Message) -> None:
        self._stepper.drop_device_state()
        # A request that nobody is waiting for must not take the memory straight back. The flag
        # is set first, so that a caller who starts to wait during the check clears it.
        self._is_paused = True
        if any(sequence.events.has_waiter for sequence in self._stepper.unfinished):
            self._is_paused = False

    def _generate_or_recover(self, *, launch: bool = True) -> None:
        try:
            with thread.applied(self._jax_settings), self._runner.devices.scope():
                self._stepper.step(launch=launch)
        except BaseException as error:
            self._recover(error)

    def _recover(self, error: BaseException) -> None:
        """Nothing on the device can be trusted after a step has failed."""
        failed: Iterable[Sequence] = self._stepper.unfinished
        try:
            self._runner.weights.check_alive()  # which is too slow to do before every step
        except ValueError as donated:
            # `update_weights` may follow, so only the requests that someone waits for fail now.
            self._is_paused, error = True, donated
            failed = (sequence for sequence in failed if sequence.events.has_waiter)
        failed = list(failed)
        for sequence in failed:
            self._stepper.retire(sequence)
        with contextlib.suppress(Exception):  # a broken device fails again, and `error` says why
            self._stepper.drop_device_state()
        for sequence in failed:
            sequence.events.end(error)


def _fail_message(message: _Message, error: BaseException) -> None:
    for events in (message.events, *(sequence.events for sequence in message.sequences)):
        events.end(error)


def _end_as_cancelled(sequences: list[Sequence]) -> None:
    for sequence in sequences:
        if not sequence.events.has_ended:
            sequence.events.end(CancelledError("the request was cancelled"))
