import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from jax_infer.ops import segment_ids, segment_positions
from tests.support import KERNEL, ON_HOPPER, lowered_kernels, shaped


def by_a_loop(lengths, cached, total):
    pairs = [(i, cached[i] + k) for i, n in enumerate(lengths) for k in range(min(n, total))]
    return tuple(map(list, zip(*(pairs + [(-1, -1)] * total)[:total], strict=True)))


def both(lengths, cached, total, **options):
    return (
        segment_ids(lengths, total, **options).tolist(),
        segment_positions(lengths, total, cached=cached, **options).tolist(),
    )


@pytest.mark.parametrize(
    ("lengths", "total", "ids", "positions"),
    [
        ([2, 3], 8, [0, 0, 1, 1, 1, -1, -1, -1], [0, 1, 0, 1, 2, -1, -1, -1]),
        ([2, 0, 3], 5, [0, 0, 2, 2, 2], [0, 1, 0, 1, 2]),
        ([0, 0], 2, [-1, -1], [-1, -1]),
        ([], 2, [-1, -1], [-1, -1]),
        ([0], 0, [], []),
    ],
)
def test_known_values(implementation, lengths, total, ids, positions):
    assert both(lengths, None, total, implementation=implementation) == (ids, positions)


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(st.integers(-2, 9) | st.just(2**31 - 1), min_size=5, max_size=5))
def test_lengths_on_the_device_are_clamped_and_cut(implementation, lengths):
    cached = [0, 100, 7, 2**30, 1]
    actual = both(jnp.array(lengths), cached, 16, implementation=implementation)
    assert actual == by_a_loop(lengths, cached, 16)


@pytest.mark.parametrize(
    ("sequences", "total"), [(130, 4099)] + [(256, 8192), (2048, 2**19)] * ON_HOPPER
)
def test_real_sizes(implementation, sequences, total):
    lengths = np.random.default_rng(0).integers(0, total // sequences, sequences)
    lengths[3] = total // 3
    actual = both(lengths, 3 * lengths, total, implementation=implementation)
    assert actual == by_a_loop(lengths, 3 * lengths, total)


def test_under_vmap(implementation):
    ids = jax.vmap(lambda lengths: segment_ids(lengths, 3, implementation=implementation))
    assert ids(jnp.array([[1, 1], [0, 3]])).tolist() == [[0, 1, -1], [1, 1, 1]]


@pytest.mark.parametrize("op", [segment_ids, segment_positions])
def test_too_many_tokens_are_refused(op):
    with pytest.raises(ValueError, match="lengths must sum to at most total=6, got 9"):
        op([2, 3, 4], 6)


@pytest.mark.kernel
@pytest.mark.parametrize("op", [segment_ids, segment_positions])
def test_lowers_as_one_kernel(as_if_on_hopper, op):
    for sequences, total in ((1, 1), (256, 8192), (2048, 2**19)):
        call, lengths = functools.partial(op, total=total), shaped((sequences,), "int32")
        assert lowered_kernels(call, lengths) == 1
    with pytest.raises(
        ValueError, match="up to 2048 sequences and 524288 tokens, not 1 and 524289"
    ):
        op([1], 2**19 + 1, implementation=KERNEL)
