"""LoRA's second product, where each token has an adapter of its own, and the rest of the layer.

All the adapters lie side by side, as one adapter of a high rank. XLA has multiplied the tokens by
all their first factors. This keeps each token's own ranks of that, and multiplies them by the
second factors, of which it reads only those that a tile needs. It then adds the base weights'
product, and applies the gate and the residual.
"""

import functools
import itertools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.common.launch import Ref, launch, load, swizzled, when
from pallas_kernels.common.tensor_cores import ROWS, across, full, iota, sum_of_products
from pallas_kernels.matmul import fused_linear
from pallas_kernels.matmul.fused_linear import TOKENS, WIDTH, LinearSpec
from pallas_kernels.matmul.gates import gated

_COLUMNS, _STAGES = 128, 2  # of the second factors, in a thread block


def limit(ranks: int, widths: tuple[int, ...], spec: LinearSpec, dtype: jnp.dtype) -> str | None:
    """`ranks` are those of all the adapters together. The rest are as for `lora_expand`."""
    if ranks % WIDTH or _common_width(widths, spec) % WIDTH:
        return (
            f"it takes outputs, and a sum of the adapters' ranks, that divide by {WIDTH}, "
            f"not {sum(widths) // spec.parts} and {ranks}"
        )
    return fused_linear.limit(WIDTH, WIDTH, dtype)


def _common_width(widths: tuple[int, ...], spec: LinearSpec) -> int:
    return math.gcd(*widths, sum(widths) // spec.parts)


class _Inputs(NamedTuple):
    low_rank: Ref
    b: Ref
    base: Ref
    residual: Ref  # may be None
    first_ranks: Ref  # [tiles, tokens]: where each token's adapter starts among the ranks
    first_steps: Ref  # these two bound the steps, of `WIDTH` ranks each, that a tile's tokens need
    stop_steps: Ref


class _Scratch(NamedTuple):
    low_rank: Ref  # these three have an entry for each stage
    b: Ref
    barriers: Ref
    addends: Ref  # each part of the base's product, and then any residual
    addends_barrier: Ref


def _body(
    tile: jax.Array,
    column_tile: jax.Array,
    gmem: _Inputs,
    out_gmem: Ref,
    smem: _Scratch,
    *,
    tokens: int,
    rank: int,
    widths: tuple[int, ...],
    spec: LinearSpec,
    interpret: bool,
) -> None:
    """A tile may have fewer `tokens` than rows. The rest hold anything, and are not written."""
    width, rows, filled = smem.addends.shape[2], pl.ds(tile * tokens, tokens), pl.ds(0, tokens)
    starts = [part * out_gmem.shape[1] + column_tile * width for part in range(spec.parts)]
    columns = [pl.ds(start, width) for start in starts]
    addends = [gmem.base.at[rows, own] for own in columns]
    addends += [] if gmem.residual is None else [gmem.residual.at[rows, columns[0]]]
    for index, from_gmem in enumerate(addends):
        plgpu.copy_gmem_to_smem(from_gmem, smem.addends.at[index, filled], smem.addends_barrier)
    first, stop = gmem.first_steps[tile], gmem.stop_steps[tile]

    def projection_of(column: jax.Array) -> Any:
        ends = itertools.accumulate(widths[:-1])
        return sum(lax.select(column >= end, jnp.int32(1), jnp.int32(0)) for end in ends)

    def fetch(step: jax.Array) -> None:
        stage = _stage(step)
        copy = functools.partial(plgpu.copy_gmem_to_smem, barrier=smem.barriers.at[stage])
        for part, start in enumerate(starts):
            # The ranks are in the order [projection, adapter, rank].
            projection_start = projection_of(start) * (gmem.b.shape[0] // len(widths))
            ranks = pl.ds(projection_start + step * WIDTH, WIDTH)
            copy(gmem.low_rank.at[rows, ranks], smem.low_rank.at[stage, part, filled])
            copy(gmem.b.at[ranks, columns[part]], smem.b.at[stage, part])

    pl.loop(first, jnp.minimum(first + _STAGES, stop))(fetch)
    first_ranks = load(gmem.first_ranks.at[tile], plgpu.Layout.WGMMA.reduce(1))

    def add(step: jax.Array, sums: list[jax.Array]) -> list[jax.Array]:
        plgpu.barrier_wait(smem.barriers.at[stage := _stage(step)])
        own_rank = iota((ROWS, WIDTH), 1) + across(step * WIDTH - first_ranks, WIDTH)

        def added(part: int) -> Any:
            every = _in_registers(smem.low_rank.at[stage, part])
            own = jnp.where((own_rank >= 0) & (own_rank < rank), every, jnp.zeros_like(every))
            factors = own, smem.b.at[stage, part]
            return sum_of_products([factors], start=sums[part], interpret=interpret)

        def refill() -> None:
            plgpu.commit_smem()  # the stage's reads must come before the copies' writes
            fetch(step + _STAGES)

        totals = [added(part) for part in range(spec.parts)]
        when(step + _STAGES < stop)(refill)
        return totals

    def addend(index: int) -> jax.Array:
        return _in_registers(smem.addends.at[index]).astype(jnp.float32)

    sums = lax.fori_loop(first, stop, add, [full((ROWS, width), 0.0)] * spec.parts)
    plgpu.barrier_wait(smem.addends_barrier)
    sums = [total + addend(part) for part, total in enumerate(sums)]
    out = gated(spec.activation, *sums) if spec.gated else sums[0]
    if gmem.residual is not None:
        out += addend(spec.parts)
    smem.addends[0] = out.astype(out_gmem.dtype)
    plgpu.commit_smem()
    plgpu.copy_smem_to_gmem(smem.addends.at[0, filled], out_gmem.at[rows, columns[0]])
    plgpu.wait_smem_to_gmem(0)


def _stage(step: jax.Array) -> jax.Array:
    return lax.rem(step, jnp.int32(_STAGES))


def _in_registers(tile_smem: Ref) -> jax.Array:
    return plgpu.load(tile_smem, layout=plgpu.Layout.WGMMA)


def lora_expand(
    low_rank: jax.Array,
    b: jax.Array,
    adapters: jax.Array,
    base: jax.Array,
    residual: jax.Array | None,
    *,
    widths: tuple[int, ...],
    spec: LinearSpec,
    interpret: bool,
) -> jax.Array:
    """For a layer that fuses projections of these `widths`. `adapters` has each token's, or -1.

    `b` is `[projections, adapters, rank, columns]`, with zeros outside a projection's own columns.
    """
    (_, count, rank, columns), tokens, dtype = b.shape, len(base), base.dtype
    pad = functools.partial(jnp.pad, pad_width=((0, -tokens % TOKENS), (0, 0)))
    low_rank, base, residual = jax.tree.map(pad, (low_rank, base, residual))
    own_tokens = next(n for n in range(ROWS, 0, -TOKENS) if len(base) % n == 0)
    width = math.gcd(_common_width(widths, spec), _COLUMNS // spec.parts)
    tiles = jnp.pad(adapters, (0, -tokens % TOKENS), constant_values=-1).reshape(-1, own_tokens)
    inputs = _Inputs(
        low_rank,
        lax.collapse(b, 0, 3),
        base,
        residual,
        first_ranks=jnp.pad(tiles * rank, ((0, 0), (0, ROWS - own_tokens))),
        first_steps=jnp.where(tiles < 0, count, tiles).min(axis=1) * rank // WIDTH,
        stop_steps=((tiles.max(axis=1) + 1) * rank + WIDTH - 1) // WIDTH,
    )
    addends = spec.parts + (residual is not None)
    scratch = _Scratch(
        low_rank=swizzled((_STAGES, spec.parts, ROWS, WIDTH), dtype),
        b=swizzled((_STAGES, spec.parts, WIDTH, width), dtype),
        barriers=plgpu.Barrier(num_arrivals=2 * spec.parts, num_barriers=_STAGES),
        addends=swizzled((addends, ROWS, width), dtype),
        addends_barrier=plgpu.Barrier(num_arrivals=addends),
    )
    sizes: Any = {"tokens": own_tokens, "rank": rank, "widths": widths}
    out: jax.Array = launch(
        functools.partial(_body, **sizes, spec=spec, interpret=interpret),
        name="lora_expand",
        grid=(len(tiles), columns // spec.parts // width),
        out_type=jax.ShapeDtypeStruct((len(base), columns // spec.parts), dtype),
        scratch=[scratch],
        approx_math=True,
        infer_layouts=False,
        interpret=interpret,
    )(inputs)
    return out[:tokens]
