import os
import re
import signal
import subprocess
import sys

import pytest

from jax_infer import LLM, SamplingParams
from jax_infer.cli import answers, arguments, engine, main, prompts
from jax_infer.engine import CompletionOutput, RequestOutput, replicas
from tests.engine.fakes import FakeRunner, assert_idle, held_after
from tests.support import ROOT

PYTHONPATH = os.pathsep.join([str(ROOT), *sys.path])


def run(capsys, *args):
    try:
        status = main(["generate", *map(str, args)])
    except SystemExit as exit:
        status = exit.code
    return status, *capsys.readouterr()


@pytest.mark.slow
def test_text_goes_to_stdout_and_the_rest_to_stderr(capsys, with_tokenizer):
    settings = {"temperature": 0.9, "top_k": 50, "top_p": 0.95, "min_p": 0.01, "seed": 3}
    settings |= {"repetition_penalty": 1.2, "frequency_penalty": 0.5, "presence_penalty": -0.5}
    settings |= {"max_tokens": 12}
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in settings.items()]
    status, out, err = run(capsys, with_tokenizer, "one", *flags, "two")
    one, two = LLM(with_tokenizer).generate(["one", "two"], SamplingParams(**settings))
    assert (status, out) == (0, f"{one.outputs[0].text}\n\n{two.outputs[0].text}\n")
    assert [line.split(":")[0] for line in err.splitlines()] == [
        "device",
        "implementations",
        "speed",
    ]
    assert "24 tokens in" in err


@pytest.mark.slow
def test_several_outputs_with_stop_strings_and_bad_words(capsys, with_tokenizer, monkeypatch):
    calls, generate = [], LLM.generate

    def watched(llm, prompts, params):
        calls.append((params, generate(llm, prompts, params)))
        return calls[-1][1]

    monkeypatch.setattr(LLM, "generate", watched)
    flags = "--n=2", "--min-tokens=2", "--stop=a", "--stop=e", "--bad-word=o", "--temperature=9"
    status, out, _ = run(capsys, with_tokenizer, "hi", "--max-tokens=20", "--seed=1", *flags)
    ((params, (result,)),) = calls
    assert (params.min_tokens, params.stop, params.bad_words) == (2, ("a", "e"), ("o",))
    first, second = result.outputs
    assert (status, out) == (0, f"{first.text}\n\n{second.text}\n")


def test_the_acceptance_of_drafts_is_reported(capsys, with_tokenizer, monkeypatch):
    monkeypatch.setattr(replicas, "ModelRunner", FakeRunner)
    flags = with_tokenizer, "hi", "--seed=1", "--max-tokens=30"
    _, expected, _ = run(capsys, *flags)
    config = '--speculative-config={"method": "ngram", "adaptive": false}'
    status, out, err = run(capsys, *flags, config)
    assert (status, out) == (0, expected)
    assert re.search(r"^drafts: [1-9]\d* of \d+ tokens accepted, in \d+ rounds$", err, re.M)


def test_an_output_that_failed_names_its_prompt(capsys, with_tokenizer, monkeypatch):
    def result(reason):
        output = CompletionOutput(text="", token_ids=[], finish_reason=reason, logprobs=None)
        return RequestOutput(prompt="", prompt_token_ids=[1], outputs=[output] * 3)

    monkeypatch.setattr(LLM, "generate", lambda *_: [result("stop"), result("error")])
    status, _, err = run(capsys, with_tokenizer, "one", "two", "--n=3")
    assert status == 1
    assert "prompt 1: the model gave NaN" in err


def test_chat(capsys, with_tokenizer):
    flags = "--chat", '--chat-template-kwargs={"bos_token": "so "}', "--seed=1", "--max-tokens=9"
    status, out, _ = run(capsys, with_tokenizer, "hi", *flags)
    messages = [{"role": "user", "content": "hi"}]
    (result,) = LLM(with_tokenizer, max_num_seqs=1).chat(
        messages, SamplingParams(seed=1, max_tokens=9), chat_template_kwargs={"bos_token": "so "}
    )
    assert (status, out) == (0, result.outputs[0].text + "\n")


def test_one_output_is_printed_as_it_comes(capsys, fake, monkeypatch):
    def interrupted(text="", **_):
        if printed.append(text) or len(printed) == 3:
            assert fake.stats.running == 1
            raise KeyboardInterrupt

    printed = []
    monkeypatch.setattr(engine, "start", lambda *_: fake)
    for module in (answers, prompts):
        monkeypatch.setattr(module, "print", interrupted, raising=False)
    with held_after(fake, 4):
        assert run(capsys, "model", "hi", "--seed=1")[0] == 130
    assert [len(text) for text in printed] == [1, 1, 1, 0]
    assert_idle(fake)


def test_each_engine_flag_reaches_the_llm(monkeypatch):
    flags = "--max-num-seqs=3", "--max-num-batched-tokens=9", "--dtype=float16", "--revision=v1"
    flags += "--no-enable-prefix-caching", "--data-parallel-size=2", "--gpu-memory-utilization=.5"
    monkeypatch.setattr(engine, "LLM", lambda model, **options: options)
    options = engine.start(arguments.parse(["generate", "m", "hi", *flags]), outputs=1)
    given = {name: value for name, value in options.items() if value is not None}
    assert given == {
        "max_num_seqs": 3,
        "max_num_batched_tokens": 9,
        "dtype": "float16",
        "kv_cache_dtype": "auto",
        "revision": "v1",
        "enable_prefix_caching": False,
        "data_parallel_size": 2,
        "tensor_parallel_size": 1,
        "gpu_memory_utilization": 0.5,
    }


@pytest.mark.slow
def test_damaged_entries_are_replaced_and_then_nothing_is_compiled(with_tokenizer, tmp_path):
    env = os.environ | {"PYTHONPATH": PYTHONPATH, "XDG_CACHE_HOME": str(tmp_path / "cache")}
    env |= {"JAX_COMPILATION_CACHE_DIR": "", "JAX_DISABLE_MOST_OPTIMIZATIONS": "1"}
    command = [sys.executable, "-m", "jax_infer", "generate", with_tokenizer, "hi", "--seed=1"]

    def kept_after_a_run():
        done = subprocess.run(command, env=env, capture_output=True, text=True, check=True)
        assert [line.split(":")[0] for line in done.stderr.splitlines()][-1] == "speed"
        assert "Error reading" not in done.stderr
        files = (tmp_path / "cache" / "jax_infer").glob("*.program")
        return done.stdout, {file.name: file.stat().st_mtime_ns for file in files}

    first = kept_after_a_run()
    assert len(first[1]) == 4  # a prefill, a decode, the draw and the insertion

    folder = tmp_path / "cache" / "jax_infer"
    entries, of_jax = list(folder.glob("*.program")), next(folder.glob("jit_draw-*-cache"))
    for entry in (*entries, of_jax):
        entry.write_bytes(entry.read_bytes()[:1000])  # as a full disk leaves it
    assert (repaired := kept_after_a_run())[0] == first[0]
    assert all(entry.stat().st_size > 1000 for entry in entries)
    assert not of_jax.exists()
    assert kept_after_a_run() == repaired


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["hi", "--colour"], "unrecognized arguments: --colour"),
        (["hi", "--top-k", "many"], "invalid int value: 'many'"),
        (["hi", "--top-p", "2"], "top_p must be above 0 and at most 1, got 2.0"),
        (["hi", "--stop-token-id", "257"], "stop_token_ids must be"),
        (["hi", f"--compilation-cache={__file__}/x"], "compilation_cache cannot be written"),
        (["hi", "--compilation-cache=x", "--no-compilation-cache"], "not allowed with"),
        (["hi", "--chat", "--chat-template-kwargs=[]"], "expected a JSON object"),
        (["hi", "--chat-template-kwargs={}"], "needs --chat"),
        ([], "give either a PROMPT or --input"),
        (["x" * 300], "the prompt is too long"),
    ],
)
def test_a_mistake_gets_one_line(capsys, with_tokenizer, args, message):
    status, out, err = run(capsys, with_tokenizer, *args)
    assert status != 0
    assert (out, err.count("\n")) == ("", 1)
    assert message in err


@pytest.mark.parametrize("model", ["./nowhere", "~no-one/x", "no-one/no-model"])
@pytest.mark.slow
def test_a_missing_model_gets_one_line(tmp_path, model):
    env = os.environ | {"PYTHONPATH": PYTHONPATH, "HF_HUB_OFFLINE": "1", "JAX_PLATFORMS": "cpu"}
    command = [sys.executable, "-m", "jax_infer", "generate", model, "hi"]
    done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (1, "", 1)
    assert model in done.stderr


def test_prompts_that_start_with_a_dash():
    args = arguments.parse(["generate", "m", "--chat", "-5 + 3", "--seed=1", "--", "--chat"])
    assert args.prompts == ["-5 + 3", "--chat"]


def test_ctrl_c_ends_the_process_at_once_even_while_jax_is_imported():
    program = """
import os, signal, sys
from jax_infer.cli import command
signal.signal(signal.SIGINT, signal.default_int_handler)
def interrupt(event, args):
    if event == "import" and args[0] == "jax":
        os.kill(os.getpid(), signal.SIGINT)
sys.addaudithook(interrupt)
command()
"""
    ended = subprocess.run(
        [sys.executable, "-c", program], cwd=ROOT, capture_output=True, check=False
    )
    assert (ended.returncode, ended.stderr) == (-signal.SIGINT, b"")
