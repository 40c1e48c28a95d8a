"""What tells one family of decoders from another, in its layers and in its config.json."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

from jax_infer.ops.checks import refuse


class MambaKeys(NamedTuple):
    """The config's name for each setting of a Mamba2 layer."""

    num_heads: str
    head_dim: str
    state_size: str
    num_groups: str
    expand: str
    conv_width: str
    conv_bias: str
    projection_bias: str


@dataclasses.dataclass(frozen=True, kw_only=True)
class Family:
    """A text is the name of the config's key that decides. The defaults are Llama's."""

    model_type: str
    architecture: str
    defaults: Mapping[str, Any]  # what transformers takes for a key that is left out
    qkv_bias: bool | str = "attention_bias"
    output_bias: bool | str = "attention_bias"
    mlp_bias: bool | str = False
    head_norms: bool = False
    partial_rotary: bool = False
    mlp: bool = True
    norm_eps: str = "rms_norm_eps"
    float32_residual: bool | str = False
    mamba: MambaKeys | None = None  # if given, layers are Mamba2
    attention_layers: str | None = None  # but for those that this key lists
    # From the names of our modules to the checkpoint's, as replacements made in this order.
    renamed: Mapping[str, str] = dataclasses.field(default_factory=dict)


_QWEN = {
    "max_position_embeddings": 32_768,
    "num_key_value_heads": 32,
    "sliding_window": 4096,
    "max_window_layers": 28,
}

LLAMA = Family(
    model_type="llama",
    architecture="LlamaForCausalLM",
    # A window that a Llama's config names applies to every layer.
    defaults={"max_position_embeddings": 2048, "use_sliding_window": True, "max_window_layers": 0},
    mlp_bias="mlp_bias",
)
QWEN2 = Family(
    model_type="qwen2",
    architecture="Qwen2ForCausalLM",
    defaults=_QWEN,
    qkv_bias=True,
    output_bias=False,
)
QWEN3 = Family(
    model_type="qwen3",
    architecture="Qwen3ForCausalLM",
    defaults=_QWEN | {"head_dim": 128},
    head_norms=True,
)
MAMBA2 = Family(
    model_type="mamba2",
    architecture="Mamba2ForCausalLM",
    defaults={
        "num_heads": 128,
        "head_dim": 64,
        "state_size": 128,
        "n_groups": 8,
        "expand": 2,
        "conv_kernel": 4,
        "use_conv_bias": True,
        "layer_norm_epsilon": 1e-5,
        "residual_in_fp32": True,
        "initializer_range": 0.1,
    },
    mlp=False,
    norm_eps="layer_norm_epsilon",
    float32_residual="residual_in_fp32",
    mamba=MambaKeys(
        num_heads="num_heads",
        head_dim="head_dim",
        state_size="state_size",
        num_groups="n_groups",
        expand="expand",
        conv_width="conv_kernel",
        conv_bias="use_conv_bias",
        projection_bias="use_bias",
    ),
    renamed={
        "model.norm": "model.norm_f",
        "model.": "backbone.",
        "embed_tokens": "embeddings",
        "input_layernorm": "norm",
        "mamba": "mixer",
    },
)
BAMBA = Family(
    model_type="bamba",
    architecture="BambaForCausalLM",
    defaults={
        "max_position_embeddings": 262_144,
        "num_key_value_heads": 8,
        "rms_norm_eps": 1e-5,
        "mamba_n_heads": 128,
        "mamba_d_head": "auto",
        "mamba_d_state": 256,
        "mamba_n_groups": 1,
        "mamba_expand": 2,
        "mamba_d_conv": 4,
        "mamba_conv_bias": True,
    },
    mlp_bias="mlp_bias",
    partial_rotary=True,
    mamba=MambaKeys(
        num_heads="mamba_n_heads",
        head_dim="mamba_d_head",
        state_size="mamba_d_state",
        num_groups="mamba_n_groups",
        expand="mamba_expand",
        conv_width="mamba_d_conv",
        conv_bias="mamba_conv_bias",
        projection_bias="mamba_proj_bias",
    ),
    attention_layers="attn_layer_indices",
    renamed={
        "model.norm": "model.final_layernorm",
        "post_attention_layernorm": "pre_ff_layernorm",
        "mlp": "feed_forward",
    },
)


def identify(config: Mapping[str, Any], among: list[Family]) -> Family:
    """The family that the config names, or the first if it names none."""
    if "ssm_cfg" in config and "hidden_size" not in config:
        raise ValueError("this is in mamba_ssm's format (ssm_cfg): convert it to transformers'")
    for key, spellings in (
        ("model_type", lambda family: family.model_type),
        ("architectures", lambda family: [family.architecture]),
    ):
        if (named := config.get(key)) in (None, "", []):
            continue
        # Early conversions spell the architecture "LLaMAForCausalLM".
        matching = [f for f in among if str(spellings(f)).lower() == str(named).lower()]
        if not matching:
            raise refuse(key, " or ".join(repr(spellings(family)) for family in among), named)
        among = matching
    return among[0]
