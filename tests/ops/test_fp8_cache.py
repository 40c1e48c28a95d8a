"""Attention over an FP8 cache is exact attention over its keys and values as they are stored."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_infer.ops import KVCache, ragged_paged_attention, rope_cache, split_qkv_into_cache
from tests import oracle
from tests.ops.test_attention import PAGE, tolerance
from tests.ops.test_attention_options import EVERY, options_of
from tests.support import BF16, F16, F32, ON_HOPPER, assert_rounded, normal

pytestmark = pytest.mark.filterwarnings("ignore:invalid value encountered in matmul")
FP8 = jnp.float8_e4m3fn


def assert_matches(head_dim, group, dtype, own, implementation):
    """Every slot first holds NaN. The first sequence's values are far past FP8's own range."""
    lengths, counts = [2 * PAGE + 20, PAGE + 7], [1, 40]
    if ON_HOPPER:
        lengths, counts = [*lengths, 3000, 1, 700], [*counts, 1, 1, 700]
    width, options = -(-max(lengths) // PAGE), options_of(2 * group, **own)
    table = np.random.default_rng(0).permutation(len(lengths) * width).reshape(-1, width)
    stale = np.full((table.size * PAGE, 2, head_dim), np.nan, dtype)
    cache = KVCache.create(table.size, 2, head_dim, dtype=FP8).write(
        stale, stale, range(len(stale))
    )
    q, exact = normal(0, (sum(counts), 2 * group, head_dim), dtype, scale=2), []
    for row, (length, count) in enumerate(zip(lengths, counts, strict=True)):
        k, v = (normal(2 * row + i, (length, 2, head_dim), dtype) for i in (1, 2))
        v, places = v * v.dtype.type(1 if row else 1024), np.arange(length)
        cache = cache.write(k, v, table[row, places // PAGE] * PAGE + places % PAGE)
        k, v = (oracle.in_fp8(x, head_dim) for x in (k, v))
        for end in range(length - count + 1, length + 1):
            exact.append(oracle.attention(q[len(exact)], k[:end], v[:end], **options))
    paged = q, cache, table, lengths, counts
    actual = ragged_paged_attention(*paged, **options, implementation=implementation)
    error = 3 * tolerance(BF16 if dtype == F16 else dtype)
    assert_rounded(actual[:1], np.stack(exact[:1]), dtype, 1024 * error)
    assert_rounded(actual[1:], np.stack(exact[1:]), dtype, error)


CASES = [(64, 2, BF16, EVERY)]
CASES += [(128, 4, BF16, {}), (128, 16, F16, EVERY), (256, 1, BF16, {})] * ON_HOPPER


@pytest.mark.hopper
@pytest.mark.parametrize("case", CASES, ids=str)
def test_decoding_and_prompts(implementation, case):
    assert_matches(*case, implementation)


def test_float32_adds_no_other_rounding():
    assert_matches(12, 1, F32, {}, "xla")


def test_the_fused_split_writes_it_too_and_nan_is_kept(implementation):
    qkv, table = normal(0, (4, 3, 16)), rope_cache({"head_dim": 16}, 8)
    qkv[2, 2, 5], empty = np.nan, KVCache.create(2, 1, 16, dtype=FP8)
    slots, own = [0, -1, PAGE, -1], {"implementation": implementation}
    q, cache = split_qkv_into_cache(qkv.reshape(4, -1), [0] * 4, table, empty, slots, **own)
    out = ragged_paged_attention(q[:2], cache, [[0], [1]], [1, 1], [1, 1])
    assert_rounded(out[0], oracle.in_fp8(qkv[0, 2:], 16), F32)
    assert np.isnan(out[1]).all()


def test_a_write_makes_no_copy_of_the_cache():
    cache, k = KVCache.create(64, 2, 64, dtype=FP8), np.ones((1, 2, 64), np.float32)
    compiled = jax.jit(lambda own: own.write(k, k, [0]), donate_argnums=0).lower(cache).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < cache._pages.nbytes / 8
