"""The sizes of a decoder, read from its config.json."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Self

from jax_infer.ops.checks import POSITIVE, integer, refuse, token_id_set


@dataclasses.dataclass(frozen=True, kw_only=True)
class ModelConfig:
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_layers: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    max_positions: int
    rms_norm_eps: float
    initializer_range: float
    attention_bias: bool
    mlp_bias: bool
    tied_embeddings: bool
    eos_token_ids: tuple[int, ...]

    @classmethod
    def parse(cls, config: Mapping[str, Any]) -> Self:
        """Read the mapping with transformers' defaults, and refuse what the model cannot honour."""
        if not isinstance(config, Mapping):
            raise refuse("config", "the mapping in config.json", config)
        given = {key: value for key, value in config.items() if value is not None}
        _check_supported(given)

        def size(key: str, default: int | None = None) -> int:
            return integer(key, given.get(key, default), low=1)

        def flag(key: str) -> bool:
            if (value := given.get(key, False)) not in (True, False):
                raise refuse(key, "true or false", value)
            return bool(value)

        vocab, hidden, heads = size("vocab_size"), size("hidden_size"), size("num_attention_heads")
        kv_heads = size("num_key_value_heads", heads)
        if heads % kv_heads:
            raise refuse("num_key_value_heads", f"a divisor of the {heads} heads", kv_heads)
        return cls(
            vocab_size=vocab,
            hidden_size=hidden,
            intermediate_size=size("intermediate_size"),
            num_layers=size("num_hidden_layers"),
            num_heads=heads,
            num_kv_heads=kv_heads,
            head_dim=size("head_dim", hidden // heads),
            max_positions=size("max_position_embeddings", 2048),
            rms_norm_eps=POSITIVE.scalar("rms_norm_eps", given.get("rms_norm_eps", 1e-6)),
            initializer_range=given.get("initializer_range", 0.02),
            attention_bias=flag("attention_bias"),
            mlp_bias=flag("mlp_bias"),
            tied_embeddings=flag("tie_word_embeddings"),
            eos_token_ids=eos_token_ids(given, vocab),
        )


def eos_token_ids(config: Mapping[str, Any], vocab_size: int) -> tuple[int, ...]:
    """`eos_token_id`, which files give as null, an id or a list of ids."""
    ids = config.get("eos_token_id")
    ids = [] if ids is None else [ids] if isinstance(ids, int) else ids
    return token_id_set("eos_token_id", ids, vocab_size)


def _check_supported(config: Mapping[str, Any]) -> None:
    supported = {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "hidden_act": "silu"}
    for key, value in supported.items():
        # Early conversions spell the architecture "LLaMAForCausalLM".
        if str(config.get(key, value)).lower() != str(value).lower():
            raise refuse(key, f"{value!r} (nothing else is supported yet)", config[key])
    if "quantization_config" in config:
        raise ValueError("quantised checkpoints (quantization_config) are not supported")
