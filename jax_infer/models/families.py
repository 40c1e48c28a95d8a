"""What tells one family of decoders from another, in its layers and in its config.json."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from jax_infer.ops.checks import refuse


@dataclasses.dataclass(frozen=True, kw_only=True)
class Family:
    """A bias is there or not, or follows the config's key of that name."""

    model_type: str
    architecture: str
    defaults: Mapping[str, Any]  # what transformers takes for a key that is left out
    qkv_bias: bool | str = "attention_bias"
    output_bias: bool | str = "attention_bias"
    mlp_bias: bool | str = False
    head_norms: bool = False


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


def identify(config: Mapping[str, Any], among: list[Family]) -> Family:
    """The family that the config names, or the first if it names none."""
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
