"""The sizes of a decoder's attention layers."""

import dataclasses
from typing import Self

from jax_infer.models.config_keys import ConfigKeys
from jax_infer.models.families import Family
from jax_infer.ops.checks import integer, refuse
from jax_infer.ops.rope.config import RopeConfig
from jax_infer.ops.rope.scalings import Lengths, lengths


@dataclasses.dataclass(frozen=True, kw_only=True)
class AttentionConfig:
    num_heads: int
    num_kv_heads: int
    head_dim: int
    rotary_width: int
    lengths: Lengths
    qkv_bias: bool
    output_bias: bool
    head_norms: bool

    @classmethod
    def parse(cls, keys: ConfigKeys, family: Family) -> Self:
        heads = keys.size("num_attention_heads")
        kv_heads = keys.size("num_key_value_heads", heads)
        head_dim = keys.size("head_dim", keys.size("hidden_size") // heads)
        if heads % kv_heads:
            raise refuse("num_key_value_heads", f"a divisor of the {heads} heads", kv_heads)
        if not keys.flag("is_causal", True):
            raise ValueError("attention that is not causal (is_causal) is not supported")
        rope = RopeConfig.parse(keys)
        if rope.width > head_dim or (rope.width < head_dim and not family.partial_rotary):
            raise ValueError(
                f"{family.architecture} rotates {'at most ' * family.partial_rotary}whole heads "
                f"of {head_dim}, but the rotary width (from partial_rotary_factor, rotary_dim or "
                f"the like) is {rope.width}"
            )
        # Bamba's first configs have this key, which some engines read and transformers does not.
        if (stated := keys.get("attn_rotary_emb", rope.width)) != rope.width:
            raise refuse("attn_rotary_emb", f"the rotary width, {rope.width}", stated)
        reach = lengths(rope)
        if family.mamba is None:  # a hybrid's layer_types tells its two kinds of layer apart
            _check_no_window(keys, reach.longest)
        return cls(
            num_heads=heads,
            num_kv_heads=kv_heads,
            head_dim=head_dim,
            rotary_width=rope.width,
            lengths=reach,
            qkv_bias=keys.flag(family.qkv_bias),
            output_bias=keys.flag(family.output_bias),
            head_norms=family.head_norms,
        )


def _check_no_window(keys: ConfigKeys, longest: int) -> None:
    """Qwen's configs name a window even where no layer has one."""
    window = keys.get("sliding_window") if keys.flag("use_sliding_window") else None
    if window is not None and integer("sliding_window", window, low=1) >= longest:
        return
    if (key := "layer_types") in keys:
        if not isinstance(keys[key], list | tuple):
            raise refuse(key, "a list", keys[key])
        others = [kind for kind in keys[key] if kind != "full_attention"]
        if others and others[0] != "sliding_attention":
            raise refuse(f"each of {key}", "'full_attention'", others[0])
        sliding = bool(others)
    else:
        key, first = "sliding_window", keys.get("max_window_layers")
        layers = keys.size("num_hidden_layers")
        sliding = window is not None and integer("max_window_layers", first, low=0) < layers
    if sliding:
        raise ValueError(f"a sliding window is in use ({key}), which is not supported")
