"""The table of cosines and sines that `apply_rope` reads, from a model's config.json."""

import math
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float32

from jax_infer.ops.checks import POSITIVE, integer, refuse

Json: TypeAlias = Mapping[str, Any]

MAX_POSITIONS = 2**24

_LLAMA3_KEYS = ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings")
_KNOWN_KEYS = {"type", "rope_type", "rope_theta", "partial_rotary_factor", *_LLAMA3_KEYS}
_IMPLIED_PARTIAL_ROTARY = {"bamba": 0.5, "phi": 0.5}


def rope_cache(
    config: Json, max_positions: int, *, layer_type: str | None = None
) -> Float32[Array, "max_positions rotary_dim"]:
    """A row for each position: the cosines of its angles, then their sines.

    `config` is the mapping in config.json, with `rope_theta` and `rope_scaling` or with
    `rope_parameters`. Where those are given for each type of layer, `layer_type` picks one.
    The angles are taken in float64, since float32 loses them at long positions.

    >>> rope_cache({"head_dim": 4, "rope_theta": 10_000}, 101)[100, :2]
    Array([0.8623189, 0.5403023], dtype=float32)
    """
    if not isinstance(config, Mapping):
        raise refuse("config", "the mapping in config.json", config)
    max_positions = integer("max_positions", max_positions, low=1, high=MAX_POSITIONS)
    rope = _parameters(config, layer_type)
    kind = rope.get("rope_type", rope.get("type", None if "factor" in rope else "default"))
    if not isinstance(kind, str) or kind not in _SCALINGS:
        raise refuse("rope_type", " or ".join(map(repr, _SCALINGS)), kind)
    if unknown := sorted(rope.keys() - _KNOWN_KEYS):
        raise ValueError(f"the RoPE parameter {unknown[0]!r} is not supported")

    width = _rotary_dim(config, rope)
    frequencies = _positive(rope, "rope_theta") ** -(np.arange(0, width, 2) / width)
    angles = np.outer(np.arange(max_positions), _SCALINGS[kind](frequencies, rope))
    return jnp.asarray(np.concatenate([np.cos(angles), np.sin(angles)], axis=1, dtype=np.float32))


def _parameters(config: Json, layer_type: str | None) -> Json:
    """The RoPE block in its new spelling, completed from the rest of the config."""
    name = "rope_scaling" if config.get("rope_scaling") else "rope_parameters"
    block = config.get(name) or {}
    if not isinstance(block, Mapping):
        raise refuse(name, "a mapping", block)
    if layer_types := [key for key, value in block.items() if isinstance(value, Mapping)]:
        if layer_type not in layer_types:
            raise refuse("layer_type", " or ".join(map(repr, layer_types)), layer_type)
        block = block[layer_type]
    elif "rope_local_base_freq" in config:
        raise ValueError("the RoPE parameter 'rope_local_base_freq' is not supported")

    partial = _IMPLIED_PARTIAL_ROTARY.get(config.get("model_type", ""), 1.0)
    defaults = {
        "rope_theta": _first(config, "rope_theta", "rotary_emb_base", default=10_000),
        "partial_rotary_factor": _first(
            config, "partial_rotary_factor", "rotary_pct", default=partial
        ),
        "original_max_position_embeddings": config.get("max_position_embeddings"),
    }
    rope = defaults | {key: value for key, value in block.items() if value is not None}
    # transformers lets this one key of the config override the block's.
    if context := config.get("original_max_position_embeddings"):
        rope["original_max_position_embeddings"] = context
    return rope


def _rotary_dim(config: Json, rope: Json) -> int:
    width = config.get("rotary_dim")
    if width is None:
        head_dim = _first(config, "qk_rope_head_dim", "head_dim", default=None)
        if head_dim is None:
            hidden = integer("hidden_size", config.get("hidden_size"), low=1)
            heads = integer("num_attention_heads", config.get("num_attention_heads"), low=1)
            head_dim = hidden // heads
        width = int(integer("head_dim", head_dim, low=2) * _positive(rope, "partial_rotary_factor"))
    if integer("the rotary width", width, low=2) % 2:
        raise refuse("the rotary width", "even", width)
    return width


def _llama3(frequencies: np.ndarray, rope: Json) -> np.ndarray:
    """Slow down the waves that turn only a few times within the original context."""
    factor, low, high, context = (_positive(rope, key) for key in _LLAMA3_KEYS)
    if high < low:
        raise refuse("high_freq_factor", f"at least low_freq_factor, {low}", high)
    turns = frequencies * context / (2 * math.pi)
    return frequencies * np.interp(turns, [low, high], [1 / factor, 1])


_SCALINGS: dict[str, Callable[[np.ndarray, Json], np.ndarray]] = {
    "default": lambda frequencies, _: frequencies,
    "llama3": _llama3,
}


def _first(config: Json, *keys: str, default: Any) -> Any:
    return next((config[key] for key in keys if config.get(key) is not None), default)


def _positive(rope: Json, key: str) -> float:
    return POSITIVE.scalar(key, rope.get(key))
