"""The product of each tile of rows with its own expert's FP8 weights, or with a dense layer's.

XLA first turns the rows into one or two terms of FP8. The tensor cores sum FP8 in about 14 bits, so
each group of 128 inputs is summed alone, and then scaled and added in float32.
"""

import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.common import fp8
from pallas_kernels.common.fp8 import FP8, GROUP
from pallas_kernels.common.launch import MULTIPROCESSORS, WARPGROUP, Ref, load, swizzled
from pallas_kernels.common.tensor_cores import ROWS, across, down, full, sum_of_products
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

_MOST_COLUMNS = 128  # of the weights, in a tile. Its sums and a step's fill the registers.
_BAND = 16
_FEWEST_SCALES = 32  # in a copy, which has to have a multiple of 128 bytes


def limit(inputs: int, group_size: int) -> str | None:
    if inputs % GROUP or group_size not in (GROUP, inputs):
        return (
            f"it takes FP8 weights whose inputs divide by {GROUP}, with a scale for each {GROUP} "
            f"or for all, not {inputs} and {group_size}"
        )
    return None


class _Scratch(NamedTuple):
    x: Ref  # these four have an entry for each stage
    x_scales: Ref
    weights: Ref
    scales: Ref
    out: Ref  # for each warpgroup that multiplies


def _body(
    pipeline: Pipeline,
    x_gmem: Ref,
    x_scales_gmem: Ref,
    weights_gmem: Ref,
    scales_gmem: Ref,
    smem: _Scratch,
    *,
    interpret: bool,
) -> None:
    spec, (rows, columns, steps, *_) = pipeline.spec, pipeline.tiling
    terms, width = x_gmem.shape[0], spec.parts * columns

    def copies(tile: ExpertTile, step: jax.Array, stage: jax.Array) -> Iterator[tuple[Ref, Ref]]:
        span, own_rows = pl.ds(step * GROUP, GROUP), pl.ds(tile.row, rows)
        x_group, group = (step if r.shape[-2] > 1 else 0 for r in (x_scales_gmem, scales_gmem))
        # The stage's last scales were read before it was released, and this fence puts those reads
        # before the copies' writes. Among the multipliers it would cost a sixth of their time.
        plgpu.commit_smem()
        for term in range(terms):
            yield x_gmem.at[term, own_rows, span], smem.x.at[stage, term, pl.ds(0, rows)]
        count = max(rows, _FEWEST_SCALES)
        yield x_scales_gmem.at[x_group, pl.ds(tile.row, count)], smem.x_scales.at[stage, :count]
        for part in range(spec.parts):
            own = pl.ds(part * pipeline.out_gmem.shape[1] + tile.column, columns)
            place = stage, pl.ds(part * columns, columns)
            yield weights_gmem.at[tile.expert, own, span], smem.weights.at[place]
            yield scales_gmem.at[tile.expert, group, own], smem.scales.at[place]

    def product(tile: ExpertTile) -> jax.Array:
        def add(step: jax.Array, total: jax.Array) -> jax.Array:
            stage = pipeline.wait(tile.done + step)
            own = pl.ds(lax.axis_index(WARPGROUP) * ROWS, ROWS)
            weights_smem = smem.weights.at[stage].transpose((1, 0))
            part, (x_scales, scales) = sum_of_products(
                [(smem.x.at[stage, term, own], weights_smem) for term in range(terms)],
                meanwhile=lambda: (
                    load(smem.x_scales.at[stage, own], plgpu.Layout.WGMMA.reduce(1)),
                    load(smem.scales.at[stage], plgpu.Layout.WGMMA.reduce(0)),
                ),
                interpret=interpret,
            )
            pipeline.release(tile.done + step)
            return total + part * across(x_scales, width) * down(scales)

        sums = lax.fori_loop(jnp.int32(0), jnp.int32(steps), add, full((ROWS, width), 0.0))
        if spec.activation:
            return gated(spec.activation, sums[:, :columns], sums[:, columns:])
        return sums

    pipeline.run(copies, product, functools.partial(pipeline.write_rows, smem.out))


def fp8_matmul(
    x: jax.Array,
    values: jax.Array,
    scales: jax.Array,
    experts: jax.Array,
    *,
    spec: GroupedSpec,
    interpret: bool,
) -> jax.Array:
    """`values` is `[experts, columns, inputs]`, and `scales` is `[experts, groups, columns]`."""
    (tokens, inputs), outputs = x.shape, values.shape[1] // spec.parts
    group_size, terms = (inputs // scales.shape[1], 1) if spec.quantizes_input else (GROUP, 2)
    x_terms, x_scales = fp8.quantize(x, group_size, terms)
    rows = tokens // len(experts)
    multipliers = max(rows // ROWS, 1)
    columns = next(n for n in (_MOST_COLUMNS // spec.parts, ROWS) if outputs % n == 0)
    if 2 * len(experts) * outputs // columns <= MULTIPROCESSORS:  # half of them would be idle
        columns = ROWS
    band = math.gcd(len(experts), _BAND) if len(values) == 1 else 1
    height, width = multipliers * ROWS, spec.parts * columns
    stage_bytes = (terms * height + width) * GROUP + 4 * (height + width)
    stages = min((SHARED_BYTES - 2 * height * columns) // stage_bytes, MOST_STAGES)
    scratch = _Scratch(
        x=swizzled((stages, terms, height, GROUP), FP8, GROUP),
        x_scales=plgpu.SMEM((stages, height), jnp.float32),
        weights=swizzled((stages, width, GROUP), FP8, GROUP),
        scales=plgpu.SMEM((stages, width), jnp.float32),
        out=swizzled((multipliers, ROWS, columns), x.dtype),
    )
    return launch_grouped(
        functools.partial(_body, interpret=interpret),
        (x_terms, jnp.pad(x_scales.T, ((0, 0), (0, _FEWEST_SCALES))), values, scales),
        experts,
        jax.ShapeDtypeStruct((tokens, outputs), x.dtype),
        tiling=Tiling(rows, columns, inputs // GROUP, stages, multipliers, band=band),
        spec=spec,
        copies=terms + 1 + 2 * spec.parts,
        scratch=scratch,
        name="fp8_matmul",
        interpret=interpret,
    )
