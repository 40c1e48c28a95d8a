"""Llama, Qwen2 and Qwen3: one decoder, which each family configures."""

from collections.abc import Mapping
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Float32

from jax_infer.models import families
from jax_infer.models.batch import Batch
from jax_infer.models.config import ModelConfig, with_defaults
from jax_infer.models.layers import DecoderLayer, RotaryTable, embedding, rms_norm
from jax_infer.ops import KVCache, rope_cache
from jax_infer.ops.checks import float_dtype, integer


class Decoder(nnx.Module):
    """A model with random weights, to pass to `LLM`. Only the constructor is a stable interface.

    Args:
        config: The mapping in a config.json.
        rngs: The source of the weights.
        dtype: Of the weights, the activations and the KV cache.
        max_positions: The length of the RoPE table. By default, the longest context that the
            config allows, or for dynamic and longrope scaling, the longest that is not stretched.
    """

    family: ClassVar[families.Family]

    def __init__(
        self,
        config: Mapping[str, Any],
        *,
        rngs: nnx.Rngs,
        dtype: DTypeLike = jnp.float32,
        max_positions: int | None = None,
    ) -> None:
        self.config = sizes = ModelConfig.parse(config, self.family)
        self.dtype = dtype = float_dtype("dtype", dtype)
        positions = sizes.lengths.usual if max_positions is None else max_positions
        self.max_positions = integer("max_positions", positions, low=1, high=sizes.lengths.longest)
        # The table is real even where the weights are only shapes, waiting for a checkpoint.
        with jax.ensure_compile_time_eval():
            self.rope = RotaryTable(
                rope_cache(with_defaults(config, self.family), self.max_positions)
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


class Llama(Decoder):
    """`LlamaForCausalLM`, with random weights: `Llama(config, rngs=nnx.Rngs(0))`."""

    family = families.LLAMA


class Qwen2(Decoder):
    """`Qwen2ForCausalLM`, which Qwen1.5 and Qwen2.5 are too: a Llama with biases on q, k and v."""

    family = families.QWEN2


class Qwen3(Decoder):
    """`Qwen3ForCausalLM`: a Llama that normalises each head of q and k."""

    family = families.QWEN3


def decoder_for(config: Mapping[str, Any]) -> type[Decoder]:
    kinds: list[type[Decoder]] = [Llama, Qwen2, Qwen3]
    family = families.identify(config, among=[kind.family for kind in kinds])
    return next(kind for kind in kinds if kind.family is family)
