"""A row's logit bias, bans and penalties, as a sparse overlay on its logits.

The new logits of the few tokens that change go into `TokenCells`, where the draw looks them up. So
the logits are never copied, and the raw ones remain for the logprobs. The summary was made without
these edits, which keeps that pass fast, and is corrected here.
"""

from collections.abc import Callable
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels.common.launch import THREADS, Ref, cond
from pallas_kernels.common.tile import Tile
from pallas_kernels.sampling import draw
from pallas_kernels.sampling.apply_penalties import ROWS, History, Tally, for_tiles
from pallas_kernels.sampling.candidates import Blocks
from pallas_kernels.sampling.rows import Rows, SampleInputs
from pallas_kernels.sampling.summarise import BLOCKS, Edits, Logits, banned, peaks_and_masses
from pallas_kernels.sampling.token_cells import TokenCells

_UNSEEN = -1  # the count of a token that is in neither the prompt nor the output
_DIFFERS, _MATCHES, _UNDECIDED = range(3)
_UNITS = 2**22  # in a weight of 1


class EditScratch(NamedTuple):
    """One row's, in global memory, with an entry for each cell."""

    ids: Ref
    counts: Ref
    values: Ref

    @classmethod
    def types(cls, step: SampleInputs) -> Self:
        (batch, vocab), rows = step.logits.shape, step.rows
        sources = rows.token_ids, rows.bias_ids, rows.stop_ids, rows.bad_words
        ids, floats = Tally.types(batch, min(vocab, sum(source.shape[1] for source in sources)))
        return cls(ids, floats, floats)


class Corrections(NamedTuple):
    """How the edits change the summary, with a word for each block.

    An edit below its block's peak only changes the mass. That is summed in fixed point, so that the
    order does not matter. Any other edit sets the word's lowest bit, and the block is read again.
    """

    words_smem: Ref
    peaks_gmem: Ref
    masses_gmem: Ref
    temperature: jax.Array

    def note(self, tile: Tile, ids: jax.Array, old: jax.Array, new: jax.Array) -> None:
        """An id of -1 is none."""
        blocks = jnp.where(old == new, tile.full(-1, jnp.int32), ids >> 7)
        peak = tile.gather(self.peaks_gmem, blocks, 0)
        is_below = (old < peak) & (new <= peak)
        gain = draw.weight(new, peak, self.temperature) - draw.weight(old, peak, self.temperature)
        units = jnp.round(jnp.where(is_below, gain, 0) * _UNITS).astype(jnp.int32)
        tile.add(self.words_smem, blocks, 2 * units, where=is_below)
        tile.set_bits(self.words_smem, jnp.where(is_below, tile.full(-1, jnp.int32), blocks << 5))

    def apply(self, lanes: Tile, logits: Logits) -> None:
        tile, wide = (
            lanes.of(pl.cdiv(self.peaks_gmem.shape[0], THREADS)),
            lanes.of(BLOCKS, wide=True),
        )
        words = tile.gather(self.words_smem, tile.places(), 0)
        gains = (words >> 1).astype(jnp.float32) * (1 / _UNITS)
        tile.add(self.masses_gmem, tile.places(), gains, where=words != 0)

        def write(_: None, x: jax.Array, ids: jax.Array) -> None:
            parts = peaks_and_masses(wide, x, self.temperature)
            for ref, part in zip((self.peaks_gmem, self.masses_gmem), parts, strict=True):
                wide.scatter(ref, ids >> 7, wide.unfold(part), where=wide.column() == 0)

        Blocks.of(tile, words & 1 != 0, logits, self.words_smem).tokens(wide).scan(write, None)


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


def _edit(
    tile: Tile, step: SampleInputs, tally: Tally, values: Ref, corrections: Corrections
) -> jax.Array:
    """Write each edited token's logit, and return their number. A cell first sums the biases."""
    rows, history, cells, mask = step.rows, step.rows.history(), tally.cells, step.mask
    seen = history._replace(seq_len=jnp.where(history.has_penalties(), history.seq_len, 0))

    tally.mark(tile, seen, step.logits)
    tile.clear(corrections.words_smem, 0)
    _for_constraints(tile, rows, history, lambda ids, _: cells.mark(tile, ids))
    size = cells.assign(tile)
    for_tiles(tile, size)(lambda places, inside: tile.scatter(values, places, 0, where=inside))

    def constrain(ids: jax.Array, bias: jax.Array) -> None:
        places = cells.of(tile, ids)
        tile.scatter(tally.ids, places, ids)
        tile.scatter(tally.counts, places, _UNSEEN)
        tile.scatter(values, places, bias)

    _for_constraints(tile, rows, history, constrain)
    tally.fill(tile, seen)

    @for_tiles(tile, size)
    def _(places: jax.Array, inside: jax.Array) -> None:
        ids, counts = tally.read(tile, places, inside)
        bias = tile.gather(values, places, 0, where=inside)
        raw = tile.gather(step.logits, ids, 0).astype(jnp.float32)
        allowed = tile.gather(mask.allowed, ids >> 5, -1, where=mask.applies) & tile.bit(ids)
        x = jnp.where(counts < 0, raw + bias, seen.penalised(raw + bias, counts))
        x = jnp.where(bias > -jnp.inf, x, banned(raw))
        corrections.note(tile, jnp.where(allowed != 0, ids, -1), raw, x)
        tile.scatter(values, places, x, where=inside)

    corrections.apply(tile.of(None), Logits(step.logits, mask, Edits(size, cells, values)))
    return size


def edit_logits(
    lanes: Tile,
    step: SampleInputs,
    cells: TokenCells,
    scratch: EditScratch,
    corrections: Corrections,
) -> Logits:
    """One row's logits with their edits. Afterwards its summary is theirs."""
    rows, tally = step.rows, Tally(cells, scratch.ids, scratch.counts)
    constrained = (rows.bias_entries > 0) | (rows.bad_word_entries > 0)
    constrained |= rows.seq_len < rows.min_len
    size = cond(
        step.is_drawing & (rows.history().has_penalties() | constrained),
        lambda: _edit(lanes.of(ROWS), step, tally, scratch.values, corrections),
        lambda: jnp.int32(0),
    )
    return Logits(step.logits, step.mask, Edits(size, cells, scratch.values))
