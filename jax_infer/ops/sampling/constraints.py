"""What comes before the penalties, under XLA: the mask, the bias, `min_tokens` and bad words."""

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.common.tile import WORD_BITS
from pallas_kernels.sampling.edit_logits import bad_word_token
from pallas_kernels.sampling.rows import Rows


@jax.vmap
def constrain(x: jax.Array, rows: Rows) -> jax.Array:
    """The logits with their bias, and at -inf where banned. A ban never hides a NaN."""
    too_early = jnp.where(rows.seq_len < rows.min_len, rows.stop_ids, -1)
    banned = jnp.concatenate([too_early, _completing_a_bad_word(rows)])
    bits = (rows.allowed[:, None] >> jnp.arange(WORD_BITS, dtype=jnp.int32)[None, :]) & 1
    x = jnp.where((bits.ravel()[: len(x)] == 1) | jnp.isnan(x), x, -jnp.inf)
    x = x.at[rows.bias_ids].add(rows.bias, mode="drop", wrap_negative_indices=False)
    return x.at[banned].min(-jnp.inf, mode="drop", wrap_negative_indices=False)


def _completing_a_bad_word(rows: Rows) -> jax.Array:
    """The last token of each bad word whose other tokens end the output, and -1 elsewhere."""
    ids, entry = bad_word_token(rows.bad_words), jnp.arange(len(rows.bad_words), dtype=jnp.int32)
    is_last = jnp.roll(rows.bad_words < 0, -1) & (entry < rows.bad_word_entries)
    last = lax.cummin(jnp.where(is_last, entry, len(ids)), reverse=True)
    position = rows.seq_len - (last - entry)  # of each entry, if its word ended on this step
    found = jnp.take(rows.token_ids, position, mode="clip") == ids
    found &= position >= rows.prompt_len
    misses = jnp.zeros_like(ids).at[last].add((~found & ~is_last).astype(jnp.int32), mode="drop")
    return jnp.where(is_last & (misses == 0), ids, -1)
