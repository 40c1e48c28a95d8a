"""Attention over a paged cache, with rotary positions."""

from typing import cast

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from jax_infer import ops
from jax_infer.models.attention_config import AttentionConfig
from jax_infer.models.batch import Batch
from jax_infer.models.config import ModelConfig
from jax_infer.models.layers import Projections, linear_options, rms_norm


class RotaryTable(nnx.Variable):
    """A model's own `rope_cache`. It is not a parameter, so that no optimiser touches it."""


class Attention(nnx.Module):
    def __init__(
        self, config: ModelConfig, sizes: AttentionConfig, dtype: jnp.dtype, rngs: nnx.Rngs
    ) -> None:
        q_width, kv_width = (n * sizes.head_dim for n in (sizes.num_heads, sizes.num_kv_heads))
        widths = {"q_proj": q_width, "k_proj": kv_width, "v_proj": kv_width}
        self.sizes = sizes
        options = linear_options(config, sizes.qkv_bias, dtype, rngs)
        self.qkv_proj = Projections(config.hidden_size, widths, **options)
        options = linear_options(config, sizes.output_bias, dtype, rngs)
        self.o_proj = nnx.Linear(q_width, config.hidden_size, **options)

    def heads(self, x: jax.Array, batch: Batch, rope: jax.Array) -> tuple[jax.Array, ...]:
        """q, k and v, the first two rotated."""
        q, k, v = (part.reshape(len(x), -1, self.sizes.head_dim) for part in self.qkv_proj.each(x))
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

    def __init__(
        self, config: ModelConfig, sizes: AttentionConfig, dtype: jnp.dtype, rngs: nnx.Rngs
    ) -> None:
        super().__init__(config, sizes, dtype, rngs)
        self.q_norm = rms_norm(config, dtype, rngs, sizes.head_dim)
        self.k_norm = rms_norm(config, dtype, rngs, sizes.head_dim)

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
            num_heads=self.sizes.num_heads,
            num_kv_heads=self.sizes.num_kv_heads,
            eps=self.q_norm.epsilon,
            implementation=batch.implementations["split_qkv_rmsnorm_rope"],
        )
