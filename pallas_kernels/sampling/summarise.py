"""The one pass over all the logits. It writes each block's highest logit and its mass."""

import dataclasses
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from pallas_kernels.common.launch import Ref, at_row, cond, launch, store, when
from pallas_kernels.common.tile import Tile
from pallas_kernels.sampling import draw
from pallas_kernels.sampling.draw import BLOCK
from pallas_kernels.sampling.edit_logits import Edits, banned
from pallas_kernels.sampling.rows import PROCESSED, RAW, Rows
from pallas_kernels.sampling.token_cells import words_of_blocks

BLOCKS = 16  # blocks of tokens for each thread block


class Changes(NamedTuple):
    """How a row's logits differ from the model's."""

    edits: Edits
    allowed: Ref
    masked: jax.Array


@dataclasses.dataclass(frozen=True)
class Logits:
    """One row's logits in float32, with their changes."""

    logits_gmem: Ref
    changes: Changes | None = None

    @classmethod
    def of(cls, logits_gmem: Ref, rows: Rows, edits: Edits) -> Self:
        return cls(logits_gmem, Changes(edits, rows.allowed, rows.masked))

    def read(self, tile: Tile, blocks: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The logits and ids of a block for each row of the tile. Outside the row they are -inf."""
        return self.changed(tile, blocks, self.raw(tile, blocks))

    def raw(self, tile: Tile, blocks: jax.Array) -> jax.Array:
        """The loads of `read` alone, so that a caller can start them early."""
        return tile.gather(self.logits_gmem, _ids(tile, blocks), -jnp.inf, runs="aligned")

    def changed(self, tile: Tile, blocks: jax.Array, raw: jax.Array) -> tuple[jax.Array, jax.Array]:
        x, ids = raw.astype(jnp.float32), _ids(tile, blocks)
        if self.changes is None:
            return x, ids
        (size, cells, values), allowed, masked = self.changes

        def mask(x: jax.Array) -> jax.Array:
            bits = words_of_blocks(tile, allowed, blocks) & tile.bit(tile.column())
            return jnp.where(bits != 0, x, banned(x))

        x = cond(size > 0, lambda: cells.look_up(tile, values, blocks, x), lambda: x)
        return cond(masked != 0, mask, lambda x: x, x), ids

    def unchanged_unless(self, condition: jax.Array) -> Self:
        assert self.changes
        edits, allowed, masked = self.changes
        size, masked = (jnp.where(condition, flag, 0) for flag in (edits.size, masked))
        return dataclasses.replace(
            self, changes=Changes(edits._replace(size=size), allowed, masked)
        )


def _ids(tile: Tile, blocks: jax.Array) -> jax.Array:
    return blocks * BLOCK + tile.column()


@dataclasses.dataclass(frozen=True)
class Summary:
    """The peak and mass of each of a row's blocks, in registers. Masses are relative to `peak`."""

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
    logits: jax.Array, settings: draw.DrawSettings | Rows, edits: Edits | None, *, interpret: bool
) -> tuple[jax.Array, jax.Array]:
    """Each block's peak, and its mass relative to that, as `[batch, kind, blocks]`.

    The kinds are `PROCESSED` and `RAW`. The second is written only for rows that report raw
    logprobs, and neither is written for idle rows.
    """
    batch, vocab = logits.shape
    tile = Tile(interpret, BLOCKS, wide=True)
    tiles = pl.cdiv(vocab, tile.size)

    def body(
        row: jax.Array, index: jax.Array, inputs_gmem: Ref, peaks_gmem: Ref, masses_gmem: Ref
    ) -> None:
        (logits_gmem, own, edits), blocks = at_row(inputs_gmem, row), index * BLOCKS + tile.row()

        def write(kind: int, x: jax.Array, temperature: jax.Array) -> None:
            peaks = x.max(axis=1)
            weights = draw.weight(x, tile.unfold(peaks), temperature)
            place = row, kind, pl.ds(index * BLOCKS, BLOCKS)
            store(peaks_gmem.at[place], peaks)
            store(masses_gmem.at[place], weights.sum(axis=1))

        if edits is None:
            return write(PROCESSED, Logits(logits_gmem).read(tile, blocks)[0], own.temperature)
        logits, temperature = Logits.of(logits_gmem, own, edits), own.temperature

        @when(own.live)
        def _() -> None:
            raw = logits.raw(tile, blocks)
            when(own.reported == RAW)(lambda: write(RAW, raw.astype(jnp.float32), jnp.float32(1)))
            write(PROCESSED, logits.changed(tile, blocks, raw)[0], temperature)

    summary = jax.ShapeDtypeStruct((batch, 1 + (edits is not None), tiles * BLOCKS), jnp.float32)
    return launch(
        body,
        name="summarise_logits",
        grid=(batch, tiles),
        out_type=(summary, summary),
        approx_math=True,
        infer_layouts=False,
        interpret=interpret,
    )((logits, settings, edits))
