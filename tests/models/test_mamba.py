"""Mamba2 and Bamba in the engine: each request has its own states, wherever it is scheduled."""

import functools
import logging

import chex
import jax
import numpy as np
import pytest
from flax import nnx

from jax_infer import LLM, SamplingParams
from jax_infer.engine.runner import implementations
from jax_infer.models import Bamba
from tests.engine.fakes import stepped_by_hand
from tests.support import (
    KERNEL,
    TINY,
    TINY_LLAMA,
    as_in,
    assert_reference,
    chosen_logprobs,
    core_of,
    tiny_cases,
)

pytestmark = pytest.mark.usefixtures("argmax_sampler")

NAMES = ["mamba2", "mamba2_groups", "bamba"]
# tiny/bamba has one layer with 2 KV heads of 16, and two with 8 states of 16 x 12.
PAGE_BYTES = 4 * 2 * 64 * 2 * 16
STATE_BYTES = 4 * 2 * (8 * 16 * 12 + 3 * (8 * 16 + 2 * 12))


@functools.cache
def in_chunks(name):
    return LLM(TINY / name, max_num_seqs=4, max_num_batched_tokens=16)


def assert_generates(llm, cases, **changes):
    prompts = [case["prompt_token_ids"] for case in cases]
    results = llm.generate(prompts, [as_in(case, **changes) for case in cases])
    for result, case in zip(results, cases, strict=True):
        assert_reference(result, case)
    return results


def shortened(case, tokens):
    return case | {key: case[key][:tokens] for key in ("token_ids", "logprobs")}


@pytest.mark.parametrize("name", ["mamba2_groups", pytest.param("bamba", marks=pytest.mark.slow)])
def test_whole_prompts_alone_and_packed(name):
    llm, cases = LLM(TINY / name, max_num_seqs=4, max_num_batched_tokens=64), tiny_cases(name)
    for case in cases:
        assert_generates(llm, [case])
    assert_generates(llm, cases)


@pytest.mark.parametrize("name", NAMES)
class TestTokenForToken:
    def test_in_chunks_of_16_and_reused_slots(self, name):
        cases = tiny_cases(name)
        assert max(len(case["prompt_token_ids"]) for case in cases) > 32
        assert_generates(in_chunks(name), [shortened(c, n) for n in (9, 1, 99) for c in cases])

    def test_a_prompt_of_one_token_starts_from_nothing(self, name):
        """Alone, it runs as a decode step, in a slot that another request has left full."""
        (case,) = (case for case in tiny_cases(name) if len(case["prompt_token_ids"]) == 1)
        assert_generates(in_chunks(name), tiny_cases(name))
        assert_generates(in_chunks(name), [case])


def test_states_follow_a_request_that_changes_rows():
    cases, on_cpu = tiny_cases("mamba2"), jax.default_backend() == "cpu"
    smallest, llm = (1, in_chunks("mamba2")) if on_cpu else (8, LLM(TINY / "mamba2"))
    for last in cases[:2]:
        assert_generates(llm, [shortened(cases[2], 4)] * smallest + [last])
        assert llm.stats.batch_size == smallest


def test_a_model_without_attention_fills_every_row():
    llm = LLM(TINY / "mamba2", max_num_seqs=16)
    llm.generate([[1]] * 16, SamplingParams(max_tokens=1))
    assert llm.stats.steps == 1


@pytest.mark.slow
def test_a_preempted_request_rebuilds_its_states():
    budget = 4 * STATE_BYTES + 3 * PAGE_BYTES
    limits = {"max_num_seqs": 4, "max_num_batched_tokens": 16, "max_model_len": 128}
    llm = LLM(TINY / "bamba", kv_cache_bytes=budget, **limits)
    prompts = np.random.default_rng(0).integers(0, 256, (3, 60)).tolist()
    params = SamplingParams(seed=0, max_tokens=20, logprobs=0)
    results = llm.generate(prompts, params)
    assert llm.stats.preemptions
    for prompt, result in zip(prompts, results, strict=True):
        outputs = result.outputs + in_chunks("bamba").generate(prompt, params)[0].outputs
        assert outputs[0].token_ids == outputs[1].token_ids
        chex.assert_trees_all_close(*map(chosen_logprobs, outputs), atol=1e-4)


def test_a_prompt_scores_as_it_was_generated():
    case = max(tiny_cases("bamba"), key=lambda case: len(case["prompt_token_ids"]))
    ids, params = case["token_ids"], SamplingParams(max_tokens=1, prompt_logprobs=0)
    (result,) = in_chunks("bamba").generate(case["prompt_token_ids"] + ids, params)
    scores = [e[t].logprob for e, t in zip(result.prompt_logprobs[-len(ids) :], ids, strict=True)]
    np.testing.assert_allclose(scores, case["logprobs"], atol=1e-3)


def test_warming_up_leaves_running_requests_alone_and_nothing_to_compile(compilations):
    llm = LLM(TINY / "mamba2", max_num_seqs=4, max_num_batched_tokens=16)
    cases = tiny_cases("mamba2")
    with stepped_by_hand(llm) as step:
        handle = llm.submit(cases[0]["prompt_token_ids"], as_in(cases[0]))
        step(5)
        assert llm.stats.running == 1
        assert llm.stats.used_pages == llm.stats.total_pages == 0
        llm.warmup()
        compilations.clear()
    assert_generates(llm, cases)
    assert_reference(handle.result(), cases[0])
    assert not compilations


@pytest.mark.parametrize(
    ("budget", "rows", "snapshots", "pages"),
    [
        (STATE_BYTES + PAGE_BYTES, 1, 0, 1),
        (2 * STATE_BYTES + 4 * PAGE_BYTES - 1, 1, 0, 4),  # enough for the longest request
        (4 * STATE_BYTES + 4 * PAGE_BYTES, 4, 0, 4),
        (40 * PAGE_BYTES, 35, 0, 5),  # an eighth
        (10**9, 64, 64, 64 * 4),
    ],
)
def test_states_and_pages_share_the_memory(budget, rows, snapshots, pages, caplog):
    with caplog.at_level(logging.WARNING, "jax_infer"):
        llm = LLM(TINY / "bamba", max_num_seqs=64, kv_cache_bytes=budget)
    held = sum(array.nbytes for array in jax.tree.leaves(core_of(llm)._runner._batch.caches))
    assert held == (rows + snapshots) * STATE_BYTES + pages * PAGE_BYTES <= budget
    assert (f"running {rows} of up to 64 requests at once" in caplog.text) == (rows < 64)


def test_states_are_float32_unless_asked_otherwise():
    def dtypes(llm):
        return {array.dtype.name for array in jax.tree.leaves(core_of(llm)._runner._batch.caches)}

    assert dtypes(LLM(TINY / "mamba2", dtype="bfloat16")) == {"float32"}
    llm = LLM(TINY / "mamba2", dtype="bfloat16", state_dtype="bfloat16", max_num_seqs=1)
    case = shortened(tiny_cases("mamba2")[0], 3)
    (result,) = llm.generate(case["prompt_token_ids"], as_in(case))
    np.testing.assert_allclose(chosen_logprobs(result.outputs[0]), case["logprobs"], atol=0.2)
    assert dtypes(llm) == {"bfloat16"}


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (TINY / "bamba", {"kv_cache_bytes": PAGE_BYTES}, f"at least {PAGE_BYTES + STATE_BYTES}"),
        ("no folder", {"state_dtype": "int8"}, "state_dtype must be float32, bfloat16 or float16"),
        (TINY_LLAMA, {"state_dtype": "float32"}, "state_dtype must be None for a model without"),
    ],
)
def test_options_are_checked(model, options, message):
    with pytest.raises(ValueError, match=message):
        LLM(model, **options)


@pytest.mark.kernel
@pytest.mark.slow
def test_the_kernels_give_what_xla_gives(kernels_run, monkeypatch):
    monkeypatch.setattr(implementations, "sampling_limit", lambda _: "it is slow to interpret")
    config = {"vocab_size": 64, "hidden_size": 16, "intermediate_size": 8, "num_hidden_layers": 1}
    config |= {"mamba_n_heads": 2, "mamba_d_state": 32, "initializer_range": 0.3}
    model, outputs = Bamba(config, rngs=nnx.Rngs(0)), []
    params = SamplingParams(temperature=0, max_tokens=3, logprobs=0)
    for implementation in ("xla", KERNEL):
        limits = {"max_num_seqs": 2, "max_num_batched_tokens": 4, "max_model_len": 16}
        llm = LLM(model, implementation=implementation, **limits)
        results = llm.generate([[1, 2, 3], [4, 5, 6, 7, 8], [9]], params)
        outputs.append([chosen_logprobs(result.outputs[0]) for result in results])
    assert "mamba2_scan" in kernels_run()
    chex.assert_trees_all_close(*outputs, atol=1e-4)
