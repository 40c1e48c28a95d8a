"""Causal attention of packed queries over their sequences' pages.

A thread block takes one tile of the packed queries, for one head. It visits each sequence that has
queries there, so sequences may start anywhere and every result is written once.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.attention import paged_attention
from pallas_kernels.attention.pages import (
    PAGE,
    ROWS,
    Causal,
    PagedKV,
    PagePipeline,
    flat,
    full,
    iota,
)
from pallas_kernels.attention.spec import AttentionSpec
from pallas_kernels.common.launch import Ref, launch, swizzled, when


def limit(head_dim: int, group: int, dtype: jnp.dtype) -> str | None:
    if dtype == jnp.float32:
        return "it takes bfloat16 and float16, since the tensor cores would round float32"
    return paged_attention.limit(head_dim, group)


class RaggedBatch(NamedTuple):
    """Where each sequence's queries lie in the packed run, and what they attend to."""

    start: jax.Array
    queries: jax.Array
    length: jax.Array  # of the whole sequence, including these queries
    page_table: jax.Array


def _body(
    index: jax.Array,
    head: jax.Array,
    q_gmem: Ref,
    sequences: RaggedBatch,
    visited_gmem: Ref,
    pages_gmem: Ref,
    out_gmem: Ref,
    q_smem: Ref,
    out_smem: Ref,
    q_barrier: Ref,
    pipeline: PagePipeline,
    *,
    kv_heads: int,
    **options: Any,
) -> None:
    head_dim = q_smem.shape[1]
    tile = q_gmem.shape[0] // ROWS - 1 - index  # later queries see more keys, so they go first
    top, kv_head = tile * ROWS, lax.div(head, jnp.int32(q_gmem.shape[1] // head_dim // kv_heads))
    place = pl.ds(top, ROWS), pl.ds(head * head_dim, head_dim)
    plgpu.copy_gmem_to_smem(q_gmem.at[place], q_smem, q_barrier)
    out_smem[...] = full(out_smem.shape, 0.0).astype(out_smem.dtype)
    plgpu.barrier_wait(q_barrier)

    def visit(sequence: jax.Array) -> None:
        start = sequences.start[sequence] - top
        end = start + sequences.queries[sequence]
        # The position that the tile's first row has in this sequence, or would have if it belonged
        # to it.
        position = sequences.length[sequence] - end
        table_gmem = sequences.page_table.at[sequence]
        length = position + jnp.minimum(end, ROWS)
        kv_pages = PagedKV(pages_gmem, table_gmem, kv_head, kv_heads, length).clamped()
        pipeline.start(kv_pages, jnp.int32(0))
        causal = Causal(
            iota((ROWS, PAGE), 0) + (position + 1), position + jnp.maximum(start, 0) + 1
        )
        softmax = pipeline.attend(kv_pages, jnp.int32(0), q_smem, causal=causal, **options)
        row, result = iota(out_smem.shape, 0), softmax.result().astype(out_smem.dtype)
        out_smem[...] = jnp.where((row >= start) & (row < end), result, out_smem[...])

    @pl.loop(visited_gmem[0, tile], visited_gmem[1, tile])
    def _(sequence: jax.Array) -> None:
        when(sequences.queries[sequence] > 0)(lambda: visit(sequence))

    plgpu.commit_smem()
    plgpu.copy_smem_to_gmem(out_smem, out_gmem.at[place])
    plgpu.wait_smem_to_gmem(0)


def _visited(sequences: RaggedBatch, tiles: int) -> jax.Array:
    """For each tile, the first sequence with queries in it, and one past the last."""
    top = jnp.arange(tiles, dtype=jnp.int32)[:, None] * ROWS
    start, count = sequences.start[None], sequences.queries[None]
    inside = (count > 0) & (start < top + ROWS) & (start + count > top)
    index = jnp.arange(count.size, dtype=jnp.int32)[None]
    first, last = jnp.where(inside, index, count.size), jnp.where(inside, index, -1)
    return jnp.stack([first.min(axis=1), last.max(axis=1) + 1])


def ragged_paged_attention(
    q: jax.Array, sequences: RaggedBatch, pages: jax.Array, *, spec: AttentionSpec, interpret: bool
) -> jax.Array:
    """`q` is `[tokens, kv_heads, group, head_dim]`. A token of no sequence gives zeros."""
    tokens, kv_heads, group, head_dim = q.shape
    rows = jnp.pad(q.reshape(tokens, -1), ((0, -tokens % ROWS), (0, 0)))
    tiles, queries_smem = len(rows) // ROWS, swizzled((ROWS, head_dim), q.dtype)
    out = launch(
        functools.partial(_body, kv_heads=kv_heads, spec=spec, interpret=interpret),
        name="ragged_paged_attention",
        grid=(tiles, kv_heads * group),
        out_type=jax.ShapeDtypeStruct(rows.shape, q.dtype),
        scratch=[
            queries_smem,
            queries_smem,
            plgpu.Barrier(),
            PagePipeline.types(head_dim, q.dtype),
        ],
        approx_math=True,
        infer_layouts=False,
        interpret=interpret,
    )(rows, sequences, _visited(sequences, tiles), flat(pages))
    return out[:tokens].reshape(q.shape)
