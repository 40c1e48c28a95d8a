"""Which rows of a decode step start with the same pages, so that those can be read once.

This is plain jnp. It depends only on the page table, so XLA computes it once for all the layers.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from pallas_kernels.attention.pages import PAGE
from pallas_kernels.common.tensor_cores import ROWS

MOST_ROWS = 8  # in a bundle
# Larger bundles read less, but make fewer thread blocks. The GPU needs about this many. It is
# half of `paged_attention.BLOCKS`, so a batch that can be bundled is never split into parts there,
# and the two kernels round alike.
FEWEST_BLOCKS = 256
MOST_OWN_PAGES = 4  # for each shared page, or a bundle would save too little
PAGES_COMPARED = 128  # to pair rows up. What a pair shares is then counted in full.

_TABLES_IN_A_LIST = 2  # a bundle's list of pages is this many times as long as a row's table
EVERY_ROW = -1


class Bundles(NamedTuple):
    """Sets of rows with a common prefix. Every row is in one, if only by itself.

    Index `i` describes the bundle that starts with row `i`, and has counts of 0 if there is none.
    If rows 2 and 5 have the pages [7, 8] and [7, 9], then index 2 has `rows` [2, 5], `pages`
    [7, 8, 9] and `readers` [EVERY_ROW, 0, 1].
    """

    size: jax.Array  # [batch]
    rows: jax.Array  # [batch, most_rows]
    num_pages: jax.Array  # [batch]
    pages: jax.Array  # [batch, entries]
    tokens: jax.Array  # [batch, entries]: in the page, or more than it holds if it is full
    readers: jax.Array  # [batch, entries]: an index into `rows`, or `EVERY_ROW`


def most_rows(batch: int, kv_heads: int, group: int) -> int:
    """The largest bundle for these shapes. All its queries have to fit into one tile."""
    return max(min(MOST_ROWS, ROWS // group, batch * kv_heads // FEWEST_BLOCKS), 1)


def find_bundles(page_table: jax.Array, seq_lens: jax.Array, kv_heads: int, most: int) -> Bundles:
    """Group the rows by their longest shared prefix, and cut each group into bundles.

    So only that prefix counts. A shorter one that several groups share is read once in each bundle.
    """
    seq_lens = jnp.clip(seq_lens, 0, page_table.shape[1] * PAGE)
    row, pages = _range(len(seq_lens)), (seq_lens + PAGE - 1) // PAGE
    first, shared = _longest_shared_prefix(page_table, seq_lens // PAGE)
    is_sibling = (first[:, None] == first[None]) & (shared[:, None] == shared[None])
    rank, siblings = _sum(is_sibling & (row[None] < row[:, None])), _sum(is_sibling)
    longest = jnp.where(is_sibling, pages[None], 0).max(axis=1, initial=1)

    # One thread block reads its bundle's pages in turn, and must not hold up the others. So a
    # bundle gets only as many of these rows as make one block's even share of the batch's pages.
    pages_per_block = _sum(pages) * kv_heads // FEWEST_BLOCKS
    balanced = (pages_per_block + longest // 2) // longest
    own = jnp.maximum(longest - shared, 1)
    fit_in_list = (_TABLES_IN_A_LIST * page_table.shape[1] - shared) // own
    is_worthwhile = own <= MOST_OWN_PAGES * shared
    per_bundle = jnp.where(is_worthwhile, jnp.clip(jnp.minimum(balanced, fit_in_list), 1, most), 1)
    size = jnp.where(rank % per_bundle == 0, jnp.minimum(per_bundle, siblings - rank), 0)

    wanted = rank[:, None] + _range(most)[None]
    is_member = is_sibling[:, None] & (rank[None, None] == wanted[:, :, None])
    rows = jnp.where(is_member, row[None, None], 0).max(axis=2)
    return _with_pages(size, rows, shared, page_table, seq_lens)


def _with_pages(
    size: jax.Array, rows: jax.Array, shared: jax.Array, table: jax.Array, seq_lens: jax.Array
) -> Bundles:
    member, entry = _range(rows.shape[1]), _range(_TABLES_IN_A_LIST * table.shape[1])[None]
    lengths, shared = seq_lens[rows], shared[:, None]
    own = jnp.where(member[None] < size[:, None], (lengths + PAGE - 1) // PAGE - shared, 0)
    ends = shared + _sum(jnp.where((member[None] <= member[:, None])[None], own[:, None], 0))

    # For each entry: whose page it is, and how many pages of earlier rows lie before that row's.
    is_past = [entry >= ends[:, m, None] for m in range(len(member) - 1)]
    reader = sum(past.astype(jnp.int32) for past in is_past)
    column = entry - sum(jnp.where(past, own[:, m, None], 0) for m, past in enumerate(is_past))
    row = jnp.take_along_axis(rows, reader, axis=1, mode="clip")
    return Bundles(
        size=size,
        rows=rows,
        num_pages=jnp.where(size > 0, ends[:, -1], 0),
        pages=table.at[row, column].get(mode="clip"),
        tokens=seq_lens[row] - column * PAGE,
        readers=jnp.where(entry < shared, EVERY_ROW, reader),
    )


def _longest_shared_prefix(table: jax.Array, whole: jax.Array) -> tuple[jax.Array, jax.Array]:
    """For each row, the first row that has this prefix, and how many whole pages it is."""
    row, start = _range(len(table)), table[:, :PAGES_COMPARED]
    common = _common_pages(start[:, None], start[None], jnp.minimum(whole[:, None], whole[None]))
    partner = jax.lax.argmax(jnp.where(row[:, None] == row[None], -1, common), 1, jnp.int32)
    shared = _common_pages(table, table[partner], jnp.minimum(whole, whole[partner]))
    return jnp.minimum(row, partner), shared


def _common_pages(a: jax.Array, b: jax.Array, most: jax.Array) -> jax.Array:
    differs = a != b
    column = jax.lax.broadcasted_iota(jnp.int32, differs.shape, differs.ndim - 1)
    return jnp.minimum(jnp.where(differs, column, a.shape[-1]).min(axis=-1), most)


def _range(stop: int) -> jax.Array:
    return jnp.arange(stop, dtype=jnp.int32)


def _sum(x: jax.Array) -> jax.Array:
    return x.sum(axis=-1, dtype=jnp.int32)
