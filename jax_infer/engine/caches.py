"""The shapes of a model's caches, and how a mesh divides them."""

from typing import Any

import jax

from jax_infer.engine.capacity import Capacity
from jax_infer.engine.devices import Devices
from jax_infer.engine.weights import Weights
from jax_infer.models.interface import CacheSize
from jax_infer.models.mamba import MambaStates
from jax_infer.ops import KVCache

# The axis of heads or channels, counted from the end, since layers may be stacked.
_AXES: dict[type, Any] = {KVCache: KVCache(-4), MambaStates: MambaStates(conv=-1, scan=-3)}  # type: ignore[arg-type]


def cache_types(weights: Weights, devices: Devices, capacity: Capacity) -> Any:
    """The model's pytree of caches, with a `ShapeDtypeStruct` for each array."""
    size = CacheSize(
        capacity.num_pages, capacity.max_num_seqs, capacity.state_dtype, devices.split.size
    )

    def divided(x: Any, axis: int) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=devices.along(axis % x.ndim))

    return jax.tree.map(
        lambda cache: jax.tree.map(divided, cache, _AXES[type(cache)]),
        jax.eval_shape(lambda: weights.model(weights.arrays).create_caches(size)),
        is_leaf=lambda cache: type(cache) in _AXES,
    )
