"""Gemma 3's text model, and what Gemma 4 has in common with it."""

from typing import Annotated, Any, Final

import jax
import jax.numpy as jnp
from flax import nnx

from jax_infer.layers.base import CacheSize
from jax_infer.layers.batch import Batch
from jax_infer.layers.factory import LayerFactory
from jax_infer.layers.mlp import GatedMLP
from jax_infer.layers.rotary import Rotary
from jax_infer.layers.self_attention import HeadSizes, QkNormSelfAttention
from jax_infer.models.config import Flag, Positive, Size, SlidingWindowConfig, one_of
from jax_infer.models.decoder import Decoder
from jax_infer.ops.rope.config import RopeConfig

GELU: Final = "gelu_pytorch_tanh"


class GemmaConfig(SlidingWindowConfig, frozen=True):
    READS_HIDDEN_ACT = False

    num_attention_heads: Size = 8
    num_key_value_heads: Size | None = 4
    head_dim: Size | None = 256
    max_position_embeddings: Size = 131_072
    tie_word_embeddings: Flag = True
    hidden_activation: Annotated[Any, one_of(GELU)] = GELU
    attention_bias: Flag = False
    sliding_window_pattern: Size = 6  # every so many layers, one has full attention
    final_logit_softcapping: Positive | None = None
    use_bidirectional_attention: Annotated[Any, one_of(False, "vision")] = False

    def heads_of(self, index: int) -> HeadSizes:
        return self.heads

    @property
    def head_dims(self) -> dict[str, int]:
        """By the type of layer. Each type has its own RoPE."""
        indices = range(self.num_hidden_layers)
        return {self.layer_type(index): self.heads_of(index).head_dim for index in indices}

    @property
    def has_one_rope(self) -> bool:
        return False

    def _compared(self) -> list[Any]:
        return [*super()._compared(), *(RopeConfig.parse(self.mapping, k) for k in self.head_dims)]

    def _slides_by_default(self, index: int) -> bool:
        return (index + 1) % self.sliding_window_pattern > 0


class Gemma(Decoder):
    """Scaled embeddings, a RoPE for each type of layer, and perhaps a soft cap on the logits."""

    def logits(self, hidden: jax.Array) -> jax.Array:
        logits, cap = super().logits(hidden), self.config.final_logit_softcapping
        return cap * jnp.tanh(logits / cap) if cap else logits

    def _make_rope(self) -> nnx.Dict:
        def rotary(kind: str, head_dim: int) -> Rotary:
            return Rotary(head_dim, self.max_positions, config=self.config.mapping, layer_type=kind)

        return nnx.Dict({kind: rotary(kind, size) for kind, size in self.config.head_dims.items()})

    def _embed(self, token_ids: jax.Array) -> jax.Array:
        return self.embed_tokens(token_ids) * self.config.hidden_size**0.5


class GemmaLayer(nnx.Module):
    """Attention and an MLP, each with a norm before it, and another before its residual."""

    def __init__(self, make: LayerFactory, layer_type: str, attention: Any, width: int) -> None:
        self.layer_type, self.self_attn = layer_type, attention
        self.mlp = GatedMLP(make, width, activation=GELU)
        self.input_layernorm, self.post_attention_layernorm = make.norm(), make.norm()
        self.pre_feedforward_layernorm, self.post_feedforward_layernorm = make.norm(), make.norm()

    def create_cache(self, size: CacheSize) -> Any:
        return self.self_attn.create_cache(size)

    def __call__(self, x: jax.Array, batch: Batch, ropes: Any, cache: Any, **more: Any) -> Any:
        rope, norm = ropes[self.layer_type], self.input_layernorm
        attended, cache = self.self_attn(x, batch, rope, cache, norm=norm, **more)
        x = x + self.post_attention_layernorm(attended)
        return x + self.post_feedforward_layernorm(self._feed_forward(x, batch)), cache

    def _feed_forward(self, x: jax.Array, batch: Batch) -> jax.Array:
        return self.mlp(x, batch, norm=self.pre_feedforward_layernorm)


class Gemma3Config(GemmaConfig, frozen=True):
    MODEL_TYPE, ARCHITECTURE = "gemma3_text", "Gemma3ForCausalLM"
    NORMS_ADD_ONE = OVERFLOWS_FLOAT16 = True

    vocab_size: Size = 262_208
    sliding_window: Size | None = 4096
    query_pre_attn_scalar: Positive = 256
    attn_logit_softcapping: Positive | None = None


class Gemma3(Gemma):
    """`Gemma3ForCausalLM`, or the text model of `Gemma3ForConditionalGeneration`."""

    _config_class = Gemma3Config
    config: Gemma3Config

    def _make_layer(self, index: int, make: LayerFactory) -> GemmaLayer:
        config = self.config
        attention = QkNormSelfAttention(
            make,
            config.heads,
            qkv_bias=config.attention_bias,
            output_bias=config.attention_bias,
            scale=config.query_pre_attn_scalar**-0.5,
            sliding_window=config.window(index),
            logits_soft_cap=config.attn_logit_softcapping,
        )
        return GemmaLayer(make, config.layer_type(index), attention, config.intermediate_size)
