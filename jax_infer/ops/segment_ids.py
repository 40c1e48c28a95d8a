"""Which sequence each token of a packed run belongs to."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Int, Int32

from jax_infer.ops.checks import INT32_MAX, Arguments, integer


def segment_ids(lengths: Int[ArrayLike, "sequences"], total: int) -> Int32[Array, "total"]:
    """Each sequence's index, repeated by its length, then -1 up to the static size `total`.

    Lengths in a `jax.Array` are not checked: a negative one counts as 0, and a run longer than
    `total` is cut there.

    >>> segment_ids([2, 0, 3], 8)
    Array([ 0,  0,  2,  2,  2, -1, -1, -1], dtype=int32)
    """
    total = integer("total", total, low=0, high=INT32_MAX)
    lengths = Arguments().indices("lengths", lengths, "sequences", low=0)
    if isinstance(lengths, np.ndarray) and (tokens := lengths.sum(dtype=np.int64)) > total:
        raise ValueError(f"lengths must sum to at most total={total}, got {tokens}")
    return _segment_ids(lengths, total)


@functools.partial(jax.jit, static_argnames="total")
def _segment_ids(lengths: jax.Array, total: int) -> jax.Array:
    # `repeat` fills what is left with the last value, so that is the padding's id.
    ids = jnp.arange(len(lengths) + 1, dtype=jnp.int32).at[-1].set(-1)
    repeats = jnp.pad(jnp.clip(lengths, 0, total), (0, 1))
    return jnp.repeat(ids, repeats, total_repeat_length=total)
