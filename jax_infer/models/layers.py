"""The layers that decoders are built from. Attributes are named as in Llama's checkpoints."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from jax_infer.models.config import ModelConfig


class Projections(nnx.Linear):
    """Linear layers that share an input, as one matrix product. `widths` names them."""

    def __init__(self, in_features: int, widths: Mapping[str, int], **options: Any) -> None:
        super().__init__(in_features, sum(widths.values()), **options)
        self.widths = tuple(widths.items())

    def each(self, x: jax.Array) -> tuple[jax.Array, ...]:
        return tuple(jax.lax.split(self(x), [width for _, width in self.widths], axis=x.ndim - 1))


def rms_norm(
    config: ModelConfig, dtype: jnp.dtype, rngs: nnx.Rngs, width: int | None = None
) -> nnx.RMSNorm:
    width = width or config.hidden_size
    return nnx.RMSNorm(
        width, epsilon=config.rms_norm_eps, dtype=dtype, param_dtype=dtype, rngs=rngs
    )


def embedding(config: ModelConfig, dtype: jnp.dtype, rngs: nnx.Rngs) -> nnx.Embed:
    init = nnx.initializers.normal(config.initializer_range)
    return nnx.Embed(
        config.vocab_size, config.hidden_size, embedding_init=init, param_dtype=dtype, rngs=rngs
    )


def linear_options(
    config: ModelConfig, use_bias: bool, dtype: jnp.dtype, rngs: nnx.Rngs
) -> dict[str, Any]:
    init = nnx.initializers.normal(config.initializer_range)
    return {"use_bias": use_bias, "kernel_init": init, "param_dtype": dtype, "rngs": rngs}


class GatedMLP(nnx.Module):
    def __init__(self, config: ModelConfig, width: int, dtype: jnp.dtype, rngs: nnx.Rngs) -> None:
        options = linear_options(config, config.mlp_bias, dtype, rngs)
        widths = dict.fromkeys(("gate_proj", "up_proj"), width)
        self.gate_up_proj = Projections(config.hidden_size, widths, **options)
        self.down_proj = nnx.Linear(width, config.hidden_size, **options)

    def __call__(self, x: Float[Array, "tokens hidden"]) -> Float[Array, "tokens hidden"]:
        gate, up = (part.astype(jnp.float32) for part in self.gate_up_proj.each(x))
        return self.down_proj((nnx.silu(gate) * up).astype(x.dtype))
