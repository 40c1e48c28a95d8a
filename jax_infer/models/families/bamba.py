"""Bamba, a hybrid of Mamba2 and attention."""

from typing import ClassVar

from jax_infer.layers.factory import LayerFactory
from jax_infer.layers.mlp import GatedMLP
from jax_infer.layers.self_attention import SelfAttention
from jax_infer.models.config import (
    AttentionConfig,
    Flag,
    LayerIndices,
    MambaConfig,
    Positive,
    Size,
)
from jax_infer.models.decoder import Decoder, DecoderLayer, mamba_mixer


class BambaConfig(AttentionConfig, MambaConfig, frozen=True):
    MODEL_TYPE, ARCHITECTURE = "bamba", "BambaForCausalLM"
    PARTIAL_ROTARY = True

    attn_layer_indices: LayerIndices = frozenset()
    num_attention_heads: Size = 32
    num_key_value_heads: Size | None = 8
    max_position_embeddings: Size = 262_144
    rms_norm_eps: Positive = 1e-5
    attention_bias: Flag = False
    mlp_bias: Flag = False

    @property
    def has_attention(self) -> bool:
        # A model that was cut short may still list the layers that it lost.
        return any(index < self.num_hidden_layers for index in self.attn_layer_indices)


class Bamba(Decoder):
    """`BambaForCausalLM`: a Llama with partial rotary. Mamba2 replaces attention in most layers."""

    _config_class = BambaConfig
    _stored_names: ClassVar = {
        "post_attention_layernorm": "pre_ff_layernorm",
        "mlp": "feed_forward",
        "final_norm": "final_layernorm",
    }
    config: BambaConfig

    def _make_layer(self, index: int, make: LayerFactory) -> DecoderLayer:
        config, bias = self.config, self.config.attention_bias
        return DecoderLayer(
            make.norm(),
            SelfAttention(make, config.heads, qkv_bias=bias, output_bias=bias)
            if index in config.attn_layer_indices
            else mamba_mixer(config, make),
            make.norm(),
            GatedMLP(make, config.intermediate_size, bias=config.mlp_bias),
        )
