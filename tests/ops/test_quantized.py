"""FP8 and MXFP4 weights, in the linear layer and in the experts' product."""

import functools
import re

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_infer.ops import Fp8Weights, Mxfp4Weights, fused_linear, grouped_matmul
from pallas_kernels.matmul import dense_matmul
from tests import oracle
from tests.ops.test_fused_linear import arguments
from tests.support import BF16, F32, ON_HOPPER, assert_rounded, normal

pytestmark = pytest.mark.filterwarnings("ignore:invalid value encountered in")
FP8 = "float8_e4m3fn"


def in_fp8(shape, block_size):
    """Weights, and what they stand for. Some values are subnormal."""
    *experts, inputs, outputs = shape
    rows, columns = block_size or (1, inputs)
    values = (normal(1, (*experts, outputs, inputs)) ** 5).clip(-448, 448).astype(FP8)
    scales = np.exp(normal(2, (*experts, -(-outputs // rows), -(-inputs // columns))) / 3)
    scales *= np.float32(inputs**-0.5 / 30)
    each = scales.repeat(rows, -2).repeat(columns, -1)[..., :outputs, :inputs]
    exact = (oracle.wide(values) * each).swapaxes(-1, -2)
    return Fp8Weights.create(values, scales, block_size=block_size), exact


def in_mxfp4(shape, _=None):
    (experts, inputs, outputs), rng = shape, np.random.default_rng(0)
    blocks = rng.integers(0, 256, (experts, outputs, inputs // 32, 16), np.uint8)
    scales = rng.integers(117, 122, blocks.shape[:3], np.uint8)
    return Mxfp4Weights.create(blocks, scales), oracle.mxfp4(blocks, scales)


def assert_close(actual, exact, error):
    chex.assert_shape(actual, exact.shape)
    errors = np.linalg.norm(oracle.wide(actual) - exact, axis=1)
    assert (errors <= error * np.linalg.norm(exact, axis=1)).all()


def test_the_last_block_may_be_short():
    weights = Fp8Weights.create(np.ones((200, 4), FP8), [[1.0], [2.0]], block_size=(128, 128))
    assert weights.dequantize()[3].tolist() == [1] * 128 + [2] * 72
    weights, exact = in_fp8((2, 50, 20), (16, 12))
    assert_rounded(weights.dequantize(), exact, F32)


def test_quantising_rounds_each_weight_to_four_bits_whatever_its_columns_size():
    weights = normal(0, (2, 64, 4)) * np.float32([1e-20, 1, 1e20, 0])
    actual = np.asarray(Fp8Weights.quantize(weights).dequantize())
    assert (abs(actual - weights) <= abs(weights) / 16 + abs(weights).max(1)[:, None] / 4e5).all()


def test_every_mxfp4_code_has_its_value():
    weights, exact = in_mxfp4((2, 64, 16))
    np.testing.assert_array_equal(weights.dequantize(), exact)


LINEARS = [
    (5, 256, 128, "norm_weight bias gated residual", (128, 128)),
    (20, 256, 64, "norm_weight gated", None),
]
if ON_HOPPER:
    LINEARS += [
        (tokens, *sizes, block_size)
        for sizes in ((4096, 6144, "norm_weight bias"), (12288, 4096, "residual"))
        for tokens, block_size in ((1, None), (16, (128, 128)), (300, (128, 128)))
    ]
    LINEARS += [(8, 4096, 12288, "norm_weight gated", None), (9, 896, 4864, "gated bias", None)]
    LINEARS += [(3, 128, 192, "", (64, 128)), (40, 1024, 192, "gated bias", (64, 128))]


@pytest.mark.hopper
@pytest.mark.parametrize("case", LINEARS, ids=str)
def test_a_linear_layer_multiplies_by_the_stored_values(implementation, case):
    given = arguments(*case[:4])
    given["x"][0] *= 2.0**-30 if "norm" not in case[3] else 1
    weights, exact = in_fp8(given.pop("weights").shape, case[4])
    actual = fused_linear(weights=weights, **given, implementation=implementation)
    assert_close(actual, oracle.linear(weights=exact, **given), 8e-3)


@pytest.mark.hopper
@pytest.mark.parametrize("block_size", [None, (128, 128)], ids=str)
def test_a_quantised_input_has_four_bits(implementation, block_size):
    sizes = (300, 4096, 1024) if ON_HOPPER else (8, 256, 64)
    x, (weights, exact) = normal(0, sizes[:2], BF16), in_fp8(sizes[1:], block_size)
    x[0] *= 1000
    actual = fused_linear(x, weights, quantize_input=True, implementation=implementation)
    rounded = oracle.in_fp8(x, block_size[1] if block_size else sizes[1])
    assert_close(actual, rounded @ exact, 6e-3)
    assert np.linalg.norm((rounded - oracle.wide(x)) @ exact) > 0.015 * np.linalg.norm(
        rounded @ exact
    )


MANY_TOKENS = [(256, 256, 256, "norm_weight residual")]
if ON_HOPPER:
    MANY_TOKENS += [(512, 4096, 12288, "norm_weight gated"), (2048, 12288, 4096, "residual")]
    MANY_TOKENS += [(768, 896, 4864, "gated residual"), (1024, 1024, 6144, "norm_weight")]
    MANY_TOKENS += [(64, 28672, 128, "norm_weight gated bias")]


@pytest.mark.hopper
@pytest.mark.parametrize("case", MANY_TOKENS, ids=str)
def test_the_input_is_quantised_after_its_norm(implementation, case, monkeypatch):
    monkeypatch.setattr(dense_matmul, "_LEAST_USE", 0)  # so that small shapes reach that kernel
    given = arguments(*case)
    weights, exact = in_fp8(given.pop("weights").shape, None)
    given["x"][1] = 0
    actual = fused_linear(
        weights=weights, **given, quantize_input=True, implementation=implementation
    )
    x = oracle.wide(given.pop("x"))
    if "norm_weight" in given:
        x *= given.pop("norm_weight") / np.sqrt((x * x).mean(axis=1, keepdims=True) + given["eps"])
    # On a GPU, XLA skips the norm's rounding to bfloat16.
    x = x.astype(F32 if ON_HOPPER and implementation == "xla" else BF16)
    assert_close(actual, oracle.linear(oracle.in_fp8(x, case[1]), exact, **given), 0.015)


def test_a_few_tokens_meet_weights_that_16_bits_could_not_hold():
    weights = Fp8Weights.create(np.ones((1, 3), FP8), [[1 + 2**-12, 1]], block_size=(1, 2))
    x = np.array([[1, 0, -1]], BF16)
    assert fused_linear(x, weights, implementation="xla").item() == 2**-12


# Rows in a tile, inputs, outputs, the weights' format, and whether they are gated
GROUPED = [(8, 256, 64, in_fp8, True), (8, 192, 128, in_mxfp4, False)]
if ON_HOPPER:
    GROUPED += [(rows, 2048, 768, in_fp8, rows > 8) for rows in (8, 32, 128)]
    GROUPED += [(rows, 2880, 2880, in_mxfp4, False) for rows in (8, 16, 32, 64, 128)]
    GROUPED += [(128, 256, 128, in_mxfp4, True), (8, 64, 64, in_mxfp4, False)]


@pytest.mark.hopper
@pytest.mark.parametrize(("rows", "inputs", "outputs", "build", "gated"), GROUPED)
def test_each_tile_gets_its_experts_stored_values(
    implementation, rows, inputs, outputs, build, gated
):
    experts = np.array([2, -1, 0, *[2, 2, -1, 0, 0] * 4 * ON_HOPPER])
    x = normal(0, (len(experts), rows, inputs), BF16)
    weights, exact = build((3, inputs, outputs * (1 + gated)), (128, 128))
    exact = np.concatenate(
        [oracle.wide(a) @ exact[e] * (e >= 0) for a, e in zip(x, experts, strict=True)]
    )
    options = {"gated": gated, "implementation": implementation}
    actual = grouped_matmul(x.reshape(-1, inputs), weights, experts, **options)
    assert_close(actual, oracle.gated("silu", exact) if gated else exact, 8e-3 if gated else 4e-3)


@pytest.mark.parametrize("build", [in_fp8, in_mxfp4])
def test_the_input_has_a_gradient_and_float32_stays_exact(build):
    (weights, exact), x = build((2, 32, 6), (4, 16)), normal(0, (3, 32))
    with jax.default_matmul_precision("highest"):
        out, pull = jax.vjp(lambda x: grouped_matmul(x, weights, [1]), x)
        assert_rounded(out, oracle.wide(x) @ exact[1], F32, 1e-6)
        assert_rounded(pull(jnp.ones((3, 6)))[0][0], exact[1].sum(axis=1), F32, 1e-6)


@pytest.mark.parametrize("block_size", [None, (4, 16)], ids=str)
def test_a_quantised_input_may_be_empty_and_has_a_gradient_of_any_size(block_size):
    weights, exact = in_fp8((32, 6), block_size)
    linear = functools.partial(fused_linear, weights=weights, quantize_input=True)
    chex.assert_shape(linear(np.ones((0, 32))), (0, 6))
    sizes = np.float32([[1e-6], [1e6]])
    (gradient,) = jax.vjp(linear, normal(0, (2, 32)))[1](sizes.repeat(6, axis=1))
    assert_close(gradient, sizes * exact.sum(axis=1), 1e-5)


ONES = np.ones((4, 4), FP8)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Fp8Weights.create(np.ones((4, 4)), [[1.0]]), "must have dtype float8_e4m3fn"),
        (
            lambda: Fp8Weights.create(ONES, [[1.0]]),
            "scales must have shape [row_blocks=4, groups=1]",
        ),
        (lambda: Fp8Weights.create(ONES, [[1.0]], block_size=4), "block_size must be a number of"),
        (lambda: Mxfp4Weights.create(*[np.ones((1, 1, 1), "uint8")] * 2), "blocks must have shape"),
        (lambda: fused_linear([[1.0]], Fp8Weights.quantize(np.ones((2, 1)))), "shape [inputs=1,"),
        (lambda: fused_linear([[1.0]], [[1.0]], quantize_input=True), "unless the weights are Fp8"),
    ],
)
def test_is_refused(call, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        call()
