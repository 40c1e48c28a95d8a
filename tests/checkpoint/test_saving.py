"""`save_pretrained` writes what transformers wrote, and never half of it."""

import itertools
from pathlib import Path

import chex
import numpy as np
import pytest
from flax import nnx
from safetensors.numpy import load_file

from jax_infer.checkpoint import saving
from jax_infer.models import Batch, Llama, from_pretrained, save_pretrained
from tests.support import TINY, TINY_LLAMA, assert_is_tiny, read_json


@pytest.fixture
def model():
    return from_pretrained(TINY_LLAMA, dtype="float32")


def contents(folder):
    return {path.name: path.is_file() and path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize("name", ["llama", "qwen2", "qwen3", "mamba2", "bamba"])
def test_a_family_saves_the_tensors_and_config_that_it_loaded(name, tmp_path):
    save_pretrained(from_pretrained(TINY / name, dtype="float32"), tmp_path, source=TINY / name)
    saved, original = (load_file(f / "model.safetensors") for f in (tmp_path, TINY / name))
    chex.assert_trees_all_equal(saved, {k: v.astype("float32") for k, v in original.items()})
    for file, changes in (("config.json", {"dtype": "float32"}), ("generation_config.json", {})):
        assert read_json(tmp_path / file) == read_json(TINY / name / file) | changes
    assert len({path.stat().st_mode for path in tmp_path.iterdir()}) == 1


def test_adapters_are_merged_and_the_model_keeps_them(model, tmp_path):
    attention, mlp, rngs = model.layers[0].self_attn, model.layers[1].mlp, nnx.Rngs(0)
    for parent, name in ((attention, "qkv_proj"), (mlp, "down_proj"), (mlp, "down_proj")):
        base = getattr(parent, name)
        options = {"base_module": base, "b_initializer": nnx.initializers.normal(0.1), "rngs": rngs}
        setattr(parent, name, nnx.LoRA(base.in_features, 2, base.out_features, **options))
    save_pretrained(model, tmp_path)
    batch = Batch.pack([1, 2, 3], [3])
    loaded = (from_pretrained(folder, dtype="float32") for folder in (tmp_path, TINY_LLAMA))
    tuned, saved, untuned = (nnx.jit(lambda m: m(batch)[0])(m) for m in (model, *loaded))
    np.testing.assert_allclose(saved, tuned, atol=1e-4)
    assert np.abs(untuned - tuned).max() > 0.1


def test_a_model_that_was_built_saves_in_its_dtype(tmp_path):
    config = {"vocab_size": 8, "hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    config |= {"num_attention_heads": 2, "eos_token_id": 3, "intermediate_size": np.int64(8)}
    model = Llama(config, rngs=nnx.Rngs(0), dtype="bfloat16")
    save_pretrained(model, folder := tmp_path / "new" / "folder")
    loaded = from_pretrained(folder, dtype="bfloat16")
    chex.assert_trees_all_equal(nnx.state(loaded), nnx.state(model))
    saved = read_json(folder / "config.json")
    assert (saved["architectures"], saved["dtype"]) == (["LlamaForCausalLM"], "bfloat16")


def test_a_new_checkpoint_takes_the_old_ones_place_and_no_other_files(
    model, with_tokenizer, monkeypatch
):
    folder = with_tokenizer
    (folder / "optimiser.npz").write_text("mine")
    before = contents(folder)
    with monkeypatch.context() as patch:
        patch.setattr(saving, "_SHARD_BYTES", 200_000)
        save_pretrained(model, folder, source=folder)
    assert "model.safetensors" not in contents(folder)
    assert_is_tiny("llama", folder)
    save_pretrained(model, folder)
    assert contents(folder).keys() == before.keys()
    assert contents(folder)["tokenizer.json"] == before["tokenizer.json"]
    save_pretrained(model, folder, source=TINY_LLAMA)  # which has no tokenizer
    assert contents(folder).keys() == before.keys()


def test_the_files_of_two_tokenizers_are_never_mixed(model, with_tokenizer, tmp_path):
    (target := tmp_path / "target").mkdir()
    (target / "chat_template.jinja").write_text("mine")
    save_pretrained(model, target, source=with_tokenizer)
    assert (before := contents(target))["chat_template.jinja"] == b"mine"
    (with_tokenizer / "tokenizer.json").write_text("{}")
    with pytest.raises(FileExistsError, match=r"chat_template\.jinja belongs to another tokenizer"):
        save_pretrained(model, target, source=with_tokenizer)
    assert contents(target) == before


def test_a_save_that_fails_at_any_move_leaves_what_was_there(model, with_tokenizer, monkeypatch):
    before, rename = contents(with_tokenizer), Path.rename
    for failing in itertools.count():
        moves = itertools.count()

        def interrupted(path, target, moves=moves, failing=failing):
            rename(path, target)
            if next(moves) == failing:
                raise KeyboardInterrupt

        monkeypatch.setattr(Path, "rename", interrupted)
        try:
            save_pretrained(model, with_tokenizer, source=TINY_LLAMA)
            break
        except KeyboardInterrupt:
            assert contents(with_tokenizer) == before
    assert failing >= 7


def with_a_value_head(model):
    model.value_head = nnx.Linear(64, 1, rngs=nnx.Rngs(0))


def with_another_wrapper(model):
    model.layers[0].mlp.down_proj = nnx.Sequential(model.layers[0].mlp.down_proj)


class Scaled(nnx.LoRALinear):
    def __call__(self, x):
        return nnx.Linear.__call__(self, x) + 4 * self.lora(x)


def with_a_scaled_adapter(model):
    shape = model.layers[0].mlp.down_proj.kernel.shape
    model.layers[0].mlp.down_proj = Scaled(*shape, lora_rank=2, use_bias=False, rngs=nnx.Rngs(0))


def with_a_wider_norm(model):
    model.norm.scale = nnx.Param(np.ones(65))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (with_a_value_head, "value_head.bias has no place in a Llama checkpoint"),
        (with_another_wrapper, "layers.0.mlp.down_proj.kernel is missing, or in a module other"),
        (with_a_scaled_adapter, "down_proj.lora.lora_a has no place"),
        (with_a_wider_norm, "the shape of norm.scale must be"),
    ],
)
def test_what_a_checkpoint_cannot_hold_is_refused(model, folder, change, message):
    before = contents(folder)
    change(model)
    with pytest.raises(ValueError, match=message):
        save_pretrained(model, folder)
    assert contents(folder) == before
