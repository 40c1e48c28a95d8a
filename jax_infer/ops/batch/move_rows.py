"""Swapping and permuting the rows of a batch, of which only a prefix is in use."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Int, Int32

from jax_infer.ops.checks import FINITE, Arguments, on_host, refuse
from jax_infer.ops.implementation import Choice, Implementation, choose, run
from jax_infer.ops.sharding import moving_rows
from pallas_kernels.batch import move_rows as kernel

kernel_limit = kernel.limit

Tree = TypeVar("Tree")


def swap_rows(
    rows: Tree,
    lengths: Int[ArrayLike, "batch"],
    i: Int[ArrayLike, ""],
    j: Int[ArrayLike, ""],
    *,
    fill: float = -1,
    implementation: Implementation | None = None,
) -> tuple[Tree, Int32[Array, "batch"]]:
    """Exchange rows `i` and `j` of each `[batch, max_len]` array in a pytree, and their lengths.

    Entries past a row's length must equal the static `fill` (False for bool), and still do
    afterwards. The kernel touches no others, so a length has to count all that its row holds,
    draft tokens included. An index of -1, or outside the batch in a `jax.Array`, swaps nothing.

    >>> rows, lengths = swap_rows(jnp.array([[1, 2, 3], [9, -1, -1]]), [3, 1], 0, 1)
    >>> rows.tolist(), lengths.tolist()
    ([[9, -1, -1], [1, 2, 3]], [1, 3])
    """
    arrays, lengths, check = _checked(rows, lengths)
    high = len(lengths) - 1
    pair = [check.indices(name, x, "", low=-1, high=high) for name, x in (("i", i), ("j", j))]
    plans = _plans("swap_rows", arrays, 2, fill, implementation)
    moved, new_lengths = _move(
        (arrays, lengths), *pair, versions=(_swap, kernel.swap_rows), plans=plans
    )
    return jax.tree.unflatten(jax.tree.structure(rows), moved), new_lengths


def permute_rows(
    rows: Tree,
    lengths: Int[ArrayLike, "batch"],
    order: Int[ArrayLike, "batch"],
    *,
    fill: float = -1,
    implementation: Implementation | None = None,
) -> tuple[Tree, Int32[Array, "batch"]]:
    """New row `r` is old row `order[r]`, in each `[batch, max_len]` array of a pytree.

    An index may repeat, which copies its row. One of -1, or outside the batch in a `jax.Array`,
    empties row `r`. `lengths` and `fill` are as in `swap_rows`.

    >>> rows, lengths = permute_rows(jnp.array([[1, 2], [9, -1], [4, 5]]), [2, 1, 2], [1, 1, -1])
    >>> rows.tolist(), lengths.tolist()
    ([[9, -1], [9, -1], [-1, -1]], [1, 1, 0])
    """
    arrays, lengths, check = _checked(rows, lengths)
    order = check.indices("order", order, "batch", low=-1, high=len(lengths) - 1)
    plans = _plans("permute_rows", arrays, len(lengths), fill, implementation)
    versions = _permute, kernel.permute_rows
    moved, new_lengths = _move((arrays, lengths), order, versions=versions, plans=plans)
    return jax.tree.unflatten(jax.tree.structure(rows), moved), new_lengths


def _checked(rows: Any, lengths: Any) -> tuple[list[Any], Any, Arguments]:
    leaves, check, arrays = jax.tree.leaves_with_path(rows), Arguments(), []
    if not leaves or not all(isinstance(leaf, jax.Array | np.ndarray) for _, leaf in leaves):
        raise refuse("rows", "an array or a pytree of arrays", rows)
    for path, leaf in leaves:
        name = f"rows{jax.tree_util.keystr(path)}"
        if not (jnp.issubdtype(leaf.dtype, jnp.number) or leaf.dtype == bool):
            raise ValueError(f"{name} must hold numbers or bools, got dtype {leaf.dtype}")
        array = check.array(name, leaf, "batch max_len", [leaf.dtype])
        arrays.append(narrowed := array.astype(jax.dtypes.canonicalize_dtype(array.dtype)))
        if array.dtype != narrowed.dtype and array.dtype.kind in "iu" and (array != narrowed).any():
            raise ValueError(f"{name} must fit in {narrowed.dtype} unless JAX has 64-bit types on")
    return arrays, check.indices("lengths", lengths, "batch", low=0, high=leaf.shape[1]), check


class _Plan(NamedTuple):
    choice: Choice
    fill: Any


def _plans(
    op: str, arrays: list[Any], moves: int, fill: Any, implementation: Implementation | None
) -> tuple[_Plan, ...]:
    # The kernel would have to convert all of a bool array first.
    return tuple(
        _Plan(
            choose(
                op,
                implementation,
                limit=kernel.limit(x.shape, x.dtype, moves),
                faster=x.dtype != bool,
            ),
            _fill_for(x.dtype, fill),
        )
        for x in arrays
    )


def _fill_for(dtype: np.dtype, fill: Any) -> Any:
    given = None if isinstance(fill, jax.Array) else on_host("fill", fill)
    if given is None or given.ndim or not (given.dtype == bool or FINITE.admits(given.dtype)):
        raise refuse("fill", "a Python or NumPy number", fill)
    value = float(fill)
    if dtype == bool:  # noqa: E721 (it is a dtype)
        return 0
    if not jnp.issubdtype(dtype, jnp.integer):
        # NaN != NaN, so jit's cache finds it again only if it is the same object.
        return np.nan if np.isnan(value) else value
    if not (value.is_integer() and jnp.iinfo(dtype).min <= value <= jnp.iinfo(dtype).max):
        raise refuse("fill", f"a value that {dtype} can hold", fill)
    return dtype.type(fill)


@functools.partial(jax.jit, static_argnames=("versions", "plans"))
@moving_rows
def _move(
    rows: tuple[list[jax.Array], jax.Array],
    *indices: jax.Array,
    versions: tuple[Callable[..., Any], Callable[..., Any]],
    plans: tuple[_Plan, ...],
) -> tuple[list[jax.Array], jax.Array]:
    arrays, lengths = rows
    if not len(lengths):
        return arrays, lengths
    results = []
    for x, (choice, fill) in zip(arrays, plans, strict=True):
        xla, pallas = (functools.partial(version, fill=fill) for version in versions)
        results.append(run(choice, xla, pallas, (), (x, lengths, *indices)))
    return [x for x, _ in results], results[0][1]


def exchange(x: jax.Array, i: jax.Array, j: jax.Array) -> jax.Array:
    """`x` with whole rows `i` and `j` swapped, if both exist."""
    pair = jnp.stack([i, j])
    pair = jnp.where(((pair >= 0) & (pair < len(x))).all(), pair, 0)
    return x.at[pair].set(x[pair[::-1]])


def reorder(x: jax.Array, order: jax.Array, empty: ArrayLike) -> jax.Array:
    """`x[order]`, and `empty` where there is no such row."""
    exists = jnp.expand_dims((order >= 0) & (order < len(x)), range(1, x.ndim))
    return jnp.where(exists, x.at[order].get(mode="clip"), jnp.asarray(empty, x.dtype))


def _swap(
    x: jax.Array, lengths: jax.Array, i: jax.Array, j: jax.Array, *, fill: Any
) -> tuple[jax.Array, jax.Array]:
    return exchange(x, i, j), exchange(lengths, i, j)


def _permute(
    x: jax.Array, lengths: jax.Array, order: jax.Array, *, fill: Any
) -> tuple[jax.Array, jax.Array]:
    return reorder(x, order, fill), reorder(lengths, order, 0)
