"""From an attention layer's projection to its q, k and v, as Qwen3 has them."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Float, Float32, Int

from jax_infer.ops.checks import NOT_NEGATIVE, Arguments, integer
from jax_infer.ops.implementation import Choice, Implementation, choose, run
from jax_infer.ops.rope.apply_rope import checked_lookup, rotate
from pallas_kernels.rope import split_qkv_rmsnorm_rope as kernel
from pallas_kernels.rope.split_qkv_rmsnorm_rope import QkvInputs, QkvSpec

kernel_limit = kernel.limit


def split_qkv_rmsnorm_rope(
    qkv: Float[ArrayLike, "tokens width"],
    positions: Int[ArrayLike, "tokens"],
    cos_sin_cache: Float32[ArrayLike, "max_positions rotary_dim"],
    q_weight: Float[ArrayLike, "head_dim"],
    k_weight: Float[ArrayLike, "head_dim"],
    *,
    num_heads: int,
    num_kv_heads: int,
    eps: float = 1e-6,
    implementation: Implementation | None = None,
) -> tuple[
    Float[Array, "tokens heads head_dim"],
    Float[Array, "tokens kv_heads head_dim"],
    Float[Array, "tokens kv_heads head_dim"],
]:
    """Split each row into the heads of q, k and v. Normalise those of q and k, and rotate them.

    A head `x` becomes `x / sqrt(mean(x**2) + eps) * weight`, and is then rotated as in
    `apply_rope`, in float32 throughout. Position -1 leaves it normalised but not rotated, and in a
    `jax.Array`, one past the cache gives NaN. The head counts and `eps` are static.

    >>> from jax_infer.ops import rope_cache
    >>> qkv, weight = jnp.array([[3.0, 3.0, 0.0, 2.0, 5.0, 6.0]]), jnp.ones(2)
    >>> q, k, v = split_qkv_rmsnorm_rope(
    ...     qkv, [1], rope_cache({"head_dim": 2}, 8), weight, weight, num_heads=1, num_kv_heads=1
    ... )
    >>> with jnp.printoptions(precision=2):
    ...     print(q, k, v)
    [[[-0.3   1.38]]] [[[-1.19  0.76]]] [[[5. 6.]]]
    """
    heads = integer("num_heads", num_heads, low=1)
    kv_heads = integer("num_kv_heads", num_kv_heads, low=1)
    eps = NOT_NEGATIVE.scalar("eps", eps)
    check = Arguments()
    qkv = check.array("qkv", qkv, "tokens width")
    q_weight = check.array("q_weight", q_weight, "head_dim")
    k_weight = check.array("k_weight", k_weight, "head_dim")
    head_dim = len(q_weight)
    if qkv.shape[1] != (width := (heads + 2 * kv_heads) * head_dim):
        raise ValueError(
            f"qkv must have width (num_heads + 2 * num_kv_heads) * head_dim = "
            f"({heads} + 2 * {kv_heads}) * {head_dim} = {width}, got {qkv.shape[1]}"
        )
    positions, cache = checked_lookup(check, positions, cos_sin_cache)
    limit = kernel_limit(head_dim, cache.shape[1])
    choice = choose("split_qkv_rmsnorm_rope", implementation, limit=limit)
    spec = QkvSpec(heads, kv_heads, eps)
    return _split((qkv, positions), (cache, q_weight, k_weight), spec, choice)


@functools.partial(jax.jit, static_argnames=("spec", "choice"))
def _split(
    per_token: tuple[jax.Array, ...], shared: tuple[jax.Array, ...], spec: QkvSpec, choice: Choice
) -> tuple[jax.Array, jax.Array, jax.Array]:
    def xla(*arrays: jax.Array) -> tuple[jax.Array, ...]:
        return split_and_rotate(by_head(spec, *arrays), spec)

    def fused(*arrays: jax.Array, interpret: bool) -> tuple[jax.Array, ...]:
        return kernel.split(by_head(spec, *arrays), spec=spec, interpret=interpret)

    return run(choice, xla, fused, per_token, shared)


def by_head(spec: QkvSpec, qkv: jax.Array, *rest: Any) -> QkvInputs:
    heads = sum(spec.counts)
    return QkvInputs(qkv.reshape(len(qkv), heads, qkv.shape[1] // heads), *rest)


def split_and_rotate(inputs: QkvInputs, spec: QkvSpec) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The op in jnp."""

    def normalise(x: jax.Array, weight: jax.Array | None) -> jax.Array:
        if weight is None:
            return x
        x = x.astype(jnp.float32)
        scale = lax.rsqrt(jnp.mean(x * x, axis=2, keepdims=True) + spec.eps)
        return x * scale * weight.astype(jnp.float32)[None, None]

    q, k, v = lax.split(inputs.qkv, spec.counts, axis=1)
    q, k = normalise(q, inputs.q_weight), normalise(k, inputs.k_weight)
    q, k = rotate(q, k, inputs.positions, inputs.cos_sin_cache, interleaved=spec.interleaved)
    return q.astype(v.dtype), k.astype(v.dtype), v
