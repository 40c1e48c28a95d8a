"""Llama 2 and 3, and the models that copy them, such as SmolLM2."""

from jax_infer.layers.factory import LayerFactory
from jax_infer.layers.mlp import GatedMLP
from jax_infer.layers.self_attention import SelfAttention
from jax_infer.models.config import (
    Flag,
    FullAttentionConfig,
    Size,
)
from jax_infer.models.decoder import Decoder, DecoderLayer


class LlamaConfig(FullAttentionConfig, frozen=True):
    MODEL_TYPE, ARCHITECTURE = "llama", "LlamaForCausalLM"

    max_position_embeddings: Size = 2048
    attention_bias: Flag = False
    mlp_bias: Flag = False


class Llama(Decoder):
    """`LlamaForCausalLM`, with random weights: `Llama(config, rngs=nnx.Rngs(0))`."""

    _config_class = LlamaConfig
    config: LlamaConfig

    def _make_layer(self, index: int, make: LayerFactory) -> DecoderLayer:
        bias = self.config.attention_bias
        return DecoderLayer(
            make.norm(),
            SelfAttention(make, self.config.heads, qkv_bias=bias, output_bias=bias),
            make.norm(),
            GatedMLP(make, self.config.intermediate_size, bias=self.config.mlp_bias),
        )
