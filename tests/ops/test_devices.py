"""Ops and `sample` on batches that are sharded: the same results, and nothing gathered."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding

from jax_infer import BatchState, SamplingParams, ops, sample
from tests.support import collectives, lowered_kernels, mesh_of, normal

BATCH, VOCAB = 8, 300
ROWS = jax.P("devices")
LOGITS = normal(0, (BATCH, VOCAB), scale=3)
IDS = np.random.default_rng(0).integers(0, VOCAB, (BATCH, 6), np.int32)
LENGTHS = np.arange(BATCH, dtype=np.int32) % 5 + 1
MASK = (LOGITS > 1).astype(np.int8)
HEADS = normal(1, (BATCH, 2, 64))
TABLE = np.asarray(normal(2, (8, 64)))
PARAMS = [
    SamplingParams(temperature=0, repetition_penalty=2, logprobs=2),
    SamplingParams(top_p=0.8, logprobs=1, logprobs_mode="processed"),
    SamplingParams(top_k=5, logit_bias={3: 9}, bad_words=[[4, 5]], min_tokens=1),
    SamplingParams(seed=1, max_tokens=1),
] * 2


def new_state():
    prompts = [row[:length] for row, length in zip(IDS.tolist(), LENGTHS, strict=True)]
    return BatchState.create(prompts, PARAMS, vocab_size=VOCAB, max_len=8, key=jax.random.key(0))


def attention(q, pages, lengths, **using):
    cache = ops.KVCache(normal(3, (2, 2, 2, 64, 64)))
    return ops.paged_attention(q, cache, pages % 2, lengths, **using)


def scan(x, states, **using):
    a, b = -np.ones(2), x[:, :1, :32]
    return ops.mamba2_scan(x, jnp.abs(x[..., 0]), a, b, b, states, None, **using)


def step(logits, state, active, **using):
    out, state = sample(logits, state, active=active, **using)
    return out, state.token_ids


# Each op as a function of its batch-sharded arguments, and those.
CASES = {
    "apply_repetition_penalties": (
        lambda x, mask, **using: ops.apply_repetition_penalties(x, mask, mask, 2.0, **using),
        lambda: (LOGITS, MASK),
    ),
    "apply_penalties": (
        lambda x, ids, n, **using: ops.apply_penalties(x, ids, n // 2, n, frequency=1.0, **using),
        lambda: (LOGITS, IDS, LENGTHS),
    ),
    "sample_tokens": (
        functools.partial(ops.sample_tokens, top_p=0.9),
        lambda: (jax.random.split(jax.random.key(0), BATCH), LOGITS),
    ),
    "apply_rope": (
        lambda x, positions, **using: ops.apply_rope(x, x, positions, TABLE, **using),
        lambda: (HEADS, LENGTHS),
    ),
    "split_qkv_rmsnorm_rope": (
        lambda x, positions, **using: ops.split_qkv_rmsnorm_rope(
            x[:, :192], positions, TABLE, *TABLE[:2], num_heads=1, num_kv_heads=1, **using
        ),
        lambda: (LOGITS, LENGTHS),
    ),
    "paged_attention": (attention, lambda: (HEADS, IDS, LENGTHS)),
    "causal_conv": (
        lambda x, states, **_: ops.causal_conv(x[:, 0], TABLE[:3], states, None),
        lambda: (HEADS, HEADS),
    ),
    "mamba2_scan": (scan, lambda: (HEADS, normal(4, (BATCH, 2, 64, 32)))),
    "sample": (step, lambda: (LOGITS, new_state(), LENGTHS != 2)),
}
WAYS = ["explicit", "auto", "shard_map", "unchecked shard_map"]


def sharded(name, way, implementation, devices=2):
    """A jitted function, and its arguments on a mesh."""
    op, arguments = CASES[name]
    mesh, function = (
        mesh_of(devices, way == "auto"),
        functools.partial(op, implementation=implementation),
    )
    if "shard_map" in way:
        specs = {"in_specs": ROWS, "out_specs": ROWS, "check_vma": way == "shard_map"}
        function = jax.shard_map(function, mesh=mesh, **specs)
    return jax.jit(function), jax.device_put(arguments(), NamedSharding(mesh, ROWS))


@functools.cache
def on_one_device(name):
    op, arguments = CASES[name]
    return jax.device_get(op(*arguments(), implementation="xla"))


def assert_same(actual, name):
    chex.assert_trees_all_close(jax.device_get(actual), on_one_device(name), atol=1e-5, rtol=1e-5)
    assert {x.addressable_shards[0].data.shape[0] for x in jax.tree.leaves(actual)} == {BATCH // 2}


@pytest.mark.parametrize("way", WAYS[:3])
@pytest.mark.parametrize("name", CASES)
@pytest.mark.slow
def test_each_device_keeps_its_rows(name, way):
    function, arguments = sharded(name, way, "xla")
    compiled = function.lower(*arguments).compile()
    assert_same(compiled(*arguments), name)
    # On Auto axes, the devices agree on which branches to take.
    allowed = {("all-reduce", 1)} if way == "auto" else set()
    assert set(collectives(compiled)) <= allowed


@pytest.mark.kernel
@pytest.mark.parametrize("name", [n for n in CASES if n != "causal_conv"])
@pytest.mark.slow
def test_kernels_lower_on_explicit_axes_and_in_shard_map(as_if_on_hopper, name):
    for way in ("explicit", "shard_map"):
        function, arguments = sharded(name, way, "pallas")
        assert lowered_kernels(function, *arguments) >= 1
    function, arguments = sharded(name, "auto", None)
    assert lowered_kernels(function, *arguments) == 0
    function, arguments = sharded(name, "auto", "pallas")
    with pytest.raises(ValueError, match="cannot tell how these arrays are sharded"):
        function(*arguments)


@pytest.mark.kernel
@pytest.mark.parametrize("way", [way for way in WAYS if way != "auto"])
def test_a_kernel_runs_in_place_on_a_mesh(way):
    """Of one device: with two at once, the interpreter now and then has a thread race itself."""
    function, arguments = sharded("apply_penalties", way, "interpret", devices=1)
    actual = np.asarray(function(*arguments))
    chex.assert_trees_all_close(actual, on_one_device("apply_penalties"), atol=1e-5)


@pytest.mark.parametrize("way", ["explicit", "shard_map"])
def test_a_shared_inputs_gradient_is_summed_over_the_devices(way):
    def loss(table, x, positions, wrap=lambda f: f):
        rotate = wrap(lambda table, x, positions: ops.apply_rope(x, x, positions, table)[0])
        return (rotate(table, x, positions) ** 3).sum()

    mesh, gradient = mesh_of(2), jax.grad(loss, (0, 1))
    wrap = functools.partial(jax.shard_map, in_specs=(jax.P(), ROWS, ROWS), out_specs=ROWS)
    expected = gradient(TABLE, HEADS, LENGTHS)
    with jax.set_mesh(mesh):
        gradient = functools.partial(gradient, wrap=wrap) if way == "shard_map" else gradient
        actual = jax.jit(gradient)(jnp.asarray(TABLE), *jax.device_put((HEADS, LENGTHS), ROWS))
    chex.assert_trees_all_close(*jax.device_get((actual, expected)), rtol=1e-5, atol=1e-4)


@pytest.mark.parametrize("auto", [False, True])
def test_a_sharded_state_is_edited_as_any_other(auto):
    def edit(state):
        state = state.remove(1).insert(6, [7, 8], SamplingParams()).swap(0, 7)
        return state.condense()[0].resize(10).permute(np.arange(10)[::-1])

    rows = NamedSharding(mesh_of(2, auto), ROWS)
    actual, expected = edit(jax.device_put(new_state(), rows)), edit(new_state())
    chex.assert_trees_all_equal(*jax.device_get((actual._rows, expected._rows)))
    assert auto or actual.token_ids.sharding.is_equivalent_to(rows, 2)


def test_packed_ops_take_tokens_sharded_on_explicit_axes():
    def packed(x, lengths):
        cache = ops.KVCache.create(1, 2, 64, dtype=x.dtype).write(x, x, np.arange(BATCH))
        ids = ops.segment_ids(lengths, BATCH)
        return (
            ops.prefill_attention(x, x, x, ids),
            ops.ragged_paged_attention(x, cache, [[0], [0]], lengths, lengths),
            ops.causal_conv(x[:, 0], TABLE[:3], HEADS[:2], lengths),
            ops.merge_new_tokens(ids, lengths, ids),
        )

    arguments = HEADS, np.array([3, 4], np.int32)
    actual = jax.jit(packed)(*jax.device_put(arguments, NamedSharding(mesh_of(2), ROWS)))
    chex.assert_trees_all_close(*jax.device_get((actual, packed(*arguments))), atol=1e-5)
