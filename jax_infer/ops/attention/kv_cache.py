"""One attention layer's keys and values, in pages."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import ArrayLike, Float, Int

from jax_infer.ops.checks import FLOATS, INT32_MAX, Arguments, float_dtype, integer
from jax_infer.ops.implementation import default_device
from jax_infer.ops.sharding import moving_rows, whole_on_each_device
from pallas_kernels.attention.pages import PAGE, Fp8Pages
from pallas_kernels.common import fp8

PAGE_SIZE = PAGE


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_SIZE)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class KVCache:
    """A pytree of pages for `paged_attention`, each of `page_size` tokens. Its layout is private.

    Token `i` of a sequence lies in slot `page_table[i // page_size] * page_size + i % page_size`.
    In `float8_e4m3fn`, each key and each value gets a scale of its own when it is written. Such a
    cache takes keys, values and queries of any float type.
    """

    _pages: jax.Array  # [pages, kv_heads, keys and values, page_size, head_dim]
    _scales: jax.Array | None = None  # only for FP8: see `Fp8Pages`

    @property
    def page_size(self) -> int:
        return self._pages.shape[-2]

    @classmethod
    def create(cls, num_pages: int, num_kv_heads: int, head_dim: int, *, dtype: DTypeLike) -> Self:
        num_kv_heads = integer("num_kv_heads", num_kv_heads, low=1)
        head_dim = integer("head_dim", head_dim, low=1)
        rows = max(PAGE, head_dim) if is_fp8(dtype) else PAGE  # which `write` indexes in int32
        most_pages = INT32_MAX // (num_kv_heads * 2 * rows)
        num_pages = integer("num_pages", num_pages, low=1, high=most_pages)
        shape = (num_pages, num_kv_heads, 2, PAGE, head_dim)
        if is_fp8(dtype):
            # To scatter FP8 on a CPU, XLA would widen the whole cache. So there it holds the bits.
            held_as = jnp.uint8 if default_device().platform == "cpu" else fp8.FP8
            return cls(jnp.zeros(shape, held_as), jnp.zeros(shape[:-1], jnp.float32))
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
        k = check.array("k", k, "tokens kv_heads head_dim", self._dtypes)
        v = check.array("v", v, "tokens kv_heads head_dim", [k.dtype])
        slots = check.indices("slots", slots, "tokens", low=-1, high=pages * PAGE - 1)
        if self._scales is None:
            return dataclasses.replace(self, _pages=_write(self._pages, k, v, slots))
        pages, scales = _write_fp8(self._pages, self._scales, k, v, slots)
        return dataclasses.replace(self, _pages=pages, _scales=scales)

    @property
    def _dtypes(self) -> Sequence[DTypeLike]:
        """That keys, values and queries may have."""
        return [self._pages.dtype] if self._scales is None else FLOATS

    @property
    def _stored(self) -> Any:
        """As the kernels take it."""
        if self._scales is None:
            return self._pages
        return Fp8Pages(self._pages.view(fp8.FP8), self._scales)


def is_fp8(dtype: Any) -> bool:
    return any(dtype == name for name in (fp8.FP8.name, jnp.float8_e4m3fn))


def read_pages(pages: Any, ids: jax.Array, dtype: DTypeLike) -> tuple[jax.Array, jax.Array]:
    """The keys and values of these pages, each `[*ids.shape, kv_heads, page_size, head_dim]`."""
    if not isinstance(pages, Fp8Pages):
        return (own := pages[ids])[..., 0, :, :], own[..., 1, :, :]
    (k, v), scales = read_pages(pages.entries, ids, dtype), pages.scales[ids]
    v = v.reshape(*v.shape[:-2], -1, PAGE).swapaxes(-1, -2)
    k, v = (x.astype(jnp.float32) * scales[..., i, :, None] for i, x in enumerate((k, v)))
    return k.astype(dtype), v.astype(dtype)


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


@jax.jit
@whole_on_each_device
def _write_fp8(
    pages: jax.Array, scales: jax.Array, k: jax.Array, v: jax.Array, slots: jax.Array
) -> tuple[jax.Array, jax.Array]:
    (_, kv_heads, head_dim), shape = k.shape, pages.shape
    # A NaN is kept only in its scale, as infinity, since a stale entry has to be finite. On a CPU,
    # XLA's maximum can skip NaN.
    kv = jnp.stack([k, v], axis=2)
    (entries,), own_scales = fp8.quantize(jnp.where(jnp.isnan(kv), jnp.inf, kv), head_dim)
    entries = jnp.where(jnp.isinf(own_scales), jnp.zeros_like(entries), entries)
    k, v = jnp.unstack(entries.view(pages.dtype), axis=2)
    page, offset = jnp.divmod(slots[:, None, None], PAGE)
    page = jnp.where((page >= 0) & (page < len(pages)), page, len(pages))
    keys = (page * kv_heads + jnp.arange(kv_heads, dtype=jnp.int32)[None, :, None]) * 2

    pages = pages.reshape(-1, head_dim).at[(keys * PAGE + offset)[..., 0]].set(k, mode="drop")
    rows = (keys + 1) * head_dim + jnp.arange(head_dim, dtype=jnp.int32)[None, None]
    pages = pages.reshape(-1, PAGE).at[rows, offset].set(v, mode="drop")
    halves = keys + jnp.arange(2, dtype=jnp.int32)[None, None]
    scales = scales.reshape(-1, PAGE).at[halves, offset].set(own_scales[..., 0], mode="drop")
    return pages.reshape(shape), scales.reshape(shape[:-1])
