"""Which sequence each token of a packed run belongs to, and where in that sequence it is."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Int, Int32

from jax_infer.ops.batch.packing import checked_lengths, spans
from jax_infer.ops.checks import INT32_MAX, Arguments, integer
from jax_infer.ops.implementation import Choice, Implementation, choose, run
from pallas_kernels.batch import segment_ids as kernel

kernel_limit = kernel.limit


def segment_ids(
    lengths: Int[ArrayLike, "sequences"],
    total: int,
    *,
    implementation: Implementation | None = None,
) -> Int32[Array, "total"]:
    """Each sequence's index, repeated by its length, then -1 up to the static size `total`.

    Lengths in a `jax.Array` are not checked: a negative one counts as 0, and a run longer than
    `total` is cut there.

    >>> segment_ids([2, 0, 3], 8)
    Array([ 0,  0,  2,  2,  2, -1, -1, -1], dtype=int32)
    """
    lengths, total, choice = _checked("segment_ids", Arguments(), lengths, total, implementation)
    return _label(lengths, None, total, choice)


def segment_positions(
    lengths: Int[ArrayLike, "sequences"],
    total: int,
    *,
    cached: Int[ArrayLike, "sequences"] | None = None,
    implementation: Implementation | None = None,
) -> Int32[Array, "total"]:
    """Each token's position in its sequence, then -1. `lengths` is read as by `segment_ids`.

    A sequence counts from the number of its tokens that are `cached` already, or from 0.

    >>> segment_positions([2, 0, 3], 8, cached=[0, 4, 7])
    Array([ 0,  1,  7,  8,  9, -1, -1, -1], dtype=int32)
    """
    check = Arguments()
    lengths, total, choice = _checked("segment_positions", check, lengths, total, implementation)
    cached = np.zeros(len(lengths), np.int32) if cached is None else cached
    cached = check.indices("cached", cached, "sequences", low=0, high=INT32_MAX - total)
    return _label(lengths, cached, total, choice)


def _checked(
    op: str, check: Arguments, lengths: Any, total: Any, implementation: Implementation | None
) -> tuple[Any, int, Choice]:
    total = integer("total", total, low=0, high=INT32_MAX)
    lengths = checked_lengths(check, "lengths", lengths, "sequences", "total", total)
    limit = kernel_limit(len(lengths), total)
    return lengths, total, choose(op, implementation, limit=limit)


@functools.partial(jax.jit, static_argnames=("total", "choice"))
def _label(lengths: jax.Array, cached: jax.Array | None, total: int, choice: Choice) -> jax.Array:
    if not (len(lengths) and total):
        return jnp.full(total, -1, jnp.int32)
    xla, pallas = (functools.partial(version, total=total) for version in (_xla, kernel.label))
    return run(choice, xla, pallas, (), (lengths, cached))


def _xla(lengths: jax.Array, cached: jax.Array | None, *, total: int) -> jax.Array:
    starts, lengths = spans(lengths, total)
    # `repeat` fills what is left with the last value, so that is the padding's id.
    ids = jnp.arange(len(lengths) + 1, dtype=jnp.int32).at[-1].set(-1)
    ids = jnp.repeat(ids, jnp.pad(lengths, (0, 1)), total_repeat_length=total)
    if cached is None:
        return ids
    return jnp.where(ids < 0, -1, jnp.arange(total, dtype=jnp.int32) + (cached - starts)[ids])
