"""The scripts in examples/ do what they say."""

import json
import runpy
import sys

import numpy as np
import pytest

from jax_infer import LLM
from tests.support import REFERENCE, ROOT, as_in, assert_reference, read_json

pytestmark = pytest.mark.slow


@pytest.mark.hub
def test_the_generate_example(smollm2, capsys, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["generate.py"])
    runpy.run_path(str(ROOT / "examples" / "generate.py"))
    assert "The capital of France is Paris." in capsys.readouterr().out


def test_the_decode_loop_example(capsys):
    runpy.run_path(str(ROOT / "examples" / "decode_loop.py"))
    rows = dict(line.split(": ") for line in capsys.readouterr().out.splitlines())
    assert rows["greedy"] == "the cat sat on the cat sat on the cat"
    assert rows["no cats"].startswith("the mat")
    assert len(rows["at least 6 words"].split()) >= 7
    assert set(rows["few words"].split()) <= {"the", "dog", "sat", "on"}


def test_draft_and_verify_gives_the_targets_own_tokens(capsys):
    example = runpy.run_path(str(ROOT / "examples" / "draft_and_verify.py"), run_name="__main__")
    assert capsys.readouterr().out.splitlines()[-2:] == [
        "the same as the target alone: True",
        "the same as the target with the draft's table: False",
    ]
    new = example["LENGTH"] - len(example["PROMPT"])
    assert new / (example["GUESSES"] + 1) + 1 < example["rounds"] < new  # some guesses are right
    target, prompt = example["target"], example["prompt"]
    tokens, rounds = example["draft_and_verify"](target, target, prompt)
    assert tokens.tolist() == example["tokens"].tolist()
    assert rounds == -(-new // (example["GUESSES"] + 1))


@pytest.mark.hub
def test_gpt2_gives_what_transformers_gives(gpt2):
    model = runpy.run_path(str(ROOT / "examples" / "gpt2.py"))["pretrained"]()
    cases = read_json(REFERENCE / "gpt2.json")["cases"]
    llm = LLM(model, tokenizer=gpt2, max_num_seqs=1, max_num_batched_tokens=64)
    for case in cases:
        (result,) = llm.generate(case["prompt"], as_in(case))
        assert_reference(result, case)
        assert result.outputs[0].text == case["text"]


def test_the_linen_example(capsys):
    runpy.run_path(str(ROOT / "examples" / "linen.py"))
    lines = (line.split(": ") for line in capsys.readouterr().out.splitlines())
    rows = {name: json.loads(tokens) for name, tokens in lines}
    assert len(set(rows["greedy"])) < len(set(rows["no repeats"])) == 8
    assert {token % 2 for token in rows["even"]} == {0}


def test_the_cached_scan_gives_the_engines_tokens(capsys):
    example = runpy.run_path(str(ROOT / "examples" / "cached_scan.py"))
    results = LLM(example["model"], max_num_seqs=1).generate(example["prompts"], example["params"])
    expected = [result.prompt_token_ids + result.outputs[0].token_ids for result in results]
    assert list(map(json.loads, capsys.readouterr().out.splitlines())) == expected


@pytest.mark.usefixtures("argmax_sampler")
def test_training_raises_a_heads_acceptance_and_the_targets_table_lowers_it():
    accepted = runpy.run_path(str(ROOT / "examples" / "train_eagle3.py"))["accepted"]
    untrained, trained, with_the_targets_table = accepted.values()
    assert untrained < 0.2
    assert trained > 0.6
    assert with_the_targets_table < 0.6 * trained


def test_policy_gradient_raises_the_reward_and_compiles_nothing_new():
    history = runpy.run_path(str(ROOT / "examples" / "policy_gradient.py"))["history"]
    rewards, gaps, compilations = np.array(history).T
    assert rewards[0] < 0.35
    assert rewards[-1] > 0.9
    assert gaps.max() < 1e-3
    assert set(compilations) == {compilations[0]}
