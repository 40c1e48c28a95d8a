"""Running a model with its caches in a loop of your own, such as a `lax.scan`, without `LLM`."""

import dataclasses
from typing import Any, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float32, Int, Int32

from jax_infer.layers.base import CacheSize
from jax_infer.layers.batch import ExecutionConfig, cached_batch
from jax_infer.models.interface import Model
from jax_infer.ops.attention.kv_cache import pages_for
from jax_infer.ops.checks import Arguments, integer, refuse


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class DecodeCache:
    """A pytree with a model's KV cache and recurrent states, for a fixed number of rows.

    Attributes:
        lengths: How many tokens each row has been given.
    """

    lengths: Int32[Array, "batch"]
    _layers: Any
    _max_len: int = dataclasses.field(metadata={"static": True})

    @classmethod
    def create(cls, model: Model, *, batch_size: int, max_len: int) -> Self:
        """Empty rows, each with room for `max_len` tokens."""
        rows = integer("batch_size", batch_size, low=1)
        max_len = integer("max_len", max_len, low=1, high=model.max_positions)
        layers = model.create_caches(CacheSize(rows * pages_for(max_len), rows))
        return cls(jnp.zeros(rows, jnp.int32), layers, max_len)


def next_logits(
    model: Model, token_ids: Int[ArrayLike, "batch *tokens"], cache: DecodeCache
) -> tuple[Float32[Array, "batch vocab"], DecodeCache]:
    """Add tokens to each row, and give the logits that follow its last one. Call it under `jit`.

    `token_ids` is `[batch, tokens]` to prefill, or `[batch]` to decode. An id of -1 is skipped, so
    this takes `BatchState.token_ids` and `SampleOutput.token_ids` as they are. A row gets NaN
    logits if it is given no token, or more than its `max_len` holds.
    """
    if not isinstance(cache, DecodeCache):
        raise refuse("cache", "a DecodeCache", cache)
    rows = len(cache.lengths)
    axes = "batch" if jnp.ndim(jnp.asarray(token_ids)) == 1 else "batch tokens"
    ids = jnp.asarray(
        (check := Arguments(batch=rows)).indices("token_ids", token_ids, axes, low=-1)
    )
    check.nonempty("token_ids", axes.split()[-1])
    counts = (ids.reshape(rows, -1) >= 0).sum(axis=1, dtype=jnp.int32)
    lengths = cache.lengths + counts
    runs = (counts > 0) & (lengths <= cache._max_len)
    counts, query_lens = jnp.where(runs, counts, 0), None
    if ids.ndim == 2:  # pack the rows' tokens end to end
        is_kept = ((ids >= 0) & runs[:, None]).ravel()
        ids, query_lens = ids.ravel()[jnp.argsort(~is_kept, stable=True)], counts

    row = jnp.arange(rows, dtype=jnp.int32)
    pages = jnp.arange(rows * pages_for(cache._max_len), dtype=jnp.int32).reshape(rows, -1)
    seq_lens, state_slots = jnp.where(runs, lengths, 0), jnp.where(runs, row, -1)
    batch = cached_batch(ids, query_lens, seq_lens, pages, state_slots, ExecutionConfig())
    hidden, layers = model(batch, cache._layers)
    last = hidden if query_lens is None else hidden[jnp.cumsum(counts) - 1]
    logits = jnp.where(runs[:, None], model.logits(last).astype(jnp.float32), jnp.nan)
    return logits, DecodeCache(lengths, layers, cache._max_len)
