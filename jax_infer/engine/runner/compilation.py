"""Compiling for the engine: counting it, and doing it ahead of time."""

import concurrent.futures
import contextlib
import itertools
import os
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar

import jax

from jax_infer.engine.runner.model_runner import WarmupTask
from jax_infer.progress import Bar

_MOST_THREADS = 8

T = TypeVar("T")


class CompilationMeter:
    def __init__(self) -> None:
        self.compilations, self.seconds = 0, 0.0

    @contextlib.contextmanager
    def watching(self) -> Iterator[set[int]]:
        """If the block compiles, all of its time counts. Add other threads to the set it gets."""
        threads, start, compiled = {threading.get_ident()}, time.perf_counter(), []

        def listen(event: str, duration_secs: float, **_: str | int) -> None:
            if event.endswith("/backend_compile_duration") and threading.get_ident() in threads:
                compiled.append(event)

        jax.monitoring.register_event_duration_secs_listener(listen)
        try:
            yield threads
        finally:
            jax.monitoring.unregister_event_duration_listener(listen)
        if compiled:
            self.compilations += len(compiled)
            self.seconds += time.perf_counter() - start


def warm_up(
    tasks: Sequence[WarmupTask],
    meter: CompilationMeter,
    is_cancelled: Callable[[], bool],
    *,
    progress: bool,
) -> None:
    """Lower the programs here, under the caller's JAX settings, while other threads compile."""

    def unless_cancelled(items: Iterable[T]) -> Iterator[T]:
        return itertools.takewhile(lambda _: not is_cancelled(), items)

    hidden = None if progress else True
    bar = Bar(desc="Warming up", total=len(tasks), unit="program", disable=hidden, leave=False)
    with bar, meter.watching() as threads:
        pool = concurrent.futures.ThreadPoolExecutor(
            min(_MOST_THREADS, os.cpu_count() or 1),
            initializer=lambda: threads.add(threading.get_ident()),
        )
        try:
            jobs = []
            for task in unless_cancelled(tasks):
                jobs.append(pool.submit(task.lower().compile))
                jobs[-1].add_done_callback(lambda _: bar.update())
            for job in unless_cancelled(jobs):
                job.result()
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
        for task in unless_cancelled(tasks):  # a program's first run loads its kernels
            jax.block_until_ready(task.run())
