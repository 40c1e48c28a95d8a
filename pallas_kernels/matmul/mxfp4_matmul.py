"""The product of each tile of rows with its own expert's MXFP4 weights.

Hopper has no instruction for floats of 4 bits, so a warpgroup widens its weights to bfloat16 in
registers, which is exact. Only the left factor of a product can lie there, so it computes
`weights.T @ x.T`. That also suits a few rows, since a product may have as few as 8 columns.
"""

import functools
from collections.abc import Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.common import ptx
from pallas_kernels.common.launch import MULTIPROCESSORS, WARPGROUP, Ref, load, swizzled
from pallas_kernels.common.tensor_cores import (
    ROWS,
    across,
    full,
    store_transposed,
    sum_of_products,
)
from pallas_kernels.matmul.expert_tiles import (
    ExpertTile,
    GroupedSpec,
    Pipeline,
    Tiling,
    launch_grouped,
)

BLOCK = 32  # inputs that share a scale
WORDS = 8  # of 16 bits, for an output's block. Input `8 * j + i` is nibble j of word i.
_DEPTHS = 192, 128, 64  # of a step: the first that divides the inputs
_STAGES = 3
# Widening takes longer than reading. With few rows, several thread blocks share a multiprocessor,
# so that it stays busy. With many, the warpgroups of one share the rows that they read.
_BLOCKS_FOR_FEW_ROWS, _MULTIPLIERS_FOR_MANY_ROWS = 3, (3, 2, 1)


def widen(words: jax.Array, scales: jax.Array) -> jax.Array:
    """In jnp: `[..., WORDS]` and `[...]` to `[..., BLOCK]` in float32."""
    codes = jnp.concatenate([(words >> 4 * j) & 15 for j in range(4)], axis=-1).astype(jnp.uint8)
    values = lax.bitcast_convert_type((codes & 8) << 4 | (codes & 7) << 2, jnp.float8_e4m3fn)
    return values.astype(jnp.float32) * 64 * _powers(scales)[..., None]


def _powers(scales: jax.Array) -> jax.Array:
    """`2 ** (scale - 127)`. The smallest, which is subnormal, counts as 0."""
    return lax.bitcast_convert_type(scales.astype(jnp.int32) << 23, jnp.float32)


def _widened(words_smem: Ref, scales_smem: Ref, interpret: bool) -> jax.Array:
    """One block of 64 outputs."""
    if interpret:
        return widen(words_smem[...].reshape(ROWS, WORDS), scales_smem[...]).astype(jnp.bfloat16)
    tiles = plgpu.Layout.WGMMA
    result = plgpu.ShapeDtypeStruct((ROWS, BLOCK), jnp.dtype(jnp.bfloat16), layout=tiles)
    inline = plgpu.inline_mgpu(arg_types=(tiles,), return_type=result)
    values = inline(lambda _, x: ptx.widen_fp4(x))(load(words_smem.reshape(ROWS, WORDS), tiles))
    powers = _powers(load(scales_smem, tiles.reduce(1))).astype(jnp.bfloat16)
    return values * 2.0**126 * across(powers, BLOCK)


class _Scratch(NamedTuple):
    x: Ref  # these three have an entry for each stage
    words: Ref
    scales: Ref
    out: Ref  # for each warpgroup that multiplies


def _body(
    pipeline: Pipeline,
    x_gmem: Ref,
    words_gmem: Ref,
    scales_gmem: Ref,
    smem: _Scratch,
    *,
    interpret: bool,
) -> None:
    (rows, columns, steps, *_), depth = pipeline.tiling, smem.x.shape[2]
    blocks, warpgroup = depth // BLOCK, lax.axis_index(WARPGROUP)

    def copies(tile: ExpertTile, step: jax.Array, stage: jax.Array) -> Iterator[tuple[Ref, Ref]]:
        yield x_gmem.at[pl.ds(tile.row, rows), pl.ds(step * depth, depth)], smem.x.at[stage]
        own = tile.expert, pl.ds(step * blocks, blocks)
        yield scales_gmem.at[*own, pl.ds(tile.column, columns)], smem.scales.at[stage]
        lines = pl.ds(tile.column >> 3, columns >> 3)
        yield words_gmem.at[*own, lines], smem.words.at[stage]

    def product(tile: ExpertTile) -> jax.Array:
        def add(step: jax.Array, total: jax.Array) -> jax.Array:
            stage = pipeline.wait(tile.done + step)
            words_smem = smem.words.at[stage, :, pl.ds(warpgroup * (ROWS >> 3), ROWS >> 3)]
            scales_smem = smem.scales.at[stage, :, pl.ds(warpgroup * ROWS, ROWS)]
            parts = [
                _widened(words_smem.at[i], scales_smem.at[i], interpret) for i in range(blocks)
            ]
            factors = jnp.concatenate(parts, axis=1), smem.x.at[stage].transpose((1, 0))
            # The weights' reads must come before the next copy's writes.
            total, _ = sum_of_products(
                [factors], start=total, meanwhile=plgpu.commit_smem, interpret=interpret
            )
            pipeline.release(tile.done + step)
            return total

        return lax.fori_loop(jnp.int32(0), jnp.int32(steps), add, full((ROWS, rows), 0.0))

    def write(tile: ExpertTile, result: jax.Array | None) -> None:
        out_smem = smem.out.at[warpgroup]
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)
        store_transposed(out_smem, full((ROWS, rows), 0.0) if result is None else result)
        plgpu.commit_smem()
        place = pl.ds(tile.row, rows), pl.ds(tile.column + warpgroup * ROWS, ROWS)
        plgpu.copy_smem_to_gmem(out_smem, pipeline.out_gmem.at[place])

    pipeline.run(copies, product, write)


def mxfp4_matmul(
    x: jax.Array,
    words: jax.Array,
    scales: jax.Array,
    experts: jax.Array,
    *,
    spec: GroupedSpec,
    interpret: bool,
) -> jax.Array:
    """`scales` is `[experts, blocks, outputs]`, and `words` has `WORDS` for each. No gate."""
    (tokens, inputs), outputs = x.shape, scales.shape[2]
    rows, depth = tokens // len(experts), next(n for n in _DEPTHS if inputs % n == 0)
    multipliers, stages, blocks = 1, 2 * _STAGES, _BLOCKS_FOR_FEW_ROWS * MULTIPROCESSORS
    if rows >= ROWS:
        multipliers = next(n for n in _MULTIPLIERS_FOR_MANY_ROWS if outputs % (n * ROWS) == 0)
        blocks = MULTIPROCESSORS
        # A deeper step has fewer waits, but beside the sums of 128 rows it is slower.
        depth, stages = (depth, _STAGES + 1) if rows == ROWS else (_DEPTHS[-1], stages)
    elif rows > 16:
        stages = _STAGES
    columns = multipliers * ROWS
    scratch = _Scratch(
        x=swizzled((stages, rows, depth), x.dtype),
        # A copy is fastest in long lines, so each has the words of 8 outputs.
        words=plgpu.SMEM((stages, depth // BLOCK, columns >> 3, 8 * WORDS), jnp.uint16),
        scales=plgpu.SMEM((stages, depth // BLOCK, columns), jnp.uint8),
        out=plgpu.SMEM((multipliers, rows, ROWS), x.dtype),
    )
    return launch_grouped(
        functools.partial(_body, interpret=interpret),
        (x, words.reshape(*scales.shape[:2], -1, 8 * WORDS), scales),
        experts,
        jax.ShapeDtypeStruct((tokens, outputs), x.dtype),
        tiling=Tiling(rows, columns, inputs // depth, stages, multipliers, blocks),
        spec=spec,
        copies=3,
        scratch=scratch,
        name="mxfp4_matmul",
        interpret=interpret,
    )
