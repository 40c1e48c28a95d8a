import functools
import logging
import types

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_infer import BatchState, SamplingParams, ops, sample
from jax_infer.ops import implementation as dispatch
from pallas_kernels.common import chip
from tests.support import KERNEL, ON_HOPPER, lowered_kernels, normal, shaped

KEY, LOGITS = jax.random.key(0), normal(0, (2, 300))


def as_if_on(monkeypatch, capability, kind):
    gpu = types.SimpleNamespace(platform="gpu", compute_capability=capability, device_kind=kind)
    for module in (chip, dispatch):
        monkeypatch.setattr(module, "default_device", lambda: gpu)
    dispatch._say_once.cache_clear()


def call_every_op(implementation):
    mask, heads = np.ones((2, 300), np.int8), normal(1, (2, 2, 64))
    cache, table = (
        ops.KVCache.create(1, 2, 64, dtype="float32"),
        ops.rope_cache({"head_dim": 64}, 4),
    )
    return (
        ops.apply_repetition_penalties(LOGITS, mask, mask, 2, implementation=implementation),
        ops.apply_penalties(LOGITS, [[1], [2]], [0, 0], [1, 1], implementation=implementation),
        ops.sample_tokens(KEY, LOGITS, implementation=implementation),
        ops.apply_rope(heads, heads, [0, 1], table, implementation=implementation),
        ops.paged_attention(heads, cache, [[0], [0]], [1, 1], implementation=implementation),
    )


@pytest.mark.kernel
@pytest.mark.parametrize("requested", [KERNEL, "xla", None])
def test_the_path_that_was_asked_for_runs(kernels_run, requested):
    jax.block_until_ready(call_every_op(requested))
    every_kernel = {
        "apply_repetition_penalties",
        "apply_penalties",
        "apply_rope",
        "paged_attention",
        "summarise_logits",
        "sample_tokens",
    }
    expect_kernels = ON_HOPPER if requested is None else requested == KERNEL
    assert kernels_run() == (every_kernel if expect_kernels else set())


def test_penalised_logits_have_no_weak_type(implementation):
    weak, mask = jnp.full((2, 300), 2.0), np.ones((2, 300), np.int8)
    for result in (
        ops.apply_repetition_penalties(weak, mask, mask, 2, implementation=implementation),
        ops.apply_penalties(weak, [[1], [2]], [0, 0], [1, 1], implementation=implementation),
    ):
        assert not result.weak_type


@pytest.mark.kernel
def test_on_hopper_the_default_is_the_kernel_for_cuda_and_xla_for_the_cpu(as_if_on_hopper):
    assert lowered_kernels(lambda: call_every_op(None)) == 6
    on_cpu = jax.device_put((KEY, LOGITS), jax.devices("cpu")[0])
    expected = ops.sample_tokens(*on_cpu, implementation="xla")
    chex.assert_trees_all_equal(ops.sample_tokens(*on_cpu), expected)


@pytest.mark.kernel
def test_the_default_lowers_under_vmap_and_grad(as_if_on_hopper):
    table = ops.rope_cache({"head_dim": 64}, 4)

    def loss(x):
        return ops.apply_rope(x, x, [0, 1], table)[0].sum()

    x = shaped((3, 2, 2, 64), "float32")
    assert lowered_kernels(jax.vmap(loss), x) == 1
    assert lowered_kernels(jax.vmap(jax.grad(loss)), x) == 0


@pytest.mark.kernel
def test_the_default_penalty_is_xlas_where_the_kernel_could_be_slower(as_if_on_hopper):
    def penalty(dtype, logits=LOGITS):
        mask = np.ones((2, 300), dtype)
        return ops.apply_repetition_penalties(logits, mask, mask, 2)

    assert lowered_kernels(lambda: penalty(np.int8)) == 1
    assert lowered_kernels(lambda: penalty(bool)) == 0
    assert lowered_kernels(lambda traced: penalty(np.int8, traced), LOGITS) == 0


@pytest.mark.kernel
def test_the_rope_kernels_are_the_default_for_every_shape_that_they_take(as_if_on_hopper):
    x, weight, table = normal(0, (1, 3, 64)), np.ones(64), ops.rope_cache({"head_dim": 64}, 4)
    heads = {"num_heads": 1, "num_kv_heads": 1}
    for call in (
        functools.partial(ops.apply_rope, x, x, [1], table, interleaved=True),
        functools.partial(ops.apply_rope, x, x, [1], table[:, :32]),
        functools.partial(ops.apply_rope, x[..., :32], x[..., :32], [1], table[:, :32]),
        functools.partial(
            ops.split_qkv_rmsnorm_rope, x.reshape(1, -1), [1], table, weight, weight, **heads
        ),
    ):
        assert lowered_kernels(call) == 1


@pytest.mark.kernel
def test_a_limit_stops_a_kernel_that_was_asked_for(as_if_on_hopper):
    x, table = normal(0, (1, 1, 81)), ops.rope_cache({"head_dim": 80}, 4)
    rope = functools.partial(ops.apply_rope, x, x, [1], table)
    with pytest.raises(
        ValueError, match=r"cannot run apply_rope: it takes even head sizes .* not 81"
    ):
        rope(implementation="pallas")
    assert lowered_kernels(rope) == 0


@pytest.mark.kernel
def test_past_the_kernels_largest_vocabulary_the_default_is_xla(as_if_on_hopper):
    def both(logits, **options):
        penalised = ops.apply_penalties(logits, [[1]], [0], [1], **options)
        return ops.sample_tokens(KEY, penalised, **options)

    assert lowered_kernels(both, shaped((1, 2**19), "float32")) == 3
    assert lowered_kernels(both, shaped((1, 2**19 + 1), "float32")) == 0
    with pytest.raises(ValueError, match="up to 524288 tokens a row, not 524289"):
        both(np.zeros((1, 2**19 + 1), np.float32), implementation="pallas")


@pytest.mark.kernel
@pytest.mark.hopper
def test_another_gpu_gets_xla_and_hears_once_how_to_get_the_kernels(monkeypatch, caplog):
    as_if_on(monkeypatch, "8.0", "NVIDIA A100")
    with caplog.at_level(logging.WARNING, "jax_infer"):
        assert lowered_kernels(lambda: call_every_op(None)) == 0
    (message,) = caplog.messages
    assert 'implementation="pallas"' in message
    assert "make test-kernels" in message
    assert dispatch.choose("sample", "pallas") == "pallas"
    weights = np.ones((64, 64), jnp.bfloat16)
    with pytest.raises(ValueError, match=r"cannot run fused_linear: it needs .* an H100"):
        ops.fused_linear(weights, weights, implementation="pallas")


@pytest.mark.kernel
@pytest.mark.hopper
def test_a_chips_shared_memory_limits_the_vocabulary(monkeypatch):
    as_if_on(monkeypatch, "8.9", "NVIDIA L4")
    with pytest.raises(ValueError, match="up to 273066 tokens a row"):
        ops.sample_tokens(KEY, np.zeros((1, 300_000), np.float32), implementation="pallas")


@pytest.mark.kernel
@pytest.mark.hopper
@pytest.mark.parametrize(("capability", "kind"), [("7.5", "Tesla T4"), ("gfx942", "AMD MI300X")])
def test_an_older_gpu_cannot_have_the_kernels(monkeypatch, capability, kind):
    as_if_on(monkeypatch, capability, kind)
    with pytest.raises(ValueError, match=rf"compute capability 8\.0 or more, not {kind}"):
        call_every_op("pallas")


def test_an_old_jax_is_named(monkeypatch):
    monkeypatch.setattr(jax, "__version_info__", (0, 10, 2))
    with pytest.raises(ValueError, match=r"need JAX 0\.11\.2 or newer"):
        call_every_op("interpret")


@pytest.mark.kernel
@pytest.mark.whole_gpu
@pytest.mark.skipif(not ON_HOPPER, reason="offsets past 2**31 need the memory of an H100")
def test_offsets_past_int32():
    rows, vocab = 10_700, 202_048
    winners = (jnp.arange(rows) * 7919 + vocab - 1) % vocab
    mask = (jnp.arange(vocab)[None] == winners[:, None]).astype(jnp.int8)
    logits = mask.astype(jnp.bfloat16) * 64
    for implementation in ("pallas", "xla"):
        for settings in ({"temperature": 0}, {"top_k": 2}):
            tokens = ops.sample_tokens(KEY, logits, implementation=implementation, **settings)
            chex.assert_trees_all_equal(tokens, winners)
        halved = ops.apply_repetition_penalties(
            logits, mask, mask, 2, implementation=implementation
        )
        assert (halved.sum(axis=1) == 32).all()
        del halved
    ones = np.ones(rows, np.int32)
    halved = ops.apply_penalties(logits, winners[:, None], ones, ones, repetition=2)
    assert (halved.sum(axis=1) == 32).all()
    del halved
    params = SamplingParams(top_k=2, repetition_penalty=2, logprobs=0)
    prompts = np.asarray(winners)[:, None]
    state = BatchState.create(prompts, params, vocab_size=vocab, max_len=2, key=KEY)
    chex.assert_trees_all_equal(sample(logits, state)[0].token_ids, winners)
