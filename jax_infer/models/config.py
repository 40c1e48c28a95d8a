"""The sizes of a decoder, read from its config.json."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Self

from jax_infer.models.checkpoint import INDEX, WHOLE
from jax_infer.models.families import Family, identify
from jax_infer.ops.checks import NOT_NEGATIVE, POSITIVE, integer, refuse, token_id_set
from jax_infer.ops.rope_config import RopeConfig
from jax_infer.ops.rope_scalings import Lengths, lengths

MAX_LAYERS = 1024

_QUANTISATION_KEYS = ("quantization_config", "quantization", "compression_config")


@dataclasses.dataclass(frozen=True, kw_only=True)
class ModelConfig:
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_layers: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    lengths: Lengths
    rms_norm_eps: float
    initializer_range: float
    qkv_bias: bool
    output_bias: bool
    mlp_bias: bool
    head_norms: bool
    tied_embeddings: bool
    eos_token_ids: tuple[int, ...]

    @classmethod
    def parse(cls, config: Mapping[str, Any], family: Family) -> Self:
        """Read the mapping with transformers' defaults, and refuse what the model cannot honour."""
        given = with_defaults(config, family)
        _check_supported(given)

        def size(key: str, default: int | None = None, most: int = 2**31 - 1) -> int:
            return integer(key, given.get(key, default), low=1, high=most)

        def bias(key: bool | str) -> bool:
            return key if isinstance(key, bool) else _flag(given, key)

        vocab, hidden, heads = size("vocab_size"), size("hidden_size"), size("num_attention_heads")
        kv_heads, head_dim = size("num_key_value_heads", heads), size("head_dim", hidden // heads)
        if heads % kv_heads:
            raise refuse("num_key_value_heads", f"a divisor of the {heads} heads", kv_heads)
        rope = RopeConfig.parse(given)
        if rope.width != head_dim:
            raise ValueError(
                f"{family.architecture} rotates whole heads of {head_dim}, but the rotary width "
                f"(from partial_rotary_factor, rotary_dim or the like) is {rope.width}"
            )
        layers, reach = size("num_hidden_layers", most=MAX_LAYERS), lengths(rope)
        _check_no_window(given, layers, reach.longest)
        spread = given.get("initializer_range", 0.02)
        return cls(
            vocab_size=vocab,
            hidden_size=hidden,
            intermediate_size=size("intermediate_size"),
            num_layers=layers,
            num_heads=heads,
            num_kv_heads=kv_heads,
            head_dim=head_dim,
            lengths=reach,
            rms_norm_eps=POSITIVE.scalar("rms_norm_eps", given.get("rms_norm_eps", 1e-6)),
            initializer_range=NOT_NEGATIVE.scalar("initializer_range", spread),
            qkv_bias=bias(family.qkv_bias),
            output_bias=bias(family.output_bias),
            mlp_bias=bias(family.mlp_bias),
            head_norms=family.head_norms,
            tied_embeddings=_flag(given, "tie_word_embeddings"),
            eos_token_ids=eos_token_ids(given, vocab),
        )


def with_defaults(config: Mapping[str, Any], family: Family) -> dict[str, Any]:
    """The config with its family's defaults, and without the keys that are null."""
    if not isinstance(config, Mapping):
        raise refuse("config", "the mapping in config.json", config)
    identify(config, among=[family])
    whole = {**family.defaults, **config, "model_type": family.model_type}
    return {key: value for key, value in whole.items() if value is not None}


def eos_token_ids(config: Mapping[str, Any], vocab_size: int) -> tuple[int, ...]:
    """`eos_token_id`, which files give as null, an id or a list of ids."""
    ids = config.get("eos_token_id")
    ids = [] if ids is None else [ids] if isinstance(ids, int) else ids
    return token_id_set("eos_token_id", ids, vocab_size)


def _flag(config: Mapping[str, Any], key: str, default: bool = False) -> bool:
    if (value := config.get(key, default)) not in (True, False):
        raise refuse(key, "true or false", value)
    return bool(value)


def _check_supported(config: Mapping[str, Any]) -> None:
    if str(activation := config.get("hidden_act", "silu")).lower() not in ("silu", "swish"):
        raise refuse("hidden_act", "'silu'", activation)
    if not _flag(config, "is_causal", True):
        raise ValueError("attention that is not causal (is_causal) is not supported")
    if (file := config.get("transformers_weights", WHOLE)) not in (WHOLE, INDEX):
        raise refuse("transformers_weights", f"{WHOLE!r} or {INDEX!r}", file)
    for key in _QUANTISATION_KEYS:
        if config.get(key):
            raise ValueError(f"quantised checkpoints ({key}) are not supported")


def _check_no_window(config: Mapping[str, Any], layers: int, longest: int) -> None:
    """Qwen's configs name a window even where no layer has one."""
    window = config.get("sliding_window") if _flag(config, "use_sliding_window") else None
    if window is not None and integer("sliding_window", window, low=1) >= longest:
        return
    if (key := "layer_types") in config:
        if not isinstance(config[key], list | tuple):
            raise refuse(key, "a list", config[key])
        others = [kind for kind in config[key] if kind != "full_attention"]
        if others and others[0] != "sliding_attention":
            raise refuse(f"each of {key}", "'full_attention'", others[0])
        sliding = bool(others)
    else:
        key, first = "sliding_window", config.get("max_window_layers")
        sliding = window is not None and integer("max_window_layers", first, low=0) < layers
    if sliding:
        raise ValueError(f"a sliding window is in use ({key}), which is not supported")
