"""The examples run, and the figures are the recorded ones."""

import re
import runpy
import sys

import pytest

from benchmarks import report
from benchmarks.timer import Launch, Timing, per_call
from tests.support import ROOT, SMOLLM2

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
SNIPPETS = [
    pytest.param(code, id=f"{page.name}-{index}", marks=[pytest.mark.hub] * (SMOLLM2 in code))
    for page in PAGES
    for index, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.S))
]


@pytest.mark.parametrize("code", SNIPPETS)
def test_a_snippet_prints_what_its_comments_say(code, request, capsys):
    if SMOLLM2 in code:
        request.getfixturevalue("smollm2")
    exec(code, {})
    promised = re.findall(r"^print\(.*\)  # (.*)$", code, re.M)
    assert promised
    assert capsys.readouterr().out.splitlines() == promised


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


def test_the_performance_page_is_made_from_the_results():
    assert report.PAGE.read_text("utf-8") == report.page()


def test_the_timer_takes_the_median_call_without_the_flush():
    durations = [(90, 1, 2), (90, 50, 50), (90, 2, 2)]
    launches = [Launch("kernel", duration) for call in durations for duration in call]
    assert per_call(launches, 3, skip=1) == Timing(4, mean_microseconds=107 / 3, launches=2)
    assert per_call(launches[1:], 3, skip=1) is None
    assert per_call([], 3, skip=0) is None
