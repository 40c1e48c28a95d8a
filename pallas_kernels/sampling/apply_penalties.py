"""The three penalties from token ids. Each thread block reads one row's prompt and output."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from pallas_kernels.common.launch import Ref, at_row, ceil_div, launch, overwriting, pad_rows
from pallas_kernels.common.tile import WORD_BITS, Tile
from pallas_kernels.sampling.apply_repetition_penalties import penalise
from pallas_kernels.sampling.token_cells import TokenCells

ROWS = 4  # of a tile of ids

Visit = Callable[[jax.Array, jax.Array], None]


class History(NamedTuple):
    """Tokens and their penalties: one row's, or with a leading batch axis."""

    token_ids: jax.Array
    prompt_len: jax.Array
    seq_len: jax.Array
    repetition: jax.Array
    frequency: jax.Array
    presence: jax.Array

    def has_penalties(self) -> jax.Array:
        return (self.repetition != 1) | (self.frequency != 0) | (self.presence != 0)

    def penalised(self, x: jax.Array, counts: jax.Array) -> jax.Array:
        """Penalise the logits `x` of seen tokens, which occur `counts` times as output."""
        presence = jnp.where(counts > 0, self.presence, 0)
        return penalise(x, self.repetition) - (self.frequency * counts + presence)


def for_tiles(tile: Tile, size: jax.Array) -> Callable[[Visit], None]:
    """Like `pl.loop`: calls `visit(places, inside)` for the tiles that cover `size` places."""

    def loop(visit: Visit) -> None:
        @pl.loop(0, ceil_div(size, tile.size))
        def _(index: jax.Array) -> None:
            places = index * tile.size + tile.places()
            visit(places, places < size)

    return loop


class Tally(NamedTuple):
    """A row's distinct tokens, and how often each occurs in the output. Indexed by `cells`."""

    cells: TokenCells
    ids: Ref
    counts: Ref

    @staticmethod
    def types(batch: int, room: int) -> list[jax.ShapeDtypeStruct]:
        return [jax.ShapeDtypeStruct((batch, room), dtype) for dtype in (jnp.int32, jnp.float32)]

    def mark(self, tile: Tile, history: History, logits_gmem: Ref) -> None:
        """Mark the history's tokens in `cells`, and prefetch their logits into L2."""
        self.cells.clear(tile)

        @for_tiles(tile, history.seq_len)
        def _(places: jax.Array, inside: jax.Array) -> None:
            ids = tile.gather(history.token_ids, places, -1, where=inside)
            tile.prefetch(logits_gmem, ids)
            self.cells.mark(tile, ids)

    def fill(self, tile: Tile, history: History) -> None:
        """Write the ids and counts of the history's tokens. Call `cells.assign` first."""

        def at(places: jax.Array, wanted: jax.Array) -> tuple[jax.Array, jax.Array]:
            ids = tile.gather(history.token_ids, places, -1, where=wanted)
            return ids, self.cells.of(tile, ids)

        @for_tiles(tile, history.seq_len)
        def _(places: jax.Array, inside: jax.Array) -> None:
            ids, cells = at(places, inside)
            tile.scatter(self.ids, cells, ids)
            tile.scatter(self.counts, cells, 0)

        @for_tiles(tile, history.seq_len - history.prompt_len)
        def _(places: jax.Array, inside: jax.Array) -> None:
            tile.add(self.counts, at(history.prompt_len + places, inside)[1], 1)

    def read(self, tile: Tile, cells: jax.Array, inside: jax.Array) -> tuple[jax.Array, jax.Array]:
        ids = tile.gather(self.ids, cells, -1, where=inside)
        return ids, tile.gather(self.counts, cells, 0, where=inside)


def apply_penalties(logits: jax.Array, history: History, *, interpret: bool) -> jax.Array:
    """Writes over the logits, which XLA copies first if anything else needs them."""
    history = history._replace(token_ids=pad_rows(history.token_ids, 1, -1))
    (batch, vocab), max_len = logits.shape, history.token_ids.shape[1]
    tile, cells = Tile(interpret, ROWS), TokenCells.on_chip(vocab)

    def overwrite(logits_gmem: Ref) -> None:
        def body(row: jax.Array, history_gmem: Ref, *refs: Ref) -> None:
            x_gmem, own, tally_gmem = at_row((logits_gmem, history_gmem, refs[:-1]), row)
            lens = (jnp.clip(length, 0, max_len) for length in (own.prompt_len, own.seq_len))
            own, tally = History(own.token_ids, *lens, *own[3:]), Tally(refs[-1], *tally_gmem)
            tally.mark(tile, own, x_gmem)
            size = tally.cells.assign(tile)
            tally.fill(tile, own)

            @for_tiles(tile, size)
            def _(places: jax.Array, inside: jax.Array) -> None:
                ids, counts = tally.read(tile, places, inside)
                x = own.penalised(tile.gather(x_gmem, ids, 0).astype(jnp.float32), counts)
                tile.scatter(x_gmem, ids, x.astype(x_gmem.dtype))

        launch(
            body,
            name="apply_penalties",
            grid=(batch,),
            out_type=Tally.types(batch, min(cells.words.shape[0] * WORD_BITS, max_len)),
            scratch=[cells],
            infer_layouts=False,
            interpret=interpret,
        )(history)

    return overwriting(overwrite, logits)[0]
