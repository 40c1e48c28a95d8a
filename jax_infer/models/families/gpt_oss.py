"""gpt-oss, whose experts may be in MXFP4."""

from typing import Annotated, Any, ClassVar

from jax_infer.layers.activations import SWIGLU_LIMIT
from jax_infer.layers.factory import LayerFactory
from jax_infer.layers.mlp import SparseMLP
from jax_infer.layers.self_attention import SelfAttention
from jax_infer.models.config import Flag, Positive, Size, SlidingWindowConfig, one_of
from jax_infer.models.decoder import Decoder, DecoderLayer

_YARN = {"rope_type": "yarn", "factor": 32, "original_max_position_embeddings": 4096}


class GptOssConfig(SlidingWindowConfig, frozen=True):
    MODEL_TYPE, ARCHITECTURE = "gpt_oss", "GptOssForCausalLM"

    num_key_value_heads: Size | None = 8
    head_dim: Size | None = 64
    max_position_embeddings: Size = 131_072
    rms_norm_eps: Positive = 1e-5
    attention_bias: Flag = True
    sliding_window: Size | None = 128
    num_local_experts: Size = 128
    num_experts_per_tok: Size = 4
    swiglu_limit: Annotated[Any, one_of(SWIGLU_LIMIT)] = SWIGLU_LIMIT

    @property
    def mapping(self) -> dict[str, Any]:
        return {"rope_parameters": _YARN | {"truncate": False}} | super().mapping

    def _slides_by_default(self, index: int) -> bool:
        return index % 2 == 0


class GptOss(Decoder):
    """`GptOssForCausalLM`: experts, attention sinks, and a sliding window in every other layer."""

    _config_class = GptOssConfig
    _stored_names: ClassVar = {"gate": "router"}
    config: GptOssConfig

    def _make_layer(self, index: int, make: LayerFactory) -> DecoderLayer:
        config, bias = self.config, self.config.attention_bias
        options: dict[str, Any] = {"has_sinks": True, "sliding_window": config.window(index)}
        experts = make.experts(
            config.num_local_experts,
            config.intermediate_size,
            activation="swigluoai",
            use_bias=True,
        )
        return DecoderLayer(
            make.norm(),
            SelfAttention(make, config.heads, qkv_bias=bias, output_bias=bias, **options),
            make.norm(),
            SparseMLP(make, experts, config.num_experts_per_tok, router_bias=True),
        )
