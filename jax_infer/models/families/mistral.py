"""Mistral's dense models, and the text model of Mistral Small 3."""

from jax_infer.layers.factory import LayerFactory
from jax_infer.layers.mlp import GatedMLP
from jax_infer.layers.self_attention import SelfAttention
from jax_infer.models.config import Size, SlidingWindowConfig
from jax_infer.models.decoder import Decoder, DecoderLayer


class MistralConfig(SlidingWindowConfig, frozen=True):
    MODEL_TYPE, ARCHITECTURE = "mistral", "MistralForCausalLM"

    num_key_value_heads: Size | None = 8
    max_position_embeddings: Size = 131_072
    sliding_window: Size | None = 4096


class Mistral(Decoder):
    """`MistralForCausalLM`: a Llama whose layers may have a sliding window."""

    _config_class = MistralConfig
    config: MistralConfig

    def _make_layer(self, index: int, make: LayerFactory) -> DecoderLayer:
        config, window = self.config, self.config.window(index)
        return DecoderLayer(
            make.norm(),
            SelfAttention(
                make, config.heads, qkv_bias=False, output_bias=False, sliding_window=window
            ),
            make.norm(),
            GatedMLP(make, config.intermediate_size),
        )
