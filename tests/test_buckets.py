import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_infer import Buckets


@pytest.mark.parametrize(
    ("low", "high", "sizes"),
    [(1, 8, (1, 2, 4, 8)), (3, 20, (3, 4, 8, 16, 20)), (5, 5, (5,)), (4, 7, (4, 7))],
)
def test_powers_of_two(low, high, sizes):
    assert Buckets.powers_of_two(low, high) == Buckets(sizes)


def test_fit():
    buckets = Buckets([8, 2, 2])
    assert [buckets.fit(n) for n in (0, 2, 3, 8)] == [2, 2, 8, 8]
    with pytest.raises(ValueError, match="largest bucket, 8, got 9"):
        buckets.fit(9)


@pytest.mark.parametrize(("make", "kind"), [(np.ones, np.ndarray), (jnp.ones, jax.Array)])
def test_pad_keeps_the_array_where_it_is(make, kind):
    padded = Buckets([3]).pad(make((1, 2), "int32"), fill=-1, axis=-1)
    assert isinstance(padded, kind)
    assert (padded.tolist(), padded.dtype) == ([[1, 1, -1]], np.int32)


@pytest.mark.parametrize("sizes", [[], [0], [1.5], 4])
def test_bad_sizes(sizes):
    with pytest.raises(ValueError, match="sizes must"):
        Buckets(sizes)


@pytest.mark.parametrize(("dtype", "fill"), [("uint8", -1), (bool, -1), (int, 0.5), (int, np.inf)])
def test_a_fill_that_does_not_fit(dtype, fill):
    with pytest.raises(ValueError, match="fill must be"):
        Buckets([2]).pad(np.ones(1, dtype), fill=fill)


def test_an_empty_list_takes_the_fills_type():
    assert Buckets([2]).pad([], fill=-1).dtype.kind == "i"
