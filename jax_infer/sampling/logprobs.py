"""The log-probabilities of given tokens, and of the likeliest ones."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels import draw

_BLOCK = 128


class Scores(NamedTuple):
    logprobs: jax.Array  # [batch]
    top_token_ids: jax.Array  # [batch, width], padded with -1
    top_logprobs: jax.Array  # [batch, width], padded with -inf


def no_scores(batch: int, width: int) -> Scores:
    return Scores(
        jnp.zeros(batch, jnp.float32),
        jnp.full((batch, width), -1, jnp.int32),
        jnp.full((batch, width), -jnp.inf, jnp.float32),
    )


def score(logits: jax.Array, tokens: jax.Array, alternatives: jax.Array, width: int) -> Scores:
    """Each row's logprob of its token, and its `alternatives` likeliest tokens that can occur."""
    chosen = jnp.maximum(tokens, 0)[:, None]
    logprobs = jax.nn.log_softmax(jnp.minimum(logits, jnp.finfo(jnp.float32).max))
    alone = no_scores(len(tokens), width)._replace(
        logprobs=jnp.take_along_axis(logprobs, chosen, axis=1)[:, 0]
    )

    def with_alternatives() -> Scores:
        # Rounding can make the logprobs of unequal logits equal, so the logits give the order.
        ids = jax.vmap(likeliest, (0, None))(logits, width)
        values = jnp.take_along_axis(logprobs, ids, axis=1, mode="fill", fill_value=-jnp.inf)
        shown = jnp.arange(width, dtype=jnp.int32)[None, :] < alternatives[:, None]
        shown &= values > jnp.finfo(jnp.float32).min  # which is what a logit of +inf leaves others
        return Scores(alone.logprobs, jnp.where(shown, ids, -1), jnp.where(shown, values, -jnp.inf))

    if not width:
        return alone
    return lax.cond((alternatives > 0).any(), with_alternatives, lambda: alone)


def likeliest(x: jax.Array, k: int) -> jax.Array:
    """The ids of the `k` highest logits, lower ids first among equals. Some may be past the end.

    They lie in the `k` blocks with the highest maxima, so only those are sorted.
    """
    x = jnp.where(x == 0, 0.0, x)  # `top_k` would rank -0.0 below 0.0
    padding = -len(x) % _BLOCK if k <= len(x) else k - len(x) + -k % _BLOCK
    blocks = jnp.pad(x, (0, padding), constant_values=-jnp.inf).reshape(-1, _BLOCK)
    best = jnp.sort(lax.top_k(blocks.max(axis=1), min(k, len(blocks)))[1])
    block, offset = jnp.divmod(lax.top_k(blocks[best].ravel(), k)[1], _BLOCK)
    return best[block] * _BLOCK + offset


@jax.vmap
def as_drawn(x: jax.Array, token: jax.Array, row: draw.Row) -> jax.Array:
    """Logits of the distribution that `token` was drawn from: after temperature and filters."""
    ids = jnp.arange(len(x), dtype=jnp.int32)
    weights = draw.log_weight(draw.filtered(x, ids, row), x.max(), row.temperature)
    certain = jnp.where(ids == token, 0.0, -jnp.inf)
    return jnp.where(draw.is_greedy(row.temperature), certain, weights)
