"""Decode attention that reads a shared prefix once for several of the rows that share it.

A tile has 64 rows, and one sequence's queries fill only a few. So a thread block can take several
sequences in the time of one, for as long as their pages are the same. Cascade attention saves the
same reads, but takes a launch for the prefix and another to merge, which changes the rounding.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.attention.bundles import EVERY_ROW, Bundles, find_bundles, most_rows
from pallas_kernels.attention.paged_attention import decode_scratch
from pallas_kernels.attention.pages import PagePipeline, flat, suits_pipeline
from pallas_kernels.attention.spec import AttentionSpec
from pallas_kernels.common.launch import Ref, at_row, launch, load, store, when
from pallas_kernels.common.tensor_cores import FEWEST_COLUMNS, ROWS, iota


def can_bundle(q_shape: tuple[int, ...], dtype: jnp.dtype) -> bool:
    return suits_pipeline(q_shape[-1]) and dtype != jnp.float32 and most_rows(*q_shape[:3]) > 1


class _BundleKV(NamedTuple):
    """A bundle's `Pages`."""

    pages_gmem: Ref
    bundle: Bundles
    kv_head: jax.Array
    kv_heads: int

    @property
    def num_pages(self) -> jax.Array:
        return self.bundle.num_pages

    def page(self, index: jax.Array) -> Ref:
        page = self.bundle.pages[jnp.minimum(index, self.bundle.pages.shape[0] - 1)]
        return self.pages_gmem.at[page * self.kv_heads + self.kv_head]

    def tokens(self, index: jax.Array) -> jax.Array:
        return self.bundle.tokens[index]


def _body(
    sequence: jax.Array,
    kv_head: jax.Array,
    q_gmem: Ref,
    bundles_gmem: Bundles,
    pages_gmem: Ref,
    out_gmem: Ref,
    rows_smem: Ref,
    q_smem: Ref,
    q_barrier: Ref,
    pipeline: PagePipeline,
    **options: Any,
) -> None:
    """A thread block takes a bundle of sequences, for one KV head. Their queries share a tile.

    Each query meets the same pages in the same order as it would alone, so its result is the same.
    """
    bundle, (_, kv_heads, group, _) = at_row(bundles_gmem, sequence), q_gmem.shape
    pages, zero = _BundleKV(pages_gmem, bundle, kv_head, kv_heads), jnp.int32(0)
    # Each row's index. Mosaic has no iota in the layout of one value for each row.
    query = iota((ROWS, FEWEST_COLUMNS), 0).max(axis=1)

    def load_queries(member: jax.Array, row: jax.Array) -> None:
        to_smem = rows_smem.at[pl.ds(member * group, group)]
        plgpu.copy_gmem_to_smem(q_gmem.at[row, kv_head], to_smem, q_barrier.at[member])

    def store_results(member: jax.Array, row: jax.Array) -> None:
        from_smem = rows_smem.at[pl.ds(member * group, group)]
        plgpu.copy_smem_to_gmem(from_smem, out_gmem.at[row, kv_head])

    def for_each_row(copy: Callable[[jax.Array, jax.Array], None]) -> None:
        copy(zero, sequence)  # the first row is this block's own, and needs no look-up
        pl.loop(zero + 1, bundle.size)(lambda member: copy(member, bundle.rows[member]))

    def readers(index: jax.Array) -> jax.Array:
        member = bundle.readers[index]
        start = jnp.where(member == EVERY_ROW, zero, member * group)
        stop = jnp.where(member == EVERY_ROW, zero + ROWS, start + group)
        return ((query >= start) & (query < stop)).astype(jnp.int32)

    @when(bundle.size > 0)
    def attend() -> None:
        for_each_row(load_queries)
        pipeline.start(pages, zero)
        pl.loop(zero, bundle.size)(lambda member: plgpu.barrier_wait(q_barrier.at[member]))
        q_smem[...] = load(rows_smem, plgpu.Layout.WGMMA)
        plgpu.commit_smem()
        softmax = pipeline.attend(pages, zero, q_smem, readers=readers, **options)
        store(rows_smem, softmax.result().astype(rows_smem.dtype))
        plgpu.commit_smem()
        for_each_row(store_results)
        plgpu.wait_smem_to_gmem(0)


def bundled_attention(
    q: jax.Array,
    page_table: jax.Array,
    seq_lens: jax.Array,
    pages: jax.Array,
    *,
    spec: AttentionSpec,
    interpret: bool,
) -> jax.Array:
    """As `paged_attention`, in 16 bits."""
    batch, kv_heads, group, head_dim = q.shape
    most = most_rows(batch, kv_heads, group)
    bundles = find_bundles(page_table, seq_lens, kv_heads, most)
    return launch(
        functools.partial(_body, spec=spec, interpret=interpret),
        name="bundled_attention",
        grid=(batch, kv_heads),
        out_type=jax.ShapeDtypeStruct(q.shape, q.dtype),
        scratch=decode_scratch(head_dim, q.dtype, (most,)),
        approx_math=True,
        infer_layouts=False,
        interpret=interpret,
    )(q, bundles._replace(pages=jnp.clip(bundles.pages, 0, len(pages) - 1)), flat(pages))
