"""Several decode steps in one dispatch give what single steps give."""

import dataclasses

import pytest

from jax_infer import LLM, SamplingParams
from jax_infer.engine.cache.step_time import StepTime
from tests.engine.fakes import LETTERS, fake_llm, fake_tokens, looping, stepped_by_hand
from tests.support import TINY, TINY_PAGE_BYTES, as_in, assert_reference, core_of, tiny_cases

SEEDED = SamplingParams(seed=1, max_tokens=40)


def watching(llm):
    plans = []
    core_of(llm)._runner.before_launch = plans.append
    return plans


@pytest.mark.usefixtures("argmax_sampler")
@pytest.mark.parametrize("name", ["llama", pytest.param("bamba", marks=pytest.mark.slow)])
def test_rows_that_end_inside_the_loop_get_transformers_tokens(name):
    with looping():
        llm = LLM(TINY / name, max_num_seqs=4)
    case = tiny_cases(name)[1]
    tokens = case["token_ids"]
    stop = next(i for i in range(2, len(tokens)) if tokens[i] not in tokens[:i])
    params = [as_in(case), as_in(case), as_in(case, max_tokens=6)]
    params.append(as_in(case, stop_token_ids=[tokens[stop]]))
    results = llm.generate([case["prompt_token_ids"]] * 4, params)
    for result, count in zip(results, (len(tokens), len(tokens), 6, stop + 1), strict=True):
        assert_reference(result, {key: case[key][:count] for key in ("token_ids", "logprobs")})
    assert "decode_loop" in {key.name for key, _ in core_of(llm)._runner.compiler._ready}


@pytest.mark.slow
def test_the_sampler_draws_and_penalises_in_the_loop_as_in_single_steps(tiny):
    with looping():
        llm = LLM(TINY / "llama", max_num_seqs=4)
    params = SamplingParams(seed=3, n=2, max_tokens=17, frequency_penalty=1, top_k=5, min_tokens=9)
    (actual,), (expected,) = (engine.generate([1, 2, 3], params) for engine in (llm, tiny))
    assert [o.token_ids for o in actual.outputs] == [o.token_ids for o in expected.outputs]


def test_steps_are_single_at_the_end_and_while_a_request_waits():
    plans = watching(llm := fake_llm(loops=True, max_num_seqs=1))
    results = llm.generate([[1], [2]], dataclasses.replace(SEEDED, max_tokens=20))
    assert [plan.steps for plan in plans] == [1] * 20 + [1, 8, 8, 1, 1, 1]
    assert results[1].outputs[0].token_ids == fake_tokens([2], 1, 20)
    assert llm.stats.steps == 40


def test_an_arrival_starts_in_the_next_dispatch():
    plans = watching(llm := fake_llm(loops=True))
    with stepped_by_hand(llm) as step:
        llm.submit([1], SEEDED)
        step(2)
        llm.submit([2], SEEDED)
        step(2)
    assert [(plan.steps, len(plan.started)) for plan in plans[:4]] == [
        (1, 1),
        (8, 0),
        (1, 1),
        (8, 0),
    ]


def test_reserving_pages_preempts_nobody():
    llm = fake_llm(loops=True, kv_cache_bytes=2 * TINY_PAGE_BYTES)
    llm.generate([[1] * 60, [2] * 40], [SamplingParams(max_tokens=n) for n in (5, 20)])
    llm.generate([[3] * 60, [4] * 62], [SamplingParams(max_tokens=n) for n in (20, 2)])
    assert llm.stats.preemptions == 0


def test_a_page_that_ends_in_a_stop_token_is_not_cached():
    """The loop never feeds that token back, so its keys are missing."""
    llm, seed = fake_llm(loops=True), 0
    while (tokens := fake_tokens([1] * 61, seed, 3))[-1] in tokens[:-1]:
        seed += 1
    llm.generate([1] * 61, SamplingParams(seed=seed, max_tokens=30, stop_token_ids=tokens[-1:]))
    (result,) = llm.generate(prompt := [1] * 61 + tokens + LETTERS, SEEDED)
    assert (result.num_cached_tokens, result.outputs[0].token_ids) == (
        0,
        fake_tokens(prompt, 1, 40),
    )


@pytest.mark.parametrize(
    ("layers", "gigabytes", "rows", "pages", "steps"),
    [(16, 2.5, 8, 8, 4), (16, 2.5, 256, 1536, 2), (16, 2.5, 8, 2000, 1), (36, 16.4, 8, 8, 1)],
)
def test_a_dispatch_is_short_for_a_large_model_or_cache(
    fake, layers, gigabytes, rows, pages, steps
):
    step_time = StepTime(layers, int(gigabytes * 1e9), 2**21, 0)
    capacity = dataclasses.replace(core_of(fake)._capacity, step_time=step_time)
    assert capacity.decode_steps(rows, pages) == steps
