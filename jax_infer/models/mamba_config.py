"""The sizes of a decoder's Mamba2 layers."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, Self

from jax_infer.models.config_keys import ConfigKeys
from jax_infer.models.families import MambaKeys
from jax_infer.ops.checks import NOT_NEGATIVE, POSITIVE, flag, integer, refuse

MAX_CONV_WIDTH = 64


@dataclasses.dataclass(frozen=True, kw_only=True)
class MambaConfig:
    num_heads: int
    head_dim: int
    state_size: int
    num_groups: int
    conv_width: int
    conv_bias: bool
    projection_bias: bool
    dt_limits: tuple[float, float]

    @classmethod
    def parse(cls, keys: ConfigKeys, names: MambaKeys) -> Self:
        heads, groups = keys.size(names.num_heads), keys.size(names.num_groups)
        inner = int(POSITIVE.scalar(names.expand, keys.get(names.expand)) * keys["hidden_size"])
        derived = keys.get(names.head_dim) == "auto"
        head_dim = inner // heads if derived else keys.size(names.head_dim)
        if heads * head_dim != inner or not inner:
            raise ValueError(
                f"{names.num_heads} times {names.head_dim} must be {names.expand} times "
                f"hidden_size, which is {inner}, got {heads} times {head_dim}"
            )
        if heads % groups:
            raise refuse(names.num_groups, f"a divisor of the {heads} heads", groups)
        return cls(
            num_heads=heads,
            head_dim=head_dim,
            state_size=keys.size(names.state_size),
            num_groups=groups,
            conv_width=keys.size(names.conv_width, most=MAX_CONV_WIDTH),
            conv_bias=keys.flag(names.conv_bias),
            projection_bias=keys.flag(names.projection_bias),
            dt_limits=_dt_limits("time_step_limit", keys.get("time_step_limit", (0, None))),
        )

    @classmethod
    def checked(cls, *, dt_limits: Any, conv_width: int, **rest: Any) -> Self:
        """From a caller's arguments, where `parse` takes a config's keys."""
        own: dict[str, Any] = {
            name: flag(name, value) if name.endswith("bias") else integer(name, value, low=1)
            for name, value in rest.items()
        }
        if (heads := own["num_heads"]) % own["num_groups"]:
            raise refuse("num_groups", f"a divisor of the {heads} heads", own["num_groups"])
        conv_width = integer("conv_width", conv_width, low=1, high=MAX_CONV_WIDTH)
        return cls(dt_limits=_dt_limits("dt_limits", dt_limits), conv_width=conv_width, **own)


def _dt_limits(name: str, pair: Any) -> tuple[float, float]:
    if not isinstance(pair, list | tuple) or len(pair) != 2:
        raise refuse(name, "a lowest and a highest step", pair)
    low, high = pair
    # JSON has no infinity, so each tool that writes one has a spelling of its own.
    high = high.get("__float__", high) if isinstance(high, Mapping) else high
    unbounded = high in (None, "Infinity", "inf") or (isinstance(high, float) and high > 1e38)
    low = NOT_NEGATIVE.scalar(f"the low end of {name}", low)
    high = math.inf if unbounded else POSITIVE.scalar(f"the high end of {name}", high)
    if high < low:
        raise refuse(name, "a lowest and a highest step", pair)
    return low, high
