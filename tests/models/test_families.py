"""Qwen2 and Qwen3, and what each family's config.json means."""

import re

import chex
import pytest
from flax import nnx

from jax_infer import LLM
from jax_infer.engine.loading import load
from jax_infer.models import Llama, Mamba2, Qwen2, Qwen3
from jax_infer.ops import rope_cache
from tests.support import TINY, assert_is_tiny, edited, read_json

SMALL = {
    "vocab_size": 32,
    "hidden_size": 64,
    "intermediate_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}
WINDOW = {"use_sliding_window": True, "sliding_window": 64, "layer_types": None}


@pytest.mark.parametrize(
    ("kind", "head_dim", "positions", "biases"),
    [(Llama, 16, 2048, []), (Qwen2, 16, 32_768, ["qkv_proj"]), (Qwen3, 128, 32_768, [])],
)
def test_what_a_config_leaves_out(kind, head_dim, positions, biases):
    model = kind(SMALL, rngs=nnx.Rngs(0))
    chex.assert_shape(model.rope.table[...], (positions, head_dim))
    paths = [path for path, _ in nnx.to_flat_state(nnx.state(model))]
    assert [path[-2] for path in paths if path[-1] == "bias"] == biases


def test_models_have_one_structure_unless_a_key_that_is_read_differs():
    def graph(**keys):
        return nnx.graphdef(nnx.eval_shape(lambda: Llama(SMALL | keys, rngs=nnx.Rngs(0))))

    assert graph(_name_or_path="policy") == graph(_name_or_path="reference", unread=[1])
    assert graph() != graph(rms_norm_eps=0.1)


def test_a_null_flag_is_false_as_in_transformers():
    config = read_json(TINY / "mamba2" / "config.json") | {"use_conv_bias": None}
    model = nnx.eval_shape(lambda: Mamba2(config, rngs=nnx.Rngs(0)))
    assert model.layers[0].mamba.conv1d.bias is None


def test_a_model_refuses_another_familys_config():
    with pytest.raises(ValueError, match="model_type must be 'llama', got 'qwen3'"):
        Llama(read_json(TINY / "qwen3" / "config.json"), rngs=nnx.Rngs(0))


@pytest.mark.parametrize(
    "changes",
    [
        {"model_type": None},
        {"architectures": None},
        {"attention_bias": False, "mlp_bias": True, "quantization_config": None},
        WINDOW | {"use_sliding_window": False, "max_window_layers": 1},
        WINDOW | {"use_sliding_window": None, "max_window_layers": -1},
        WINDOW | {"max_window_layers": 3},
        WINDOW | {"max_window_layers": 1, "sliding_window": None},
        WINDOW | {"max_window_layers": 1, "sliding_window": 256},
        WINDOW | {"max_window_layers": 1, "layer_types": ["full_attention"] * 3},
    ],
    ids=str,
)
def test_keys_that_do_not_change_qwen2(tmp_path, changes):
    assert_is_tiny("qwen2", edited("qwen2", tmp_path, **changes))


def test_yarn_as_qwens_model_cards_add_it(tmp_path):
    scaling = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
    old = {"rope_theta": 1000, "rope_scaling": scaling, "max_position_embeddings": 80}
    assert_is_tiny("qwen3", edited("qwen3", tmp_path, rope_parameters=None, **old))


@pytest.mark.parametrize("name", ["qwen2", "qwen3"])
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (WINDOW | {"max_window_layers": 2}, "a sliding window is in use (sliding_window)"),
        ({"layer_types": ["full_attention", "sliding_attention"]}, "a sliding window is in use"),
        ({"layer_types": ["linear_attention"]}, "each of layer_types must be 'full_attention'"),
        ({"is_causal": False}, "attention that is not causal"),
        ({"model_type": "qwen2_moe"}, "model_type must be 'llama' or 'qwen2' or 'qwen3' or "),
        ({"architectures": ["LlamaForCausalLM"]}, "architectures must be ['Qwen"),
    ],
)
def test_what_is_not_built_is_refused(tmp_path, name, changes, message):
    with pytest.raises(ValueError, match=re.escape(f"config.json: {message}")):
        LLM(edited(name, tmp_path, **changes))


@pytest.mark.parametrize(
    ("scaling", "usual", "longest"),
    [
        ({"type": "linear", "factor": 2}, 512, 512),
        ({"type": "dynamic", "factor": 2}, 256, 512),
        ({"type": "longrope", "short_factor": [1] * 6, "long_factor": [2] * 6}, 64, 256),
    ],
)
def test_a_scaling_sets_the_lengths(tmp_path, scaling, usual, longest):
    scaling = scaling | {"original_max_position_embeddings": 64}
    folder = edited("qwen2", tmp_path, rope_parameters=scaling)
    config = read_json(folder / "config.json")
    for asked, length in ((None, usual), (longest, longest)):
        table = load(folder, "float32", asked).model.rope.table[...]
        chex.assert_trees_all_equal(table, rope_cache(config, length))
    with pytest.raises(ValueError, match=f"max_model_len must be an integer from 2 to {longest}"):
        LLM(folder, max_model_len=longest + 1)


@pytest.mark.kernel
def test_each_familys_kernel_is_the_default(as_if_on_hopper):
    for name, op in (("qwen2", "apply_rope"), ("qwen3", "split_qkv_into_cache")):
        assert LLM(TINY / name).implementations[op] == "pallas"
