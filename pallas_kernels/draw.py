"""The arithmetic of drawing a token, in jnp that runs both inside the kernel and under XLA.

A row is cut into blocks of `BLOCK` tokens. One Gumbel race among the blocks' masses picks a
block, and a second one among its tokens picks the token. That is an exact draw from the softmax
which reads the logits once and needs noise for only a few thousand entries of a row.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

BLOCK = 2048

_NONE = np.iinfo(np.int32).max
_LOG2_E = 1.4426950408889634
_GREEDY_BELOW, _HOTTEST = 1e-37, 1e37  # beyond these, a reciprocal may not fit in float32
_BLOCK_RACE, _TOKEN_RACE = 0, 1


class Row(NamedTuple):
    """What a draw needs beside the logits: scalars for one row, or `[batch]` arrays."""

    key_high: jax.Array
    key_low: jax.Array
    temperature: jax.Array
    cutoff: jax.Array  # logits below this are filtered out,
    last_tie: jax.Array  # and so are those equal to it whose token id is above this


def is_greedy(temperature: jax.Array) -> jax.Array:
    return temperature < _GREEDY_BELOW


def log_weight(x: jax.Array, peak: jax.Array, temperature: jax.Array) -> jax.Array:
    """`(x - peak) / temperature`, which stays 0 at an infinite peak."""
    scale = 1 / jnp.where(is_greedy(temperature), 1.0, jnp.minimum(temperature, _HOTTEST))
    return jnp.where(x == peak, 0.0, (x - peak) * scale)


def filtered(x: jax.Array, ids: jax.Array, row: Row) -> jax.Array:
    """The logits with those that the filters drop at -inf. NaN is never dropped."""
    dropped = (x < row.cutoff) | ((x == row.cutoff) & (ids > row.last_tie))
    return jnp.where(dropped, -jnp.inf, x)


def summarise(x: jax.Array, row: Row) -> tuple[jax.Array, jax.Array]:
    """A block's highest logit, and its mass relative to that."""
    peak = jnp.max(x)
    return peak, jnp.sum(jnp.exp2(log_weight(x, peak, row.temperature) * _LOG2_E))


def pick_block(peaks: jax.Array, masses: jax.Array, ids: jax.Array, row: Row) -> jax.Array:
    """The block to draw from, or -1 if the row holds NaN or nothing but -inf."""
    peak = jnp.max(peaks)
    log_masses = log_weight(peaks, peak, row.temperature) + jnp.log(masses)
    block = _race(peaks, log_masses, ids, _BLOCK_RACE, row)
    return jnp.where((peak > -jnp.inf) & (jnp.sum(masses) > 0), block, -1)


def pick_token(x: jax.Array, peak: jax.Array, ids: jax.Array, row: Row) -> jax.Array:
    """The token drawn from one block, whose highest logit is `peak`."""
    return _race(x, log_weight(x, peak, row.temperature), ids, _TOKEN_RACE, row)


def _race(x: jax.Array, log_mass: jax.Array, ids: jax.Array, race: int, row: Row) -> jax.Array:
    """An id drawn in proportion to its mass. When greedy, the lowest id with the highest `x`."""
    counter = ids.astype(jnp.uint32)
    noise = gumbel(*threefry(row.key_high, row.key_low, counter, jnp.uint32(race)))
    score = jnp.where(is_greedy(jnp.full_like(x, row.temperature)), x, log_mass + noise)
    return jnp.min(jnp.where(score == jnp.max(score), ids, _NONE))


def gumbel(high: jax.Array, low: jax.Array) -> jax.Array:
    """Finite Gumbel noise from two random words.

    Unlikely tokens win on the noise's upper tail. It is taken from uniforms near 0, where
    float32 is dense, so that it resolves probabilities of 2**-62 rather than 2**-24.
    """
    coarse, fine = ((word >> 1).astype(jnp.int32).astype(jnp.float32) for word in (high, low))
    u = jnp.minimum((coarse + (fine + 0.5) * 2.0**-31) * 2.0**-31, 1 - 2.0**-24)
    series = u * (1 + u * (1 / 2 + u * (1 / 3 + u * (1 / 4 + u * (1 / 5)))))
    return -jnp.log(jnp.where(u < 1 / 16, series, -jnp.log(1 - u)))  # -log(-log1p(-u))


def threefry(
    key_a: jax.Array, key_b: jax.Array, a: jax.Array, b: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Threefry-2x32 with 20 rounds. JAX's own is a primitive that Mosaic GPU cannot lower."""
    keys = (key_a, key_b, key_a ^ key_b ^ jnp.uint32(0x1BD11BDA))
    a, b = a + key_a, b + key_b
    for group in range(1, 6):
        for bits in (13, 15, 26, 6) if group % 2 else (17, 29, 16, 24):
            a = a + b
            b = a ^ ((b << bits) | (b >> (32 - bits)))
        a, b = a + keys[group % 3], b + (keys[(group + 1) % 3] + group)
    return a, b
