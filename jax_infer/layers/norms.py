"""The forms of RMSNorm that Flax lacks."""

from typing import cast

import jax
import jax.numpy as jnp
from flax import nnx


class OffsetRMSNorm(nnx.RMSNorm):
    """Multiplies by `1 + scale`, in float32."""

    def __call__(self, x: jax.Array, mask: None = None) -> jax.Array:  # type: ignore[override]
        scale = 1 + cast(nnx.Param, self.scale)[...].astype(jnp.float32)
        normalised = rms_norm(x.astype(jnp.float32), self.epsilon)
        return (normalised * jnp.broadcast_to(scale, x.shape)).astype(self.dtype)


# The norms that a fused op can apply, and what each adds to its scale
NORM_OFFSETS: dict[type, float] = {nnx.RMSNorm: 0.0, OffsetRMSNorm: 1.0}


def whole_scale(norm: nnx.RMSNorm) -> jax.Array:
    """What one of those multiplies by."""
    scale, offset = cast(nnx.Param, norm.scale)[...], NORM_OFFSETS[type(norm)]
    return scale.astype(jnp.float32) + offset if offset else scale


def rms_norm(x: jax.Array, eps: float) -> jax.Array:
    """Without a scale."""
    wide = x.astype(jnp.float32)
    return (wide * jax.lax.rsqrt((wide * wide).mean(axis=-1, keepdims=True) + eps)).astype(x.dtype)
