"""One layer's RoPE settings, from any of the spellings that config.json files use."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Self, TypeAlias

from jax_infer.ops.checks import POSITIVE, integer, refuse

Json: TypeAlias = Mapping[str, Any]

MAX_WIDTH = 4096
ORIGINAL_LENGTH = "original_max_position_embeddings"

_FULL, _SLIDING = "full_attention", "sliding_attention"
_OTHER_NAMES = {
    "head_dim": ("head_dim", "attention_head_dim", "kv_channels"),
    "rotary_dim": ("rotary_dim", "qk_rope_head_dim"),
    "rope_theta": ("rope_theta", "rotary_emb_base", "global_rope_theta"),
    "partial_rotary_factor": ("partial_rotary_factor", "rotary_pct", "rope_pct"),
}
# What transformers takes for a key that a family's config leaves out.
_IMPLIED: dict[str, dict[str, Any]] = {
    "head_dim": {"qwen3": 128} | dict.fromkeys(("gemma", "gemma2", "gemma3_text"), 256),
    "partial_rotary_factor": dict.fromkeys(("gpt_neox", "stablelm"), 0.25)
    | dict.fromkeys(("qwen3_next", "qwen3_5_text", "qwen3_5_moe_text"), 0.25)
    | dict.fromkeys(("persimmon", "phi", "recurrent_gemma"), 0.5)
    | dict.fromkeys(("bamba", "glm", "glm4", "glm4_moe", "nemotron"), 0.5),
    # Dozens of families have a base of their own, so any other has to state it.
    "rope_theta": {"gemma3_text": 1e6, "gpt_oss": 1.5e5}
    | dict.fromkeys(("granitemoehybrid", "qwen3_moe", "qwen3_5_text", "qwen3_5_moe_text"), 1e4)
    | dict.fromkeys(("", "bamba", "codegen", "falcon", "gemma", "gemma2", "gpt_neox", "gptj"), 1e4)
    | dict.fromkeys(("llama", "mistral", "phi", "phi3", "qwen2", "qwen3", "stablelm"), 1e4),
    "rope_local_base_freq": {"gemma3_text": 1e4},
}


@dataclasses.dataclass(frozen=True)
class RopeConfig:
    kind: Any  # as the file names it
    width: int  # rotary_dim: how many of a head's entries are rotated
    length: Any  # the config's max_position_embeddings
    parameters: Json  # as `rope_parameters`, completed from the rest of the config

    @classmethod
    def parse(cls, config: Json, layer_type: str | None = None) -> Self:
        if not isinstance(config, Mapping):
            raise refuse("config", "the mapping in config.json", config)
        if "text_config" in config and not config.keys() & {"head_dim", "num_attention_heads"}:
            raise ValueError("this is a multimodal config: pass its 'text_config'")
        config = _completed(config)
        block, length = _block(config, layer_type), config.get("max_position_embeddings")
        parameters = {
            "rope_theta": config.get("rope_theta"),
            "partial_rotary_factor": config.get("partial_rotary_factor", 1),
            ORIGINAL_LENGTH: 4096 if config.get("model_type") == "phi3" else length,
        } | _given(block)
        # transformers lets this one key of the config override the block's.
        if ORIGINAL_LENGTH in config:
            parameters[ORIGINAL_LENGTH] = config[ORIGINAL_LENGTH]
        unnamed = (
            None if parameters.keys() & {"factor", "short_factor", "long_factor"} else "default"
        )
        kind = parameters.pop("rope_type", parameters.pop("type", unnamed))
        if kind == "su" or (kind == "yarn" and config.get("model_type") == "phi3"):
            kind = "longrope"  # as the first Phi-3 checkpoints called it
        # "proportional" pairs the whole head, and gives the pairs past the share no frequency.
        share = 1 if kind == "proportional" else parameters.pop("partial_rotary_factor")
        width = _width(config, share)
        return cls(kind, width, length, parameters)

    def number(self, key: str, default: float | None = None) -> float:
        return POSITIVE.scalar(key, self.parameters.get(key, default))

    def model_length(self) -> int:
        return integer("max_position_embeddings", self.length, low=1)


def _given(mapping: Json) -> dict[str, Any]:
    return {key: value for key, value in mapping.items() if value is not None}


def _completed(config: Json) -> Json:
    given = _given(config)
    family = str(given.get("model_type", ""))
    completed = {key: of[family] for key, of in _IMPLIED.items() if family in of}
    # Model cards tell users to add `rope_scaling`. The saved `rope_theta` still applies then.
    if isinstance(saved := given.get("rope_parameters"), Mapping):
        completed |= _given(
            {key: saved.get(key) for key in ("rope_theta", "partial_rotary_factor")}
        )
    completed |= given
    for key, names in _OTHER_NAMES.items():
        completed |= next(({key: given[name]} for name in names if name in given), {})
    return completed


def _block(config: Json, layer_type: str | None) -> Json:
    name = "rope_scaling" if config.get("rope_scaling") else "rope_parameters"
    block = config.get(name) or {}
    if not isinstance(block, Mapping):
        raise refuse(name, "a mapping", block)
    by_layer = {key: value for key, value in block.items() if isinstance(value, Mapping)}
    if not (by_layer := by_layer or _by_layer_in_the_old_spelling(config, block)):
        listed = config.get("layer_types")
        if layer_type is None or not isinstance(listed, list | tuple) or not listed:
            return block
        by_layer = dict.fromkeys(map(str, listed), block)
    if len(by_layer) == 1 and layer_type is None:
        (layer_type,) = by_layer
    if not isinstance(layer_type, str) or layer_type not in by_layer:
        raise refuse("layer_type", " or ".join(map(repr, by_layer)), layer_type)
    return by_layer[layer_type]


def _by_layer_in_the_old_spelling(config: Json, block: Json) -> dict[str, Json]:
    if "rope_local_base_freq" in config:  # Gemma 3
        return {_FULL: block, _SLIDING: {"rope_theta": config["rope_local_base_freq"]}}
    if "local_rope_theta" in config:  # ModernBERT
        return {_FULL: block, _SLIDING: {"rope_theta": config["local_rope_theta"], **block}}
    if config.get("model_type") == "olmo3":
        return {_FULL: block, _SLIDING: {}}
    return {}


def _width(config: Json, share: Any) -> int:
    width = config.get("rotary_dim")
    if width is None:
        head_dim = config.get("head_dim")
        if head_dim is None:
            hidden = integer("hidden_size", config.get("hidden_size"), low=1)
            heads = integer("num_attention_heads", config.get("num_attention_heads"), low=1)
            head_dim = hidden // heads
        share = POSITIVE.scalar("partial_rotary_factor", share)
        if share > 1:
            raise refuse("partial_rotary_factor", "at most 1", share)
        width = int(integer("head_dim", head_dim, low=2) * share)
    if integer("the rotary width", width, low=2, high=MAX_WIDTH) % 2:
        raise refuse("the rotary width", "even", width)
    return int(width)
