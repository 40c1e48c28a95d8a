"""Decode attention: one new token a sequence, over that sequence's pages of a cache."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Float, Int

from jax_infer.ops.attention.kv_cache import PAGE_SIZE, KVCache, is_fp8, read_pages
from jax_infer.ops.attention.softmax import (
    Chunk,
    attend_in_chunks,
    attention_spec,
    checked_sinks,
    group_size,
)
from jax_infer.ops.checks import Arguments, flag, refuse
from jax_infer.ops.implementation import Choice, Implementation, choose, run
from pallas_kernels.attention import paged_attention as kernel
from pallas_kernels.attention.bundled_attention import bundled_attention, can_bundle
from pallas_kernels.attention.spec import AttentionSpec

kernel_limit = kernel.limit

_PAGES_AT_A_TIME = 4


def paged_attention(
    q: Float[ArrayLike, "batch heads head_dim"],
    cache: KVCache,
    page_table: Int[ArrayLike, "batch max_pages"],
    seq_lens: Int[ArrayLike, "batch"],
    *,
    scale: float | None = None,
    sliding_window: int | None = None,
    logits_soft_cap: float | None = None,
    sinks: Float[ArrayLike, "heads"] | None = None,
    shared_prefixes: bool = False,
    implementation: Implementation | None = None,
) -> Float[Array, "batch heads head_dim"]:
    """`softmax(scale * q . k) @ v` over the first `seq_lens` tokens of each row's pages.

    A row of length 0 gives zeros, and what lies past a row's length has no effect, even if it is
    NaN. Pages and lengths in a `jax.Array` are not checked, but clamped to the cache and the table.

    Args:
        scale: By default, `head_dim ** -0.5`. All the keywords but `sinks` are static.
        sliding_window: A query sees only so many keys, its own included. Pages that lie wholly
            before those are not read, and may be -1 in the table.
        logits_soft_cap: Scaled scores become `cap * tanh(score / cap)`.
        sinks: For each head, one more score in the softmax, which has no value to go with it.
        shared_prefixes: Set it if many rows start with the same pages. The kernel then looks for
            such rows, and reads those pages once for several of them. The result is the same.

    >>> cache = KVCache.create(2, 1, 2, dtype=jnp.float32)
    >>> v = jnp.array([[[1.0, 2.0]], [[3.0, 4.0]]])
    >>> cache = cache.write(jnp.zeros_like(v), v, [cache.page_size, cache.page_size + 1])
    >>> paged_attention(jnp.ones((1, 1, 2)), cache, [[1]], [2])
    Array([[[2., 3.]]], dtype=float32)
    """
    check = Arguments()
    q, pages, table, seq_lens = checked(check, q, "batch", cache, page_table, seq_lens)
    limit = kernel_limit(
        q.shape[2], group_size(q.shape[1], pages.shape[1]), q.dtype, is_fp8(pages.dtype)
    )
    choice = choose("paged_attention", implementation, limit=limit)
    spec = attention_spec(q.shape[2], scale, sliding_window, logits_soft_cap)
    check_pages(table, seq_lens, 1, spec)
    sinks = checked_sinks(check, sinks, pages.shape[1])
    shared_prefixes = flag("shared_prefixes", shared_prefixes)
    return _paged_attention(
        q, table, seq_lens, pages, sinks, spec=spec, choice=choice, shared_prefixes=shared_prefixes
    )


def gains_from_shared_prefixes(rows: int, cache: KVCache, devices: int) -> bool:
    """Whether so many rows can be bundled, with the cache's KV heads divided among `devices`."""
    *_, kv_heads, _, _, head_dim = cache._pages.shape
    return cache._scales is None and can_bundle(
        (rows, kv_heads // devices, 1, head_dim), cache._pages.dtype
    )


def checked(
    check: Arguments, q: Any, q_axis: str, cache: Any, page_table: Any, seq_lens: Any
) -> tuple[Any, Any, Any, Any]:
    """Check the arguments. Returns the queries, the cache's pages, the table and the lengths."""
    if not isinstance(cache, KVCache):
        raise refuse("cache", "a KVCache", cache)
    pages = cache._stored
    num_pages, _, _, page_size, check.sizes["head_dim"] = pages.shape
    q = check.array("q", q, f"{q_axis} heads head_dim", cache._dtypes)
    table = check.indices("page_table", page_table, "batch max_pages", low=-1, high=num_pages - 1)
    check.nonempty("page_table", "max_pages")
    seq_lens = check.indices("seq_lens", seq_lens, "batch", low=0, high=table.shape[1] * page_size)
    return q, pages, table, seq_lens


def check_pages(table: Any, seq_lens: Any, query_lens: Any, spec: AttentionSpec) -> None:
    """If they are on the host, that the table has each page that some query sees."""
    if any(isinstance(x, jax.Array) for x in (table, seq_lens, query_lens)):
        return
    starts = np.arange(table.shape[1]) * PAGE_SIZE
    needed = starts < seq_lens[:, None]
    if spec.sliding_window:
        needed &= starts + PAGE_SIZE > (seq_lens - query_lens + 1 - spec.sliding_window)[:, None]
    for row, column in np.argwhere(needed & (table < 0))[:1]:
        raise ValueError(
            f"page_table[{row}, {column}] must be a page, for a row of {seq_lens[row]} tokens, "
            "got -1"
        )


@functools.partial(jax.jit, static_argnames=("spec", "choice", "shared_prefixes"))
def _paged_attention(
    q: jax.Array,
    table: jax.Array,
    seq_lens: jax.Array,
    pages: jax.Array,
    sinks: jax.Array | None,
    *,
    spec: AttentionSpec,
    choice: Choice,
    shared_prefixes: bool = False,
) -> jax.Array:
    (batch, heads, head_dim), kv_heads = q.shape, pages.shape[1]
    grouped = q.reshape(batch, kv_heads, heads // kv_heads, head_dim)
    may_bundle = (
        shared_prefixes and sinks is None and not (spec.sliding_window or is_fp8(pages.dtype))
    )
    on_gpu = _bundled_if_possible if may_bundle else kernel.paged_attention
    xla, pallas = (functools.partial(f, spec=spec) for f in (_xla, on_gpu))
    return run(choice, xla, pallas, (grouped, table, seq_lens), (pages, sinks)).reshape(q.shape)


def _bundled_if_possible(q: jax.Array, *arrays: jax.Array, **options: Any) -> jax.Array:
    """Chosen here because a mesh or `vmap` changes the batch size that the kernel gets."""
    if can_bundle(q.shape, q.dtype):
        return bundled_attention(q, *arrays[:-1], **options)  # without the sinks, which are None
    return kernel.paged_attention(q, *arrays, **options)


def _xla(
    q: jax.Array, table: jax.Array, seq_lens: jax.Array, *shared: Any, spec: AttentionSpec
) -> jax.Array:
    out = attend_to_pages(q[:, :, :, None], table, seq_lens[:, None], *shared, spec=spec)
    return out[:, :, :, 0]


def attend_to_pages(
    q: Float[Array, "batch kv_heads group queries head_dim"],
    table: Int[Array, "batch max_pages"],
    visible: Int[Array, "batch queries"],
    pages: jax.Array,
    sinks: jax.Array | None,
    *,
    spec: AttentionSpec,
) -> Float[Array, "batch kv_heads group queries head_dim"]:
    """Each query over the first `visible` tokens of its row, a few pages at a time."""
    step = min(_PAGES_AT_A_TIME, table.shape[1])
    tokens = step * PAGE_SIZE
    visible = jnp.minimum(visible, table.shape[1] * PAGE_SIZE)
    if window := spec.sliding_window:
        table, visible = _from_the_window_on(table, visible, window)
    table = jnp.pad(jnp.clip(table, 0, pages.shape[0] - 1), ((0, 0), (0, -table.shape[1] % step)))

    def read(index: jax.Array) -> Chunk:
        ids = lax.dynamic_slice_in_dim(table, index * step, step, axis=1)
        k, v = (lax.collapse(x.swapaxes(1, 2), 2, 4) for x in read_pages(pages, ids, q.dtype))
        key = index * tokens + jnp.arange(tokens, dtype=jnp.int32)
        # The page's previous owner may have left a NaN here, and 0 * NaN is NaN.
        live = key[None] < visible.max(axis=1, keepdims=True)
        v, is_seen = jnp.where(live[:, None, :, None], v, 0), key[None, None] < visible[:, :, None]
        if window:
            is_seen &= key[None, None] >= visible[:, :, None] - window
        return k, v, is_seen

    chunks = (visible.max(initial=0) + tokens - 1) // tokens
    return attend_in_chunks(q, chunks, read, spec, sinks)[0]


def _from_the_window_on(
    table: jax.Array, visible: jax.Array, window: int
) -> tuple[jax.Array, jax.Array]:
    """As if each row began with the first page that its first query sees."""
    skipped = jnp.maximum(visible[:, :1] - window, 0) // PAGE_SIZE
    columns = skipped + jnp.arange(table.shape[1], dtype=jnp.int32)[None]
    return jnp.take_along_axis(table, columns, 1, mode="clip"), visible - skipped * PAGE_SIZE
