"""The engine gives what transformers gives."""

import jax
import numpy as np
import pytest
from flax import nnx

from jax_infer import LLM, SamplingParams
from jax_infer.models import Batch, from_pretrained
from tests.support import (
    ON_HOPPER,
    REFERENCE,
    TINY,
    TINY_LLAMA,
    as_in,
    assert_reference,
    read_json,
    tiny_cases,
)

SMOLLM2_CASES = read_json(REFERENCE / "smollm2.json")["cases"]
SMOLLM2_RUNS = [(case, run) for case in SMOLLM2_CASES for run in case["runs"]]


def test_tiny_llama_alone(tiny):
    for case in tiny_cases():
        assert_reference(*tiny.generate(case["prompt_token_ids"], as_in(case)), case)


@pytest.mark.parametrize(
    "limits",
    [
        {},
        {"max_num_seqs": 4, "max_num_batched_tokens": 16},
        {"max_num_seqs": 4, "kv_cache_bytes": 200_000},
    ],
    ids=["together", "in chunks and reused rows", "in reused pages"],
)
@pytest.mark.usefixtures("argmax_sampler")
def test_tiny_llama_in_a_batch(limits):
    cases = tiny_cases() * 2
    prompts = [case["prompt_token_ids"] for case in cases]
    results = LLM(TINY_LLAMA, **limits).generate(prompts, [as_in(case) for case in cases])
    for result, case in zip(results, cases, strict=True):
        assert_reference(result, case)


@pytest.mark.parametrize("name", ["qwen2", "qwen3"])
@pytest.mark.parametrize("implementation", [None] + ["pallas"] * ON_HOPPER)
@pytest.mark.usefixtures("argmax_sampler")
@pytest.mark.slow
def test_tiny_qwens(name, implementation):
    cases, rows = tiny_cases(name), None if ON_HOPPER else 1
    llm = LLM(
        TINY / name, max_num_seqs=rows, max_num_batched_tokens=64, implementation=implementation
    )
    results = llm.generate([c["prompt_token_ids"] for c in cases], [as_in(c) for c in cases])
    for result, case in zip(results, cases, strict=True):
        assert_reference(result, case)


def reference_error(name, logprobs_of):
    """How far a model's logprobs of the reference tokens are from the reference, at most."""
    cases = tiny_cases(name)
    expected = np.concatenate([case["logprobs"] for case in cases])
    assert np.abs(expected + np.log(257)).min() > 1  # so flat logits are far off
    return np.abs(np.concatenate(logprobs_of(cases)) - expected).max()


# With experts, bfloat16 sends some tokens to other ones, so its logprobs cannot be compared.
IN_BFLOAT16 = ["llama", "qwen2", "qwen3", "mamba2", "mamba2_groups", "bamba", "gemma4", "qwen3_5"]


@pytest.mark.parametrize(
    ("name", "dtype"),
    [(folder.name, "float32") for folder in sorted(TINY.iterdir()) if folder.name != "qwen3_lora"]
    + [pytest.param(name, "bfloat16", marks=pytest.mark.slow) for name in IN_BFLOAT16],
)
def test_each_familys_logits(name, dtype):
    tolerance = 1e-4 if dtype == "float32" else 0.3
    if ON_HOPPER and (name, dtype) == ("llama", "bfloat16"):
        tolerance = 0.4  # its worst logprob is off by 0.35 on an H200, and by 0.28 on a CPU

    def logprobs_of(cases):
        sequences = [case["prompt_token_ids"] + case["token_ids"] for case in cases]
        lengths = np.array([len(sequence) for sequence in sequences])
        batch, model = (
            Batch.pack(np.concatenate(sequences), lengths),
            from_pretrained(TINY / name, dtype=dtype),
        )
        every = np.asarray(nnx.jit(lambda m: jax.nn.log_softmax(m.logits(m(batch)[0])))(model))
        outputs = zip(lengths.cumsum(), (case["token_ids"] for case in cases), strict=True)
        return [every[np.arange(end - len(ids), end) - 1, ids] for end, ids in outputs]

    assert reference_error(name, logprobs_of) < tolerance


@pytest.mark.usefixtures("argmax_sampler")
@pytest.mark.parametrize("name", ["llama", "qwen3"])
def test_attention_in_bfloat16_through_the_kv_cache(name):
    """Rounding may change a greedy token, so the reference's are given as part of the prompt."""

    def logprobs_of(cases):
        llm = LLM(TINY / name, dtype="bfloat16", max_num_seqs=1, max_num_batched_tokens=16)
        prompts = [case["prompt_token_ids"] + case["token_ids"] for case in cases]
        results = llm.generate(prompts, SamplingParams(max_tokens=1, prompt_logprobs=0))
        scores = ([x.logprob for e in r.prompt_logprobs[1:] for x in e.values()] for r in results)
        return [own[-len(case["token_ids"]) :] for own, case in zip(scores, cases, strict=True)]

    assert reference_error(name, logprobs_of) < 0.3


@pytest.mark.hub
class TestSmolLM2:
    @pytest.fixture(scope="class")
    @staticmethod
    def llm(smollm2_llm):
        return smollm2_llm

    @pytest.mark.skipif(not ON_HOPPER, reason="the kernels are the default only on Hopper")
    def test_it_runs_the_kernels(self, llm):
        through_xla = {op for op, used in llm.implementations.items() if used != "pallas"}
        assert through_xla == {"ragged_paged_attention", "fused_linear"}  # they need 16 bits

    def test_alone(self, llm):
        for case, run in SMOLLM2_RUNS[:: 1 if ON_HOPPER else 13]:
            assert_reference(*llm.generate(case["prompt"], as_in(run)), run)

    def test_in_one_batch(self, llm):
        runs = SMOLLM2_RUNS if ON_HOPPER else SMOLLM2_RUNS[1::7]
        results = llm.generate(
            [case["prompt"] for case, _ in runs], [as_in(run) for _, run in runs]
        )
        for result, (case, run) in zip(results, runs, strict=True):
            assert result.prompt_token_ids == case["prompt_token_ids"]
            assert_reference(result, run)

    def test_chat_stops_at_the_end_of_its_turn(self, llm):
        chats = [(case, run) for case, run in SMOLLM2_RUNS if case.get("messages")]
        assert any(run["first_eos_index"] is not None for _, run in chats)
        for case, run in chats:
            (result,) = llm.chat(case["messages"], as_in(run, ignore_eos=False))
            assert result.prompt_token_ids == case["prompt_token_ids"]
            assert result.outputs[0].text == run["text_until_eos"]
            stopped = run["first_eos_index"] is not None
            assert result.outputs[0].finish_reason == ("stop" if stopped else "length")
