"""A few fixed sizes to pad to, so that a jitted function compiles once for each."""

import bisect
import dataclasses
from collections.abc import Iterable
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
import numpy.typing as npt

from jax_infer.ops.checks import integer, refuse


@dataclasses.dataclass(frozen=True, init=False)
class Buckets:
    """The sizes that an axis may take.

    >>> buckets = Buckets.powers_of_two(2, 12)
    >>> buckets.sizes, buckets.fit(5)
    ((2, 4, 8, 12), 8)
    >>> buckets.pad([7, 8, 9], fill=-1).tolist()
    [7, 8, 9, -1]
    """

    sizes: tuple[int, ...]

    def __init__(self, sizes: Iterable[int]) -> None:
        if not isinstance(sizes, Iterable):
            raise refuse("sizes", "a list of integers", sizes)
        ordered = tuple(sorted({integer("each of sizes", size, low=1) for size in sizes}))
        if not ordered:
            raise ValueError("sizes must hold at least one size, got none")
        object.__setattr__(self, "sizes", ordered)

    @classmethod
    def powers_of_two(cls, low: int, high: int) -> Self:
        """`low`, `high`, and every power of two between them."""
        low = integer("low", low, low=1)
        high = integer("high", high, low=low)
        return cls([low, *(1 << n for n in range(low.bit_length(), high.bit_length())), high])

    def fit(self, n: int) -> int:
        """The smallest size that is at least `n`."""
        n = integer("n", n, low=0)
        if n > self.sizes[-1]:
            raise ValueError(f"n must be at most the largest bucket, {self.sizes[-1]}, got {n}")
        return self.sizes[bisect.bisect_left(self.sizes, n)]

    def pad(self, x: npt.ArrayLike, *, fill: float = 0, axis: int = 0) -> jax.Array | np.ndarray:
        """`x` with `axis` lengthened to its bucket.

        Anything but a `jax.Array` is padded in NumPy, which compiles nothing.
        """
        array = x if isinstance(x, jax.Array) else np.asarray(x)
        if not array.size and not hasattr(x, "dtype"):
            array = array.astype(type(fill))  # an empty list has no dtype of its own
        if array.dtype.kind in "biu" and not (
            np.isfinite(fill) and np.array(fill).astype(array.dtype) == fill
        ):
            raise refuse("fill", f"a value that {array.dtype} can hold", fill)
        axis = integer("axis", axis, low=-array.ndim, high=array.ndim - 1)
        widths = [(0, 0)] * array.ndim
        widths[axis] = (0, self.fit(array.shape[axis]) - array.shape[axis])
        if isinstance(array, jax.Array):
            return jnp.pad(array, widths, constant_values=fill)
        return np.pad(array, widths, constant_values=fill)
