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
    bad_word_ids: jax.Array  # one word after another
    bad_word_lens: jax.Array  # a word's length at its last token, and 0 at its others
    bad_word_entries: jax.Array


class Edits(NamedTuple):
    """How a row's logits differ from the model's."""

    allowed: jax.Array
    masked: jax.Array
    edited: jax.Array  # 0 if the next two hold nothing
    changed: jax.Array  # a bitmask
    values: jax.Array


def _ends_bad_word(tile: Tile, history: History, rules: Constraints, places: jax.Array) -> jax.Array:
    """Which entries are the last token of a bad word whose other tokens end the output."""
    lens = tile.gather(rules.bad_word_lens, places, 0)
    lens = jnp.where(lens - 1 <= history.seq_len - history.prompt_len, lens, 0)

    def compare(carry: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        back, lens = carry
        wanted = tile.gather(rules.bad_word_ids, places - back, -1)
        found = tile.gather(history.token_ids, tile.full(history.seq_len - back), -1)
        return back + 1, jnp.where((back >= lens) | (wanted == found), lens, 0)

    start = jnp.int32(1), lens
    _, lens = lax.while_loop(lambda c: c[0] < tile.reduce(jnp.max, c[1]), compare, start)
    return lens > 0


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
        tile.scatter(values_gmem, ids, jnp.minimum(raw(ids), -jnp.inf))  # which keeps a NaN

    def ban_bad_words(places: jax.Array, ids: jax.Array) -> None:
        ban(jnp.where(_ends_bad_word(tile, history, rules, places), ids, -1))

    tile.clear(changed_smem, 0)
    for_ids(tile, rules.bias_ids, 0, rules.bias_entries, forget)
    pl.when(seen.needs_counts() | (rules.bias_entries > 0))(lambda: count(tile, seen, values_gmem))
    for_ids(tile, rules.bias_ids, 0, rules.bias_entries, bias)
    penalise_seen(tile, seen, logits_gmem, values_gmem, changed_smem, values_gmem)
    stops = jnp.where(history.seq_len < rules.min_len, jnp.int32(rules.stop_ids.shape[0]), 0)
    for_ids(tile, rules.stop_ids, 0, stops, lambda _, ids: ban(ids))
    for_ids(tile, rules.bad_word_ids, 0, rules.bad_word_entries, ban_bad_words)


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
