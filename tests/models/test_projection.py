"""`project` and `Attention.from_qkv` compute what their modules do, fused or not."""

import dataclasses

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from jax_infer import LLM, SamplingParams
from jax_infer.layers.batch import ExecutionConfig, cached_batch
from jax_infer.layers.norms import OffsetRMSNorm
from jax_infer.models import (
    Attention,
    Batch,
    CacheSize,
    DecodeCache,
    Llama,
    Rotary,
    from_pretrained,
    next_logits,
    project,
)
from pallas_kernels.matmul import fused_linear
from tests import oracle
from tests.support import (
    BF16,
    KERNEL,
    ON_HOPPER,
    TINY,
    chosen_logprobs,
    core_of,
    lowered_kernels,
    normal,
)

ROWS = jnp.arange(4)
DECODE = cached_batch(ROWS, None, ROWS + 1, ROWS[:, None], ROWS, ExecutionConfig())
OWN = {"param_dtype": jnp.bfloat16, "rngs": nnx.Rngs(0)}


def using(implementation):
    ops = "fused_linear", "split_qkv_into_cache"
    execution = ExecutionConfig(tuple((op, implementation) for op in ops))
    return dataclasses.replace(DECODE, _execution=execution)


def lora():
    return nnx.LoRALinear(64, 128, lora_rank=2, b_initializer=nnx.initializers.normal(0.2), **OWN)


@pytest.mark.kernel
@pytest.mark.parametrize(
    ("layer", "norm", "kernels"),
    [
        (lambda: nnx.Linear(64, 128, bias_init=nnx.initializers.ones, **OWN), nnx.RMSNorm, 1),
        (lambda: nnx.Linear(64, 128, **OWN), nnx.LayerNorm, 1),
        (lambda: nnx.Linear(64, 128, dtype=jnp.float32, **OWN), nnx.RMSNorm, 0),
        (lora, nnx.RMSNorm, 0),
    ],
)
def test_only_plain_modules_are_fused(as_if_on_hopper, layer, norm, kernels):
    layer, norm = layer(), norm(64, scale_init=nnx.initializers.normal(1), epsilon=0.3, **OWN)
    x, residual = jnp.asarray(normal(0, (4, 64), BF16) + 1), jnp.asarray(normal(1, (4, 64)))

    def run(batch):
        return project(layer, x, batch, norm=norm, gated=True, residual=residual)

    gate, up = np.split(oracle.wide(layer(norm(x))), 2, axis=1)
    expected = gate / (1 + np.exp(-gate)) * up + residual
    chex.assert_trees_all_close(run(using(KERNEL)), expected, atol=0.05, rtol=0.02)
    assert lowered_kernels(run, DECODE) == kernels
    assert lowered_kernels(run, using("xla")) == lowered_kernels(run, Batch.pack(ROWS, [4])) == 0


@pytest.mark.kernel
def test_a_norm_that_adds_one_and_gelu_are_fused_too(as_if_on_hopper):
    layer, x = nnx.Linear(64, 128, **OWN), jnp.asarray(normal(0, (4, 64), BF16))
    norm = OffsetRMSNorm(64, scale_init=nnx.initializers.normal(1), dtype=jnp.bfloat16, **OWN)

    def run(batch):
        return project(layer, x, batch, norm=norm, gated=True, activation="gelu_pytorch_tanh")

    expected = oracle.gated("gelu_pytorch_tanh", oracle.wide(layer(norm(x))))
    chex.assert_trees_all_close(oracle.wide(run(using(KERNEL))), expected, atol=0.03, rtol=0.02)
    assert lowered_kernels(run, DECODE) == 1


@pytest.mark.parametrize("interleaved", [False, True])
def test_from_qkv_is_rope_and_then_attention(interleaved):
    attention, rope = Attention(4, 16, num_kv_heads=2), Rotary(16, 8, interleaved=interleaved)
    qkv = jnp.asarray(normal(0, (4, 128)))
    q, k, v = jnp.split(qkv.reshape(4, 8, 16), [4, 6], axis=1)
    for batch, cache in (
        (DECODE, attention.create_cache(CacheSize(4, 4))),
        (Batch.pack(ROWS, [4]), None),
    ):
        expected = attention(*rope(q, k, batch), v, batch, cache)
        chex.assert_trees_all_close(
            attention.from_qkv(qkv, batch, rope, cache), expected, atol=1e-6
        )
    with pytest.raises(ValueError, match=r"qkv must have shape \[tokens=4, width=128\]"):
        attention.from_qkv(qkv[:, 1:], batch, rope, None)


def with_and_without_a_cache(model):
    @nnx.jit
    def both_ways(model, ids):
        cache = DecodeCache.create(model, batch_size=1, max_len=4)
        plain = model.logits(model(Batch.pack(ids, [3]))[0][-1:])
        return next_logits(model, ids[None], cache)[0], plain

    return both_ways(model, jnp.array([1, 2, 3]))


@pytest.mark.parametrize("name", ["llama", "qwen3"])
def test_a_subclass_of_rotary_is_called_with_a_cache_too(name):
    class Sharper(Rotary):
        def __call__(self, q, k, batch):
            return super().__call__(3 * q, k, batch)

    model = from_pretrained(TINY / name, dtype="float32")
    model.rope.__class__ = Sharper
    chex.assert_trees_all_close(*with_and_without_a_cache(model), atol=1e-4)


def test_a_replaced_norm_of_q_is_called():
    class Tripled(nnx.RMSNorm):
        def __call__(self, x):
            return 3 * super().__call__(x)

    replaced, scaled = (from_pretrained(TINY / "qwen3", dtype="float32") for _ in range(2))
    replaced.layers[0].self_attn.q_norm.__class__ = Tripled
    scaled.layers[0].self_attn.q_norm.scale[...] *= 3
    chex.assert_trees_all_close(*map(with_and_without_a_cache, (replaced, scaled)), atol=1e-4)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"norm": np.ones(4)}, "norm must be a module"),
        ({"gated": True}, "an even width to be gated, got 3"),
        ({"residual": np.ones((4, 1), np.float32)}, r"shape \[4, 3\], got float32\[4, 1\]"),
        ({"residual": np.ones((4, 3), np.int32)}, "residual must be floats"),
    ],
)
def test_bad_arguments_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        project(lambda x: x[:, :3], jnp.ones((4, 4)), DECODE, **options)


def wide_llama():
    config = {"vocab_size": 256, "hidden_size": 128, "intermediate_size": 8192, "head_dim": 64}
    config |= {"num_hidden_layers": 1, "num_attention_heads": 2, "max_position_embeddings": 256}
    return Llama(config, rngs=nnx.Rngs(0), dtype=BF16)


@pytest.mark.kernel
def test_the_engine_reads_weights_early_only_if_they_are_its_arguments(
    as_if_on_hopper, monkeypatch
):
    model, seen, kernel = wide_llama(), {}, fused_linear.fused_linear
    model.layers[0].mlp.down_proj.kernel.set_metadata(on_get_value=lambda _, weights: 2 * weights)

    def watched(inputs, *, spec, interpret):
        seen[inputs.weights.shape] = spec.constant_weights
        return kernel(inputs, spec=spec, interpret=interpret)

    monkeypatch.setattr(fused_linear, "fused_linear", watched)
    monkeypatch.setattr("jax_infer.engine.cache.capacity._can_loop", lambda *_: False)
    runner = core_of(LLM(model, max_num_seqs=3))._runner
    runner._programs.trace(runner._buckets.decode(3, 256)[0])
    assert seen == {(128, 384): True, (128, 128): True, (128, 16384): True, (8192, 128): False}


@pytest.mark.kernel
@pytest.mark.skipif(not ON_HOPPER, reason="slow to interpret")
def test_the_default_path_reaches_each_fused_kernel_and_agrees_with_xla(kernels_run):
    model, prompt = wide_llama(), list(range(200))
    limits = {"max_num_seqs": 8, "max_num_batched_tokens": 256}
    llm = LLM(model, **limits)
    (output,) = llm.generate(prompt, SamplingParams(max_tokens=20, logprobs=0))[0].outputs
    assert {"fused_linear", "dense_matmul", "split_qkv_into_cache"} <= kernels_run()
    assert "decode_loop" in {key.name for key, _ in core_of(llm)._runner.compiler._ready}
    logits = model.logits(model(Batch.pack(prompt + output.token_ids, [220]))[0])[199:-1]
    expected = jax.nn.log_softmax(logits)[np.arange(20), np.array(output.token_ids)]
    chex.assert_trees_all_close(chosen_logprobs(output), np.array(expected), atol=0.02)
