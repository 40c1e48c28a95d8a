import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_infer.ops import apply_rope, rope_cache
from tests import oracle
from tests.support import (
    BF16,
    DTYPES,
    F16,
    F32,
    ON_HOPPER,
    assert_rounded,
    lowered_kernels,
    normal,
    shaped,
)

# Every number of queries a KV head up to 16, across head sizes, dtypes and KV head counts.
WHOLE = [
    (group * kv_heads, kv_heads, (64, 128)[group // 2 % 2], DTYPES[group % 3])
    for group, kv_heads in enumerate([2, 5, 3, 8, 1, 2, 4, 8, 1, 3, 1, 2, 1, 1, 2, 1], start=1)
] + [(32, 8, 64, BF16), (32, 32, 128, BF16), (1, 1, 64, BF16)]
# Then the rotary width, and whether pairs are interleaved.
OTHERS = [
    (32, 8, 128, BF16, 128, True),
    (17, 3, 80, F16, 80, False),
    (5, 1, 80, F32, 20, True),
    (4, 4, 80, BF16, 32, False),
    (9, 2, 96, BF16, 96, True),
    (16, 1, 96, F32, 24, False),
    (8, 4, 256, BF16, 256, False),
    (3, 2, 256, F16, 64, True),
    (2, 1, 14, BF16, 12, False),
]
SHAPES = pytest.mark.parametrize(
    ("heads", "kv_heads", "head_dim", "dtype", "rotary_dim", "interleaved"),
    [(*shape, shape[2], False) for shape in WHOLE] + OTHERS,
)


def table(width, positions=512):
    return rope_cache({"head_dim": width}, positions)


@SHAPES
def test_matches_the_oracle(
    implementation, heads, kv_heads, head_dim, dtype, rotary_dim, interleaved
):
    tokens = 1025 if ON_HOPPER else 4
    q, k = (normal(n, (tokens, n, head_dim), dtype) for n in (heads, kv_heads))
    positions, cache = np.resize([511, -1, 0, 37, 5], tokens), table(rotary_dim)
    options = {"interleaved": interleaved, "implementation": implementation}
    for actual, x in zip(apply_rope(q, k, positions, cache, **options), (q, k), strict=True):
        assert_rounded(actual, oracle.rope(x, positions, cache, interleaved), dtype, atol=1e-6)


@pytest.mark.parametrize("heads", [1, 5, *[32] * ON_HOPPER])
def test_in_place_gives_the_same_and_spares_what_is_not_donated(implementation, heads):
    tokens = 4099 if ON_HOPPER else 3
    q, k = (jnp.asarray(normal(n, (tokens, n, 64), BF16)) for n in (heads, 2))
    rope = functools.partial(apply_rope, implementation=implementation)
    lookup = np.resize([511, -1, 37], tokens), table(64)
    actual = rope(q, k, *lookup, in_place=True)
    chex.assert_trees_all_equal(actual, rope(q, k, *lookup))


@pytest.mark.kernel
@SHAPES
def test_lowers_for_cuda(
    as_if_on_hopper, heads, kv_heads, head_dim, dtype, rotary_dim, interleaved
):
    q, k = (shaped((9, n, head_dim), dtype) for n in (heads, kv_heads))
    op = functools.partial(apply_rope, interleaved=interleaved, implementation="pallas")
    assert lowered_kernels(op, q, k, shaped((9,), "int32"), table(rotary_dim)) == 1


@pytest.mark.parametrize(
    ("interleaved", "expected"),
    [
        (False, [-1.984111, 1.959901, 2.462378, 4.0198, 5, 6, 7, 8]),
        (True, [-1.14264, 1.922076, 2.959851, 4.0298, 5, 6, 7, 8]),
    ],
)
def test_partial_rotary_in_both_pairings(implementation, interleaved, expected):
    x = np.arange(1.0, 9.0).reshape(1, 1, 8)
    q, _ = apply_rope(x, x, [1], table(4), interleaved=interleaved, implementation=implementation)
    chex.assert_trees_all_close(q[0, 0], np.array(expected), atol=1e-5)


@pytest.mark.kernel
def test_a_width_with_an_odd_half_is_left_to_xla(as_if_on_hopper):
    x = normal(0, (1, 2, 80))
    with pytest.raises(ValueError, match="divide by 4, not 80 and 10"):
        apply_rope(x, x, [7], table(10), implementation="pallas")
    assert_rounded(apply_rope(x, x, [7], table(10))[0], oracle.rope(x, [7], table(10)), F32, 1e-6)


def test_positions_outside_the_cache(implementation):
    x = normal(0, (4, 2, 64))
    x[0, 0, 0] = np.inf
    positions = jnp.array([-1, -(2**31), 512, 2**31 - 1])
    for actual in apply_rope(x, x, positions, table(64), implementation=implementation):
        chex.assert_trees_all_equal(actual[:2], x[:2])
        assert np.isnan(actual[2:]).all()


@pytest.mark.parametrize(("width", "interleaved"), [(64, False), (32, True)])
def test_the_gradient_turns_back(implementation, width, interleaved):
    x, cotangent, positions = normal(0, (3, 2, 64)), normal(1, (3, 2, 64)), [9, -1, 100]
    op = functools.partial(apply_rope, interleaved=interleaved, implementation=implementation)
    gradient = jax.grad(lambda q: (op(q, x, positions, table(width))[0] * cotangent).sum())(x)
    backwards = np.asarray(table(width)) * np.repeat([1, -1], width // 2)
    assert_rounded(
        gradient, oracle.rope(cotangent, positions, backwards, interleaved), F32, atol=1e-6
    )


def test_vmap_over_tokens_and_over_caches(implementation):
    x, positions = normal(0, (2, 3, 2, 64)), np.array([4, 0, 300])
    caches = jnp.stack([table(64), rope_cache({"head_dim": 64, "rope_theta": 1e6}, 512)])

    def op(x, cache):
        return apply_rope(x, x, positions, cache, implementation=implementation)[0]

    exact = np.stack([oracle.rope(one, positions, caches[0]) for one in x])
    assert_rounded(jax.vmap(op, (0, None))(x, caches[0]), exact, F32, atol=1e-6)
    exact = np.stack([oracle.rope(x[0], positions, cache) for cache in caches])
    assert_rounded(jax.vmap(op, (None, 0))(x[0], caches), exact, F32, atol=1e-6)
