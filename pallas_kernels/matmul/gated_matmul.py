"""An MLP's first product for many tokens, with its gate applied before the result leaves registers.

That saves writing the gate and the up projection and reading them back. The time goes into the
tensor cores, so the kernel is warp-specialised: one warpgroup copies tiles into shared memory, and
two multiply them, each for half of the tokens. A thread block is persistent, and works through
many tiles of the result. The two blocks of a cluster share their weights, which are read once.

The factors are bfloat16, or both FP8 with a scale for each token and each output.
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
from jax.typing import DTypeLike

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

_MULTIPLIERS, _OWN_TOKENS = 2, 64  # warpgroups, and the tokens of each
_TOKENS, _COLUMNS, _LINE_BYTES = _MULTIPLIERS * _OWN_TOKENS, 128, 128
_FP8_COLUMNS = _COLUMNS, 96  # the narrower tile can make for a fuller last round
_STAGES, _CLUSTER = 4, 2
_BAND = 8  # so many clusters' tokens stay in the L2 cache while all the weights pass by
_LEAST_USE = 0.9
_FEW_REGISTERS, _MANY_REGISTERS = 40, 232


def can_run(inputs: LinearInputs, columns: int, spec: LinearSpec) -> bool:
    """For weights with so many columns."""
    is_plain = spec.gated and inputs.bias is None and inputs.residual is None
    tokens, outputs = len(inputs.x), columns // 2
    return (
        is_plain and tokens > 0 and tokens % (_CLUSTER * _TOKENS) == 0 and outputs % _COLUMNS == 0
    )


def is_faster(inputs: LinearInputs, spec: LinearSpec) -> bool:
    """Whether this should beat XLA, which it does unless its last round of tiles has too few."""
    tokens, columns = len(inputs.x), inputs.weights.shape[1]
    return can_run(inputs, columns, spec) and _use(tokens, columns // 2, _COLUMNS) >= _LEAST_USE


def _use(tokens: int, outputs: int, tile_columns: int) -> float:
    """The share of the time for which a multiprocessor has a tile."""
    rounds = tokens * outputs / (tile_columns * _TOKENS * MULTIPROCESSORS)
    return rounds / math.ceil(rounds)


class _Inputs(NamedTuple):
    x: Any
    weights: Any  # in FP8, with a row for each output
    squares: Any = None  # of each token, for a norm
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
    (tokens, outputs), depth, columns = out_gmem.shape, smem.x.shape[2], smem.out.shape[2]
    steps, is_fp8 = gmem.x.shape[1] // depth, gmem.scales is not None
    down, across = tokens // (cluster * _TOKENS), outputs // columns
    band = math.gcd(down, _BAND)
    count = lax.div(down * across - cluster_index + clusters - 1, jnp.int32(clusters))
    member = lax.axis_index(CLUSTER) if cluster > 1 else 0
    warpgroup = lax.axis_index(WARPGROUP)

    def for_each_tile(work: Callable[[jax.Array, jax.Array, jax.Array], None]) -> None:
        """`work` gets the number of pipeline steps so far, the first token and the first column."""

        @pl.loop(0, count)
        def _(index: jax.Array) -> None:
            rest, row = quotient_and_remainder(cluster_index + index * clusters, band)
            bands, column = quotient_and_remainder(rest, across)
            work(
                index * steps,
                ((bands * band + row) * cluster + member) * _TOKENS,
                column * columns,
            )

    def copy(done: jax.Array, token: jax.Array, column: jax.Array) -> None:
        @pl.loop(0, steps)
        def _(step: jax.Array) -> None:
            stage, span = _stage(done + step), pl.ds(step * depth, depth)
            when(done + step >= _STAGES)(lambda: plgpu.barrier_wait(smem.emptied.at[stage]))
            fill = functools.partial(plgpu.copy_gmem_to_smem, barrier=smem.filled.at[stage])
            fill(gmem.x.at[pl.ds(token, _TOKENS), span], smem.x.at[stage])
            for part in range(2):
                own = pl.ds(part * outputs + column, columns)
                tile_gmem = gmem.weights.at[(own, span) if is_fp8 else (span, own)]
                shared = CLUSTER if cluster > 1 else None
                fill(tile_gmem, smem.weights.at[stage, part], collective_axes=shared)

    def scales_of(rows: Any, column: jax.Array) -> list[list[Any]]:
        """For each part, what its sums have to be multiplied by: for each row, and each column."""
        by_row, by_column = (plgpu.Layout.WGMMA.reduce(axis) for axis in (1, 0))
        if is_fp8:
            own = (gmem.scales.at[pl.ds(i * outputs + column, columns)] for i in range(2))
            x_scales = load(gmem.x_scales.at[rows], by_row)
            return [[x_scales, load(ref, by_column)] for ref in own]
        if gmem.squares is None:
            return [[None, None]] * 2
        mean = load(gmem.squares.at[rows], by_row) * (1 / gmem.x.shape[1])
        return [[lax.rsqrt(mean + spec.eps), None]] * 2

    def multiply(done: jax.Array, token: jax.Array, column: jax.Array) -> None:
        own = pl.ds(warpgroup * _OWN_TOKENS, _OWN_TOKENS)
        rows = pl.ds(token + warpgroup * _OWN_TOKENS, _OWN_TOKENS)
        scales = scales_of(rows, column)  # now, so that they have come by the end

        def accumulate(*accumulators: Ref) -> list[jax.Array]:
            @pl.loop(0, steps)
            def _(step: jax.Array) -> None:
                plgpu.barrier_wait(smem.filled.at[stage := _stage(done + step)])
                for part, accumulator in enumerate(accumulators):
                    tile_smem = smem.weights.at[stage, part]
                    right_smem = tile_smem.transpose((1, 0)) if is_fp8 else tile_smem
                    plgpu.wgmma(accumulator, smem.x.at[stage, own], right_smem)
                plgpu.wgmma_wait(len(accumulators))  # for the last step's products
                when(step > 0)(lambda: release(done + step - 1))

            return [accumulator[...] for accumulator in accumulators]

        sums = pl.run_scoped(accumulate, *[plgpu.ACC((_OWN_TOKENS, columns), jnp.float32)] * 2)
        release(done + steps - 1)
        out = gated(spec.activation, *(_scaled(x, *s) for x, s in zip(sums, scales, strict=True)))
        out_smem = smem.out.at[warpgroup]
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)
        out_smem[...] = out.astype(out_smem.dtype)
        plgpu.commit_smem()
        plgpu.copy_smem_to_gmem(out_smem, out_gmem.at[rows, pl.ds(column, columns)])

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


def _scaled(sums: jax.Array, by_row: jax.Array | None, by_column: jax.Array | None) -> jax.Array:
    sums = sums if by_row is None else sums * tensor_cores.across(by_row, sums.shape[1])
    return sums if by_column is None else sums * tensor_cores.down(by_column)


def _stage(step: jax.Array) -> jax.Array:
    return lax.rem(step, jnp.int32(_STAGES))


def gated_matmul(inputs: LinearInputs, *, spec: LinearSpec, interpret: bool) -> jax.Array:
    x, dtype, squares = inputs.x, inputs.x.dtype, None
    if inputs.norm_weight is not None:
        # The division is left to the kernel, so that XLA needs only one pass over `x`.
        x = x.astype(jnp.float32)
        squares = (x * x).sum(axis=1)
        x = (x * (inputs.norm_weight.astype(jnp.float32)[None] + spec.norm_offset)).astype(dtype)
    out_type = jax.ShapeDtypeStruct((len(x), inputs.weights.shape[1] // 2), dtype)
    return _launch(_Inputs(x, inputs.weights, squares), out_type, _COLUMNS, spec, interpret)


def in_fp8(
    x: jax.Array,
    x_scales: jax.Array,
    values: jax.Array,
    scales: jax.Array,
    dtype: DTypeLike,
    *,
    spec: LinearSpec,
    interpret: bool,
) -> jax.Array:
    """As in cuBLAS by default, the tensor cores keep the whole sum, in about 14 bits."""
    out_type = jax.ShapeDtypeStruct((len(x), outputs := len(values) // 2), dtype)
    if interpret:  # which has no `wgmma` for FP8
        x, values = x.astype(dtype), values.astype(dtype)
    possible = [n for n in _FP8_COLUMNS if outputs % n == 0]
    columns = max(possible, key=lambda n: min(_use(len(x), outputs, n), _LEAST_USE))
    return _launch(_Inputs(x, values, None, x_scales, scales), out_type, columns, spec, interpret)


def _launch(
    inputs: _Inputs, out_type: jax.ShapeDtypeStruct, columns: int, spec: LinearSpec, interpret: bool
) -> jax.Array:
    (tokens, outputs), dtype = out_type.shape, inputs.x.dtype
    depth = _LINE_BYTES // dtype.itemsize
    tile = (depth, columns) if inputs.scales is None else (columns, depth)
    cluster = 1 if interpret else _CLUSTER  # it cannot copy to several blocks at once
    tiles = tokens // (cluster * _TOKENS) * (outputs // columns)
    clusters = min(tiles, MULTIPROCESSORS // cluster)
    barriers: dict[str, Any] = {"num_arrivals": _MULTIPLIERS, "num_barriers": _STAGES}
    scratch = Scratch(
        x=swizzled((_STAGES, _TOKENS, depth), dtype, depth),
        weights=swizzled((_STAGES, 2, *tile), dtype, depth),
        filled=plgpu.Barrier(num_arrivals=3, num_barriers=_STAGES),
        emptied=plgpu.ClusterBarrier(collective_axes=(CLUSTER,), **barriers)
        if cluster > 1
        else plgpu.Barrier(**barriers),
        out=swizzled((_MULTIPLIERS, _OWN_TOKENS, columns), out_type.dtype, math.gcd(columns, 64)),
    )
    result: jax.Array = launch(
        functools.partial(_body, clusters=clusters, cluster=cluster, spec=spec),
        name="gated_matmul",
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
