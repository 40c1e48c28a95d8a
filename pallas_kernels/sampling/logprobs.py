"""The logprob of a row's token, and its likeliest tokens."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.sampling.cutoff import KeptPrefix
from pallas_kernels.sampling.draw import BLOCK, LOWEST, NONE, Rank
from pallas_kernels.sampling.summarise import Logits, Summary


class Scores(NamedTuple):
    logprobs: Any  # [batch]
    top_token_ids: Any  # [batch, width], padded with -1
    top_logprobs: Any  # [batch, width], padded with -inf


def logit_of(token: jax.Array, logits: Logits, summary: Summary) -> jax.Array:
    x, ids = logits.read(summary.tile.of(None), lax.div(token, jnp.int32(BLOCK)))
    return jnp.where(ids == token, x, -jnp.inf).max()


def next_token(
    after: Rank, peaks: jax.Array, logits: Logits, summary: Summary
) -> tuple[Rank, jax.Array]:
    """The next token after a rank, given each block's peak among the tokens after that rank.

    Also gives those peaks for the next call.
    """
    tile = summary.tile
    logit = tile.reduce(jnp.max, peaks)
    block = tile.reduce(jnp.min, jnp.where(peaks == logit, tile.places(), NONE))
    x, ids = logits.read(tile.of(None), block)
    found = Rank(logit, jnp.where(after.precedes(x, ids) & (x == logit), ids, NONE).min())
    rest = jnp.where(found.precedes(x, ids), x, -jnp.inf).max()
    return found, jnp.where(tile.places() == block, rest, peaks)


def write_likeliest(
    count: jax.Array, kept: KeptPrefix, logits: Logits, summary: Summary, out: Scores
) -> None:
    """Write up to `count` of the kept tokens in rank order, stopping at probability 0."""

    def write(place: jax.Array, carry: tuple[Rank, jax.Array]) -> tuple[Rank, jax.Array]:
        token, peaks = next_token(*carry, logits, summary)
        logprob = summary.log_weight(token.logit) - jnp.log(kept.mass)
        shown = kept.rank.covers(*token) & (logprob > LOWEST)
        out.top_token_ids[place] = jnp.where(shown, token.id, -1)
        out.top_logprobs[place] = jnp.where(shown, logprob, -jnp.inf)
        return token, peaks

    count = jnp.minimum(count, out.top_token_ids.shape[0])
    lax.fori_loop(jnp.int32(0), count, write, (KeptPrefix.empty().rank, summary.peaks))
