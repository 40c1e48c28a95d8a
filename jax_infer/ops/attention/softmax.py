"""What the attention ops share: their checks, and a softmax taken a chunk of keys at a time."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from jax_infer.ops.checks import INT32_MAX, POSITIVE, Arguments, integer
from pallas_kernels.attention.spec import AttentionSpec

Chunk = tuple[
    Float[Array, "batch kv_heads keys head_dim"],
    Float[Array, "batch kv_heads keys head_dim"],
    Bool[Array, "batch queries keys"],
]


def group_size(heads: int, kv_heads: int) -> int:
    """How many query heads share a KV head."""
    if not heads or not kv_heads or heads % kv_heads:
        raise ValueError(f"q must have a multiple of kv_heads={kv_heads} heads, got {heads}")
    return heads // kv_heads


def attention_spec(
    head_dim: int, scale: float | None, window: int | None, cap: float | None
) -> AttentionSpec:
    return AttentionSpec(
        head_dim**-0.5 if scale is None else POSITIVE.scalar("scale", scale),
        None if window is None else integer("sliding_window", window, low=1, high=INT32_MAX // 2),
        None if cap is None else POSITIVE.scalar("logits_soft_cap", cap),
    )


def checked_sinks(check: Arguments, sinks: Any, kv_heads: int) -> jax.Array | None:
    """As `[kv_heads, group]`, in float32. `check` must have seen the heads of q."""
    if sinks is None:
        return None
    return jnp.asarray(check.array("sinks", sinks, "heads"), jnp.float32).reshape(kv_heads, -1)


def attend_in_chunks(
    q: Float[Array, "batch kv_heads group queries head_dim"],
    chunks: jax.Array,
    read: Callable[[jax.Array], Chunk],
    spec: AttentionSpec,
    sinks: Float[Array, "kv_heads group"] | None,
) -> tuple[Float[Array, "batch kv_heads group queries head_dim"], jax.Array]:
    """Attention with an online softmax. `read(i)` gives chunk i's keys, values and mask.

    A query that sees no key gives zeros. Also gives the logarithm of each softmax's denominator.
    """

    def attend(index: jax.Array, carry: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        out, peak, mass = carry
        k, v, visible = read(index)
        scores = masked_scores(q, k, visible, spec)
        new_peak = jnp.maximum(peak, scores.max(axis=-1, keepdims=True))
        weights, decay = jnp.exp(scores - new_peak), jnp.exp(peak - new_peak)
        out = out * decay + weighted(weights, v)
        return out, new_peak, mass * decay + weights.sum(axis=-1, keepdims=True)

    zeros = jnp.zeros(q.shape, jnp.float32)
    start = zeros, zeros[..., :1] + jnp.finfo(jnp.float32).min, zeros[..., :1]
    out, peak, mass = lax.fori_loop(jnp.int32(0), chunks, attend, start)
    if sinks is not None:
        sinks = sinks[None, :, :, None, None]
        decay, peak = jnp.exp(jnp.minimum(peak - sinks, 0)), jnp.maximum(peak, sinks)
        out, mass = out * decay, mass * decay + jnp.exp(sinks - peak)
    mass = jnp.where(mass == 0, 1, mass)
    return (out / mass).astype(q.dtype), peak + jnp.log(mass)


def masked_scores(q: jax.Array, k: jax.Array, visible: jax.Array, spec: AttentionSpec) -> jax.Array:
    scores = _product("bhgqd,bhkd->bhgqk", q, k) * spec.scale
    if cap := spec.logits_soft_cap:
        scores = cap * jnp.tanh(scores / cap)
    return jnp.where(visible[:, None, None], scores, -jnp.inf)


def weighted(weights: jax.Array, v: jax.Array) -> jax.Array:
    return _product("bhgqk,bhkd->bhgqd", weights.astype(v.dtype), v)


def _product(axes: str, x: jax.Array, y: jax.Array) -> jax.Array:
    precision = lax.Precision.HIGHEST if x.dtype == jnp.float32 else None
    return jnp.einsum(axes, x, y, precision=precision, preferred_element_type=jnp.float32)
