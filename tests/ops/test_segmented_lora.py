import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jax_infer.ops import segment_ids, segmented_lora
from tests import oracle
from tests.support import F32, assert_rounded, normal


@given(*(st.lists(st.integers(*own), min_size=3, max_size=3) for own in ((0, 3), (-1, 3))))
def test_each_token_gets_its_sequences_adapter(lengths, adapters):
    x, a, b = normal(0, (10, 5)), normal(1, (4, 2, 5)), normal(2, (4, 2, 3))
    exact, segments = np.zeros((10, 3)), np.asarray(segment_ids(lengths, 10))
    for token, segment in enumerate(segments):
        if segment < 0 or adapters[segment] < 0:
            x[token] = np.nan
        else:
            exact[token] = oracle.wide(x[token]) @ a[adapters[segment]].T @ b[adapters[segment]]
    assert_rounded(segmented_lora(x, a, b, segments, adapters), exact, F32, 1e-5)


def test_an_adapter_has_to_exist():
    with pytest.raises(ValueError, match="each of adapter_ids must be from -1 to 0, got 1"):
        segmented_lora([[1.0]], [[[1.0]]], [[[1.0]]], [0], [1])
