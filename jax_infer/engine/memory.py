"""Dividing the cache's memory between pages of keys and values, and each request's states."""

from typing import NamedTuple, Self

import jax
import numpy as np

from jax_infer.engine.devices import Devices
from jax_infer.engine.traits import layers_of
from jax_infer.models.interface import CacheSize, Model
from jax_infer.ops import KVCache
from jax_infer.ops.checks import integer

_CPU_BYTES = 2**30
_PARTS = 8  # of the memory, one of which the states have to leave to the pages


class Memory(NamedTuple):
    """Bytes on each device, over all the layers. A model may have no pages, or no states."""

    total: int
    page: int
    states: int  # of one request

    @classmethod
    def of(
        cls, model: Model, devices: Devices, state_dtype: np.dtype, kv_cache_bytes: int | None
    ) -> Self:
        page = states = 0
        one = CacheSize(1, 1, state_dtype, devices.split.size)
        for cache in layers_of(jax.eval_shape(lambda: model.create_caches(one))):
            size = sum(array.size * array.dtype.itemsize for array in jax.tree.leaves(cache))
            if isinstance(cache, KVCache):
                page += size // devices.split.size
            else:
                states += size // devices.split.size
        if kv_cache_bytes is None:
            # Half of what is free leaves room for the step's own arrays, and for a trainer.
            stats = devices.local.memory_stats() or {}
            free = stats.get("bytes_limit", 2 * _CPU_BYTES) - stats.get("bytes_in_use", 0)
            kv_cache_bytes = min(devices.poll(max(free // 2, page + states)))
        return cls(integer("kv_cache_bytes", kv_cache_bytes, low=page + states), page, states)

    def rows(self, wanted: int, pages_each: int) -> int:
        """How many requests can have states at once, and leave pages for the longest one."""
        if not self.states:
            return wanted
        kept = max(
            min(self.total // _PARTS, wanted * pages_each * self.page), pages_each * self.page
        )
        return min(max((self.total - kept) // self.states, 1), wanted)

    def pages(self, rows: int, pages_each: int) -> int:
        return min((self.total - rows * self.states) // self.page, rows * pages_each)
