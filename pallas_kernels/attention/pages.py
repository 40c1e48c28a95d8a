"""What the attention kernels share: an online softmax over pages, on the tensor cores."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol, Self, TypeAlias

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.attention.spec import AttentionSpec
from pallas_kernels.common.chip import Chip
from pallas_kernels.common.launch import Layout, Ref, ceil_div, cond, load, store, swizzled, when
from pallas_kernels.common.tensor_cores import (
    FEWEST_COLUMNS,
    ROWS,
    across,
    fold,
    full,
    iota,
    sum_of_products,
    tri,
)
from pallas_kernels.common.tile import wide_layout

HEAD_DIMS = (64, 128, 256, 512)
LARGEST_SMALL_HEAD = 128  # larger ones take too many registers and too much shared memory
PAGE = 64
STAGES = 2  # how many pages are being copied to shared memory at once

KEYS, VALUES = slice(0, PAGE), slice(PAGE, 2 * PAGE)
LOWEST = float(jnp.finfo(jnp.float32).min)

# Gives a tile's sinks, if it has any, for so many queries and in this layout.
SinkReader: TypeAlias = Callable[[int, Layout], jax.Array | None]


def suits_pipeline(head_dim: int) -> bool:
    """Whether `PagePipeline` can run."""
    return Chip.current().is_hopper and head_dim <= LARGEST_SMALL_HEAD


def capped(scores: jax.Array, spec: AttentionSpec) -> jax.Array:
    """The soft cap, for scores that have yet to be scaled."""
    if not spec.logits_soft_cap:
        return scores
    cap = spec.logits_soft_cap / spec.scale
    return jnp.tanh(scores * (1 / cap)) * cap


def causal(scores: jax.Array, offset: jax.Array, spec: AttentionSpec) -> jax.Array:
    """Mask a tile of consecutive queries, the first of which comes `offset` after the first key."""
    scores = jnp.where(tri(scores.shape[1], offset), scores, -jnp.inf)
    if spec.sliding_window:
        scores = jnp.where(tri(scores.shape[1], offset - spec.sliding_window), -jnp.inf, scores)
    return scores


class Fp8Pages(NamedTuple):
    """In place of an array of pages. A key or a value is its entries times its scale.

    The tensor cores sum FP8 only along rows, so a page's values are stored transposed. Their NaN
    lies in their scale.
    """

    entries: Any  # [pages, kv_heads, 2, PAGE, head_dim]
    scales: Any  # [pages, kv_heads, 2, PAGE]

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.entries.shape)

    @property
    def dtype(self) -> jnp.dtype:
        return jnp.dtype(self.entries.dtype)


def flat(pages: Any) -> Any:
    """The cache with three axes. An asynchronous copy allows five, and tiling adds two.

    For `Fp8Pages`, it is that, another view for the values, and the scales.
    """
    if not isinstance(pages, Fp8Pages):
        return pages.reshape(-1, 2 * PAGE, pages.shape[-1])
    for_values = pages.entries.reshape(-1, 2 * pages.shape[-1], PAGE)
    return flat(pages.entries), for_values, pages.scales.reshape(-1, 2 * PAGE)


def clear_unfilled(values_smem: Ref, tokens: jax.Array) -> None:
    """A page's previous owner may have left a NaN past the first `tokens`, and 0 * NaN is NaN."""

    @when(tokens < values_smem.shape[0])
    def _() -> None:
        row = plgpu.broadcasted_iota(jnp.int32, values_smem.shape, 0, layout=wide_layout())
        store(values_smem, jnp.where(row < tokens, load(values_smem, wide_layout()), 0))
        if Chip.current().is_hopper:
            plgpu.commit_smem()


class Pages(Protocol):
    """A list of pages for a thread block to read, for one KV head."""

    @property
    def num_pages(self) -> jax.Array: ...

    def page(self, index: jax.Array) -> Ref:
        """`PAGE` rows of keys, then as many of values. Past the end, it is any page."""

    def tokens(self, index: jax.Array) -> jax.Array:
        """How many of the page's slots are filled. It may be more than `PAGE`."""


class PagedKV(NamedTuple):
    """One sequence's `Pages`."""

    pages_gmem: Ref
    table_gmem: Ref
    kv_head: jax.Array
    kv_heads: int
    length: jax.Array
    # With a sliding window, the sequence is taken to begin after the pages that no query sees:
    skipped: jax.Array | None = None  # how many those are
    oldest: jax.Array | None = None  # the first key that the first query sees

    def clamped(self) -> Self:
        return self._replace(length=jnp.clip(self.length, 0, self.table_gmem.shape[0] * PAGE))

    def in_window(self, queries: jax.Array | int, spec: AttentionSpec) -> Self:
        """For a sequence whose last `queries` tokens are to attend."""
        if not spec.sliding_window:
            return self
        oldest = jnp.maximum(self.length - queries + 1 - spec.sliding_window, 0)
        before = (skipped := lax.div(oldest, jnp.int32(PAGE))) * PAGE
        return self._replace(length=self.length - before, skipped=skipped, oldest=oldest - before)

    @property
    def num_pages(self) -> jax.Array:
        return ceil_div(self.length, PAGE)

    def page(self, index: jax.Array) -> Ref:
        return self.pages_gmem.at[self._place(index, self.pages_gmem)]

    def fp8_page(self, index: jax.Array) -> tuple[Ref, Ref, Ref]:
        """Its keys, its transposed values, and the scales of both."""
        keys_gmem, values_gmem, scales_gmem = self.pages_gmem
        place, head_dim = self._place(index, keys_gmem), keys_gmem.shape[-1]
        return keys_gmem.at[place, KEYS], values_gmem.at[place, head_dim:], scales_gmem.at[place]

    def half_page(self, half: jax.Array) -> Ref:
        """Half 2i is the keys of page i, and the next one is its values."""
        return self.page(half >> 1).at[pl.ds((half & 1) * PAGE, PAGE)]

    def tokens(self, index: jax.Array) -> jax.Array:
        return self.length - index * PAGE

    def _place(self, index: jax.Array, flat_gmem: Ref) -> jax.Array:
        index = index if self.skipped is None else index + self.skipped
        page = self.table_gmem[jnp.minimum(index, self.table_gmem.shape[0] - 1)]
        page = jnp.clip(page, 0, flat_gmem.shape[0] // self.kv_heads - 1)
        return page * self.kv_heads + self.kv_head


def without_older(scores: jax.Array, index: jax.Array, oldest: jax.Array | None) -> jax.Array:
    """Mask the keys of a page that come before `oldest`, for queries that share one position."""
    if oldest is None:
        return scores
    return jnp.where(iota(scores.shape, 1) >= oldest - index * PAGE, scores, -jnp.inf)


class Softmax(NamedTuple):
    """Online softmax: each query's weighted sum of values, highest score and sum of weights."""

    out: jax.Array
    peak: jax.Array  # in base 2, since the weights are computed with exp2
    # A few partial sums for each query. Adding them up takes several threads, so it is done last.
    masses: jax.Array

    @classmethod
    def empty(cls, head_dim: int) -> Self:
        return cls(
            full((ROWS, head_dim), 0.0), full((ROWS,), LOWEST), full((ROWS, FEWEST_COLUMNS), 0.0)
        )

    @property
    def denominator(self) -> jax.Array:
        """The sum of each query's weights, or 1 if it saw no key."""
        mass = self.masses.sum(axis=1)
        return jnp.where(mass == 0, 1.0, mass)

    @property
    def log_mass(self) -> jax.Array:
        return self.peak + jnp.log2(self.denominator)

    def weigh(self, scores: jax.Array, scale: float) -> tuple[Self, jax.Array, jax.Array]:
        """Take in more scores. Also returns how far `out` has to decay, and the scores' weights."""
        peak = jnp.maximum(self.peak, fold(jnp.maximum, scores).max(axis=1) * scale)
        weights = jnp.exp2(scores * scale - across(peak, scores.shape[1]))
        decay = jnp.exp2(self.peak - peak)
        masses = self.masses * across(decay, FEWEST_COLUMNS) + fold(jnp.add, weights)
        return self._replace(peak=peak, masses=masses), decay, weights

    def with_sinks(self, sinks: jax.Array | None) -> Self:
        """Take in one more score for each query, which has no value. It is not scaled."""
        if sinks is None:
            return self
        sinks = full((ROWS,), 0.0) + sinks * math.log2(math.e)
        peak = jnp.maximum(self.peak, sinks)
        decay, share = jnp.exp2(self.peak - peak), jnp.exp2(sinks - peak) / FEWEST_COLUMNS
        masses = self.masses * across(decay, FEWEST_COLUMNS) + across(share, FEWEST_COLUMNS)
        return type(self)(self.out * across(decay, self.out.shape[1]), peak, masses)

    def result(self) -> jax.Array:
        """Zeros for a query that saw no key."""
        return self.out * across(1 / self.denominator, self.out.shape[1])

    def where(self, rows: jax.Array, other: Self) -> Self:
        """These values for the rows whose entry is not 0, and the other's for the rest."""

        def choose(own: jax.Array, others: jax.Array) -> jax.Array:
            entries = across(rows, own.shape[1]) if own.ndim == 2 else rows
            return jnp.where(entries != 0, own, others)

        return type(self)(*map(choose, self, other))


class PagePipeline(NamedTuple):
    """Copies the next pages into shared memory while the current one is being used."""

    kv_smem: Ref
    barriers: Ref

    @classmethod
    def types(cls, head_dim: int, dtype: jnp.dtype) -> Self:
        kv_smem = swizzled((STAGES, 2 * PAGE, head_dim), dtype)
        return cls(kv_smem, plgpu.Barrier(num_barriers=STAGES))

    def start(self, pages: Pages, first: jax.Array) -> None:
        """Start copying the first pages. `attend` has to follow, with the same arguments."""
        upcoming = [pages.page(first + stage) for stage in range(STAGES)]
        for stage, page_gmem in enumerate(upcoming):
            self._fetch(pages, first + stage, page_gmem)

    def attend(
        self,
        pages: Pages,
        first: jax.Array,
        q_smem: Ref,
        *,
        spec: AttentionSpec,
        interpret: bool,
        oldest: jax.Array | None = None,
        readers: Callable[[jax.Array], jax.Array] | None = None,
    ) -> Softmax:
        """A tile of queries over the pages from `first` on, and the keys from `oldest` on.

        `readers(index)` has a value for each query. Where that is 0, the page has no effect on the
        query, even if it holds NaN.
        """
        head_dim, scale = self.kv_smem.shape[-1], spec.scale * math.log2(math.e)

        def visit(index: jax.Array, old: Softmax) -> Softmax:
            # These read global memory, so they come before the wait.
            upcoming, tokens = pages.page(index + STAGES), pages.tokens(index)
            reads = readers(index) if readers else None
            stage = lax.rem(index, jnp.int32(STAGES))
            keys_smem, values_smem = (self.kv_smem.at[stage, part] for part in (KEYS, VALUES))
            plgpu.barrier_wait(self.barriers.at[stage])

            clear_unfilled(values_smem, tokens)
            raw = sum_of_products([(q_smem, keys_smem.transpose((1, 0)))], interpret=interpret)
            raw = without_older(capped(raw, spec), index, oldest)
            scores = cond(
                tokens < PAGE,
                lambda: jnp.where(iota((ROWS, PAGE), 1) < tokens, raw, -jnp.inf),
                lambda: raw,
            )
            new, decay, weights = old.weigh(scores, scale)
            factors, out = (
                (weights.astype(q_smem.dtype), values_smem),
                old.out * across(decay, head_dim),
            )
            new = new._replace(out=sum_of_products([factors], start=out, interpret=interpret))
            self._fetch(pages, index + STAGES, upcoming)
            return new if reads is None else new.where(reads, old)

        return lax.fori_loop(first, pages.num_pages, visit, Softmax.empty(head_dim))

    def _fetch(self, pages: Pages, index: jax.Array, page_gmem: Ref) -> None:
        @when(index < pages.num_pages)
        def _() -> None:
            stage = lax.rem(index, jnp.int32(STAGES))
            plgpu.copy_gmem_to_smem(page_gmem, self.kv_smem.at[stage], self.barriers.at[stage])
