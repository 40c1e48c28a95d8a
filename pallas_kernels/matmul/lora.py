"""LoRA's two products, where each token has an adapter of its own.

All the adapters lie side by side, as one adapter of a high rank. `shrink` multiplies by the first
factors of them all. `expand` keeps each token's own ranks of that, and multiplies by the second
factors, of which it reads only those that a tile's tokens span. It then finishes the layer: it adds
the base weights' product, and applies the gate and the residual.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.common.launch import Ref, launch, load, swizzled, when
from pallas_kernels.common.tensor_cores import ROWS, across, full, iota, sum_of_products
from pallas_kernels.matmul import fused_linear
from pallas_kernels.matmul.fused_linear import TOKENS, WIDTH, LinearInputs, LinearSpec, Tiling
from pallas_kernels.matmul.gates import gated

MOST_SHRUNK = 256  # tokens. For more, cuBLAS is faster than `shrink`.
_SHRINK_TOKENS, _SHRINK_SPLITS, _SHRINK_STAGES = (TOKENS, 16, 32), 8, 4
_EXPAND_TOKENS, _EXPAND_COLUMNS, _EXPAND_STAGES = ROWS, 128, 2


def limit(ranks: int, inputs: int, outputs: int, dtype: jnp.dtype) -> str | None:
    """`ranks` are those of all the adapters together."""
    if ranks % WIDTH:
        return f"it takes adapters whose ranks add up to a multiple of {WIDTH}, not {ranks}"
    return fused_linear.limit(inputs, outputs, dtype)


class _ShrinkBlock(fused_linear.Block):
    """For weights with a row for each output."""

    def fetch_weights(self, step: jax.Array) -> None:
        smem, stage, depth = self.smem, self.stage(step), self.tiling.depth
        tile_gmem = self.gmem.weights.at[self.columns_of(0), pl.ds(step * depth, depth)]
        plgpu.copy_gmem_to_smem(tile_gmem, smem.weights.at[stage], smem.barriers.at[stage])

    def left_factor(self, stage: jax.Array, part: int) -> Ref:
        return self.smem.weights.at[stage]


def shrink(
    x: jax.Array, a: jax.Array, norm_weight: Any, *, spec: LinearSpec, interpret: bool
) -> jax.Array:
    """`rms_norm(x) @ a.T`, where the norm is optional."""
    (tokens, inputs), spec = x.shape, spec._replace(gated=False)
    splits = _SHRINK_SPLITS if inputs >= _SHRINK_SPLITS * WIDTH and not interpret else 1
    depth = WIDTH if inputs % (2 * WIDTH * splits) else 2 * WIDTH
    own_tokens = next((n for n in _SHRINK_TOKENS if n >= tokens), _SHRINK_TOKENS[-1])
    tiling = Tiling(own_tokens, WIDTH, depth, _SHRINK_STAGES, splits)
    return fused_linear.launch_blocks(
        _ShrinkBlock,
        LinearInputs(x, None, a, None, norm_weight),
        len(a),
        swizzled((tiling.stages, WIDTH, depth), x.dtype),
        name="lora_shrink",
        spec=spec,
        tiling=tiling,
        interpret=interpret,
    )


class _Inputs(NamedTuple):
    low_rank: Ref
    b: Ref
    base: Ref
    residual: Ref  # may be None
    first_ranks: Ref  # of each token's adapter. These three have an entry for each tile.
    first_steps: Ref
    stop_steps: Ref


class _Scratch(NamedTuple):
    low_rank: Ref  # these three have an entry for each stage
    b: Ref
    barriers: Ref
    addends: Ref  # each part of the base's product, and then any residual
    addends_barrier: Ref


def _expand_body(
    tile: jax.Array,
    column_tile: jax.Array,
    gmem: _Inputs,
    out_gmem: Ref,
    smem: _Scratch,
    *,
    tokens: int,
    rank: int,
    spec: LinearSpec,
    interpret: bool,
) -> None:
    """A tile may have fewer `tokens` than rows. The rest hold anything, and are not written."""
    (_, height, width), outputs = smem.addends.shape, out_gmem.shape[1]
    rows, filled, parts = pl.ds(tile * tokens, tokens), pl.ds(0, tokens), range(spec.parts)
    columns = [pl.ds(part * outputs + column_tile * width, width) for part in parts]
    addends = [gmem.base.at[rows, own] for own in columns]
    addends += [] if gmem.residual is None else [gmem.residual.at[rows, columns[0]]]
    for index, from_gmem in enumerate(addends):
        plgpu.copy_gmem_to_smem(from_gmem, smem.addends.at[index, filled], smem.addends_barrier)
    first, stop = gmem.first_steps[tile], gmem.stop_steps[tile]

    def stage_of(step: jax.Array) -> jax.Array:
        return lax.rem(step, jnp.int32(_EXPAND_STAGES))

    def fetch(step: jax.Array) -> None:
        stage, ranks = stage_of(step), pl.ds(step * WIDTH, WIDTH)
        copy = functools.partial(plgpu.copy_gmem_to_smem, barrier=smem.barriers.at[stage])
        copy(gmem.low_rank.at[rows, ranks], smem.low_rank.at[stage, filled])
        for part in parts:
            copy(gmem.b.at[ranks, columns[part]], smem.b.at[stage, part])

    pl.loop(first, jnp.minimum(first + _EXPAND_STAGES, stop))(fetch)
    first_ranks = load(gmem.first_ranks.at[tile], plgpu.Layout.WGMMA.reduce(1))

    def add(step: jax.Array, sums: list[jax.Array]) -> list[jax.Array]:
        plgpu.barrier_wait(smem.barriers.at[stage := stage_of(step)])
        place = iota((height, WIDTH), 1) + across(step * WIDTH - first_ranks, WIDTH)
        every = _in_registers(smem.low_rank.at[stage])
        own = jnp.where((place >= 0) & (place < rank), every, jnp.zeros_like(every))
        sums = [
            sum_of_products([(own, smem.b.at[stage, part])], start=total, interpret=interpret)
            for part, total in enumerate(sums)
        ]
        plgpu.commit_smem()  # the reads above must come before the next copy's writes
        when(step + _EXPAND_STAGES < stop)(lambda: fetch(step + _EXPAND_STAGES))
        return sums

    sums = lax.fori_loop(first, stop, add, [full((height, width), 0.0)] * spec.parts)
    plgpu.barrier_wait(smem.addends_barrier)

    def addend(index: int) -> jax.Array:
        return _in_registers(smem.addends.at[index]).astype(jnp.float32)

    sums = [total + addend(part) for part, total in enumerate(sums)]
    out = gated(spec.activation, *sums) if spec.gated else sums[0]
    if gmem.residual is not None:
        out += addend(spec.parts)
    smem.addends[0] = out.astype(out_gmem.dtype)
    plgpu.commit_smem()
    plgpu.copy_smem_to_gmem(smem.addends.at[0, filled], out_gmem.at[rows, columns[0]])
    plgpu.wait_smem_to_gmem(0)


def _in_registers(tile_smem: Ref) -> jax.Array:
    return plgpu.load(tile_smem, layout=plgpu.Layout.WGMMA)


def expand(
    low_rank: jax.Array,
    b: jax.Array,
    adapters: jax.Array,
    base: jax.Array,
    residual: jax.Array | None,
    *,
    spec: LinearSpec,
    interpret: bool,
) -> jax.Array:
    """`b` is `[adapters, rank, columns]`, and `adapters` has each token's, or -1."""
    (count, rank, columns), tokens, dtype = b.shape, len(base), base.dtype
    pad = functools.partial(jnp.pad, pad_width=((0, -tokens % TOKENS), (0, 0)))
    low_rank, base, residual = jax.tree.map(pad, (low_rank, base, residual))
    own_tokens = next(n for n in range(_EXPAND_TOKENS, 0, -TOKENS) if len(base) % n == 0)
    height, outputs = own_tokens + -own_tokens % ROWS, columns // spec.parts
    width = next(n for n in (_EXPAND_COLUMNS // spec.parts, WIDTH) if outputs % n == 0)
    tiles = jnp.pad(adapters, (0, -tokens % TOKENS), constant_values=-1).reshape(-1, own_tokens)
    inputs = _Inputs(
        low_rank,
        lax.collapse(b, 0, 2),
        base,
        residual,
        first_ranks=jnp.pad(tiles * rank, ((0, 0), (0, height - own_tokens))),
        first_steps=jnp.where(tiles < 0, count, tiles).min(axis=1) * rank // WIDTH,
        stop_steps=((tiles.max(axis=1) + 1) * rank + WIDTH - 1) // WIDTH,
    )
    addends = spec.parts + (residual is not None)
    scratch = _Scratch(
        low_rank=swizzled((_EXPAND_STAGES, height, WIDTH), dtype),
        b=swizzled((_EXPAND_STAGES, spec.parts, WIDTH, width), dtype),
        barriers=plgpu.Barrier(num_arrivals=1 + spec.parts, num_barriers=_EXPAND_STAGES),
        addends=swizzled((addends, height, width), dtype),
        addends_barrier=plgpu.Barrier(num_arrivals=addends),
    )
    options: Any = {"tokens": own_tokens, "rank": rank, "spec": spec, "interpret": interpret}
    out: jax.Array = launch(
        functools.partial(_expand_body, **options),
        name="lora_expand",
        grid=(len(tiles), outputs // width),
        out_type=jax.ShapeDtypeStruct((len(base), outputs), dtype),
        scratch=[scratch],
        approx_math=True,
        infer_layouts=False,
        interpret=interpret,
    )(inputs)
    return out[:tokens]
