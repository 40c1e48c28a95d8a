"""A linear layer for a few tokens, with the norm before it and the activation or residual after it.

The time goes into reading the weights, so every multiprocessor has to stream its share of them. A
thread block takes some columns of the weights. Where that gives too few blocks, a cluster of them
shares those columns, each summing part of the rows (split-K), and they add up their sums through
shared memory, in a fixed order.

A tensor-core product has 64 rows but as few as 8 columns, so a block computes `weights.T @ x.T`.
"""

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.common import ptx
from pallas_kernels.common.chip import Chip
from pallas_kernels.common.launch import (
    CLUSTER,
    MULTIPROCESSORS,
    Ref,
    launch,
    load,
    quotient_and_remainder,
    store,
    swizzled,
    when,
)
from pallas_kernels.common.tensor_cores import few_rows, spread, store_transposed
from pallas_kernels.matmul.gates import GateActivation, gated

TOKENS, WIDTH = 8, 64  # the smallest tile of the input, and of the result
MOST_TOKENS = 16  # in a thread block. With more, the weights are read again for each so many.

# A multiprocessor can read about twice its share of the memory's bandwidth, and an H100 has 132. So
# it takes nearly a thread block for each, and one that gets two blocks holds up the rest.
_FEWEST_BLOCKS, _MOST_BLOCKS = 96, MULTIPROCESSORS
_SMALL_BYTES = 2**24  # with fewer weights, the launches that fusing saves outweigh a poor fit
_COLUMNS, _STAGE_BYTES = (64, 128, 192), 16 * 1024
# By the size of a cluster, the bytes of weights that a block has in flight. More measured slower,
# and so did clusters of 4.
_PIPELINE_BYTES = {1: 96 * 1024, 2: 96 * 1024, 8: 64 * 1024}
_LARGE_CLUSTER = 8  # sixteen of these do not fit on the GPU with one block a multiprocessor
_HALF_OF_SHARED_MEMORY = 114 * 1024


def limit(inputs: int, outputs: int, dtype: jnp.dtype) -> str | None:
    if not Chip.current().is_hopper:
        return "it needs the matrix instructions of an H100 or H200"
    if dtype != jnp.bfloat16:
        return f"it takes bfloat16, not {dtype}"
    if inputs % WIDTH or outputs % WIDTH:
        return f"it takes widths that divide by {WIDTH}, not {inputs} and {outputs}"
    return None


class LinearInputs(NamedTuple):
    x: Any
    residual: Any  # this and the last two may be None
    weights: Any  # an array, or quantised weights
    bias: Any
    norm_weight: Any


class LinearSpec(NamedTuple):
    eps: float
    gated: bool
    # A promise that no kernel near this one writes the weights, so that it can start to read them
    # before the one before it has ended.
    constant_weights: bool = False
    activation: GateActivation = "silu"
    norm_offset: float = 0.0  # is added to the norm's weight
    quantizes_input: bool = False  # for FP8 weights

    @property
    def parts(self) -> int:
        """The weights have so many columns for each output: a gate's, and then the other."""
        return 2 if self.gated else 1


class Tiling(NamedTuple):
    tokens: int
    columns: int  # of the result, in a thread block
    depth: int  # rows of the weights, in a stage of the pipeline
    stages: int
    splits: int  # thread blocks in a cluster

    @classmethod
    def choose(cls, tokens: int, inputs: int, outputs: int, parts: int) -> Self:
        def cost(choice: tuple[int, int]) -> tuple[float, bool, int]:
            splits, columns = choice
            blocks = splits * outputs // columns
            return _misfit(blocks), splits == _LARGE_CLUSTER, -blocks

        def is_possible(splits: int, columns: int) -> bool:
            has_two_stages = 2 * _bytes(WIDTH, parts * columns) <= _PIPELINE_BYTES[splits]
            return outputs % columns == 0 and splits * WIDTH <= inputs and has_two_stages

        choices = itertools.product(_PIPELINE_BYTES, _COLUMNS)
        splits, columns = min((choice for choice in choices if is_possible(*choice)), key=cost)
        depth = 2 * WIDTH
        if _bytes(depth, parts * columns) > _STAGE_BYTES or inputs % (depth * splits):
            depth = WIDTH
        steps = -(-inputs // (depth * splits))
        stages = min(_PIPELINE_BYTES[splits] // _bytes(depth, parts * columns), steps)
        return cls(TOKENS if tokens <= TOKENS else MOST_TOKENS, columns, depth, stages, splits)


def _bytes(rows: int, columns: int) -> int:
    return 2 * rows * columns


def _misfit(blocks: int) -> float:
    return max(_FEWEST_BLOCKS / blocks, blocks / _MOST_BLOCKS, 1)


def is_faster(inputs: LinearInputs, spec: LinearSpec) -> bool:
    """Whether this should beat XLA, for shapes that `limit` admits."""
    tokens, (width, columns) = len(inputs.x), inputs.weights.shape
    tiling = Tiling.choose(tokens, width, outputs := columns // spec.parts, spec.parts)
    fits = _misfit(tiling.splits * outputs // tiling.columns) == 1
    return tokens <= MOST_TOKENS and (fits or _bytes(width, columns) <= _SMALL_BYTES)


class Scratch(NamedTuple):
    x: Ref  # these four have an entry for each stage
    weights: Ref
    norm_weight: Ref
    barriers: Ref
    sums: Ref  # this block's share of the products
    squares: Ref  # and of each token's sum of squares, in `WIDTH` partial sums
    padding: Ref = None  # never used


def _for_each_token(row: Ref, tokens: int) -> jax.Array:
    return spread(load(row, few_rows().reduce(0)).astype(jnp.float32), (tokens, *row.shape), 1)


class Block:
    """One thread block's work."""

    def __init__(
        self,
        token_tile: jax.Array,
        column_tile: jax.Array,
        gmem: LinearInputs,
        out_gmem: Ref,
        smem: Scratch,
        *,
        spec: LinearSpec,
        tiling: Tiling,
        interpret: bool,
    ) -> None:
        self.gmem, self.out_gmem, self.smem = gmem, out_gmem, smem
        self.spec, self.tiling, self.interpret = spec, tiling, interpret
        self.token, self.column = token_tile * tiling.tokens, column_tile * tiling.columns
        self.split = lax.axis_index(CLUSTER) if tiling.splits > 1 else jnp.int32(0)
        steps, splits = gmem.x.shape[1] // tiling.depth, jnp.int32(tiling.splits)
        self.first, self.stop = (lax.div((self.split + i) * steps, splits) for i in (0, 1))

    def run(self) -> None:
        first_steps = pl.loop(self.first, jnp.minimum(self.first + self.tiling.stages, self.stop))
        if self.spec.constant_weights:
            first_steps(self.fetch_weights)
        if not self.interpret:
            plgpu.griddepcontrol_wait()
        first_steps(self.fetch_tokens if self.spec.constant_weights else self.fetch)
        self.multiply()
        self.sync_cluster()
        tiles = self.tiling.tokens // TOKENS * (self.tiling.columns // WIDTH)
        pl.loop(self.split, tiles, step=self.tiling.splits)(self.finish)
        self.sync_cluster()  # a block's shared memory ends with it

    def stage(self, step: jax.Array) -> jax.Array:
        return lax.rem(step - self.first, jnp.int32(self.tiling.stages))

    def columns_of(self, part: int) -> Any:
        return pl.ds(part * self.out_gmem.shape[1] + self.column, self.tiling.columns)

    def fetch(self, step: jax.Array) -> None:
        self.fetch_weights(step)
        self.fetch_tokens(step)

    def fetch_weights(self, step: jax.Array) -> None:
        smem, stage, depth = self.smem, self.stage(step), self.tiling.depth
        for part in range(self.spec.parts):
            tile_gmem = self.gmem.weights.at[pl.ds(step * depth, depth), self.columns_of(part)]
            plgpu.copy_gmem_to_smem(
                tile_gmem, smem.weights.at[stage, part], smem.barriers.at[stage]
            )

    def fetch_tokens(self, step: jax.Array) -> None:
        gmem, smem, stage = self.gmem, self.smem, self.stage(step)
        copy = functools.partial(plgpu.copy_gmem_to_smem, barrier=smem.barriers.at[stage])
        span = pl.ds(step * self.tiling.depth, self.tiling.depth)
        copy(gmem.x.at[pl.ds(self.token, self.tiling.tokens), span], smem.x.at[stage])
        if gmem.norm_weight is not None:
            copy(gmem.norm_weight.at[span], smem.norm_weight.at[stage])

    def multiply(self) -> None:
        """Leave this block's share of the products in `sums`."""

        def accumulate(*accumulators: Ref) -> None:
            def one_step(stage: jax.Array, x: jax.Array | None, _: None) -> None:
                x_smem = self.smem.x.at[stage]
                if x is not None:
                    store(x_smem, x.astype(x_smem.dtype))
                    plgpu.commit_smem()
                for part, accumulator in enumerate(accumulators):
                    weights_smem = self.smem.weights.at[stage, part]
                    plgpu.wgmma(accumulator, _transposed(weights_smem), _transposed(x_smem))
                plgpu.wgmma_wait(0)

            self.for_each_step(one_step, None, reads_tokens=self.gmem.norm_weight is not None)
            for part, accumulator in enumerate(accumulators):
                store_transposed(self.smem.sums.at[part], accumulator[...])

        accumulator = plgpu.ACC((self.tiling.columns, self.tiling.tokens), jnp.float32)
        pl.run_scoped(accumulate, *[accumulator] * self.spec.parts)

    def for_each_step(self, work: Callable[..., Any], start: Any, *, reads_tokens: bool) -> Any:
        """`work` gets a stage, its tokens in float32 if they are read, and its own last result.

        The norm's weight is applied to the tokens here, and its division to the result.
        """
        smem, stages = self.smem, self.tiling.stages

        def one_step(step: jax.Array, carry: tuple[jax.Array, Any]) -> tuple[jax.Array, Any]:
            (squares, result), stage = carry, self.stage(step)
            if not self.interpret:  # the next kernel may start once this has asked for everything
                is_all_fetched = step == jnp.maximum(self.stop - stages, self.first)
                when(is_all_fetched)(plgpu.griddepcontrol_launch_dependents)
            plgpu.barrier_wait(smem.barriers.at[stage])
            x = load(smem.x.at[stage], few_rows()).astype(jnp.float32) if reads_tokens else None
            if x is not None and self.gmem.norm_weight is not None:
                for first in range(0, x.shape[1], WIDTH):
                    squares += (x * x)[:, first : first + WIDTH]
                weight = _for_each_token(smem.norm_weight.at[stage], len(x))
                x *= weight + self.spec.norm_offset if self.spec.norm_offset else weight
            result = work(stage, x, result)
            when(step + stages < self.stop)(lambda: self.fetch(step + stages))
            return squares, result

        zeros = plgpu.layout_cast(jnp.zeros(smem.squares.shape, jnp.float32), few_rows())
        squares, result = lax.fori_loop(self.first, self.stop, one_step, (zeros, start))
        store(smem.squares, squares)
        return result

    def finish(self, tile: jax.Array) -> None:
        """Write one of the result's smallest tiles."""
        down, across = quotient_and_remainder(tile, self.tiling.columns // WIDTH)
        gmem, row, column = self.gmem, down * TOKENS, across * WIDTH
        rows, columns = pl.ds(row, TOKENS), pl.ds(column, WIDTH)
        place = pl.ds(self.token + row, TOKENS), pl.ds(self.column + column, WIDTH)
        residual = None if gmem.residual is None else load(gmem.residual.at[place], few_rows())
        parts = [self.total(self.smem.sums.at[i, rows, columns]) for i in range(self.spec.parts)]
        if gmem.norm_weight is not None:
            mean = self.total(self.smem.squares.at[rows]).sum(axis=1) * (1 / gmem.x.shape[1])
            scale = spread(lax.rsqrt(mean + self.spec.eps), (TOKENS, WIDTH), 0)
            parts = [part * scale for part in parts]
        if gmem.bias is not None:
            for i in range(len(parts)):
                start = i * self.out_gmem.shape[1] + self.column + column
                parts[i] += _for_each_token(gmem.bias.at[pl.ds(start, WIDTH)], TOKENS)
        out = gated(self.spec.activation, *parts) if self.spec.gated else parts[0]
        if residual is not None:
            out += residual.astype(jnp.float32)
        store(self.out_gmem.at[place], out.astype(self.out_gmem.dtype))

    def total(self, own_smem: Ref) -> jax.Array:
        """The sum over the cluster's thread blocks."""
        if self.tiling.splits == 1:
            return load(own_smem, few_rows())
        each = (plgpu.cluster_ref(own_smem, {CLUSTER: i}) for i in range(self.tiling.splits))
        return functools.reduce(jnp.add, [load(ref, few_rows()) for ref in each])

    def sync_cluster(self) -> None:
        if self.tiling.splits > 1:
            plgpu.inline_mgpu()(lambda _: ptx.sync_cluster())()


def _transposed(ref: Ref) -> Ref:
    return ref.transpose((1, 0))


def fused_linear(inputs: LinearInputs, *, spec: LinearSpec, interpret: bool) -> jax.Array:
    (tokens, width), outputs = inputs.x.shape, inputs.weights.shape[1] // spec.parts
    tiling = Tiling.choose(tokens, width, outputs, spec.parts)
    if interpret:  # which cannot read another block's shared memory
        tiling = tiling._replace(splits=1)
    weights = swizzled((tiling.stages, spec.parts, tiling.depth, tiling.columns), inputs.x.dtype)
    options: Any = {"spec": spec, "tiling": tiling, "interpret": interpret}
    return launch_blocks(Block, inputs, outputs, weights, name="fused_linear", **options)


def launch_blocks(
    block: type[Block],
    inputs: LinearInputs,
    outputs: int,
    weights_scratch: Any,
    *,
    name: str,
    spec: LinearSpec,
    tiling: Tiling,
    interpret: bool,
) -> jax.Array:
    tokens, dtype = len(inputs.x), inputs.x.dtype

    def padded(x: jax.Array | None) -> jax.Array | None:
        return None if x is None else jnp.pad(x, ((0, -tokens % tiling.tokens), (0, 0)))

    inputs = inputs._replace(x=padded(inputs.x), residual=padded(inputs.residual))
    copies = (
        spec.parts * len(jax.tree.leaves(inputs.weights)) + 1 + (inputs.norm_weight is not None)
    )
    scratch = Scratch(
        x=swizzled((tiling.stages, tiling.tokens, tiling.depth), dtype),
        weights=weights_scratch,
        norm_weight=plgpu.SMEM((tiling.stages, tiling.depth), dtype),
        barriers=plgpu.Barrier(num_arrivals=copies, num_barriers=tiling.stages),
        sums=plgpu.SMEM((spec.parts, tiling.tokens, tiling.columns), jnp.float32),
        squares=plgpu.SMEM((tiling.tokens, WIDTH), jnp.float32),
    )
    buffers = (x for x in jax.tree.leaves(scratch) if hasattr(x, "shape"))
    used = sum(math.prod(x.shape) * x.dtype.itemsize for x in buffers)
    # Blocks start wherever there is room while the last kernel ends. With over half of the shared
    # memory each, no two land on one multiprocessor.
    if tiling.splits < _LARGE_CLUSTER and used < _HALF_OF_SHARED_MEMORY:
        scratch = scratch._replace(
            padding=plgpu.SMEM(((_HALF_OF_SHARED_MEMORY - used) // 4,), jnp.int32)
        )
    out = launch(
        lambda *refs: block(*refs, spec=spec, tiling=tiling, interpret=interpret).run(),
        name=name,
        grid=(len(inputs.x) // tiling.tokens, outputs // tiling.columns),
        cluster=tiling.splits,
        waits_itself=True,
        out_type=jax.ShapeDtypeStruct((len(inputs.x), outputs), dtype),
        scratch=[scratch],
        approx_math=True,
        infer_layouts=False,
        interpret=interpret,
    )(inputs)
    return out[:tokens]
