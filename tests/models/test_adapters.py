"""LoRA adapters in PEFT's format, a different one in each row."""

import functools
import json
import math
import re
import shutil

import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from safetensors.numpy import load_file, save_file

from jax_infer import LLM, LoRARequest
from jax_infer.checkpoint.adapter import CONFIG, PREFIX, WEIGHTS, read_adapter
from jax_infer.checkpoint.files import Checkpoint
from jax_infer.models import Qwen3, from_pretrained, save_pretrained
from jax_infer.server import ServerOptions, create_app
from tests.models.test_drafters import engine
from tests.models.test_sharing import GREEDY, LIMITS, STORY, assert_uncached, pretrained, uncached
from tests.server.support import client_of, fetch
from tests.support import (
    ON_HOPPER,
    TINY,
    as_in,
    assert_reference,
    chosen_logprobs,
    edit_json,
    mesh_of,
    normal,
    read_json,
    tiny_cases,
)

pytestmark = pytest.mark.usefixtures("argmax_sampler")

BASE, TUNED = TINY / "qwen3", LoRARequest("tuned", 1, TINY / "qwen3_lora")
Q_PROJ = "model.layers.0.self_attn.q_proj"


def changed(folder, tensors=lambda own: own, **config):
    shutil.copytree(TUNED.lora_path, folder, dirs_exist_ok=True)
    save_file(tensors(load_file(folder / WEIGHTS)), folder / WEIGHTS)
    edit_json(folder / CONFIG, **config)
    return LoRARequest("tuned", 1, folder)


def trained(name, seed, **ranks):
    return with_loras(from_pretrained(TINY / name, dtype="float32"), seed, **ranks)


def with_loras(model, seed, **ranks):
    """With an `nnx.LoRA` around each projection that has one of these names."""
    for index, (_, parent) in enumerate(list(nnx.iter_modules(model))):
        for own in ranks.keys() & vars(parent).keys():
            base = getattr(parent, own)
            sizes = base.in_features, ranks[own], base.out_features
            lora = nnx.LoRA(*sizes, base_module=base, rngs=nnx.Rngs(seed))
            lora.lora_b[...] = jnp.asarray(normal(seed + index, sizes[1:], scale=0.1))
            setattr(parent, own, lora)
    return model


def saved(model, folder):
    save_pretrained(model, folder, as_adapter=True)
    return LoRARequest(folder.name, 1, folder)


@functools.cache
def with_two_slots():
    return LLM(BASE, dtype="float32", enable_lora=True, max_lora_rank=6, max_loras=2, **LIMITS)


def assert_both_references(llm):
    pairs = list(zip(tiny_cases("qwen3_lora"), tiny_cases("qwen3"), strict=False))
    cases = [case for pair in pairs for case in pair]
    prompts, params = [c["prompt_token_ids"] for c in cases], [as_in(c) for c in cases]
    results = llm.generate(prompts, params, lora_request=[TUNED, None] * len(pairs))
    for result, case in zip(results, cases, strict=True):
        assert_reference(result, case)


def test_the_reference_tokens_with_and_without_the_adapter_in_one_batch():
    assert_both_references(with_two_slots())


@pytest.mark.slow
def test_the_same_on_a_mesh_that_repeats_the_kv_heads():
    limits = LIMITS | {"max_num_seqs": 2}
    assert_both_references(LLM(BASE, dtype="float32", enable_lora=True, mesh=mesh_of(4), **limits))


@pytest.mark.slow
def test_the_same_with_a_draft_that_has_no_adapter():
    assert_both_references(llm := engine(BASE, BASE, rows=2, dtype="float32", enable_lora=True))
    assert 0 < llm.stats.accepted_tokens < llm.stats.draft_tokens


def test_more_adapters_than_slots_take_turns_and_compile_nothing(tmp_path, compilations):
    ranks = {"qkv_proj": 6, "down_proj": 2}, {"gate_up_proj": 3}, {"o_proj": 1}
    models = [trained("qwen3", seed, **own) for seed, own in enumerate(ranks)]
    adapters = [saved(model, tmp_path / str(index)) for index, model in enumerate(models)]
    (llm := with_two_slots()).warmup()
    compilations.clear()
    results = llm.generate([STORY[:70]] * 7, GREEDY(n=2), lora_request=[*adapters * 2, None])
    assert not compilations
    for model, result in zip([*models * 2, pretrained(BASE)], results, strict=True):
        assert_uncached(model, [result])


def test_other_weights_under_a_used_name_get_none_of_its_pages(tmp_path):
    cached = []
    for seed in (5, 5, 6):
        adapter = saved(model := trained("qwen3", seed, qkv_proj=2), tmp_path)
        results = with_two_slots().generate(STORY[:70], GREEDY(), lora_request=adapter)
        cached += assert_uncached(model, results)
    assert cached == [0, 64, 0]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "ranks"),
    [
        ("qwen3_fp8", {"qkv_proj": 2, "gate_up_proj": 2, "down_proj": 2}),
        ("bamba", {"in_proj": 2, "out_proj": 2, "qkv_proj": 2}),
        ("qwen3_5_moe", {"in_proj": 2, "qkv_proj": 2, "gate_up_proj": 2}),
    ],
)
def test_an_adapter_on_a_quantised_base_and_on_other_layers(name, ranks, tmp_path):
    adapter = saved(model := trained(name, 0, **ranks), tmp_path)
    llm = LLM(TINY / name, dtype="float32", enable_lora=True, **LIMITS | {"max_num_seqs": 1})
    assert_uncached(model, llm.generate(STORY[:70], GREEDY(), lora_request=adapter))


@pytest.mark.kernel
@pytest.mark.skipif(not ON_HOPPER, reason="slow to interpret")
def test_the_kernel_gives_each_row_its_own_adapter(tmp_path, kernels_run):
    sizes = {"hidden_size": 128, "intermediate_size": 256, "head_dim": 64, "initializer_range": 0.1}
    base = Qwen3(read_json(BASE / "config.json") | sizes, rngs=nnx.Rngs(0), dtype="bfloat16")
    ranks = dict.fromkeys(["qkv_proj", "o_proj", "gate_up_proj", "down_proj"], 8)
    models = [with_loras(nnx.clone(base), seed, **ranks) for seed in (1, 100)]
    adapters = [saved(model, tmp_path / str(index)) for index, model in enumerate(models)]
    llm = LLM(base, enable_lora=True, max_num_seqs=4, max_num_batched_tokens=128)
    results = llm.generate([STORY[:30]] * 3, GREEDY(max_tokens=12), lora_request=[None, *adapters])
    assert "lora_expand" in kernels_run()
    for index, result in enumerate(results):
        ids, logprobs = result.outputs[0].token_ids, chosen_logprobs(result.outputs[0])
        each = (uncached(own, STORY[:30] + ids)[np.arange(29, 41), ids] for own in (base, *models))
        errors = [np.abs(own - logprobs).mean() for own in each]
        assert errors.pop(index) < min(errors) / 5


@pytest.mark.parametrize(
    ("config", "scale"),
    [
        ({}, 10 / 4),
        ({"use_rslora": True}, 10 / math.sqrt(4)),
        ({"alpha_pattern": {"proj": 1, "self_attn.[qk]_proj": 3, "q_proj": 5}}, 3 / 4),
        ({"r": 8, "rank_pattern": {".*_proj": 4}}, 10 / 4),
    ],
)
def test_the_scale_is_pefts(config, scale, tmp_path):
    factors, _ = read_adapter(Checkpoint(changed(tmp_path, **config).lora_path))
    stored = load_file(tmp_path / WEIGHTS)[f"{PREFIX}{Q_PROJ}.lora_B.weight"].astype(np.float32)
    np.testing.assert_array_equal(factors[Q_PROJ].b, stored.T * scale)


@pytest.mark.parametrize(
    "config",
    [
        {"peft_type": "IA3"},
        {"use_dora": True},
        {"bias": "all"},
        {"lora_bias": True},
        {"fan_in_fan_out": True},
        {"modules_to_save": ["lm_head"]},
        {"init_lora_weights": "pissa"},
        {"layer_replication": [[0, 2]]},
        {"alora_invocation_tokens": [1]},
        {"trainable_token_indices": [1]},
        {"target_parameters": ["mlp.experts.down_proj"]},
        {"a_key_of_a_later_peft": 1},
        {"rank_pattern": {"(": 4}},
        {"lora_alpha": "10"},
        {"target_modules": ["q_proj"]},
        {"target_modules": ["proj"]},
        {"target_modules": "q_proj|.*mlp.*"},
        {"target_modules": "("},
        {"exclude_modules": ["self_attn.q_proj"]},
        {"exclude_modules": ".*mlp.*"},
        {"layers_to_transform": [0, 1]},
        {"layers_to_transform": 0},
    ],
    ids=lambda config: next(iter(config)),
)
def test_a_key_that_would_change_the_result_is_refused_by_name(config, tmp_path):
    with pytest.raises(ValueError, match=f"{CONFIG}: {next(iter(config))} must be"):
        with_two_slots().check([1], lora_request=changed(tmp_path, **config))


@pytest.mark.parametrize(
    "config",
    [
        {"target_modules": "all-linear"},
        {"target_modules": r".*\.(self_attn|mlp)\.\w+"},
        {"exclude_modules": ["proj", "lm_head"]},
        {"layers_to_transform": [0, 1, 2]},
    ],
)
def test_a_choice_of_modules_that_covers_the_tensors_changes_nothing(config, tmp_path):
    _, digest = read_adapter(Checkpoint(changed(tmp_path, **config).lora_path))
    assert digest == read_adapter(Checkpoint(TUNED.lora_path))[1]


def test_a_module_named_in_full_is_kept_whatever_its_layer(tmp_path):
    def of_q_proj(tensors):
        return {name: x for name, x in tensors.items() if Q_PROJ in name}

    changed(tmp_path, of_q_proj, target_modules=[Q_PROJ], layers_to_transform=[1])
    factors, _ = read_adapter(Checkpoint(tmp_path))
    assert list(factors) == [Q_PROJ]


def stored_as(dtype):
    return lambda tensors: {name: x.astype(dtype) for name, x in tensors.items()}


def renamed(old, new):
    return lambda tensors: {name.replace(old, new): x for name, x in tensors.items()}


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        (renamed("layers", "blocks"), "the model has no projection for model.blocks.0."),
        (renamed("layers.2", "layers.3"), "the model has no projection for model.layers.3."),
        (renamed("model.layers.0.self_attn.q_proj", "lm_head"), "no projection for lm_head"),
        (renamed("model.layers", "vision_tower.layers"), "it has no tensor for a text model"),
        (renamed("lora_A", "lora_embedding_A"), "is not a lora_A or lora_B of a linear layer"),
        (lambda own: {n: x for n, x in own.items() if "A" in n}, "needs a lora_A and a lora_B"),
        (lambda own: {n: x * np.nan for n, x in own.items()}, "a weight that is not finite"),
        (stored_as(jnp.float8_e4m3fn), "must be F64 or F32 or F16 or BF16, got 'F8_E4M3'"),
        (stored_as(np.int8), "must be F64 or F32 or F16 or BF16, got 'I8'"),
        (
            lambda own: {n: x[:5] if "lora_B" in n else x for n, x in own.items()},
            "outputs of model.layers.0.mlp.down_proj must be (80, 48), got (80, 5)",
        ),
    ],
)
def test_tensors_that_do_not_fit_are_refused_before_any_work(tensors, message, tmp_path):
    llm = with_two_slots()
    adapters = [None, changed(tmp_path, tensors, target_modules="all-linear")]
    with pytest.raises(ValueError, match=f"the adapter 'tuned'.*{re.escape(message)}"):
        llm.submit_all([[1], [2]], GREEDY(), lora_request=adapters)
    assert llm.stats.running == llm.stats.waiting == 0


def test_bad_requests(tmp_path):
    llm = with_two_slots()
    for asked in ("tuned", 1, [TUNED], [TUNED, "tuned"]):
        with pytest.raises(ValueError, match="lora_request must be a LoRARequest, or one or None"):
            llm.generate([[1], [2]], lora_request=asked)
    with pytest.raises(ValueError, match="at most max_lora_rank=6, got 7"):
        llm.check([1], lora_request=saved(trained("qwen3", 0, o_proj=7), tmp_path))
    with pytest.raises(FileNotFoundError, match=CONFIG):
        llm.check([1], lora_request=LoRARequest("base", 1, BASE))
    with pytest.raises(ValueError, match="needs an LLM with enable_lora=True"):
        LLM(BASE, **LIMITS).check([1], lora_request=TUNED)
    with pytest.raises(ValueError, match="as_adapter needs a model with an"):
        saved(pretrained(BASE), tmp_path)


@pytest.mark.slow
def test_the_server_offers_each_adapter_under_its_name(tokenizer_folder, tmp_path):
    options = {"dtype": "float32", "tokenizer": tokenizer_folder, "max_num_seqs": 1}
    llm = LLM(BASE, enable_lora=True, **LIMITS | options)
    with client_of(
        llm, served_model_name="qwen3", lora_modules={"qwen3_lora": changed(tmp_path).lora_path}
    ) as client:
        assert [model.id for model in client.models.list()] == ["qwen3", "qwen3_lora"]
        for name in ("qwen3_lora", "qwen3"):
            case, more = tiny_cases(name)[0], {"return_token_ids": True, "ignore_eos": True}
            asked = {"prompt": case["prompt_token_ids"], "max_tokens": 8, "temperature": 0}
            reply = json.loads(fetch(client, "/v1/completions", asked | more | {"model": name})[1])
            assert (reply["model"], reply["choices"][0]["token_ids"]) == (
                name,
                case["token_ids"][:8],
            )
        (tmp_path / WEIGHTS).write_bytes(b"")
        status, text = fetch(client, "/v1/completions", asked | {"model": "qwen3_lora"})
        assert (status, str(tmp_path) in text) == (500, False)
    with pytest.raises(FileNotFoundError, match=CONFIG):
        create_app(llm, ServerOptions(lora_modules={"faulty": BASE}))


def test_a_model_and_an_adapter_never_share_a_folder(tmp_path):
    model = trained("qwen3", 0, o_proj=1)
    for as_adapter in (False, True):
        save_pretrained(model, folder := tmp_path / str(as_adapter), as_adapter=as_adapter)
        with pytest.raises(FileExistsError, match="both a model and an adapter"):
            save_pretrained(model, folder, as_adapter=not as_adapter)
    with pytest.raises(ValueError, match="is an adapter: load its base"):
        LLM(folder)


def test_an_adapter_for_a_multimodal_base_has_that_models_names(tmp_path):
    model = trained("gemma3", 0, o_proj=1)
    save_pretrained(model, tmp_path, source=TINY / "gemma3", as_adapter=True)
    factors, _ = read_adapter(Checkpoint(tmp_path))
    assert "model.language_model.layers.0.self_attn.o_proj" in factors
