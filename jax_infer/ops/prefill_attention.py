"""Causal attention within each sequence of a packed run."""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Float, Int

from jax_infer.ops.attention import Chunk, attend_in_chunks, group_size, score_scale
from jax_infer.ops.checks import Arguments

_BLOCK = 256


def prefill_attention(
    q: Float[ArrayLike, "tokens heads head_dim"],
    k: Float[ArrayLike, "tokens kv_heads head_dim"],
    v: Float[ArrayLike, "tokens kv_heads head_dim"],
    segment_ids: Int[ArrayLike, "tokens"],
    *,
    scale: float | None = None,
) -> Float[Array, "tokens heads head_dim"]:
    """Each token attends to itself and to the earlier tokens of its run of equal `segment_ids`.

    `scale` is static, and `head_dim ** -0.5` by default. Padding (id -1) gives zeros. No sequence
    affects another, even with NaN. Time follows `tokens` times the longest sequence.

    >>> v = jnp.array([1.0, 3.0, 5.0, 7.0]).reshape(4, 1, 1)
    >>> prefill_attention(0 * v, v, v, [0, 0, 1, -1]).ravel()
    Array([1., 2., 5., 0.], dtype=float32)
    """
    check = Arguments()
    q = check.array("q", q, "tokens heads head_dim")
    check.nonempty("q", "tokens", "head_dim")
    k = check.array("k", k, "tokens kv_heads head_dim", [q.dtype])
    v = check.array("v", v, "tokens kv_heads head_dim", [q.dtype])
    segment_ids = check.indices("segment_ids", segment_ids, "tokens", low=-1)
    group_size(q.shape[1], k.shape[1])
    return _prefill_attention(q, k, v, segment_ids, scale=score_scale(scale, q.shape[2]))


@functools.partial(jax.jit, static_argnames="scale")
def _prefill_attention(
    q: jax.Array, k: jax.Array, v: jax.Array, ids: jax.Array, *, scale: float
) -> jax.Array:
    tokens, kv_heads, head_dim = k.shape
    block = min(_BLOCK, tokens)

    def in_blocks(x: jax.Array, fill: int = 0) -> jax.Array:
        widths = [(0, -tokens % block)] + [(0, 0)] * (x.ndim - 1)
        return jnp.pad(x, widths, constant_values=fill).reshape(-1, block, *x.shape[1:])

    # A weight of zero would not cancel another sequence's NaN or infinity. Such a value is moved
    # to its key, where the mask does hide it.
    finite = jnp.isfinite(v).all(axis=-1, keepdims=True)
    k, v = jnp.where(finite, k, jnp.nan), jnp.where(finite, v, 0)
    keys, values = (in_blocks(x).swapaxes(1, 2) for x in (k, v))
    queries = in_blocks(q.reshape(tokens, kv_heads, -1, head_dim)).transpose(0, 2, 3, 1, 4)

    index = jnp.arange(tokens, dtype=jnp.int32)
    start = lax.cummax(jnp.where(ids != jnp.roll(ids, 1), index, 0))
    first = in_blocks(jnp.where(ids < 0, tokens, start), tokens)  # the first key that a query sees
    own = jnp.arange(first.size, dtype=jnp.int32).reshape(first.shape)

    def read(distance: jax.Array) -> Chunk:
        """For every block of queries, the block of keys that lies `distance` before it."""
        source = jnp.maximum(jnp.arange(len(keys), dtype=jnp.int32) - distance, 0)
        key = (own - distance * block)[:, None, :]
        return keys[source], values[source], (first[..., None] <= key) & (key <= own[..., None])

    out = attend_in_chunks(queries, (own // block - first // block).max() + 1, read, scale)
    return out.transpose(0, 3, 1, 2, 4).reshape(-1, *q.shape[1:])[:tokens]
