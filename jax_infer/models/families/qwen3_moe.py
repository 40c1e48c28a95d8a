"""Qwen3's mixtures of experts."""

from pydantic import AliasChoices, Field

from jax_infer.layers.factory import LayerFactory
from jax_infer.layers.mlp import GatedMLP, SparseMLP
from jax_infer.layers.self_attention import QkNormSelfAttention
from jax_infer.models.config import AttentionConfig, Count, Flag, LayerIndices, Size
from jax_infer.models.decoder import Decoder, DecoderLayer


class Qwen3MoeConfig(AttentionConfig, frozen=True):
    MODEL_TYPE, ARCHITECTURE = "qwen3_moe", "Qwen3MoeForCausalLM"

    num_key_value_heads: Size | None = 4
    max_position_embeddings: Size = 32_768
    attention_bias: Flag = False
    use_sliding_window: Flag = False
    sliding_window: Size | None = 4096
    num_experts: Count = Field(
        128, validation_alias=AliasChoices("num_experts", "num_local_experts")
    )
    num_experts_per_tok: Size = 8
    moe_intermediate_size: Size = 768
    norm_topk_prob: Flag = False
    decoder_sparse_step: Size = 1
    mlp_only_layers: LayerIndices = frozenset()

    def has_experts(self, index: int) -> bool:
        is_dense = index in self.mlp_only_layers or (index + 1) % self.decoder_sparse_step
        return self.num_experts > 0 and not is_dense


class Qwen3Moe(Decoder):
    """`Qwen3MoeForCausalLM`: a Qwen3 with experts in place of its MLPs."""

    _config_class = Qwen3MoeConfig
    _stores_experts_apart = True
    config: Qwen3MoeConfig

    def _make_layer(self, index: int, make: LayerFactory) -> DecoderLayer:
        config, bias = self.config, self.config.attention_bias
        window = config.sliding_window if config.use_sliding_window else None
        return DecoderLayer(
            make.norm(),
            QkNormSelfAttention(
                make, config.heads, qkv_bias=bias, output_bias=bias, sliding_window=window
            ),
            make.norm(),
            self._make_mlp(index, make),
        )

    def _make_mlp(self, index: int, make: LayerFactory) -> GatedMLP | SparseMLP:
        if not (config := self.config).has_experts(index):
            return GatedMLP(make, config.intermediate_size)
        experts = make.experts(config.num_experts, config.moe_intermediate_size)
        return SparseMLP(
            make, experts, config.num_experts_per_tok, renormalize=config.norm_topk_prob
        )
