"""Tiles of 64 rows in the tensor cores' layout, and their products on Hopper."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.common.launch import Layout, Ref, store

ROWS = 64  # a tensor-core matrix product always has this many
FEWEST_COLUMNS = 8  # that a tile in registers can have

# The factors of a product. The left one is in registers or shared memory, and the right one always
# in shared memory.
Factors = tuple[Any, Ref]


def few_rows() -> Layout:
    """For a multiple of 8 rows. Each lies within one warp, so a sum along it needs no barrier."""
    tiling = plgpu.Tiling(((FEWEST_COLUMNS, ROWS), (2, ROWS), (4,)))
    return plgpu.Layout.TILED(tiling, warp_dims=(-5,), lane_dims=(-3, -2), vector_dim=-1)


def spread(vector: jax.Array, shape: tuple[int, ...], axis: int) -> jax.Array:
    """Repeat a vector that lies along one axis, in the layout `few_rows`."""
    return plgpu.layout_cast(lax.broadcast_in_dim(vector, shape, (axis,)), few_rows())


def store_transposed(to_smem: Ref, tile: jax.Array) -> None:
    """`to_smem[...] = tile.T`, for a float32 tile."""
    tile = plgpu.layout_cast(tile, plgpu.Layout.WGMMA_TRANSPOSED)
    store(to_smem.transpose((1, 0)), tile.astype(to_smem.dtype))


def full(shape: tuple[int, ...], value: jax.Array | float) -> jax.Array:
    """`jnp.full` in the tensor cores' layout. A 1-D shape has one value for each row of a tile."""
    layout = plgpu.Layout.WGMMA if len(shape) == 2 else plgpu.Layout.WGMMA.reduce(1)
    return plgpu.layout_cast(jnp.full(shape, value), layout)


def iota(shape: tuple[int, ...], axis: int) -> jax.Array:
    return plgpu.broadcasted_iota(jnp.int32, shape, axis, layout=plgpu.Layout.WGMMA)


def tri(width: int, offset: jax.Array | int = 0) -> jax.Array:
    """`column <= row + offset`, as in `jnp.tri`."""
    # A thread's columns differ from thread 0's in the same two bits. With those moved to the other
    # side, each is a constant in an instruction, and takes no register.
    row, column = (iota((ROWS, width), axis) for axis in range(2))
    return column & ~6 <= row + offset - (column & 6)


def across(per_row: jax.Array, width: int) -> jax.Array:
    return lax.broadcast_in_dim(per_row, (len(per_row), width), (0,))


def down(per_column: jax.Array, rows: int = ROWS) -> jax.Array:
    tile = lax.broadcast_in_dim(per_column, (rows, len(per_column)), (1,))
    return plgpu.layout_cast(tile, plgpu.Layout.WGMMA)


def fold(combine: Callable[[jax.Array, jax.Array], jax.Array], tile: jax.Array) -> jax.Array:
    """Halve a tile's width down to `FEWEST_COLUMNS`. Each thread combines values of its own."""
    while (half := tile.shape[1] // 2) >= FEWEST_COLUMNS:
        tile = combine(tile[:, :half], tile[:, half:])
    return tile


def sum_of_products(
    products: Sequence[Factors],
    *,
    interpret: bool,
    start: jax.Array | None = None,
    meanwhile: Callable[[], Any] | None = None,
) -> Any:
    """`start + sum(a @ b)` in float32.

    `meanwhile` runs while the tensor cores work, and its result is returned after the sum.
    """

    def multiply(accumulator: Ref) -> tuple[jax.Array, Any]:
        if start is not None:
            accumulator[...] = start
        for a, b_smem in products:
            plgpu.wgmma(accumulator, a, b_smem)
        other = meanwhile() if meanwhile else None
        return accumulator[...], other

    shape = products[0][0].shape[0], products[0][1].shape[1]
    in_registers = start is not None or not hasattr(products[0][0], "transforms")
    if interpret and (in_registers or products[0][1].dtype.itemsize == 1):
        # The interpreter has no `wgmma` for operands in registers, nor for FP8.
        parts = (jnp.dot(*(x[...].astype(jnp.float32) for x in pair)) for pair in products)
        total = sum(parts, jnp.zeros(shape, jnp.float32) if start is None else start)
        plgpu.commit_smem()  # which orders those reads before later copies, as `wgmma` would be
        other = meanwhile() if meanwhile else None
    else:
        total, other = pl.run_scoped(multiply, plgpu.ACC(shape, jnp.float32))
    return (total, other) if meanwhile else total
