"""The one pass over all the logits, which leaves each block's highest logit and its mass."""

import dataclasses
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels import draw
from pallas_kernels.draw import BLOCK
from pallas_kernels.edit_logits import Edits, banned
from pallas_kernels.launch import Ref, at_row, launch, store
from pallas_kernels.tile import Tile

BLOCKS = 32  # that are read together
PROCESSED, RAW = 0, 1  # the summaries of a row: as it is drawn from, and as the model gave it
UNREPORTED = -1


class Request(NamedTuple):
    """What `sample` adds to a draw: one row's, or with a leading batch axis."""

    live: jax.Array  # 0 if the row draws nothing
    reported: jax.Array  # whose logprobs: PROCESSED, RAW or UNREPORTED
    alternatives: jax.Array


@dataclasses.dataclass(frozen=True)
class Logits:
    """One row's logits in float32, with their edits."""

    logits_gmem: Ref
    edits: Edits | None = None

    def read(self, tile: Tile, blocks: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The logits and ids of a block for each row of the tile. Outside the row they are -inf."""
        return self.edited(tile, blocks, self.raw(tile, blocks)), _ids(tile, blocks)

    def raw(self, tile: Tile, blocks: jax.Array) -> jax.Array:
        x = tile.gather(self.logits_gmem, _ids(tile, blocks), -jnp.inf, step=1)
        return x.astype(jnp.float32)

    def edited(self, tile: Tile, blocks: jax.Array, raw: jax.Array) -> jax.Array:
        if (edits := self.edits) is None:
            return raw

        def edit(x: jax.Array) -> jax.Array:
            changed = tile.bits(edits.changed, blocks)
            return tile.gather(edits.values, _ids(tile, blocks), x, where=changed, step=1)

        def mask(x: jax.Array) -> jax.Array:
            return jnp.where(tile.bits(edits.allowed, blocks), x, banned(x))

        x = lax.cond(edits.edited != 0, edit, lambda x: x, raw)
        return lax.cond(edits.masked != 0, mask, lambda x: x, x)

    def unedited_unless(self, condition: jax.Array) -> Self:
        if (edits := self.edits) is None:
            return self
        edited, masked = (jnp.where(condition, flag, 0) for flag in (edits.edited, edits.masked))
        return dataclasses.replace(self, edits=edits._replace(edited=edited, masked=masked))


def _ids(tile: Tile, blocks: jax.Array) -> jax.Array:
    return blocks * BLOCK + tile.column()


@dataclasses.dataclass(frozen=True)
class Summary:
    """One row's blocks in registers, a group in each column. Masses are relative to `peak`."""

    tile: Tile
    peaks_gmem: Ref
    masses_gmem: Ref
    temperature: jax.Array
    peaks: jax.Array
    masses: jax.Array
    peak: jax.Array
    total: jax.Array

    @classmethod
    def load(cls, lanes: Tile, peaks_gmem: Ref, masses_gmem: Ref, temperature: jax.Array) -> Self:
        tile = lanes.of(pl.cdiv(peaks_gmem.shape[0], BLOCK))
        peaks = tile.gather(peaks_gmem, tile.places(), -jnp.inf)
        masses = tile.gather(masses_gmem, tile.places(), 0)
        peak = tile.reduce(jnp.max, peaks)
        masses *= draw.weight(peaks, peak, temperature)
        total = tile.reduce(jnp.sum, masses)
        return cls(tile, peaks_gmem, masses_gmem, temperature, peaks, masses, peak, total)

    def weight(self, x: jax.Array) -> jax.Array:
        return draw.weight(x, self.peak, self.temperature)

    def log_weight(self, x: jax.Array) -> jax.Array:
        return draw.log_weight(x, self.peak, self.temperature)

    def masses_of(self, tile: Tile, blocks: jax.Array) -> jax.Array:
        peaks = tile.gather(self.peaks_gmem, blocks, -jnp.inf)
        return tile.gather(self.masses_gmem, blocks, 0) * self.weight(peaks)

    def sum(self, x: jax.Array, where: jax.Array) -> jax.Array:
        return self.tile.reduce(jnp.sum, jnp.where(where, x, 0))


def summarise(
    logits: jax.Array,
    temperature: jax.Array,
    edits: Edits | None,
    request: Request | None,
    *,
    interpret: bool,
) -> tuple[jax.Array, jax.Array]:
    """Peaks, and masses relative to them: `[batch, summaries, blocks]`, where they are needed."""
    batch, vocab = logits.shape
    tile = Tile(interpret, BLOCKS, wide=True)
    tiles = pl.cdiv(vocab, tile.size)

    def body(
        row: jax.Array, index: jax.Array, inputs_gmem: Ref, peaks_gmem: Ref, masses_gmem: Ref
    ) -> None:
        logits_gmem, temperature, edits, request = at_row(inputs_gmem, row)
        logits, blocks = Logits(logits_gmem, edits), index * BLOCKS + tile.row()

        def write(kind: int, x: jax.Array, temperature: jax.Array) -> None:
            peaks = x.max(axis=1)
            weights = draw.weight(x, tile.unfold(peaks), temperature)
            place = row, kind, pl.ds(index * BLOCKS, BLOCKS)
            store(peaks_gmem.at[place], peaks)
            store(masses_gmem.at[place], weights.sum(axis=1))

        if request is None:
            return write(PROCESSED, logits.raw(tile, blocks), temperature)

        @pl.when(request.live != 0)
        def _() -> None:
            raw = logits.raw(tile, blocks)
            pl.when(request.reported == RAW)(lambda: write(RAW, raw, jnp.float32(1)))
            write(PROCESSED, logits.edited(tile, blocks, raw), temperature)

    summary = jax.ShapeDtypeStruct((batch, 1 + (request is not None), tiles * BLOCKS), jnp.float32)
    return launch(
        body,
        name="summarise_logits",
        grid=(batch, tiles),
        out_type=(summary, summary),
        approx_math=True,
        infer_layouts=False,
        interpret=interpret,
    )((logits, temperature, edits, request))
