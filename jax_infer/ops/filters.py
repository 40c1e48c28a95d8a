"""Min-p, top-k and top-p, reduced to where each row's kept tokens end."""

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels import draw

_ROWS_AT_A_TIME = 256  # bounds the sort's scratch memory


def cutoffs(
    logits: jax.Array, temperature: jax.Array, top_k: jax.Array, top_p: jax.Array, min_p: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Each row's lowest kept logit, and the highest kept token id that has it."""
    batch, vocab = logits.shape
    top_k = jnp.where(top_k > 0, top_k, vocab)
    filtering = ((top_k < vocab) | (top_p < 1) | (min_p > 0)) & ~draw.is_greedy(temperature)
    rows = (logits, temperature, top_k, top_p, min_p)
    return lax.cond(
        filtering.any(),
        lambda: lax.map(lambda row: _cutoff(*row), rows, batch_size=_ROWS_AT_A_TIME),
        lambda: (jnp.full(batch, -jnp.inf, jnp.float32), jnp.full(batch, vocab, jnp.int32)),
    )


def _cutoff(
    logits: jax.Array, temperature: jax.Array, top_k: jax.Array, top_p: jax.Array, min_p: jax.Array
) -> tuple[jax.Array, jax.Array]:
    x = logits.astype(jnp.float32)
    ranked = jnp.sort(x, stable=False)[::-1]
    log_weights = draw.log_weight(ranked, ranked[0], temperature)
    kept = (jnp.arange(len(x), dtype=jnp.int32) < top_k) & ~(log_weights < jnp.log(min_p))

    # A token is needed while those before it fall short of top_p. Masses are summed from the
    # least likely token up, where float32 does not lose the small ones.
    from_here = lax.cumsum(jnp.where(kept, jnp.exp(log_weights), 0), reverse=True)
    kept &= (top_p >= 1) | (from_here > (1 - top_p) * from_here[0])

    count = jnp.maximum(kept.sum(dtype=jnp.int32), 1)
    cutoff = ranked[count - 1]
    ties = count - (x > cutoff).sum(dtype=jnp.int32)
    return cutoff, (jnp.cumsum(x == cutoff, dtype=jnp.int32) < ties).sum(dtype=jnp.int32)
