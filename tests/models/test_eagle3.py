"""EAGLE-3 heads load from their published formats, and draft what vLLM drafts with them."""

import functools
import os
import pickle
import shutil
import zipfile

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from safetensors.numpy import load_file, save_file

from jax_infer.models import Batch, Eagle3, from_pretrained
from tests.support import HEADS, TINY_LLAMA, edit_json, read_json

ROOM, DRAFTS = 160, 4


@functools.cache
def drafter(name):
    """From a history to a head's greedy drafts and their logprobs, without any cache."""
    target = from_pretrained(TINY_LLAMA, dtype="float32")
    head = Eagle3.from_pretrained(HEADS / name, dtype="float32")

    @jax.jit
    def draft(tokens, length):
        def guess(carry, at):
            tokens, features = carry
            batch = Batch.pack(jnp.roll(tokens, -1), [ROOM])
            embeddings = None if head.embed_tokens else target.embed_tokens(batch.token_ids)
            hidden = head(batch, features, embeddings=embeddings)[0][at]
            logprobs = jax.nn.log_softmax(head.logits(hidden[None])[0])
            carry = tokens.at[at + 2].set(logprobs.argmax()), features.at[at + 1].set(hidden)
            return carry, (logprobs.argmax(), logprobs.max())

        batch = Batch.pack(tokens, [ROOM])
        features = head.features(target.hidden_states(batch)[0], batch)
        return jax.lax.scan(guess, (tokens, features), length - 2 + jnp.arange(DRAFTS))[1]

    return lambda ids: [x.tolist() for x in draft(np.pad(ids, (0, ROOM - len(ids))), len(ids))]


@pytest.mark.parametrize("name", ["original", "speculators", "options"])
def test_a_head_drafts_what_vllm_does(name):
    for case in read_json(HEADS / name / "expected.json")["cases"]:
        drafts, logprobs = drafter(name)(case["token_ids"])
        assert drafts == case["drafts"]
        np.testing.assert_allclose(logprobs, case["logprobs"], atol=1e-4)


@pytest.mark.parametrize(
    ("changes", "fault"),
    [
        ({"speculators_model_type": "eagle"}, "speculators_model_type must be 'eagle3'"),
        ({"eagle_config": {"use_aux_hidden_state": False}}, "use_aux_hidden_state"),
        ({"architectures": None, "model_type": "gpt2"}, "model_type must be 'llama' or 'qwen3'"),
        ({"architectures": ["Eagle3Qwen3ForCausalLM"], "head_dim": 16}, "_norm.weight is missing"),
        ({"draft_vocab_size": 300}, "draft_vocab_size must be"),
        ({"draft_vocab_size": 95}, r"lm_head.weight must have shape \[95, 64\]"),
        ({"eagle_aux_hidden_state_layer_ids": [0, 1]}, r"fc.weight must have shape \[64, 128\]"),
    ],
)
def test_a_config_that_cannot_be_honoured_is_refused(changes, fault, tmp_path):
    edit_json(shutil.copytree(HEADS / "original", tmp_path / "head") / "config.json", **changes)
    with pytest.raises(ValueError, match=fault):
        Eagle3.from_pretrained(tmp_path / "head")


@pytest.mark.parametrize(
    ("offsets", "fault"),
    [
        (None, "no tensor d2t"),
        (np.full(120, 200), "that d2t maps to"),
        (-np.arange(120), "120 different"),
    ],
)
def test_a_wrong_map_of_tokens_is_refused(offsets, fault, tmp_path):
    file = shutil.copytree(HEADS / "speculators", tmp_path / "head") / "model.safetensors"
    tensors = load_file(file) | {"d2t": offsets}
    save_file({name: x for name, x in tensors.items() if x is not None}, file)
    with pytest.raises(ValueError, match=fault):
        Eagle3.from_pretrained(file.parent)


def test_a_tensor_that_the_config_has_no_place_for_is_named(tmp_path, caplog):
    Eagle3.from_pretrained(folder := shutil.copytree(HEADS / "options", tmp_path / "head"))
    assert not caplog.text
    edit_json(folder / "config.json", fc_norm=False)
    Eagle3.from_pretrained(folder)
    assert "fc_norm.0.weight" in caplog.text


def test_a_built_head_predicts_only_its_vocabulary():
    config = read_json(HEADS / "original" / "config.json") | {"draft_vocab_size": 2}
    head = Eagle3(config, rngs=nnx.Rngs(0), vocabulary=[200, 3])
    assert np.isfinite(head.logits(jnp.ones((1, 64)))[0]).nonzero()[0].tolist() == [3, 200]


def test_a_pickle_runs_no_code_and_a_damaged_one_is_named(tmp_path):
    class Harmful:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    file = shutil.copytree(HEADS / "original", tmp_path / "head") / "pytorch_model.bin"
    whole = file.read_bytes()
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr("archive/data.pkl", pickle.dumps({"fc.weight": Harmful()}))
    for content, fault in [
        (file.read_bytes(), "it holds a .*mkdir"),
        (whole[:-999], "truncated"),
        (whole[:60_000] + bytes(9) + whole[60_009:], "CRC"),
        (b"version https://git-lfs.github.com/spec/v1", "Git LFS pointer"),
    ]:
        file.write_bytes(content)
        with pytest.raises(ValueError, match=f"pytorch_model.bin: .*{fault}"):
            Eagle3.from_pretrained(file.parent)
    assert not (tmp_path / "made").exists()
