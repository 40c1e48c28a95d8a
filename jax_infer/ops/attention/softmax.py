"""What the attention ops share: their checks, and a softmax taken a chunk of keys at a time."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from jax_infer.ops.checks import POSITIVE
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


def attention_spec(scale: float | None, head_dim: int) -> AttentionSpec:
    return AttentionSpec(head_dim**-0.5 if scale is None else POSITIVE.scalar("scale", scale))


def attend_in_chunks(
    q: Float[Array, "batch kv_heads group queries head_dim"],
    chunks: jax.Array,
    read: Callable[[jax.Array], Chunk],
    spec: AttentionSpec,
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
    mass = jnp.where(mass == 0, 1, mass)
    return (out / mass).astype(q.dtype), peak + jnp.log(mass)


def masked_scores(q: jax.Array, k: jax.Array, visible: jax.Array, spec: AttentionSpec) -> jax.Array:
    scores = _product("bhgqd,bhkd->bhgqk", q, k) * spec.scale
    return jnp.where(visible[:, None, None], scores, -jnp.inf)


def weighted(weights: jax.Array, v: jax.Array) -> jax.Array:
    return _product("bhgqk,bhkd->bhgqd", weights.astype(v.dtype), v)


def _product(axes: str, x: jax.Array, y: jax.Array) -> jax.Array:
    precision = lax.Precision.HIGHEST if x.dtype == jnp.float32 else None
    return jnp.einsum(axes, x, y, precision=precision, preferred_element_type=jnp.float32)
