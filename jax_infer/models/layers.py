"""The layers that decoders are built from. Attributes are named as in Hugging Face checkpoints."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from jax_infer import ops
from jax_infer.models.batch import Batch
from jax_infer.models.config import ModelConfig


class RotaryTable(nnx.Variable):
    """A model's own `rope_cache`. It is not a parameter, so that no optimiser touches it."""


class Projections(nnx.Linear):
    """Linear layers that share an input, as one matrix product. `widths` names them."""

    def __init__(self, in_features: int, widths: Mapping[str, int], **options: Any) -> None:
        super().__init__(in_features, sum(widths.values()), **options)
        self.widths = tuple(widths.items())

    def each(self, x: jax.Array) -> tuple[jax.Array, ...]:
        return tuple(jax.lax.split(self(x), [width for _, width in self.widths], axis=x.ndim - 1))


def rms_norm(config: ModelConfig, dtype: jnp.dtype, rngs: nnx.Rngs) -> nnx.RMSNorm:
    return nnx.RMSNorm(
        config.hidden_size, epsilon=config.rms_norm_eps, dtype=dtype, param_dtype=dtype, rngs=rngs
    )


def embedding(config: ModelConfig, dtype: jnp.dtype, rngs: nnx.Rngs) -> nnx.Embed:
    init = nnx.initializers.normal(config.initializer_range)
    return nnx.Embed(
        config.vocab_size, config.hidden_size, embedding_init=init, param_dtype=dtype, rngs=rngs
    )


def _linear_options(
    config: ModelConfig, use_bias: bool, dtype: jnp.dtype, rngs: nnx.Rngs
) -> dict[str, Any]:
    init = nnx.initializers.normal(config.initializer_range)
    return {"use_bias": use_bias, "kernel_init": init, "param_dtype": dtype, "rngs": rngs}


class Attention(nnx.Module):
    def __init__(self, config: ModelConfig, dtype: jnp.dtype, rngs: nnx.Rngs) -> None:
        options = _linear_options(config, config.attention_bias, dtype, rngs)
        q_width, kv_width = (n * config.head_dim for n in (config.num_heads, config.num_kv_heads))
        widths = {"q_proj": q_width, "k_proj": kv_width, "v_proj": kv_width}
        self.head_dim = config.head_dim
        self.qkv_proj = Projections(config.hidden_size, widths, **options)
        self.o_proj = nnx.Linear(q_width, config.hidden_size, **options)

    def __call__(
        self, x: Float[Array, "tokens hidden"], batch: Batch, rope: jax.Array, cache: ops.KVCache
    ) -> tuple[Float[Array, "tokens hidden"], ops.KVCache]:
        q, k, v = (part.reshape(len(x), -1, self.head_dim) for part in self.qkv_proj.each(x))
        using = batch.implementations
        q, k = ops.apply_rope(q, k, batch.positions, rope, implementation=using["apply_rope"])
        cache = cache.write(k, v, batch.slots)
        paged = q, cache, batch.page_table, batch.seq_lens
        if batch.query_lens is None:
            out = ops.paged_attention(*paged, implementation=using["paged_attention"])
        else:
            out = ops.ragged_paged_attention(
                *paged, batch.query_lens, implementation=using["ragged_paged_attention"]
            )
        return self.o_proj(out.reshape(len(x), -1)), cache


class GatedMLP(nnx.Module):
    def __init__(self, config: ModelConfig, dtype: jnp.dtype, rngs: nnx.Rngs) -> None:
        options = _linear_options(config, config.mlp_bias, dtype, rngs)
        widths = dict.fromkeys(("gate_proj", "up_proj"), config.intermediate_size)
        self.gate_up_proj = Projections(config.hidden_size, widths, **options)
        self.down_proj = nnx.Linear(config.intermediate_size, config.hidden_size, **options)

    def __call__(self, x: Float[Array, "tokens hidden"]) -> Float[Array, "tokens hidden"]:
        gate, up = (part.astype(jnp.float32) for part in self.gate_up_proj.each(x))
        return self.down_proj((nnx.silu(gate) * up).astype(x.dtype))


class DecoderLayer(nnx.Module):
    def __init__(self, config: ModelConfig, dtype: jnp.dtype, rngs: nnx.Rngs) -> None:
        self.input_layernorm = rms_norm(config, dtype, rngs)
        self.self_attn = Attention(config, dtype, rngs)
        self.post_attention_layernorm = rms_norm(config, dtype, rngs)
        self.mlp = GatedMLP(config, dtype, rngs)

    def __call__(
        self, x: Float[Array, "tokens hidden"], batch: Batch, rope: jax.Array, cache: ops.KVCache
    ) -> tuple[Float[Array, "tokens hidden"], ops.KVCache]:
        attended, cache = self.self_attn(self.input_layernorm(x), batch, rope, cache)
        x = x + attended
        return x + self.mlp(self.post_attention_layernorm(x)), cache
