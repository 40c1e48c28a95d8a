"""Counting what JAX compiles for the engine."""

import contextlib
import threading
import time
from collections.abc import Iterator

import jax

from jax_infer.engine.results import Stats


class CompilationMeter:
    def __init__(self) -> None:
        self.stats = Stats()

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """If the block makes this thread compile, all of its time counts as compilation."""
        thread, start, compiled = threading.get_ident(), time.perf_counter(), 0

        def listen(event: str, duration_secs: float, **_: str | int) -> None:
            nonlocal compiled
            compiled += (
                event.endswith("/backend_compile_duration") and threading.get_ident() == thread
            )

        jax.monitoring.register_event_duration_secs_listener(listen)
        try:
            yield
        finally:
            jax.monitoring.unregister_event_duration_listener(listen)
        if compiled:
            self.stats = Stats(
                compilations=self.stats.compilations + compiled,
                compile_seconds=self.stats.compile_seconds + time.perf_counter() - start,
            )
