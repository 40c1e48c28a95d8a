"""The engine's thread. It exists only while there is work, and it never keeps an engine alive."""

import atexit
import contextlib
import threading
import weakref
from collections.abc import Iterator
from typing import Any, Protocol, TypeAlias

import jax

# Settings that JAX keeps for each thread, when they are set by a `with` block.
_JAX_SETTINGS: tuple[Any, ...] = (
    jax.default_matmul_precision,
    jax.default_device,
    jax.enable_x64,
    jax.numpy_dtype_promotion,
    jax.numpy_rank_promotion,
    jax.default_prng_impl,
    jax.threefry_partitionable,
    jax.debug_nans,
    jax.debug_infs,
    jax.log_compiles,
    jax.explain_cache_misses,
)
JaxSettings: TypeAlias = tuple[tuple[Any, Any], ...]

is_exiting = threading.Event()


def jax_settings() -> JaxSettings:
    """Each setting, with its value in the calling thread."""
    return tuple((setting, setting.value) for setting in _JAX_SETTINGS)


@contextlib.contextmanager
def applied(settings: JaxSettings) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for setting, value in settings:
            if setting.value != value:
                stack.enter_context(setting(value))
        yield


class Engine(Protocol):
    @property
    def has_work(self) -> bool: ...

    def step(self) -> None: ...

    def stop(self) -> None: ...


class JoinedThread(threading.Thread):
    """It has to end soon after `is_exiting` is set, and Python waits for that before it exits."""

    def __init__(self, **options: Any) -> None:
        super().__init__(daemon=True, **options)


class EngineThread(JoinedThread):
    """Steps an engine until it has no work, or has been dropped.

    Callers take no lock: they start a thread whenever none seems to be running. If two start, the
    one that does not get `running` ends at once.
    """

    def __init__(self, engine: Engine, running: "threading.Lock") -> None:
        super().__init__(name="jax_infer engine")
        self._engine, self._running = weakref.ref(engine), running

    def run(self) -> None:
        # Work that arrives just before the lock is released starts no thread, so look again after.
        while self._has_work() and self._running.acquire(blocking=False):
            try:
                while self._has_work():
                    self._step()
            finally:
                self._running.release()
        if is_exiting.is_set() and (engine := self._engine()) is not None:
            engine.stop()

    def _has_work(self) -> bool:
        engine = self._engine()
        return engine is not None and engine.has_work and not is_exiting.is_set()

    def _step(self) -> None:
        if (engine := self._engine()) is not None:
            engine.step()


@atexit.register
def _finish_current_steps() -> None:
    """Python crashes if it shuts down while another thread is inside XLA."""
    is_exiting.set()
    for thread in threading.enumerate():
        if isinstance(thread, JoinedThread) and thread.is_alive():
            thread.join()
