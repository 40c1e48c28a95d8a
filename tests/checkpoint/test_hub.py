"""Models by name: revisions, and the hub's cache when there is no network."""

import json
import shutil

import pytest
from huggingface_hub import constants

from jax_infer import LLM
from jax_infer.checkpoint.files import Checkpoint
from jax_infer.cli import main
from jax_infer.engine.loading import load
from jax_infer.models import Llama, Qwen2
from tests.support import TINY, TINY_LLAMA, tiny_cases

NAME, NEW, OLD = "tests/tiny", "a" * 40, "b" * 40


@pytest.fixture
def cached(tmp_path, monkeypatch):
    """An offline cache in the hub's layout, where `main` is a Llama and `v1` a Qwen2."""
    repo = tmp_path / "models--tests--tiny"
    (repo / "refs").mkdir(parents=True)
    for ref, commit, name in (("main", NEW, "llama"), ("v1", OLD, "qwen2")):
        (repo / "refs" / ref).write_text(commit)
        (snapshot := repo / "snapshots" / commit).mkdir(parents=True)
        for file in shutil.copytree(TINY / name, repo / "blobs" / name).iterdir():
            (snapshot / file.name).symlink_to(file)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    return repo


@pytest.mark.parametrize(("revision", "kind"), [(None, Llama), ("v1", Qwen2), (OLD, Qwen2)])
def test_a_revision_from_the_cache(cached, revision, kind):
    assert isinstance(load(NAME, "auto", None, revision).model, kind)


def test_a_cache_that_is_known_to_lack_an_optional_file(cached):
    names = "config.json", "model.safetensors", "special_tokens_map.json"
    listing = {"format_version": 1, "files": {name: {"size": 1, "blob_id": NEW} for name in names}}
    (cached / "trees").mkdir()
    (cached / "trees" / f"{NEW}.json").write_text(json.dumps(listing))
    assert isinstance(load(NAME, "auto", None).model, Llama)


def test_a_mistyped_folder_that_the_hub_would_not_take_as_a_name(cached):
    with pytest.raises(FileNotFoundError, match="is not a folder"):
        Checkpoint("runs/lr--3")


def test_what_the_cache_lacks_is_named(cached, capsys):
    assert main(["generate", NAME, "a", "--revision", "v2"]) == 1
    assert "its revision 'v2'" in capsys.readouterr().err
    (cached / "snapshots" / OLD / "model.safetensors").unlink()
    with pytest.raises(
        FileNotFoundError, match=r"as far as it is cached, has no model\.safetensors"
    ):
        LLM(NAME, revision="v1")


@pytest.mark.slow
def test_a_job_goes_on_at_its_first_commit_after_the_branch_has_moved(cached, tmp_path, capsys):
    case, requests, out = tiny_cases()[1], tmp_path / "in.jsonl", tmp_path / "out"
    line = json.dumps({"prompt": case["prompt_token_ids"]}) + "\n"
    flags = [f"--input={requests}", f"--output={out}", "--temperature=0", "--max-tokens=3"]
    for lines in (1, 2):
        requests.write_text(line * lines)
        assert main(["generate", NAME, *flags]) == 0
        (cached / "refs" / "main").write_text(OLD)
    results = [json.loads(result) for result in out.read_text().splitlines()]
    assert [result["outputs"][0]["token_ids"] for result in results] == [case["token_ids"][:3]] * 2
    assert [result["jax_infer"]["model"]["commit"] for result in results] == [NEW, NEW]
    assert main(["generate", str(TINY_LLAMA), *flags]) == 1
    assert f"another model: it was {NAME}" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("model", "revision", "message"),
    [(TINY_LLAMA, "main", "is a folder"), (NAME, "", "revision must be"), (NAME, 3, "must be")],
)
def test_a_revision_that_cannot_apply(model, revision, message):
    with pytest.raises(ValueError, match=message):
        LLM(model, revision=revision)


@pytest.mark.hub
def test_a_real_download_by_its_commit_and_offline(smollm2, monkeypatch):
    folder = Checkpoint(smollm2).folder
    assert Checkpoint(smollm2, folder.name).folder == folder
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert Checkpoint(smollm2).weight_files() == (["model.safetensors"], {})
