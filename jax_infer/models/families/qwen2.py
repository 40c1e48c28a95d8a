"""Qwen1.5, Qwen2 and Qwen2.5."""

from jax_infer.layers.factory import LayerFactory
from jax_infer.layers.mlp import GatedMLP
from jax_infer.layers.self_attention import SelfAttention
from jax_infer.models.config import (
    Flag,
    FullAttentionConfig,
    Integer,
    Size,
)
from jax_infer.models.decoder import Decoder, DecoderLayer


class Qwen2Config(FullAttentionConfig, frozen=True):
    MODEL_TYPE, ARCHITECTURE = "qwen2", "Qwen2ForCausalLM"

    max_position_embeddings: Size = 32_768
    num_key_value_heads: Size | None = 32
    # Qwen's configs name a window even where no layer uses it.
    use_sliding_window: Flag = False
    sliding_window: object | None = 4096
    max_window_layers: Integer = 28


class Qwen2(Decoder):
    """`Qwen2ForCausalLM`, which Qwen1.5 and Qwen2.5 are too: a Llama with biases on q, k and v."""

    _config_class = Qwen2Config
    config: Qwen2Config

    def _make_layer(self, index: int, make: LayerFactory) -> DecoderLayer:
        return DecoderLayer(
            make.norm(),
            SelfAttention(make, self.config.heads, qkv_bias=True, output_bias=False),
            make.norm(),
            GatedMLP(make, self.config.intermediate_size),
        )
