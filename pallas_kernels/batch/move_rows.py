"""Swapping and permuting rows in place, up to each row's length.

A thread block owns the same few columns of every row that moves, and reads them all before it
writes any. So there is no need to synchronise thread blocks, or to copy the array.
"""

import functools
import re
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from pallas_kernels.common.launch import MULTIPROCESSORS, THREADS, Ref, launch, overwriting
from pallas_kernels.common.tile import Tile

BLOCKS = MULTIPROCESSORS  # thread blocks
COLUMNS = 8  # a thread block moves this many at a time, if its tile allows: 32 bytes of int32
FEWEST_ROWS, MOST_ROWS = 8, 32  # of a tile

# The destination row of each move, and a function from destination rows to source rows.
Route = tuple[jax.Array, Callable[[jax.Array], jax.Array]]


def limit(shape: tuple[int, ...], dtype: jnp.dtype, moves: int) -> str | None:
    if not re.fullmatch(r"bool|u?int(8|16|32)|b?float(16|32)", dtype.name):
        return f"it takes bools, integers of 8 to 32 bits and floats of 16 or 32, not {dtype}"
    if moves > MOST_ROWS * THREADS:
        return f"it moves up to {MOST_ROWS * THREADS} rows, not {moves}"
    if not 0 < shape[0] * shape[1] < 2**31:
        return f"it takes arrays of 1 to 2**31 - 1 entries, not {list(shape)}"
    return None


def _move(
    route: Callable[..., Route],
    moves: int,
    rows: jax.Array,
    lengths: jax.Array,
    *indices: jax.Array,
    fill: Any,
    interpret: bool,
) -> tuple[jax.Array, jax.Array]:
    (batch, max_len), moves = rows.shape, pl.next_power_of_2(moves)
    tile = Tile(interpret, min(max(moves * COLUMNS // THREADS, FEWEST_ROWS), MOST_ROWS))
    width, lanes = tile.size // moves, tile.of(None)
    blocks = min(pl.cdiv(max_len, width), BLOCKS)

    def body(flat_gmem: Ref, block: jax.Array, lengths_gmem: Ref, *refs: Ref) -> None:
        indices_gmem, new_lengths_gmem = refs
        move, offset = tile.places() >> (width.bit_length() - 1), tile.places() & (width - 1)
        target, source_of = route(tile, move, *indices_gmem)
        source = source_of(target)
        incoming, outgoing = (
            jnp.minimum(tile.gather(lengths_gmem, row, 0), max_len) for row in (source, target)
        )
        span = jnp.where(source != target, jnp.maximum(incoming, outgoing), 0)

        @pl.loop(block * width, tile.reduce(jnp.max, span), step=blocks * width)
        def _(start: jax.Array) -> None:
            column = start + offset
            x = tile.gather(flat_gmem, source * max_len + column, fill, where=column < incoming)
            tile.scatter(flat_gmem, target * max_len + column, x, where=column < span)

        # The last thread block is the least likely to have had columns to move.
        @pl.loop((blocks - 1 - block) * THREADS, batch, step=blocks * THREADS)
        def _(start: jax.Array) -> None:
            row = start + lanes.places()
            source = route(lanes, row, *indices_gmem)[1](row)
            lanes.scatter(new_lengths_gmem, row, lanes.gather(lengths_gmem, source, 0))

    def overwrite(flat_gmem: Ref) -> jax.Array:
        return launch(
            functools.partial(body, flat_gmem),
            name="move_rows",
            grid=(blocks,),
            out_type=jax.ShapeDtypeStruct(lengths.shape, jnp.int32),
            infer_layouts=False,
            detect_races=False,  # the interpreter's scatter rewrites the whole array
            interpret=interpret,
        )(lengths, indices)

    stored = jnp.int8 if rows.dtype == bool else rows.dtype  # Mosaic does not load bools
    flat, new_lengths = overwriting(overwrite, rows.astype(stored).ravel(), lengths)
    return flat.reshape(rows.shape).astype(rows.dtype), new_lengths


def swap_rows(
    rows: jax.Array, lengths: jax.Array, i: jax.Array, j: jax.Array, **options: Any
) -> tuple[jax.Array, jax.Array]:
    def route(tile: Tile, move: jax.Array, i_gmem: Ref, j_gmem: Ref) -> Route:
        i, j = i_gmem[0], j_gmem[0]
        inside = (jnp.minimum(i, j) >= 0) & (jnp.maximum(i, j) < len(rows))
        i, j = tile.full(i), tile.full(jnp.where(inside, j, i))

        def source_of(row: jax.Array) -> jax.Array:
            return jnp.where(row == i, j, jnp.where(row == j, i, row))

        return jnp.where(move == 0, i, j), source_of

    return _move(route, 2, rows, lengths, i[None], j[None], **options)


def permute_rows(
    rows: jax.Array, lengths: jax.Array, order: jax.Array, **options: Any
) -> tuple[jax.Array, jax.Array]:
    def route(tile: Tile, move: jax.Array, order_gmem: Ref) -> Route:
        return move, lambda row: tile.gather(order_gmem, row, -1)

    return _move(route, len(rows), rows, lengths, order, **options)
