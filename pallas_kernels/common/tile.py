"""Tiles: arrays in a thread block's registers, with gather, scatter and atomics for each entry.

On a GPU these accesses are the PTX of `ptx.py`. The interpreter cannot run that, and gets the jnp
that stands beside each call. An index outside its array is never touched.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import ArrayLike, DTypeLike

from pallas_kernels.common import ptx
from pallas_kernels.common.launch import THREADS, Layout, Ref

WORD_BITS = 32  # tokens in each int32 of a bitmask
WIDE_ROWS, WIDE_COLUMNS = 16, 32  # what a thread block covers with four entries a thread


def wide_layout() -> Layout:
    tiling = plgpu.Tiling(((WIDE_ROWS, WIDE_COLUMNS), (4, WIDE_COLUMNS), (4,)))
    return plgpu.Layout.TILED(tiling, (-5,), (-3, -2), -1)


@dataclasses.dataclass(frozen=True)
class Tile:
    """The shape `[rows, 128]` with a column for each thread, or without `rows`, one entry each.

    In a `wide` tile, eight threads share each row instead, in runs of four entries. That suits
    16-byte loads, and reductions along the rows.
    """

    interpret: bool
    rows: int | None = None
    wide: bool = False

    def of(self, rows: int | None, *, wide: bool = False) -> Self:
        return dataclasses.replace(self, rows=rows, wide=wide)

    @property
    def shape(self) -> tuple[int, ...]:
        return (THREADS,) if self.rows is None else (self.rows, THREADS)

    @property
    def size(self) -> int:
        return (self.rows or 1) * THREADS

    @property
    def layout(self) -> Layout:
        if self.wide:
            return wide_layout()
        line = (THREADS,) if self.rows is None else (1, THREADS)
        return plgpu.Layout.TILED(plgpu.Tiling((line, (32,), (1,))), (-3,), (-2,), -1)

    def full(self, value: ArrayLike, dtype: DTypeLike | None = None) -> jax.Array:
        return plgpu.layout_cast(jnp.full(self.shape, value, dtype), self.layout)

    def row(self) -> jax.Array:
        return self.full(0, jnp.int32) if self.rows is None else self._iota(0)

    def column(self) -> jax.Array:
        return self._iota(len(self.shape) - 1)

    def places(self) -> jax.Array:
        return self.row() * THREADS + self.column()

    def fold(self, reduce: Callable[..., jax.Array], x: jax.Array) -> jax.Array:
        """Reduce along the axis that needs no synchronisation between warps. The result is 1-D."""
        return x if self.rows is None else reduce(x, axis=int(self.wide))

    def unfold(self, x: jax.Array) -> jax.Array:
        """Broadcast an array with the shape of a `fold`'s result back to the tile's shape."""
        spread = lax.broadcast_in_dim(x, self.shape, (int(not self.wide),))
        return plgpu.layout_cast(spread, self.layout)

    def reduce(self, reduce: Callable[..., jax.Array], x: jax.Array) -> jax.Array:
        return reduce(self.fold(reduce, x))

    def gather(
        self,
        ref: Ref,
        index: jax.Array,
        fill: ArrayLike,
        *,
        where: ArrayLike = True,
        runs: ptx.Runs = None,
    ) -> jax.Array:
        """`ref[index]`, and `fill` for what is not read.

        `runs` is a promise about each run of four entries, which saves instructions. "aligned":
        the indices count up from a multiple of four, and there is no `where`. "equal": they are
        equal, and so is `where`. "rows": so are whole rows. "packed": they go up by one after each
        entry that is read, and those are inside the array.
        """
        fill, mask = self.full(fill, ref.dtype), self.full(where, bool)
        if self.interpret:
            return jnp.where(_touched(ref, index, mask), ref[...].at[index].get(mode="clip"), fill)
        arrays = (index, fill) if where is True else (index, fill, mask)
        return self._inline(functools.partial(ptx.load, runs=runs), ref, *arrays, like=fill)

    def scatter(self, ref: Ref, index: jax.Array, x: ArrayLike, *, where: ArrayLike = True) -> None:
        """`ref[index] = x`, which every thread then sees."""
        self._write("st.b", "set", ref, index, x, where)

    def add(self, ref: Ref, index: jax.Array, x: ArrayLike, *, where: ArrayLike = True) -> None:
        """`ref[index] += x` in float32 or int32, once for each time that an index occurs."""
        self._write(
            "red.add.f" if ref.dtype == jnp.float32 else "red.add.s", "add", ref, index, x, where
        )

    def clear(self, ref: Ref, value: ArrayLike) -> None:
        """`ref[:] = value`, for any length."""

        @pl.loop(0, ref.shape[0], step=self.size)
        def _(start: jax.Array) -> None:
            self.scatter(ref, start + self.places(), value)

    def prefetch(self, ref: Ref, index: jax.Array) -> None:
        """Start bringing entries into L2."""
        if not self.interpret:
            self._inline(ptx.prefetch, ref, index)

    def bit(self, ids: jax.Array) -> jax.Array:
        """`1 << (id % 32)`: each id's bit within its word of a bitmask."""
        return self.full(1, jnp.int32) << (ids & (WORD_BITS - 1))

    def set_bits(self, words_ref: Ref, ids: jax.Array) -> None:
        if not self.interpret:
            return self._write("red.or.b", "", words_ref, ids >> 5, self.bit(ids), True)
        bits = jnp.zeros(words_ref.shape[0] * WORD_BITS, jnp.int32)
        bits = bits.at[ids].set(self.bit(ids), mode="drop", wrap_negative_indices=False)
        words_ref[...] |= bits.reshape(-1, WORD_BITS).sum(axis=1)

    def count_bits(self, words: jax.Array) -> jax.Array:
        if self.interpret:
            return lax.population_count(words)
        inline = plgpu.inline_mgpu(arg_types=(self.layout,), return_type=self._type(words))
        return inline(lambda _, x: ptx.count_bits(x))(words)

    def number(self, chosen: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Number the chosen entries from 0, and count them."""
        return self.exclusive_sum(jnp.where(chosen, self.full(1, jnp.int32), 0))

    def exclusive_sum(self, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The sum of the entries before each, in some fixed order, and the sum of all."""
        if self.interpret:
            return jnp.cumsum(x).reshape(self.shape) - x, x.sum()
        count = plgpu.ShapeDtypeStruct((), x.dtype, layout=plgpu.Layout.WG_SPLAT(()))
        scan = plgpu.inline_mgpu(
            arg_types=(plgpu.RefType(), self.layout), return_type=(self._type(x), count)
        )(lambda _, *arguments: ptx.exclusive_sum(*arguments))
        return pl.run_scoped(lambda scratch: scan(scratch, x), plgpu.SMEM((4,), jnp.int32))

    def _iota(self, axis: int) -> jax.Array:
        return plgpu.broadcasted_iota(jnp.int32, self.shape, axis, layout=self.layout)

    def _write(
        self, operation: str, method: str, ref: Ref, index: Any, x: ArrayLike, where: ArrayLike
    ) -> None:
        x, where = self.full(x, ref.dtype), self.full(where, bool)
        if self.interpret:
            index = jnp.where(_touched(ref, index, where), index, ref.shape[0])
            ref[...] = getattr(ref[...].at[index], method)(x, mode="drop")
        else:
            write = functools.partial(ptx.write, operation)
            self._inline(write, ref, index, x, where, writes=True)

    def _type(self, like: jax.Array) -> Any:
        return plgpu.ShapeDtypeStruct(self.shape, like.dtype, layout=self.layout)

    def _inline(
        self,
        build: Callable[..., Any],
        ref: Ref,
        *arrays: jax.Array,
        like: jax.Array | None = None,
        writes: bool = False,
    ) -> jax.Array:
        # From JAX 0.12, a kernel's inputs have to be marked as not written.
        access: dict[str, Any] = {"write": writes} if hasattr(plgpu.RefType, "write") else {}
        return plgpu.inline_mgpu(
            arg_types=(plgpu.RefType(**access), *[self.layout] * len(arrays)),
            return_type=None if like is None else self._type(like),
        )(lambda _, *arguments: build(*arguments))(ref, *arrays)


@dataclasses.dataclass(frozen=True)
class Matrix(Tile):
    """A tile of any width and layout, for a small array that may have fewer rows than it."""

    columns: int = THREADS
    in_layout: Callable[[], Layout] = lambda: plgpu.Layout.WGMMA

    @property
    def shape(self) -> tuple[int, int]:
        return self.rows or 1, self.columns

    @property
    def layout(self) -> Layout:
        return self.in_layout()

    def places(self) -> jax.Array:
        return self.row() * self.columns + self.column()

    def read(self, rows_gmem: Ref) -> jax.Array:
        """As many rows as there are, and then zeros."""
        if self.interpret:
            return jnp.pad(rows_gmem[...], ((0, self.shape[0] - rows_gmem.shape[0]), (0, 0)))
        return self.gather(rows_gmem.reshape(-1), self.places(), 0)

    def write(self, rows_gmem: Ref, x: jax.Array) -> None:
        if self.interpret:
            rows_gmem[...] = x[: rows_gmem.shape[0]]
        else:
            self.scatter(rows_gmem.reshape(-1), self.places(), x)

    def write_transposed(self, rows_gmem: Ref, x: jax.Array) -> None:
        if self.interpret:
            self.write(rows_gmem, x.T)
        else:
            self.scatter(rows_gmem.reshape(-1), self.column() * len(x) + self.row(), x)


def _touched(ref: Ref, index: jax.Array, where: jax.Array) -> jax.Array:
    return where & (index >= 0) & (index < ref.shape[0])
