"""The bias, bans and penalties of each row, as edits that leave its logits as they are.

The few tokens that change get a bit in a mask, and their new logit in an array whose other entries
are never written or read. So nothing is copied, and the raw logits remain for the logprobs.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.apply_penalties import ROWS, History, count, for_ids, penalise_seen
from pallas_kernels.launch import Ref, at_row, launch, pad_rows
from pallas_kernels.tile import WORD_BITS, Tile

_UNSEEN = -1  # as a count


class Constraints(NamedTuple):
    """What comes before the penalties: one row's, or with a leading batch axis."""

    allowed: jax.Array  # a bitmask
    masked: jax.Array  # 0 if that allows every token
    bias_ids: jax.Array
    bias: jax.Array
    bias_entries: jax.Array
    min_len: jax.Array  # below this length, the stop tokens are banned
    stop_ids: jax.Array
    bad_words: jax.Array  # one after another, each starting with `~id` in place of `id`
    bad_word_entries: jax.Array


class Edits(NamedTuple):
    """How a row's logits differ from the model's."""

    allowed: jax.Array
    masked: jax.Array
    edited: jax.Array  # 0 if the next two hold nothing
    changed: jax.Array  # a bitmask
    values: jax.Array


def banned(x: jax.Array) -> jax.Array:
    """-inf, except that a ban never hides a NaN."""
    return jnp.where(x == x, -jnp.inf, x)


def bad_word_token(entry: jax.Array) -> jax.Array:
    return jnp.maximum(entry, -1 - entry)


def _banned_ends(tile: Tile, history: History, words_gmem: Ref, places: jax.Array) -> jax.Array:
    """Which entries are the last token of a bad word whose other tokens end the output."""
    differs, matches, undecided = 0, 1, 2

    def verdict(agrees: jax.Array, entry: jax.Array) -> jax.Array:
        return jnp.where(agrees, jnp.where(entry < 0, tile.full(matches, jnp.int32), undecided), differs)

    def compare(carry: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        back, so_far = carry
        entry, position = tile.gather(words_gmem, places - back, -1), history.seq_len - back
        in_output = position >= history.prompt_len
        found = tile.gather(history.token_ids, tile.full(position), -1, where=in_output)
        agrees = bad_word_token(entry) == found
        return back + 1, jnp.where(so_far == undecided, verdict(agrees, entry), so_far)

    is_last = tile.gather(words_gmem, places + 1, -1) < 0
    start = jnp.int32(1), verdict(is_last, tile.gather(words_gmem, places, -1))
    _, found = lax.while_loop(lambda c: tile.reduce(jnp.max, c[1]) == undecided, compare, start)
    return found == matches


def _edit(
    tile: Tile,
    logits_gmem: Ref,
    history: History,
    rules: Constraints,
    values_gmem: Ref,
    changed_smem: Ref,
) -> None:
    """Fill the mask and the values. Until a token's logit is written, its value is its count."""
    seen = history._replace(seq_len=jnp.where(history.has_penalties(), history.seq_len, 0))

    def raw(ids: jax.Array) -> jax.Array:
        return tile.gather(logits_gmem, ids, 0).astype(jnp.float32)

    def forget(_: jax.Array, ids: jax.Array) -> None:
        tile.scatter(values_gmem, ids, _UNSEEN)

    def bias(places: jax.Array, ids: jax.Array) -> None:
        x, counts = raw(ids) + tile.gather(rules.bias, places, 0), tile.gather(values_gmem, ids, 0)
        tile.claim(changed_smem, ids)
        tile.scatter(values_gmem, ids, jnp.where(counts < 0, x, seen.penalised(x, counts)))

    def ban(ids: jax.Array) -> None:
        tile.claim(changed_smem, ids)
        tile.scatter(values_gmem, ids, banned(raw(ids)))

    def ban_bad_words(places: jax.Array, entries: jax.Array) -> None:
        ends = _banned_ends(tile, history, rules.bad_words, places)
        ban(jnp.where(ends & (places < rules.bad_word_entries), bad_word_token(entries), -1))

    tile.clear(changed_smem, 0)
    for_ids(tile, rules.bias_ids, 0, rules.bias_entries, forget)
    pl.when(seen.needs_counts() | (rules.bias_entries > 0))(lambda: count(tile, seen, values_gmem))
    for_ids(tile, rules.bias_ids, 0, rules.bias_entries, bias)
    penalise_seen(tile, seen, logits_gmem, values_gmem, changed_smem, values_gmem)
    stops = jnp.where(history.seq_len < rules.min_len, jnp.int32(rules.stop_ids.shape[0]), 0)
    for_ids(tile, rules.stop_ids, 0, stops, lambda _, ids: ban(ids))
    for_ids(tile, rules.bad_words, 0, rules.bad_word_entries, ban_bad_words)


def edit_logits(
    logits: jax.Array, live: jax.Array, history: History, rules: Constraints, *, interpret: bool
) -> Edits:
    batch, vocab = logits.shape
    tile, words = Tile(interpret, ROWS), pl.cdiv(vocab, WORD_BITS)

    def body(
        row: jax.Array,
        inputs_gmem: Ref,
        edited_gmem: Ref,
        changed_gmem: Ref,
        values_gmem: Ref,
        changed_smem: Ref,
    ) -> None:
        logits_gmem, live, history, rules = at_row(inputs_gmem, row)
        penalised = history.has_penalties()
        constrained = (rules.bias_entries > 0) | (rules.bad_word_entries > 0)
        edited = (live != 0) & (penalised | constrained | (history.seq_len < rules.min_len))
        edited_gmem[row] = edited.astype(jnp.int32)

        @pl.when(edited)
        def _() -> None:
            _edit(tile, logits_gmem, history, rules, values_gmem.at[row], changed_smem)
            many = tile.of(16)

            @pl.loop(0, words, step=many.size)
            def _(start: jax.Array) -> None:
                places = start + many.places()
                many.scatter(changed_gmem.at[row], places, many.gather(changed_smem, places, 0))

    rules = jax.tree.map(lambda x: pad_rows(x, 1, -1) if x.ndim == 2 else x, rules)
    edits = launch(
        body,
        name="edit_logits",
        grid=(batch,),
        out_type=(
            jax.ShapeDtypeStruct((batch,), jnp.int32),
            jax.ShapeDtypeStruct((batch, words), jnp.int32),
            jax.ShapeDtypeStruct((batch, vocab), jnp.float32),
        ),
        scratch=[plgpu.SMEM((words,), jnp.int32)],
        infer_layouts=False,
        interpret=interpret,
    )((logits, live, history, rules))
    return Edits(rules.allowed, rules.masked, *edits)
