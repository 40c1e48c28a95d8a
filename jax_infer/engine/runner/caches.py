"""A model's caches on the device: their shapes, and copies of pages or states within them."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_infer.engine.cache.capacity import Capacity
from jax_infer.engine.runner.weights import Weights
from jax_infer.layers.base import CacheSize
from jax_infer.layers.batch import WindowKVCache
from jax_infer.layers.recurrent.mixer import RecurrentStates
from jax_infer.ops import KVCache
from jax_infer.parallel.devices import Devices

# Each takes scratch memory, and states are large.
COPIES_AT_A_TIME = {KVCache: 32, WindowKVCache: 32, RecurrentStates: 8}

# For each of a cache's arrays. Axes are counted from the end, since layers may be stacked. A KV
# cache has a second array only in FP8.
_HEAD_AXES = {KVCache: [-4, -3], WindowKVCache: [-4, -3], RecurrentStates: [-1, -3]}
_BLOCK_AXES = {KVCache: [-5, -4], WindowKVCache: [-5, -4], RecurrentStates: [-3, -4]}


def kind_of(cache: KVCache | RecurrentStates) -> type:
    return type(cache) if isinstance(cache, KVCache) else RecurrentStates


def cache_types(weights: Weights, devices: Devices, capacity: Capacity) -> Any:
    """The model's pytree of caches, with a `ShapeDtypeStruct` for each array."""
    size = CacheSize(
        capacity.num_pages,
        capacity.num_state_slots,
        capacity.state_dtype,
        devices.tp.size,
        _kv_dtype=capacity.kv_dtype,
    )
    if windows := capacity.windows:
        size = size._with_windows(windows.window, pages=windows.pages)

    def sharded(x: Any, axis: int) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=devices.along(axis % x.ndim))

    return jax.tree.map(
        lambda cache: _with_axes(sharded, cache, _HEAD_AXES),
        jax.eval_shape(lambda: weights.model().create_caches(size)),
        is_leaf=_is_cache,
    )


def copy_blocks(kind: type, caches: Any, pairs: jax.Array) -> Any:
    """Copy pages or state slots, in every layer whose cache is of this kind.

    Each pair is a source and a destination, which is -1 for padding.
    """

    def copy(x: jax.Array, axis: int) -> jax.Array:
        # Along any axis but the first, XLA would transpose the whole cache to scatter into it.
        flat = lax.collapse(x, 0, x.ndim + axis + 1)
        firsts = jnp.arange(0, len(flat), x.shape[axis], dtype=jnp.int32)[:, None]
        sources, destinations = pairs[None, :, 0], pairs[None, :, 1]
        destinations = jnp.where(destinations < 0, len(flat), firsts + destinations)
        # If it fused the read with the write, XLA could not work in place.
        blocks = lax.optimization_barrier(flat.at[(firsts + sources).ravel()].get(mode="clip"))
        return flat.at[destinations.ravel()].set(blocks, mode="drop").reshape(x.shape)

    def in_layer(cache: Any) -> Any:
        return _with_axes(copy, cache, _BLOCK_AXES) if kind_of(cache) is kind else cache

    return jax.tree.map(in_layer, caches, is_leaf=_is_cache)


def padded_pairs(kind: type, pairs: list[tuple[int, int]]) -> np.ndarray:
    return np.array(pairs + [(0, -1)] * (COPIES_AT_A_TIME[kind] - len(pairs)), np.int32)


def _is_cache(node: Any) -> bool:
    return isinstance(node, KVCache | RecurrentStates)


def _with_axes(function: Callable[[Any, int], Any], cache: Any, axes: dict[type, list[int]]) -> Any:
    arrays, tree = jax.tree.flatten(cache)
    return jax.tree.unflatten(tree, map(function, arrays, axes[kind_of(cache)]))
