"""`fused_linear` for FP8 weights. The tensor cores multiply them as they are stored.

A thread block splits each stage's tokens into two terms of FP8, which become twice as many columns.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.common import fp8
from pallas_kernels.common.fp8 import FP8, GROUP
from pallas_kernels.common.launch import Ref, load, store, swizzled
from pallas_kernels.common.tensor_cores import (
    across,
    down,
    full,
    store_transposed,
)
from pallas_kernels.matmul.fused_linear import (
    WIDTH,
    Block,
    LinearInputs,
    LinearSpec,
    Tiling,
    launch_blocks,
)

_DEPTHS, _STAGE_BYTES = (512, 256, GROUP), 32 * 1024
_PIPELINE_BYTES = {1: 128 * 1024, 2: 128 * 1024, 8: 64 * 1024}  # by the size of a cluster
_MOST_BYTES_WITH_TOKENS = 176 * 1024  # which leaves room for the scales, the terms and the sums
_LONGEST_COPY = 256  # entries of a vector, for the tensor memory accelerator


class _Weights(NamedTuple):
    """In shared memory."""

    values: Ref  # these two have an entry for each stage
    scales: Ref
    terms: Ref  # of the tokens
    token_scales: Ref


class _Fp8Block(Block):
    def fetch_weights(self, step: jax.Array) -> None:
        (values_gmem, scales_gmem), stage = self.gmem.weights, self.stage(step)
        smem, depth = self.smem.weights, self.tiling.depth
        groups = smem.scales.shape[2]
        copy = functools.partial(plgpu.copy_gmem_to_smem, barrier=self.smem.barriers.at[stage])
        own_groups = pl.ds(step * groups if scales_gmem.shape[0] > 1 else 0, groups)
        for part in range(self.spec.parts):
            columns = self.columns_of(part)
            copy(values_gmem.at[columns, pl.ds(step * depth, depth)], smem.values.at[stage, part])
            copy(scales_gmem.at[own_groups, columns], smem.scales.at[stage, part])

    def multiply(self) -> None:
        smem, (tokens, columns, depth, *_) = self.smem.weights, self.tiling
        spans = [pl.ds(first, GROUP) for first in range(0, depth, GROUP)]

        def one_step(stage: jax.Array, x: jax.Array, sums: list[jax.Array]) -> list[jax.Array]:
            store(smem.token_scales, fp8.store_in_two_terms(smem.terms, x))
            products = [
                (smem.values.at[stage, part, :, span], smem.terms.at[:, span].transpose((1, 0)))
                for part in range(self.spec.parts)
                for span in spans
            ]
            each = iter(self.each_product(products))
            token_scales = down(load(smem.token_scales, plgpu.Layout.WGMMA.reduce(0)), columns)

            def of_group(part: int, group: int) -> jax.Array:
                both, scales_smem = next(each), smem.scales.at[stage, part]
                own_smem = scales_smem.at[group if scales_smem.shape[0] > 1 else 0]
                scales = across(load(own_smem, plgpu.Layout.WGMMA.reduce(1)), tokens)
                return fp8.sum_of_terms(both) * scales

            groups = [[of_group(p, g) for g in range(len(spans))] for p in range(len(sums))]
            plgpu.commit_smem()  # the scales' reads must come before the next copy's writes
            added = (functools.reduce(jnp.add, own) * token_scales for own in groups)
            return [total + own for total, own in zip(sums, added, strict=True)]

        zeros = [full((columns, tokens), 0.0)] * self.spec.parts
        for part, total in enumerate(self.for_each_step(one_step, zeros, reads_tokens=True)):
            store_transposed(self.smem.sums.at[part], total)

    def each_product(self, products: list[tuple[Ref, Ref]]) -> list[jax.Array]:
        """The tensor cores sum FP8 in about 14 bits, so each group has a sum of its own."""
        if self.interpret:
            return [jnp.dot(*(ref[...].astype(jnp.float32) for ref in pair)) for pair in products]

        def multiply(*accumulators: Ref) -> list[jax.Array]:
            for accumulator, pair in zip(accumulators, products, strict=True):
                plgpu.wgmma(accumulator, *pair)
            return [accumulator[...] for accumulator in accumulators]

        shape = self.tiling.columns, 2 * self.tiling.tokens
        return pl.run_scoped(multiply, *[plgpu.ACC(shape, jnp.float32)] * len(products))


def _tiling(inputs: LinearInputs, outputs: int, spec: LinearSpec, interpret: bool) -> Tiling:
    tokens, width = inputs.x.shape
    tiling = Tiling.choose(tokens, width, outputs, spec.parts)
    # Turning the tokens into FP8 takes most of a step's time. So of two tilings with as many
    # blocks, the one with fewer and wider steps is faster.
    if tiling.splits == 1 and spec.parts * tiling.columns == WIDTH and outputs % (2 * WIDTH) == 0:
        tiling = tiling._replace(columns=2 * WIDTH, splits=2)
    splits, row_bytes = tiling.splits, spec.parts * tiling.columns
    if interpret or width < splits * GROUP:
        splits = 1
    deepest = _STAGE_BYTES // row_bytes
    if inputs.norm_weight is not None:
        deepest = min(deepest, _LONGEST_COPY)
    depth = next((n for n in _DEPTHS if n <= deepest and width % (n * splits) == 0), GROUP)
    stages = min(
        _PIPELINE_BYTES[splits] // (depth * row_bytes),
        _MOST_BYTES_WITH_TOKENS // (depth * (row_bytes + 2 * tiling.tokens)),
        -(-width // (depth * splits)),
    )
    return tiling._replace(depth=depth, stages=stages, splits=splits)


def fp8_linear(inputs: LinearInputs, *, spec: LinearSpec, interpret: bool) -> jax.Array:
    """The weights are their values, `[columns, inputs]`, and their scales, `[groups, columns]`."""
    values, scales = inputs.weights
    tiling = _tiling(inputs, outputs := len(values) // spec.parts, spec, interpret)
    depth, parts = tiling.depth, (tiling.stages, spec.parts)
    groups = depth // GROUP if len(scales) > 1 else 1
    weights = _Weights(
        values=swizzled((*parts, tiling.columns, depth), FP8, GROUP),
        scales=plgpu.SMEM((*parts, groups, tiling.columns), jnp.float32),
        terms=swizzled((2 * tiling.tokens, depth), FP8, GROUP),
        token_scales=plgpu.SMEM((tiling.tokens,), jnp.float32),
    )
    options: Any = {"spec": spec, "tiling": tiling, "interpret": interpret}
    return launch_blocks(_Fp8Block, inputs, outputs, weights, name="fp8_linear", **options)
