"""Mamba2 in transformers' format, and Codestral Mamba."""

from typing import ClassVar

import jax
import jax.numpy as jnp
from pydantic import Field

from jax_infer.layers.factory import LayerFactory
from jax_infer.models.config import (
    ConvWidth,
    Flag,
    MambaConfig,
    NotNegative,
    Positive,
    Size,
    SizeOrAuto,
)
from jax_infer.models.decoder import Decoder, DecoderLayer, mamba_mixer


class Mamba2Config(MambaConfig, frozen=True):
    MODEL_TYPE, ARCHITECTURE = "mamba2", "Mamba2ForCausalLM"

    mamba_n_heads: Size = Field(128, alias="num_heads")
    mamba_d_head: SizeOrAuto = Field(64, alias="head_dim")
    mamba_d_state: Size = Field(128, alias="state_size")
    mamba_n_groups: Size = Field(8, alias="n_groups")
    mamba_expand: Positive = Field(2, alias="expand")
    mamba_d_conv: ConvWidth = Field(4, alias="conv_kernel")
    mamba_conv_bias: Flag = Field(True, alias="use_conv_bias")
    mamba_proj_bias: Flag = Field(False, alias="use_bias")
    rms_norm_eps: Positive = Field(1e-5, alias="layer_norm_epsilon")
    initializer_range: NotNegative = 0.1
    residual_in_fp32: Flag = True


class Mamba2(Decoder):
    """`Mamba2ForCausalLM`: state-space layers alone, with no attention and no MLP."""

    _config_class = Mamba2Config
    _stored_names: ClassVar = {
        "model": "backbone",
        "embed_tokens": "embeddings",
        "input_layernorm": "norm",
        "mamba": "mixer",
        "final_norm": "norm_f",
    }
    config: Mamba2Config

    def _make_layer(self, index: int, make: LayerFactory) -> DecoderLayer:
        return DecoderLayer(make.norm(), mamba_mixer(self.config, make))

    def _make_rope(self) -> None:
        return None

    def _embed(self, token_ids: jax.Array) -> jax.Array:
        x = self.embed_tokens(token_ids)
        return x.astype(jnp.float32) if self.config.residual_in_fp32 else x
