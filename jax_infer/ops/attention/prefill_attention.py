"""Causal attention within each sequence of a packed run."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Float, Int

from jax_infer.ops.attention.softmax import (
    Chunk,
    attend_in_chunks,
    attention_spec,
    checked_sinks,
    group_size,
    masked_scores,
    weighted,
)
from jax_infer.ops.checks import Arguments
from jax_infer.ops.sharding import whole_on_each_device
from pallas_kernels.attention.spec import AttentionSpec

_BLOCK = 256


def prefill_attention(
    q: Float[ArrayLike, "tokens heads head_dim"],
    k: Float[ArrayLike, "tokens kv_heads head_dim"],
    v: Float[ArrayLike, "tokens kv_heads head_dim"],
    segment_ids: Int[ArrayLike, "tokens"],
    *,
    scale: float | None = None,
    sliding_window: int | None = None,
    logits_soft_cap: float | None = None,
    sinks: Float[ArrayLike, "heads"] | None = None,
) -> Float[Array, "tokens heads head_dim"]:
    """Each token attends to itself and to the earlier tokens of its run of equal `segment_ids`.

    The keywords are as for `paged_attention`. Padding (id -1) gives zeros. No sequence affects
    another, even with NaN. Time is proportional to `tokens` times the longest sequence or the
    window, and memory to `tokens`. The same holds for the gradient.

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
    spec = attention_spec(q.shape[2], scale, sliding_window, logits_soft_cap)
    sinks = checked_sinks(check, sinks, k.shape[1])
    return _prefill_attention(q, k, v, segment_ids, sinks, spec=spec)


@functools.partial(jax.jit, static_argnames="spec")
@whole_on_each_device
def _prefill_attention(
    q: jax.Array, k: jax.Array, v: jax.Array, ids: jax.Array, sinks: Any, *, spec: AttentionSpec
) -> jax.Array:
    tokens, kv_heads, head_dim = k.shape
    block = min(_BLOCK, tokens)

    def in_blocks(x: jax.Array, fill: int = 0) -> jax.Array:
        widths = [(0, -tokens % block)] + [(0, 0)] * (x.ndim - 1)
        return jnp.pad(x, widths, constant_values=fill).reshape(-1, block, *x.shape[1:])

    q, k, v = (jnp.where(ids[:, None, None] < 0, 0, x) for x in (q, k, v))  # for the gradient
    # Masking gives another sequence's values a weight of 0, but 0 * NaN is NaN. So a value that is
    # not finite becomes 0 and its key becomes NaN: the mask replaces scores outright.
    finite = jnp.isfinite(v).all(axis=-1, keepdims=True)
    k, v = jnp.where(finite, k, jnp.nan), jnp.where(finite, v, 0)
    keys, values = (in_blocks(x).swapaxes(1, 2) for x in (k, v))
    queries = in_blocks(q.reshape(tokens, kv_heads, -1, head_dim)).transpose(0, 2, 3, 1, 4)

    index = jnp.arange(tokens, dtype=jnp.int32)
    start = lax.cummax(jnp.where(ids != jnp.roll(ids, 1), index, 0))
    if spec.sliding_window:
        start = jnp.maximum(start, index - (spec.sliding_window - 1))
    first = in_blocks(jnp.where(ids < 0, tokens, start), tokens)  # the first key that a query sees
    out = _attend(queries, keys, values, sinks, first, spec)
    return out.transpose(0, 3, 1, 2, 4).reshape(-1, *q.shape[1:])[:tokens]


def _distances(first: jax.Array) -> jax.Array:
    """The most blocks of keys that any one block of queries attends to."""
    blocks, size = first.shape
    return (jnp.arange(blocks, dtype=jnp.int32)[:, None] - first // size).max() + 1


def _read(keys: jax.Array, values: jax.Array, first: jax.Array, distance: jax.Array) -> Chunk:
    """For every block of queries, the block of keys that lies `distance` before it."""
    own = jnp.arange(first.size, dtype=jnp.int32).reshape(first.shape)
    source = jnp.maximum(jnp.arange(len(keys), dtype=jnp.int32) - distance, 0)
    key = (own - distance * first.shape[1])[:, None, :]
    return keys[source], values[source], (first[..., None] <= key) & (key <= own[..., None])


def _forward(
    q: jax.Array, k: jax.Array, v: jax.Array, sinks: Any, first: jax.Array, spec: AttentionSpec
) -> Any:
    read = functools.partial(_read, k, v, first)
    out, log_mass = attend_in_chunks(q, _distances(first), read, spec, sinks)
    return out, ((q, k, v), sinks, first, out, log_mass)


def _backward(spec: AttentionSpec, saved: Any, cotangent: jax.Array) -> Any:
    """With the softmax's denominators known, the gradient is a sum over blocks of keys."""
    inputs, sinks, first, out, log_mass = saved
    cotangent = cotangent.astype(jnp.float32)
    mean = (cotangent * out.astype(jnp.float32)).sum(axis=-1, keepdims=True)

    def share(inputs: tuple[jax.Array, ...], distance: jax.Array) -> jax.Array:
        k, v, visible = _read(inputs[1], inputs[2], first, distance)
        weights = jnp.exp(masked_scores(inputs[0], k, visible, spec) - log_mass)
        return (cotangent * weighted(weights, v)).sum() - (mean * weights).sum()

    def add(distance: jax.Array, sums: Any) -> Any:
        parts = jax.grad(share)(inputs, distance)
        return [total + part.astype(jnp.float32) for total, part in zip(sums, parts, strict=True)]

    zeros = [jnp.zeros(x.shape, jnp.float32) for x in inputs]
    sums = lax.fori_loop(jnp.int32(0), _distances(first), add, zeros)
    if sinks is not None:  # each is one more key, whose value is 0
        sinks = -(mean * jnp.exp(sinks[None, :, :, None, None] - log_mass)).sum(axis=(0, 3, 4))
    return *(total.astype(out.dtype) for total in sums), sinks, None


_attend = jax.custom_vjp(lambda *arguments: _forward(*arguments)[0], nondiff_argnums=(5,))
_attend.defvjp(_forward, _backward)
