"""The settings that need the engine, and the others on their way through it."""

import dataclasses
import functools
import re

import chex
import numpy as np
import pytest

from jax_infer import LLM, Limits, SamplingParams
from jax_infer.engine.request import row_settings
from jax_infer.engine.runner import prompt_logprobs
from tests.byte_tokenizer import EOS, ids
from tests.support import KERNEL, TINY_LLAMA, chosen_logprobs, core_of, edit_json, tiny_cases

CASE = tiny_cases()[1]
PROMPT, TOKENS = CASE["prompt_token_ids"], CASE["token_ids"]
greedy = functools.partial(SamplingParams, temperature=0)


@pytest.fixture
def llm(cramped):
    return cramped


def spelling(text, **settings):
    """Settings that write `text`, of distinct letters, whatever the model says."""
    bias = {token: 1000 - 50 * i for i, token in enumerate(ids(text))}
    return greedy(logit_bias=bias, repetition_penalty=1000, max_tokens=len(text), **settings)


def token_lists(result):
    return [tuple(output.token_ids) for output in result.outputs]


def test_n_outputs_differ_and_repeat_with_their_seed(tiny):
    seeded = functools.partial(SamplingParams, ignore_eos=True)
    params = [seeded(n=3, seed=7), seeded(n=2, seed=8), seeded(n=2), seeded(seed=7)]
    three, neighbour, unseeded, one = map(token_lists, tiny.generate([PROMPT] * 4, params))
    assert len({*three, *neighbour, *unseeded}) == 7
    assert one == three[:1]
    assert token_lists(*tiny.generate(PROMPT, seeded(n=2, seed=7))) == three[:2]


@pytest.mark.parametrize(
    ("settings", "text", "tokens", "reasons"),
    [
        ({"stop": "cd"}, "ab", 4, ("stop", "cd")),
        ({"stop": ["e", "bc"]}, "a", 3, ("stop", "bc")),
        ({"stop": ["e", "bc"], "min_tokens": 3}, "abcd", 5, ("stop", "e")),
        ({"stop": "ef"}, "abcd", 6, ("stop", "ef")),
        ({"stop": "efg"}, "abcdef", 6, ("length", None)),
        ({"stop": "xa"}, "abcdef", 6, ("length", None)),
        ({"stop": "bc", "stop_token_ids": ids("c")}, "ab", 3, ("stop", *ids("c"))),
        ({"bad_words": ["bc"]}, "abdcef", 6, ("length", None)),
    ],
)
def test_where_text_ends(llm, settings, text, tokens, reasons):
    (output,) = llm.generate("x", spelling("abcdef", logprobs=0, **settings))[0].outputs
    assert (output.text, len(output.token_ids), len(output.logprobs)) == (text, tokens, tokens)
    assert (output.finish_reason, output.stop_reason) == reasons


def test_a_leading_space_is_part_of_the_text(llm):
    results = llm.generate(["x"] * 2, [spelling(" ab", stop=stop) for stop in ("b", " a")])
    assert [result.outputs[0].text for result in results] == [" a", ""]


def test_a_stop_string_that_is_also_a_stop_token_is_the_reason(with_tokenizer):
    edit_json(with_tokenizer / "tokenizer_config.json", eos_token="</s>")
    llm = LLM(with_tokenizer, max_num_seqs=1)
    (output,) = llm.generate("x", greedy(stop="</s>", allowed_token_ids=[EOS]))[0].outputs
    assert (output.text, output.token_ids, output.stop_reason) == ("", [EOS], "</s>")


def test_the_outputs_of_one_request_share_its_collections():
    first, second = row_settings(greedy(n=2, seed=1, allowed_token_ids=[1, 2]), None, Limits())
    assert first.allowed_token_ids is second.allowed_token_ids
    assert first.seed != second.seed


def test_a_row_that_a_string_stopped_is_clean_for_the_next(llm):
    params = [spelling("abcdef", stop=stop) for stop in "bda"] + [greedy(), greedy()]
    results = llm.generate(["x"] * 3 + [PROMPT] * 2, params)
    assert [result.outputs[0].text for result in results[:3]] == ["a", "abc", ""]
    assert [result.outputs[0].token_ids for result in results[3:]] == [TOKENS] * 2


@pytest.mark.parametrize("using", ["xla", pytest.param(KERNEL, marks=pytest.mark.kernel)])
@pytest.mark.slow_to_interpret
def test_settings_differ_by_request(using):
    params = [
        greedy(max_tokens=3, logprobs=3),
        greedy(max_tokens=3, stop_token_ids=[9], logit_bias={9: 100}, min_tokens=2),
        SamplingParams(max_tokens=3, allowed_token_ids=[7], logprobs=2, logprobs_mode="processed"),
        greedy(allowed_token_ids=[7], bad_words=[[7, 7]]),
    ]
    results = LLM(TINY_LLAMA, implementation=using).generate([PROMPT] * 4, params)
    free, late, forced, stuck = (result.outputs[0] for result in results)
    assert [next(iter(step)) for step in free.logprobs] == free.token_ids == TOKENS[:3]
    assert [len(step) for step in free.logprobs] == [3] * 3
    chex.assert_trees_all_close(chosen_logprobs(free), np.array(CASE["logprobs"][:3]), atol=1e-3)
    assert (late.token_ids, late.stop_reason) == ([*TOKENS[:2], 9], 9)
    assert [{t: p.logprob for t, p in step.items()} for step in forced.logprobs] == [{7: 0}] * 3
    assert (stuck.token_ids, stuck.finish_reason) == ([7], "error")


def test_the_updates_of_an_output_that_ends_in_an_error(llm):
    for bad_word, tokens in (([7, 7], [7]), ([7], [])):
        updates = list(llm.submit([1], greedy(allowed_token_ids=[7], bad_words=[bad_word])))
        assert [token for update in updates for token in update.token_ids] == tokens
        assert [u.finish_reason for u in updates] == [None] * (len(updates) - 1) + ["error"]


def test_a_seed_gives_the_same_tokens_beside_a_constrained_request(tiny):
    seeded = SamplingParams(seed=3, top_p=0.9, repetition_penalty=1.2)
    (alone,) = tiny.generate(PROMPT, seeded)
    assert tiny.generate([[1], PROMPT], [greedy(min_tokens=2), seeded])[1] == alone


def test_prompt_logprobs_are_transformers(tiny):
    cases = tiny_cases() * 3
    prompts = [case["prompt_token_ids"] + case["token_ids"] for case in cases]
    asked = [[0, None, 2, 20][i % 4] for i in range(len(cases))]
    params = [greedy(prompt_logprobs=count, max_tokens=1, n=2) for count in asked]
    assert sum(map(len, prompts)) > 2 * prompt_logprobs.POSITIONS_AT_A_TIME
    results = tiny.generate(prompts, params)
    for case, prompt, count, result in zip(cases, prompts, asked, results, strict=True):
        if count is None:
            assert result.prompt_logprobs is None
            continue
        first, *rest = result.prompt_logprobs
        assert first is None
        assert [next(iter(entry)) for entry in rest] == prompt[1:]
        assert {len(entry) for entry in rest} <= {count, count + 1}
        scored = rest[-len(case["token_ids"]) :]
        assert {len(entry) for entry in scored} == {max(count, 1)}  # each was the likeliest
        actual = [entry[t].logprob for entry, t in zip(scored, case["token_ids"], strict=True)]
        chex.assert_trees_all_close(np.array(actual), np.array(case["logprobs"]), atol=1e-3)


def test_prompt_logprobs_hold_few_logits_at_a_time(tiny, monkeypatch):
    runner = core_of(tiny)._runner
    score, sizes = runner._batch.score, []
    monkeypatch.setattr(
        runner._batch, "score", lambda asked: sizes.append(len(asked)) or score(asked)
    )
    tiny.generate([[1] * 200] * 2, greedy(prompt_logprobs=0, n=2))
    assert sizes == [256] * 2


def test_a_prompt_of_one_token_has_nothing_to_score(tiny):
    assert tiny.generate([1], greedy(prompt_logprobs=1))[0].prompt_logprobs == [None]


def test_a_prompt_that_is_read_a_token_at_a_time_is_scored():
    llm = LLM(TINY_LLAMA, max_num_seqs=1, max_num_batched_tokens=1)
    (result,) = llm.generate(PROMPT + TOKENS[:3], greedy(prompt_logprobs=0, max_tokens=1))
    actual = [x.logprob for entry in result.prompt_logprobs[-3:] for x in entry.values()]
    np.testing.assert_allclose(actual, CASE["logprobs"][:3], atol=1e-3)


def test_limits_can_be_raised():
    params = greedy(logprobs=30, prompt_logprobs=25, max_tokens=1)
    llm = LLM(TINY_LLAMA, limits=Limits(logprobs=30))
    (result,) = llm.generate(PROMPT + TOKENS[:1], params)
    assert (len(result.outputs[0].logprobs[0]), len(result.prompt_logprobs[-1])) == (30, 25)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"stop": "END"}, "stop needs a tokenizer"),
        ({"bad_words": ["no"]}, "text in bad_words needs a tokenizer"),
        ({"bad_words": [[257]]}, "ids in bad_words must be an integer from 0 to 256"),
        ({"logit_bias": {257: 1}}, "for prompt 1, each of the keys of logit_bias must be"),
        ({"logprobs": 21}, "logprobs must be at most 20"),
        ({"prompt_logprobs": 21}, "prompt_logprobs must be at most 20"),
        ({"min_tokens": 256, "max_tokens": None}, "min_tokens must be at most 255"),
    ],
)
def test_a_bad_setting_is_refused_before_any_work(settings, message):
    llm = LLM(TINY_LLAMA)
    with pytest.raises(ValueError, match=re.escape(message)):
        llm.generate([[1], [1]], [greedy(), greedy(**settings)])
    assert llm.stats.compilations == 0


@pytest.mark.hub
def test_on_real_text(smollm2_llm):
    llm, base = smollm2_llm, greedy(max_tokens=8)
    changes = [{}, {"stop": "ris"}, {"bad_words": ["Paris"]}]
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    results = llm.chat([messages] * 3, [dataclasses.replace(base, **change) for change in changes])
    free, stopped, banned = (result.outputs[0].text for result in results)
    assert (free, stopped) == ("The capital of France is Paris.", "The capital of France is Pa")
    assert banned.startswith("The capital of France is")
    assert "Paris" not in banned
