"""Granite 4's hybrids of Mamba2 and attention, with or without experts."""

from typing import Annotated, Any, ClassVar

import jax

from jax_infer.layers.batch import Batch
from jax_infer.layers.factory import LayerFactory
from jax_infer.layers.mlp import GatedMLP, SparseMLP
from jax_infer.layers.self_attention import SelfAttention
from jax_infer.models.config import (
    FULL,
    AttentionConfig,
    Count,
    Flag,
    MambaConfig,
    Positive,
    Size,
    each_of,
    one_of,
)
from jax_infer.models.decoder import Decoder, DecoderLayer, mamba_mixer

_ATTENTION, _MAMBA = ("attention", FULL), ("mamba", "linear_attention")  # old and new names


class GraniteConfig(AttentionConfig, MambaConfig, frozen=True):
    MODEL_TYPE, ARCHITECTURE = "granitemoehybrid", "GraniteMoeHybridForCausalLM"

    layer_types: Annotated[Any, each_of(*_ATTENTION, *_MAMBA)] | None = None
    position_embedding_type: Annotated[Any, one_of("rope", "nope")] = "nope"
    max_position_embeddings: Size = 2048
    attention_bias: Flag = False
    num_local_experts: Count = 8
    num_experts_per_tok: Count = 2
    shared_intermediate_size: Size = 1024
    embedding_multiplier: Positive = 1
    attention_multiplier: Positive = 1
    residual_multiplier: Positive = 1
    logits_scaling: Positive = 1

    def attends(self, index: int) -> bool:
        return self.layer_types is not None and self.layer_types[index] in _ATTENTION

    @property
    def has_attention(self) -> bool:
        return any(map(self.attends, range(self.num_hidden_layers)))

    @property
    def has_one_rope(self) -> bool:
        return self.has_attention and self.position_embedding_type == "rope"

    def _check_layers(self) -> None:
        self._check_one_for_each_layer("layer_types", self.layer_types)


class GraniteLayer(DecoderLayer):
    """Each block is scaled before its residual. Any experts run beside the MLP."""

    def __init__(self, make: LayerFactory, config: GraniteConfig, mixer: Any) -> None:
        mlp = GatedMLP(make, config.shared_intermediate_size, is_stored_fused=True)
        super().__init__(make.norm(), mixer, make.norm(), mlp)
        self.multiplier, self.has_experts = config.residual_multiplier, config.num_local_experts > 0
        if self.has_experts:
            experts = make.experts(config.num_local_experts, config.intermediate_size)
            self.block_sparse_moe = SparseMLP(make, experts, config.num_experts_per_tok)

    def __call__(self, x: jax.Array, batch: Batch, rope: Any, cache: Any) -> tuple[jax.Array, Any]:
        assert self.mlp is not None
        mixed, cache = self._mix(x, batch, rope, cache, norm=self.input_layernorm)
        x, norm = x + self.multiplier * mixed, self.post_attention_layernorm
        out = self.mlp(x, batch, norm=norm)
        if self.has_experts:
            out = self.block_sparse_moe(x, batch, norm=norm, residual=out)
        return x + self.multiplier * out, cache


class GraniteMoeHybrid(Decoder):
    """`GraniteMoeHybridForCausalLM`"""

    _config_class = GraniteConfig
    _stored_names: ClassVar = {
        "mlp": "shared_mlp",
        "gate_up_proj": "input_linear",
        "down_proj": "output_linear",
        "experts.gate_up_proj": "input_linear.weight",
        "experts.down_proj": "output_linear.weight",
        "gate": "router.layer",
    }
    config: GraniteConfig

    def logits(self, hidden: jax.Array) -> jax.Array:
        return super().logits(hidden) / self.config.logits_scaling

    def _make_layer(self, index: int, make: LayerFactory) -> GraniteLayer:
        config, bias, scale = (
            self.config,
            self.config.attention_bias,
            self.config.attention_multiplier,
        )
        return GraniteLayer(
            make,
            config,
            SelfAttention(make, config.heads, qkv_bias=bias, output_bias=bias, scale=scale)
            if config.attends(index)
            else mamba_mixer(config, make),
        )

    def _embed(self, token_ids: jax.Array) -> jax.Array:
        return self.embed_tokens(token_ids) * self.config.embedding_multiplier
