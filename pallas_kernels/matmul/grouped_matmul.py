"""The product of each tile of rows with its own expert's weights.

As in `gated_matmul.py`, one warpgroup copies into shared memory, one or two multiply, and a thread
block works through many tiles of the result. A decode step has tiles of a few rows, and is bound by
reading the weights. The tensor cores then multiply stale rows too, which are never stored.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.common.chip import Chip
from pallas_kernels.common.launch import (
    MULTIPROCESSORS,
    WARPGROUP,
    Ref,
    cond,
    launch,
    swizzled,
    when,
)
from pallas_kernels.common.tensor_cores import ROWS, full
from pallas_kernels.matmul.gates import GateActivation, gated

TILE_ROWS = (8, 16, 32, 64, 128)
_DEPTH = 64  # of the product in one step of the pipeline
# A tile of the result has the most of these columns that divide its width. With few rows, narrow
# tiles give more thread blocks something to read.
_COLUMNS_FOR_FEW_ROWS, _COLUMNS_FOR_MANY_ROWS = (128, 64), (256, 192, 128, 64)
_SHARED_BYTES, _MOST_STAGES = 224 * 1024, 8
_FEW_REGISTERS, _MANY_REGISTERS = 40, 232


def limit(inputs: int, outputs: int, dtype: jnp.dtype, tile_rows: int = ROWS) -> str | None:
    if not Chip.current().is_hopper:
        return "it needs an H100 or H200"
    if dtype == jnp.float32:
        return "it takes bfloat16 and float16, since the tensor cores would round float32"
    if inputs % _DEPTH or outputs % _DEPTH:
        return f"it takes widths that divide by {_DEPTH}, not {inputs} and {outputs}"
    if tile_rows not in TILE_ROWS:
        return f"it takes tiles of {TILE_ROWS} rows, not {tile_rows}"
    return None


class GroupedSpec(NamedTuple):
    activation: GateActivation | None = None  # with one, the first half of the columns is a gate
    clears_unused: bool = True  # otherwise a tile without an expert is not written

    @property
    def parts(self) -> int:
        return 2 if self.activation else 1


class _Scratch(NamedTuple):
    x: Ref  # these four have an entry for each stage
    weights: Ref
    filled: Ref
    emptied: Ref
    out: Ref  # for each warpgroup that multiplies


class _Tile(NamedTuple):
    """A part of the result."""

    row: jax.Array
    column: jax.Array
    expert: jax.Array  # or -1


def _body(
    block: jax.Array,
    x_gmem: Ref,
    weights_gmem: Ref,
    experts_gmem: Ref,
    out_gmem: Ref,
    smem: _Scratch,
    *,
    blocks: int,
    spec: GroupedSpec,
) -> None:
    multipliers, columns, stages = smem.out.shape[0], smem.out.shape[2], smem.x.shape[0]
    (tiles,), steps = experts_gmem.shape, x_gmem.shape[1] // _DEPTH
    rows, across = x_gmem.shape[0] // tiles, out_gmem.shape[1] // columns
    warpgroup, own_rows = lax.axis_index(WARPGROUP), rows // multipliers

    def for_each_tile(work: Callable[[jax.Array, _Tile], None]) -> jax.Array:
        """`work` also gets the number of pipeline steps so far. Returns that after the last."""

        def visit(number: jax.Array, done: jax.Array) -> jax.Array:
            item, width = block + number * blocks, jnp.int32(across)
            index, column = lax.div(item, width), lax.rem(item, width)
            work(done, tile := _Tile(index * rows, column * columns, experts_gmem[index]))
            return done + jnp.where(tile.expert < 0, jnp.int32(0), steps)

        count = lax.div(tiles * across - block + blocks - 1, jnp.int32(blocks))
        return lax.fori_loop(jnp.int32(0), count, visit, jnp.int32(0))

    def stage_of(step: jax.Array) -> jax.Array:
        return lax.rem(step, jnp.int32(stages))

    def copy(done: jax.Array, tile: _Tile) -> None:
        @pl.loop(0, jnp.where(tile.expert < 0, jnp.int32(0), steps))
        def _(step: jax.Array) -> None:
            stage, span = stage_of(done + step), pl.ds(step * _DEPTH, _DEPTH)
            when(done + step >= stages)(lambda: plgpu.barrier_wait(smem.emptied.at[stage]))
            fill = functools.partial(plgpu.copy_gmem_to_smem, barrier=smem.filled.at[stage])
            fill(x_gmem.at[pl.ds(tile.row, rows), span], smem.x.at[stage, pl.ds(0, rows)])
            for part in range(spec.parts):
                own = pl.ds(part * out_gmem.shape[1] + tile.column, columns)
                fill(weights_gmem.at[tile.expert, span, own], smem.weights.at[stage, part])

    def product(done: jax.Array) -> jax.Array:
        def accumulate(*accumulators: Ref) -> list[jax.Array]:
            @pl.loop(0, steps)
            def _(step: jax.Array) -> None:
                plgpu.barrier_wait(smem.filled.at[stage := stage_of(done + step)])
                x_smem = smem.x.at[stage, pl.ds(warpgroup * ROWS, ROWS)]
                for part, accumulator in enumerate(accumulators):
                    plgpu.wgmma(accumulator, x_smem, smem.weights.at[stage, part])
                plgpu.wgmma_wait(spec.parts)  # for the last step's products
                when(step > 0)(lambda: release(done + step - 1))

            return [accumulator[...] for accumulator in accumulators]

        sums = pl.run_scoped(accumulate, *[plgpu.ACC((ROWS, columns), jnp.float32)] * spec.parts)
        release(done + steps - 1)
        return gated(spec.activation, *sums) if spec.activation else sums[0]

    def release(step: jax.Array) -> None:
        plgpu.barrier_arrive(smem.emptied.at[stage_of(step)])

    def multiply(done: jax.Array, tile: _Tile) -> None:
        out_smem = smem.out.at[warpgroup]

        def write(result: jax.Array) -> None:
            plgpu.wait_smem_to_gmem(0, wait_read_only=True)
            out_smem[...] = result.astype(out_smem.dtype)
            plgpu.commit_smem()
            place = pl.ds(tile.row + warpgroup * own_rows, own_rows), pl.ds(tile.column, columns)
            plgpu.copy_smem_to_gmem(out_smem.at[pl.ds(0, own_rows)], out_gmem.at[place])

        cond(
            tile.expert < 0,
            lambda: write(full(out_smem.shape, 0.0)) if spec.clears_unused else None,
            lambda: write(product(done)),
        )

    @when(warpgroup == multipliers)
    def _() -> None:
        if multipliers > 1:
            plgpu.set_max_registers(_FEW_REGISTERS, action="decrease")
        unread = pl.loop(0, jnp.minimum(for_each_tile(copy), stages))
        unread(lambda stage: plgpu.barrier_wait(smem.emptied.at[stage]))

    @when(warpgroup < multipliers)
    def _() -> None:
        if multipliers > 1:
            plgpu.set_max_registers(_MANY_REGISTERS, action="increase")
        for_each_tile(multiply)
        plgpu.wait_smem_to_gmem(0)


def grouped_matmul(
    x: jax.Array, weights: jax.Array, experts: jax.Array, *, spec: GroupedSpec, interpret: bool
) -> jax.Array:
    """Each of `experts` is an index into `weights`, or -1."""
    multipliers, outputs = max(len(x) // len(experts) // ROWS, 1), weights.shape[2] // spec.parts
    widths = _COLUMNS_FOR_MANY_ROWS if multipliers > 1 else _COLUMNS_FOR_FEW_ROWS
    columns = next(n for n in widths if outputs % n == 0 and n * spec.parts <= widths[0])
    stage_bytes = (multipliers * ROWS + spec.parts * columns) * _DEPTH * x.dtype.itemsize
    out_bytes = multipliers * ROWS * columns * x.dtype.itemsize
    stages = min((_SHARED_BYTES - out_bytes) // stage_bytes, _MOST_STAGES)
    blocks = min(len(experts) * (outputs // columns), MULTIPROCESSORS)
    scratch = _Scratch(
        x=swizzled((stages, multipliers * ROWS, _DEPTH), x.dtype),
        weights=swizzled((stages, spec.parts, _DEPTH, columns), x.dtype),
        filled=plgpu.Barrier(num_arrivals=1 + spec.parts, num_barriers=stages),
        emptied=plgpu.Barrier(num_arrivals=multipliers, num_barriers=stages),
        out=swizzled((multipliers, ROWS, columns), x.dtype),
    )
    result: jax.Array = launch(
        functools.partial(_body, blocks=blocks, spec=spec),
        name="grouped_matmul",
        grid=(blocks,),
        warpgroups=multipliers + 1,
        out_type=jax.ShapeDtypeStruct((len(x), outputs), x.dtype),
        scratch=[scratch],
        approx_math=True,
        infer_layouts=False,
        interpret=interpret,
    )(x, weights, experts)
    return result
