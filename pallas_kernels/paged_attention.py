"""Attention of one query token a sequence over its pages of keys and values.

16-bit caches go through the tensor cores. Those round float32 to 10 bits, so float32 caches get
a second body in plain arithmetic.
"""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.launch import Ref, launch, load

HEAD_DIMS = (64, 128)
PAGE = 64
ROWS = 64  # of a tensor-core product; one KV head's queries fill the first few
STAGES = 2  # pages in flight

_KEYS, _VALUES = slice(0, PAGE), slice(PAGE, 2 * PAGE)
_LOWEST = float(jnp.finfo(jnp.float32).min)


def limit(head_dim: int, group: int) -> str | None:
    if head_dim not in HEAD_DIMS:
        return f"it takes head sizes {HEAD_DIMS}, not {head_dim}"
    if group > ROWS:
        return f"it takes up to {ROWS} queries a KV head, not {group}"
    return None


def _live(length: jax.Array, table_gmem: Ref) -> tuple[jax.Array, jax.Array]:
    """How many tokens and pages of a sequence there are to read."""
    length = jnp.clip(length, 0, table_gmem.shape[-1] * PAGE)
    return length, lax.div(length + (PAGE - 1), jnp.int32(PAGE))


def _page(pages_gmem: Ref, page: jax.Array, kv_head: jax.Array, kv_heads: int) -> Ref:
    """One head's keys, then its values, in one page."""
    return pages_gmem.at[
        jnp.clip(page, 0, pages_gmem.shape[0] // kv_heads - 1) * kv_heads + kv_head
    ]


def _full(shape: tuple[int, ...], value: float) -> jax.Array:
    """A float32 tile, or with one dimension, a value for each of a tile's rows."""
    layout = plgpu.Layout.WGMMA if len(shape) == 2 else plgpu.Layout.WGMMA.reduce(1)
    return plgpu.layout_cast(jnp.full(shape, value, jnp.float32), layout)


def _iota(shape: tuple[int, int], axis: int) -> jax.Array:
    return plgpu.broadcasted_iota(jnp.int32, shape, axis, layout=plgpu.Layout.WGMMA)


def _across(per_row: jax.Array, width: int) -> jax.Array:
    return lax.broadcast_in_dim(per_row, (len(per_row), width), (0,))


def _matmul(a_smem: Ref, b_smem: Ref) -> jax.Array:
    def multiply(accumulator: Ref) -> jax.Array:
        plgpu.wgmma(accumulator, a_smem, b_smem)
        return accumulator[...]

    return pl.run_scoped(multiply, plgpu.ACC((ROWS, b_smem.shape[1]), jnp.float32))


def _tensor_core_body(
    sequence: jax.Array,
    kv_head: jax.Array,
    q_gmem: Ref,
    table_gmem: Ref,
    lengths_gmem: Ref,
    pages_gmem: Ref,
    out_gmem: Ref,
    rows_smem: Ref,
    q_smem: Ref,
    weights_smem: Ref,
    kv_smem: Ref,
    q_barrier: Ref,
    kv_barriers: Ref,
    *,
    scale: float,
) -> None:
    """A block takes one KV head of one sequence, with all the queries that share it."""
    group, head_dim = q_gmem.shape[-2:]
    length, pages = _live(lengths_gmem[sequence], table_gmem)

    def fetch(index: jax.Array | int, stage: jax.Array | int) -> None:
        @pl.when(index < pages)
        def _() -> None:
            page_gmem = _page(pages_gmem, table_gmem[sequence, index], kv_head, q_gmem.shape[1])
            plgpu.copy_gmem_to_smem(page_gmem, kv_smem.at[stage], kv_barriers.at[stage])

    # A swizzled tile can only be copied eight rows at a time. To take any number of queries,
    # they come in, and the results go out, through a plain one.
    plgpu.copy_gmem_to_smem(q_gmem.at[sequence, kv_head], rows_smem.at[:group], q_barrier)
    for stage in range(min(STAGES, table_gmem.shape[-1])):
        fetch(stage, stage)
    plgpu.barrier_wait(q_barrier)
    q_smem[...] = load(rows_smem, plgpu.Layout.WGMMA)
    plgpu.commit_smem()

    def attend(index: jax.Array, carry: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        out, peak, mass = carry
        stage, live = lax.rem(index, jnp.int32(STAGES)), length - index * PAGE
        keys_smem, values_smem = kv_smem.at[stage, _KEYS], kv_smem.at[stage, _VALUES]
        plgpu.barrier_wait(kv_barriers.at[stage])

        scores = _matmul(q_smem, keys_smem.transpose((1, 0))) * (scale * math.log2(math.e))
        scores = jnp.where(_iota((ROWS, PAGE), 1) < live, scores, -jnp.inf)
        new_peak = jnp.maximum(peak, scores.max(axis=1))
        weights = jnp.exp2(scores - _across(new_peak, PAGE))
        weights_smem[...] = weights.astype(weights_smem.dtype)

        @pl.when(live < PAGE)
        def _() -> None:
            # A weight of zero would not cancel a NaN left by the page's last owner.
            values = values_smem[...]
            values_smem[...] = jnp.where(_iota(values.shape, 0) < live, values, 0)

        plgpu.commit_smem()
        decay = jnp.exp2(peak - new_peak)
        out = out * _across(decay, head_dim) + _matmul(weights_smem, values_smem)
        fetch(index + STAGES, stage)
        return out, new_peak, mass * decay + weights.sum(axis=1)

    start = _full((ROWS, head_dim), 0), _full((ROWS,), _LOWEST), _full((ROWS,), 0)
    out, _, mass = lax.fori_loop(jnp.int32(0), pages, attend, start)
    out = out * _across(1 / jnp.where(mass == 0, 1.0, mass), head_dim)
    rows_smem[...] = out.astype(rows_smem.dtype)
    plgpu.commit_smem()
    plgpu.copy_smem_to_gmem(rows_smem.at[:group], out_gmem.at[sequence, kv_head])
    plgpu.wait_smem_to_gmem(0)


def _float32_body(
    sequence: jax.Array,
    kv_head: jax.Array,
    member: jax.Array,
    q_gmem: Ref,
    table_gmem: Ref,
    lengths_gmem: Ref,
    pages_gmem: Ref,
    out_gmem: Ref,
    *,
    scale: float,
) -> None:
    """A block takes one query. Each slot of a page has its own running softmax until the end."""
    head_dim = q_gmem.shape[-1]
    layout, shape = plgpu.Layout.WGMMA, (PAGE, head_dim)
    length, pages = _live(lengths_gmem[sequence], table_gmem)
    q = load(q_gmem.at[sequence, kv_head, member], layout.reduce(0)) * scale
    q = plgpu.layout_cast(lax.broadcast_in_dim(q, shape, (1,)), layout)

    def attend(index: jax.Array, carry: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        out, peak, mass = carry
        page_gmem = _page(pages_gmem, table_gmem[sequence, index], kv_head, q_gmem.shape[1])
        keys, values = (load(page_gmem.at[part], layout) for part in (_KEYS, _VALUES))
        live = _iota(shape, 0) < length - index * PAGE
        scores = jnp.where(live, keys * q, -jnp.inf).sum(axis=1)
        new_peak = jnp.maximum(peak, scores)
        weights, decay = jnp.exp(scores - new_peak), jnp.exp(peak - new_peak)
        weighted = jnp.where(live, values, 0.0) * _across(weights, head_dim)
        return out * _across(decay, head_dim) + weighted, new_peak, mass * decay + weights

    start = _full(shape, 0), _full((PAGE,), _LOWEST), _full((PAGE,), 0)
    out, peak, mass = lax.fori_loop(jnp.int32(0), pages, attend, start)
    decay = jnp.exp(peak - peak.max())
    total = jnp.where(length > 0, (mass * decay).sum(), 1.0)
    out_gmem[sequence, kv_head, member] = (out * _across(decay, head_dim)).sum(axis=0) / total


def paged_attention(
    q: jax.Array,
    page_table: jax.Array,
    seq_lens: jax.Array,
    pages: jax.Array,
    *,
    scale: float,
    interpret: bool,
) -> jax.Array:
    """`q` is `[batch, kv_heads, group, head_dim]`, `pages` `[n, kv_heads, 2, PAGE, head_dim]`."""
    head_dim = q.shape[-1]
    body: Any = _float32_body
    grid, scratch = q.shape[:3], []
    if q.dtype != jnp.float32:
        swizzled = (plgpu.TilingTransform((8, 64)), plgpu.SwizzleTransform(128))  # type: ignore[abstract]
        body, grid = _tensor_core_body, q.shape[:2]
        scratch = [
            plgpu.SMEM((ROWS, head_dim), q.dtype),
            plgpu.SMEM((ROWS, head_dim), q.dtype, transforms=swizzled),
            plgpu.SMEM((ROWS, PAGE), q.dtype, transforms=swizzled),
            plgpu.SMEM((STAGES, 2 * PAGE, head_dim), q.dtype, transforms=swizzled),
            plgpu.Barrier(),
            plgpu.Barrier(num_barriers=STAGES),
        ]
    # An asynchronous copy addresses at most five axes, and tiling adds two.
    flat_pages = pages.reshape(-1, 2 * PAGE, head_dim)
    return launch(
        functools.partial(body, scale=scale),
        name="paged_attention",
        grid=grid,
        out_type=jax.ShapeDtypeStruct(q.shape, q.dtype),
        scratch=scratch,
        approx_math=True,
        interpret=interpret,
    )(q, page_table, seq_lens, flat_pages)
