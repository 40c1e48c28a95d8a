"""Qwen3's dense models."""

from jax_infer.layers.factory import LayerFactory
from jax_infer.layers.mlp import GatedMLP
from jax_infer.layers.self_attention import QkNormSelfAttention
from jax_infer.models.config import (
    Flag,
    Size,
)
from jax_infer.models.decoder import Decoder, DecoderLayer
from jax_infer.models.families.qwen2 import Qwen2Config


class Qwen3Config(Qwen2Config, frozen=True):
    MODEL_TYPE, ARCHITECTURE = "qwen3", "Qwen3ForCausalLM"

    head_dim: Size | None = 128
    attention_bias: Flag = False


class Qwen3(Decoder):
    """`Qwen3ForCausalLM`: a Llama that normalises each head of q and k."""

    _config_class = Qwen3Config
    config: Qwen3Config

    def _make_layer(self, index: int, make: LayerFactory) -> DecoderLayer:
        bias = self.config.attention_bias
        return DecoderLayer(
            make.norm(),
            QkNormSelfAttention(make, self.config.heads, qkv_bias=bias, output_bias=bias),
            make.norm(),
            GatedMLP(make, self.config.intermediate_size),
        )
