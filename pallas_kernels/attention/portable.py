"""Attention from instructions that every GPU since Ampere has: plain loads, and `mma`.

A thread block reads a page and then multiplies it, while the other blocks of its multiprocessor
keep the memory busy.
"""

import math

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.attention.pages import (
    KEYS,
    PAGE,
    VALUES,
    PagedKV,
    Softmax,
    capped,
    causal,
    clear_unfilled,
    without_older,
)
from pallas_kernels.attention.spec import AttentionSpec
from pallas_kernels.common import ptx
from pallas_kernels.common.launch import Layout, Ref, load, swizzled
from pallas_kernels.common.tensor_cores import ROWS, across, full, iota

LARGEST_HEAD = 256  # whose queries and results fill the registers
_TILES = plgpu.Layout.WGMMA
_DEPTH = 64  # of a product. Each warp holds all of its right factor, in 64 registers.


def _coalesced() -> Layout:
    """Each thread reads 16 bytes at a time."""
    return plgpu.Layout.TILED(plgpu.Tiling(((16, 64), (4, 64), (8,))), (-5,), (-3, -2), -1)


def page_type(head_dim: int, dtype: jnp.dtype, *, is_fp8: bool = False) -> Ref:
    """FP8 is widened on its way there, and its values stay transposed."""
    if is_fp8:
        return swizzled((PAGE, head_dim), dtype), swizzled((head_dim, PAGE), dtype)
    return swizzled((2 * PAGE, head_dim), dtype)


def attend(
    pages: PagedKV,
    first: jax.Array,
    q: jax.Array,
    page_smem: Ref,
    *,
    spec: AttentionSpec,
    interpret: bool,
    position: jax.Array | None = None,
) -> Softmax:
    """A tile of queries over the pages from `first` on.

    With the `position` of the first query, the others follow it, and none sees a later key.
    """
    head_dim, scale = q.shape[1], spec.scale * math.log2(math.e)
    keys_smem = page_smem[0] if (is_fp8 := isinstance(page_smem, tuple)) else page_smem
    add_values = _add_transposed_values if is_fp8 else _add_values

    def visit(index: jax.Array, old: Softmax) -> Softmax:
        tokens, scores = pages.tokens(index), full((ROWS, PAGE), 0.0)
        if is_fp8:
            _widen_page(pages.fp8_page(index), tokens, *page_smem)
        else:
            page_smem[...] = load(pages.page(index), _coalesced())
            clear_unfilled(page_smem.at[VALUES], tokens)
        for start in range(0, head_dim, _DEPTH):
            own_smem = keys_smem.at[KEYS, pl.ds(start, _DEPTH)].transpose((1, 0))
            scores = _mma(scores, q[:, start : start + _DEPTH], own_smem, interpret)
        if position is None:
            scores = jnp.where(iota((ROWS, PAGE), 1) < tokens, capped(scores, spec), -jnp.inf)
            scores = without_older(scores, index, pages.oldest)
        else:
            scores = causal(capped(scores, spec), position - index * PAGE, spec)
        new, decay, weights = old.weigh(scores, scale)
        out = old.out * across(decay, head_dim)
        return new._replace(out=add_values(out, weights.astype(q.dtype), page_smem, interpret))

    return lax.fori_loop(first, pages.num_pages, visit, Softmax.empty(head_dim))


def _add_values(out: jax.Array, weights: jax.Array, page_smem: Ref, interpret: bool) -> jax.Array:
    for start in range(0, PAGE, rows := _DEPTH * _DEPTH // out.shape[1]):
        values_smem = page_smem.at[pl.ds(VALUES.start + start, rows)]
        out = _mma(out, weights[:, start : start + rows], values_smem, interpret)
    return out


def _add_transposed_values(
    out: jax.Array, weights: jax.Array, page_smem: Ref, interpret: bool
) -> jax.Array:
    spans = [slice(start, start + _DEPTH) for start in range(0, out.shape[1], _DEPTH)]
    parts = [
        _mma(out[:, s], weights, page_smem[1].at[s].transpose((1, 0)), interpret) for s in spans
    ]
    return jnp.concatenate(parts, axis=1)


def _widen_page(page_gmem: tuple[Ref, ...], tokens: jax.Array, *page_smem: Ref) -> None:
    """That is exact, since the scales are powers of two."""
    *halves_gmem, scales_gmem = page_gmem
    for axis, (half_gmem, half_smem) in enumerate(zip(halves_gmem, page_smem, strict=True)):
        scales = load(scales_gmem.at[pl.ds(axis * PAGE, PAGE)], _coalesced().reduce(1 - axis))
        scales = plgpu.layout_cast(
            lax.broadcast_in_dim(scales, half_gmem.shape, (axis,)), _coalesced()
        )
        token = plgpu.broadcasted_iota(jnp.int32, half_gmem.shape, axis, layout=_coalesced())
        entries = load(half_gmem, _coalesced()).astype(jnp.float32)
        half_smem[...] = (entries * jnp.where(token < tokens, scales, 0.0)).astype(half_smem.dtype)


def _mma(total: jax.Array, a: jax.Array, b_smem: Ref, interpret: bool) -> jax.Array:
    """`total + a @ b`."""
    if interpret:
        return total + jnp.dot(a, b_smem[...], preferred_element_type=jnp.float32)
    b = plgpu.load(b_smem, layout=plgpu.Layout.MMA_RHS(a.dtype))
    left, sums = plgpu.Layout.MMA_LHS(a.dtype), plgpu.Layout.MMA_ACC(a.dtype)
    total = plgpu.mma(_relabel(total, _TILES, sums), _relabel(a, _TILES, left), b)
    return _relabel(total, sums, _TILES)


def _relabel(x: jax.Array, old: Layout, new: Layout) -> jax.Array:
    """The layouts of `mma` and `wgmma` are the same, but Mosaic has no cast between them."""
    result = plgpu.ShapeDtypeStruct(x.shape, x.dtype, layout=new)
    inline = plgpu.inline_mgpu(arg_types=(old,), return_type=result)
    return inline(lambda _, x: ptx.relabel(x, new.to_mgpu()))(x)
