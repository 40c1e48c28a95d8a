"""What the attention kernels share: an online softmax over pages, on the tensor cores."""

import math
from collections.abc import Callable
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.attention.spec import AttentionSpec
from pallas_kernels.common.launch import Ref, ceil_div

HEAD_DIMS = (64, 128)
PAGE = 64
ROWS = 64  # a tensor-core matrix product always has this many
STAGES = 2  # how many pages are being copied to shared memory at once

KEYS, VALUES = slice(0, PAGE), slice(PAGE, 2 * PAGE)
LOWEST = float(jnp.finfo(jnp.float32).min)


def swizzled(shape: tuple[int, ...], dtype: jnp.dtype) -> Ref:
    """Shared memory, laid out for the tensor cores."""
    transforms = plgpu.TilingTransform((8, 64)), plgpu.SwizzleTransform(128)  # type: ignore[abstract]
    return plgpu.SMEM(shape, dtype, transforms=transforms)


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


class PagedKV(NamedTuple):
    """Where to find one sequence's keys and values, for one KV head."""

    pages_gmem: Ref
    table_gmem: Ref
    kv_head: jax.Array
    kv_heads: int
    length: jax.Array

    def clamped(self) -> Self:
        return self._replace(length=jnp.clip(self.length, 0, self.table_gmem.shape[0] * PAGE))

    def page(self, index: jax.Array) -> Ref:
        """The sequence's page number `index`: `PAGE` rows of keys, then as many of values."""
        page = jnp.clip(self.table_gmem[index], 0, self.pages_gmem.shape[0] // self.kv_heads - 1)
        return self.pages_gmem.at[page * self.kv_heads + self.kv_head]


class Softmax(NamedTuple):
    """Online softmax: each query's weighted sum of values, highest score and sum of weights."""

    out: jax.Array
    peak: jax.Array  # in base 2, since the weights are computed with exp2
    mass: jax.Array

    @classmethod
    def empty(cls, head_dim: int) -> Self:
        return cls(full((ROWS, head_dim), 0.0), full((ROWS,), LOWEST), full((ROWS,), 0.0))

    def result(self) -> jax.Array:
        """Zeros for a query that saw no key."""
        return self.out * across(1 / jnp.where(self.mass == 0, 1.0, self.mass), self.out.shape[1])

    def where(self, rows: jax.Array, other: Self) -> Self:
        """These values for the rows whose entry is not 0, and the other's for the rest."""
        out = jnp.where(across(rows, self.out.shape[1]) != 0, self.out, other.out)
        peak = jnp.where(rows != 0, self.peak, other.peak)
        return type(self)(out, peak, jnp.where(rows != 0, self.mass, other.mass))


class PagePipeline(NamedTuple):
    """Copies the next pages into shared memory while the current one is being used."""

    kv_smem: Ref
    barriers: Ref

    @classmethod
    def types(cls, head_dim: int, dtype: jnp.dtype) -> Self:
        return cls(
            swizzled((STAGES, 2 * PAGE, head_dim), dtype), plgpu.Barrier(num_barriers=STAGES)
        )

    def start(self, kv_pages: PagedKV, first: jax.Array) -> None:
        """Start copying the first pages. `attend` has to follow, with the same arguments."""
        pl.loop(first, first + STAGES)(lambda index: self._fetch(kv_pages, index))

    def attend(
        self,
        kv_pages: PagedKV,
        first: jax.Array,
        q_smem: Ref,
        *,
        visible: jax.Array,
        seen_by_all: jax.Array,
        spec: AttentionSpec,
        interpret: bool,
        so_far: Softmax | None = None,
        readers: Callable[[jax.Array], jax.Array] | None = None,
    ) -> Softmax:
        """A tile of queries over a sequence's keys, from page `first` on.

        Args:
            visible: How many keys a query attends to: a scalar, or a tile with a value in each row.
            seen_by_all: The least of those. Pages before it need no mask.
            so_far: A softmax to go on from.
            readers: From a page's index to a value for each query. Where that is 0, the page has no
                effect, even if it holds NaN.
        """
        head_dim, scale = self.kv_smem.shape[-1], spec.scale * math.log2(math.e)

        def visit(index: jax.Array, old: Softmax) -> Softmax:
            stage, start = lax.rem(index, jnp.int32(STAGES)), index * PAGE
            keys_smem, values_smem = (self.kv_smem.at[stage, part] for part in (KEYS, VALUES))
            plgpu.barrier_wait(self.barriers.at[stage])

            @pl.when(start + PAGE > kv_pages.length)
            def _() -> None:
                # The page's previous owner may have left a NaN here, and 0 * NaN is NaN.
                live = iota((PAGE, head_dim), 0) < kv_pages.length - start
                values_smem[...] = jnp.where(live, values_smem[...], 0)
                plgpu.commit_smem()

            raw = _matmul(q_smem, keys_smem.transpose((1, 0)))
            scores = lax.cond(
                start + PAGE > seen_by_all,
                lambda: jnp.where(iota((ROWS, PAGE), 1) < visible - start, raw, -jnp.inf),
                lambda: raw,
            )
            peak = jnp.maximum(old.peak, scores.max(axis=1) * scale)
            weights = jnp.exp2(scores * scale - across(peak, PAGE))
            weighted = _weigh(weights.astype(q_smem.dtype), values_smem, interpret)
            self._fetch(kv_pages, index + STAGES)
            decay = jnp.exp2(old.peak - peak)
            out = old.out * across(decay, head_dim) + weighted
            new = Softmax(out, peak, old.mass * decay + weights.sum(axis=1))
            return new.where(readers(index), old) if readers else new

        so_far = so_far or Softmax.empty(head_dim)
        return lax.fori_loop(first, ceil_div(kv_pages.length, PAGE), visit, so_far)

    def _fetch(self, kv_pages: PagedKV, index: jax.Array) -> None:
        @pl.when(index * PAGE < kv_pages.length)
        def _() -> None:
            stage = lax.rem(index, jnp.int32(STAGES))
            to_smem, barrier = self.kv_smem.at[stage], self.barriers.at[stage]
            plgpu.copy_gmem_to_smem(kv_pages.page(index), to_smem, barrier)


def _matmul(a: Ref | jax.Array, b_smem: Ref) -> jax.Array:
    def multiply(accumulator: Ref) -> jax.Array:
        plgpu.wgmma(accumulator, a, b_smem)
        return accumulator[...]

    return pl.run_scoped(multiply, plgpu.ACC((ROWS, b_smem.shape[1]), jnp.float32))


def _weigh(weights: jax.Array, values_smem: Ref, interpret: bool) -> jax.Array:
    """`weights @ values`. The interpreter cannot multiply straight from registers."""
    if not interpret:
        return _matmul(weights, values_smem)

    def staged(weights_smem: Ref) -> jax.Array:
        weights_smem[...] = weights
        plgpu.commit_smem()
        return _matmul(weights_smem, values_smem)

    return pl.run_scoped(staged, swizzled(weights.shape, weights.dtype))
