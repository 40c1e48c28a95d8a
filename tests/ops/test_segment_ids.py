import jax.numpy as jnp
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jax_infer.ops import segment_ids


@pytest.mark.parametrize(
    ("lengths", "total", "expected"),
    [
        ([2, 3], 8, [0, 0, 1, 1, 1, -1, -1, -1]),
        ([2, 0, 3], 5, [0, 0, 2, 2, 2]),
        ([0, 0], 2, [-1, -1]),
        ([], 2, [-1, -1]),
        ([0], 0, []),
    ],
)
def test_known_values(lengths, total, expected):
    assert segment_ids(lengths, total).tolist() == expected


@given(st.lists(st.integers(-2, 9), min_size=5, max_size=5))
def test_lengths_on_the_device_are_clamped_and_cut(lengths):
    expected = [row for row, length in enumerate(lengths) for _ in range(length)] + [-1] * 16
    assert segment_ids(jnp.array(lengths), 16).tolist() == expected[:16]
