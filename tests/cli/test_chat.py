import io
import shutil
import signal
import time
from unittest import mock

import pytest

from jax_infer import LLM, SamplingParams
from jax_infer.cli import main
from jax_infer.engine import RequestHandle, replicas
from tests.engine.fakes import FakeRunner
from tests.server.families import FAMILIES

SYSTEM = {"role": "system", "content": "be"}


@pytest.fixture
def chat(with_tokenizer, monkeypatch, capsys):
    """Gives the conversations that were submitted, the lines of output, and standard error."""
    monkeypatch.setattr(replicas, "ModelRunner", FakeRunner)

    def run(typed, *flags, model=with_tokenizer):
        monkeypatch.setattr("sys.stdin", io.StringIO(typed))
        with mock.patch.object(LLM, "submit", autospec=True, side_effect=LLM.submit) as submit:
            assert main(["chat", str(model), "--seed=1", *flags]) == 0
        out, err = capsys.readouterr()
        return [call.args[1] for call in submit.call_args_list], out.splitlines(), err

    return run


def said(*texts):
    return [{"role": ("user", "assistant")[i % 2], "content": t} for i, t in enumerate(texts)]


def test_it_remembers_the_conversation_until_it_is_cleared(chat, with_tokenizer):
    asked, out, _ = chat("one\n\ntwo\n/clear\none\n", "--max-tokens=5", "--system=be")
    assert asked == [
        [SYSTEM, *said(*texts)] for texts in (["one"], ["one", out[0], "two"], ["one"])
    ]
    results = LLM(with_tokenizer).chat(asked, SamplingParams(seed=1, max_tokens=5))
    assert out == [result.outputs[0].text for result in results]


def test_a_line_that_is_too_long_is_dropped(chat):
    asked, out, err = chat(f"one\n{'x' * 300}\ntwo\n", "--max-tokens=5")
    assert asked[-1] == said("one", out[0], "two")
    assert "too long" in err


def test_ctrl_c_ends_the_answer_and_not_the_program(chat, monkeypatch):
    updates, handler = RequestHandle.__iter__, signal.getsignal(signal.SIGINT)

    def interrupted(handle):
        for update in updates(handle):
            yield update
            signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(RequestHandle, "__iter__", interrupted)
    monkeypatch.setattr(FakeRunner, "read", slowly(FakeRunner.read))
    asked, out, _ = chat("one\ntwo\n", "--max-tokens=120")
    assert asked[1] == said("one", out[0], "two")
    assert all(0 < len(answer) < 120 for answer in out)
    assert signal.getsignal(signal.SIGINT) is handler


def slowly(function):
    return lambda *arguments: time.sleep(0.02) or function(*arguments)


def test_reasoning_in_special_tokens_goes_to_standard_error(chat, with_tokenizer, tmp_path):
    family = FAMILIES["gpt_oss"]
    model = family.write_tokenizer(shutil.copytree(with_tokenizer, tmp_path / "model"))
    with family.wanting(family.reasoning.format("Hm.") + family.answer.format("Yes")):
        asked, out, err = chat("one\ntwo\n", "--max-tokens=50", model=model)
    assert (asked[1], out[0]) == (said("one", "Yes", "two"), "Yes")
    assert "Hm.\n" in err


@pytest.mark.parametrize("prompts", [["one"], ["one", "two"]])
def test_generate_parts_an_answer_from_its_reasoning_too(
    with_tokenizer, tmp_path, monkeypatch, capsys, prompts
):
    monkeypatch.setattr(replicas, "ModelRunner", FakeRunner)
    family = FAMILIES["gpt_oss"]
    model = family.write_tokenizer(shutil.copytree(with_tokenizer, tmp_path / "model"))
    with family.wanting(family.reasoning.format("Hm.") + family.answer.format("Yes")):
        assert main(["generate", str(model), "--chat", "--max-tokens=50", *prompts]) == 0
    out, err = capsys.readouterr()
    assert (out, err.count("Hm.\n")) == ("\n".join("Yes\n" for _ in prompts), len(prompts))
