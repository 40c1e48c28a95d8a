"""An MLP's first product for many tokens, with its gate applied before the result leaves registers.

That saves writing the gate and the up projection and reading them back. The time goes into the
tensor cores, so the kernel is warp-specialised: one warpgroup copies tiles into shared memory, and
two multiply them, each for half of the tokens. A thread block is persistent, and works through
many tiles of the result. The two blocks of a cluster share their weights, which are read once.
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
from jax.typing import ArrayLike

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
_TOKENS, _COLUMNS, _DEPTH = _MULTIPLIERS * _OWN_TOKENS, 128, 64
_STAGES, _CLUSTER = 4, 2
_BAND = 8  # so many clusters' tokens stay in the L2 cache while all the weights pass by
_LEAST_USE = 0.9
_FEW_REGISTERS, _MANY_REGISTERS = 40, 232


def can_run(inputs: LinearInputs, spec: LinearSpec) -> bool:
    is_plain = spec.gated and inputs.bias is None and inputs.residual is None
    tokens, outputs = len(inputs.x), inputs.weights.shape[1] // 2
    return (
        is_plain and tokens > 0 and tokens % (_CLUSTER * _TOKENS) == 0 and outputs % _COLUMNS == 0
    )


def is_faster(inputs: LinearInputs, spec: LinearSpec) -> bool:
    """Whether this should beat XLA, which it does unless its last round of tiles has too few."""
    rounds = len(inputs.x) * inputs.weights.shape[1] / (2 * _COLUMNS * _TOKENS * MULTIPROCESSORS)
    return can_run(inputs, spec) and rounds >= _LEAST_USE * math.ceil(rounds)


class Scratch(NamedTuple):
    x: Ref  # these three have an entry for each stage
    weights: Ref
    filled: Ref
    emptied: Ref  # by the multipliers of the whole cluster
    out: Ref


def _body(
    cluster_index: jax.Array,
    x_gmem: Ref,
    weights_gmem: Ref,
    squares_gmem: Ref | None,
    out_gmem: Ref,
    smem: Scratch,
    *,
    clusters: int,
    cluster: int,
    spec: LinearSpec,
) -> None:
    (tokens, outputs), steps = out_gmem.shape, x_gmem.shape[1] // _DEPTH
    down, across = tokens // (cluster * _TOKENS), outputs // _COLUMNS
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
                column * _COLUMNS,
            )

    def copy(done: jax.Array, token: jax.Array, column: jax.Array) -> None:
        @pl.loop(0, steps)
        def _(step: jax.Array) -> None:
            stage, span = _stage(done + step), pl.ds(step * _DEPTH, _DEPTH)
            when(done + step >= _STAGES)(lambda: plgpu.barrier_wait(smem.emptied.at[stage]))
            fill = functools.partial(plgpu.copy_gmem_to_smem, barrier=smem.filled.at[stage])
            fill(x_gmem.at[pl.ds(token, _TOKENS), span], smem.x.at[stage])
            for part in range(2):
                tile_gmem = weights_gmem.at[span, pl.ds(part * outputs + column, _COLUMNS)]
                shared = CLUSTER if cluster > 1 else None
                fill(tile_gmem, smem.weights.at[stage, part], collective_axes=shared)

    def multiply(done: jax.Array, token: jax.Array, column: jax.Array) -> None:
        own = pl.ds(warpgroup * _OWN_TOKENS, _OWN_TOKENS)
        rows = pl.ds(token + warpgroup * _OWN_TOKENS, _OWN_TOKENS)
        scale: ArrayLike = 1.0
        if squares_gmem is not None:
            squares = load(squares_gmem.at[rows], plgpu.Layout.WGMMA.reduce(1))
            scale = lax.rsqrt(squares * (1 / x_gmem.shape[1]) + spec.eps)
            scale = lax.broadcast_in_dim(scale, (_OWN_TOKENS, _COLUMNS), (0,))

        def accumulate(*accumulators: Ref) -> list[jax.Array]:
            @pl.loop(0, steps)
            def _(step: jax.Array) -> None:
                plgpu.barrier_wait(smem.filled.at[stage := _stage(done + step)])
                for part, accumulator in enumerate(accumulators):
                    plgpu.wgmma(accumulator, smem.x.at[stage, own], smem.weights.at[stage, part])
                plgpu.wgmma_wait(len(accumulators))  # for the last step's products
                when(step > 0)(lambda: release(done + step - 1))

            return [accumulator[...] for accumulator in accumulators]

        sums = pl.run_scoped(accumulate, *[plgpu.ACC((_OWN_TOKENS, _COLUMNS), jnp.float32)] * 2)
        release(done + steps - 1)
        out = gated(spec.activation, *(x * scale for x in sums))
        out_smem = smem.out.at[warpgroup]
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)
        out_smem[...] = out.astype(out_smem.dtype)
        plgpu.commit_smem()
        plgpu.copy_smem_to_gmem(out_smem, out_gmem.at[rows, pl.ds(column, _COLUMNS)])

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


def gated_matmul(inputs: LinearInputs, *, spec: LinearSpec, interpret: bool) -> jax.Array:
    x, (tokens, _), dtype = inputs.x, inputs.x.shape, inputs.x.dtype
    outputs, squares = inputs.weights.shape[1] // 2, None
    if inputs.norm_weight is not None:
        # The division is left to the kernel, so that XLA needs only one pass over `x`.
        x = x.astype(jnp.float32)
        squares = (x * x).sum(axis=1)
        x = (x * (inputs.norm_weight.astype(jnp.float32)[None] + spec.norm_offset)).astype(dtype)
    cluster = 1 if interpret else _CLUSTER  # it cannot copy to several blocks at once
    tiles = tokens // (cluster * _TOKENS) * (outputs // _COLUMNS)
    clusters = min(tiles, MULTIPROCESSORS // cluster)
    barriers: dict[str, Any] = {"num_arrivals": _MULTIPLIERS, "num_barriers": _STAGES}
    scratch = Scratch(
        x=swizzled((_STAGES, _TOKENS, _DEPTH), dtype),
        weights=swizzled((_STAGES, 2, _DEPTH, _COLUMNS), dtype),
        filled=plgpu.Barrier(num_arrivals=3, num_barriers=_STAGES),
        emptied=plgpu.ClusterBarrier(collective_axes=(CLUSTER,), **barriers)
        if cluster > 1
        else plgpu.Barrier(**barriers),
        out=swizzled((_MULTIPLIERS, _OWN_TOKENS, _COLUMNS), dtype),
    )
    result: jax.Array = launch(
        functools.partial(_body, clusters=clusters, cluster=cluster, spec=spec),
        name="gated_matmul",
        grid=(clusters,),
        cluster=cluster,
        warpgroups=_MULTIPLIERS + 1,
        out_type=jax.ShapeDtypeStruct((tokens, outputs), dtype),
        scratch=[scratch],
        approx_math=True,
        infer_layouts=False,
        interpret=interpret,
    )(x, inputs.weights, squares)
    return result
