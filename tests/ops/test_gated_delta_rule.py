import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jax_infer.ops import gated_delta_rule
from tests import oracle
from tests.support import BF16, F32, ON_HOPPER, assert_rounded, normal


def inputs(tokens, slots, key_heads=2, heads=4, key_dim=8, value_dim=4, dtype=F32):
    q, k = (normal(seed, (tokens, key_heads, key_dim)) for seed in (0, 1))
    q, k = (x / np.linalg.norm(x, axis=2, keepdims=True) for x in (q, k))
    g, beta = -np.exp(normal(2, (tokens, heads)) - 2), 1 / (1 + np.exp(normal(3, (tokens, heads))))
    v, states = (
        normal(4, (tokens, heads, value_dim), dtype),
        normal(5, (slots, heads, value_dim, key_dim)),
    )
    return q, k, v, g, beta, states


def assert_matches(arrays, lengths, slots, resume, **options):
    y, states = gated_delta_rule(*arrays, lengths, slots=slots, resume=resume, **options)
    exact = oracle.gated_delta_rule(*arrays, lengths or [1] * len(slots), slots, resume)
    assert_rounded(y, exact[0], arrays[2].dtype, 1e-5)
    assert_rounded(states, exact[1], F32, 1e-5)


@given(
    st.lists(st.integers(0, 10), min_size=4, max_size=4),
    st.permutations([-1, 0, 1, 2, 3]),
    st.lists(st.booleans(), min_size=4, max_size=4),
)
def test_any_packing_matches_the_oracle(lengths, slots, resume):
    assert_matches(inputs(40, 4), lengths, slots[:4], resume, chunk_size=4)


@pytest.mark.parametrize(
    "lengths", [None, [1, 700 if ON_HOPPER else 6, 2]], ids=["decode", "packed"]
)
def test_at_the_kernels_sizes(implementation, lengths):
    sizes = (16, 32, 128, 128) if ON_HOPPER else (1, 2, 32, 16)
    arrays = inputs(sum(lengths) + 1 if lengths else 3, 3, *sizes, BF16)
    assert_matches(arrays, lengths, [2, 0, -1], [False, True, True], implementation=implementation)


CHUNKED = [([70, 3, 20], (1, 1, 64, 64))]
if ON_HOPPER:
    CHUNKED += [([700, 3, 64, 16, 1, 129, 2000], (16, 32, 128, 128)), ([33] * 40, (2, 2, 64, 192))]


@pytest.mark.parametrize(("lengths", "sizes"), CHUNKED, ids=str)
def test_prompts_in_bfloat16_keep_apart_and_take_keys_that_are_alike(
    implementation, lengths, sizes
):
    q, k, v, g, beta, states = inputs(sum(lengths) + 2, len(lengths), *sizes, BF16)
    k[10:60], beta[10:60], g[10:60], g[5] = k[10], 0.99, 0, -np.inf
    q, k, slots = q.astype(v.dtype), k.astype(v.dtype), np.arange(len(lengths))[::-1]
    resume, poisoned = slots % 2 == 0, slice(lengths[0], lengths[0] + lengths[1])
    exact = oracle.gated_delta_rule(q, k, v, g, beta, states, lengths, slots, resume)
    for x in (q, k, v, g, beta, exact[0]):
        x[poisoned] = np.nan
    exact[1][slots[1]] = np.nan
    own = {"slots": slots, "resume": resume, "implementation": implementation}
    with jax.default_matmul_precision("highest"):
        y, states = gated_delta_rule(q, k, v, g, beta, states, lengths, **own)
    assert_rounded(y, exact[0], BF16, 1e-4)
    assert_rounded(states, exact[1], F32, 1e-4)


def test_nan_stays_in_its_sequence():
    arrays = inputs(12, 3)
    clean = gated_delta_rule(*arrays, [3, 4, 3])
    for x in arrays[:5]:
        x[[4, 11]] = np.nan
    y, states = gated_delta_rule(*arrays, [3, 4, 3])
    others = np.r_[0:3, 7:12]
    chex.assert_trees_all_equal((y[others], states[::2]), (clean[0][others], clean[1][::2]))
    assert np.isnan(y[4]).all()


def test_the_gradient_in_chunks_is_that_of_decoding_each_token():
    arrays, cotangent = inputs(7, 1), normal(6, (7, 4, 4))

    def by_token(*arrays):
        def step(states, token):
            return gated_delta_rule(*(x[None] for x in token), states, None)[::-1]

        return jax.lax.scan(step, arrays[-1], arrays[:-1])[1][:, 0]

    def gradient(function):
        return jax.jit(jax.grad(lambda arrays: jnp.sum(function(*arrays) * cotangent)))(arrays)

    in_chunks = gradient(lambda *arrays: gated_delta_rule(*arrays, [7], chunk_size=4)[0])
    chex.assert_trees_all_close(in_chunks, gradient(by_token), atol=1e-5)


def test_key_heads_have_to_divide_the_heads():
    with pytest.raises(ValueError, match="the heads of q and k must divide the 4 of v, got 3"):
        gated_delta_rule(*inputs(1, 1, key_heads=3), None)
