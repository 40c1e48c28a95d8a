"""The table of cosines and sines that `apply_rope` reads, from a model's config.json."""

from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float32

from jax_infer.ops.checks import integer
from jax_infer.ops.rope.config import RopeConfig
from jax_infer.ops.rope.scalings import rope_frequencies

MAX_ENTRIES = 2**31  # 8 GiB
_ROWS_AT_A_TIME = 4096  # so that the float64 angles take little memory


def rope_cache(
    config: Mapping[str, Any], max_positions: int, *, layer_type: str | None = None
) -> Float32[Array, "max_positions rotary_dim"]:
    """A row for each position: the cosines of its angles, then their sines.

    `config` is the mapping in config.json, with `rope_theta` and `rope_scaling` or with
    `rope_parameters`. Where those differ by the type of layer, `layer_type` picks one. The scaling
    is "default", "linear", "dynamic", "llama3", "yarn", "longrope" or "proportional", and its
    attention factor is included. For "dynamic" and "longrope", `max_positions` also fixes the
    frequencies.
    The angles are taken in float64, since float32 loses them at long positions.

    >>> rope_cache({"head_dim": 4, "rope_theta": 10_000}, 101)[100, :2]
    Array([0.8623189, 0.5403023], dtype=float32)
    """
    rope = RopeConfig.parse(config, layer_type)
    most = min(2**24, MAX_ENTRIES // rope.width)
    positions = np.arange(integer("max_positions", max_positions, low=1, high=most))
    frequencies, amplitude = rope_frequencies(rope, len(positions))
    table = np.empty((len(positions), rope.width), np.float32)
    for start in range(0, len(positions), _ROWS_AT_A_TIME):
        rows = slice(start, start + _ROWS_AT_A_TIME)
        angles = np.outer(positions[rows], frequencies)
        table[rows] = amplitude * np.hstack([np.cos(angles), np.sin(angles)])
    return jnp.asarray(table)
