"""One decoder, which each family of models configures."""

import dataclasses
from collections.abc import Mapping
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Float32

from jax_infer.layers.batch import Batch, check_batch
from jax_infer.layers.mamba2 import Mamba2Mixer
from jax_infer.layers.rotary import Rotary
from jax_infer.layers.self_attention import FusedRotary, NormedSelfAttention, SelfAttention
from jax_infer.models import families
from jax_infer.models.config import MixerConfig, ModelConfig
from jax_infer.models.config_keys import ConfigKeys
from jax_infer.models.interface import CacheSize, Layer, ShardedAxes
from jax_infer.models.layers import GatedMLP, embedding, rms_norm
from jax_infer.models.mamba_config import MambaConfig
from jax_infer.ops.checks import float_dtype, integer
from jax_infer.parallel.tensor_parallel import ShardedAxis, Units, gathered


class DecoderLayer(nnx.Module):
    """Attention or Mamba2, then an MLP if the family has one."""

    def __init__(
        self, config: ModelConfig, mixer: MixerConfig, dtype: jnp.dtype, rngs: nnx.Rngs
    ) -> None:
        self.input_layernorm = rms_norm(config, dtype, rngs)
        self.has_attention = not isinstance(mixer, MambaConfig)
        if isinstance(mixer, MambaConfig):
            self.mamba = Mamba2Mixer(
                config.hidden_size,
                **dataclasses.asdict(mixer),
                eps=config.rms_norm_eps,
                dtype=dtype,
                kernel_init=nnx.initializers.normal(config.initializer_range),
                rngs=rngs,
            )
        else:
            kind = NormedSelfAttention if mixer.head_norms else SelfAttention
            self.self_attn = kind(config, mixer, dtype, rngs)
        if width := config.intermediate_size:
            self.post_attention_layernorm = rms_norm(config, dtype, rngs)
        self.mlp = GatedMLP(config, width, dtype, rngs) if width else None

    def create_cache(self, size: CacheSize) -> Any:
        return (self.self_attn.attention if self.has_attention else self.mamba).create_cache(size)

    def __call__(
        self, x: Float[Array, "tokens hidden"], batch: Batch, rope: Any, cache: Any
    ) -> tuple[Float[Array, "tokens hidden"], Any]:
        if self.has_attention:
            mixed, cache = self.self_attn(self.input_layernorm(x), batch, rope, cache)
        else:
            mixed, cache = self.mamba(self.input_layernorm(x), batch, cache)
        x = x + mixed.astype(x.dtype)
        if self.mlp is not None:
            x = x + self.mlp(self.post_attention_layernorm(x), batch._execution.tp)
        return x, cache


class Decoder(Layer):
    """A `Model` with random weights. Its constructor and that interface are what is public.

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
        self.eos_token_ids = sizes.eos_token_ids
        positions = sizes.lengths.usual if max_positions is None else max_positions
        self.max_positions = integer("max_positions", positions, low=1, high=sizes.lengths.longest)
        rope = None
        if attention := sizes.attention:
            kind, keys = (
                FusedRotary if attention.head_norms else Rotary,
                ConfigKeys(config, self.family),
            )
            rope = kind(attention.head_dim, self.max_positions, config=keys)
        self.rope = rope
        self.embed_tokens = embedding(sizes, dtype, rngs)
        self.layers = nnx.List([DecoderLayer(sizes, mixer, dtype, rngs) for mixer in sizes.mixers])
        self.norm = rms_norm(sizes, dtype, rngs)
        self.lm_head = None if sizes.tied_embeddings else embedding(sizes, dtype, rngs)

    def __call__(
        self, batch: Batch, caches: list[Any] | None = None
    ) -> tuple[Float[Array, "tokens hidden"], list[Any] | None]:
        check_batch(batch)
        x, updated = self.embed_tokens(batch.token_ids), []
        x = x.astype(jnp.float32) if self.config.float32_residual else x
        for layer, cache in zip(self.layers, caches or [None] * len(self.layers), strict=True):
            x, cache = layer(x, batch, self.rope, cache)
            updated.append(cache)
        return x.astype(self.dtype), caches and updated

    def logits(self, hidden: Float[Array, "rows hidden"]) -> Float32[Array, "rows vocab"]:
        if jax.sharding.get_abstract_mesh().empty:
            self._check_vocabulary()
        head = (self.lm_head or self.embed_tokens).embedding[...]
        logits = jnp.einsum(
            "rh,vh->rv", self.norm(hidden), head, preferred_element_type=jnp.float32
        )
        if len(head) > self.config.vocab_size:  # the engine has padded it for its mesh
            logits = gathered(logits)[:, : self.config.vocab_size]
        return logits

    def create_caches(self, size: CacheSize) -> list[Any]:
        return [layer.create_cache(size) for layer in self.layers]

    def _check_vocabulary(self) -> None:
        for name in ("embed_tokens", "lm_head"):
            layer, tokens = getattr(self, name), self.config.vocab_size
            if isinstance(layer, nnx.Embed) and (rows := layer.embedding.shape[0]) != tokens:
                raise ValueError(
                    f"{name} has {rows} tokens, but vocab_size is {tokens}: build the model from "
                    "a config with the new size, and copy the weights into it"
                )

    def _sharded_axes(self) -> ShardedAxes:
        tokens = ShardedAxis(-2, (Units("tokens", self.config.vocab_size, if_uneven="pad"),))
        return {"embed_tokens": {"embedding": tokens}, "lm_head": {"embedding": tokens}}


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
