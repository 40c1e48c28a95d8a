"""The dense layers of the built-in models. Attributes are named as in Llama's checkpoints."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from jax_infer.models.config import ModelConfig
from jax_infer.models.interface import Layer, ShardedAxes
from jax_infer.parallel.tensor_parallel import ShardedAxis, TensorParallel, Units


class Projections(nnx.Linear):
    """Linear layers that share an input, as one matrix product. `parts` names them."""

    def __init__(self, in_features: int, parts: Mapping[str, Units], **options: Any) -> None:
        self.names, self.cut = tuple(parts), ShardedAxis(-1, tuple(parts.values()))
        super().__init__(in_features, self.cut.length, **options)


def apart(projected: jax.Array, cut: ShardedAxis, tp: TensorParallel) -> Sequence[jax.Array]:
    """The results of `Projections`, or of an adapter that a user has put around one."""
    sizes = cut.widths(tp.size)
    return tp.shard_map(functools.partial(jax.lax.split, sizes=sizes, axis=1), 1, 1)(projected)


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


class GatedMLP(Layer):
    def __init__(self, config: ModelConfig, width: int, dtype: jnp.dtype, rngs: nnx.Rngs) -> None:
        options = linear_options(config, config.mlp_bias, dtype, rngs)
        parts = dict.fromkeys(("gate_proj", "up_proj"), Units("MLP units", width))
        self.gate_up_proj = Projections(config.hidden_size, parts, **options)
        self.cut = self.gate_up_proj.cut
        self.down_proj = nnx.Linear(width, config.hidden_size, **options)

    def __call__(
        self, x: Float[Array, "tokens hidden"], tp: TensorParallel
    ) -> Float[Array, "tokens hidden"]:
        gate, up = (part.astype(jnp.float32) for part in apart(self.gate_up_proj(x), self.cut, tp))
        return self.down_proj((nnx.silu(gate) * up).astype(x.dtype))

    def _sharded_axes(self) -> ShardedAxes:
        return {
            "gate_up_proj": {"kernel": self.cut, "bias": self.cut},
            "down_proj": {"kernel": ShardedAxis(-2, self.cut.runs[:1])},
        }
