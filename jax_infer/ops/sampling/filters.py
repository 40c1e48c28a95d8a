"""Min-p, top-k and top-p under XLA: where a row's kept tokens end."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_infer.ops.sharding import has_auto_axes
from pallas_kernels.common.launch import select
from pallas_kernels.sampling import draw
from pallas_kernels.sampling.draw import BLOCK, DrawSettings, Rank

_DIGIT_BITS = 2  # that each pass over a row finds of a cutoff
_INFINITY_BITS = 0x7F800000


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


def nucleus_holds(x: jax.Array, row: DrawSettings, tokens: jax.Array) -> jax.Array:
    """Whether top-p, as the only filter, keeps each of a few tokens. It takes one pass."""
    ids, weights = jnp.arange(len(x), dtype=jnp.int32), draw.weight(x, x.max(), row.temperature)
    just_before = [Rank(x[token], token - 1) for token in tokens]
    from_here = jnp.stack([jnp.where(r.precedes(x, ids), weights, 0).sum() for r in just_before])
    return draw.in_nucleus(from_here, weights.sum(), row.top_p)


def cutoff_by_bisection(x: jax.Array, row: DrawSettings, any_row_needs: jax.Array) -> Rank:
    """The last kept rank. `any_row_needs` has a flag for top-k, and one for top-p."""
    peak, ids = x.max(), jnp.arange(len(x), dtype=jnp.int32)

    def cut(end: Rank, is_top_k: jax.Array) -> Rank:
        """Each filter drops the least likely tokens up to some weight. For top-k, all weigh 1."""

        def weight(x: jax.Array) -> jax.Array:
            return jnp.where(is_top_k, 1.0, draw.weight(x, peak, row.temperature))

        is_left = end.covers(x, ids)
        total = (weights := jnp.where(is_left, weight(x), 0)).sum()
        k = row.most_tokens(len(x)).astype(jnp.float32)
        to_drop = jnp.where(is_top_k, total - k, (1 - row.top_p) * total)

        def below(logit: jax.Array) -> jax.Array:
            return jnp.where(x < logit, weights, 0).sum()

        logit = jnp.minimum(_highest_float(lambda logit: below(logit) <= to_drop), peak)
        ties = jnp.clip((to_drop - below(logit)) / weight(logit), 0, len(x)).astype(jnp.int32)
        last = Rank(logit, _last_after_dropping(is_left & (x == logit), ties))
        return select(to_drop > 0, last, end)

    def stage(end: Rank, flags: tuple[jax.Array, jax.Array]) -> tuple[Rank, None]:
        return lax.cond(flags[0], cut, lambda end, _: end, end, flags[1]), None

    # One loop for both filters, since each copy of the search takes XLA long to compile.
    return lax.scan(stage, row.floor(peak), (any_row_needs, jnp.array([True, False])))[0]


def _highest_float(holds: Callable[[jax.Array], jax.Array]) -> jax.Array:
    """The highest float32 at which `holds`, which also does at all lower ones, a digit a pass."""

    def as_float(ordinal: jax.Array) -> jax.Array:
        """Floats in order, with 0.0 at 0. Past the infinities it stops."""
        magnitude = jnp.abs(jnp.clip(ordinal, -_INFINITY_BITS, _INFINITY_BITS))
        return lax.bitcast_convert_type(magnitude | (ordinal & -(2**31)), jnp.float32)

    def add_digit(ordinal: jax.Array, unit: jax.Array) -> tuple[jax.Array, None]:
        pivots = (as_float(ordinal + digit * unit) for digit in range(1, 2**_DIGIT_BITS))
        return ordinal + unit * sum(holds(pivot).astype(jnp.int32) for pivot in pivots), None

    units = 1 << np.arange(32 - _DIGIT_BITS, -1, -_DIGIT_BITS, dtype=np.int32)
    return as_float(lax.scan(add_digit, jnp.int32(-(2**31)), jnp.array(units))[0])


def _count(flags: jax.Array) -> jax.Array:
    return flags.sum(axis=-1, dtype=jnp.int32)


def _last_after_dropping(flags: jax.Array, dropped: jax.Array) -> jax.Array:
    """The index of the last True that is left without the last `dropped`. The first always is."""
    blocks = jnp.pad(flags, (0, -len(flags) % BLOCK)).reshape(-1, BLOCK)
    ends = jnp.cumsum(_count(blocks))
    kept = jnp.maximum(ends[-1] - dropped, 1)
    block = _count(ends < kept)
    own = blocks.at[block].get(mode="clip")
    counts = ends.at[block].get(mode="clip") - _count(own) + jnp.cumsum(own, dtype=jnp.int32)
    return block * BLOCK + _count(counts < kept)
