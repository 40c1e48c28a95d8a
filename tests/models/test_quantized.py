"""Quantised checkpoints, weights that are quantised as they load, and the FP8 KV cache."""

import re

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from safetensors import deserialize
from safetensors.numpy import load_file, save_file

from jax_infer import LLM, ops
from jax_infer.engine.loading import load
from jax_infer.layers.attention import Attention
from jax_infer.layers.quantized import Mxfp4Param, matrices_of
from jax_infer.models import from_pretrained, save_pretrained
from jax_infer.models.registry import family_of
from tests.models.test_mesh import assert_generates, on_each_device
from tests.models.test_sharing import GREEDY, LIMITS, STORY, assert_uncached, pretrained, uncached
from tests.ops.test_quantized import in_mxfp4
from tests.support import (
    ON_HOPPER,
    TINY,
    chosen_logprobs,
    core_of,
    edit_json,
    edited,
    mesh_of,
    read_json,
)

pytestmark = pytest.mark.usefixtures("argmax_sampler")

FP8 = jnp.float8_e4m3fn
ONE_ROW = LIMITS | {"max_num_seqs": 1}
MLP = "model.layers.0.mlp."


def by_block(rows, columns):
    return {"quant_method": "fp8", "weight_block_size": [rows, columns]}


def compressed(layout="float-quantized", **weights):
    group = {"weights": {"type": "float", "num_bits": 8, "strategy": "channel"} | weights}
    return {"quant_method": "compressed-tensors", "format": layout, "config_groups": {"0": group}}


def rewritten(name, tmp_path, quantization, change, **config):
    """A tiny checkpoint, with the tensors that `change` gives for its own."""
    folder = edited(name, tmp_path, quantization_config=quantization, **config)
    tensors = load_file(file := folder / "model.safetensors")
    save_file(tensors | change(tensors), file)
    return folder


def weight_bytes(model):
    return sum(x.nbytes for x in jax.tree.leaves(nnx.state(model)))


@pytest.mark.parametrize("name", ["qwen3_fp8", "gpt_oss_mxfp4"])
@pytest.mark.slow
def test_the_reference_tokens_from_packed_weights_on_two_devices(name):
    assert_generates(llm := LLM(TINY / name, dtype="float32", mesh=mesh_of(2), **LIMITS), name)
    dtypes = (FP8,) if name == "qwen3_fp8" else (jnp.uint16, jnp.uint8)
    packed = [x for x in core_of(llm)._runner.weights.arrays if x.dtype in dtypes]
    stored = deserialize((TINY / name / "model.safetensors").read_bytes())
    sizes = [len(own["data"]) for _, own in stored if own["dtype"] in ("F8_E4M3", "U8")]
    assert sum(x.nbytes for x in packed) == sum(sizes) > 0
    assert on_each_device(packed) == sum(sizes) // 2


@pytest.mark.parametrize("devices", [1, 2])
def test_a_short_last_block_and_fused_parts_keep_their_own_scales(devices, tmp_path):
    ones = np.ones((200, 48), FP8)
    mlp = {
        "gate_proj.weight": ones,
        "gate_proj.weight_scale_inv": np.float32([[1], [2]]),
        "up_proj.weight": ones,
        "up_proj.weight_scale_inv": np.float32([[0.5], [0.5]]),
        "down_proj.weight": ones.T.copy(),
        "down_proj.weight_scale_inv": np.float32([[1, 2]]),
    }
    sizes = {"intermediate_size": 200, "num_hidden_layers": 1}
    tensors = {MLP + name: tensor for name, tensor in mlp.items()}
    folder = rewritten("qwen3", tmp_path, by_block(128, 128), lambda _: tensors, **sizes)
    own = load(folder, "float32", None, mesh=mesh_of(2) if devices == 2 else None).model
    gate_up, down = (own.layers[0].mlp.gate_up_proj.kernel, own.layers[0].mlp.down_proj.kernel)
    by_part = np.asarray(jax.device_get(gate_up[...]).dequantize())[0].reshape(devices, 2, -1)
    expected = [1] * 128 + [2] * 72
    assert by_part[:, 0].ravel().tolist() == expected
    assert (by_part[:, 1] == 0.5).all()
    assert jax.device_get(down[...]).dequantize()[:, 0].tolist() == expected


@pytest.mark.parametrize(
    ("name", "quantization", "block", "skipped"),
    [
        ("qwen3", compressed(), (1, None), "k_proj"),  # which leaves a fused projection partly FP8
        ("qwen3", compressed(strategy="tensor"), (None, None), "down_proj"),
        ("qwen3_moe", compressed(strategy="block", block_structure=[8, 16]), (8, 16), "-"),
        ("qwen3_moe", by_block(8, 16), (8, 16), "o_proj"),
    ],
)
def test_each_layout_of_scales_gives_its_exact_weights(
    name, quantization, block, skipped, tmp_path, caplog
):
    rng, exact = np.random.default_rng(0), {}
    ending = "_scale_inv" if quantization["quant_method"] == "fp8" else "_scale"

    def quantised(tensors):
        own = {}
        for key in (key for key in tensors if key.endswith("_proj.weight") and skipped not in key):
            shape = tensors[key].shape
            steps = [step or size for step, size in zip(block, shape, strict=True)]
            scales = rng.uniform(0.01, 0.1, np.floor_divide(shape, steps)).astype(np.float32)
            own[key] = rng.normal(size=shape).astype(FP8)
            own[key + ending] = scales.reshape(1) if scales.size == 1 else scales
            own[key.replace("weight", "input_scale")] = np.float32([1])
            exact[key] = own[key].astype(np.float32) * np.kron(scales, np.ones(steps, np.float32))
        return own

    model = from_pretrained(rewritten(name, tmp_path, quantization, quantised), dtype="float32")
    assert ["only partly FP8" in text for text in caplog.messages] == [True] * (skipped == "k_proj")
    assert weight_bytes(model) < 0.8 * weight_bytes(pretrained(TINY / name))
    save_pretrained(model, tmp_path / "saved")
    assert "quantization_config" not in read_json(tmp_path / "saved" / "config.json")
    saved = load_file(tmp_path / "saved" / "model.safetensors")
    chex.assert_trees_all_equal({key: saved[key] for key in exact}, exact)


@pytest.mark.parametrize(
    ("quantization", "message"),
    [
        ({"quant_method": "awq"}, "or 'mxfp4', got 'awq'"),
        ({"quant_method": "gptq"}, "got 'gptq'"),
        ({"quant_method": "bitsandbytes"}, "got 'bitsandbytes'"),
        ({"quant_method": "fp8", "fmt": "e5m2"}, "the fmt of FP8 must be 'e4m3', got 'e5m2'"),
        (by_block(0, 128), "the size of a block must be"),
        (compressed("pack-quantized"), "got 'pack-quantized'"),
        (compressed(type="int"), "the weights of compressed-tensors must be symmetric floats"),
        (compressed(strategy="group"), "'group'"),
        (compressed() | {"config_groups": {}}, "config_groups must be one or more groups"),
        (compressed() | {"config_groups": {"FP8": ["Linear"]}}, "each of config_groups must be"),
        (compressed() | {"transform_config": {"a": 1}}, "with a transform_config"),
        (by_block(32, 16), "weight_scale_inv must have shape"),
        (None, "must hold floats of 16 bits or more by config.json, got F8_E4M3"),
    ],
)
def test_other_formats_are_refused_by_name(quantization, message, tmp_path):
    with pytest.raises(ValueError, match=re.escape(message)):
        from_pretrained(edited("qwen3_fp8", tmp_path, quantization_config=quantization))


def test_fp8_values_without_their_scales_are_refused(tmp_path):
    unscaled = {MLP + "down_proj.weight": np.ones((48, 80), FP8)}
    folder = rewritten("qwen3", tmp_path, by_block(16, 16), lambda _: unscaled)
    with pytest.raises(ValueError, match=r"down_proj\.weight_scale_inv is missing"):
        from_pretrained(folder)
    edit_json(folder / "config.json", quantization_config={"quant_method": "mxfp4"})
    with pytest.raises(ValueError, match="got F8_E4M3"):
        from_pretrained(folder)


def rounded(model):
    """A copy whose layers' matrices have been to FP8 and back."""

    def own(path, x):
        name = jax.tree_util.keystr(path)
        is_matrix = "layers" in name and "_proj" in name and x.ndim > 1
        return ops.Fp8Weights.quantize(x).dequantize() if is_matrix else x

    graph, state = nnx.split(model)
    return nnx.merge(graph, jax.tree.map_with_path(own, state))


@pytest.mark.parametrize(("name", "devices"), [("bamba", 1), ("qwen3_moe", 2)])
@pytest.mark.slow
def test_fp8_rollouts_follow_a_16_bit_trainer_without_compiling(name, devices, compilations):
    trainer = from_pretrained(TINY / name, dtype="float32")
    mesh = mesh_of(2) if devices == 2 else None
    llm = LLM(trainer, quantization="fp8", mesh=mesh, **ONE_ROW)
    assert any(x.dtype == FP8 for x in core_of(llm)._runner.weights.arrays)
    assert not any(x.dtype == FP8 for x in jax.tree.leaves(nnx.state(trainer)))
    before = llm.generate(STORY[:70], GREEDY())
    assert_uncached(rounded(trainer), before)
    if mesh:  # as in 16 bits, the first update compiles the layout of a trainer's arrays
        llm.update_weights(jax.tree.map(jnp.negative, nnx.state(trainer, nnx.Param)))
    nnx.update(trainer, jax.tree.map(lambda x: x * 1.3, nnx.state(trainer, nnx.Param)))
    compilations.clear()
    llm.update_weights(nnx.state(trainer, nnx.Param))
    after = llm.generate(STORY[:70], GREEDY())
    assert not compilations
    assert assert_uncached(rounded(trainer), after) == [0]


@pytest.mark.parametrize("devices", [1, 2])
def test_a_checkpoint_is_quantised_as_a_built_model_is(devices):
    mesh = mesh_of(2) if devices == 2 else None
    sources = TINY / "qwen3_moe", pretrained(TINY / "qwen3_moe")
    loaded = (load(source, "float32", None, mesh=mesh, to_fp8=True) for source in sources)
    chex.assert_trees_all_equal(*(own.place_weights().arrays for own in loaded))


def test_weights_with_scales_by_block_cannot_be_updated_from_16_bits():
    llm = LLM(TINY / "qwen3_fp8", dtype="float32", **ONE_ROW)
    with pytest.raises(ValueError, match="kernel has scales by block"):
        llm.update_weights(nnx.state(pretrained(TINY / "qwen3"), nnx.Param))


class RoundingAttention(Attention):
    def __call__(self, q, k, v, *rest, **options):
        def there_and_back(x):
            scale = jnp.ldexp(1.0, jnp.frexp(jnp.abs(x).max(axis=2, keepdims=True))[1] - 8)
            return jax.lax.optimization_barrier((x / scale).astype(FP8)).astype(x.dtype) * scale

        return super().__call__(q, there_and_back(k), there_and_back(v), *rest, **options)


@pytest.mark.parametrize(("name", "devices"), [("llama", 1), ("gpt_oss", 2)])
@pytest.mark.slow
def test_an_fp8_cache_rounds_keys_and_values_once_even_in_shared_and_copied_pages(name, devices):
    model, mesh = (
        from_pretrained(TINY / name, dtype="float32"),
        mesh_of(2) if devices == 2 else None,
    )
    llm = LLM(model, kv_cache_dtype="fp8", mesh=mesh, **LIMITS | {"max_num_seqs": 2})
    cold, warm = (llm.generate(STORY[:70], GREEDY(n=n))[0] for n in (1, 2))
    assert warm.num_cached_tokens == 64
    for _, layer in nnx.iter_modules(model):
        if isinstance(layer, Attention):
            layer.__class__ = RoundingAttention
    for output in cold.outputs + warm.outputs:
        expected = uncached(model, STORY[:70] + output.token_ids)[-4:-1]
        assert output.token_ids == expected.argmax(axis=1).tolist()
        np.testing.assert_allclose(chosen_logprobs(output), expected.max(axis=1), atol=0.02)


@pytest.mark.kernel
@pytest.mark.skipif(not ON_HOPPER, reason="slow to interpret")
@pytest.mark.parametrize("name", ["qwen3", "qwen3_moe", "gpt_oss"])
def test_the_kernels_agree_with_the_same_weights_in_xla(name, kernels_run):
    sizes = dict.fromkeys(["hidden_size", "intermediate_size", "moe_intermediate_size"], 256)
    config = read_json(TINY / name / "config.json") | sizes | {"head_dim": 64}
    model = family_of(config)(config, rngs=nnx.Rngs(0), dtype="bfloat16")
    for matrix in matrices_of(model).values():
        if name == "gpt_oss" and len(matrix.value.shape) == 3:
            matrix.replace(Mxfp4Param(*jax.tree.leaves(in_mxfp4(matrix.value.shape)[0])))
        else:
            matrix.to_fp8()
    llm = LLM(model, kv_cache_dtype="fp8", max_num_seqs=1, max_num_batched_tokens=128)
    (output,) = llm.generate(STORY[:100], GREEDY(max_tokens=24))[0].outputs
    experts = {"qwen3": set(), "qwen3_moe": {"fp8_matmul"}, "gpt_oss": {"mxfp4_matmul"}}[name]
    assert kernels_run() >= {"fp8_linear", "paged_attention", *experts}
    expected = uncached(model, STORY[:100] + output.token_ids)[99:-1]
    errors = chosen_logprobs(output) - expected[np.arange(24), output.token_ids]
    assert np.abs(errors).mean() < expected.std() / 5


def test_an_fp8_cache_holds_more_tokens():
    options = {"dtype": "bfloat16", "kv_cache_bytes": 2**19, "max_num_seqs": 64}
    usual, in_fp8 = (LLM(TINY / "qwen3", kv_cache_dtype=d, **options) for d in ("auto", "fp8"))
    pages = [core_of(llm)._capacity.num_pages for llm in (usual, in_fp8)]
    assert pages == [2**19 // (3 * 2 * 2 * 64 * size) for size in (32 * 2, 32 + 4)]


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("llama", {"quantization": "awq"}, "quantization must be 'fp8'"),
        ("llama", {"kv_cache_dtype": "fp8_e5m2"}, "kv_cache_dtype must be 'auto' or 'fp8'"),
        ("mamba2", {"kv_cache_dtype": "fp8"}, "'auto' for a model without attention"),
    ],
)
def test_bad_options(name, options, message):
    with pytest.raises(ValueError, match=message):
        LLM(TINY / name, **options)
