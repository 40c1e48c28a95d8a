"""Causal attention of packed queries over their sequences' pages, on any GPU.

A thread block takes one tile of the packed queries, for one head. It visits each sequence that has
queries there, so sequences may start anywhere. Hopper has a faster kernel,
`specialised_attention`.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.attention import paged_attention, portable
from pallas_kernels.attention.pages import PAGE, Fp8Pages, PagedKV, flat
from pallas_kernels.attention.spec import AttentionSpec
from pallas_kernels.common.launch import Ref, launch, load, store, when
from pallas_kernels.common.tensor_cores import ROWS, full, iota


def limit(head_dim: int, group: int, dtype: jnp.dtype, is_fp8: bool = False) -> str | None:
    if dtype == jnp.float32:
        return "it takes bfloat16 and float16, since the tensor cores would round float32"
    return paged_attention.limit(head_dim, group, dtype, is_fp8)


class RaggedBatch(NamedTuple):
    """Where each sequence's queries lie in the packed run, and what they attend to."""

    start: jax.Array
    queries: jax.Array
    length: jax.Array  # of the whole sequence, including these queries
    page_table: jax.Array

    def in_tiles(self, tiles: int, rows: int) -> jax.Array:
        """`[tile, sequence]`: whether the sequence has queries in the tile."""
        top = jnp.arange(tiles, dtype=jnp.int32)[:, None] * rows
        start, count = self.start[None], self.queries[None]
        return (count > 0) & (start < top + rows) & (start + count > top)


def _body(
    index: jax.Array,
    head: jax.Array,
    q_gmem: Ref,
    sequences: RaggedBatch,
    visited_gmem: Ref,
    pages_gmem: Ref,
    sinks_gmem: Ref | None,
    out_gmem: Ref,
    page_smem: Ref,
    *,
    kv_heads: int,
    **options: Any,
) -> None:
    head_dim = jax.tree.leaves(page_smem)[0].shape[1]
    tile = q_gmem.shape[0] // ROWS - 1 - index  # later queries see more keys, so they go first
    top, kv_head = tile * ROWS, lax.div(head, jnp.int32(q_gmem.shape[1] // head_dim // kv_heads))
    place = pl.ds(top, ROWS), pl.ds(head * head_dim, head_dim)
    q, own_gmem = load(q_gmem.at[place], plgpu.Layout.WGMMA), out_gmem.at[place]
    store(own_gmem, full(q.shape, 0.0).astype(q.dtype))

    def visit(sequence: jax.Array) -> None:
        start = sequences.start[sequence] - top
        end = start + sequences.queries[sequence]
        # The position that the tile's first row has in this sequence, or would have if it belonged
        # to it.
        position = sequences.length[sequence] - end
        table_gmem = sequences.page_table.at[sequence]
        length = position + jnp.minimum(end, ROWS)
        kv_pages = PagedKV(pages_gmem, table_gmem, kv_head, kv_heads, length).clamped()
        kv_pages = kv_pages.in_window(length - position - jnp.maximum(start, 0), options["spec"])
        if kv_pages.skipped is not None:
            position -= kv_pages.skipped * PAGE
        softmax = portable.attend(
            kv_pages, jnp.int32(0), q, page_smem, position=position, **options
        ).with_sinks(None if sinks_gmem is None else sinks_gmem[head])
        row, others = iota(q.shape, 0), load(own_gmem, plgpu.Layout.WGMMA)
        is_own = (row >= start) & (row < end)
        store(own_gmem, jnp.where(is_own, softmax.result().astype(q.dtype), others))

    @pl.loop(visited_gmem[0][tile], visited_gmem[1][tile])
    def _(sequence: jax.Array) -> None:
        when(sequences.queries[sequence] > 0)(lambda: visit(sequence))


def first_and_stop(is_visited: jax.Array) -> tuple[jax.Array, jax.Array]:
    """For each tile, the first sequence with queries in it, and one past the last."""
    index = jnp.arange(count := is_visited.shape[1], dtype=jnp.int32)[None]
    first, last = jnp.where(is_visited, index, count), jnp.where(is_visited, index, -1)
    return first.min(axis=1), last.max(axis=1) + 1


def ragged_paged_attention(
    q: jax.Array,
    sequences: RaggedBatch,
    pages: jax.Array | Fp8Pages,
    sinks: jax.Array | None,
    *,
    spec: AttentionSpec,
    interpret: bool,
) -> jax.Array:
    """`q` is `[tokens, kv_heads, group, head_dim]`. A token of no sequence gives zeros."""
    tokens, kv_heads, group, head_dim = q.shape
    rows = jnp.pad(q.reshape(tokens, -1), ((0, -tokens % ROWS), (0, 0)))
    tiles, sinks = len(rows) // ROWS, None if sinks is None else sinks.ravel()
    out = launch(
        functools.partial(_body, kv_heads=kv_heads, spec=spec, interpret=interpret),
        name="ragged_paged_attention",
        grid=(tiles, kv_heads * group),
        out_type=jax.ShapeDtypeStruct(rows.shape, q.dtype),
        scratch=[portable.page_type(head_dim, q.dtype, is_fp8=isinstance(pages, Fp8Pages))],
        approx_math=True,
        infer_layouts=False,
        interpret=interpret,
    )(rows, sequences, first_and_stop(sequences.in_tiles(tiles, ROWS)), flat(pages), sinks)
    return out[:tokens].reshape(q.shape)
