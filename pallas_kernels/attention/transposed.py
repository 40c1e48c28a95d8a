"""Decode attention on Hopper for heads of 256 and 512, and for FP8 pages.

A tensor-core product has 64 rows, and so many rows of such heads would fill the registers. But it
can have as few as 8 columns. So this computes the transposes, `k @ q.T` and `v.T @ weights.T`, and
turns the scores round in shared memory for the softmax.
"""

import math
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.attention.pages import LOWEST, PAGE, PagedKV, SinkReader, capped, clear_unfilled
from pallas_kernels.attention.spec import AttentionSpec
from pallas_kernels.common import fp8
from pallas_kernels.common.launch import Ref, load, store, swizzled, when
from pallas_kernels.common.tensor_cores import (
    FEWEST_COLUMNS,
    down,
    few_rows,
    full,
    spread,
    store_transposed,
    sum_of_products,
)
from pallas_kernels.common.tile import Matrix

MOST_QUERIES = 16  # for a KV head
_STAGES = 3


class Scratch(NamedTuple):
    pages: Any  # `_HalfPages` or `_Fp8Pages`
    scores: Ref
    factors: Ref  # one for each query

    @classmethod
    def types(cls, group: int, head_dim: int, dtype: jnp.dtype) -> Self:
        """`dtype` is that of the pages."""
        queries = group + -group % FEWEST_COLUMNS
        return cls(
            (_Fp8Pages if dtype == fp8.FP8 else _HalfPages).types(queries, head_dim, dtype),
            plgpu.SMEM((queries, PAGE), jnp.float32),
            plgpu.SMEM((queries,), jnp.float32),
        )

    def scaled(self, out: jax.Array, factors: jax.Array) -> jax.Array:
        """Each query's column of `out`, times its factor."""
        store(self.factors, factors)
        return out * down(load(self.factors, plgpu.Layout.WGMMA.reduce(0)), len(out))

    def turned(self, scores: jax.Array) -> jax.Array:
        """With a row for each query."""
        store_transposed(self.scores, scores)
        return load(self.scores, few_rows())


def _stage(number: jax.Array) -> jax.Array:
    return lax.rem(number, jnp.int32(_STAGES))


class _HalfPages(NamedTuple):
    """16-bit pages. A stage holds a page's keys or its values, since such pages are large."""

    kv: Ref
    barriers: Ref
    q: Ref
    weights: Ref

    @classmethod
    def types(cls, queries: int, head_dim: int, dtype: jnp.dtype) -> Self:
        kv, barriers = (
            swizzled((_STAGES, PAGE, head_dim), dtype),
            plgpu.Barrier(num_barriers=_STAGES),
        )
        return cls(kv, barriers, *(swizzled((queries, n), dtype) for n in (head_dim, PAGE)))

    def start(self, pages: PagedKV, first: jax.Array) -> None:
        for half in range(_STAGES):
            self._fetch(pages, 2 * first + half)

    def take_queries(self, q: jax.Array) -> jax.Array | None:
        """Gives what each one's scores still have to be multiplied by, if anything."""
        store(self.q, q)
        plgpu.commit_smem()
        return None

    def scores(self, smem: Scratch, pages: PagedKV, index: jax.Array, interpret: bool) -> jax.Array:
        factors = self._fetched(2 * index), self.q.transpose((1, 0))
        scores = smem.turned(sum_of_products([factors], interpret=interpret))
        self._fetch(pages, 2 * index + _STAGES)
        return scores

    def add_values(
        self,
        _: Scratch,
        pages: PagedKV,
        index: jax.Array,
        weights: jax.Array,
        out: jax.Array,
        interpret: bool,
    ) -> jax.Array:
        store(self.weights, weights.astype(self.weights.dtype))
        plgpu.commit_smem()
        clear_unfilled(values_smem := self._fetched(2 * index + 1), pages.tokens(index))
        factors = values_smem.transpose((1, 0)), self.weights.transpose((1, 0))
        total: jax.Array = sum_of_products([factors], start=out, interpret=interpret)
        self._fetch(pages, 2 * index + 1 + _STAGES)
        return total

    def _fetch(self, pages: PagedKV, half: jax.Array) -> None:
        @when(half < 2 * pages.num_pages)
        def _() -> None:
            half_gmem, stage = pages.half_page(half), _stage(half)
            plgpu.copy_gmem_to_smem(half_gmem, self.kv.at[stage], self.barriers.at[stage])

    def _fetched(self, half: jax.Array) -> Ref:
        plgpu.barrier_wait(self.barriers.at[_stage(half)])
        return self.kv.at[_stage(half)]


class _Fp8Pages(NamedTuple):
    """With the same methods. The queries and the weights each become two terms of FP8."""

    keys: Ref
    values: Ref  # transposed
    scales: Ref  # of the keys, and then of the values
    barriers: Ref
    q: Ref
    weights: Ref

    @classmethod
    def types(cls, queries: int, head_dim: int, dtype: jnp.dtype) -> Self:
        depth = min(head_dim, fp8.GROUP)
        return cls(
            keys=swizzled((_STAGES, PAGE, head_dim), dtype, depth),
            values=swizzled((_STAGES, head_dim, PAGE), dtype, PAGE),
            scales=plgpu.SMEM((_STAGES, 2 * PAGE), jnp.float32),
            barriers=plgpu.Barrier(num_arrivals=3, num_barriers=_STAGES),
            q=swizzled((2 * queries, head_dim), dtype, depth),
            weights=swizzled((2 * queries, PAGE), dtype, PAGE),
        )

    def start(self, pages: PagedKV, first: jax.Array) -> None:
        for stage in range(_STAGES):
            self._fetch(pages, first + stage)

    def take_queries(self, q: jax.Array) -> jax.Array:
        return fp8.store_in_two_terms(self.q, q.astype(jnp.float32))

    def scores(self, smem: Scratch, _: PagedKV, index: jax.Array, interpret: bool) -> jax.Array:
        plgpu.barrier_wait(self.barriers.at[stage := _stage(index)])
        both = sum_of_products(
            [(self.keys.at[stage], self.q.transpose((1, 0)))], interpret=interpret
        )
        return smem.turned(fp8.sum_of_terms(both)) * self._scales(stage, 0)

    def add_values(
        self,
        smem: Scratch,
        pages: PagedKV,
        index: jax.Array,
        weights: jax.Array,
        out: jax.Array,
        interpret: bool,
    ) -> jax.Array:
        """No stored value is NaN, but the scale in an unfilled slot may be."""
        stage = _stage(index)
        scaled = jnp.where(weights == 0, 0.0, weights * self._scales(stage, 1))
        scale = fp8.store_in_two_terms(self.weights, scaled)
        both = sum_of_products(
            [(self.values.at[stage], self.weights.transpose((1, 0)))], interpret=interpret
        )
        self._fetch(pages, index + _STAGES)
        return out + smem.scaled(fp8.sum_of_terms(both), scale)

    def _scales(self, stage: jax.Array, part: int) -> jax.Array:
        own = load(self.scales.at[stage, pl.ds(part * PAGE, PAGE)], few_rows().reduce(0))
        return spread(own, (self.q.shape[0] // 2, PAGE), 1)

    def _fetch(self, pages: PagedKV, index: jax.Array) -> None:
        @when(index < pages.num_pages)
        def _() -> None:
            for from_gmem, to_smem in zip(pages.fp8_page(index), self[:3], strict=True):
                stage = _stage(index)
                plgpu.copy_gmem_to_smem(from_gmem, to_smem.at[stage], self.barriers.at[stage])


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
    (queries, _), head_dim, scale = (
        smem.scores.shape,
        q_gmem.shape[1],
        spec.scale * math.log2(math.e),
    )
    tile = Matrix(interpret, queries, columns=PAGE, in_layout=few_rows)
    smem.pages.start(pages, first)
    q = Matrix(interpret, queries, columns=head_dim, in_layout=few_rows).read(q_gmem)
    q_scale = smem.pages.take_queries(q)

    def visit(index: jax.Array, carry: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        (out, old_peak, mass), scores = carry, smem.pages.scores(smem, pages, index, interpret)
        scores = scores if q_scale is None else scores * spread(q_scale, tile.shape, 0)
        is_seen = tile.column() < pages.tokens(index)
        if pages.oldest is not None:
            is_seen &= tile.column() >= pages.oldest - index * PAGE
        scores = jnp.where(is_seen, capped(scores, spec) * scale, -jnp.inf)
        peak = jnp.maximum(old_peak, scores.max(axis=1))
        weights, decay = jnp.exp2(scores - spread(peak, tile.shape, 0)), jnp.exp2(old_peak - peak)
        out = smem.pages.add_values(smem, pages, index, weights, smem.scaled(out, decay), interpret)
        return out, peak, mass * decay + weights.sum(axis=1)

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
