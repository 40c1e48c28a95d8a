"""The keys of config.json that the families share. Each family's file adds its own."""

import copy
from collections.abc import Callable, Mapping, Sized
from typing import Annotated, Any, ClassVar, Self, get_args

import pydantic

from jax_infer.checkpoint import quantized
from jax_infer.checkpoint.files import INDEX, WHOLE
from jax_infer.layers.recurrent.mamba2 import checked_dt_limits
from jax_infer.layers.recurrent.mixer import MAX_CONV_WIDTH
from jax_infer.layers.self_attention import HeadSizes
from jax_infer.ops.checks import INT32_MAX, NOT_NEGATIVE, POSITIVE, integer, refuse, token_id_set
from jax_infer.ops.rope.config import RopeConfig
from jax_infer.ops.rope.scalings import Lengths, lengths

MAX_LAYERS = 1024
FULL, SLIDING = "full_attention", "sliding_attention"  # in `layer_types`
UNLIMITED = Lengths(2**24, 2**24)  # for a model that has no positions to run out of

_KEY = "\0"  # stands for a key's name in an error, until `parse` fills that in
# The multimodal checkpoints whose text model loads, each with that model's type
_TEXT_MODELS = {name: f"{name}_text" for name in ("gemma3", "gemma4", "qwen3_5", "qwen3_5_moe")}
_TEXT_MODELS |= {"gemma4_unified": "gemma4_unified_text", "mistral3": "mistral"}
# Types of model that are a built-in family under another name, with the defaults that differ
_ALIASES: dict[str, tuple[str, dict[str, Any]]] = {
    "ministral": ("mistral", {}),
    "gemma4_unified_text": (
        "gemma4_text",
        {
            "hidden_size_per_layer_input": 0,
            "sliding_window": 1024,
            "max_position_embeddings": 262_144,
        },
    ),
}
# A multimodal config gives these beside its `text_config`, and they win.
_OUTER_KEYS = "dtype", "torch_dtype", "eos_token_id", "tie_word_embeddings", *quantized.KEYS


def checked_by(check: Callable[..., Any], **bounds: Any) -> Any:
    """A validator from one of the library's checks, so that errors read as they do elsewhere."""
    return pydantic.PlainValidator(lambda value: check(_KEY, value, **bounds))


def _flag(name: str, value: Any) -> bool:
    if value not in (True, False, None):
        raise refuse(name, "true or false", value)
    return bool(value)


def _layer_indices(name: str, listed: Any) -> frozenset[int]:
    if not isinstance(listed, list | tuple):
        raise refuse(name, "a list of layers", listed)
    return frozenset(integer(f"each of {name}", index, low=0) for index in listed)


def one_of(*allowed: Any) -> Any:
    """A validator for a key of which only some values can be honoured."""

    def check(name: str, value: Any) -> Any:
        if value not in allowed:
            raise refuse(name, " or ".join(map(repr, allowed)), value)
        return value

    return checked_by(check)


def each_of(*allowed: str) -> Any:
    """The same for a list, such as the kind of each layer."""

    def check(name: str, listed: Any) -> tuple[str, ...]:
        if not isinstance(listed, list | tuple):
            raise refuse(name, "a list", listed)
        for kind in (kind for kind in listed if kind not in allowed):
            raise refuse(f"each of {name}", " or ".join(map(repr, allowed)), kind)
        return tuple(listed)

    return checked_by(check)


LayerIndices = Annotated[frozenset[int], checked_by(_layer_indices)]
Count = Annotated[int, checked_by(integer, low=0, high=INT32_MAX)]
Size = Annotated[int, checked_by(integer, low=1, high=INT32_MAX)]
Integer = Annotated[int, checked_by(integer, low=-INT32_MAX)]
Positive = Annotated[float, checked_by(POSITIVE.scalar)]
NotNegative = Annotated[float, checked_by(NOT_NEGATIVE.scalar)]
Flag = Annotated[bool, checked_by(_flag)]


class DecoderConfig(pydantic.BaseModel, frozen=True, extra="allow"):
    """Defaults are transformers'.

    A null counts as left out, except that a `Flag` is then false, and a type with None takes it.
    """

    MODEL_TYPE: ClassVar[str]
    ARCHITECTURE: ClassVar[str]
    OVERFLOWS_FLOAT16: ClassVar[bool] = False
    NORMS_ADD_ONE: ClassVar[bool] = False  # to their scale
    READS_HIDDEN_ACT: ClassVar[bool] = True  # which then has to be SiLU

    vocab_size: Size
    hidden_size: Size
    num_hidden_layers: Annotated[int, checked_by(integer, low=1, high=MAX_LAYERS)]
    rms_norm_eps: Positive = 1e-6
    initializer_range: NotNegative = 0.02
    tie_word_embeddings: Flag = False
    _given: dict[str, Any] = pydantic.PrivateAttr(default_factory=dict)

    @classmethod
    def parse(cls, config: Mapping[str, Any]) -> Self:
        """Refuses whatever the model could not honour."""
        identify(config := text_config(config), among=[cls])
        _check_supported(config, cls)
        nullable = {
            field.alias or name
            for name, field in cls.model_fields.items()
            if field.annotation is bool or type(None) in get_args(field.annotation)
        }
        given = {k: value for k, value in config.items() if value is not None or k in nullable}
        try:
            parsed = cls.model_validate(given | {"model_type": cls.MODEL_TYPE})
        except pydantic.ValidationError as errors:
            error = errors.errors()[0]
            key = str(error["loc"][0]) if error["loc"] else ""
            fault = str(error.get("ctx", {}).get("error", f"{_KEY}: {error['msg']}"))
            fault = f"{_KEY} is missing" if error["type"] == "missing" else fault
            raise ValueError(fault.replace(_KEY, key)) from None
        parsed._given.update(copy.deepcopy(dict(config)))
        return parsed

    @property
    def stored(self) -> dict[str, Any]:
        """What a saved model's config.json holds: every key that was given, read here or not."""
        family = {"model_type": self.MODEL_TYPE, "architectures": [self.ARCHITECTURE]}
        of_the_old_files = "transformers_weights", "auto_map", *quantized.KEYS
        return {k: v for k, v in self._given.items() if k not in of_the_old_files} | family

    @property
    def lengths(self) -> Lengths:
        return UNLIMITED

    @property
    def mapping(self) -> dict[str, Any]:
        """The config with its defaults filled in, and without nulls."""
        return {key: value for key, value in self if value is not None}

    def _check_one_for_each_layer(self, key: str, listed: Sized | None) -> None:
        """A model that was cut short may still list the layers that it lost."""
        if listed is not None and len(listed) < (layers := self.num_hidden_layers):
            raise refuse(key, f"as long as num_hidden_layers, {layers}", listed)

    def _compared(self) -> list[Any]:
        return [getattr(self, name) for name in type(self).model_fields]

    def __eq__(self, other: Any) -> bool:
        """Flax compares a module's attributes, and keys such as `_name_or_path` must not count."""
        return type(other) is type(self) and self._compared() == other._compared()

    def __hash__(self) -> int:
        return hash((type(self), self.vocab_size, self.hidden_size, self.num_hidden_layers))


class AttentionConfig(DecoderConfig, frozen=True):
    """For a family with attention."""

    PARTIAL_ROTARY: ClassVar[bool] = False

    intermediate_size: Size
    num_attention_heads: Size
    num_key_value_heads: Size | None = None  # None is as many as num_attention_heads
    head_dim: Size | None = None  # None is hidden_size / num_attention_heads
    max_position_embeddings: Size
    is_causal: Flag | None = True

    @property
    def has_attention(self) -> bool:
        """Whether any layer has it. If none has, the keys above do not matter."""
        return True

    @property
    def has_one_rope(self) -> bool:
        """False if it has none, or one for each type of layer."""
        return self.has_attention

    @property
    def heads(self) -> HeadSizes:
        heads = self.num_attention_heads
        head_dim = integer("head_dim", self.head_dim or self.hidden_size // heads, low=1)
        return HeadSizes(heads, self.num_key_value_heads or heads, head_dim)

    @property
    def rope(self) -> RopeConfig:
        return RopeConfig.parse(self.mapping)

    @property
    def lengths(self) -> Lengths:
        if self.has_one_rope:
            return lengths(self.rope)
        return Lengths(*[self.max_position_embeddings] * 2) if self.has_attention else UNLIMITED

    def _compared(self) -> list[Any]:
        return [*super()._compared(), self.rope if self.has_one_rope else None]

    @pydantic.model_validator(mode="after")
    def _check_attention(self) -> Self:
        self._check_layers()
        if not self.has_attention:
            return self
        heads, kv_heads, head_dim = self.heads
        if heads % kv_heads:
            raise refuse("num_key_value_heads", f"a divisor of the {heads} heads", kv_heads)
        if self.is_causal is False:
            raise ValueError("attention that is not causal (is_causal) is not supported")
        if self.has_one_rope:
            self._check_rotary_width(self.rope.width, head_dim)
        return self

    def _check_layers(self) -> None:
        """That the config says what kind each layer is. It comes before the other checks."""

    def _check_rotary_width(self, width: int, head_dim: int) -> None:
        if width > head_dim or (width < head_dim and not self.PARTIAL_ROTARY):
            raise ValueError(
                f"{self.ARCHITECTURE} rotates {'at most ' * self.PARTIAL_ROTARY}whole heads of "
                f"{head_dim}, but the rotary width (from partial_rotary_factor, rotary_dim or the "
                f"like) is {width}"
            )
        # Bamba's first configs have this key, which some engines read and transformers does not.
        if (stated := self.mapping.get("attn_rotary_emb", width)) != width:
            raise refuse("attn_rotary_emb", f"the rotary width, {width}", stated)


class SlidingWindowConfig(AttentionConfig, frozen=True):
    """For a family in which some layers may see only their last `sliding_window` keys."""

    sliding_window: Size | None = None
    layer_types: Annotated[Any, each_of(FULL, SLIDING)] | None = None

    def layer_type(self, index: int) -> str:
        if self.layer_types is not None:
            return str(self.layer_types[index])
        return SLIDING if self._slides_by_default(index) else FULL

    def window(self, index: int) -> int | None:
        return self.sliding_window if self.layer_type(index) == SLIDING else None

    def _slides_by_default(self, index: int) -> bool:
        return True

    def _check_layers(self) -> None:
        self._check_one_for_each_layer("layer_types", self.layer_types)


class FullAttentionConfig(AttentionConfig, frozen=True):
    """For a family whose config can name a sliding window. No layer may use one."""

    use_sliding_window: Flag = True
    sliding_window: object | None = None
    max_window_layers: Integer = 0  # the window applies from this layer on
    layer_types: Any = None

    @pydantic.model_validator(mode="after")
    def _check_no_window(self) -> Self:
        window, key = self.sliding_window if self.use_sliding_window else None, "layer_types"
        if window is not None and integer("sliding_window", window, low=1) >= self.lengths.longest:
            return self
        if self.layer_types is None:
            key = "sliding_window"
            slides = window is not None and self.max_window_layers < self.num_hidden_layers
        elif not isinstance(self.layer_types, list | tuple):
            raise refuse(key, "a list", self.layer_types)
        else:
            others = [kind for kind in self.layer_types if kind != "full_attention"]
            if others and others[0] != "sliding_attention":
                raise refuse(f"each of {key}", "'full_attention'", others[0])
            slides = bool(others)
        if slides:
            raise ValueError(
                f"a sliding window is in use ({key}), which this family does not support"
            )
        return self


def _size_or_auto(name: str, value: Any) -> int | None:
    return None if value == "auto" else integer(name, value, low=1, high=INT32_MAX)


ConvWidth = Annotated[int, checked_by(integer, low=1, high=MAX_CONV_WIDTH)]
SizeOrAuto = Annotated[Any, checked_by(_size_or_auto)]


class MambaConfig(DecoderConfig, frozen=True):
    """For a family with Mamba2 layers. These are Bamba's keys, and others give aliases for them."""

    mamba_n_heads: Size = 128
    mamba_d_head: SizeOrAuto = None
    mamba_d_state: Size = 256
    mamba_n_groups: Size = 1
    mamba_expand: Positive = 2
    mamba_d_conv: ConvWidth = 4
    mamba_conv_bias: Flag = True
    mamba_proj_bias: Flag = False
    time_step_limit: Annotated[Any, checked_by(checked_dt_limits)] = (0, float("inf"))

    @property
    def mamba_width(self) -> int:
        return int(self.mamba_expand * self.hidden_size)

    @property
    def mixer_options(self) -> dict[str, Any]:
        """Arguments for `Mamba2Mixer`."""
        return {
            "num_heads": self.mamba_n_heads,
            "head_dim": self.mamba_d_head or self.mamba_width // self.mamba_n_heads,
            "state_size": self.mamba_d_state,
            "num_groups": self.mamba_n_groups,
            "conv_width": self.mamba_d_conv,
            "conv_bias": self.mamba_conv_bias,
            "projection_bias": self.mamba_proj_bias,
            "dt_limits": self.time_step_limit,
        }

    @pydantic.model_validator(mode="after")
    def _check_mamba(self) -> Self:
        def key(field: str) -> str:
            return type(self).model_fields[field].alias or field

        heads, head_dim = self.mamba_n_heads, self.mixer_options["head_dim"]
        if heads * head_dim != (width := self.mamba_width) or not width:
            raise ValueError(
                f"{key('mamba_n_heads')} times {key('mamba_d_head')} must be {key('mamba_expand')} "
                f"times hidden_size, which is {width}, got {heads} times {head_dim}"
            )
        if heads % (groups := self.mamba_n_groups):
            raise refuse(key("mamba_n_groups"), f"a divisor of the {heads} heads", groups)
        return self


def text_config(config: Mapping[str, Any]) -> Any:
    """The config of a checkpoint's text model, under the type that a built-in family has."""
    if not isinstance(config, Mapping):
        return config
    if (outer := str(config.get("model_type"))) in _TEXT_MODELS:
        if not isinstance(text := config.get("text_config"), Mapping):
            raise refuse("text_config", "the text model's config", text)
        shared = {key: config[key] for key in _OUTER_KEYS if config.get(key) is not None}
        config = {"model_type": _TEXT_MODELS[outer], **text, **shared, "architectures": None}
    if (alias := str(config.get("model_type"))) in _ALIASES:
        model_type, defaults = _ALIASES[alias]
        config = {**defaults, **config, "model_type": model_type, "architectures": None}
    return config


def identify(config: Mapping[str, Any], among: list[type[DecoderConfig]]) -> type[DecoderConfig]:
    """The family that the config names, or the first if it names none."""
    if not isinstance(config, Mapping):
        raise refuse("config", "the mapping in config.json", config)
    if "ssm_cfg" in config and "hidden_size" not in config:
        raise ValueError("this is in mamba_ssm's format (ssm_cfg): convert it to transformers'")
    for key, spelling in (
        ("model_type", lambda family: family.MODEL_TYPE),
        ("architectures", lambda family: [family.ARCHITECTURE]),
    ):
        if (named := config.get(key)) in (None, "", []):
            continue
        # Early conversions spell the architecture "LLaMAForCausalLM".
        matching = [f for f in among if str(spelling(f)).lower() == str(named).lower()]
        if not matching:
            raise refuse(key, " or ".join(repr(spelling(family)) for family in among), named)
        among = matching
    return among[0]


def eos_token_ids(config: Mapping[str, Any], vocab_size: int) -> tuple[int, ...]:
    """`eos_token_id`, which files give as null, an id or a list of ids."""
    ids = config.get("eos_token_id")
    ids = [] if ids is None else [ids] if isinstance(ids, int) else ids
    return token_id_set("eos_token_id", ids, vocab_size)


def _check_supported(config: Mapping[str, Any], family: type[DecoderConfig]) -> None:
    activation = config.get("hidden_act") or "silu"
    if family.READS_HIDDEN_ACT and str(activation).lower() not in ("silu", "swish"):
        raise refuse("hidden_act", "'silu'", activation)
    if (file := config.get("transformers_weights") or WHOLE) not in (WHOLE, INDEX):
        raise refuse("transformers_weights", f"{WHOLE!r} or {INDEX!r}", file)
    quantized.Quantization.parse(config)
