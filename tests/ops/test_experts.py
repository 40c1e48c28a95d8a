import re

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from jax_infer.ops import group_by_expert, grouped_matmul, select_experts
from tests import oracle
from tests.support import BF16, F16, F32, ON_HOPPER, assert_rounded, normal

# The interpreter multiplies in NumPy, which warns of the NaN in a tile's stale rows.
pytestmark = pytest.mark.filterwarnings("ignore:invalid value encountered in matmul")


@pytest.mark.parametrize(
    ("renormalize", "expected"), [(True, [0.731059, 0.268941]), (False, [0.643914, 0.236883])]
)
def test_the_weights_are_the_highest_of_the_softmax(renormalize, expected):
    weights, ids = select_experts([[0.0, 1.0, 2.0, -1.0]], 2, renormalize=renormalize)
    np.testing.assert_allclose(weights, [expected], atol=1e-6)
    assert ids.tolist() == [[2, 1]]


def test_a_bias_chooses_experts_but_does_not_weigh_them():
    logits, bias = np.array([[0.0, 1.0, 2.0], [-200.0] * 3]), [1.0, 0.0, 0.0]
    weights, ids = select_experts(logits, 2, scoring="sigmoid", bias=bias)
    scores = 1 / (1 + np.exp(-logits[0, [0, 2]]))
    np.testing.assert_allclose(weights, [scores / scores.sum(), [0, 0]], atol=1e-6)
    assert ids.tolist() == [[0, 2], [0, 1]]


# Tokens, experts, and experts for a token
ROUTERS = [(5, 6, 2)] + [
    (8, 128, 8),
    (1, 32, 4),
    (8192, 128, 8),
    (301, 512, 22),
    (9, 72, 10),
] * ON_HOPPER


@pytest.mark.parametrize("sizes", ROUTERS, ids=str)
@pytest.mark.parametrize("scoring", ["softmax", "sigmoid"])
def test_the_best_experts_are_chosen_and_ties_go_to_the_lower_id(implementation, sizes, scoring):
    logits, top_k = np.round(normal(0, sizes[:2]) * 4) / 2 - 1.25, sizes[2]
    logits[-1, 1], bias = -np.inf, None if scoring == "softmax" else -(np.arange(sizes[1]) % 2.0)
    odds = np.exp(oracle.wide(logits))
    scores = odds / (odds.sum(axis=1, keepdims=True) if bias is None else 1 + odds)
    best = np.argsort(-scores if bias is None else -scores - bias, kind="stable")[:, :top_k]
    exact = np.take_along_axis(scores, best, 1)
    options = {"scoring": scoring, "bias": bias, "renormalize": bias is not None}
    weights, ids = select_experts(logits, top_k, **options, implementation=implementation)
    np.testing.assert_array_equal(ids, best)
    assert_rounded(weights, exact if bias is None else exact / exact.sum(1)[:, None], F32, 1e-6)


def test_a_router_that_gives_nan_still_chooses_distinct_experts(implementation):
    logits = np.array([[np.nan] * 4, [-np.nan] * 4, [-np.inf] * 4], F32)
    weights, ids = select_experts(logits, 3, implementation=implementation)
    assert np.isnan(weights).all()
    assert ids.tolist() == [[0, 1, 2]] * 3


@pytest.mark.parametrize("sizes", [(65, 3, 2), *ROUTERS[1:]], ids=str)
def test_each_choice_gets_a_row_in_a_tile_of_its_expert(implementation, sizes):
    tokens, experts, top_k = sizes
    ids = np.random.default_rng(0).integers(-2, experts + 2, (tokens, top_k))
    ids[ids == 1] = 0
    groups = group_by_expert(jnp.array(ids), experts, implementation=implementation)
    chex.assert_trees_all_equal(
        groups.tile_experts,
        group_by_expert(jnp.array(ids), experts, implementation="xla").tile_experts,
    )
    wide = groups.dispatch(np.tile(numbers := np.arange(1.0, tokens + 1)[:, None], 2048))
    rows = wide[:, :1]
    assert (wide == rows).all()
    labels = np.repeat(groups.tile_experts + 1, len(rows) // len(groups.tile_experts))[:, None]
    is_valid = (ids >= 0) & (ids < experts)
    assert np.count_nonzero(rows) == is_valid.sum()
    for place, weights in enumerate(np.eye(top_k)):
        actual = groups.combine(
            np.asarray(rows) * np.asarray(labels), np.broadcast_to(weights, ids.shape)
        )
        np.testing.assert_array_equal(actual, numbers * ((ids + 1) * is_valid)[:, place, None])


def mixture(x, matrices, ids, weights, **options):
    groups = group_by_expert(ids, len(matrices), **options)
    return groups.combine(
        grouped_matmul(groups.dispatch(x), matrices, groups.tile_experts), weights
    )


@given(arrays(np.int32, (9, 2), elements=st.integers(-1, 4)), st.sampled_from([1, 4, None]))
def test_no_token_is_dropped_however_they_are_routed(ids, tile_rows):
    x, matrices, weights = normal(0, (9, 3)), normal(1, (5, 3, 4)), normal(2, (9, 2))
    actual = mixture(x, matrices, ids, weights, tile_rows=tile_rows)
    assert_rounded(actual, oracle.experts(x, matrices, ids, weights), F32, 1e-5)


def test_nan_stays_with_its_token_and_its_expert():
    x, matrices, weights = normal(0, (4, 3)), normal(1, (3, 3, 4)), normal(2, (4, 1))
    ids = np.array([[0], [0], [2], [-1]])
    exact = oracle.experts(x, matrices, ids, weights)
    x[[1, 3]] = matrices[1] = weights[3] = exact[1] = np.nan
    actual = mixture(x, matrices, jnp.array([[0], [0], [2], [3]]), weights)
    np.testing.assert_allclose(actual, exact, atol=1e-5)


# Rows in a tile, inputs and outputs
PRODUCTS = [(8, 128, 192, BF16), (128, 64, 256, BF16)]
if ON_HOPPER:
    PRODUCTS += [(rows, 2048, 1536, BF16) for rows in (8, 16, 32, 64, 128)]
    PRODUCTS += [(8, 768, 2048, F16), (128, 2880, 2880, BF16), (128, 704, 2816, BF16)]
    PRODUCTS += [(128, 2688, 1856, BF16), (128, 64, 128, BF16)]


@pytest.mark.parametrize(("rows", "inputs", "outputs", "dtype"), PRODUCTS)
def test_each_tile_gets_its_experts_weights(implementation, rows, inputs, outputs, dtype):
    experts = np.array([2, -1, 0, *[2, 2, -1, 0, 0] * 6 * ON_HOPPER])
    x = normal(0, (len(experts), rows, inputs), dtype)
    weights = normal(1, (3, inputs, outputs), dtype, inputs**-0.5)
    exact = np.stack(
        [oracle.wide(a) @ oracle.wide(weights[e]) for a, e in zip(x, experts, strict=True)]
    )
    exact[experts < 0], weights[1] = 0, np.nan
    actual = grouped_matmul(x.reshape(-1, inputs), weights, experts, implementation=implementation)
    assert_rounded(actual, exact.reshape(-1, outputs), dtype, 1e-4)


@pytest.mark.parametrize(("rows", "inputs", "outputs", "dtype"), PRODUCTS[::3])
def test_the_first_half_of_the_columns_can_gate_the_second(
    implementation, rows, inputs, outputs, dtype
):
    x, activation = normal(0, (rows, inputs), dtype), "silu" if rows > 8 else "gelu_pytorch_tanh"
    weights = normal(1, (2, inputs, 2 * outputs), dtype, inputs**-0.5)
    exact = oracle.gated(activation, oracle.wide(x) @ oracle.wide(weights[1]))
    options = {"gated": True, "activation": activation, "implementation": implementation}
    assert_rounded(grouped_matmul(x, weights, [1], **options), exact, dtype, 1e-4)


def test_the_gradient_is_that_of_a_dense_mixture():
    inputs, cotangent = (
        (normal(0, (20, 3)), normal(1, (4, 3, 5)), normal(2, (20, 4))),
        normal(3, (20, 5)),
    )

    def sparse(x, matrices, logits):
        weights, ids = select_experts(logits, 2)
        return mixture(x, matrices, ids, weights, tile_rows=4)

    def dense(x, matrices, logits):
        weights = jax.nn.softmax(logits, where=logits >= jnp.sort(logits)[:, 2:3])
        return jnp.einsum("ti,eio,te->to", x, matrices, weights)

    def gradient(function):
        return jax.jit(jax.grad(lambda inputs: (function(*inputs) * cotangent).sum()))(inputs)

    chex.assert_trees_all_close(gradient(sparse), gradient(dense), atol=1e-5)


def test_the_kernel_has_a_gradient_and_can_be_mapped(implementation):
    x, weights = normal(0, (2, 8, 64), BF16), normal(1, (2, 64, 64), BF16, 0.1)

    def total(x):
        return grouped_matmul(x, weights, [1], implementation=implementation).astype(F32).sum()

    exact = np.broadcast_to(oracle.wide(weights[1]).sum(axis=1), x.shape)
    assert_rounded(jax.vmap(jax.grad(total))(x), exact, BF16, 1e-4)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: select_experts([[1.0]], 2), "top_k must be an integer from 1 to 1"),
        (lambda: select_experts([[1.0]], 1, scoring="tanh"), "scoring must be 'softmax' or"),
        (lambda: grouped_matmul([[1.0]], [[[1.0]]], [0], gated=True), "an even number of columns"),
        (lambda: grouped_matmul([[1.0]], [[[1.0]]], [0], activation="relu"), "activation must be"),
        (lambda: group_by_expert([[2]], 2), "each of expert_ids must be from -1 to 1"),
        (
            lambda: group_by_expert([[0]], 2).dispatch(np.ones((2, 1))),
            "x must have shape [tokens=1",
        ),
        (lambda: grouped_matmul(np.ones((3, 1)), np.ones((1, 1, 1)), [0, 0]), "of tiles=2 rows"),
    ],
)
def test_is_refused(call, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        call()
