"""Nemotron-H and Nemotron 3, in which a layer is Mamba2, attention, an MLP or experts alone."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar

import jax
import jax.numpy as jnp
import pydantic
from flax import nnx
from pydantic import Field

from jax_infer.layers.base import Buffer, CacheSize
from jax_infer.layers.batch import Batch
from jax_infer.layers.experts import route
from jax_infer.layers.factory import LayerFactory
from jax_infer.layers.mlp import SquaredReluMLP, checked_top_k
from jax_infer.layers.self_attention import SelfAttention
from jax_infer.models.config import (
    FULL,
    AttentionConfig,
    ConvWidth,
    Flag,
    MambaConfig,
    Positive,
    Size,
    each_of,
    one_of,
)
from jax_infer.models.decoder import Decoder, mamba_mixer

_MAMBA, _ATTENTION, _MLP, _EXPERTS = "M*-E"
# The kinds of layer, as `layers_block_type` spells them
_KINDS = {"mamba": _MAMBA, "linear_attention": _MAMBA, "attention": _ATTENTION, FULL: _ATTENTION}
_KINDS |= {"mlp": _MLP, "moe": _EXPERTS}


class NemotronHConfig(AttentionConfig, MambaConfig, frozen=True):
    MODEL_TYPE, ARCHITECTURE = "nemotron_h", "NemotronHForCausalLM"
    READS_HIDDEN_ACT = False

    hybrid_override_pattern: Annotated[Any, each_of(_MAMBA, _ATTENTION, _MLP, _EXPERTS)]
    rms_norm_eps: Positive = Field(1e-5, alias="layer_norm_epsilon")
    num_key_value_heads: Size | None = 8
    head_dim: Size | None = 128
    max_position_embeddings: Size = 4096
    attention_bias: Annotated[Any, one_of(False)] = False
    sliding_window: Annotated[Any, one_of(None)] = None
    mlp_hidden_act: Annotated[Any, one_of("relu2")] = "relu2"
    mlp_bias: Flag = False
    mamba_hidden_act: Annotated[Any, one_of("silu")] = "silu"
    mamba_n_heads: Size = Field(128, alias="mamba_num_heads")
    mamba_d_head: Size = Field(64, alias="mamba_head_dim")
    mamba_d_state: Size = Field(128, alias="ssm_state_size")
    mamba_n_groups: Size = Field(8, alias="n_groups")
    mamba_d_conv: ConvWidth = Field(4, alias="conv_kernel")
    mamba_conv_bias: Flag = Field(True, alias="use_conv_bias")
    mamba_proj_bias: Flag = Field(False, alias="use_bias")
    n_routed_experts: Size = 8
    num_experts_per_tok: Size = 2
    moe_intermediate_size: Size = 7688
    moe_shared_expert_intermediate_size: Size = 7688
    moe_latent_size: Size | None = None
    n_group: Annotated[Any, one_of(1)] = 1
    norm_topk_prob: Flag = True
    routed_scaling_factor: Positive = 1

    @pydantic.model_validator(mode="before")
    @classmethod
    def _read_the_kinds(cls, keys: Mapping[str, Any]) -> Any:
        """From either spelling. They also give the number of layers."""
        kinds = keys.get("hybrid_override_pattern")
        if isinstance(listed := keys.get("layers_block_type"), list | tuple):
            kinds = [_KINDS.get(str(kind), kind) for kind in listed]
        if not isinstance(kinds, str | list):
            raise ValueError("hybrid_override_pattern or layers_block_type must list the layers")
        return {**keys, "hybrid_override_pattern": list(kinds), "num_hidden_layers": len(kinds)}

    @property
    def has_attention(self) -> bool:
        return _ATTENTION in self.hybrid_override_pattern

    @property
    def has_one_rope(self) -> bool:
        return False

    @property
    def mamba_width(self) -> int:
        return self.mamba_n_heads * self.mamba_d_head


class NemotronHRouter(nnx.Module):
    """Sigmoid scores, with a bias that balances the experts' loads."""

    def __init__(self, make: LayerFactory, num_experts: int) -> None:
        shape = num_experts, make.hidden_size
        self.weight = nnx.Param(make.initializer(make.rngs.params(), shape, jnp.float32))
        self.e_score_correction_bias = Buffer(jnp.zeros(num_experts, jnp.float32))

    def __call__(
        self, x: jax.Array, top_k: int, batch: Batch, renormalize: bool
    ) -> tuple[jax.Array, jax.Array]:
        logits = jnp.einsum(
            "th,eh->te", x.astype(jnp.float32), self.weight[...], precision="highest"
        )
        bias = self.e_score_correction_bias[...]
        return route(logits, top_k, batch, scoring="sigmoid", renormalize=renormalize, bias=bias)


class NemotronHMoe(nnx.Module):
    """A shared expert, and routed ones that may work in a narrower, latent space."""

    def __init__(self, make: LayerFactory, config: NemotronHConfig) -> None:
        count, latent, bias = config.n_routed_experts, config.moe_latent_size, config.mlp_bias
        self.top_k, self.renormalize = (
            checked_top_k(config.num_experts_per_tok, count),
            config.norm_topk_prob,
        )
        self.gate, self.scale = NemotronHRouter(make, count), config.routed_scaling_factor
        self.experts = make.experts(
            count, config.moe_intermediate_size, inputs=latent, activation="relu2"
        )
        self.shared_experts = SquaredReluMLP(
            make, config.moe_shared_expert_intermediate_size, bias=bias
        )
        self.fc1_latent_proj = make.linear(make.hidden_size, latent, bias=bias) if latent else None
        self.fc2_latent_proj = make.linear(latent, make.hidden_size, bias=bias) if latent else None

    def __call__(self, x: jax.Array, batch: Batch, *, norm: Any, residual: jax.Array) -> jax.Array:
        weights, ids = self.gate(x := norm(x), self.top_k, batch, self.renormalize)
        latent = self.fc1_latent_proj(x) if self.fc1_latent_proj else x
        routed = self.experts(latent, self.scale * weights, ids, batch)
        routed = self.fc2_latent_proj(routed) if self.fc2_latent_proj else routed
        return residual + self.shared_experts(x, batch, residual=routed)


class NemotronHLayer(nnx.Module):
    def __init__(self, kind: str, norm: nnx.RMSNorm, mixer: Any) -> None:
        self.kind, self.norm, self.mixer = kind, norm, mixer

    def create_cache(self, size: CacheSize) -> Any:
        return None if self.kind in (_MLP, _EXPERTS) else self.mixer.create_cache(size)

    def __call__(self, x: jax.Array, batch: Batch, rope: None, cache: Any) -> Any:
        around: dict[str, Any] = {"norm": self.norm, "residual": x}
        if self.kind == _ATTENTION:
            return self.mixer(x, batch, rope, cache, **around)
        if self.kind == _MAMBA:
            return self.mixer(x, batch, cache, **around)
        return self.mixer(x, batch, **around), None


class NemotronH(Decoder):
    """`NemotronHForCausalLM`. Its attention has no RoPE."""

    _config_class = NemotronHConfig
    _stored_names: ClassVar = {
        "model": "backbone",
        "embed_tokens": "embeddings",
        "final_norm": "norm_f",
    }
    _stores_experts_apart = True
    config: NemotronHConfig

    def _make_layer(self, index: int, make: LayerFactory) -> NemotronHLayer:
        config, kind = self.config, self.config.hybrid_override_pattern[index]
        mixers = {
            _MAMBA: lambda: mamba_mixer(config, make),
            _ATTENTION: lambda: SelfAttention(
                make, config.heads, qkv_bias=False, output_bias=False
            ),
            _MLP: lambda: SquaredReluMLP(make, config.intermediate_size, bias=config.mlp_bias),
            _EXPERTS: lambda: NemotronHMoe(make, config),
        }
        return NemotronHLayer(kind, make.norm(), mixers[kind]())
