"""New rows for the `BatchState` as one table of int32, so that they take one transfer."""

import jax
import numpy as np
from jax import lax

from jax_infer.ops.sampling.sample_rows import Rows


def pack(index: np.ndarray, rows: Rows) -> np.ndarray:
    """`index` says which row of the batch each one becomes."""
    return np.column_stack([index, *(x.view(np.int32) for x in jax.tree.leaves(rows))])


def width(like: Rows) -> int:
    return 1 + sum(int(x.shape[1]) for x in jax.tree.leaves(like))


def unpack(table: jax.Array, like: Rows) -> tuple[jax.Array, Rows]:
    leaves, tree = jax.tree.flatten(like)
    index, *parts = lax.split(table, [1, *(x.shape[1] for x in leaves)], axis=1)
    arrays = map(lax.bitcast_convert_type, parts, (x.dtype for x in leaves))
    return index[:, 0], jax.tree.unflatten(tree, arrays)
