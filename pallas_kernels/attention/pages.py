"""What the attention kernels share: an online softmax over pages, on the tensor cores."""

import math
from collections.abc import Callable
from typing import NamedTuple, Protocol, Self

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.attention.spec import AttentionSpec
from pallas_kernels.common.launch import Ref, ceil_div, cond, swizzled, when

HEAD_DIMS = (64, 128)
PAGE = 64
ROWS = 64  # a tensor-core matrix product always has this many
STAGES = 2  # how many pages are being copied to shared memory at once
FEWEST_COLUMNS = 8  # that a tile in registers can have

KEYS, VALUES = slice(0, PAGE), slice(PAGE, 2 * PAGE)
LOWEST = float(jnp.finfo(jnp.float32).min)


def full(shape: tuple[int, ...], value: jax.Array | float) -> jax.Array:
    """`jnp.full` in the tensor cores' layout. A 1-D shape has one value for each row of a tile."""
    layout = plgpu.Layout.WGMMA if len(shape) == 2 else plgpu.Layout.WGMMA.reduce(1)
    return plgpu.layout_cast(jnp.full(shape, value), layout)


def iota(shape: tuple[int, int], axis: int) -> jax.Array:
    return plgpu.broadcasted_iota(jnp.int32, shape, axis, layout=plgpu.Layout.WGMMA)


def across(per_row: jax.Array, width: int) -> jax.Array:
    return lax.broadcast_in_dim(per_row, (len(per_row), width), (0,))


def flat(pages: jax.Array) -> jax.Array:
    """The cache with three axes. An asynchronous copy allows five, and tiling adds two."""
    return pages.reshape(-1, 2 * PAGE, pages.shape[-1])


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

    def clamped(self) -> Self:
        return self._replace(length=jnp.clip(self.length, 0, self.table_gmem.shape[0] * PAGE))

    @property
    def num_pages(self) -> jax.Array:
        return ceil_div(self.length, PAGE)

    def page(self, index: jax.Array) -> Ref:
        page = self.table_gmem[jnp.minimum(index, self.table_gmem.shape[0] - 1)]
        page = jnp.clip(page, 0, self.pages_gmem.shape[0] // self.kv_heads - 1)
        return self.pages_gmem.at[page * self.kv_heads + self.kv_head]

    def tokens(self, index: jax.Array) -> jax.Array:
        return self.length - index * PAGE


class Causal(NamedTuple):
    """How many of a sequence's keys the queries of a tile attend to."""

    visible: jax.Array  # [ROWS, PAGE], with one value along each row
    fewest: jax.Array  # pages before this many keys need no mask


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
        causal: Causal | None = None,
        readers: Callable[[jax.Array], jax.Array] | None = None,
    ) -> Softmax:
        """A tile of queries over the pages from `first` on.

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

            @when(tokens < PAGE)
            def _() -> None:
                # The page's previous owner may have left a NaN here, and 0 * NaN is NaN.
                live = iota((PAGE, head_dim), 0) < tokens
                values_smem[...] = jnp.where(live, values_smem[...], 0)
                plgpu.commit_smem()

            visible, fewest = (x - index * PAGE for x in causal) if causal else (tokens, tokens)
            raw = _matmul(q_smem, keys_smem.transpose((1, 0)))
            scores = cond(
                fewest < PAGE,
                lambda: jnp.where(iota((ROWS, PAGE), 1) < visible, raw, -jnp.inf),
                lambda: raw,
            )
            peak = jnp.maximum(old.peak, _fold(jnp.maximum, scores).max(axis=1) * scale)
            weights = jnp.exp2(scores * scale - across(peak, PAGE))
            decay = jnp.exp2(old.peak - peak)
            masses = old.masses * across(decay, FEWEST_COLUMNS) + _fold(jnp.add, weights)
            out = old.out * across(decay, head_dim)
            out = _add_weighted(out, weights.astype(q_smem.dtype), values_smem, interpret)
            self._fetch(pages, index + STAGES, upcoming)
            new = Softmax(out, peak, masses)
            return new if reads is None else new.where(reads, old)

        return lax.fori_loop(first, pages.num_pages, visit, Softmax.empty(head_dim))

    def _fetch(self, pages: Pages, index: jax.Array, page_gmem: Ref) -> None:
        @when(index < pages.num_pages)
        def _() -> None:
            stage = lax.rem(index, jnp.int32(STAGES))
            plgpu.copy_gmem_to_smem(page_gmem, self.kv_smem.at[stage], self.barriers.at[stage])


def _fold(combine: Callable[[jax.Array, jax.Array], jax.Array], tile: jax.Array) -> jax.Array:
    """Halve a tile's width down to `FEWEST_COLUMNS`. Each thread combines values of its own."""
    while (half := tile.shape[1] // 2) >= FEWEST_COLUMNS:
        tile = combine(tile[:, :half], tile[:, half:])
    return tile


def _matmul(a_smem: Ref, b_smem: Ref) -> jax.Array:
    def multiply(accumulator: Ref) -> jax.Array:
        plgpu.wgmma(accumulator, a_smem, b_smem)
        return accumulator[...]

    return pl.run_scoped(multiply, plgpu.ACC((ROWS, b_smem.shape[1]), jnp.float32))


def _add_weighted(
    out: jax.Array, weights: jax.Array, values_smem: Ref, interpret: bool
) -> jax.Array:
    """`out + weights @ values`. The interpreter cannot multiply straight from registers."""
    if not interpret:
        multiply = pl.run_state(lambda acc: plgpu.wgmma(acc, weights, values_smem))
        return multiply(plgpu.ACC.init(out))

    def staged(weights_smem: Ref) -> jax.Array:
        weights_smem[...] = weights
        plgpu.commit_smem()
        return out + _matmul(weights_smem, values_smem)

    return pl.run_scoped(staged, swizzled(weights.shape, weights.dtype))
