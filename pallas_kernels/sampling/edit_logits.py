"""Each row's logit bias, bans and penalties, as a sparse overlay on its logits.

The new logits of the few tokens that change go into `TokenCells`, and later kernels look them up
there. So the logits are never copied, and the raw ones remain for the logprobs.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.common.launch import Ref, at_row, cond, launch
from pallas_kernels.common.tile import Tile
from pallas_kernels.sampling.apply_penalties import ROWS, History, Tally, for_tiles
from pallas_kernels.sampling.rows import Rows
from pallas_kernels.sampling.token_cells import TokenCells

_UNSEEN = -1  # the count of a token that is in neither the prompt nor the output
_DIFFERS, _MATCHES, _UNDECIDED = range(3)


class Edits(NamedTuple):
    """The tokens of a row whose logits differ from the model's, apart from its mask."""

    size: Ref  # how many tokens are edited. If 0, the other fields are not written.
    cells: TokenCells
    values: Ref


def banned(x: jax.Array) -> jax.Array:
    """-inf, except that a ban never hides a NaN."""
    return jnp.where(x == x, -jnp.inf, x)


def bad_word_token(entry: jax.Array) -> jax.Array:
    return jnp.maximum(entry, -1 - entry)


def _ends_bad_word(tile: Tile, history: History, words_gmem: Ref, places: jax.Array) -> jax.Array:
    """Which entries are the last token of a bad word whose other tokens end the output."""

    def verdict(agrees: jax.Array, entry: jax.Array) -> jax.Array:
        if_so = jnp.where(entry < 0, tile.full(_MATCHES, jnp.int32), _UNDECIDED)
        return jnp.where(agrees, if_so, _DIFFERS)

    def compare(carry: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        back, so_far = carry
        entry, position = tile.gather(words_gmem, places - back, -1), history.seq_len - back
        in_output = position >= history.prompt_len
        found = tile.gather(history.token_ids, tile.full(position), -1, where=in_output)
        agrees = bad_word_token(entry) == found
        return back + 1, jnp.where(so_far == _UNDECIDED, verdict(agrees, entry), so_far)

    is_last = tile.gather(words_gmem, places + 1, -1) < 0
    start = jnp.int32(1), verdict(is_last, tile.gather(words_gmem, places, -1))
    _, found = lax.while_loop(lambda c: tile.reduce(jnp.max, c[1]) == _UNDECIDED, compare, start)
    return found == _MATCHES


def _for_constraints(
    tile: Tile, rows: Rows, history: History, visit: Callable[[jax.Array, jax.Array], None]
) -> None:
    """Call `visit(ids, bias)` for the biased tokens, and then with -inf for the banned ones."""
    ban = tile.full(-jnp.inf, jnp.float32)

    @for_tiles(tile, rows.bias_entries)
    def _(places: jax.Array, inside: jax.Array) -> None:
        visit(tile.gather(rows.bias_ids, places, -1), tile.gather(rows.bias, places, 0))

    @for_tiles(tile, jnp.where(rows.seq_len < rows.min_len, jnp.int32(rows.stop_ids.shape[0]), 0))
    def _(places: jax.Array, inside: jax.Array) -> None:
        visit(tile.gather(rows.stop_ids, places, -1), ban)

    @for_tiles(tile, rows.bad_word_entries)
    def _(places: jax.Array, inside: jax.Array) -> None:
        ends = inside & _ends_bad_word(tile, history, rows.bad_words, places)
        visit(jnp.where(ends, bad_word_token(tile.gather(rows.bad_words, places, 0)), -1), ban)


def _edit(tile: Tile, logits_gmem: Ref, rows: Rows, tally: Tally, out: Edits) -> jax.Array:
    """Write each edited token's logit, and return their number. A cell first sums the biases."""
    history, cells = rows.history(), tally.cells
    seen = history._replace(seq_len=jnp.where(history.has_penalties(), history.seq_len, 0))

    tally.mark(tile, seen, logits_gmem)
    _for_constraints(tile, rows, history, lambda ids, _: cells.mark(tile, ids))
    size = cells.assign(tile, copy=out.cells)
    for_tiles(tile, size)(lambda places, inside: tile.scatter(out.values, places, 0, where=inside))

    def constrain(ids: jax.Array, bias: jax.Array) -> None:
        places = cells.of(tile, ids)
        tile.scatter(tally.ids, places, ids)
        tile.scatter(tally.counts, places, _UNSEEN)
        tile.scatter(out.values, places, bias)

    _for_constraints(tile, rows, history, constrain)
    tally.fill(tile, seen)

    @for_tiles(tile, size)
    def _(places: jax.Array, inside: jax.Array) -> None:
        ids, counts = tally.read(tile, places, inside)
        bias = tile.gather(out.values, places, 0, where=inside)
        raw = tile.gather(logits_gmem, ids, 0).astype(jnp.float32)
        x = jnp.where(counts < 0, raw + bias, seen.penalised(raw + bias, counts))
        tile.scatter(out.values, places, jnp.where(bias > -jnp.inf, x, banned(raw)), where=inside)

    return size


def edit_logits(logits: jax.Array, rows: Rows, *, interpret: bool) -> Edits:
    batch, vocab = logits.shape
    tile = Tile(interpret, ROWS)

    def body(row: jax.Array, inputs_gmem: Ref, out_gmem: Ref, slots_smem: TokenCells) -> None:
        logits_gmem, rows = at_row(inputs_gmem, row)
        size_gmem, *arrays_gmem = out_gmem
        slots_gmem, values_gmem, tally_gmem = at_row(arrays_gmem, row)
        constrained = (rows.bias_entries > 0) | (rows.bad_word_entries > 0)
        constrained |= rows.seq_len < rows.min_len
        tally, out = Tally(slots_smem, *tally_gmem), Edits(None, slots_gmem, values_gmem)
        size_gmem[row] = cond(
            rows.live & (rows.history().has_penalties() | constrained),
            lambda: _edit(tile, logits_gmem, rows, tally, out),
            lambda: jnp.int32(0),
        )

    sources = rows.token_ids, rows.bias_ids, rows.stop_ids, rows.bad_words
    ids, counts = Tally.types(batch, min(vocab, sum(source.shape[1] for source in sources)))
    cells = TokenCells.on_chip(vocab)
    words = jax.ShapeDtypeStruct((batch, *cells.words.shape), jnp.int32)
    size = jax.ShapeDtypeStruct((batch,), jnp.int32)
    ((*edits, _),) = launch(
        body,
        name="edit_logits",
        grid=(batch,),
        out_type=[(size, TokenCells(words, words), counts, (ids, counts))],
        scratch=[cells],
        infer_layouts=False,
        interpret=interpret,
    )((logits, rows))
    return Edits(*edits)
