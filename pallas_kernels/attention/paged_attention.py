"""Decode attention: each sequence has one query token, which attends to its paged KV cache.

16-bit caches use the tensor cores. Those would round float32 to a 10-bit mantissa, so float32
caches have a second kernel body that uses ordinary arithmetic.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.attention import portable, transposed
from pallas_kernels.attention.pages import (
    HEAD_DIMS,
    KEYS,
    LARGEST_SMALL_HEAD,
    LOWEST,
    PAGE,
    VALUES,
    Fp8Pages,
    PagedKV,
    PagePipeline,
    SinkReader,
    flat,
    suits_pipeline,
)
from pallas_kernels.attention.spec import AttentionSpec
from pallas_kernels.common.chip import Chip
from pallas_kernels.common.launch import (
    THREADS,
    Layout,
    Ref,
    at_row,
    ceil_div,
    cond,
    launch,
    load,
    pad_rows,
    store,
    swizzled,
)
from pallas_kernels.common.tensor_cores import ROWS, across, full, iota
from pallas_kernels.common.tile import Matrix, Tile

# It takes this many thread blocks to fill the GPU. If batch * kv_heads is less, each sequence is
# split into parts that run in parallel, as in Flash-Decoding.
BLOCKS = 512
FULL_WIDTH = 128 * 128  # but with 128 heads of this size, one part each keeps the memory busy
MANY_PAGES = 128  # with more, a batch with one live row needs the blocks of its idle ones too
FEWEST_PARTS, MOST_PARTS = 3, 32  # two parts gain less than it costs to merge them
FEWEST_PAGES = 2  # in a part


def limit(head_dim: int, group: int, dtype: jnp.dtype, is_fp8: bool = False) -> str | None:
    """`dtype` is that of the queries, and `is_fp8` is about the pages."""
    if head_dim not in HEAD_DIMS:
        return f"it takes head sizes {HEAD_DIMS}, not {head_dim}"
    if group > ROWS:
        return f"it takes up to {ROWS} queries a KV head, not {group}"
    if is_fp8 and head_dim > portable.LARGEST_HEAD:
        return f"it takes FP8 pages with heads of up to {portable.LARGEST_HEAD}, not {head_dim}"
    if (is_fp8 or head_dim > portable.LARGEST_HEAD) and not _can_transpose(group, dtype):
        return (
            "FP8 pages and heads of 512 need an H100 or H200, bfloat16 or float16, and at most "
            f"{transposed.MOST_QUERIES} queries a KV head"
        )
    return None


def _can_transpose(group: int, dtype: jnp.dtype) -> bool:
    return group <= transposed.MOST_QUERIES and dtype != jnp.float32 and Chip.current().is_hopper


def decode_scratch(head_dim: int, dtype: jnp.dtype, q_barriers: tuple[int, ...] = ()) -> list[Any]:
    """Queries unswizzled and swizzled, their barriers in this shape, and the pages' pipeline."""
    return [
        plgpu.SMEM((ROWS, head_dim), dtype),
        swizzled((ROWS, head_dim), dtype),
        plgpu.Barrier(num_barriers=q_barriers),
        PagePipeline.types(head_dim, dtype),
    ]


def _count_parts(heads: int, head_dim: int, pages: int, is_fp8: bool) -> int:
    """For so many KV heads in the whole batch, and a page table of this width."""
    shrinkage = 2 if is_fp8 else 1  # a thread block then has half as many bytes in flight
    if heads * min(head_dim // shrinkage, LARGEST_SMALL_HEAD) >= FULL_WIDTH:
        return 1
    blocks = BLOCKS if pages * shrinkage <= MANY_PAGES else 2 * BLOCKS
    parts = min(blocks // heads, pages // FEWEST_PAGES, MOST_PARTS)
    return parts if parts >= FEWEST_PARTS else 1


def _paged_kv(
    sequence: jax.Array, kv_head: jax.Array, inputs_gmem: Ref, spec: AttentionSpec
) -> PagedKV:
    q_gmem, table_gmem, lengths_gmem, pages_gmem, _ = inputs_gmem
    table_gmem, length = table_gmem.at[sequence], lengths_gmem[sequence]
    return (
        PagedKV(pages_gmem, table_gmem, kv_head, q_gmem.shape[1], length)
        .clamped()
        .in_window(1, spec)
    )


def _tensor_core_body(
    sequence: jax.Array,
    part: jax.Array,
    kv_head: jax.Array,
    inputs_gmem: Ref,
    outs_gmem: Ref,
    *scratch: Any,
    attend: Callable[..., None],
    **options: Any,
) -> None:
    """A thread block takes one part of one sequence, for one KV head and its query heads."""
    kv_pages = _paged_kv(sequence, kv_head, inputs_gmem, options["spec"])
    parts, sinks_gmem = outs_gmem[0].shape[2], inputs_gmem[-1]
    share = jnp.maximum(ceil_div(kv_pages.length, parts * PAGE), FEWEST_PAGES)
    first = part * share
    end = jnp.clip(kv_pages.length, first * PAGE, (first + share) * PAGE)
    q_gmem = inputs_gmem[0].at[sequence, kv_head]
    own_gmem = [out_gmem.at[sequence, kv_head, part] for out_gmem in outs_gmem]

    def read_sinks(count: int, layout: Layout) -> jax.Array | None:
        """They count in the first part alone."""
        if sinks_gmem is None:
            return None
        return load(sinks_gmem.at[kv_head, :count], layout) + jnp.where(part == 0, 0.0, -jnp.inf)

    options["sinks"] = read_sinks
    cond(
        end > first * PAGE,
        lambda: attend(kv_pages._replace(length=end), first, q_gmem, own_gmem, *scratch, **options),
        lambda: _write_empty(own_gmem, options["interpret"]),
    )


def _write_empty(outs_gmem: list[Ref], interpret: bool) -> None:
    """A small batch is mostly idle rows and parts, so their blocks have to end quickly."""
    out_gmem, *log_mass_gmem = outs_gmem
    pl.loop(0, out_gmem.shape[0])(lambda query: Tile(interpret).clear(out_gmem.at[query], 0))
    for ref in log_mass_gmem:
        store(ref, full((ROWS,), LOWEST))


def _attend_on_hopper(
    kv_pages: PagedKV,
    first: jax.Array,
    q_gmem: Ref,
    outs_gmem: list[Ref],
    rows_smem: Ref,
    q_smem: Ref,
    q_barrier: Ref,
    pipeline: PagePipeline,
    sinks: SinkReader,
    **options: Any,
) -> None:
    """The results are the output and, if the sequence has other parts, its softmax's log mass."""
    group = q_gmem.shape[0]
    # A swizzled buffer can only be copied eight rows at a time. To allow any number of query heads,
    # queries and results pass through an unswizzled buffer.
    plgpu.copy_gmem_to_smem(q_gmem, rows_smem.at[:group], q_barrier)
    pipeline.start(kv_pages, first)
    plgpu.barrier_wait(q_barrier)
    q_smem[...] = load(rows_smem, plgpu.Layout.WGMMA)
    plgpu.commit_smem()
    softmax = pipeline.attend(kv_pages, first, q_smem, oldest=kv_pages.oldest, **options)
    softmax = softmax.with_sinks(sinks(ROWS, plgpu.Layout.WGMMA.reduce(1)))

    def write(out_smem: Ref) -> None:
        store(out_smem, softmax.result().astype(out_smem.dtype))
        plgpu.commit_smem()
        plgpu.copy_smem_to_gmem(out_smem.at[:group], outs_gmem[0])
        plgpu.wait_smem_to_gmem(0)

    if len(outs_gmem) == 1:
        return write(rows_smem)
    store(outs_gmem[1], softmax.log_mass)
    pl.run_scoped(write, plgpu.SMEM(rows_smem.shape, jnp.float32))


def _attend_portably(
    kv_pages: PagedKV,
    first: jax.Array,
    q_gmem: Ref,
    outs_gmem: list[Ref],
    page_smem: Ref,
    sinks: SinkReader,
    **options: Any,
) -> None:
    tile = Matrix(options["interpret"], ROWS, columns=q_gmem.shape[1])
    out_gmem, *log_mass_gmem = outs_gmem
    softmax = portable.attend(kv_pages, first, tile.read(q_gmem), page_smem, **options)
    softmax = softmax.with_sinks(sinks(ROWS, plgpu.Layout.WGMMA.reduce(1)))
    tile.write(out_gmem, softmax.result().astype(out_gmem.dtype))
    for ref in log_mass_gmem:
        store(ref, softmax.log_mass)


def _join(outs: jax.Array, log_masses: jax.Array, dtype: jnp.dtype, interpret: bool) -> jax.Array:
    """Merge the parts, weighted by their softmax denominators. XLA would take three launches."""
    batch, kv_heads, parts, group, head_dim = outs.shape
    heads, tile = batch * kv_heads, Tile(interpret, parts)

    def body(head: jax.Array, query: jax.Array, inputs_gmem: Ref, out_gmem: Ref) -> None:
        (outs_gmem, masses_gmem), lanes = at_row(inputs_gmem, head), tile.of(None)
        log_mass = tile.gather(masses_gmem, tile.row() * ROWS + query, 0)
        places = (tile.row() * group + query) * head_dim + tile.column()
        starts = range(0, head_dim, THREADS)
        outs = [tile.gather(outs_gmem, places + start, 0) for start in starts]
        weights = jnp.exp2(log_mass - tile.unfold(tile.fold(jnp.max, log_mass)))
        for start, out in zip(starts, outs, strict=True):
            mean = tile.fold(jnp.sum, out * weights) / tile.fold(jnp.sum, weights)
            lanes.scatter(out_gmem.at[head, query], lanes.places() + start, mean.astype(dtype))

    return launch(
        body,
        name="join_attention",
        grid=(heads, group),
        out_type=jax.ShapeDtypeStruct((heads, group, head_dim), dtype),
        approx_math=True,
        infer_layouts=False,
        interpret=interpret,
    )((outs.reshape(heads, -1), log_masses.reshape(heads, -1)))


def _tanh(x: jax.Array) -> jax.Array:
    """The GPU's own has only 11 bits."""
    return 1 - 2 / (jnp.exp(2 * x) + 1)


def _float32_body(
    sequence: jax.Array,
    kv_head: jax.Array,
    member: jax.Array,
    inputs_gmem: Ref,
    out_gmem: Ref,
    *,
    spec: AttentionSpec,
) -> None:
    """A thread block takes one query. It keeps an online softmax for each offset in a page."""
    kv_pages, head_dim = _paged_kv(sequence, kv_head, inputs_gmem, spec), out_gmem.shape[-1]
    layout, shape = plgpu.Layout.WGMMA, (PAGE, head_dim)
    q = load(inputs_gmem[0].at[sequence, kv_head, member], layout.reduce(0)) * spec.scale
    q = plgpu.layout_cast(lax.broadcast_in_dim(q, shape, (1,)), layout)

    def attend(index: jax.Array, carry: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        out, peak, mass = carry
        keys, values = (load(kv_pages.page(index).at[part], layout) for part in (KEYS, VALUES))
        live = iota(shape, 0) < kv_pages.tokens(index)
        if kv_pages.oldest is not None:
            live &= iota(shape, 0) >= kv_pages.oldest - index * PAGE
        scores = jnp.where(live, keys * q, -jnp.inf).sum(axis=1)
        if cap := spec.logits_soft_cap:
            scores = jnp.where(scores == -jnp.inf, scores, cap * _tanh(scores / cap))
        new_peak = jnp.maximum(peak, scores)
        weights, decay = jnp.exp(scores - new_peak), jnp.exp(peak - new_peak)
        weighted = jnp.where(live, values, 0.0) * across(weights, head_dim)
        return out * across(decay, head_dim) + weighted, new_peak, mass * decay + weights

    start = full(shape, 0.0), full((PAGE,), LOWEST), full((PAGE,), 0.0)
    out, peak, mass = lax.fori_loop(jnp.int32(0), kv_pages.num_pages, attend, start)
    decay = jnp.exp(peak - peak.max())
    total = jnp.where(kv_pages.length > 0, (mass * decay).sum(), 1.0)
    if (sinks_gmem := inputs_gmem[-1]) is not None:
        total += jnp.exp(sinks_gmem[kv_head, member] - peak.max())
    out_gmem[sequence, kv_head, member] = (out * across(decay, head_dim)).sum(axis=0) / total


def paged_attention(
    q: jax.Array,
    page_table: jax.Array,
    seq_lens: jax.Array,
    pages: jax.Array | Fp8Pages,
    sinks: jax.Array | None,
    *,
    spec: AttentionSpec,
    interpret: bool,
) -> jax.Array:
    """`q` is `[batch, kv_heads, group, head_dim]`, `pages` `[n, kv_heads, 2, PAGE, head_dim]`."""
    (batch, kv_heads, group, head_dim), typed = q.shape, jax.ShapeDtypeStruct
    inputs = q, page_table, seq_lens, flat(pages), None if sinks is None else pad_rows(sinks, ROWS)
    kernel = functools.partial(
        launch, name="paged_attention", approx_math=True, interpret=interpret
    )
    if q.dtype == jnp.float32:
        body = functools.partial(_float32_body, spec=spec)
        return kernel(body, grid=q.shape[:3], out_type=typed(q.shape, q.dtype))(inputs)

    most_pages = page_table.shape[1]
    if spec.sliding_window:
        most_pages = min(most_pages, spec.sliding_window // PAGE + 2)
    parts = _count_parts(batch * kv_heads, head_dim, most_pages, isinstance(pages, Fp8Pages))
    each = batch, kv_heads, parts
    outs = [typed((*each, group, head_dim), q.dtype)]
    if parts > 1:
        outs = [typed(outs[0].shape, jnp.float32), typed((*each, ROWS), jnp.float32)]
    attend: Callable[..., None] = _attend_portably
    scratch = [portable.page_type(head_dim, q.dtype)]
    if suits_pipeline(head_dim) and not isinstance(pages, Fp8Pages):
        attend, scratch = _attend_on_hopper, decode_scratch(head_dim, q.dtype)
    elif _can_transpose(group, q.dtype):
        attend, scratch = (
            transposed.attend,
            [transposed.Scratch.types(group, head_dim, pages.dtype)],
        )
    (results,) = kernel(
        functools.partial(_tensor_core_body, attend=attend, spec=spec, interpret=interpret),
        grid=(batch, each[2], kv_heads),
        out_type=[outs],
        scratch=scratch,
        infer_layouts=False,
    )(inputs)
    out = _join(results[0], results[1], q.dtype, interpret) if parts > 1 else results[0]
    return out.reshape(q.shape)
