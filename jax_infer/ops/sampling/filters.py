"""Min-p, top-k and top-p under XLA: where a row's kept tokens end."""

import jax
import jax.numpy as jnp
from jax import lax

from jax_infer.ops.sharding import has_auto_axes
from pallas_kernels.sampling import draw
from pallas_kernels.sampling.draw import BLOCK, DrawSettings, Rank


def in_blocks(x: jax.Array) -> jax.Array:
    return jnp.pad(x, (0, -len(x) % BLOCK), constant_values=-jnp.inf).reshape(-1, BLOCK)


def likeliest(x: jax.Array, k: int) -> jax.Array:
    """The ids of the `k` highest logits, lower ids first among equals. Some may be past the end.

    They lie in the `k` blocks with the highest maxima, so only those are sorted.
    """

    def top(x: jax.Array, k: int) -> jax.Array:
        x = jnp.where(x == 0, 0.0, x)  # or -0.0 would rank below 0.0
        if has_auto_axes(x):  # XLA gathers the rows of a top-k, and not those of a sort
            return jnp.argsort(-x, stable=True)[:k].astype(jnp.int32)
        return lax.top_k(x, k)[1]

    blocks = in_blocks(jnp.pad(x, (0, max(k - len(x), 0)), constant_values=-jnp.inf))
    best = jnp.sort(top(blocks.max(axis=1), min(k, len(blocks))))
    block, offset = jnp.divmod(top(blocks[best].ravel(), k), BLOCK)
    return best[block] * BLOCK + offset


def count_kept(ranked: jax.Array, row: DrawSettings, vocab: int) -> jax.Array:
    """How many tokens are kept, given at least the first `top_k` logits in rank order."""
    kept = jnp.arange(len(ranked), dtype=jnp.int32) < row.most_tokens(vocab)
    kept &= row.floor(ranked[0]).covers(ranked, jnp.int32(0))
    weights = jnp.where(kept, draw.weight(ranked, ranked[0], row.temperature), 0)
    from_here = lax.cumsum(weights, reverse=True)  # small masses first, so that none is lost
    kept &= draw.in_nucleus(from_here, from_here[0], row.top_p)
    return jnp.maximum(kept.sum(dtype=jnp.int32), 1)


def cutoff_by_sorting(x: jax.Array, row: DrawSettings) -> Rank:
    ranked = jnp.sort(x, stable=False)[::-1]
    count = count_kept(ranked, row, len(x))
    logit = ranked[count - 1]
    ties = count - (x > logit).sum(dtype=jnp.int32)
    return Rank(logit, (jnp.cumsum(x == logit, dtype=jnp.int32) < ties).sum(dtype=jnp.int32))
