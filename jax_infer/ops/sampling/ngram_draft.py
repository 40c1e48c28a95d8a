"""Draft tokens from a row's own history, for speculative decoding without a draft model."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Int, Int32

from jax_infer.ops.checks import Arguments, integer
from jax_infer.ops.sharding import on_each_device

MOST_TOKENS = 32  # of a draft, and of an n-gram
SHORTEST_NGRAM, LONGEST_NGRAM = 2, 5  # by default


def ngram_draft(
    token_ids: Int[ArrayLike, "batch max_len"],
    seq_lens: Int[ArrayLike, "batch"],
    num_tokens: int,
    *,
    min_ngram: int = SHORTEST_NGRAM,
    max_ngram: int = LONGEST_NGRAM,
) -> Int32[Array, "batch num_tokens"]:
    """What followed each row's last few tokens when they occurred earlier in the row, or -1.

    The longest match from `min_ngram` to `max_ngram` tokens counts, and of those the latest. A
    draft that reaches the row's end goes on into itself, so a repeating pattern is continued. The
    three numbers are static.

    >>> ngram_draft([[1, 2, 3, 4, 1, 2], [7, 7, 7, -1, -1, -1], [1, 2, 3, 4, 5, 6]], [6, 3, 6], 3)
    Array([[ 3,  4,  1],
           [ 7,  7,  7],
           [-1, -1, -1]], dtype=int32)
    """
    check = Arguments()
    ids = check.indices("token_ids", token_ids, "batch max_len", low=-1)
    check.nonempty("token_ids", "max_len")
    seq_lens = check.indices("seq_lens", seq_lens, "batch", low=0, high=ids.shape[1])
    count = integer("num_tokens", num_tokens, low=1, high=MOST_TOKENS)
    longest = integer("max_ngram", max_ngram, low=1, high=MOST_TOKENS)
    shortest = integer("min_ngram", min_ngram, low=1, high=longest)
    return _ngram_draft(ids, seq_lens, count=count, shortest=shortest, longest=longest)


@functools.partial(jax.jit, static_argnames=("count", "shortest", "longest"))
def _ngram_draft(*arrays: jax.Array, **static: Any) -> jax.Array:
    return on_each_device(jax.vmap(functools.partial(_look_up, **static)), arrays)


def _look_up(
    ids: jax.Array, length: jax.Array, *, count: int, shortest: int, longest: int
) -> jax.Array:
    place, length = jnp.arange(len(ids), dtype=jnp.int32), jnp.clip(length, 0, len(ids))
    # For each place, how many of the tokens before it equal the row's last ones.
    agrees, matched = place < length, jnp.zeros_like(place)
    for back in range(1, longest + 1):
        agrees &= (place >= back) & (jnp.roll(ids, back) == ids.at[length - back].get(mode="clip"))
        matched += agrees.astype(jnp.int32)
    best = matched.max()
    start = jnp.where(matched == best, place, 0).max()
    sources = start + jnp.arange(count, dtype=jnp.int32) % jnp.maximum(length - start, 1)
    return jnp.where(best >= shortest, ids.at[sources].get(mode="clip"), -1)
