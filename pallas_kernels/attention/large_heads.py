"""Decode attention on Hopper for heads of 256 and 512.

A tensor-core product has 64 rows, and so many rows of such heads would fill the registers. But it
can have as few as 8 columns. So this computes the transposes, `k @ q.T` and `v.T @ weights.T`, and
turns the scores round in shared memory for the softmax.
"""

import math
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.attention.pages import LOWEST, PAGE, PagedKV, SinkReader, capped, clear_unfilled
from pallas_kernels.attention.spec import AttentionSpec
from pallas_kernels.common.launch import Ref, load, store, swizzled, when
from pallas_kernels.common.tensor_cores import (
    FEWEST_COLUMNS,
    down,
    few_rows,
    full,
    store_transposed,
    sum_of_products,
)
from pallas_kernels.common.tile import Matrix

MOST_QUERIES = 16  # for a KV head
_STAGES = 3  # each holds a page's keys or its values


class Scratch(NamedTuple):
    kv: Ref
    barriers: Ref
    q: Ref
    scores: Ref
    weights: Ref
    factors: Ref  # one for each query

    @classmethod
    def types(cls, group: int, head_dim: int, dtype: jnp.dtype) -> Self:
        queries = group + -group % FEWEST_COLUMNS
        return cls(
            kv=swizzled((_STAGES, PAGE, head_dim), dtype),
            barriers=plgpu.Barrier(num_barriers=_STAGES),
            q=swizzled((queries, head_dim), dtype),
            scores=plgpu.SMEM((queries, PAGE), jnp.float32),
            weights=swizzled((queries, PAGE), dtype),
            factors=plgpu.SMEM((queries,), jnp.float32),
        )

    def scaled(self, out: jax.Array, factors: jax.Array) -> jax.Array:
        """Each query's column of `out`, times its factor."""
        store(self.factors, factors)
        return out * down(load(self.factors, plgpu.Layout.WGMMA.reduce(0)), len(out))


def attend(
    pages: PagedKV,
    first: jax.Array,
    q_gmem: Ref,
    outs_gmem: list[Ref],
    smem: Scratch,
    *,
    sinks: SinkReader,
    spec: AttentionSpec,
    interpret: bool,
) -> None:
    """The results are the output and, if the sequence has other parts, its softmax's log mass."""
    (queries, head_dim), scale = smem.q.shape, spec.scale * math.log2(math.e)
    tile = Matrix(interpret, queries, columns=PAGE, in_layout=few_rows)

    def stage_of(half: jax.Array) -> jax.Array:
        return lax.rem(half, jnp.int32(_STAGES))

    def fetch(half: jax.Array) -> None:
        @when(half < 2 * pages.num_pages)
        def _() -> None:
            half_gmem, stage = pages.half_page(half), stage_of(half)
            plgpu.copy_gmem_to_smem(half_gmem, smem.kv.at[stage], smem.barriers.at[stage])

    def fetched(half: jax.Array) -> Ref:
        plgpu.barrier_wait(smem.barriers.at[stage_of(half)])
        return smem.kv.at[stage_of(half)]

    def across(per_query: jax.Array) -> jax.Array:
        return plgpu.layout_cast(lax.broadcast_in_dim(per_query, tile.shape, (0,)), tile.layout)

    def visit(index: jax.Array, carry: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        (out, old_peak, mass), tokens = carry, pages.tokens(index)
        factors = fetched(2 * index), smem.q.transpose((1, 0))
        store_transposed(smem.scores, sum_of_products([factors], interpret=interpret))
        fetch(2 * index + _STAGES)

        is_seen = tile.column() < tokens
        if pages.oldest is not None:
            is_seen &= tile.column() >= pages.oldest - index * PAGE
        scores = jnp.where(is_seen, capped(load(smem.scores, tile.layout), spec) * scale, -jnp.inf)
        peak = jnp.maximum(old_peak, scores.max(axis=1))
        weights, decay = jnp.exp2(scores - across(peak)), jnp.exp2(old_peak - peak)
        store(smem.weights, weights.astype(smem.weights.dtype))
        plgpu.commit_smem()

        clear_unfilled(values_smem := fetched(2 * index + 1), tokens)
        factors = values_smem.transpose((1, 0)), smem.weights.transpose((1, 0))
        out = sum_of_products([factors], start=smem.scaled(out, decay), interpret=interpret)
        fetch(2 * index + 1 + _STAGES)
        return out, peak, mass * decay + weights.sum(axis=1)

    for half in range(_STAGES):
        fetch(2 * first + half)
    store(smem.q, Matrix(interpret, queries, columns=head_dim, in_layout=few_rows).read(q_gmem))
    plgpu.commit_smem()
    by_query = tile.layout.reduce(1)
    peak = plgpu.layout_cast(jnp.full(queries, LOWEST), by_query)
    mass = plgpu.layout_cast(jnp.zeros(queries, jnp.float32), by_query)
    if (sink := sinks(queries, by_query)) is not None:
        peak = jnp.maximum(peak, sink := sink * math.log2(math.e))
        mass = jnp.exp2(sink - peak)
    start = full((head_dim, queries), 0.0), peak, mass
    out, peak, mass = lax.fori_loop(first, pages.num_pages, visit, start)

    out_gmem, *log_mass_gmem = outs_gmem
    mass = jnp.where(mass == 0, 1.0, mass)
    result = smem.scaled(out, 1 / mass).astype(out_gmem.dtype)
    Matrix(interpret, head_dim, columns=queries).write_transposed(out_gmem, result)
    for ref in log_mass_gmem:
        store(ref.at[:queries], peak + jnp.log2(mass))
