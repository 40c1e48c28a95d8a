"""Attention for a packed batch that mixes prefills, chunks of prefills and decodes."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Float, Int

from jax_infer.ops.attention.kv_cache import PAGE_SIZE, KVCache, is_fp8
from jax_infer.ops.attention.paged_attention import (
    _paged_attention,
    attend_to_pages,
    check_pages,
    checked,
)
from jax_infer.ops.attention.softmax import attention_spec, checked_sinks, group_size
from jax_infer.ops.batch.packing import checked_lengths, spans
from jax_infer.ops.checks import Arguments
from jax_infer.ops.implementation import Choice, Implementation, choose, run
from jax_infer.ops.sharding import whole_on_each_device
from pallas_kernels.attention import ragged_paged_attention as kernel
from pallas_kernels.attention.ragged_paged_attention import RaggedBatch
from pallas_kernels.attention.spec import AttentionSpec
from pallas_kernels.attention.specialised_attention import specialised_attention
from pallas_kernels.common.chip import Chip

kernel_limit = kernel.limit

_QUERIES = 128  # in a tile
_TILES_AT_A_TIME = 16


def ragged_paged_attention(
    q: Float[ArrayLike, "tokens heads head_dim"],
    cache: KVCache,
    page_table: Int[ArrayLike, "batch max_pages"],
    seq_lens: Int[ArrayLike, "batch"],
    query_lens: Int[ArrayLike, "batch"],
    *,
    scale: float | None = None,
    sliding_window: int | None = None,
    logits_soft_cap: float | None = None,
    sinks: Float[ArrayLike, "heads"] | None = None,
    implementation: Implementation | None = None,
) -> Float[Array, "tokens heads head_dim"]:
    """Causal attention of each row's last `query_lens` tokens over its first `seq_lens`.

    `q` holds the rows' queries one after another, and then padding, which gives zeros. Their own
    keys and values have to be in the cache already. No row affects another, even with NaN.
    In a `jax.Array`, lengths and pages are clamped as in `paged_attention`, and `query_lens` is cut
    where `q` ends. The keywords are as there too.

    >>> v = jnp.array([1.0, 3.0, 8.0]).reshape(3, 1, 1)
    >>> cache = KVCache.create(1, 1, 1, dtype=jnp.float32).write(0 * v, v, [0, 1, 2])
    >>> ragged_paged_attention(v, cache, [[0]], seq_lens=[3], query_lens=[2]).ravel()
    Array([2., 4., 0.], dtype=float32)
    """
    check = Arguments()
    q, pages, table, seq_lens = checked(check, q, "tokens", cache, page_table, seq_lens)
    check.nonempty("q", "tokens")
    check.nonempty("page_table", "batch")
    counts = checked_lengths(check, "query_lens", query_lens, "batch", "tokens", len(q))
    on_host = isinstance(counts, np.ndarray) and isinstance(seq_lens, np.ndarray)
    if on_host and (longer := counts > seq_lens).any():
        raise ValueError(
            f"query_lens must be at most seq_lens, got {counts[longer][0]} "
            f"and {seq_lens[longer][0]}"
        )
    limit = kernel_limit(
        q.shape[2], group_size(q.shape[1], pages.shape[1]), q.dtype, is_fp8(pages.dtype)
    )
    choice = choose("ragged_paged_attention", implementation, limit=limit)
    spec = attention_spec(q.shape[2], scale, sliding_window, logits_soft_cap)
    check_pages(table, seq_lens, counts if spec.sliding_window else 0, spec)
    arrays = q, table, seq_lens, counts, pages, checked_sinks(check, sinks, pages.shape[1])
    return _ragged_paged_attention(*arrays, spec=spec, choice=choice)


@functools.partial(jax.jit, static_argnames=("spec", "choice"))
@whole_on_each_device
def _ragged_paged_attention(
    q: jax.Array,
    table: jax.Array,
    seq_lens: jax.Array,
    counts: jax.Array,
    pages: jax.Array,
    sinks: jax.Array | None,
    *,
    spec: AttentionSpec,
    choice: Choice,
) -> jax.Array:
    tokens, _, head_dim = q.shape
    seq_lens = jnp.clip(seq_lens, 0, table.shape[1] * PAGE_SIZE)
    starts, counts = spans(counts, tokens)
    # A lone query would waste most of a tile, so it takes the decode path. With one row that is at
    # most one tile, which is not worth compiling the path for.
    single = (counts == 1) & (len(counts) > 1)
    sequences = RaggedBatch(starts, jnp.where(single, 0, counts), seq_lens, table)
    grouped = q.reshape(tokens, pages.shape[1], -1, head_dim)
    xla, pallas = (functools.partial(f, spec=spec) for f in (_xla, _kernel))
    out = run(choice, xla, pallas, (), (grouped, sequences, pages, sinks)).reshape(q.shape)
    if len(counts) == 1:
        return out

    first, lengths = q.at[starts].get(mode="clip"), jnp.where(single, seq_lens, 0)
    decoded = _paged_attention(first, table, lengths, pages, sinks, spec=spec, choice=choice)
    return out.at[jnp.where(single, starts, tokens)].set(decoded, mode="drop")


def _kernel(
    q: jax.Array, sequences: RaggedBatch, pages: Any, sinks: Any, **options: Any
) -> jax.Array:
    specialises = Chip.current().specialises_warps(options["interpret"]) and not is_fp8(pages.dtype)
    attend = specialised_attention if specialises else kernel.ragged_paged_attention
    return attend(q, sequences, pages, sinks, **options)


def _xla(q: jax.Array, sequences: RaggedBatch, *shared: Any, spec: AttentionSpec) -> jax.Array:
    """Each sequence's queries are cut into tiles, which a loop handles one by one."""
    queries = min(_QUERIES, len(q))
    at_a_time = min(_TILES_AT_A_TIME, len(q) // queries)
    tiles = (sequences.queries + queries - 1) // queries
    ends = jnp.cumsum(tiles, dtype=jnp.int32)

    def attend(index: jax.Array, out: jax.Array) -> jax.Array:
        tile = index * at_a_time + jnp.arange(at_a_time, dtype=jnp.int32)
        owner = jnp.searchsorted(ends[:-1], tile, side="right", method="compare_all")
        start, count, length = (x[owner, None] for x in sequences[:3])
        offset = (tile - (ends - tiles)[owner])[:, None] * queries
        offset += jnp.arange(queries, dtype=jnp.int32)[None]
        place = jnp.where(offset < count, start + offset, len(q))
        visible = jnp.where(offset < count, length - count + offset + 1, 0)
        own = jnp.moveaxis(q.at[place].get(mode="clip"), 1, 3)
        result = attend_to_pages(own, sequences.page_table[owner], visible, *shared, spec=spec)
        return out.at[place].set(jnp.moveaxis(result, 3, 1), mode="drop")

    rounds = (ends[-1] + at_a_time - 1) // at_a_time
    return lax.fori_loop(jnp.int32(0), rounds, attend, jnp.zeros_like(q))
