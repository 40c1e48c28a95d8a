"""The sizes of a decoder, read from its config.json."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Self, TypeAlias

from jax_infer.checkpoint.files import INDEX, WHOLE
from jax_infer.models.attention_config import AttentionConfig
from jax_infer.models.config_keys import ConfigKeys
from jax_infer.models.families import Family
from jax_infer.models.mamba_config import MambaConfig
from jax_infer.ops.checks import NOT_NEGATIVE, POSITIVE, integer, refuse, token_id_set
from jax_infer.ops.rope.scalings import Lengths

MixerConfig: TypeAlias = AttentionConfig | MambaConfig

MAX_LAYERS = 1024
MAX_LENGTH = 2**24  # of a model that has no positions to run out of

_QUANTISATION_KEYS = ("quantization_config", "quantization", "compression_config")


@dataclasses.dataclass(frozen=True, kw_only=True)
class ModelConfig:
    vocab_size: int
    hidden_size: int
    intermediate_size: int | None  # None where the layers have no MLP
    mixers: tuple[MixerConfig, ...]  # what each layer mixes its tokens with
    rms_norm_eps: float
    initializer_range: float
    mlp_bias: bool
    float32_residual: bool
    tied_embeddings: bool
    eos_token_ids: tuple[int, ...]

    @classmethod
    def parse(cls, config: Mapping[str, Any], family: Family) -> Self:
        """Read the mapping with transformers' defaults, and refuse what the model cannot honour."""
        keys = ConfigKeys(config, family)
        _check_supported(keys)
        vocab, spread = keys.size("vocab_size"), keys.get("initializer_range", 0.02)
        return cls(
            vocab_size=vocab,
            hidden_size=keys.size("hidden_size"),
            mixers=_mixers(keys, family),
            intermediate_size=keys.size("intermediate_size") if family.mlp else None,
            rms_norm_eps=POSITIVE.scalar(family.norm_eps, keys.get(family.norm_eps, 1e-6)),
            initializer_range=NOT_NEGATIVE.scalar("initializer_range", spread),
            mlp_bias=keys.flag(family.mlp_bias),
            float32_residual=keys.flag(family.float32_residual),
            tied_embeddings=keys.flag("tie_word_embeddings"),
            eos_token_ids=eos_token_ids(keys, vocab),
        )

    @property
    def attention(self) -> AttentionConfig | None:
        return next((m for m in self.mixers if isinstance(m, AttentionConfig)), None)

    @property
    def lengths(self) -> Lengths:
        return self.attention.lengths if self.attention else Lengths(MAX_LENGTH, MAX_LENGTH)


def eos_token_ids(config: Mapping[str, Any], vocab_size: int) -> tuple[int, ...]:
    """`eos_token_id`, which files give as null, an id or a list of ids."""
    ids = config.get("eos_token_id")
    ids = [] if ids is None else [ids] if isinstance(ids, int) else ids
    return token_id_set("eos_token_id", ids, vocab_size)


def _mixers(keys: ConfigKeys, family: Family) -> tuple[MixerConfig, ...]:
    layers = keys.size("num_hidden_layers", most=MAX_LAYERS)
    if family.mamba is None:
        return (AttentionConfig.parse(keys, family),) * layers
    mixers: list[MixerConfig] = [MambaConfig.parse(keys, family.mamba)] * layers
    if key := family.attention_layers:
        if not isinstance(listed := keys.get(key, ()), list | tuple):
            raise refuse(key, "a list of layers", listed)
        # A model that was cut short may still list the layers that it lost.
        for layer in {integer(f"each of {key}", i, low=0) for i in listed} & set(range(layers)):
            mixers[layer] = AttentionConfig.parse(keys, family)
    return tuple(mixers)


def _check_supported(keys: ConfigKeys) -> None:
    if str(activation := keys.get("hidden_act", "silu")).lower() not in ("silu", "swish"):
        raise refuse("hidden_act", "'silu'", activation)
    if (file := keys.get("transformers_weights", WHOLE)) not in (WHOLE, INDEX):
        raise refuse("transformers_weights", f"{WHOLE!r} or {INDEX!r}", file)
    for key in _QUANTISATION_KEYS:
        if keys.get(key):
            raise ValueError(f"quantised checkpoints ({key}) are not supported")
