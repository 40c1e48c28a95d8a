import functools
import re

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_infer.ops import KVCache, rope_cache, split_qkv_into_cache, split_qkv_rmsnorm_rope
from tests import oracle
from tests.support import BF16, F16, F32, ON_HOPPER, assert_rounded, lowered_kernels, normal

SIZES = "heads", "kv_heads", "head_dim", "rotary_dim", "dtype"
SHAPES = [
    (32, 8, 128, 128, BF16),
    (16, 8, 128, 128, F16),
    (14, 2, 64, 64, F32),
    (17, 3, 80, 80, BF16),
    (5, 5, 96, 48, F16),
    (1, 1, 256, 64, BF16),
    (4, 2, 32, 32, F32),
]
POSITIONS = [511, -1, 0, 37]


def inputs(tokens=4, heads=2, kv_heads=1, head_dim=64, rotary_dim=64, dtype=F32):
    return [
        normal(0, (tokens, (heads + 2 * kv_heads) * head_dim), dtype, scale=3),
        np.resize(POSITIONS, tokens),
        rope_cache({"head_dim": rotary_dim}, 512),
        *(normal(seed, (head_dim,), dtype) for seed in (1, 2)),
    ]


def op(implementation, heads=2, kv_heads=1, **options):
    sizes = {"num_heads": heads, "num_kv_heads": kv_heads}
    return functools.partial(
        split_qkv_rmsnorm_rope, **sizes, **options, implementation=implementation
    )


def into_cache(args, cache, slots, **options):
    weights = dict(zip(("q_weight", "k_weight"), args[3:], strict=False))
    return split_qkv_into_cache(*args[:3], cache, slots, **weights, **options)


def assert_exact(actual, args, heads=2, eps=1e-6, dtype=F32):
    for part, exact in zip(actual, oracle.normed_qkv(*args, heads, eps), strict=True):
        assert_rounded(part, exact, dtype, atol=2e-6)


@pytest.mark.parametrize(SIZES, SHAPES)
def test_matches_the_oracle(implementation, heads, kv_heads, head_dim, rotary_dim, dtype):
    args = inputs(1025 if ON_HOPPER else 4, heads, kv_heads, head_dim, rotary_dim, dtype)
    assert_exact(op(implementation, heads, kv_heads, eps=0.5)(*args), args, heads, 0.5, dtype)


@pytest.mark.kernel
@pytest.mark.parametrize(SIZES, SHAPES)
def test_is_one_kernel_for_cuda(as_if_on_hopper, heads, kv_heads, head_dim, rotary_dim, dtype):
    args = inputs(9, heads, kv_heads, head_dim, rotary_dim, dtype)
    assert lowered_kernels(op("pallas", heads, kv_heads), *args) == 1
    cache = KVCache.create(2, kv_heads, head_dim, dtype=dtype)
    assert lowered_kernels(into_cache, args, cache, np.arange(9)) == 1


@pytest.mark.parametrize(SIZES, SHAPES[:: 1 if ON_HOPPER else 3])
def test_writing_the_cache_too_changes_only_the_tokens_slots(
    implementation, heads, kv_heads, head_dim, rotary_dim, dtype
):
    args = inputs(6, heads, kv_heads, head_dim, rotary_dim, dtype)
    cache = KVCache(jnp.asarray(normal(5, (3, kv_heads, 2, 64, head_dim), dtype)))
    slots = jnp.array([191, 0, -1, 64, 192, 63])
    q, k, v = op(implementation, heads, kv_heads)(*args)
    actual = into_cache(args, cache, slots, implementation=implementation)
    chex.assert_trees_all_equal(actual, (q, cache.write(k, v, slots)))


@pytest.mark.parametrize("interleaved", [False, True])
def test_without_weights_the_cache_gets_what_rope_alone_gives(implementation, interleaved):
    qkv, positions, table = args = inputs(4, 3, 1, 64, 32, BF16)[:3]
    cache = KVCache.create(1, 1, 64, dtype=BF16)
    options = {"interleaved": interleaved, "implementation": implementation}
    q, cache = into_cache(args, cache, range(4), **options)
    heads = qkv.reshape(4, 5, 64)
    exact = oracle.rope(heads[:, :4], positions, table, interleaved)
    keys, values = cache._pages[0, 0, :, :4]
    assert_rounded(jnp.concatenate([q, keys[:, None]], axis=1), exact, BF16, atol=2e-6)
    chex.assert_trees_all_equal(values, heads[:, 4])


def test_the_gradient_passes_through_the_cache(implementation):
    (qkv, *rest), cache = inputs(), KVCache.create(1, 1, 64, dtype=F32)

    def total(split, qkv):
        return sum(jnp.sin(x).sum() for x in jax.tree.leaves(split([qkv, *rest])))

    fused = functools.partial(
        into_cache, cache=cache, slots=range(4), implementation=implementation
    )
    expected = jax.grad(total, 1)(lambda args: op("xla")(*args), qkv)
    chex.assert_trees_all_close(jax.grad(total, 1)(fused, qkv), expected, atol=1e-5)


def test_a_row_that_does_not_fit_the_cache_is_refused():
    cache = KVCache.create(1, 2, 64, dtype=F32)
    with pytest.raises(ValueError, match=re.escape("(heads + 2 * 2) * 64 for this cache, got 256")):
        into_cache(inputs(), cache, range(4))


def test_heads_of_zeros_and_heads_whose_squares_pass_float16(implementation):
    args = inputs(dtype=F16)
    args[0][0], args[0][2] = 0, 60_000
    args[3:] = (weight.astype(np.float32) for weight in args[3:])
    assert_exact(op(implementation)(*args), args, dtype=F16)


def test_a_position_past_the_cache_spoils_only_its_q_and_k(implementation):
    qkv, _, *rest = inputs()
    q, k, v = op(implementation)(qkv, jnp.array([512, 2**31 - 1, 3, -(2**31)]), *rest)
    assert all(np.isnan(x[:2]).all() for x in (q, k))
    assert_exact((q[2:], k[2:], v[2:]), (qkv[2:], [3, -1], *rest))
    chex.assert_trees_all_equal(v[:, 0], qkv[:, -64:])


def test_no_tokens(implementation):
    chex.assert_shape(op(implementation)(*inputs(0)), [(0, 2, 64), (0, 1, 64), (0, 1, 64)])


@pytest.mark.parametrize("argument", [0, 3, 4], ids=["qkv", "q_weight", "k_weight"])
def test_the_gradient_is_the_oracles_slope(implementation, argument):
    args, cotangent = inputs(), normal(3, (4, 4, 64))
    direction = normal(4, args[argument].shape).astype(np.float64)

    def loss(*args):
        return (jnp.concatenate(op(implementation)(*args), axis=1) * cotangent).sum()

    def exact(step):
        moved = [x + step * direction if i == argument else x for i, x in enumerate(args)]
        return (np.concatenate(oracle.normed_qkv(*moved, 2, 1e-6), axis=1) * cotangent).sum()

    slope = (np.asarray(jax.grad(loss, argument)(*args)) * direction).sum()
    assert slope == pytest.approx((exact(1e-5) - exact(-1e-5)) / 2e-5, rel=1e-4)


def test_vmap_over_batches_and_over_weights(implementation):
    qkv, positions, cache, *weights = inputs()
    batches, stacked = np.stack([qkv, -qkv[::-1]]), np.stack(weights)
    out = jax.vmap(lambda x: op(implementation)(x, positions, cache, *weights))(batches)
    assert_exact([x[1] for x in out], (batches[1], positions, cache, *weights))
    out = jax.vmap(lambda w: op(implementation)(qkv, positions, cache, w, w))(stacked)
    assert_exact([x[1] for x in out], (qkv, positions, cache, weights[1], weights[1]))


@pytest.mark.kernel
def test_a_shape_that_the_kernel_does_not_take():
    args = inputs(head_dim=12, rotary_dim=12)
    with pytest.raises(ValueError, match=r"cannot run split_qkv_rmsnorm_rope: .* not 12 and 12"):
        op("interpret")(*args)
    assert_exact(op(None)(*args), args)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"num_heads": 3}, "(3 + 2 * 1) * 64 = 320, got 256"),
        ({"num_kv_heads": 0}, "num_kv_heads must be an integer of at least 1"),
        ({"k_weight": np.ones(63)}, "k_weight must have shape"),
        ({"positions": [0, 1, 2, 512]}, "positions must"),
        ({"cos_sin_cache": np.ones((4, 66), np.float32)}, "at most head_dim=64, got 66"),
        ({"eps": -1}, "eps must be a finite number of at least 0"),
    ],
)
def test_bad_arguments_are_named(changes, message):
    names = "qkv", "positions", "cos_sin_cache", "q_weight", "k_weight"
    with pytest.raises(ValueError, match=re.escape(message)):
        op(None)(**dict(zip(names, inputs(), strict=True)) | changes)
