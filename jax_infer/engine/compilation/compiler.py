"""Compiling the engine's programs, several at a time and while others run."""

import collections
import concurrent.futures
import contextlib
import functools
import os
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import jax

from jax_infer.engine import thread
from jax_infer.engine.compilation.store import ProgramStore
from jax_infer.engine.runner.programs import ProgramKey, Programs

_MOST_THREADS = 8
_POLL_SECONDS = 0.1


class _Job(NamedTuple):
    key: ProgramKey
    settings: thread.JaxSettings
    result: concurrent.futures.Future[Any]


class Compiler:
    """Holds each program once it is compiled. Only the engine's thread calls it.

    A program belongs to the JAX settings that it was asked for under, as with `jax.jit`.
    """

    def __init__(self, programs: Programs, store: ProgramStore | None) -> None:
        self.compilations = 0  # of those that the engine has waited for or used
        self.seconds = 0.0  # that it has waited
        self._programs, self._store = programs, store
        self._jobs: dict[tuple[ProgramKey, thread.JaxSettings], _Job] = {}
        self._ready: dict[tuple[ProgramKey, thread.JaxSettings], Any] = {}
        self._queue = collections.deque[_Job]()
        self._threads = threading.Semaphore(min(_MOST_THREADS, (os.cpu_count() or 1) + 1))
        # Lowering is Python, so two at a time would only make both late. Compiling is not.
        self._lowering = threading.Lock()

    def start(self, keys: Iterable[ProgramKey]) -> None:
        """Have these compiled in the background, in this order."""
        settings = thread.jax_settings()
        for key in keys:
            if (key, settings) not in self._jobs:
                self._jobs[key, settings] = job = _Job(key, settings, concurrent.futures.Future())
                self._queue.append(job)
                thread.JoinedThread(target=self._work, name="jax_infer compiler").start()

    def is_ready(self, key: ProgramKey) -> bool:
        """Whether `get` would return, or raise, at once."""
        job = self._jobs.get((key, thread.jax_settings()))
        return job is not None and job.result.done()

    def get(self, key: ProgramKey) -> Callable[..., Any]:
        """The compiled program. After an error, the next call tries again."""
        entry = key, thread.jax_settings()
        if entry not in self._ready:
            self.start([key])
            with self._waiting():
                if error := self._jobs[entry].result.exception():
                    del self._jobs[entry]
                    raise error
            self._ready[entry] = self._jobs[entry].result.result()
            self.compilations += 1
        return self._ready[entry]

    def as_ready(
        self, keys: list[ProgramKey], is_cancelled: Callable[[], bool]
    ) -> Iterator[ProgramKey]:
        """Compile them all, and yield each in turn. Cancelling drops those that have not begun."""
        self.start(keys)
        for key in keys:
            result = self._jobs[key, thread.jax_settings()].result
            while not (result.done() or is_cancelled()):
                with self._waiting():
                    concurrent.futures.wait([result], _POLL_SECONDS)
            if is_cancelled():
                with contextlib.suppress(IndexError):
                    while True:
                        del self._jobs[self._queue.pop()[:2]]
                return
            yield key

    @contextlib.contextmanager
    def _waiting(self) -> Iterator[None]:
        start = time.perf_counter()
        try:
            yield
        finally:
            self.seconds += time.perf_counter() - start

    def _work(self) -> None:
        with self._threads:
            try:
                job = self._queue.popleft()
            except IndexError:  # it was dropped
                return
            try:
                with thread.applied(job.settings), self._programs.devices.scope():
                    job.result.set_result(self._make(job.key))
            except BaseException as error:
                job.result.set_exception(error)

    def _make(self, key: ProgramKey) -> jax.stages.Compiled:
        if self._store is None:
            return self._compile(key)
        name = key, self._programs.argument_types(key)
        return self._store.load_or_make(name, functools.partial(self._compile, key))

    def _compile(
        self, key: ProgramKey, options: dict[str, Any] | None = None
    ) -> jax.stages.Compiled:
        with self._lowering:
            if thread.is_exiting.is_set():
                raise RuntimeError("the engine has stopped, since Python is exiting")
            lowered = self._programs.trace(key).lower()
        return lowered.compile(options)
