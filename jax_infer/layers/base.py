"""What the engine can ask of this library's layers, wherever they lie in a model."""

import dataclasses
from collections.abc import Iterable
from typing import NamedTuple

import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from jax_infer.parallel.layout import Shardable


@dataclasses.dataclass(frozen=True)
class CacheSize:
    """How large the engine wants its caches. A model passes it on to its layers' `create_cache`."""

    _pages: int
    _slots: int
    _state_dtype: DTypeLike = jnp.float32
    _devices: int = 1
    # A layer whose sliding window is at most so long has this other number of pages.
    _longest_window: int = 0
    _window_pages: int = 0
    _kv_dtype: DTypeLike | None = None  # in place of each layer's own

    def _with_windows(self, longest: int, *, pages: int) -> "CacheSize":
        return dataclasses.replace(self, _longest_window=longest, _window_pages=pages)


class Buffer(nnx.Variable):
    """A tensor of a checkpoint that is no parameter, so that no optimiser touches it."""


class Kernel(NamedTuple):
    """An op with a kernel that a layer calls."""

    op: str
    limit: str | None  # why the kernel cannot take the layer's shapes, if it cannot
    is_per_layer: bool = False  # whether the layer itself then takes XLA, so that others need not


class Layer(Shardable):
    def _kernels(self, has_fp8_cache: bool) -> Iterable[Kernel]:
        return ()

    def _matrices(self) -> Iterable[str]:
        """Its parameters that may be quantised."""
        return ()
