"""Qwen3.5's text models, dense and with experts: hybrids of gated delta nets and attention."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar

import jax
import jax.numpy as jnp
from flax import nnx
from pydantic import Field

from jax_infer.layers.batch import Batch
from jax_infer.layers.factory import LayerFactory
from jax_infer.layers.mlp import GatedMLP, SparseMLP
from jax_infer.layers.projection import Module, project
from jax_infer.layers.recurrent.gated_delta_net import GatedDeltaNet
from jax_infer.layers.self_attention import HeadSizes, SelfAttention
from jax_infer.models.config import (
    FULL,
    AttentionConfig,
    ConvWidth,
    Flag,
    Size,
    each_of,
    one_of,
)
from jax_infer.models.decoder import Decoder, DecoderLayer
from jax_infer.parallel.tensor_parallel import Units


class Qwen3_5Config(AttentionConfig, frozen=True):
    MODEL_TYPE, ARCHITECTURE = "qwen3_5_text", "Qwen3_5ForCausalLM"
    NORMS_ADD_ONE = PARTIAL_ROTARY = True

    num_key_value_heads: Size | None = 4
    head_dim: Size | None = 256
    max_position_embeddings: Size = 32_768
    attention_bias: Flag = False
    attn_output_gate: Annotated[Any, one_of(True)] = True
    layer_types: Annotated[Any, each_of(FULL, "linear_attention")] | None = None
    full_attention_interval: Size = 4
    linear_num_value_heads: Size = 32
    linear_num_key_heads: Size = 16
    linear_key_head_dim: Size = 128
    linear_value_head_dim: Size = 128
    linear_conv_kernel_dim: ConvWidth = 4

    @property
    def mapping(self) -> dict[str, Any]:
        """Without the keys of multimodal RoPE, which for text is the plain one."""
        keys = super().mapping
        for name in ("rope_parameters", "rope_scaling"):
            if isinstance(rope := keys.get(name), Mapping):
                keys[name] = {k: value for k, value in rope.items() if not k.startswith("mrope_")}
        return keys

    def attends(self, index: int) -> bool:
        if self.layer_types is None:
            return (index + 1) % self.full_attention_interval == 0
        return bool(self.layer_types[index] == FULL)

    def _check_layers(self) -> None:
        self._check_one_for_each_layer("layer_types", self.layer_types)


class GatedAttention(SelfAttention):
    """Beside each head's query, the projection gives a gate for its output."""

    def __init__(self, make: LayerFactory, heads: HeadSizes, *, bias: bool) -> None:
        super().__init__(make, heads, qkv_bias=bias, output_bias=bias)
        self.q_norm, self.k_norm = make.norm(heads.head_dim), make.norm(heads.head_dim)

    def __call__(
        self,
        x: jax.Array,
        batch: Batch,
        rope: Any,
        cache: Any,
        *,
        norm: Module | None = None,
        residual: jax.Array | None = None,
    ) -> tuple[jax.Array, Any]:
        q_and_gate, k, v = self._split(project(self.qkv_proj, x, batch, norm=norm), batch)
        q, gate = jnp.split(q_and_gate.reshape(len(x), self.attention.num_heads, -1), 2, axis=2)
        q, k = rope(self.q_norm(q), self.k_norm(k), batch)
        out, cache = self.attention(q, k, v, batch, cache)
        gated = (out * nnx.sigmoid(gate)).reshape(len(x), -1)
        return project(self.o_proj, gated, batch, residual=residual), cache

    def _projections(self, q: Units, kv: Units) -> dict[str, Units]:
        return super()._projections(q._replace(width=2 * q.width), kv)


class Qwen3_5(Decoder):
    """`Qwen3_5ForCausalLM`, or the text model of `Qwen3_5ForConditionalGeneration`."""

    _config_class: ClassVar[Any] = Qwen3_5Config

    def _make_layer(self, index: int, make: LayerFactory) -> DecoderLayer:
        mixer = self._make_mixer(index, make)
        return DecoderLayer(make.norm(), mixer, make.norm(), self._make_mlp(make))

    def _make_mixer(self, index: int, make: LayerFactory) -> GatedAttention | GatedDeltaNet:
        if (config := self.config).attends(index):
            return GatedAttention(make, config.heads, bias=config.attention_bias)
        return GatedDeltaNet(
            config.hidden_size,
            config.linear_num_value_heads,
            config.linear_key_head_dim,
            config.linear_value_head_dim,
            num_key_heads=config.linear_num_key_heads,
            conv_width=config.linear_conv_kernel_dim,
            eps=make.norm_eps,
            dtype=make.dtype,
            kernel_init=make.initializer,
            rngs=make.rngs,
        )

    def _make_mlp(self, make: LayerFactory) -> GatedMLP | SparseMLP:
        return GatedMLP(make, self.config.intermediate_size)


class Qwen3_5MoeConfig(Qwen3_5Config, frozen=True):
    MODEL_TYPE, ARCHITECTURE = "qwen3_5_moe_text", "Qwen3_5MoeForCausalLM"

    intermediate_size: Size = Field(512, alias="shared_expert_intermediate_size")
    num_key_value_heads: Size | None = 2
    num_experts: Size = 256
    num_experts_per_tok: Size = 8
    moe_intermediate_size: Size = 512


class WithSharedExpert(SparseMLP):
    """Every token also goes through one more expert, with a gate of its own."""

    def __init__(self, make: LayerFactory, config: Qwen3_5MoeConfig) -> None:
        experts = make.experts(config.num_experts, config.moe_intermediate_size)
        super().__init__(make, experts, config.num_experts_per_tok)
        self.shared_expert = GatedMLP(make, config.intermediate_size)
        self.shared_expert_gate = make.linear(make.hidden_size, 1)

    def _mix(self, x: jax.Array, batch: Batch) -> jax.Array:
        shared = nnx.sigmoid(self.shared_expert_gate(x)) * self.shared_expert(x, batch)
        return super()._mix(x, batch) + shared


class Qwen3_5Moe(Qwen3_5):
    """`Qwen3_5MoeForCausalLM`, or the text model of `Qwen3_5MoeForConditionalGeneration`."""

    _config_class = Qwen3_5MoeConfig

    def _make_mlp(self, make: LayerFactory) -> SparseMLP:
        return WithSharedExpert(make, self.config)
