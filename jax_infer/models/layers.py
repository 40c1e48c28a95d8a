"""The layers that decoders are built from. Attributes are named as in Hugging Face checkpoints."""

from collections.abc import Mapping
from typing import Any, cast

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


def _linear_options(
    config: ModelConfig, use_bias: bool, dtype: jnp.dtype, rngs: nnx.Rngs
) -> dict[str, Any]:
    init = nnx.initializers.normal(config.initializer_range)
    return {"use_bias": use_bias, "kernel_init": init, "param_dtype": dtype, "rngs": rngs}


class Attention(nnx.Module):
    def __init__(self, config: ModelConfig, dtype: jnp.dtype, rngs: nnx.Rngs) -> None:
        q_width, kv_width = (n * config.head_dim for n in (config.num_heads, config.num_kv_heads))
        widths = {"q_proj": q_width, "k_proj": kv_width, "v_proj": kv_width}
        self.config = config
        options = _linear_options(config, config.qkv_bias, dtype, rngs)
        self.qkv_proj = Projections(config.hidden_size, widths, **options)
        options = _linear_options(config, config.output_bias, dtype, rngs)
        self.o_proj = nnx.Linear(q_width, config.hidden_size, **options)

    def heads(self, x: jax.Array, batch: Batch, rope: jax.Array) -> tuple[jax.Array, ...]:
        """q, k and v, the first two rotated."""
        q, k, v = (part.reshape(len(x), -1, self.config.head_dim) for part in self.qkv_proj.each(x))
        using = batch.implementations["apply_rope"]
        return *ops.apply_rope(q, k, batch.positions, rope, implementation=using), v

    def __call__(
        self, x: Float[Array, "tokens hidden"], batch: Batch, rope: jax.Array, cache: ops.KVCache
    ) -> tuple[Float[Array, "tokens hidden"], ops.KVCache]:
        q, k, v = self.heads(x, batch, rope)
        using = batch.implementations
        cache = cache.write(k, v, batch.slots)
        paged = q, cache, batch.page_table, batch.seq_lens
        if batch.query_lens is None:
            out = ops.paged_attention(*paged, implementation=using["paged_attention"])
        else:
            out = ops.ragged_paged_attention(
                *paged, batch.query_lens, implementation=using["ragged_paged_attention"]
            )
        return self.o_proj(out.reshape(len(x), -1)), cache


class NormedAttention(Attention):
    """Each head of q and k is normalised before it is rotated."""

    def __init__(self, config: ModelConfig, dtype: jnp.dtype, rngs: nnx.Rngs) -> None:
        super().__init__(config, dtype, rngs)
        self.q_norm = rms_norm(config, dtype, rngs, config.head_dim)
        self.k_norm = rms_norm(config, dtype, rngs, config.head_dim)

    def heads(self, x: jax.Array, batch: Batch, rope: jax.Array) -> tuple[jax.Array, ...]:
        q_weight, k_weight = (
            cast(nnx.Param, norm.scale)[...] for norm in (self.q_norm, self.k_norm)
        )
        return ops.split_qkv_rmsnorm_rope(
            self.qkv_proj(x),
            batch.positions,
            rope,
            q_weight,
            k_weight,
            num_heads=self.config.num_heads,
            num_kv_heads=self.config.num_kv_heads,
            eps=self.config.rms_norm_eps,
            implementation=batch.implementations["split_qkv_rmsnorm_rope"],
        )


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
        self.self_attn = (NormedAttention if config.head_norms else Attention)(config, dtype, rngs)
        self.post_attention_layernorm = rms_norm(config, dtype, rngs)
        self.mlp = GatedMLP(config, dtype, rngs)

    def __call__(
        self, x: Float[Array, "tokens hidden"], batch: Batch, rope: jax.Array, cache: ops.KVCache
    ) -> tuple[Float[Array, "tokens hidden"], ops.KVCache]:
        attended, cache = self.self_attn(self.input_layernorm(x), batch, rope, cache)
        x = x + attended
        return x + self.mlp(self.post_attention_layernorm(x)), cache
