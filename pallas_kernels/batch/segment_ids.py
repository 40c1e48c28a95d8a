"""Segment ids or positions in one launch.

Each thread block sums the lengths before its own sequence, and fills that sequence's span. One more
fills the padding.
"""

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from pallas_kernels.common.launch import THREADS, Ref, launch
from pallas_kernels.common.tile import Tile

MOST_SEQUENCES, MOST_TOKENS = 2048, 2**19  # so that a sum of lengths fits in int32
ROWS = 8  # of the tile that a thread block writes at a time


def limit(sequences: int, total: int) -> str | None:
    if sequences > MOST_SEQUENCES or total > MOST_TOKENS:
        return (
            f"it takes up to {MOST_SEQUENCES} sequences and {MOST_TOKENS} tokens, "
            f"not {sequences} and {total}"
        )
    return None


def label(
    lengths: jax.Array, cached: jax.Array | None, *, total: int, interpret: bool
) -> jax.Array:
    """Each token's segment id. Given the `cached` length of each sequence, its position instead."""
    sequences = len(lengths)
    every = Tile(interpret, pl.next_power_of_2(pl.cdiv(sequences, THREADS)))
    tile = every.of(ROWS)

    def body(sequence: jax.Array, lengths_gmem: Ref, cached_gmem: Ref, out_gmem: Ref) -> None:
        own, is_padding = jnp.minimum(sequence, sequences - 1), sequence == sequences
        length = jnp.where(is_padding, total, jnp.clip(lengths_gmem[own], 0, total))
        first = sequence if cached_gmem is None else cached_gmem[own]
        earlier = every.gather(lengths_gmem, every.places(), 0, where=every.places() < sequence)
        start = every.reduce(jnp.sum, jnp.clip(earlier, 0, total))
        length = jnp.minimum(length, total - start)

        @pl.loop(0, length, step=tile.size)
        def _(done: jax.Array) -> None:
            offset = done + tile.places()
            labels = tile.full(first) if cached_gmem is None else first + offset
            labels |= jnp.where(is_padding, -1, 0)
            tile.scatter(out_gmem, start + offset, labels, where=offset < length)

    return launch(
        body,
        name="segment_ids" if cached is None else "segment_positions",
        grid=(sequences + 1,),
        out_type=jax.ShapeDtypeStruct((total,), jnp.int32),
        infer_layouts=False,
        detect_races=False,  # the interpreter's scatter rewrites the whole array
        interpret=interpret,
    )(lengths, cached)
