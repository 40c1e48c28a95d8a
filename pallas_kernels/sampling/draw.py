"""The arithmetic of filtering and drawing, in jnp that runs both in the kernels and under XLA.

Tokens rank by logit, and among equals by lower id. The filters keep the ranks down to a `Rank`.

A row with top-k or min-p draws by a Gumbel race among its kept tokens. Any other row makes an
`attempt`: a draw from the whole softmax, which needs only a summary of each block of tokens and
then one block. With top-p it takes the first attempt that is kept, and after `ATTEMPTS` misses it
runs the race. Each way gives exactly the filtered distribution.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

BLOCK = 128  # tokens in a block, and also the number of groups of blocks: see `attempt`
ATTEMPTS = 8
NONE = np.iinfo(np.int32).max  # an id above all others
LOWEST = float(np.finfo(np.float32).min)

_LOG2_E = 1.4426950408889634
_GREEDY_BELOW, _HOTTEST = 1e-37, 1e37  # beyond these, a reciprocal may not fit in float32


class Rank(NamedTuple):
    """A place in the ranking: that of a token with this logit and id."""

    logit: jax.Array
    id: jax.Array

    @classmethod
    def below(cls, logit: ArrayLike) -> Self:
        """The rank just after all tokens with at least this logit."""
        return cls(jnp.asarray(logit, jnp.float32), jnp.int32(NONE))

    def covers(self, x: jax.Array, ids: jax.Array) -> jax.Array:
        """Whether each token ranks here or earlier."""
        return (x > self.logit) | ((x == self.logit) & (ids <= self.id))

    def precedes(self, x: jax.Array, ids: jax.Array) -> jax.Array:
        """Whether each token ranks later than this."""
        return (x < self.logit) | ((x == self.logit) & (ids > self.id))


class DrawSettings(NamedTuple):
    """What a draw needs beside the logits: one row's, or with a leading batch axis."""

    key: Any  # two words
    position: jax.Array | None  # which of the key's draws this is, if it has several
    temperature: jax.Array
    top_k: jax.Array
    top_p: jax.Array
    min_p: jax.Array

    def most_tokens(self, vocab: int) -> jax.Array:
        return jnp.where(self.top_k > 0, jnp.minimum(self.top_k, vocab), vocab)

    def races(self, vocab: int) -> jax.Array:
        """Whether the row goes straight to the race among its kept tokens."""
        return (self.most_tokens(vocab) < vocab) | (self.min_p > 0)

    def floor(self, peak: jax.Array) -> Rank:
        """The last rank that min-p keeps. Its logit is above -inf."""
        least = jnp.log(jnp.minimum(self.min_p, 1))
        logit = peak + least * jnp.minimum(self.temperature, _HOTTEST)
        logit = jnp.where((self.min_p > 0) & (logit > LOWEST), logit, LOWEST)
        # If float32's spacing at the peak is larger than the temperature, that sum can round too
        # low.
        too_low = log_weight(logit, peak, self.temperature) < least - 1e-4
        return Rank(logit, jnp.where(too_low, -1, jnp.int32(NONE)))


class Noise(NamedTuple):
    """The Gumbel noise of one draw."""

    key_a: jax.Array
    key_b: jax.Array

    @classmethod
    def of(cls, row: DrawSettings) -> Self:
        position = jnp.uint32(0) if row.position is None else row.position.astype(jnp.uint32)
        return cls(*threefry(row.key[0], row.key[1], position, jnp.uint32(0)))

    def __call__(self, ids: jax.Array, race: ArrayLike = 0) -> jax.Array:
        return gumbel(*threefry(*self, ids.astype(jnp.uint32), jnp.asarray(race, jnp.uint32)))


def is_greedy(temperature: jax.Array) -> jax.Array:
    return temperature < _GREEDY_BELOW


def log_weight(x: jax.Array, peak: jax.Array, temperature: jax.Array) -> jax.Array:
    """`(x - peak) / temperature`, which stays 0 at an infinite peak."""
    return jnp.where(x == peak, 0.0, (x - peak) * _inverse_temperature(temperature))


def weight(x: jax.Array, peak: jax.Array, temperature: jax.Array) -> jax.Array:
    """The exponential of `log_weight`. A mass is a sum of weights.

    To detect a NaN logit, test the mass and not the peak: on a CPU, XLA's max can drop a NaN.
    """
    # Clamping costs the hot loop less than comparing each logit with a peak that may be infinite.
    power = (x - jnp.clip(peak, LOWEST, -LOWEST)) * (_inverse_temperature(temperature) * _LOG2_E)
    power += jnp.where(peak > -LOWEST, -1000.0, 0.0)
    return jnp.exp2(jnp.where(power > 0, 0.0, power))


def _inverse_temperature(temperature: jax.Array) -> jax.Array:
    return 1 / jnp.where(is_greedy(temperature), 1.0, jnp.minimum(temperature, _HOTTEST))


def in_nucleus(mass_from_here: jax.Array, total: jax.Array, top_p: jax.Array) -> jax.Array:
    """Whether top-p keeps a token: those before it hold less than `top_p` of the mass."""
    return mass_from_here > jnp.where(top_p < 1, (1 - top_p) * total, -jnp.inf)


def winner(scores: jax.Array, ids: jax.Array) -> jax.Array:
    """The lowest id with the highest score."""
    return jnp.min(jnp.where(scores == jnp.max(scores), ids, NONE))


def attempt(
    number: jax.Array,
    noise: Noise,
    lanes: jax.Array,
    members: jax.Array,
    group_masses: jax.Array,
    block_masses: Callable[[jax.Array], jax.Array],
    token_log_weights: Callable[[jax.Array], jax.Array],
) -> jax.Array:
    """Draw a token by three races: for a group, a block in it, and a token.

    `lanes` counts to `BLOCK`, and `members` at least to the size of a group. Group `g` is the
    blocks `g`, `g + BLOCK`, and so on. The functions take blocks, and one block.
    """
    noises = [noise(x, 3 * number + race) for race, x in enumerate((lanes, members, lanes), 1)]
    blocks = winner(jnp.log(group_masses) + noises[0], lanes) + BLOCK * members
    block = winner(jnp.log(block_masses(blocks)) + noises[1], blocks)
    return block * BLOCK + winner(token_log_weights(block) + noises[2], lanes)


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
