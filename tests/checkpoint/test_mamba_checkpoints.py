"""What the configs and tensors of Mamba2 and Bamba mean."""

import math
import re

import chex
import numpy as np
import pytest
from flax import nnx
from safetensors.numpy import load_file, save_file

from jax_infer import LLM
from jax_infer.engine.loading import load
from jax_infer.models import Bamba, Mamba2
from tests.support import (
    TINY,
    as_in,
    assert_is_tiny,
    chosen_logprobs,
    edited,
    read_json,
    tiny_cases,
)

pytestmark = pytest.mark.usefixtures("argmax_sampler")

SIZES = {"vocab_size": 8, "hidden_size": 4096, "num_hidden_layers": 2}


def parsed(name, **changes):
    kind = {"mamba2": Mamba2, "bamba": Bamba}[name]
    return kind._config_class.parse(read_json(TINY / name / "config.json") | changes)


@pytest.mark.parametrize(("kind", "state_size", "groups"), [(Mamba2, 128, 8), (Bamba, 256, 1)])
def test_what_a_config_leaves_out(kind, state_size, groups):
    config = kind._config_class.parse(SIZES | {"intermediate_size": 8})
    expected = {
        "num_heads": 128,
        "head_dim": 64,
        "state_size": state_size,
        "num_groups": groups,
        "conv_width": 4,
        "conv_bias": True,
        "projection_bias": False,
        "dt_limits": (0, math.inf),
    }
    assert config.mixer_options == expected
    assert (config.rms_norm_eps, config.tie_word_embeddings) == (pytest.approx(1e-5), False)


@pytest.mark.parametrize("high", [math.inf, None, "Infinity", {"__float__": "Infinity"}, 1.79e308])
def test_every_spelling_of_no_limit(high):
    assert parsed("mamba2", time_step_limit=[0, high]).time_step_limit == (0, math.inf)


def test_the_step_is_limited_in_prompts_and_in_decoding(tmp_path):
    """With both limits equal, the step cannot depend on its bias."""
    folder = edited("mamba2", tmp_path, time_step_limit=[0.5, 0.5])
    model, case = load(folder, "float32", None).model, tiny_cases("mamba2")[1]
    runs = []
    for _ in range(2):
        (result,) = LLM(model, max_num_seqs=1).generate(case["prompt_token_ids"], as_in(case))
        runs.append(chosen_logprobs(result.outputs[0]))
        model.layers[0].mamba.dt_bias[...] += 3
    np.testing.assert_array_equal(*runs)


@pytest.mark.parametrize(
    "changes",
    [
        {"mamba_d_head": "auto", "attn_rotary_emb": 8},
        {"attn_layer_indices": [1, 1, 9]},
        {"layer_types": ["mamba", "attention", "mamba"]},
        {"rope_parameters": None, "partial_rotary_factor": None, "rope_theta": 1000},
    ],
    ids=str,
)
def test_keys_that_do_not_change_bamba(tmp_path, changes):
    assert_is_tiny("bamba", edited("bamba", tmp_path, **changes))


@pytest.mark.parametrize(
    ("kind", "name", "keys"),
    [
        (Mamba2, "mamba2", "use_bias use_conv_bias"),
        (Bamba, "bamba", "mamba_proj_bias mamba_conv_bias"),
    ],
)
def test_biases_follow_the_config(kind, name, keys):
    config = read_json(TINY / name / "config.json") | dict(
        zip(keys.split(), (True, False), strict=True)
    )
    mamba = kind(config, rngs=nnx.Rngs(0)).layers[0].mamba
    biased = [layer.bias is not None for layer in (mamba.in_proj, mamba.out_proj, mamba.conv1d)]
    assert biased == [True, True, False]


def test_the_embedding_under_its_older_name(tmp_path):
    file = edited("mamba2", tmp_path) / "model.safetensors"
    tensors = load_file(file)
    tensors["backbone.embedding.weight"] = tensors.pop("backbone.embeddings.weight")
    save_file(tensors, file)
    assert_is_tiny("mamba2", file.parent)


def test_the_decay_is_not_rounded_with_the_weights():
    exact, rounded = (
        load(TINY / "bamba", d, None).model.layers[0] for d in ("float32", "bfloat16")
    )
    assert rounded.mamba.in_proj.kernel.dtype == "bfloat16"
    for name in ("A_log", "D", "dt_bias"):
        chex.assert_trees_all_equal(*(getattr(x.mamba, name)[...] for x in (exact, rounded)))


def test_a_model_without_attention_has_no_positions_to_run_out_of():
    config = read_json(TINY / "mamba2" / "config.json")
    with pytest.raises(ValueError, match="max_model_len=131072"):
        LLM(TINY / "mamba2").check([1] * 2**17)
    assert load(Mamba2(config, rngs=nnx.Rngs(0)), "auto", 2**24).max_model_len == 2**24
    with pytest.raises(ValueError, match="max_model_len must be an integer from 2 to 16777216"):
        LLM(TINY / "mamba2", max_model_len=2**24 + 1)


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("mamba2", {"head_dim": 8}, "num_heads times head_dim must be expand times hidden_size"),
        ("mamba2", {"n_groups": 3}, "n_groups must be a divisor of the 8 heads, got 3"),
        ("mamba2", {"conv_kernel": 65}, "conv_kernel must be an integer from 1 to 64"),
        ("mamba2", {"time_step_limit": [1, 0.5]}, "time_step_limit must be a lowest and a highest"),
        ("mamba2", {"time_step_limit": 1}, "time_step_limit must be a lowest and a highest"),
        ("mamba2", {"time_step_limit": [0, {}]}, "the high end of time_step_limit must be"),
        ("mamba2", {"state_size": 8}, "conv1d.bias must have shape [112] by config.json"),
        ("bamba", {"mamba_d_head": "auto", "mamba_n_heads": 7}, "is 128, got 7 times 18"),
        ("bamba", {"attn_layer_indices": 1}, "attn_layer_indices must be a list of layers"),
        ("bamba", {"attn_layer_indices": [-1]}, "each of attn_layer_indices must be an integer"),
        ("bamba", {"attn_layer_indices": None}, "model.layers.1.mamba.conv1d.bias is missing"),
        ("bamba", {"attn_rotary_emb": 16}, "attn_rotary_emb must be the rotary width, 8, got 16"),
        ("bamba", {"rotary_dim": 32}, "rotates at most whole heads of 16"),
    ],
)
def test_what_does_not_add_up_is_refused(tmp_path, name, changes, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        LLM(edited(name, tmp_path, **changes))


def test_mamba_ssms_own_format_is_named(tmp_path):
    (tmp_path / "config.json").write_text('{"d_model": 768, "ssm_cfg": {"layer": "Mamba2"}}')
    with pytest.raises(ValueError, match="mamba_ssm's format"):
        LLM(tmp_path)
