"""Compiling the engine's programs, several at a time and while others run."""

import collections
import concurrent.futures
import contextlib
import functools
import os
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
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
    lock: "threading.Lock"

    def take(self) -> bool:
        """True for only the first caller, who then has to run it or drop it."""
        return self.lock.acquire(blocking=False)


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
        for key in keys:
            if (key, thread.jax_settings()) not in self._jobs:
                self._queue.append(job := self._new_job(key))
                try:
                    thread.JoinedThread(target=self._work, name="jax_infer compiler").start()
                except RuntimeError:  # no thread can be started, so `get` will do the work
                    if job.take():
                        del self._jobs[job[:2]]

    def is_ready(self, key: ProgramKey) -> bool:
        """Whether `get` would return, or raise, at once."""
        job = self._jobs.get((key, thread.jax_settings()))
        return job is not None and job.result.done()

    def get(self, key: ProgramKey) -> Callable[..., Any]:
        """The compiled program. After an error, the next call tries again."""
        entry = key, thread.jax_settings()
        if entry not in self._ready:
            job = self._jobs.get(entry) or self._new_job(key)
            with self._waiting():
                # A step is waiting, so this goes ahead of whatever is in the background.
                if job.take():
                    self._run(job, contextlib.nullcontext())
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
            job = self._jobs.get((key, thread.jax_settings()))
            while job and not (job.result.done() or is_cancelled()):
                with self._waiting():
                    concurrent.futures.wait([job.result], _POLL_SECONDS)
            if is_cancelled():
                for job in filter(_Job.take, list(self._jobs.values())):
                    del self._jobs[job[:2]]
                return
            yield key

    @contextlib.contextmanager
    def _waiting(self) -> Iterator[None]:
        start = time.perf_counter()
        try:
            yield
        finally:
            self.seconds += time.perf_counter() - start

    def _new_job(self, key: ProgramKey) -> _Job:
        job = _Job(key, thread.jax_settings(), concurrent.futures.Future(), threading.Lock())
        self._jobs[key, job.settings] = job
        return job

    def _work(self) -> None:
        with self._threads, contextlib.suppress(IndexError):  # which ends the loop
            while True:
                if (job := self._queue.popleft()).take():
                    self._run(job, self._lowering)

    def _run(self, job: _Job, lock: AbstractContextManager[Any]) -> None:
        make = functools.partial(self._compile, job.key, lock)
        try:
            with thread.applied(job.settings), self._programs.devices.scope():
                if self._store is None:
                    job.result.set_result(make())
                else:
                    name = job.key, self._programs.argument_types(job.key)
                    job.result.set_result(self._store.load_or_make(name, make))
        except BaseException as error:
            job.result.set_exception(error)

    def _compile(
        self,
        key: ProgramKey,
        lock: AbstractContextManager[Any],
        options: dict[str, Any] | None = None,
    ) -> jax.stages.Compiled:
        with lock:
            if thread.is_exiting.is_set():
                raise RuntimeError("the engine has stopped, since Python is exiting")
            lowered = self._programs.trace(key).lower()
        return lowered.compile(options)
