"""Decode attention: one new token a sequence, over that sequence's pages of a cache."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Float, Int

from jax_infer.ops.attention.kv_cache import PAGE_SIZE, KVCache
from jax_infer.ops.attention.softmax import Chunk, attend_in_chunks, attention_spec, group_size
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
    shared_prefixes: bool = False,
    implementation: Implementation | None = None,
) -> Float[Array, "batch heads head_dim"]:
    """`softmax(scale * q . k) @ v` over the first `seq_lens` tokens of each row's pages.

    `scale` is static, and `head_dim ** -0.5` by default. A row of length 0 gives zeros, and what
    lies past a row's length has no effect, even if it is NaN. Pages and lengths in a `jax.Array`
    are not checked, but clamped to the cache and the table.

    Set `shared_prefixes`, also static, if many rows start with the same pages. The kernel then
    looks for such rows, and reads those pages once for several of them. The result is the same.

    >>> cache = KVCache.create(2, 1, 2, dtype=jnp.float32)
    >>> v = jnp.array([[[1.0, 2.0]], [[3.0, 4.0]]])
    >>> cache = cache.write(jnp.zeros_like(v), v, [cache.page_size, cache.page_size + 1])
    >>> paged_attention(jnp.ones((1, 1, 2)), cache, [[1]], [2])
    Array([[[2., 3.]]], dtype=float32)
    """
    check = Arguments()
    q, pages, table, seq_lens = checked(check, q, "batch", cache, page_table, seq_lens)
    limit = kernel_limit(q.shape[2], group_size(q.shape[1], pages.shape[1]))
    choice = choose("paged_attention", implementation, limit=limit)
    spec = attention_spec(scale, q.shape[2])
    shared_prefixes = flag("shared_prefixes", shared_prefixes)
    return _paged_attention(
        q, table, seq_lens, pages, spec=spec, choice=choice, shared_prefixes=shared_prefixes
    )


def gains_from_shared_prefixes(rows: int, cache: KVCache, devices: int) -> bool:
    """Whether so many rows can be bundled, with the cache's KV heads divided among `devices`."""
    return can_bundle((rows, cache._pages.shape[-4] // devices, 1), cache._pages.dtype)


def checked(
    check: Arguments, q: Any, q_axis: str, cache: Any, page_table: Any, seq_lens: Any
) -> tuple[Any, jax.Array, Any, Any]:
    """Check the arguments. Returns the queries, the cache's pages, the table and the lengths."""
    if not isinstance(cache, KVCache):
        raise refuse("cache", "a KVCache", cache)
    pages = cache._pages
    num_pages, _, _, page_size, check.sizes["head_dim"] = pages.shape
    q = check.array("q", q, f"{q_axis} heads head_dim", [pages.dtype])
    table = check.indices("page_table", page_table, "batch max_pages", low=-1, high=num_pages - 1)
    check.nonempty("page_table", "max_pages")
    seq_lens = check.indices("seq_lens", seq_lens, "batch", low=0, high=table.shape[1] * page_size)
    if isinstance(table, np.ndarray) and isinstance(seq_lens, np.ndarray):
        needed = np.arange(table.shape[1]) * page_size < seq_lens[:, None]
        for row, column in np.argwhere(needed & (table < 0))[:1]:
            raise ValueError(
                f"page_table[{row}, {column}] must be a page, for a row of {seq_lens[row]} tokens, "
                "got -1"
            )
    return q, pages, table, seq_lens


@functools.partial(jax.jit, static_argnames=("spec", "choice", "shared_prefixes"))
def _paged_attention(
    q: jax.Array,
    table: jax.Array,
    seq_lens: jax.Array,
    pages: jax.Array,
    *,
    spec: AttentionSpec,
    choice: Choice,
    shared_prefixes: bool = False,
) -> jax.Array:
    (batch, heads, head_dim), kv_heads = q.shape, pages.shape[1]
    grouped = q.reshape(batch, kv_heads, heads // kv_heads, head_dim)
    on_gpu = _bundled_if_possible if shared_prefixes else kernel.paged_attention
    xla, pallas = (functools.partial(f, spec=spec) for f in (_xla, on_gpu))
    return run(choice, xla, pallas, (grouped, table, seq_lens), (pages,)).reshape(q.shape)


def _bundled_if_possible(q: jax.Array, *arrays: jax.Array, **options: Any) -> jax.Array:
    """Chosen here because a mesh or `vmap` changes the batch size that the kernel gets."""
    attend = bundled_attention if can_bundle(q.shape, q.dtype) else kernel.paged_attention
    return attend(q, *arrays, **options)


def _xla(
    q: jax.Array, table: jax.Array, seq_lens: jax.Array, pages: jax.Array, *, spec: AttentionSpec
) -> jax.Array:
    return attend_to_pages(q[:, :, :, None], table, seq_lens[:, None], pages, spec)[:, :, :, 0]


def attend_to_pages(
    q: Float[Array, "batch kv_heads group queries head_dim"],
    table: Int[Array, "batch max_pages"],
    visible: Int[Array, "batch queries"],
    pages: jax.Array,
    spec: AttentionSpec,
) -> Float[Array, "batch kv_heads group queries head_dim"]:
    """Each query over the first `visible` tokens of its row, a few pages at a time."""
    step = min(_PAGES_AT_A_TIME, table.shape[1])
    tokens = step * PAGE_SIZE
    visible = jnp.minimum(visible, table.shape[1] * PAGE_SIZE)
    table = jnp.pad(jnp.clip(table, 0, len(pages) - 1), ((0, 0), (0, -table.shape[1] % step)))

    def read(index: jax.Array) -> Chunk:
        chunk = pages[lax.dynamic_slice_in_dim(table, index * step, step, axis=1)]
        k, v = (lax.collapse(chunk[:, :, :, part].swapaxes(1, 2), 2, 4) for part in (0, 1))
        key = index * tokens + jnp.arange(tokens, dtype=jnp.int32)
        # The page's previous owner may have left a NaN here, and 0 * NaN is NaN.
        live = key[None] < visible.max(axis=1, keepdims=True)
        return k, jnp.where(live[:, None, :, None], v, 0), key[None, None] < visible[:, :, None]

    return attend_in_chunks(q, (visible.max(initial=0) + tokens - 1) // tokens, read, spec)[0]
