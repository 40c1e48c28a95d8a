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
    F32,
    ON_HOPPER,
    REFERENCE,
    assert_rounded,
    lowered_kernels,
    normal,
    read_json,
    shaped,
)

CASES = read_json(REFERENCE / "rope.json")["cases"]
BUILT = [c for c in CASES if c["rope_parameters_v5"]["rope_type"] in ("default", "llama3")]
# Every number of queries a KV head up to 16, across head sizes, dtypes and KV head counts.
SHAPES = [
    (group * kv_heads, kv_heads, (64, 128)[group // 2 % 2], DTYPES[group % 3])
    for group, kv_heads in enumerate([2, 5, 3, 8, 1, 2, 4, 8, 1, 3, 1, 2, 1, 1, 2, 1], start=1)
] + [(32, 8, 64, BF16), (32, 32, 128, BF16), (1, 1, 64, BF16)]


def table(width, positions=512):
    return rope_cache({"head_dim": width}, positions)


@pytest.mark.parametrize("case", BUILT, ids=lambda case: case["name"])
@pytest.mark.parametrize("spelling", ["old", "new"])
def test_tables_match_transformers(case, spelling):
    config = case["config"]
    if spelling == "new":
        config = {k: v for k, v in config.items() if "rope" not in k and "rotary" not in k}
        config["rope_parameters"] = case["rope_parameters_v5"]
    cache = rope_cache(config, 2048)
    chex.assert_shape(cache, (2048, case["rotary_dim"]))
    angles = np.outer(case["positions"], case["inv_freq"])
    # transformers takes its angles in float32.
    for expected in (
        np.hstack([case["cos"], case["sin"]]),
        np.hstack([np.cos(angles), np.sin(angles)]),
    ):
        chex.assert_trees_all_close(np.asarray(cache)[case["positions"]], expected, atol=3e-4)


@pytest.mark.parametrize("case", [c for c in CASES if c not in BUILT], ids=lambda c: c["name"])
def test_other_scalings_are_refused_by_name(case):
    with pytest.raises(ValueError, match=case["rope_parameters_v5"]["rope_type"]):
        rope_cache(case["config"], 16)


def test_an_unknown_parameter_is_refused_by_name():
    with pytest.raises(ValueError, match="mrope_section"):
        rope_cache({"head_dim": 8, "rope_scaling": {"mrope_section": [1, 1, 2]}}, 16)


def test_the_configs_original_length_overrides_the_blocks():
    config, key = BUILT[0]["config"], "original_max_position_embeddings"
    inside = config | {"rope_scaling": config["rope_scaling"] | {key: 16}}
    chex.assert_trees_all_equal(rope_cache(config | {key: 16}, 99), rope_cache(inside, 99))
    assert (rope_cache(inside, 99) != rope_cache(config, 99)).any()


def test_two_bases_side_by_side():
    bases = {"local": {"rope_theta": 1e4}, "global": {"rope_theta": 1e6}}
    config = {"head_dim": 4, "rope_parameters": bases}
    rows = [rope_cache(config, 101, layer_type=name)[100, :2] for name in bases]
    expected = [[0.862319, 0.540302], [0.862319, 0.995004]]
    chex.assert_trees_all_close(np.stack(rows), np.array(expected), atol=1e-6)
    with pytest.raises(ValueError, match="layer_type must be 'local' or 'global'"):
        rope_cache(config, 101)


def test_long_positions_keep_their_angles():
    cache = table(4, 131_073)
    chex.assert_trees_all_close(cache[40_950, 1], 0.459863, atol=1e-6)
    chex.assert_trees_all_close(cache[131_072, 1], np.cos(1310.72), atol=1e-7)


@pytest.mark.parametrize(("heads", "kv_heads", "head_dim", "dtype"), SHAPES)
def test_matches_the_oracle(implementation, heads, kv_heads, head_dim, dtype):
    tokens = 1025 if ON_HOPPER else 4
    q, k = (normal(n, (tokens, n, head_dim), dtype) for n in (heads, kv_heads))
    positions, cache = np.resize([511, -1, 0, 37, 5], tokens), table(head_dim)
    rotated = apply_rope(q, k, positions, cache, implementation=implementation)
    for actual, x in zip(rotated, (q, k), strict=True):
        assert_rounded(actual, oracle.rope(x, positions, cache), dtype, atol=1e-6)


@pytest.mark.kernel
@pytest.mark.parametrize(("heads", "kv_heads", "head_dim", "dtype"), SHAPES)
def test_lowers_for_cuda(as_if_on_hopper, heads, kv_heads, head_dim, dtype):
    q, k = (shaped((9, n, head_dim), dtype) for n in (heads, kv_heads))
    op = functools.partial(apply_rope, implementation="pallas")
    assert lowered_kernels(op, q, k, shaped((9,), "int32"), table(head_dim)) == 1


@pytest.mark.parametrize(
    ("interleaved", "expected"),
    [
        (False, [-1.984111, 1.959901, 2.462378, 4.0198, 5, 6, 7, 8]),
        (True, [-1.14264, 1.922076, 2.959851, 4.0298, 5, 6, 7, 8]),
    ],
)
def test_partial_rotary_in_both_pairings(interleaved, expected):
    x = np.arange(1.0, 9.0).reshape(1, 1, 8)
    q, _ = apply_rope(x, x, [1], table(4), interleaved=interleaved)
    chex.assert_trees_all_close(q[0, 0], np.array(expected), atol=1e-5)


def test_positions_outside_the_cache(implementation):
    x = normal(0, (4, 2, 64))
    x[0, 0, 0] = np.inf
    positions = jnp.array([-1, -(2**31), 512, 2**31 - 1])
    for actual in apply_rope(x, x, positions, table(64), implementation=implementation):
        chex.assert_trees_all_equal(actual[:2], x[:2])
        assert np.isnan(actual[2:]).all()


def test_the_gradient_turns_back(implementation):
    x, cotangent, positions = normal(0, (3, 2, 64)), normal(1, (3, 2, 64)), [9, -1, 100]
    op = functools.partial(apply_rope, implementation=implementation)
    gradient = jax.grad(lambda q: (op(q, x, positions, table(64))[0] * cotangent).sum())(x)
    backwards = np.asarray(table(64)) * np.repeat([1, -1], 32)
    assert_rounded(gradient, oracle.rope(cotangent, positions, backwards), F32, atol=1e-6)


def test_vmap_over_tokens_and_over_caches(implementation):
    x, positions = normal(0, (2, 3, 2, 64)), np.array([4, 0, 300])
    caches = jnp.stack([table(64), rope_cache({"head_dim": 64, "rope_theta": 1e6}, 512)])

    def op(x, cache):
        return apply_rope(x, x, positions, cache, implementation=implementation)[0]

    exact = np.stack([oracle.rope(one, positions, caches[0]) for one in x])
    assert_rounded(jax.vmap(op, (0, None))(x, caches[0]), exact, F32, atol=1e-6)
    exact = np.stack([oracle.rope(x[0], positions, cache) for cache in caches])
    assert_rounded(jax.vmap(op, (None, 0))(x[0], caches), exact, F32, atol=1e-6)
