"""A map from a few marked token ids to consecutive indices, which we call cells.

Values stored by cell share a few cache lines. Stored by token id, each would take a line of its
own. A token's cell is the number of marked tokens with a lower id.
"""

import math
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.common.chip import Chip
from pallas_kernels.common.launch import THREADS, Ref
from pallas_kernels.common.tile import WORD_BITS, Tile

MAX_VOCAB = 2**19

_WORD_ROWS = 20  # of a tile of words
# Shared memory has two bits for each token and a word for each 128, and a list of candidates.
_BYTES_A_TOKEN, _OTHER_BYTES = 2 / 8 + 4 / 128, 8 * 1024
_LEAST_SPARE_BYTES = 16 * 1024


def spare_bytes(vocab: int) -> int:
    """The shared memory that is left for the sampler's list of candidates."""
    return Chip.current().shared_bytes - _OTHER_BYTES - math.ceil(vocab * _BYTES_A_TOKEN)


def limit(vocab: int) -> str | None:
    most = min(MAX_VOCAB, int((spare_bytes(0) - _LEAST_SPARE_BYTES) / _BYTES_A_TOKEN))
    return f"it takes up to {most} tokens a row, not {vocab}" if vocab > most else None


class TokenCells(NamedTuple):
    """A bitmask of the marked tokens, and for each word of it, how many are marked before it."""

    words: Ref
    starts: Ref

    @classmethod
    def on_chip(cls, vocab: int) -> Self:
        return cls(*[plgpu.SMEM((pl.cdiv(vocab, WORD_BITS),), jnp.int32)] * 2)

    def clear(self, tile: Tile) -> None:
        tile.of(_WORD_ROWS).clear(self.words, 0)

    def mark(self, tile: Tile, ids: jax.Array) -> None:
        tile.set_bits(self.words, ids)

    def assign(self, tile: Tile) -> jax.Array:
        """Give the marked tokens their cells, and count them."""
        tile = tile.of(_WORD_ROWS)

        def number(index: jax.Array, before: jax.Array) -> jax.Array:
            places = index * tile.size + tile.places()
            words = tile.gather(self.words, places, 0)
            starts, count = tile.exclusive_sum(tile.count_bits(words))
            tile.scatter(self.starts, places, before + starts)
            return before + count

        return lax.fori_loop(0, pl.cdiv(self.words.shape[0], tile.size), number, jnp.int32(0))

    def of(self, tile: Tile, ids: jax.Array) -> jax.Array:
        """The cells of marked tokens, and -1 for negative ids."""
        words, starts = tile.gather(self.words, ids >> 5, 0), tile.gather(self.starts, ids >> 5, -1)
        return starts + tile.count_bits(words & (tile.bit(ids) - 1))

    def look_up(self, tile: Tile, values: Ref, blocks: jax.Array, fill: jax.Array) -> jax.Array:
        """For one block in each row of the tile: `values[cell]` if marked, and else `fill`."""
        words, starts = (words_of_blocks(tile, ref, blocks) for ref in self)
        bit = tile.bit(tile.column())
        cells = starts + tile.count_bits(words & (bit - 1))
        return tile.gather(values, cells, fill, where=words & bit != 0, runs="packed")


def words_of_blocks(tile: Tile, words: Ref, blocks: jax.Array) -> jax.Array:
    """Each token's word of a bitmask, for a block of 128 tokens in each row."""
    return tile.gather(
        words, blocks * (THREADS // WORD_BITS) + (tile.column() >> 5), 0, runs="equal"
    )
