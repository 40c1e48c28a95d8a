"""The one pass over all the logits. It writes each block's highest logit and its mass."""

import dataclasses
import functools
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from pallas_kernels.common.launch import Ref, at_row, cond, launch, store, when
from pallas_kernels.common.tile import Tile
from pallas_kernels.sampling import draw
from pallas_kernels.sampling.draw import BLOCK
from pallas_kernels.sampling.rows import PROCESSED, RAW, Mask, SampleInputs
from pallas_kernels.sampling.token_cells import TokenCells, words_of_blocks

BLOCKS = 16  # blocks of tokens for each thread block


def banned(x: jax.Array) -> jax.Array:
    """-inf, except that a ban never hides a NaN."""
    return jnp.where(x == x, -jnp.inf, x)


class Edits(NamedTuple):
    """The tokens of a row whose logits differ from the model's, apart from its mask."""

    size: jax.Array  # how many tokens are edited. If 0, the other fields are not written.
    cells: TokenCells
    values: Ref


@dataclasses.dataclass(frozen=True)
class Logits:
    """One row's logits in float32, with their changes."""

    logits_gmem: Ref
    mask: Mask | None = None
    edits: Edits | None = None

    def read(self, tile: Tile, blocks: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The logits and ids of a block for each row of the tile. Outside the row they are -inf."""
        return self.changed(tile, blocks, self.raw(tile, blocks))

    def raw(self, tile: Tile, blocks: jax.Array) -> jax.Array:
        """The loads of `read` alone, so that a caller can start them early."""
        return tile.gather(self.logits_gmem, _ids(tile, blocks), -jnp.inf, runs="aligned")

    def changed(self, tile: Tile, blocks: jax.Array, raw: jax.Array) -> tuple[jax.Array, jax.Array]:
        x = raw.astype(jnp.float32)
        if edits := self.edits:
            look_up = functools.partial(edits.cells.look_up, tile, edits.values, blocks)
            x = cond(edits.size > 0, look_up, lambda x: x, x)
        if mask := self.mask:

            def masked(x: jax.Array) -> jax.Array:
                bits = words_of_blocks(tile, mask.allowed, blocks) & tile.bit(tile.column())
                return jnp.where(bits != 0, x, banned(x))

            x = cond(mask.applies, masked, lambda x: x, x)
        return x, _ids(tile, blocks)

    def unchanged_unless(self, condition: jax.Array) -> Self:
        assert self.mask is not None
        assert self.edits is not None
        mask = self.mask._replace(applies=self.mask.applies & condition)
        edits = self.edits._replace(size=jnp.where(condition, self.edits.size, 0))
        return dataclasses.replace(self, mask=mask, edits=edits)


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


def peaks_and_masses(tile: Tile, x: jax.Array, temperature: jax.Array) -> tuple[jax.Array, ...]:
    """Of the block in each row of a wide tile. A mass is relative to its own block's peak."""
    peaks = x.max(axis=1)
    return peaks, draw.weight(x, tile.unfold(peaks), temperature).sum(axis=1)


def summarise(
    inputs: SampleInputs | tuple[jax.Array, draw.DrawSettings], *, interpret: bool
) -> tuple[jax.Array, jax.Array]:
    """Each block's peak, and its mass relative to that, as `[batch, kind, blocks]`.

    The kinds are `PROCESSED`, which is after a step's mask but before its edits, and `RAW`. The
    second is written only for rows that report raw logprobs, and neither for rows that do not draw.
    """
    batch, vocab = inputs[0].shape
    tile = Tile(interpret, BLOCKS, wide=True)
    tiles = pl.cdiv(vocab, tile.size)

    def body(row: jax.Array, index: jax.Array, inputs_gmem: Ref, *outs_gmem: Ref) -> None:
        own, blocks = at_row(inputs_gmem, row), index * BLOCKS + tile.row()

        def write(kind: int, x: jax.Array, temperature: jax.Array) -> None:
            for ref, part in zip(outs_gmem, peaks_and_masses(tile, x, temperature), strict=True):
                store(ref.at[row, kind, pl.ds(index * BLOCKS, BLOCKS)], part)

        if not isinstance(own, SampleInputs):
            return write(PROCESSED, Logits(own[0]).read(tile, blocks)[0], own[1].temperature)
        logits, temperature, kind = (
            Logits(own.logits, own.mask),
            own.rows.temperature,
            own.rows.reported,
        )

        @when(own.is_drawing)
        def _() -> None:
            raw = logits.raw(tile, blocks)
            when(kind == RAW)(lambda: write(RAW, raw.astype(jnp.float32), jnp.float32(1)))
            write(PROCESSED, logits.changed(tile, blocks, raw)[0], temperature)

    kinds = 1 + isinstance(inputs, SampleInputs)
    summary = jax.ShapeDtypeStruct((batch, kinds, tiles * BLOCKS), jnp.float32)
    return launch(
        body,
        name="summarise_logits",
        grid=(batch, tiles),
        out_type=(summary, summary),
        approx_math=True,
        infer_layouts=False,
        interpret=interpret,
    )(inputs)
