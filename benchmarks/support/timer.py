"""Device time, from a profiler trace. A wall clock would mostly see the host's dispatch."""

import dataclasses
import functools
import math
import statistics
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

import jax
import jax.numpy as jnp

_FLUSH_BYTES = 256 * 2**20  # five times an H100's L2 cache
_ATTEMPTS = 3


@dataclasses.dataclass(frozen=True)
class Launch:
    name: str
    microseconds: float
    start: float = 0  # in µs
    program: str = ""  # the jitted function that it belongs to, if any


@dataclasses.dataclass(frozen=True)
class Timing:
    """How long a call's kernels and copies run: the median over calls, and the mean."""

    microseconds: float
    mean_microseconds: float
    launches: int


def trace(work: Callable[[], object]) -> list[Launch]:
    """Every kernel and copy that `work` runs on the GPU, whichever library launches it."""
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder, profiler_options=options):
            jax.block_until_ready(work())
        profile = jax.profiler.ProfileData.from_file(str(next(Path(folder).rglob("*.xplane.pb"))))
    events = [
        Launch(
            event.name,
            event.duration_ns / 1e3,
            event.start_ns / 1e3,
            dict(event.stats).get("hlo_module", ""),
        )
        for plane in profile.planes
        if plane.name.startswith("/device:GPU")
        for line in plane.lines
        if line.name.startswith("Stream")
        for event in line.events
    ]
    return sorted(events, key=lambda launch: launch.start)


def device_time(call: Callable[[], object], *, cold: bool = False, calls: int = 20) -> Timing:
    """Time `call`, which returns JAX arrays or waits for its work. `cold` empties L2 each time."""
    flush, flush_launches = _flusher() if cold else (lambda: None, 0)

    def repeat() -> None:
        for _ in range(calls):
            jax.block_until_ready(flush())
            jax.block_until_ready(call())

    jax.block_until_ready(call())
    for _ in range(_ATTEMPTS):  # a trace now and then loses an event
        if timing := per_call(trace(repeat), calls, skip=flush_launches):
            return timing
    raise RuntimeError("the trace shows no GPU work, or not the same launches for every call")


def per_call(launches: Sequence[Launch], calls: int, *, skip: int) -> Timing | None:
    """Split a trace into equal calls, less the first `skip` launches of each."""
    each, rest = divmod(len(launches), calls)
    if rest or each <= skip:
        return None
    totals = [_busy(launches[at + skip : at + each]) for at in range(0, len(launches), each)]
    return Timing(statistics.median(totals), statistics.mean(totals), each - skip)


def _busy(launches: Sequence[Launch]) -> float:
    """A kernel can start while the one before it runs, and wait. That time counts once."""
    total, until = 0.0, -math.inf
    for launch in launches:
        end = launch.start + launch.microseconds
        total += max(end - max(launch.start, until), 0)
        until = max(until, end)
    return total


@functools.cache
def _flusher() -> tuple[Callable[[], object], int]:
    flush = functools.partial(jax.jit(jnp.max), jnp.ones(_FLUSH_BYTES // 4, jnp.float32))
    jax.block_until_ready(flush())
    return flush, len(trace(flush))
