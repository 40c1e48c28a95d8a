"""What comes before the penalties: masks, the bias, `min_tokens` and bad words."""

import functools

import jax
import jax.numpy as jnp
from jax import lax

from jax_infer.sampling.rows import WORD_BITS, Extras, Rows


def constrain(
    logits: jax.Array, rows: Rows, bitmask: jax.Array | None, eos_token_ids: tuple[int, ...]
) -> jax.Array:
    """The logits with their bias, and at -inf where banned. A ban never hides a NaN."""
    if bitmask is not None:
        logits = jax.vmap(_masked)(logits, bitmask)
    if rows.extras is not None:
        one_row = functools.partial(_constrained, eos=jnp.array(eos_token_ids, jnp.int32))
        logits = jax.vmap(one_row)(logits, rows, rows.extras)
    return logits


def _constrained(x: jax.Array, row: Rows, extras: Extras, eos: jax.Array) -> jax.Array:
    stops = jnp.concatenate([row.stop_token_ids, jnp.where(row.ignore_eos, -1, eos)])
    too_early = jnp.where(row.seq_lens < extras.min_lens, stops, -1)
    banned = jnp.concatenate([too_early, _completing_a_bad_word(row, extras)])
    x = _masked(x, extras.allowed)
    x = x.at[extras.bias_ids].add(extras.bias, mode="drop", wrap_negative_indices=False)
    return x.at[banned].min(-jnp.inf, mode="drop", wrap_negative_indices=False)


def _masked(x: jax.Array, words: jax.Array) -> jax.Array:
    bits = (words[:, None] >> jnp.arange(WORD_BITS, dtype=jnp.int32)[None, :]) & 1
    return jnp.where((bits.ravel()[: len(x)] == 1) | jnp.isnan(x), x, -jnp.inf)


def _completing_a_bad_word(row: Rows, extras: Extras) -> jax.Array:
    """The last token of each bad word whose other tokens end the output, and -1 elsewhere."""
    ids, is_last = extras.bad_word_ids, extras.bad_word_ends
    entry = jnp.arange(len(ids), dtype=jnp.int32)
    last = lax.cummin(jnp.where(is_last, entry, len(ids)), reverse=True)
    position = row.seq_lens - (last - entry)  # of each entry, if its word ended on this step
    found = (position >= row.prompt_lens) & (jnp.take(row.token_ids, position, mode="clip") == ids)
    misses = jnp.zeros_like(ids).at[last].add((~found & ~is_last).astype(jnp.int32))
    return jnp.where(is_last & (misses == 0), ids, -1)
