"""One decoder, which each family of models configures."""

from collections.abc import Mapping
from typing import Any, ClassVar, TypeAlias

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Float32

from jax_infer.models import families
from jax_infer.models.attention import Attention, NormedAttention, RotaryTable
from jax_infer.models.batch import Batch
from jax_infer.models.config import MixerConfig, ModelConfig
from jax_infer.models.config_keys import ConfigKeys
from jax_infer.models.layers import GatedMLP, embedding, rms_norm
from jax_infer.models.mamba import Mamba, MambaStates
from jax_infer.models.mamba_config import MambaConfig
from jax_infer.ops import KVCache, rope_cache
from jax_infer.ops.checks import float_dtype, integer

Cache: TypeAlias = KVCache | MambaStates  # one layer's


class DecoderLayer(nnx.Module):
    """Attention or Mamba2, then an MLP if the family has one."""

    def __init__(
        self, config: ModelConfig, mixer: MixerConfig, dtype: jnp.dtype, rngs: nnx.Rngs
    ) -> None:
        self.input_layernorm = rms_norm(config, dtype, rngs)
        if isinstance(mixer, MambaConfig):
            self.mamba = Mamba(config, mixer, dtype, rngs)
        else:
            kind = NormedAttention if mixer.head_norms else Attention
            self.self_attn = kind(config, mixer, dtype, rngs)
        if width := config.intermediate_size:
            self.post_attention_layernorm = rms_norm(config, dtype, rngs)
        self.mlp = GatedMLP(config, width, dtype, rngs) if width else None

    def __call__(
        self, x: Float[Array, "tokens hidden"], batch: Batch, rope: jax.Array, cache: Cache
    ) -> tuple[Float[Array, "tokens hidden"], Cache]:
        if isinstance(cache, MambaStates):
            mixed, cache = self.mamba(self.input_layernorm(x), batch, cache)
        else:
            mixed, cache = self.self_attn(self.input_layernorm(x), batch, rope, cache)
        x = x + mixed.astype(x.dtype)
        return x if self.mlp is None else x + self.mlp(self.post_attention_layernorm(x)), cache


class Decoder(nnx.Module):
    """A model with random weights, to pass to `LLM`. Only the constructor is a stable interface.

    Args:
        config: The mapping in a config.json.
        rngs: The source of the weights.
        dtype: Of the weights, the activations and the KV cache.
        max_positions: The longest context, and the length of the RoPE table. By default, the
            config's limit, or for dynamic and longrope scaling, the longest that is not stretched.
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
            keys = ConfigKeys(config, self.family)
            table = rope_cache(keys, self.max_positions) if sizes.attention else jnp.zeros((0, 0))
            self.rope = RotaryTable(table)
        self.embed_tokens = embedding(sizes, dtype, rngs)
        self.layers = nnx.List([DecoderLayer(sizes, mixer, dtype, rngs) for mixer in sizes.mixers])
        self.norm = rms_norm(sizes, dtype, rngs)
        self.lm_head = None if sizes.tied_embeddings else embedding(sizes, dtype, rngs)

    def __call__(
        self, batch: Batch, caches: list[Cache]
    ) -> tuple[Float[Array, "tokens hidden"], list[Cache]]:
        x, updated = self.embed_tokens(batch.token_ids), []
        x = x.astype(jnp.float32) if self.config.float32_residual else x
        for layer, cache in zip(self.layers, caches, strict=True):
            x, cache = layer(x, batch, self.rope[...], cache)
            updated.append(cache)
        return x.astype(self.dtype), updated

    def logits(self, hidden: Float[Array, "rows hidden"]) -> Float32[Array, "rows vocab"]:
        head = (self.lm_head or self.embed_tokens).embedding[...]
        return jnp.einsum("rh,vh->rv", self.norm(hidden), head, preferred_element_type=jnp.float32)

    def create_caches(
        self, num_pages: int, num_slots: int = 1, state_dtype: DTypeLike = jnp.float32
    ) -> list[Cache]:
        return [
            MambaStates.create(mixer, num_slots, state_dtype)
            if isinstance(mixer, MambaConfig)
            else KVCache.create(num_pages, mixer.num_kv_heads, mixer.head_dim, dtype=self.dtype)
            for mixer in self.config.mixers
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


class Mamba2(Decoder):
    """`Mamba2ForCausalLM`: state-space layers alone, with no attention and no MLP."""

    family = families.MAMBA2


class Bamba(Decoder):
    """`BambaForCausalLM`: a Llama with partial rotary, and Mamba2 for attention in most layers."""

    family = families.BAMBA


def decoder_for(config: Mapping[str, Any]) -> type[Decoder]:
    kinds: list[type[Decoder]] = [Llama, Qwen2, Qwen3, Mamba2, Bamba]
    family = families.identify(config, among=[kind.family for kind in kinds])
    return next(kind for kind in kinds if kind.family is family)
