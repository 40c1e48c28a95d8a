"""The families with experts, sliding windows or gated delta nets, against transformers."""

import functools
import re
from unittest import mock

import chex
import jax
import numpy as np
import pytest
from flax import nnx
from safetensors.numpy import load_file, save_file

from jax_infer import LLM
from jax_infer.engine.loading import load
from jax_infer.models import Batch, Gemma3, Gemma4, from_pretrained, save_pretrained
from tests.engine.fakes import stepped_by_hand
from tests.models.test_drafters import engine, rounds_of
from tests.models.test_mesh import assert_generates
from tests.models.test_sharing import GREEDY, LIMITS, STORY, assert_uncached, pretrained
from tests.support import (
    ON_HOPPER,
    TINY,
    as_in,
    assert_is_tiny,
    assert_reference,
    core_of,
    edited,
    mesh_of,
    read_json,
    tiny_cases,
)

pytestmark = pytest.mark.usefixtures("argmax_sampler")

WITH_EXPERTS = [
    "gemma4_moe",
    "gpt_oss",
    "granitemoehybrid",
    "nemotron_h",
    "qwen3_5_moe",
    "qwen3_moe",
]
NAMES = ["mistral", "gemma3", "gemma3_text", "gemma4", "qwen3_5", *WITH_EXPERTS]
slow = functools.partial(pytest.param, marks=pytest.mark.slow)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.slow
def test_the_reference_tokens_packed_and_in_chunks_on_two_devices(name):
    llm = LLM(TINY / name, dtype="float32", mesh=mesh_of(2), **LIMITS | {"max_num_seqs": 2})
    assert_generates(llm, name)
    experts = [x for x in core_of(llm)._runner.weights.arrays if x.ndim == 3 and x.shape[1] > 1]
    assert bool(experts) == (name in WITH_EXPERTS)
    assert all(x.addressable_shards[0].data.shape[0] == len(x) // 2 for x in experts)


@pytest.mark.parametrize("name", NAMES if ON_HOPPER else ["gpt_oss"])
def test_the_reference_tokens_with_preemption(name):
    llm = LLM(TINY / name, dtype="float32", **LIMITS)
    assert_generates(llm, name)
    llm.reset_prefix_cache()
    with stepped_by_hand(llm) as step:
        handle = llm.submit((case := tiny_cases(name)[-1])["prompt_token_ids"], as_in(case))
        step(6)
        assert llm.stats.running == 1
        llm.release_cache()
    assert_reference(handle.result(), case)


@pytest.mark.parametrize("name", ["mistral", slow("qwen3_5")])
def test_a_cached_prefix_that_ends_before_the_last_window_gives_the_cold_output(name):
    llm = LLM(model := pretrained(TINY / name), **LIMITS | {"max_num_seqs": 1})
    turns = STORY[:250], [*STORY[:70], 1, 2], [*STORY[:70], 3]
    cached = [assert_uncached(model, llm.generate(turn, GREEDY()))[0] for turn in turns]
    assert cached == [0, 64 if name == "mistral" else 0, 64]


def test_windows_reuse_their_pages_and_fork():
    model = pretrained(TINY / "gpt_oss")
    limits = {"max_num_seqs": 2, "max_num_batched_tokens": 64, "kv_cache_bytes": 9 * 2**15}
    llm = LLM(model, **limits)
    assert core_of(llm)._capacity.windows.pages == 4
    stories = STORY[:250], STORY[3:200], [*STORY[3:200], 1]
    results = llm.generate(stories, [GREEDY(), GREEDY(n=2), GREEDY()])
    assert assert_uncached(model, results) == [0, 0, 192]


@pytest.mark.parametrize(("name", "draft"), [("qwen3_5_moe", "qwen3_5"), ("gpt_oss", "gemma4")])
@pytest.mark.slow
def test_wrong_drafts_change_no_token(name, draft):
    llm, case = engine(TINY / name, TINY / draft, dtype="float32"), tiny_cases(name)[3]
    (result,), rounds = rounds_of(llm, case["prompt_token_ids"], as_in(case))
    assert_reference(result, case)
    assert len(rounds) > 8


@pytest.mark.slow
def test_a_delta_net_keeps_the_drafts_that_it_accepts():
    llm, case = (
        engine(TINY / "qwen3_5", TINY / "qwen3_5", dtype="float32"),
        tiny_cases("qwen3_5")[2],
    )
    assert_reference(*llm.generate(case["prompt_token_ids"], as_in(case)), case)
    assert llm.stats.accepted_tokens == llm.stats.draft_tokens > 8


@pytest.mark.parametrize("name", NAMES)
def test_a_family_saves_its_text_model_as_it_was_stored(name, tmp_path, caplog):
    save_pretrained(from_pretrained(TINY / name, dtype="bfloat16"), tmp_path)
    assert not caplog.records
    saved, stored = (load_file(f / "model.safetensors") for f in (tmp_path, TINY / name))
    stored = {
        re.sub(r"(model\.)?language_model\.(model\.)?", "model.", n): x for n, x in stored.items()
    }
    for tensor, value in saved.items():
        np.testing.assert_array_equal(value.astype("float32"), stored[tensor].astype("float32"))
    assert "text_config" not in read_json(tmp_path / "config.json")
    assert_is_tiny(name, tmp_path)


def test_a_multimodal_checkpoint_is_not_overwritten_by_its_text_model(tmp_path):
    folder = edited("gemma3", tmp_path)
    with pytest.raises(FileExistsError, match="holds a multimodal checkpoint"):
        save_pretrained(from_pretrained(folder), folder)
    assert (folder / "config.json").read_text().count("vision_config") == 1


@pytest.mark.parametrize("devices", [None, 2])
def test_experts_load_alike_from_a_tensor_each_and_packed(tmp_path, devices):
    folder = edited("qwen3_moe", tmp_path)
    tensors = load_file(folder / "model.safetensors")
    for name in (f"model.layers.{index}.mlp.experts" for index in (0, 2)):
        gate, up, down = (
            np.stack([tensors.pop(f"{name}.{expert}.{part}_proj.weight") for expert in range(8)])
            for part in ("gate", "up", "down")
        )
        tensors |= {f"{name}.gate_up_proj": np.hstack([gate, up]), f"{name}.down_proj": down}
    save_file(tensors, folder / "model.safetensors")
    mesh = devices and mesh_of(devices)
    models = (load(f, "float32", None, mesh=mesh).model for f in (folder, TINY / "qwen3_moe"))
    chex.assert_trees_all_equal(*map(nnx.state, models))


def test_experts_take_master_weights_in_float32():
    model, batch = from_pretrained(TINY / "qwen3_moe", dtype="bfloat16"), Batch.pack([1, 2], [2])
    mlp, x = model.layers[0].mlp, jax.numpy.ones((2, 48), "bfloat16")
    before = mlp(x, batch)
    nnx.update(mlp, jax.tree.map(lambda x: x.astype("float32"), nnx.state(mlp)))
    chex.assert_trees_all_equal(mlp(x, batch), before)


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("mistral", {"model_type": "ministral", "architectures": ["MinistralForCausalLM"]}),
        ("gemma4_moe", {"model_type": "gemma4_unified"}),
    ],
)
def test_a_family_under_another_name(tmp_path, name, changes):
    if text := read_json(TINY / name / "config.json").get("text_config"):
        del text["hidden_size_per_layer_input"]
        changes = changes | {"text_config": text | {"model_type": "gemma4_unified_text"}}
    assert_is_tiny(name, edited(name, tmp_path, **changes))


def test_gemma_3_never_runs_in_float16(tmp_path, monkeypatch):
    folder = edited("gemma3_text", tmp_path, torch_dtype="float16")
    with pytest.raises(ValueError, match="since this family overflows"):
        from_pretrained(folder, dtype="float16")
    monkeypatch.setattr(
        "jax_infer.models.pretrained.default_device", lambda: mock.Mock(platform="gpu")
    )
    assert from_pretrained(folder).dtype == "bfloat16"


def test_a_mesh_has_to_divide_the_experts():
    with pytest.raises(ValueError, match="does not divide this model's 6 experts"):
        LLM(TINY / "gpt_oss", mesh=mesh_of(4))


def test_a_built_model_takes_a_multimodal_config_and_the_end_tokens_of_the_whole():
    config = read_json(TINY / "gemma3" / "config.json") | {"eos_token_id": [1, 106]}
    model = nnx.eval_shape(lambda: Gemma3(config, rngs=nnx.Rngs(0)))
    assert (model.eos_token_ids, model.max_positions) == ((1, 106), 256)


@pytest.mark.kernel
def test_each_layer_gets_the_kernels_that_suit_it(as_if_on_hopper):
    config = read_json(TINY / "gemma4_moe" / "config.json")["text_config"]
    config |= {"hidden_size": 64, "moe_intermediate_size": 64, "num_hidden_layers": 2}
    config |= {"head_dim": 64, "global_head_dim": 40}  # no kernel takes the second
    llm = LLM(Gemma4(config, rngs=nnx.Rngs(0), dtype="bfloat16"), max_num_seqs=1)
    runner = core_of(llm)._runner
    (key,) = runner._buckets.decode(1, runner._batch.length)
    text = runner._programs.trace(key).lower(lowering_platforms=("cuda",)).as_text()
    assert "paged_attention_mosaic_gpu" in text
    assert "grouped_matmul_mosaic_gpu" in text


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("mistral", {"sliding_window": 0}, "sliding_window must be an integer from 1"),
        ("gpt_oss", {"layer_types": ["full_attention"]}, "layer_types must be as long as"),
        ("gpt_oss", {"layer_types": ["chunked"] * 2}, "each of layer_types must be 'full_att"),
        ("gpt_oss", {"swiglu_limit": 9}, "swiglu_limit must be 7.0, got 9"),
        ("qwen3_moe", {"num_experts_per_tok": 9}, "experts for each token must be an integer from"),
        ("gemma3", {"text_config": None}, "text_config must be the text model's config"),
        ("gemma3", {"quantization_config": {"bits": 4}}, "the format in quantization_config must"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "use_bidirectional_attention must"),
        ("gemma3_text", {"hidden_activation": "relu"}, "hidden_activation must be 'gelu_pytorch"),
        ("nemotron_h", {"hybrid_override_pattern": "MX"}, "each of hybrid_override_pattern must"),
        ("nemotron_h", {"hybrid_override_pattern": None}, "layers_block_type must list the layers"),
        ("nemotron_h", {"n_group": 2}, "n_group must be 1, got 2"),
    ],
)
def test_what_cannot_be_honoured_is_refused(tmp_path, name, changes, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        LLM(edited(name, tmp_path, **changes))
