"""One attention layer's keys and values, in pages."""

import dataclasses
from typing import Self

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import ArrayLike, Float, Int

from jax_infer.ops.checks import INT32_MAX, Arguments, float_dtype, integer
from jax_infer.ops.sharding import moving_rows
from pallas_kernels.attention.pages import PAGE

PAGE_SIZE = PAGE


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_SIZE)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class KVCache:
    """A pytree of pages for `paged_attention`, each of `page_size` tokens. Its layout is private.

    Token `i` of a sequence lies in slot `page_table[i // page_size] * page_size + i % page_size`.
    """

    _pages: jax.Array  # [pages, kv_heads, keys and values, page_size, head_dim]

    @property
    def page_size(self) -> int:
        return self._pages.shape[-2]

    @classmethod
    def create(cls, num_pages: int, num_kv_heads: int, head_dim: int, *, dtype: DTypeLike) -> Self:
        num_kv_heads = integer("num_kv_heads", num_kv_heads, low=1)
        most_pages = INT32_MAX // (num_kv_heads * 2 * PAGE)  # `write` indexes heads in int32
        num_pages = integer("num_pages", num_pages, low=1, high=most_pages)
        shape = (num_pages, num_kv_heads, 2, PAGE, integer("head_dim", head_dim, low=1))
        return cls(jnp.zeros(shape, float_dtype("dtype", dtype)))

    def write(
        self,
        k: Float[ArrayLike, "tokens kv_heads head_dim"],
        v: Float[ArrayLike, "tokens kv_heads head_dim"],
        slots: Int[ArrayLike, "tokens"],
    ) -> Self:
        """The cache with each token in its own slot. Slots outside it, such as -1, are skipped."""
        pages, kv_heads, _, _, head_dim = self._pages.shape
        check = Arguments(kv_heads=kv_heads, head_dim=head_dim)
        k = check.array("k", k, "tokens kv_heads head_dim", [self._pages.dtype])
        v = check.array("v", v, "tokens kv_heads head_dim", [self._pages.dtype])
        slots = check.indices("slots", slots, "tokens", low=-1, high=pages * PAGE - 1)
        return dataclasses.replace(self, _pages=_write(self._pages, k, v, slots))


@jax.jit
@moving_rows
def _write(pages: jax.Array, k: jax.Array, v: jax.Array, slots: jax.Array) -> jax.Array:
    # Scattering whole rows of a 2-D view keeps XLA from transposing the cache.
    rows = pages.reshape(-1, pages.shape[-1])
    parts = 2 * pages.shape[1]
    page, offset = jnp.divmod(slots[:, None], PAGE)
    index = (page * parts + jnp.arange(parts, dtype=jnp.int32)[None]) * PAGE + offset
    index = jnp.where((page >= 0) & (page < len(pages)), index, len(rows))
    updates = jnp.stack([k, v], axis=2).reshape(-1, rows.shape[1])
    return rows.at[index.ravel()].set(updates, mode="drop").reshape(pages.shape)
