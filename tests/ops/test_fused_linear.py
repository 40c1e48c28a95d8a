import functools
import re

import chex
import jax
import numpy as np
import pytest

from jax_infer.ops import fused_linear
from tests import oracle
from tests.support import BF16, F32, KERNEL, ON_HOPPER, assert_rounded, lowered_kernels, normal

pytestmark = pytest.mark.hopper

SIZES = "tokens", "width", "outputs", "extras"
SHAPES = [
    (5, 320, 128, "norm_weight bias gated residual"),
    (16, 128, 192, "residual"),
    (256, 320, 128, "norm_weight gated"),
]
# These split the sum over a cluster, evenly or not, and give a thread block several tiles.
REAL_SHAPES = [
    (1, 576, 960, "norm_weight"),
    (8, 2048, 3072, "norm_weight bias"),
    (13, 8192, 2048, "residual"),
    (16, 4096, 12288, "norm_weight gated"),
    (33, 896, 4864, "gated bias"),
    (256, 64, 128, "gated"),
    (768, 1088, 8320, "norm_weight gated"),
    (512, 1088, 8448, "norm_weight residual"),
]


def arguments(tokens, width, outputs, extras, dtype=BF16):
    columns = outputs * (2 if "gated" in extras else 1)
    optional = {
        "bias": normal(2, (columns,), dtype),
        "norm_weight": normal(3, (width,), dtype),
        "residual": normal(4, (tokens, outputs), dtype),
        "gated": True,
    }
    x = normal(0, (tokens, width), dtype, scale=3 if "norm_weight" in extras else 1)
    weights = normal(1, (width, columns), dtype, scale=width**-0.5)
    return {"x": x, "weights": weights, "eps": 0.5} | {
        name: optional[name] for name in extras.split()
    }


def assert_exact(actual, given):
    """Rounding the normalised input moves each product by up to 2**-9 of itself."""
    exact = oracle.linear(**given)
    assert_rounded(actual, exact, BF16, atol=0.05 if "norm_weight" in given else 1e-4)
    assert np.linalg.norm(oracle.wide(actual) - exact) < 4e-3 * np.linalg.norm(exact)


@pytest.mark.parametrize(SIZES, SHAPES + REAL_SHAPES * ON_HOPPER)
def test_matches_the_oracle_and_repeats(implementation, tokens, width, outputs, extras):
    given = arguments(tokens, width, outputs, extras)
    first, *others = (
        fused_linear(**given, implementation=implementation) for _ in range(1 + 20 * ON_HOPPER)
    )
    assert_exact(first, given)
    assert all(np.array_equal(first, other) for other in others)


@pytest.mark.kernel
@pytest.mark.parametrize(SIZES, [REAL_SHAPES[1], (256, 64, 8192, "norm_weight gated")])
def test_the_default_is_one_kernel_for_cuda(as_if_on_hopper, tokens, width, outputs, extras):
    given = arguments(tokens, width, outputs, extras)
    x, weights = given.pop("x"), given.pop("weights")
    assert lowered_kernels(functools.partial(fused_linear, **given), x, weights) == 1
    assert (
        lowered_kernels(
            functools.partial(fused_linear, **given), np.resize(x, (64, width)), weights
        )
        == 0
    )


def test_a_token_with_nan_spoils_no_other(implementation):
    given = arguments(*SHAPES[0])
    clean = np.array(fused_linear(**given, implementation=implementation))
    given["x"][2, 7] = clean[2] = np.nan
    actual = fused_linear(**given, implementation=implementation)
    np.testing.assert_array_equal(oracle.wide(actual), oracle.wide(clean))


@pytest.mark.skipif(not ON_HOPPER, reason="only a GPU starts a kernel before the last has ended")
def test_arrays_may_come_straight_from_the_kernel_before():
    def chain(x, weights, implementation):
        linear = functools.partial(fused_linear, implementation=implementation)
        for _ in range(4):
            x = linear(x, linear(weights, weights), residual=x)
        return x

    x, weights = normal(0, (16, 1024), BF16), normal(1, (1024, 1024), BF16, scale=1 / 40)
    actual, expected = (jax.jit(chain, static_argnums=2)(x, weights, i) for i in ("pallas", "xla"))
    chex.assert_trees_all_close(oracle.wide(actual), oracle.wide(expected), atol=0.1)


@pytest.mark.parametrize("name", ["x", "weights", "bias", "norm_weight", "residual"])
def test_the_gradient_is_the_oracles_slope(name):
    given = arguments(3, 8, 4, SHAPES[0][3], F32)
    direction, cotangent = oracle.wide(normal(5, given[name].shape)), normal(6, (3, 4))

    def exact(step):
        return (oracle.linear(**given | {name: given[name] + step * direction}) * cotangent).sum()

    gradient = jax.grad(lambda x: (fused_linear(**given | {name: x}) * cotangent).sum())(
        given[name]
    )
    slope = (exact(1e-5) - exact(-1e-5)) / 2e-5
    assert (np.asarray(gradient) * direction).sum() == pytest.approx(
        slope, rel=5e-3 if ON_HOPPER else 1e-4
    )


@pytest.mark.kernel
def test_the_kernel_works_under_vmap_and_grad():
    given = arguments(4, 64, 64, "norm_weight")
    batches = np.stack([x := given.pop("x"), -x[::-1]])

    def linear(x, using):
        return fused_linear(x, **given, implementation=using)

    assert_exact(jax.vmap(lambda x: linear(x, KERNEL))(batches)[1], given | {"x": batches[1]})
    gradient = jax.grad(lambda x, using: linear(x, using).sum())
    chex.assert_trees_all_equal(gradient(x, KERNEL), gradient(x, "xla"))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"weights": np.ones((63, 64), BF16)}, "weights must have shape [inputs=64, columns]"),
        ({"weights": np.ones((64, 64), F32)}, "weights must have dtype bfloat16"),
        ({"weights": np.ones((64, 5), BF16), "gated": True}, "an even number of columns"),
        ({"residual": np.ones((4, 64), BF16), "gated": True}, "[tokens=4, outputs=32]"),
        ({"eps": -1}, "eps must be a finite number of at least 0"),
    ],
)
def test_bad_arguments_are_named(changes, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        fused_linear(**arguments(4, 64, 64, "") | changes)


@pytest.mark.kernel
def test_a_shape_that_the_kernel_does_not_take():
    given = arguments(4, 72, 64, "")
    with pytest.raises(ValueError, match=r"cannot run fused_linear: .* not 72 and 64"):
        fused_linear(**given, implementation="interpret")
    assert_exact(fused_linear(**given), given)
