"""A linear layer for many tokens, whose gate, scales and residual are applied in registers.

That saves writing the sums and reading them back. The time goes into the tensor cores, so the
kernel is warp-specialised: one warpgroup copies tiles into shared memory, and two multiply them,
each for half of the tokens. A thread block is persistent, and works through many tiles of the
result. The two blocks of a cluster share their weights, which are read once.

A tile takes two parts of the weights, of 128 columns each. With a gate, one is of the gate and one
of the up projection. Without, they lie side by side. The factors are bfloat16, or both FP8 with a
scale for each token and each output.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.common import tensor_cores
from pallas_kernels.common.launch import (
    CLUSTER,
    MULTIPROCESSORS,
    WARPGROUP,
    Ref,
    launch,
    load,
    quotient_and_remainder,
    swizzled,
    when,
)
from pallas_kernels.matmul.fused_linear import LinearInputs, LinearSpec
from pallas_kernels.matmul.gates import gated
from pallas_kernels.matmul.quantize_rows import quantize_rows

_MULTIPLIERS, _OWN_TOKENS = 2, 64  # warpgroups, and the tokens of each
_TOKENS, _PARTS, _COLUMNS = _MULTIPLIERS * _OWN_TOKENS, 2, 128  # the last is for each part
_DEPTH_BYTES = 128  # of a token, in a stage
_STAGES, _CLUSTER = 4, 2
_BAND = 8  # so many clusters' tokens stay in the L2 cache while all the weights pass by
_LEAST_USE = 0.9
_FEW_REGISTERS, _MANY_REGISTERS = 40, 232


def can_run(inputs: LinearInputs, columns: int) -> bool:
    """For weights with so many columns."""
    has_whole_tiles = len(inputs.x) % (_CLUSTER * _TOKENS) == columns % (_PARTS * _COLUMNS) == 0
    return inputs.bias is None and len(inputs.x) > 0 and has_whole_tiles


def fills_the_gpu(inputs: LinearInputs, columns: int) -> bool:
    """Whether it can run, and even its last round has nearly a tile for each multiprocessor."""
    rounds = len(inputs.x) * columns / (_PARTS * _COLUMNS * _TOKENS * MULTIPROCESSORS)
    return can_run(inputs, columns) and rounds >= _LEAST_USE * math.ceil(rounds)


class _Inputs(NamedTuple):
    x: Any
    weights: Any  # in FP8, with a row for each output
    residual: Any  # the rest may be None
    squares: Any = None  # each token's sum of them, for a norm
    x_scales: Any = None  # these two are for FP8
    scales: Any = None


class Scratch(NamedTuple):
    x: Ref  # these three have an entry for each stage
    weights: Ref
    filled: Ref
    emptied: Ref  # by the multipliers of the whole cluster
    out: Ref


def _body(
    cluster_index: jax.Array,
    gmem: _Inputs,
    out_gmem: Ref,
    smem: Scratch,
    *,
    clusters: int,
    cluster: int,
    spec: LinearSpec,
) -> None:
    (tokens, outputs), depth, is_fp8 = out_gmem.shape, smem.x.shape[2], gmem.scales is not None
    steps, width = gmem.x.shape[1] // depth, _PARTS * _COLUMNS // spec.parts  # of a result's tile
    down, across = tokens // (cluster * _TOKENS), outputs // width
    band = math.gcd(down, _BAND)
    count = lax.div(down * across - cluster_index + clusters - 1, jnp.int32(clusters))
    member = lax.axis_index(CLUSTER) if cluster > 1 else 0
    warpgroup = lax.axis_index(WARPGROUP)

    def for_each_tile(work: Callable[[jax.Array, jax.Array, list[Any]], None]) -> None:
        """`work` gets the pipeline's steps so far, the first token, and each part's columns."""

        @pl.loop(0, count)
        def _(index: jax.Array) -> None:
            rest, row = quotient_and_remainder(cluster_index + index * clusters, band)
            bands, column = quotient_and_remainder(rest, across)
            starts = 0, outputs if spec.gated else _COLUMNS
            work(
                index * steps,
                ((bands * band + row) * cluster + member) * _TOKENS,
                [pl.ds(column * width + start, _COLUMNS) for start in starts],
            )

    def copy(done: jax.Array, token: jax.Array, columns: list[Any]) -> None:
        @pl.loop(0, steps)
        def _(step: jax.Array) -> None:
            stage, span = _stage(done + step), pl.ds(step * depth, depth)
            when(done + step >= _STAGES)(lambda: plgpu.barrier_wait(smem.emptied.at[stage]))
            fill = functools.partial(plgpu.copy_gmem_to_smem, barrier=smem.filled.at[stage])
            fill(gmem.x.at[pl.ds(token, _TOKENS), span], smem.x.at[stage])
            for part, own in enumerate(columns):
                tile_gmem = gmem.weights.at[(own, span) if is_fp8 else (span, own)]
                shared = CLUSTER if cluster > 1 else None
                fill(tile_gmem, smem.weights.at[stage, part], collective_axes=shared)

    def sums_of(done: jax.Array) -> list[jax.Array]:
        own = pl.ds(warpgroup * _OWN_TOKENS, _OWN_TOKENS)

        def accumulate(*accumulators: Ref) -> list[jax.Array]:
            @pl.loop(0, steps)
            def _(step: jax.Array) -> None:
                plgpu.barrier_wait(smem.filled.at[stage := _stage(done + step)])
                for part, accumulator in enumerate(accumulators):
                    tile_smem = smem.weights.at[stage, part]
                    right_smem = tile_smem.transpose((1, 0)) if is_fp8 else tile_smem
                    plgpu.wgmma(accumulator, smem.x.at[stage, own], right_smem)
                plgpu.wgmma_wait(_PARTS)  # for the last step's products
                when(step > 0)(lambda: release(done + step - 1))

            return [accumulator[...] for accumulator in accumulators]

        accumulator = plgpu.ACC((_OWN_TOKENS, _COLUMNS), jnp.float32)
        sums = pl.run_scoped(accumulate, *[accumulator] * _PARTS)
        release(done + steps - 1)
        return list(sums)

    def multiply(done: jax.Array, token: jax.Array, columns: list[Any]) -> None:
        rows = pl.ds(token + warpgroup * _OWN_TOKENS, _OWN_TOKENS)
        places = [(rows, own) for own in columns[: _PARTS // spec.parts]]
        # A load that starts before the products overlaps with them. But the registers have room
        # only for the columns' scales or for the residual.
        by_row = _row_scales(gmem, rows, spec)
        if gmem.residual is None:
            by_column, sums = _column_scales(gmem, columns), sums_of(done)
        else:
            residuals = [load(gmem.residual.at[place], plgpu.Layout.WGMMA) for place in places]
            sums, by_column = sums_of(done), _column_scales(gmem, columns)
        sums = [_scaled(own, by_row, scales) for own, scales in zip(sums, by_column, strict=True)]
        for index, out in enumerate([gated(spec.activation, *sums)] if spec.gated else sums):
            if gmem.residual is not None:
                out += residuals[index].astype(out.dtype)
            write(out, places[index])

    def write(out: jax.Array, place: Any) -> None:
        out_smem = smem.out.at[warpgroup]
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)
        out_smem[...] = out.astype(out_smem.dtype)
        plgpu.commit_smem()
        plgpu.copy_smem_to_gmem(out_smem, out_gmem.at[place])

    def release(step: jax.Array) -> None:
        plgpu.barrier_arrive(smem.emptied.at[_stage(step)])

    @when(warpgroup == _MULTIPLIERS)
    def _() -> None:
        plgpu.set_max_registers(_FEW_REGISTERS, action="decrease")
        for_each_tile(copy)
        # The other block's last arrivals must find this one's barriers still there.
        remaining = pl.loop(0, jnp.minimum(count * steps, _STAGES))
        remaining(lambda stage: plgpu.barrier_wait(smem.emptied.at[stage]))

    @when(warpgroup < _MULTIPLIERS)
    def _() -> None:
        plgpu.set_max_registers(_MANY_REGISTERS, action="increase")
        for_each_tile(multiply)
        plgpu.wait_smem_to_gmem(0)


def _stage(step: jax.Array) -> jax.Array:
    return lax.rem(step, jnp.int32(_STAGES))


def _row_scales(gmem: _Inputs, rows: Any, spec: LinearSpec) -> jax.Array | None:
    layout = plgpu.Layout.WGMMA.reduce(1)
    if gmem.squares is not None:
        return lax.rsqrt(load(gmem.squares.at[rows], layout) * (1 / gmem.x.shape[1]) + spec.eps)
    return None if gmem.x_scales is None else load(gmem.x_scales.at[rows], layout)


def _column_scales(gmem: _Inputs, columns: list[Any]) -> list[jax.Array | None]:
    layout = plgpu.Layout.WGMMA.reduce(0)
    return [None if gmem.scales is None else load(gmem.scales.at[own], layout) for own in columns]


def _scaled(sums: jax.Array, by_row: jax.Array | None, by_column: jax.Array | None) -> jax.Array:
    sums = sums if by_row is None else sums * tensor_cores.across(by_row, _COLUMNS)
    return sums if by_column is None else sums * tensor_cores.down(by_column)


def dense_matmul(inputs: LinearInputs, *, spec: LinearSpec, interpret: bool) -> jax.Array:
    x, dtype, squares = inputs.x, inputs.x.dtype, None
    if inputs.norm_weight is not None:
        # The division is left to the kernel, so that XLA needs only one pass over `x`.
        x = x.astype(jnp.float32)
        squares = (x * x).sum(axis=1)
        x = (x * (inputs.norm_weight.astype(jnp.float32)[None] + spec.norm_offset)).astype(dtype)
    out_type = jax.ShapeDtypeStruct((len(x), inputs.weights.shape[1] // spec.parts), dtype)
    return _launch(_Inputs(x, inputs.weights, inputs.residual, squares), out_type, spec, interpret)


def in_fp8(inputs: LinearInputs, *, spec: LinearSpec, interpret: bool) -> jax.Array:
    """The weights are their values, `[columns, inputs]`, and their scales, `[1, columns]`.

    As in XLA's own FP8 products, the tensor cores keep the whole sum, in about 14 bits.
    """
    (values, scales), dtype = inputs.weights, inputs.x.dtype
    x, x_scales = quantize_rows(inputs.x, inputs.norm_weight, spec=spec, interpret=interpret)
    if interpret:  # which has no `wgmma` for FP8
        x, values = x.astype(dtype), values.astype(dtype)
    out_type = jax.ShapeDtypeStruct((len(x), len(values) // spec.parts), dtype)
    operands = _Inputs(x, values, inputs.residual, x_scales=x_scales, scales=scales[0])
    return _launch(operands, out_type, spec, interpret)


def _launch(
    inputs: _Inputs, out_type: jax.ShapeDtypeStruct, spec: LinearSpec, interpret: bool
) -> jax.Array:
    (tokens, outputs), dtype = out_type.shape, inputs.x.dtype
    depth = _DEPTH_BYTES // dtype.itemsize
    part = (depth, _COLUMNS) if inputs.scales is None else (_COLUMNS, depth)
    cluster = 1 if interpret else _CLUSTER  # it cannot copy to several blocks at once
    tiles = tokens // (cluster * _TOKENS) * (outputs * spec.parts // (_PARTS * _COLUMNS))
    clusters = min(tiles, MULTIPROCESSORS // cluster)
    barriers: dict[str, Any] = {"num_arrivals": _MULTIPLIERS, "num_barriers": _STAGES}
    scratch = Scratch(
        x=swizzled((_STAGES, _TOKENS, depth), dtype, depth),
        weights=swizzled((_STAGES, _PARTS, *part), dtype, depth),
        filled=plgpu.Barrier(num_arrivals=1 + _PARTS, num_barriers=_STAGES),
        emptied=plgpu.ClusterBarrier(collective_axes=(CLUSTER,), **barriers)
        if cluster > 1
        else plgpu.Barrier(**barriers),
        out=swizzled((_MULTIPLIERS, _OWN_TOKENS, _COLUMNS), out_type.dtype),
    )
    result: jax.Array = launch(
        functools.partial(_body, clusters=clusters, cluster=cluster, spec=spec),
        name="dense_matmul",
        grid=(clusters,),
        cluster=cluster,
        warpgroups=_MULTIPLIERS + 1,
        out_type=out_type,
        scratch=[scratch],
        approx_math=True,
        infer_layouts=False,
        interpret=interpret,
    )(inputs)
    return result
