"""The engine gives what transformers gives, in float32."""

import pytest

from jax_infer import LLM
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
def test_tiny_llama_in_a_batch(limits):
    cases = tiny_cases() * 2
    prompts = [case["prompt_token_ids"] for case in cases]
    results = LLM(TINY_LLAMA, **limits).generate(prompts, [as_in(case) for case in cases])
    for result, case in zip(results, cases, strict=True):
        assert_reference(result, case)


@pytest.mark.parametrize("name", ["qwen2", "qwen3"])
@pytest.mark.parametrize("implementation", [None] + ["pallas"] * ON_HOPPER)
def test_tiny_qwens(name, implementation):
    cases = tiny_cases(name)
    llm = LLM(TINY / name, max_num_batched_tokens=64, implementation=implementation)
    results = llm.generate([c["prompt_token_ids"] for c in cases], [as_in(c) for c in cases])
    for result, case in zip(results, cases, strict=True):
        assert_reference(result, case)


@pytest.mark.hub
class TestSmolLM2:
    @pytest.fixture(scope="class")
    @staticmethod
    def llm(smollm2):
        return LLM(smollm2, dtype="float32", max_model_len=512)

    @pytest.mark.skipif(not ON_HOPPER, reason="the kernels are the default only on Hopper")
    def test_it_runs_the_kernels(self, llm):
        through_xla = {op for op, used in llm.implementations.items() if used != "pallas"}
        assert through_xla == {"ragged_paged_attention"}  # which has no kernel in float32

    def test_alone(self, llm):
        for case, run in SMOLLM2_RUNS:
            assert_reference(*llm.generate(case["prompt"], as_in(run)), run)

    def test_in_one_batch(self, llm):
        prompts = [case["prompt"] for case, _ in SMOLLM2_RUNS]
        results = llm.generate(prompts, [as_in(run) for _, run in SMOLLM2_RUNS])
        for result, (case, run) in zip(results, SMOLLM2_RUNS, strict=True):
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
