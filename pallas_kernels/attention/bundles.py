"""Which rows of a decode step start with the same pages, so that those can be read once.

This is plain jnp. It depends only on the page table, so XLA computes it once for all the layers.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from pallas_kernels.attention.pages import PAGE, ROWS

MOST_ROWS = 8  # in a bundle
# Larger bundles read less, but make fewer thread blocks. The GPU needs about this many.
FEWEST_BLOCKS = 256
MOST_OWN_PAGES = 4  # for each shared page, or a bundle would save too little
PAGES_COMPARED = 128  # to pair rows up. What a pair shares is then counted in full.


class Bundles(NamedTuple):
    """Sets of rows with a common prefix. Every row is in one, if only by itself.

    Each is listed under its first row, whose thread blocks do the work of all its rows.
    """

    size: jax.Array  # [batch], and 0 under any other row
    rows: jax.Array  # [batch, most_rows]
    shared_pages: jax.Array  # [batch]


def most_rows(batch: int, kv_heads: int, group: int) -> int:
    """The largest bundle for these shapes. All its queries have to fit into one tile."""
    return max(min(MOST_ROWS, ROWS // group, batch * kv_heads // FEWEST_BLOCKS), 1)


def find_bundles(page_table: jax.Array, seq_lens: jax.Array, kv_heads: int, most: int) -> Bundles:
    """A row's siblings are the rows with which it shares most. They are split into bundles."""
    seq_lens = jnp.clip(seq_lens, 0, page_table.shape[1] * PAGE)
    row, pages = jnp.arange(len(seq_lens), dtype=jnp.int32), (seq_lens + PAGE - 1) // PAGE
    first, shared = _longest_shared_prefix(page_table, seq_lens // PAGE)
    is_sibling = (first[:, None] == first[None]) & (shared[:, None] == shared[None])
    rank = _count(is_sibling & (row[None] < row[:, None]))
    siblings, longest = _count(is_sibling), jnp.where(is_sibling, pages[None], 1).max(axis=1)

    # One thread block reads its bundle's pages in turn, and must not hold up the others. So the
    # longer these rows are beside the rest of the batch, the fewer go into a bundle.
    even_share = pages.sum(dtype=jnp.int32) * kv_heads // FEWEST_BLOCKS
    size = jnp.clip((even_share + longest // 2) // longest, 1, most)
    size = jnp.where(longest - shared > MOST_OWN_PAGES * shared, 1, size)

    wanted = rank[:, None] + jnp.arange(most, dtype=jnp.int32)[None]
    is_member = is_sibling[:, None] & (rank[None, None] == wanted[:, :, None])
    rows = jnp.where(is_member, row[None, None], 0).max(axis=2)
    return Bundles(jnp.where(rank % size == 0, jnp.minimum(size, siblings - rank), 0), rows, shared)


def _longest_shared_prefix(table: jax.Array, whole: jax.Array) -> tuple[jax.Array, jax.Array]:
    """For each row, the first row that has this prefix, and how many whole pages it is."""
    row, start = jnp.arange(len(table), dtype=jnp.int32), table[:, :PAGES_COMPARED]
    common = _common_pages(start[:, None], start[None], jnp.minimum(whole[:, None], whole[None]))
    partner = jax.lax.argmax(jnp.where(row[:, None] == row[None], -1, common), 1, jnp.int32)
    shared = _common_pages(table, table[partner], jnp.minimum(whole, whole[partner]))
    return jnp.minimum(row, partner), shared


def _common_pages(a: jax.Array, b: jax.Array, most: jax.Array) -> jax.Array:
    differs = a != b
    column = jax.lax.broadcasted_iota(jnp.int32, differs.shape, differs.ndim - 1)
    return jnp.minimum(jnp.where(differs, column, a.shape[-1]).min(axis=-1), most)


def _count(mask: jax.Array) -> jax.Array:
    return mask.sum(axis=1, dtype=jnp.int32)
