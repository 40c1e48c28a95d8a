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


def rms_norm(x: jax.Array, eps: float) -> jax.Array:
    """Without a scale."""
    wide = x.astype(jnp.float32)
    return (wide * jax.lax.rsqrt((wide * wide).mean(axis=-1, keepdims=True) + eps)).astype(x.dtype)
