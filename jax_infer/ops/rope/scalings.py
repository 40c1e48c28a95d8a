"""The ways to stretch RoPE over a longer context, by their names in config.json."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from jax_infer.ops.checks import NOT_NEGATIVE, POSITIVE, flag, refuse
from jax_infer.ops.rope.config import ORIGINAL_LENGTH, RopeConfig

# As in transformers, a scaling ignores the keys of the others. Any other key could matter.
_KNOWN_KEYS = {
    *("rope_theta", "factor", "attention_factor", ORIGINAL_LENGTH),
    *("low_freq_factor", "high_freq_factor", "short_factor", "long_factor"),
    *("beta_fast", "beta_slow", "mscale", "mscale_all_dim", "truncate", "finetuned"),
    *("attn_factor", "extrapolation_factor"),  # YaRN's own names, which vLLM reads
    "partial_rotary_factor",  # only "proportional" still has it here
}


class Frequencies(NamedTuple):
    frequencies: np.ndarray  # radians a position, for each pair
    amplitude: float = 1.0  # the attention factor


class Lengths(NamedTuple):
    """The model's longest context, and the longest at which short inputs keep their frequencies."""

    longest: int
    usual: int


def rope_frequencies(rope: RopeConfig, positions: int) -> Frequencies:
    """The frequencies for a table of `max_positions` rows."""
    if not isinstance(rope.kind, str) or rope.kind not in _SCALINGS:
        raise refuse("rope_type", f"one of {', '.join(map(repr, _SCALINGS))}", rope.kind)
    if unknown := sorted(rope.parameters.keys() - _KNOWN_KEYS, key=str):
        raise ValueError(
            f"the RoPE parameter {unknown[0]!r} is not supported: remove it if it has no effect"
        )
    return _SCALINGS[rope.kind](rope, positions)


def lengths(rope: RopeConfig) -> Lengths:
    """A config's `max_position_embeddings` is often still the length before scaling."""
    stated = rope.model_length()
    if rope.kind == "longrope":
        return Lengths(stated, min(stated, int(rope.number(ORIGINAL_LENGTH))))
    if rope.kind not in ("linear", "dynamic", "yarn"):
        return Lengths(stated, stated)
    if rope.kind == "yarn":
        longest = max(stated, int(rope.number(ORIGINAL_LENGTH) * _stretch(rope)))
    else:
        longest = max(stated, int(stated * rope.number("factor")))
    return Lengths(longest, stated if rope.kind == "dynamic" else longest)


def _plain(rope: RopeConfig) -> np.ndarray:
    return rope.number("rope_theta") ** -(np.arange(0, rope.width, 2) / rope.width)


def _stretch(rope: RopeConfig) -> float:
    if "factor" in rope.parameters:
        return rope.number("factor")
    return rope.model_length() / rope.number(ORIGINAL_LENGTH)


def _dynamic(rope: RopeConfig, positions: int) -> Frequencies:
    """Raise the base, so that the lowest frequency is scaled fully and the highest not at all."""
    stretch = 1 + rope.number("factor") * max(positions / rope.model_length() - 1, 0)
    return Frequencies(_plain(rope) / stretch ** np.linspace(0, 1, rope.width // 2))


def _llama3(rope: RopeConfig, _: int) -> Frequencies:
    """Scale down the frequencies that complete only a few turns within the original context."""
    low, high = rope.number("low_freq_factor"), rope.number("high_freq_factor")
    if high < low:
        raise refuse("high_freq_factor", f"at least low_freq_factor, {low}", high)
    turns = _plain(rope) * rope.number(ORIGINAL_LENGTH) / (2 * math.pi)
    return Frequencies(_plain(rope) * np.interp(turns, [low, high], [1 / rope.number("factor"), 1]))


def _yarn(rope: RopeConfig, _: int) -> Frequencies:
    """As `_llama3`, with a ramp that is linear in the pair's index, and an attention factor."""
    stretch, base = _stretch(rope), rope.number("rope_theta")
    if base <= 1:
        raise refuse("rope_theta", "above 1 for YaRN", base)

    def unless_zero(key: str) -> float:
        return NOT_NEGATIVE.scalar(key, rope.parameters.get(key, 0))

    def pair_that_turns(times: float) -> float:
        return rope.width / 2 * math.log(rope.number(ORIGINAL_LENGTH) / (2 * math.pi * times), base)

    def growth(rate: float) -> float:
        return 1 + 0.1 * rate * math.log(max(stretch, 1))

    fast, slow = unless_zero("beta_fast") or 32, unless_zero("beta_slow") or 1
    if fast < slow:
        raise refuse("beta_fast", f"at least beta_slow, {slow}", fast)
    first, last = pair_that_turns(fast), pair_that_turns(slow)
    if flag("truncate", rope.parameters.get("truncate", True)):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, rope.width - 1)
    ramp = np.clip((np.arange(rope.width // 2) - first) / (last - first or 0.001), 0, 1)
    extrapolation = rope.parameters.get("extrapolation_factor", 1)
    unstretched = (1 - ramp) * NOT_NEGATIVE.scalar("extrapolation_factor", extrapolation)

    own, shared = unless_zero("mscale"), unless_zero("mscale_all_dim")
    amplitude = growth(own) / growth(shared) if own and shared else growth(1)
    amplitude *= rope.number("attn_factor", 1)
    frequencies = _plain(rope) * (unstretched + (1 - unstretched) / stretch)
    return Frequencies(frequencies, rope.number("attention_factor", amplitude))


def _longrope(rope: RopeConfig, positions: int) -> Frequencies:
    """Each frequency has its own factor, from one list for short contexts and one for long."""

    def stretches(key: str) -> np.ndarray:
        listed = rope.parameters.get(key)
        if not isinstance(listed, list | tuple) or len(listed) != rope.width // 2:
            raise refuse(key, f"a list of {rope.width // 2} numbers, one for each pair", listed)
        return np.array([POSITIVE.scalar(f"each of {key}", x) for x in listed])

    short, long = stretches("short_factor"), stretches("long_factor")
    if (original := rope.number(ORIGINAL_LENGTH)) <= 1:
        raise refuse(ORIGINAL_LENGTH, "above 1", original)
    frequencies = _plain(rope) / (long if positions > original else short)
    if "attention_factor" in rope.parameters:
        return Frequencies(frequencies, rope.number("attention_factor"))
    return Frequencies(frequencies, math.sqrt(1 + math.log(max(_stretch(rope), 1), original)))


def _proportional(rope: RopeConfig, _: int) -> Frequencies:
    """Gemma 4's: only the pairs with the highest frequencies turn."""
    if (share := rope.number("partial_rotary_factor")) > 1:
        raise refuse("partial_rotary_factor", "at most 1", share)
    turns = np.arange(rope.width // 2) < share * rope.width // 2
    return Frequencies(np.where(turns, _plain(rope) / rope.number("factor", 1), 0))


_SCALINGS: dict[str, Callable[[RopeConfig, int], Frequencies]] = {
    "default": lambda rope, _: Frequencies(_plain(rope)),
    "linear": lambda rope, _: Frequencies(_plain(rope) / rope.number("factor")),
    "dynamic": _dynamic,
    "llama3": _llama3,
    "yarn": _yarn,
    "longrope": _longrope,
    "proportional": _proportional,
}
