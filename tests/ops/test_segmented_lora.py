import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jax_infer.ops import segment_ids, segmented_lora
from jax_infer.ops.matmul.fused_linear import LinearSpec
from jax_infer.ops.matmul.segmented_lora import LoraInputs, run_unchecked
from tests import oracle
from tests.ops.test_fused_linear import arguments
from tests.ops.test_quantized import assert_close
from tests.support import BF16, F32, KERNEL, ON_HOPPER, assert_rounded, normal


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


# Tokens, inputs, each projection's outputs, what is fused, the number of adapters, and their rank
LAYERS = [(5, 64, (64, 64), "gated residual", 4, 48)]
if ON_HOPPER:
    LAYERS += [(8, 4096, (4096, 1024, 1024), "", 8, 16), (13, 576, (576, 192, 192), "", 8, 8)]
    LAYERS += [
        (256, 4096, (12288, 12288), "gated", 8, 16),
        (200, 12288, (4096,), "residual", 8, 16),
    ]
    LAYERS += [(1000, 1024, (384,), "gated", 3, 128), (2048, 64, (64,), "", 64, 1)]


@pytest.mark.hopper
@pytest.mark.parametrize("case", LAYERS, ids=str)
def test_a_whole_layer_is_as_with_merged_weights(implementation, case):
    tokens, width, widths, extras, count, rank = case
    given = arguments(tokens, width, sum(widths) // (1 + ("gated" in extras)), extras)
    a = normal(5, (len(widths), count, rank, width), BF16, scale=width**-0.5)
    b = normal(6, (len(widths), count, rank, sum(widths)), BF16, scale=rank**-0.5)
    b *= np.eye(len(widths), dtype=BF16).repeat(widths, axis=1)[:, None, None]
    # Any adapters at first, and then long runs of one or of none
    adapters = np.random.default_rng(0).integers(-1, count, tokens, np.int32)
    adapters[0], adapters[70:] = -1, np.arange(70, tokens) // 130 % (count + 1) - 1
    base = oracle.linear(given["x"], given["weights"]).astype(BF16)
    inputs = LoraInputs(given["x"], adapters, base, given.get("residual"), a, b)
    actual = run_unchecked(inputs, widths, LinearSpec(0, "gated" in extras), implementation)
    for index in set(adapters):
        own_a, own_b = (np.concatenate(oracle.wide(factor[:, index])) for factor in (a, b))
        rows = {name: given[name][adapters == index] for name in {"x", "residual"} & given.keys()}
        merged = {"weights": given["weights"] + (index >= 0) * own_a.T @ own_b}
        exact = oracle.linear(**given | rows | merged)
        assert_close(np.asarray(actual)[adapters == index], exact, 0.012)


@pytest.mark.kernel
@pytest.mark.hopper
def test_the_kernel_keeps_nan_to_its_own_token_and_adapter():
    x, a, b = (normal(i, (8, *[8] * bool(i), 64), BF16) for i in range(3))
    ids = np.arange(8), jax.numpy.array([0, 1, 2, 3, -1, 8, 6, 7])
    expected = np.array(segmented_lora(x, a, b, *ids, base=x, implementation=KERNEL))
    np.testing.assert_array_equal(expected[4:6], x[4:6])
    base, x[0], x[4], a[2], expected[[0, 2]] = x.copy(), np.nan, np.nan, np.nan, np.nan
    actual = segmented_lora(x, a, b, *ids, base=base, implementation=KERNEL)
    np.testing.assert_array_equal(oracle.wide(actual), oracle.wide(expected))


def test_an_adapter_has_to_exist():
    with pytest.raises(ValueError, match="each of adapter_ids must be from -1 to 0, got 1"):
        segmented_lora([[1.0]], [[[1.0]]], [[[1.0]]], [0], [1])
