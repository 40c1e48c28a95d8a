"""A vector for each token, in pages: what an EAGLE-3 head reads of its target.

The halves of a vector are held as the keys and values of a `KVCache` with one head for each device.
So they are counted, shared and copied as the other pages are.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jax_infer.layers.attention import HEADS
from jax_infer.layers.base import CacheSize
from jax_infer.layers.batch import Batch
from jax_infer.ops.attention.kv_cache import PAGE_SIZE, KVCache
from jax_infer.parallel.tensor_parallel import REPLICATED


def create(size: CacheSize, width: int, dtype: DTypeLike) -> KVCache:
    return KVCache.create(size._pages, size._devices, -(-width // (2 * size._devices)), dtype=dtype)


def write(cache: KVCache, vectors: jax.Array, batch: Batch) -> KVCache:
    _, heads, _, _, half = cache._pages.shape
    padded = jnp.pad(vectors, ((0, 0), (0, heads * 2 * half - vectors.shape[1])))
    halves = jnp.unstack(padded.reshape(len(vectors), heads, 2, half), axis=2)
    in_axes = HEADS, HEADS, HEADS, REPLICATED
    sharded = batch._execution.tp.shard_map(KVCache.write, in_axes=in_axes, out_axes=HEADS)
    written: KVCache = sharded(cache, *halves, _slots(batch))
    return written


def read(cache: KVCache, batch: Batch, width: int) -> jax.Array:
    def gather(pages: jax.Array, slots: jax.Array) -> jax.Array:
        # Whole rows of a 2-D view, which keeps XLA from transposing the cache.
        page, offset = jnp.divmod(jnp.maximum(slots[:, None], 0), PAGE_SIZE)
        rows = (2 * page + jnp.arange(2, dtype=jnp.int32)[None]) * PAGE_SIZE + offset
        halves = pages.reshape(-1, pages.shape[-1])[rows]
        return jnp.where(slots[:, None] < 0, 0, halves.reshape(len(slots), -1))

    sharded = batch._execution.tp.shard_map(gather, in_axes=(HEADS, REPLICATED), out_axes=HEADS)
    vectors: jax.Array = sharded(cache._pages, _slots(batch))
    return vectors[:, :width]


def _slots(batch: Batch) -> Any:
    assert batch._cache_indices is not None
    return batch._cache_indices.slots
