import json
import pickle
import re
import subprocess
import sys

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from safetensors.numpy import load_file, save_file

from jax_infer import LLM
from jax_infer.engine.loading import load
from jax_infer.models import pretrained
from tests.support import ROOT, TINY_LLAMA, assert_is_tiny, edit_json, edited, read_json

TENSORS = load_file(TINY_LLAMA / "model.safetensors")
NORM, HEAD, EMBEDDING = "model.norm.weight", "lm_head.weight", "model.embed_tokens.weight"


def model(folder):
    return load(folder, "float32", None).model


def assert_same_model(folder, other=TINY_LLAMA):
    chex.assert_trees_all_equal(nnx.state(model(folder)), nnx.state(model(other)))


def shard(folder):
    (folder / "model.safetensors").unlink()
    weight_map = {name: f"part-{i % 2}.safetensors" for i, name in enumerate(TENSORS)}
    for file in set(weight_map.values()):
        save_file({k: v for k, v in TENSORS.items() if weight_map[k] == file}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    return weight_map


def test_shards_among_stray_files(folder):
    shard(folder)
    save_file({NORM: np.zeros(3)}, folder / "old.safetensors")
    assert_same_model(folder)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_json_as_editors_save_it(folder, encoding):
    for file in ("config.json", "generation_config.json"):
        text = (folder / file).read_text().replace("\n", "\r\n")
        (folder / file).write_bytes(text.encode(encoding))
    assert_same_model(folder)


def test_the_old_spelling_of_the_config(folder):
    rope = read_json(folder / "config.json")["rope_parameters"]
    old = {"rope_theta": rope.pop("rope_theta"), "rope_scaling": rope, "torch_dtype": "float32"}
    edit_json(folder / "config.json", rope_parameters=None, dtype=None, head_dim=None, **old)
    assert_same_model(folder)


@pytest.mark.parametrize("stored", [jnp.bfloat16, np.float16, np.float64])
def test_any_float_dtype(folder, stored):
    save_file({k: v.astype(stored) for k, v in TENSORS.items()}, folder / "model.safetensors")
    expected = TENSORS[NORM].astype(stored).astype(np.float32)
    chex.assert_trees_all_equal(model(folder).norm.scale[...], expected, strict=True)


def test_tied_embeddings_serve_as_the_head(folder):
    save_file(TENSORS | {HEAD: TENSORS[EMBEDDING].copy()}, folder / "model.safetensors")
    hidden = jax.random.normal(jax.random.key(0), (2, 64))
    expected = model(folder).logits(hidden)
    save_file({k: v for k, v in TENSORS.items() if k != HEAD}, folder / "model.safetensors")
    edit_json(folder / "config.json", tie_word_embeddings=True)
    chex.assert_trees_all_equal(model(folder).logits(hidden), expected)
    only_head = {k: v for k, v in TENSORS.items() if k != EMBEDDING} | {HEAD: TENSORS[EMBEDDING]}
    save_file(only_head, folder / "model.safetensors")
    chex.assert_trees_all_equal(model(folder).logits(hidden), expected)


@pytest.mark.parametrize("rows_at_a_time", [100, 8192])
def test_a_stored_head_that_differs_outweighs_the_config(folder, monkeypatch, rows_at_a_time):
    monkeypatch.setattr(pretrained, "_ROWS_COMPARED_AT_A_TIME", rows_at_a_time)
    head = TENSORS[EMBEDDING].copy()
    head[-1, -1] += 1
    save_file(TENSORS | {HEAD: head}, folder / "model.safetensors")
    edit_json(folder / "config.json", tie_word_embeddings=True)
    np.testing.assert_array_equal(model(folder).lm_head.embedding[...], head.astype(np.float32))
    save_file(TENSORS | {HEAD: np.concatenate([head, head])}, folder / "model.safetensors")
    with pytest.raises(ValueError, match=f"{HEAD} must have shape"):
        model(folder)


RENAMINGS = {
    "torch.compile": lambda name: f"_orig_mod.{name}",
    "DDP around that": lambda name: f"module._orig_mod.{name}",
    "FSDP with checkpointing": lambda name: re.sub(
        r"(layers\.\d+\.)", r"\1_fsdp_wrapped_module._checkpoint_wrapped_module.", name
    ),
    "PEFT after merging": lambda name: (
        f"base_model.model.{name.replace('proj.', 'proj.base_layer.')}"
    ),
    "other names for body and head": lambda name: (
        "net." + re.sub(r"^(model|backbone)", "body", name)
    ),
    "a head that PEFT tuned": lambda name: name.replace("head.", "head.modules_to_save.default."),
    "Lightning": lambda name: f"model.{name}",
    "the body without its prefix": lambda name: re.sub(r"^(model|backbone)\.", "", name),
}


@pytest.mark.parametrize("family", ["llama", "mamba2"])
@pytest.mark.parametrize("rename", RENAMINGS.values(), ids=RENAMINGS)
def test_names_as_trainers_leave_them(tmp_path, family, rename):
    file = edited(family, tmp_path) / "model.safetensors"
    save_file({rename(name): x for name, x in load_file(file).items()}, file)
    assert_is_tiny(family, file.parent)


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        ({f"{m}.{k}": v for m in ("policy", "ema") for k, v in TENSORS.items()}, "several models"),
        (TENSORS | {"model.layers.0.mlp.up_proj.lora_A.weight": np.ones(2)}, "a LoRA adapter"),
    ],
)
def test_names_that_leave_the_model_in_doubt(folder, tensors, message):
    save_file(tensors, folder / "model.safetensors")
    with pytest.raises(ValueError, match=message):
        model(folder)


def test_an_index_that_was_left_behind(folder, caplog):
    files = set(shard(folder).values())
    save_file(TENSORS | {NORM: 0 * TENSORS[NORM]}, folder / "model.safetensors")
    assert_same_model(folder)
    assert "and not model.safetensors" in caplog.text
    for file in files:
        (folder / file).unlink()
    assert not model(folder).norm.scale[...].any()


@pytest.mark.parametrize("stored", [np.float32, jnp.bfloat16])
def test_tensors_that_contradict_the_config_get_a_warning(folder, caplog, stored):
    def warnings(changes):
        tensors = {name: x.astype(stored) for name, x in (TENSORS | changes).items()}
        save_file(tensors, folder / "model.safetensors")
        caplog.clear()
        assert model(folder).lm_head is None
        return " ".join(caplog.messages)

    edit_json(folder / "config.json", tie_word_embeddings=True)
    tied, bias = {HEAD: TENSORS[EMBEDDING]}, "model.layers.1.self_attn.q_proj.bias"
    assert warnings(tied) == ""
    assert warnings({HEAD: np.zeros(0)}) == ""
    assert f"ignoring {bias}" in warnings(tied | {bias: np.ones(64)})
    for name in ("model.layers.0.self_attn.q_norm.weight", "model.layers.9.mlp.up_proj.weight"):
        assert f"ignoring {name}" in warnings(tied | {name: np.ones(16)})
    assert warnings(tied | {"model.layers.0.self_attn.rotary_emb.inv_freq": np.ones(8)}) == ""


def test_biases_follow_their_projections(folder):
    rng = np.random.default_rng(0)
    biases = {
        name.replace("weight", "bias"): rng.standard_normal(len(weight), np.float32)
        for name, weight in TENSORS.items()
        if "proj" in name
    }
    save_file(TENSORS | biases, folder / "model.safetensors")
    edit_json(folder / "config.json", attention_bias=True, mlp_bias=True)
    layer, zeros = model(folder).layers[1], jnp.zeros((1, 64))
    actual = jnp.concatenate([layer.self_attn.qkv_proj(zeros)[0], layer.mlp.gate_up_proj(zeros)[0]])
    names = ["self_attn.q", "self_attn.k", "self_attn.v", "mlp.gate", "mlp.up"]
    expected = np.concatenate([biases[f"model.layers.1.{n}_proj.bias"] for n in names])
    chex.assert_trees_all_equal(actual, expected)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "gpt2"}, "model_type must be 'llama'"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "architectures must be"),
        ({"rotary_dim": 8}, "LlamaForCausalLM rotates whole heads of 16"),
        ({"sliding_window": 16}, "a sliding window is in use"),
        ({"transformers_weights": "other.safetensors"}, "transformers_weights must be"),
        ({"hidden_act": "gelu"}, "hidden_act must be 'silu'"),
        ({"quantization_config": {"bits": 4}}, "the format in quantization_config must be"),
        ({"vocab_size": None}, "vocab_size is missing"),
        ({"num_key_value_heads": 3}, "num_key_value_heads must be a divisor"),
        ({"tie_word_embeddings": "false"}, "tie_word_embeddings must be true or false"),
        ({"rope_scaling": {"type": "ntk"}}, "rope_type must be one of 'default', "),
        ({"quantization": {"bits": 4}}, "the format in quantization must be"),
        ({"num_hidden_layers": 10**9}, "num_hidden_layers must be an integer from 1 to 1024"),
    ],
)
def test_a_config_that_cannot_be_honoured(folder, changes, message):
    edit_json(folder / "config.json", **changes)
    with pytest.raises(ValueError, match=re.escape(f"config.json: {message}")):
        LLM(folder)


@pytest.mark.parametrize(
    ("tensor", "message"),
    [
        (None, f"the tensor {NORM} is missing"),
        (np.ones(63, np.float32), f"{NORM} must have shape [64] by config.json, got [63]"),
        (
            np.ones(64, np.int8),
            f"{NORM} must hold floats of 16 bits or more by config.json, got I8",
        ),
        (
            np.ones(64, jnp.float8_e4m3fn),
            f"{NORM} must hold floats of 16 bits or more by config.json, got F8",
        ),
    ],
)
def test_a_bad_tensor(folder, tensor, message):
    tensors = {k: v for k, v in (TENSORS | {NORM: tensor}).items() if v is not None}
    save_file(tensors, folder / "model.safetensors")
    with pytest.raises(ValueError, match=re.escape(f"model.safetensors: {message}")):
        LLM(folder)


@pytest.mark.parametrize(
    "file", ["config.json", "generation_config.json", "model.safetensors", "tokenizer.json"]
)
@pytest.mark.parametrize("kept", [0, 0.5])
def test_a_truncated_file_is_named(with_tokenizer, file, kept):
    data = (with_tokenizer / file).read_bytes()
    (with_tokenizer / file).write_bytes(data[: int(len(data) * kept)])
    with pytest.raises(ValueError, match=re.escape(f"{file}: ")):
        LLM(with_tokenizer)


@pytest.mark.parametrize("file", ["config.json", "model.safetensors"])
def test_a_missing_file_is_named(folder, file):
    (folder / file).unlink()
    with pytest.raises(FileNotFoundError, match=f"has no {file}"):
        LLM(folder)


def test_a_link_to_nowhere_is_not_an_absent_file(folder):
    (link := folder / "generation_config.json").unlink()
    link.symlink_to("blob")
    with pytest.raises(FileNotFoundError, match=f"{link.name} is a link to blob, which is missing"):
        LLM(folder)


@pytest.mark.parametrize("file", ["../model.safetensors", "/model.safetensors", "..\\m", 3])
def test_an_index_cannot_point_outside(folder, file):
    edit_json(folder / "model.safetensors.index.json", weight_map=shard(folder) | {NORM: file})
    with pytest.raises(ValueError, match="not a file inside the checkpoint"):
        LLM(folder)


def test_a_fault_among_shards_names_its_file(folder):
    weight_map, index = shard(folder), folder / "model.safetensors.index.json"
    (other,) = set(weight_map.values()) - {weight_map[NORM]}
    edit_json(index, weight_map=weight_map | {NORM: other})
    with pytest.raises(ValueError, match=f"{other}: the tensor {NORM} is missing"):
        LLM(folder)
    edit_json(index, weight_map={k: v for k, v in weight_map.items() if k != NORM})
    with pytest.raises(ValueError, match=f"{index.name}: the tensor {NORM} is missing"):
        LLM(folder)
    (folder / other).unlink()
    with pytest.raises(FileNotFoundError, match=f"has no {other}, which {index.name} names"):
        LLM(folder)


@pytest.mark.parametrize("file", ["model.safetensors", "tokenizer.json"])
def test_a_clone_without_git_lfs(folder, file):
    (folder / file).write_text("version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n")
    with pytest.raises(ValueError, match=f"{file}: this is only a Git LFS pointer"):
        LLM(folder)


def test_no_pickle_or_code_is_run(folder):
    class Touch:
        def __reduce__(self):
            return (folder / "ran").touch, ()

    (folder / "pytorch_model.bin").write_bytes(pickle.dumps(Touch()))
    (folder / "custom.py").write_text(f"open({str(folder / 'ran')!r}, 'w')")
    edit_json(folder / "config.json", auto_map={"AutoModelForCausalLM": "custom.Model"})
    assert_same_model(folder)
    (folder / "model.safetensors").unlink()
    with pytest.raises(FileNotFoundError, match="only safetensors are read"):
        LLM(folder)
    weight_map = dict.fromkeys(TENSORS, "pytorch_model.bin")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    with pytest.raises(ValueError, match=r"pytorch_model\.bin: truncated, or not safetensors"):
        LLM(folder)
    assert not (folder / "ran").exists()


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
def test_reading_holds_one_tensor_at_a_time(tmp_path):
    tensor = np.ones(2**21, np.float32)
    save_file({str(i): tensor for i in range(16)}, tmp_path / "model.safetensors")
    program = """
import contextlib, re, sys
from jax_infer.checkpoint.files import Checkpoint
from jax_infer.checkpoint.tensors import Tensors

def peak():
    return 1024 * int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])

before, tensors = peak(), Tensors(Checkpoint(sys.argv[1]), contextlib.ExitStack())
print(sum(int(tensors.read(str(i)).sum()) for i in range(16)), peak() - before)
"""
    output = subprocess.check_output([sys.executable, "-c", program, tmp_path], cwd=ROOT)
    total, growth = map(int, output.split())
    assert total == 16 * tensor.size
    assert growth < 4 * tensor.nbytes
