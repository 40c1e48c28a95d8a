"""Sliding windows, soft caps, sinks and large heads, in each of the attention ops."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_infer.ops import paged_attention, prefill_attention, ragged_paged_attention, segment_ids
from pallas_kernels.common.chip import Chip
from tests import oracle
from tests.ops.test_attention import PAGE, filled_cache, tolerance
from tests.support import BF16, F16, F32, KERNEL, ON_HOPPER, assert_rounded, normal

pytestmark = pytest.mark.filterwarnings("ignore:invalid value encountered in matmul")


def options_of(heads, window=None, cap=None, sinks=False):
    own = {"sliding_window": window, "logits_soft_cap": cap}
    return own | {"sinks": normal(4, (heads,), scale=3) if sinks else None}


def case(lengths, counts, kv_heads, group, head_dim, dtype, options):
    """The pages before the window are -1 in the table, which leads to a page of NaN."""
    cache, table, sequences = filled_cache(lengths, kv_heads, head_dim, dtype)
    cache = jax.tree.map(lambda x: jnp.concatenate([jnp.full_like(x[:1], np.nan), x]), cache)
    table = np.where(table < 0, -1, table + 1)
    for row, length, count in zip(table, lengths, counts, strict=True):
        row[: max(length - count + 1 - (options["sliding_window"] or length), 0) // PAGE] = -1
    q = normal(3, (sum(counts), kv_heads * group, head_dim), dtype, scale=2)
    seen = [
        (k[: end + 1], v[: end + 1])
        for (k, v), count in zip(sequences, counts, strict=True)
        for end in range(len(k) - count, len(k))
    ]
    exact = [oracle.attention(x, *kv, **options) for x, kv in zip(q, seen, strict=True)]
    return (q, cache, table, lengths), np.stack(exact)


EVERY = {"window": 70, "cap": 3.0, "sinks": True}
DECODES = [(64, BF16, EVERY), (64, F32, EVERY), (256, BF16, {"window": 300, "sinks": True})]
PROMPTS = [(64, EVERY), (256, {"window": 5}), (512, {})]
DECODES += [(512, BF16, {"cap": 3.0})]
if ON_HOPPER:
    EACH = [{}, {"window": 1}, {"window": 128}, {"window": 1024}, {"cap": 3.0}, {"sinks": True}]
    DECODES += [(128, BF16, own) for own in EACH] + [(256, BF16, {}), (256, F32, EVERY)]
    DECODES += [(256, BF16, EVERY), (512, BF16, EVERY), (512, F16, {})]
    PROMPTS += [(128, own) for own in EACH] + [(256, {}), (256, EVERY), (512, EVERY)]


@pytest.mark.parametrize(("head_dim", "dtype", "own"), DECODES, ids=str)
def test_decoding(implementation, head_dim, dtype, own):
    lengths = [3, 6 * PAGE + 9, *[70, 71, 2 * PAGE + 6, 3000] * ON_HOPPER]
    options, kv_heads = options_of(4, **own), 2 if ON_HOPPER or head_dim == 64 else 1
    sizes = kv_heads, 4 // kv_heads, head_dim
    arguments, exact = case(lengths, [1] * len(lengths), *sizes, dtype, options)
    actual = paged_attention(*arguments, **options, implementation=implementation)
    assert_rounded(actual, exact, dtype, 3 * tolerance(dtype))


def assert_prompts_match(head_dim, own, implementation):
    lengths, counts = [2 * PAGE + 20, 4 * PAGE + 7, 9], [1, 140, 9]
    if ON_HOPPER:
        lengths, counts = [*lengths, 1500, 2300], [*counts, 1500, 200]
    options = options_of(2, **own)
    arguments, exact = case(lengths, counts, 1, 2, head_dim, BF16, options)
    actual = ragged_paged_attention(*arguments, counts, **options, implementation=implementation)
    assert_rounded(actual, exact, BF16, 3 * tolerance(BF16))


@pytest.mark.parametrize(("head_dim", "own"), PROMPTS, ids=str)
def test_prompts(implementation, head_dim, own):
    assert_prompts_match(head_dim, own, implementation)


@pytest.mark.kernel
@pytest.mark.slow
def test_the_portable_kernels(monkeypatch):
    monkeypatch.setattr(Chip, "current", lambda: Chip((8, 0)))
    assert_prompts_match(64, EVERY | {"window": 71}, KERNEL)


def test_a_page_in_the_window_has_to_be_in_the_table():
    options = options_of(1, window=PAGE)
    (q, cache, table, _), _ = case([2 * PAGE], [1], 1, 1, 8, F32, options)
    with pytest.raises(ValueError, match=r"page_table\[0, 0\] must be a page"):
        paged_attention(q, cache, table, [2 * PAGE - 1], **options)
    with pytest.raises(ValueError, match=r"page_table\[0, 0\] must be a page"):
        ragged_paged_attention(np.tile(q, (2, 1, 1)), cache, table, [2 * PAGE], [2], **options)


@pytest.mark.parametrize(
    ("option", "value"), [("sliding_window", 0), ("logits_soft_cap", 0), ("sinks", [0.0])]
)
def test_the_options_are_checked(option, value):
    with pytest.raises(ValueError, match=f"{option} must"):
        prefill_attention(*np.ones((3, 1, 2, 4)), [0], **{option: value})


def test_without_a_cache_the_result_and_the_gradient_are_those_of_plain_attention():
    ids, (window, cap, sinks) = (
        np.asarray(segment_ids([3, 560, 30], 600)),
        (270, 3, normal(4, (4,))),
    )
    q, k, v, cotangent = (normal(seed, (600, heads, 8)) for seed, heads in enumerate((4, 2, 2, 4)))
    visible = (ids[:, None] == ids[None]) & np.tri(600, dtype=bool) & (ids[None] >= 0)
    visible &= ~np.tri(600, k=-window, dtype=bool)

    def plain(q, k, v, sinks):
        k, v = (jnp.repeat(x, 2, axis=1) for x in (k, v))
        scores = cap * jnp.tanh(jnp.einsum("qhd,khd->hqk", q, k) / 8**0.5 / cap)
        sinks = jnp.broadcast_to(sinks[:, None, None], (4, 600, 1))
        scores = jnp.concatenate([jnp.where(visible[None], scores, -jnp.inf), sinks], axis=2)
        return jnp.einsum("hqk,khd->qhd", jax.nn.softmax(scores)[..., :-1], v)

    def own(q, k, v, sinks):
        return prefill_attention(
            q, k, v, ids, sliding_window=window, logits_soft_cap=cap, sinks=sinks
        )

    def results(attend):
        out, pull = jax.vjp(attend, q, k, v, sinks)
        return out, pull(cotangent)

    actual, expected = (jax.jit(results, static_argnums=0)(f) for f in (own, plain))
    chex.assert_trees_all_close(actual, expected, atol=5e-5)
