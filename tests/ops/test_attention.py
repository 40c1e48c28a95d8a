import functools
import re

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.pallas import mosaic_gpu as plgpu

from jax_infer.ops import (
    KVCache,
    paged_attention,
    prefill_attention,
    ragged_paged_attention,
    segment_ids,
)
from pallas_kernels.attention import bundles
from pallas_kernels.common.chip import Chip
from tests import oracle
from tests.support import (
    BF16,
    DTYPES,
    F32,
    KERNEL,
    ON_HOPPER,
    assert_rounded,
    lowered_kernels,
    normal,
    shaped,
)

# The interpreter multiplies in NumPy, which warns of the NaN left in unused slots.
pytestmark = pytest.mark.filterwarnings("ignore:invalid value encountered in matmul")

PAGE = KVCache.create(1, 1, 1, dtype=F32).page_size
# Every number of queries a KV head up to 16, across head sizes and dtypes.
SHAPES = [(g, (64, 128)[g // 2 % 2], DTYPES[g % 3]) for g in range(1, 17)]
SHAPES += [(3, 64, BF16), (4, 64, BF16), (64, 128, BF16)]

find_bundles = jax.jit(bundles.find_bundles, static_argnums=(2, 3))


def tolerance(dtype):
    """The weights of the values are rounded to the cache's dtype."""
    return float(jnp.finfo(dtype).eps) + 3e-6


def filled_cache(lengths, kv_heads, head_dim, dtype):
    """Sequences in shuffled pages of a cache that is otherwise NaN."""
    pages = [-(-length // PAGE) for length in lengths]
    order = iter(np.random.default_rng(0).permutation(sum(pages) + 1))
    table = np.full((len(lengths), max(pages) + 1), -1)
    slots = []
    for row, count, length in zip(table, pages, lengths, strict=True):
        row[:count] = [next(order) for _ in range(count)]
        slots += [row[i // PAGE] * PAGE + i % PAGE for i in range(length)]
    k, v = (normal(seed, (sum(lengths), kv_heads, head_dim), dtype) for seed in (1, 2))
    cache = KVCache.create(sum(pages) + 1, kv_heads, head_dim, dtype=dtype)
    cache = jax.tree.map(lambda x: jnp.full_like(x, jnp.nan), cache).write(k, v, slots)
    ends = np.cumsum(lengths)[:-1]
    return cache, table, list(zip(np.split(k, ends), np.split(v, ends), strict=True))


def expected(q, sequences, scale=None):
    return np.stack([oracle.attention(x, *kv, scale) for x, kv in zip(q, sequences, strict=True)])


@pytest.mark.parametrize(("group", "head_dim", "dtype"), SHAPES)
def test_paged_matches_the_oracle(implementation, group, head_dim, dtype):
    lengths, kv_heads = [1, 0, 3 * PAGE + 5], 2 if group < 6 else 1
    if ON_HOPPER:
        lengths, kv_heads = [*lengths, PAGE - 1, PAGE, PAGE + 1, 2 * PAGE, 2000], 3
    cache, table, sequences = filled_cache(lengths, kv_heads, head_dim, dtype)
    q = normal(3, (len(lengths), kv_heads * group, head_dim), dtype)
    actual = paged_attention(q, cache, table, lengths, implementation=implementation)
    assert_rounded(actual, expected(q, sequences), dtype, tolerance(dtype))


@pytest.mark.kernel
@pytest.mark.parametrize(("group", "head_dim", "dtype"), SHAPES)
def test_paged_lowers_for_cuda(as_if_on_hopper, group, head_dim, dtype):
    q, cache = shaped((5, 3 * group, head_dim), dtype), KVCache.create(4, 3, head_dim, dtype=dtype)
    op = functools.partial(paged_attention, implementation="pallas")
    kernels = 1 if dtype == F32 else 2  # so few rows are split into parts, and joined
    assert lowered_kernels(op, q, cache, shaped((5, 7), "int32"), shaped((5,), "int32")) == kernels


@pytest.mark.parametrize("dtype", [F32, BF16])
def test_paged_with_many_rows_and_its_own_scale(implementation, dtype):
    lengths = np.resize([PAGE, 5 * PAGE + 1, 2 * PAGE, 30], 1025 if ON_HOPPER else 4)
    cache, table, sequences = filled_cache(lengths, 2, 64, dtype)
    q = normal(3, (len(lengths), 4, 64), dtype)
    actual = paged_attention(q, cache, table, lengths, scale=0.3, implementation=implementation)
    assert_rounded(actual, expected(q, sequences, 0.3), dtype, 2 * tolerance(dtype))


@pytest.mark.parametrize("dtype", [F32, BF16])
def test_paged_clamps_what_it_cannot_check(implementation, dtype):
    k, v = (normal(seed, (2 * PAGE, 1, 64), dtype) for seed in (1, 2))
    cache = KVCache.create(2, 1, 64, dtype=dtype).write(k, v, np.arange(2 * PAGE))
    q, table, lengths = normal(3, (3, 1, 64), dtype), [[-5], [2**30], [0]], [PAGE, 2**31 - 1, -9]
    actual = paged_attention(
        q, cache, jnp.array(table), jnp.array(lengths), implementation=implementation
    )
    sequences = [(k[:PAGE], v[:PAGE]), (k[PAGE:], v[PAGE:]), (k[:0], v[:0])]
    assert_rounded(actual, expected(q, sequences), dtype, tolerance(dtype))


def test_paged_takes_slices_that_start_anywhere(implementation):
    cache, table, sequences = filled_cache([9, 3, 70], 1, 64, BF16)
    q, lengths = normal(3, (3, 1, 64), BF16), np.array([9, 3, 70])

    @jax.jit
    def without_the_first(q, table, lengths):
        return paged_attention(q[1:], cache, table[1:], lengths[1:], implementation=implementation)

    actual = without_the_first(q, table, lengths)
    assert_rounded(actual, expected(q, sequences)[1:], BF16, tolerance(BF16))


def test_paged_under_vmap(implementation):
    cache, table, sequences = filled_cache([3, 70], 1, 64, F32)
    q = normal(3, (2, 2, 2, 64))
    op = jax.vmap(
        lambda q: paged_attention(q, cache, table, [3, 70], implementation=implementation)
    )
    assert_rounded(op(q), np.stack([expected(x, sequences) for x in q]), F32, tolerance(F32))


@pytest.mark.parametrize(
    "lengths", [[9 * PAGE + 1], *[[32_768], [70, 20_000, 0, 4097], [2 * PAGE] * 70] * ON_HOPPER]
)
def test_paged_splits_long_sequences_or_not(implementation, lengths):
    cache, table, sequences = filled_cache(lengths, 8 if ON_HOPPER else 1, 64, BF16)
    q = normal(3, (len(lengths), 32 if ON_HOPPER else 2, 64), BF16, scale=3)
    actual = paged_attention(q, cache, table, lengths, implementation=implementation)
    assert_rounded(actual, expected(q, sequences), BF16, 2 * tolerance(BF16))


def forked(forks, kv_heads, head_dim, dtype):
    """Each row is a parent's row, how many of its pages it shares, and a length."""
    cache, table, sequences = filled_cache([n for _, _, n in forks], kv_heads, head_dim, dtype)
    for row, (parent, pages, _) in enumerate(forks):
        table[row, :pages] = table[parent, :pages]
        pairs = zip(sequences[parent], sequences[row], strict=True)
        sequences[row] = [np.concatenate([a[: pages * PAGE], b[pages * PAGE :]]) for a, b in pairs]
    return cache, table, sequences


def random_forks(rng, rows):
    forks = []
    for row in range(rows):
        parent = rng.integers(row // 8 + 1) if rng.random() < 0.8 else row
        pages = max(forks[parent][2] // PAGE - rng.integers(2), 0) if parent < row else 0
        own = rng.choice([0, 1, PAGE, rng.integers(3 * PAGE if pages else 9 * PAGE)])
        forks.append((parent, pages, int(pages * PAGE + own)))
    return forks


@pytest.mark.parametrize("seed", range(8))
def test_bundles_give_each_row_its_own_pages_in_order(seed, monkeypatch):
    monkeypatch.setattr(bundles, "PAGES_COMPARED", 2)
    rng = np.random.default_rng(seed)
    table = (rng.random((64, 5)) < 0.15).astype(np.int32)
    lengths = rng.integers(-PAGE, 7 * PAGE, 64, np.int32)
    found, read = jax.device_get(find_bundles(table, lengths, 64, 4)), []
    for first, (size, rows, count, pages, tokens, readers) in enumerate(zip(*found, strict=True)):
        assert rows[0] == first if size else count == 0
        for member, row in enumerate(rows[:size]):
            own = [i for i in range(count) if readers[i] in (member, bundles.EVERY_ROW)]
            read.append((row, [(pages[i], min(tokens[i], PAGE)) for i in own]))
    filled = np.clip(lengths[:, None] - PAGE * np.arange(5), 0, PAGE)
    pairs = np.stack([table, filled], axis=2)
    assert sorted(read) == [(row, [(p, n) for p, n in pairs[row] if n]) for row in range(64)]
    assert found.size.max() == 4


def test_bundles_find_scattered_groups_but_leave_a_few_long_rows_apart():
    table = np.arange(64 * 40, dtype=np.int32).reshape(64, 40)
    table[:, 0] = 0  # a system prompt
    table[:, :3] = table[np.arange(64) % 16, :3]
    lengths = np.full(64, 4 * PAGE, np.int32)
    found = find_bundles(table, lengths, 16, 4)
    assert found.size.tolist() == [4] * 16 + [0] * 48
    assert (found.rows[5].tolist(), found.num_pages[5]) == ([5, 21, 37, 53], 3 + 4)
    lengths[5::16] = 14 * PAGE
    assert find_bundles(table, lengths, 16, 4).size[5::16].tolist() == [1] * 4


@pytest.mark.kernel
@pytest.mark.hopper
@pytest.mark.parametrize(
    ("group", "head_dim"), [(3, 64), *[(1, 128), (4, 64), (4, 128), (7, 128), (32, 64)] * ON_HOPPER]
)
def test_paged_reads_a_shared_prefix_once_with_the_same_result(group, head_dim, monkeypatch):
    forks, kv_heads = [(0, 0, 2 * PAGE + 3), (1, 0, 5), (0, 2, 2 * PAGE), (0, 2, 3 * PAGE + 1)], 1
    if ON_HOPPER:
        forks, kv_heads = [*forks, *random_forks(np.random.default_rng(0), 250)[4:]], 8
        forks = [(p, min(n, forks[p][2] // PAGE), length) for p, n, length in forks]
    else:
        monkeypatch.setattr(bundles, "FEWEST_BLOCKS", 1)
    cache, table, sequences = forked(forks, kv_heads, head_dim, BF16)
    lengths = np.array([length for _, _, length in forks], np.int32)
    q = normal(3, (len(forks), kv_heads * group, head_dim), BF16)
    most = bundles.most_rows(len(q), kv_heads, group)
    assert find_bundles(table.astype(np.int32), lengths, kv_heads, most).size.max() > 1

    def attend(cache, **options):
        return np.array(paged_attention(q, cache, table, lengths, implementation=KERNEL, **options))

    actual = attend(cache, shared_prefixes=True)
    assert_rounded(actual, expected(q, sequences), BF16, tolerance(BF16))
    assert actual.tobytes() == attend(cache).tobytes()

    nan = np.full((1, kv_heads, head_dim), np.nan, q.dtype)
    spoilt = attend(cache.write(nan, nan, [table[3, 2] * PAGE]), shared_prefixes=True)
    has_nan = (table[:, 2] == table[3, 2]) & (lengths > 2 * PAGE)
    assert np.isnan(spoilt[has_nan]).all()
    assert spoilt[~has_nan].tobytes() == actual[~has_nan].tobytes()


@pytest.mark.kernel
@pytest.mark.parametrize(("devices", "bundled"), [(1, True), (2, False)])
def test_only_a_large_batch_on_one_device_is_bundled(as_if_on_hopper, devices, bundled):
    explicit = (jax.sharding.AxisType.Explicit,)
    mesh = jax.make_mesh((devices,), ("data",), explicit, devices=jax.devices("cpu")[:devices])
    rows = jax.NamedSharding(mesh, jax.P("data"))
    q, table, lengths = (
        jax.ShapeDtypeStruct((64, *shape), dtype, sharding=rows)
        for shape, dtype in [((24, 64), BF16), ((7,), "int32"), ((), "int32")]
    )
    cache = jax.eval_shape(lambda: KVCache.create(4, 8, 64, dtype=BF16))
    op = jax.jit(functools.partial(paged_attention, shared_prefixes=True, implementation="pallas"))
    with jax.set_mesh(mesh):
        lowered = op.trace(q, cache, table, lengths).lower(lowering_platforms=("cuda",))
    assert ("bundled_attention" in lowered.as_text()) == bundled


def ragged_case(lengths, counts, kv_heads, group, head_dim, dtype, padding=3):
    """The arguments, and the exact result."""
    cache, table, sequences = filled_cache(lengths, kv_heads, head_dim, dtype)
    q = normal(3, (sum(counts) + padding, kv_heads * group, head_dim), dtype)
    seen = [
        (k[: end + 1], v[: end + 1])
        for (k, v), count in zip(sequences, counts, strict=True)
        for end in range(len(k) - count, len(k))
    ]
    exact = np.pad(expected(q[: len(seen)], seen), ((0, padding), (0, 0), (0, 0)))
    return (q, cache, table, lengths, counts), exact


# Decodes, an idle row, whole prompts, and later chunks that start on and off a page's edge.
MIXED = [70, 9, 5, 3 * PAGE + 7, 1, 2 * PAGE, 2], [1, 0, 5, 75, 1, PAGE, 2]
RAGGED = [(*MIXED, 1, 2, 64, BF16), ([PAGE + 2, 3], [PAGE, 1], 2, 3, 128, "float16")]
if ON_HOPPER:
    RAGGED += [
        (*MIXED, 3, group, head_dim, dtype)
        for group, head_dim, dtype in [(1, 64, "float16"), (3, 64, BF16), (8, 128, BF16)]
    ]
    RAGGED += [
        ([256] * 4 + [3000] + [37] * 90, [256] * 4 + [300] + [1, 2, 37] * 30, 2, 4, 64, BF16),
        ([1000, 129, 640, 2100], [1000, 128, 256, 513], 8, 3, 128, BF16),
    ]


@pytest.mark.parametrize("case", RAGGED)
def test_ragged_matches_the_oracle(implementation, case):
    arguments, exact = ragged_case(*case)
    actual = ragged_paged_attention(*arguments, implementation=implementation)
    assert_rounded(actual, exact, case[-1], 2 * tolerance(case[-1]))


@pytest.mark.kernel
def test_the_portable_kernels_match_the_oracle(kernels_run, monkeypatch):
    monkeypatch.setattr(Chip, "current", lambda: Chip((8, 0)))
    monkeypatch.delattr(plgpu, "wgmma")
    for case in RAGGED:
        arguments, exact = ragged_case(*case)
        actual = ragged_paged_attention(*arguments, implementation=KERNEL)
        assert_rounded(actual, exact, case[-1], 2 * tolerance(case[-1]))
    assert kernels_run() >= {"ragged_paged_attention", "paged_attention"}


def test_ragged_in_float32_over_several_rounds():
    arguments, exact = ragged_case([700, *[3] * 9], [300, *[2] * 9], 2, 2, 8, F32, padding=0)
    assert_rounded(ragged_paged_attention(*arguments), exact, F32, tolerance(F32))


def test_ragged_keeps_rows_apart_and_clamps_what_it_cannot_check(implementation):
    (q, cache, table, lengths, _), exact = ragged_case([5, 4, 9], [5, 4, 9], 1, 1, 64, BF16, 0)
    nan = np.full((1, 1, 64), np.nan, q.dtype)
    cache, counts = cache.write(nan, nan, [table[1, 0] * PAGE]), jnp.array([5, 4, 2**31 - 1])
    actual = ragged_paged_attention(q, cache, table, lengths, counts, implementation=implementation)
    others = np.r_[0:5, 9:18]
    assert_rounded(actual[others], exact[others], BF16, 2 * tolerance(BF16))
    assert jnp.isnan(actual[5:9]).all()


@pytest.mark.kernel
@pytest.mark.parametrize(("group", "head_dim"), [(4, 64), (3, 64), (4, 128)])
def test_ragged_lowers_for_cuda(as_if_on_hopper, group, head_dim):
    q, cache = shaped((200, 2 * group, head_dim), BF16), KVCache.create(4, 2, head_dim, dtype=BF16)
    table, column = shaped((300, 7), "int32"), shaped((300,), "int32")
    assert lowered_kernels(ragged_paged_attention, q, cache, table, column, column) == 2


@pytest.mark.parametrize(
    ("counts", "message"),
    [([4, 1], "must sum to at most tokens=4, got 5"), ([0, 3], "at most seq_lens, got 3 and 2")],
)
def test_ragged_refuses_lengths_that_do_not_fit(counts, message):
    cache, q = KVCache.create(2, 1, 2, dtype=F32), np.ones((4, 1, 2))
    with pytest.raises(ValueError, match=re.escape(message)):
        ragged_paged_attention(q, cache, [[0], [1]], [4, 2], counts)


def test_slots_outside_the_cache_write_nothing():
    cache, ones = KVCache.create(2, 2, 4, dtype=F32), jnp.ones((4, 2, 4))
    written = cache.write(ones, ones, jnp.array([-1, -PAGE - 1, 2 * PAGE, 2**31 - 1]))
    chex.assert_trees_all_equal(written, cache)


@pytest.mark.parametrize(
    ("lengths", "total", "dtype"),
    [
        ([1], 1, F32),
        ([3, 0, 1, 7], 16, F32),
        ([256, 256], 512, BF16),
        ([200, 580, 1, 30], 900, F32),
        ([255, 2], 257, "float16"),
        ([0], 8, F32),
    ],
)
def test_prefill_matches_the_oracle(lengths, total, dtype):
    q, k, v = (normal(seed, (total, heads, 8), dtype) for seed, heads in enumerate([6, 2, 2]))
    actual = prefill_attention(q, k, v, segment_ids(lengths, total))
    exact = np.zeros(q.shape)
    for token, start in enumerate(np.repeat(np.cumsum(lengths) - lengths, lengths)):
        exact[token] = oracle.attention(q[token], k[start : token + 1], v[start : token + 1])
    assert_rounded(actual, exact, dtype, tolerance(dtype))


@pytest.mark.parametrize("poisoned", range(3))
@pytest.mark.parametrize("poison", [np.nan, np.inf])
def test_prefill_keeps_sequences_apart(poisoned, poison):
    arrays, ids = [normal(seed, (12, 2, 8)) for seed in range(3)], segment_ids([3, 4, 3], 12)
    clean = np.asarray(prefill_attention(*arrays, ids))
    arrays[poisoned][[4, 11]] = poison
    actual = np.asarray(prefill_attention(*arrays, ids))
    others = np.r_[0:4, 7:12]
    chex.assert_trees_all_equal(actual[others], clean[others])
    assert not np.isfinite(actual[4]).any()


def test_prefill_has_the_gradient_of_plain_attention():
    """Over several blocks of keys, with padding that holds NaN."""
    ids = np.asarray(segment_ids([3, 530, 1, 60], 600))
    q, k, v, cotangent = (normal(seed, (600, heads, 8)) for seed, heads in enumerate((4, 2, 2, 4)))
    visible = (ids[:, None] == ids[None]) & np.tri(600, dtype=bool)

    def plain(q, k, v):
        out = jax.nn.dot_product_attention(q, k, v, mask=visible[None])
        return jnp.where(ids[:, None, None] < 0, 0, out)

    def gradients(attend, *inputs):
        return jax.jit(jax.grad(lambda inputs: (attend(*inputs) * cotangent).sum()))(inputs)

    spoilt = (np.where(ids[:, None, None] < 0, np.nan, x) for x in (q, k, v))
    actual = gradients(lambda *inputs: prefill_attention(*inputs, ids), *spoilt)
    chex.assert_trees_all_close(actual, gradients(plain, q, k, v), atol=2e-5)
