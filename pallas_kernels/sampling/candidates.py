"""The tokens of a row that may be kept, as blocks in global memory or a list in shared memory."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple, Self, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.common.launch import Ref, ceil_div, cond
from pallas_kernels.common.tile import Tile
from pallas_kernels.sampling.draw import Rank
from pallas_kernels.sampling.summarise import Logits

Carry = TypeVar("Carry")


@dataclasses.dataclass(frozen=True)
class Candidates:
    """Logits and their ids, a tile at a time and in no particular order. Padding is -inf.

    `fetch(index)` starts loading a tile, and `read(index, fetched)` waits for it. `scan` fetches
    one tile ahead of the one that it reads.
    """

    tile: Tile
    tiles: jax.Array
    read: Callable[[jax.Array, Any], tuple[jax.Array, jax.Array]]
    fetch: Callable[[jax.Array], Any] = lambda _: None

    def scan(self, visit: Callable[[Carry, jax.Array, jax.Array], Carry], start: Carry) -> Carry:
        def step(index: jax.Array, carry: tuple[Carry, Any]) -> tuple[Carry, Any]:
            upcoming = self.fetch(index + 1)
            return visit(carry[0], *self.read(index, carry[1])), upcoming

        first = jnp.int32(0)
        return lax.fori_loop(first, self.tiles, step, (start, self.fetch(first)))[0]

    def otherwise(self, condition: jax.Array, other: "Candidates") -> "Candidates":
        """These candidates if `condition` holds, or else `other`, which has the same tile."""
        return Candidates(
            self.tile,
            jnp.where(condition, self.tiles, other.tiles),
            lambda index, _: cond(condition, self._at, other._at, index),
        )

    def _at(self, index: jax.Array) -> tuple[jax.Array, jax.Array]:
        return self.read(index, self.fetch(index))


@dataclasses.dataclass(frozen=True)
class Blocks:
    """Some of the blocks of a row, as a list in shared memory."""

    logits: Logits
    blocks_smem: Ref
    count: jax.Array

    @classmethod
    def of(cls, tile: Tile, chosen: jax.Array, logits: Logits, blocks_smem: Ref) -> Self:
        """`chosen` has an entry for each block."""
        places, count = tile.number(chosen)
        tile.scatter(blocks_smem, places, tile.places(), where=chosen)
        return cls(logits, blocks_smem, count)

    def tokens(self, tile: Tile) -> Candidates:
        rows = tile.shape[0]

        def blocks(index: jax.Array) -> jax.Array:
            places = index * rows + tile.row()
            listed = places < self.count
            return tile.gather(self.blocks_smem, places, -1, where=listed, runs="rows")

        return Candidates(
            tile,
            ceil_div(self.count, rows),
            lambda index, raw: self.logits.changed(tile, blocks(index), raw),
            lambda index: self.logits.raw(tile, blocks(index)),
        )


class CandidateList(NamedTuple):
    """A list of logits and their token ids in shared memory, with a fixed capacity."""

    logits_smem: Ref
    ids_smem: Ref

    @classmethod
    def with_room(cls, size: int) -> Self:
        return cls(plgpu.SMEM((size,), jnp.float32), plgpu.SMEM((size,), jnp.int32))

    def fill(self, tokens: Candidates, after: Rank, through: Rank) -> jax.Array:
        """Copy in the tokens between two ranks. Returns their number, even if not all fit."""

        def append(size: jax.Array, x: jax.Array, ids: jax.Array) -> jax.Array:
            chosen = after.precedes(x, ids) & through.covers(x, ids)
            places, count = tokens.tile.number(chosen)
            tokens.tile.scatter(self.logits_smem, size + places, x, where=chosen)
            tokens.tile.scatter(self.ids_smem, size + places, ids, where=chosen)
            return size + count

        return tokens.scan(append, jnp.int32(0))

    def at(self, tile: Tile, places: jax.Array, size: jax.Array) -> tuple[jax.Array, jax.Array]:
        x = tile.gather(self.logits_smem, places, -jnp.inf, where=places < size)
        return x, tile.gather(self.ids_smem, places, 0, where=places < size)

    def tokens(self, tile: Tile, size: jax.Array) -> Candidates:
        return Candidates(
            tile,
            ceil_div(size, tile.size),
            lambda index, _: self.at(tile, index * tile.size + tile.places(), size),
        )

    def in_every_column(self, tile: Tile, size: jax.Array) -> Candidates:
        """The tokens along the rows of a tile, so that each thread sees all of them."""
        rows = tile.shape[0]
        return Candidates(
            tile,
            ceil_div(size, rows),
            lambda index, _: self.at(tile, index * rows + tile.row(), size),
        )
