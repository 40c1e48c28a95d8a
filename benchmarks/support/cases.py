"""Workloads with several ways to run them. Every result is checked before it is timed."""

import dataclasses
import functools
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch

from benchmarks.support.timer import device_time
from jax_infer.ops.implementation import Implementation

Call = Callable[[], Any]

VOCAB, HISTORY = 151_936, 512
IMPLEMENTATIONS: tuple[Implementation, ...] = ("pallas", "xla")

_ONE_AT_A_TIME = threading.Lock()  # FlashInfer's workspaces are shared


@dataclasses.dataclass(frozen=True)
class Case:
    """Some cells of one column of a table. `is_right` judges each variant's first result."""

    table: str
    size: int
    is_right: Callable[[Any], bool]
    variants: dict[str, Call]
    cold: bool = True  # whether to time it with an empty L2 as well

    def check(self) -> None:
        for variant, call in self.variants.items():
            if not self.is_right(call()):
                raise AssertionError(f"{self.table} at {self.size} is wrong with {variant}")

    def time(self) -> Iterator[dict[str, Any]]:
        for variant, call in self.variants.items():
            warm = device_time(call)
            row = {
                "table": self.table,
                "variant": variant,
                "size": self.size,
                "warm_us": round(warm.microseconds, 2),
                "warm_mean_us": round(warm.mean_microseconds, 2),
                "launches": warm.launches,
            }
            if self.cold:
                row["cold_us"] = round(device_time(call, cold=True).microseconds, 2)
            print(*row.values(), sep=" | ", flush=True)
            yield row


def check_and_time(cases: Iterable[Case]) -> list[dict[str, Any]]:
    rows: list[dict[str, Any]] = []
    for case in cases:
        case.check()
        rows += case.time()
    return rows


def close_to(expected: Any, tolerance: float = 1e-5) -> Callable[[Any], bool]:
    def is_right(actual: Any) -> bool:
        pairs = zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True)
        return all(np.allclose(on_host(x), on_host(y), tolerance, tolerance) for x, y in pairs)

    return is_right


def on_host(x: Any) -> np.ndarray:
    return np.asarray(x.float().cpu() if isinstance(x, torch.Tensor) else x).astype(np.float32)


def normal(seed: int, *shape: int, dtype: Any = jnp.float32) -> jax.Array:
    return jax.random.normal(jax.random.key(seed), shape, dtype)


def histories(batch: int) -> np.ndarray:
    return np.random.default_rng(0).integers(0, VOCAB, (batch, HISTORY), np.int32)


@functools.cache
def jitted(function: Callable[..., Any], name: Implementation, *donated: int) -> Any:
    return jax.jit(functools.partial(function, implementation=name), donate_argnums=donated)


def both(table: str, size: int, op: Callable[..., Any], *args: Any, tolerance: float) -> Case:
    """The kernel beside XLA, whose result it has to give."""
    variants: dict[str, Call] = {
        n: functools.partial(jitted(op, n), *args) for n in IMPLEMENTATIONS
    }
    return Case(table, size, close_to(variants["xla"](), tolerance), variants)


def donating(step: Callable[..., Any], first: Any, *rest: Any) -> Call:
    """A call that feeds each result back to a `step` that donates its first argument."""
    held = [jax.tree.map(jnp.copy, first)]

    def call() -> Any:
        held[0] = step(held[0], *rest)
        return held[0]

    return call


def in_torch(function: Callable[..., Any], *tensors: Any) -> Call:
    def call() -> Any:
        with _ONE_AT_A_TIME:
            result = function(*tensors)
            torch.cuda.synchronize()
        return result

    return call
