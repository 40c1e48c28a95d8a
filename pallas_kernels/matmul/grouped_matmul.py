"""The product of each tile of rows with its own expert's 16-bit weights.

A decode step has tiles of a few rows, and is bound by reading the weights. The tensor cores then
multiply stale rows too, which are never stored.
"""

import functools
from collections.abc import Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.common.chip import Chip
from pallas_kernels.common.launch import WARPGROUP, Ref, swizzled, when
from pallas_kernels.common.tensor_cores import ROWS
from pallas_kernels.matmul.expert_tiles import (
    MOST_STAGES,
    SHARED_BYTES,
    ExpertTile,
    GroupedSpec,
    Pipeline,
    Tiling,
    launch_grouped,
)
from pallas_kernels.matmul.gates import gated

TILE_ROWS = (8, 16, 32, 64, 128)
_DEPTH = 64  # of the product in one step of the pipeline
# A tile of the result has the most of these columns that divide its width. With few rows, narrow
# tiles give more thread blocks something to read.
_COLUMNS_FOR_FEW_ROWS, _COLUMNS_FOR_MANY_ROWS = (128, 64), (256, 192, 128, 64)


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


class _Scratch(NamedTuple):
    x: Ref  # these two have an entry for each stage
    weights: Ref
    out: Ref  # for each warpgroup that multiplies


def _body(pipeline: Pipeline, x_gmem: Ref, weights_gmem: Ref, smem: _Scratch) -> None:
    spec, (rows, columns, steps, *_) = pipeline.spec, pipeline.tiling

    def copies(tile: ExpertTile, step: jax.Array, stage: jax.Array) -> Iterator[tuple[Ref, Ref]]:
        span = pl.ds(step * _DEPTH, _DEPTH)
        yield x_gmem.at[pl.ds(tile.row, rows), span], smem.x.at[stage, pl.ds(0, rows)]
        for part in range(spec.parts):
            own = pl.ds(part * pipeline.out_gmem.shape[1] + tile.column, columns)
            yield weights_gmem.at[tile.expert, span, own], smem.weights.at[stage, part]

    def product(tile: ExpertTile) -> jax.Array:
        def accumulate(*accumulators: Ref) -> list[jax.Array]:
            @pl.loop(0, steps)
            def _(step: jax.Array) -> None:
                stage = pipeline.wait(tile.done + step)
                x_smem = smem.x.at[stage, pl.ds(lax.axis_index(WARPGROUP) * ROWS, ROWS)]
                for part, accumulator in enumerate(accumulators):
                    plgpu.wgmma(accumulator, x_smem, smem.weights.at[stage, part])
                plgpu.wgmma_wait(spec.parts)  # for the last step's products
                when(step > 0)(lambda: pipeline.release(tile.done + step - 1))

            return [accumulator[...] for accumulator in accumulators]

        sums = pl.run_scoped(accumulate, *[plgpu.ACC((ROWS, columns), jnp.float32)] * spec.parts)
        pipeline.release(tile.done + steps - 1)
        return gated(spec.activation, *sums) if spec.activation else sums[0]

    pipeline.run(copies, product, functools.partial(pipeline.write_rows, smem.out))


def grouped_matmul(
    x: jax.Array, weights: jax.Array, experts: jax.Array, *, spec: GroupedSpec, interpret: bool
) -> jax.Array:
    """Each of `experts` is an index into `weights`, or -1."""
    rows, outputs = len(x) // len(experts), weights.shape[2] // spec.parts
    multipliers = max(rows // ROWS, 1)
    widths = _COLUMNS_FOR_MANY_ROWS if multipliers > 1 else _COLUMNS_FOR_FEW_ROWS
    columns = next(n for n in widths if outputs % n == 0 and n * spec.parts <= widths[0])
    stage_bytes = (multipliers * ROWS + spec.parts * columns) * _DEPTH * x.dtype.itemsize
    out_bytes = multipliers * ROWS * columns * x.dtype.itemsize
    stages = min((SHARED_BYTES - out_bytes) // stage_bytes, MOST_STAGES)
    scratch = _Scratch(
        x=swizzled((stages, multipliers * ROWS, _DEPTH), x.dtype),
        weights=swizzled((stages, spec.parts, _DEPTH, columns), x.dtype),
        out=swizzled((multipliers, ROWS, columns), x.dtype),
    )
    return launch_grouped(
        _body,
        (x, weights),
        experts,
        jax.ShapeDtypeStruct((len(x), outputs), x.dtype),
        tiling=Tiling(rows, columns, x.shape[1] // _DEPTH, stages, multipliers),
        spec=spec,
        copies=1 + spec.parts,
        scratch=scratch,
        name="grouped_matmul",
        interpret=interpret,
    )
