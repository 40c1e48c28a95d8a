"""Top-p by rejection sampling: draw from the whole softmax until the token is in the nucleus.

That depends on the mass of the tokens that rank before it. The summary gives bounds on that mass,
which decide most draws. The others need a pass over the row. Each pass decides two draws, so that
few rows need a second pass: the whole batch would have to wait for it.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.common.launch import cond, select
from pallas_kernels.sampling import draw
from pallas_kernels.sampling.cutoff import BLOCK_ROWS, Search
from pallas_kernels.sampling.draw import BLOCK, Noise, Rank
from pallas_kernels.sampling.logprobs import logit_of

_DROPPED, _KEPT, _UNSURE = range(3)
_TINY = 2.0**-126


class _Draws(NamedTuple):
    """The attempts that may be kept, in order. An id of -1 means none."""

    made: jax.Array
    first_unsure: Rank
    second_unsure: Rank
    kept: jax.Array


def first_kept_attempt(search: Search, noise: Noise, attempts: jax.Array) -> jax.Array:
    """A token, or -1 if top-p keeps none of the attempts."""
    none = Rank(jnp.float32(jnp.inf), jnp.int32(-1))

    def goes_on(draws: _Draws) -> jax.Array:
        return (draws.made < attempts) & (draws.kept < 0) & (draws.second_unsure.id < 0)

    def attempt(draws: _Draws) -> _Draws:
        made, first, _, _ = draws
        token = _attempt(search, noise, made)
        verdict, rank = cond(
            search.row.top_p < 1,
            lambda: _by_bounds(search, token),
            lambda: (jnp.int32(_KEPT), none),
        )
        unsure = select(verdict == _UNSURE, rank, none)
        first, second = select(first.id < 0, (unsure, none), (first, unsure))
        return _Draws(made + 1, first, second, jnp.where(verdict == _KEPT, token, -1))

    def settle(draws: _Draws) -> _Draws:
        made, first, second, kept = lax.while_loop(goes_on, attempt, draws)
        found = cond(first.id >= 0, lambda: _by_a_pass(search, first, second), lambda: none.id)
        return _Draws(made, none, none, jnp.where(found < 0, kept, found))

    return lax.while_loop(goes_on, settle, _Draws(jnp.int32(0), none, none, none.id)).kept


def _attempt(search: Search, noise: Noise, number: jax.Array) -> jax.Array:
    logits, summary, lanes = search.logits, search.summary, search.summary.tile.of(None)
    return draw.attempt(
        number,
        noise,
        lanes.places(),
        lanes.places(),
        summary.masses.sum(axis=0),
        lambda blocks: summary.masses_of(lanes, blocks),
        lambda block: summary.log_weight(logits.read(lanes, block)[0]),
    )


def _allows(search: Search, mass_before: jax.Array) -> jax.Array:
    total = search.summary.total
    return (mass_before == 0) | draw.in_nucleus(total - mass_before, total, search.row.top_p)


def _by_bounds(search: Search, token: jax.Array) -> tuple[jax.Array, Rank]:
    summary = search.summary
    x = logit_of(token, search.logits, summary)
    at_most = summary.sum(summary.masses, summary.peaks >= x) - summary.weight(x)
    at_least = summary.sum(summary.weight(summary.peaks), summary.peaks > x)
    verdict = jnp.where(_allows(search, at_least), jnp.int32(_UNSURE), _DROPPED)
    return jnp.where(_allows(search, at_most), _KEPT, verdict), Rank(x, token)


def _by_a_pass(search: Search, first: Rank, second: Rank) -> jax.Array:
    """Sum the exact mass before each of two tokens. Returns the first that is kept, or -1."""
    summary, lanes = search.summary, search.summary.tile.of(None)
    tile = lanes.of(BLOCK_ROWS, wide=True)

    def ties_in_its_block(rank: Rank) -> jax.Array:
        x, ids = search.logits.read(lanes, lax.div(rank.id, jnp.int32(BLOCK)))
        return jnp.where((x == rank.logit) & (ids < rank.id), summary.weight(x), 0).sum()

    def other_mass(rank: Rank, x: jax.Array, ids: jax.Array) -> jax.Array:
        # One comparison for each token. `Rank.covers` has three, which made this loop slower.
        in_earlier_block = ids - tile.column() < (rank.id & -BLOCK)
        least = jnp.where(in_earlier_block, rank.logit, _just_above(rank.logit))
        return tile.fold(jnp.sum, (x >= least).astype(jnp.float32) * summary.weight(x))

    ranks, zeros = (first, second), tile.fold(jnp.sum, tile.full(0, jnp.float32))
    tokens = search.blocks(jnp.minimum(first.logit, second.logit)).tokens(tile)
    masses = tokens.scan(
        lambda sums, *read: [s + other_mass(m, *read) for s, m in zip(sums, ranks, strict=True)],
        [zeros, zeros],
    )
    kept = [
        _allows(search, s.sum() + ties_in_its_block(m)) for s, m in zip(masses, ranks, strict=True)
    ]
    return jnp.where(kept[0], first.id, jnp.where(kept[1], second.id, -1))


def _just_above(x: jax.Array) -> jax.Array:
    """The next float that is not subnormal, and NaN after infinity."""
    bits = lax.bitcast_convert_type(x, jnp.int32) + jnp.where(x < 0, jnp.int32(-1), 1)
    return jnp.where(jnp.abs(x) < _TINY, _TINY, lax.bitcast_convert_type(bits, jnp.float32))
