"""Llama, and the models that share its architecture."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Float32

from jax_infer.models.batch import Batch
from jax_infer.models.config import ModelConfig
from jax_infer.models.layers import DecoderLayer, RotaryTable, embedding, rms_norm
from jax_infer.ops import KVCache, rope_cache
from jax_infer.ops.apply_rope import kernel_limit as rope_limit
from jax_infer.ops.checks import float_dtype, integer
from jax_infer.ops.paged_attention import kernel_limit as attention_limit
from jax_infer.ops.ragged_paged_attention import kernel_limit as ragged_limit


class Llama(nnx.Module):
    """A Llama with random weights, to pass to `LLM`. Only the constructor is a stable interface.

    Args:
        config: The mapping in a config.json.
        rngs: The source of the weights.
        dtype: Of the weights, the activations and the KV cache.
        max_positions: The length of the RoPE table, if less than the config allows.
    """

    def __init__(
        self,
        config: Mapping[str, Any],
        *,
        rngs: nnx.Rngs,
        dtype: DTypeLike = jnp.float32,
        max_positions: int | None = None,
    ) -> None:
        self.config = sizes = ModelConfig.parse(config)
        self.dtype = dtype = float_dtype("dtype", dtype)
        positions = sizes.max_positions if max_positions is None else max_positions
        self.max_positions = integer("max_positions", positions, low=1, high=sizes.max_positions)
        # The table is real even where the weights are only shapes, waiting for a checkpoint.
        with jax.ensure_compile_time_eval():
            self.rope = RotaryTable(rope_cache(config, self.max_positions))
        if (width := self.rope.shape[1]) != sizes.head_dim:
            raise ValueError(
                f"Llama rotates whole heads of {sizes.head_dim}, but partial_rotary_factor or "
                f"rotary_dim asks for {width}"
            )
        self.embed_tokens = embedding(sizes, dtype, rngs)
        self.layers = nnx.List([DecoderLayer(sizes, dtype, rngs) for _ in range(sizes.num_layers)])
        self.norm = rms_norm(sizes, dtype, rngs)
        self.lm_head = None if sizes.tied_embeddings else embedding(sizes, dtype, rngs)

    def __call__(
        self, batch: Batch, caches: list[KVCache]
    ) -> tuple[Float[Array, "tokens hidden"], list[KVCache]]:
        x, updated = self.embed_tokens(batch.token_ids), []
        for layer, cache in zip(self.layers, caches, strict=True):
            x, cache = layer(x, batch, self.rope[...], cache)
            updated.append(cache)
        return x, updated

    def logits(self, hidden: Float[Array, "rows hidden"]) -> Float32[Array, "rows vocab"]:
        head = (self.lm_head or self.embed_tokens).embedding[...]
        return jnp.einsum("rh,vh->rv", self.norm(hidden), head, preferred_element_type=jnp.float32)

    def create_caches(self, num_pages: int) -> list[KVCache]:
        kv_heads, head_dim = self.config.num_kv_heads, self.config.head_dim
        return [
            KVCache.create(num_pages, kv_heads, head_dim, dtype=self.dtype) for _ in self.layers
        ]

    def kernel_limits(self) -> dict[str, str | None]:
        """For each op with a kernel, what keeps that kernel from this model's shapes."""
        head_dim, group = self.config.head_dim, self.config.num_heads // self.config.num_kv_heads
        return {
            "apply_rope": rope_limit(head_dim, self.rope.shape[1], False),
            "paged_attention": attention_limit(head_dim, group),
            "ragged_paged_attention": ragged_limit(head_dim, group, self.dtype),
        }
