"""What is shared and when, for each kind of cache, over a fake runner that shows any mistake."""

import dataclasses
import functools
import itertools
import random
import sys
from unittest import mock

import jax
import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, precondition, rule, run_state_machine_as_test

from jax_infer import SamplingParams
from jax_infer.engine.cache import manager, step_time
from jax_infer.engine.request import row_settings
from jax_infer.sampling import Limits
from tests.engine.fakes import LETTERS, assert_idle, fake_llm, fake_tokens, stepped_by_hand
from tests.support import HEADS, TINY, TINY_PAGE_BYTES, core_of, target_of

KINDS = "llama", "mamba2", "bamba"
SEEDED = SamplingParams(seed=7, max_tokens=5)


def prompt_of(length, story=0, shared=0):
    """Its first `shared` tokens are those of story 0."""
    return [(i * 7 + story * (i >= shared)) % 250 for i in range(length)]


def assert_cold(result, params):
    for output, row in zip(result.outputs, row_settings(params, None, Limits()), strict=True):
        tokens = fake_tokens(result.prompt_token_ids, row.seed, params.max_tokens)
        stops = (i + 1 for i, token in enumerate(tokens) if token in (params.stop_token_ids or ()))
        assert output.token_ids == tokens[: next(stops, None)]


def reused(llm, prompts, params=SEEDED):
    results = llm.generate(prompts, params)
    for result in results:
        assert_cold(result, params)
    assert_idle(llm)
    return [result.num_cached_tokens for result in results]


def prefilled(llm, work):
    chunks = []
    core_of(llm)._runner.before_launch = lambda plan: chunks.extend(plan.chunks)
    work()
    return sum(chunk.stop - chunk.start for chunk in chunks)


def update(llm):
    llm.update_weights(target_of(llm))


engine = functools.cache(fake_llm)


@pytest.fixture(params=KINDS)
def llm(request):
    (llm := engine(request.param)).reset_prefix_cache()
    return llm


def test_only_prompts_under_the_same_salt_share(llm):
    def under(salt):
        return reused(llm, {"prompt_token_ids": prompt_of(130), "cache_salt": salt})

    assert [*under("a"), *under("a"), *under("b"), *under(None), *under("None")] == [
        0,
        128,
        0,
        0,
        0,
    ]


@pytest.mark.parametrize(("length", "second"), [(64, 0), (65, 64), (128, 64)])
def test_a_prompts_last_token_is_always_computed(llm, length, second):
    assert reused(llm, prompt_of(length)) + reused(llm, prompt_of(length)) == [0, second]


@pytest.mark.parametrize(("shared", "expected"), [(0, False), (64, False), (192, True)])
def test_a_step_says_whether_much_is_shared(shared, expected):
    llm, plans = engine("llama"), []
    llm.reset_prefix_cache()
    with mock.patch.object(core_of(llm)._runner, "before_launch", plans.append):
        reused(llm, [prompt_of(200, story, shared) for story in range(4)])
    assert plans[-1].shared_prefixes == expected


def test_new_weights_and_a_reset_leave_nothing_to_reuse(llm):
    for forget in (llm.reset_prefix_cache, llm.release_cache, lambda: update(llm)):
        reused(llm, prompt_of(130))
        forget()
        assert reused(llm, prompt_of(130)) == [0]


def test_a_request_under_way_publishes_nothing_of_the_old_weights(llm):
    with stepped_by_hand(llm) as step:
        handle = llm.submit(prompt_of(130), dataclasses.replace(SEEDED, max_tokens=99))
        step(70)
        update(llm)
        handle.cancel()
    assert reused(llm, prompt_of(130)) == [0]


def test_prompts_that_arrive_together_share(llm):
    """With states, the second prompt is the one that finds where they branch."""
    prompts = [prompt_of(200, story, shared=130) for story in range(5)]
    has_states = bool(core_of(llm)._capacity.num_state_slots)
    before = llm.stats.cached_tokens
    assert reused(llm, prompts) == (cached := [0, 0 if has_states else 128, 128, 128, 128])
    assert llm.stats.cached_tokens - before == sum(cached)


def test_a_turn_reuses_the_turns_before_it_though_they_ended_at_a_stop_token(llm):
    params = SamplingParams(seed=2, max_tokens=99, stop_token_ids=[stop := LETTERS[0]])
    seeds = (s for s in itertools.count() if fake_tokens(prompt_of(126), s, 3).count(stop) == 1)
    seed = next(s for s in seeds if fake_tokens(prompt_of(126), s, 3)[-1] == stop)
    (first,) = llm.generate(prompt_of(126), dataclasses.replace(params, seed=seed))
    again = prompt_of(126) + first.outputs[0].token_ids + [1]
    assert reused(llm, again) == [64 if core_of(llm)._capacity.num_state_slots else 128]


@pytest.mark.parametrize("caching", [True, False])
@pytest.mark.parametrize("length", [1, 2, 64, 65, 70])
@pytest.mark.parametrize("kind", KINDS)
def test_n_outputs_share_one_prefill(kind, length, caching):
    (llm := engine(kind, enable_prefix_caching=caching)).reset_prefix_cache()
    params, prompts = dataclasses.replace(SEEDED, n=4), [prompt_of(length, s) for s in range(3)]
    steps = llm.stats.steps
    assert prefilled(llm, lambda: reused(llm, prompts, params)) == 3 * (length + 3)
    assert llm.stats.steps - steps <= 5 + 2  # no group waits for another
    if not caching:
        assert reused(llm, prompts, params) == reused(llm, prompts) == [0] * 3


def test_more_outputs_than_rows_still_share(llm):
    params = dataclasses.replace(SEEDED, n=50)
    assert prefilled(llm, lambda: reused(llm, prompt_of(70), params)) == 70 + 49


def test_the_least_recently_used_prompt_is_evicted_from_its_end():
    llm = fake_llm(kv_cache_bytes=6 * TINY_PAGE_BYTES)
    stories = (0, 0), (1, 0), (0, 128), (2, 0), (1, 64), (3, 0), (4, 0), (0, 0)
    assert [(s, *reused(llm, prompt_of(130, s))) for s, _ in stories] == [*stories]


@pytest.mark.parametrize(
    ("kind", "pages", "loops", "speculation"),
    [
        ("llama", 4, True, None),
        ("llama", 9, False, None),
        ("mamba2", 9, True, None),
        ("bamba", 9, False, None),
        ("bamba", 24, True, None),
        ("gpt_oss", 9, True, None),
        ("mistral", 9, False, {"method": "ngram", "adaptive": False}),
        ("llama", 9, True, {"model": HEADS / "original", "num_speculative_tokens": 8}),
        ("llama", 24, False, {"model": TINY / "bamba", "adaptive": False}),
        ("bamba", 9, False, {"method": "ngram", "adaptive": False}),
    ],
)
def test_any_traffic_leaves_each_output_as_it_is_cold(kind, pages, loops, speculation, monkeypatch):
    monkeypatch.setattr(manager, "PAGES_REMEMBERED", 8)
    for device in ("_CPU", "_H100"):  # so that drafting for a tiny model can pay
        monkeypatch.setattr(step_time, device, step_time._H100._replace(round_seconds=0))
    limits = {"max_num_seqs": 6, "max_num_batched_tokens": 100, "loops": loops}
    limits["speculative_config"] = speculation
    page_bytes = TINY_PAGE_BYTES // (2 if "amba" in kind else 1)
    llm = fake_llm(kind, kv_cache_bytes=pages * page_bytes, **limits)
    assert bool(core_of(llm)._capacity.windows) == (kind in ("gpt_oss", "mistral"))
    lengths = st.sampled_from([1, 2, 63, 64, 65, 70, 128, 129, 130, 170])
    prompts = st.builds(prompt_of, lengths, st.integers(0, 2), st.sampled_from([0, 64, 100, 128]))
    params = st.builds(
        SamplingParams,
        seed=st.integers(0, 1),
        n=st.sampled_from([1, 1, 3, 8]),
        max_tokens=st.sampled_from([1, 2, 9, 75]),
        stop_token_ids=st.sampled_from([None, None, LETTERS[:1]]),
    )

    class Traffic(RuleBasedStateMachine):
        def __init__(self):
            super().__init__()
            self.requests = []
            llm.reset_prefix_cache()

        @rule(batch=st.lists(st.tuples(prompts, params), min_size=1, max_size=4))
        def arrive(self, batch):
            prompts, params = zip(*batch, strict=True)
            self.requests += zip(llm.submit_all(prompts, params), params, strict=True)

        @rule(params=params)
        def take_another_turn(self, params):
            for handle, _ in self.requests[-3:]:
                result = handle.result() if handle.done() else None
                prompt = result and result.prompt_token_ids + result.outputs[-1].token_ids + [1]
                if prompt and len(prompt) + params.max_tokens <= 256:
                    self.requests.append((llm.submit(prompt, params), params))

        @rule(steps=st.sampled_from([1, 1, 2, 3, 40]))
        def run(self, steps):
            step(steps)

        @precondition(lambda self: self.requests)
        @rule(which=st.integers(0, 9))
        def cancel(self, which):
            self.requests.pop(which % len(self.requests))[0].cancel()

        @rule(forget=st.sampled_from([update, type(llm).reset_prefix_cache]))
        def forget(self, forget):
            forget(llm)

        def teardown(self):
            while core_of(llm).has_work:
                step()
            for handle, params in self.requests:
                assert_cold(handle.result(), params)

    with stepped_by_hand(llm) as step:
        options = settings(max_examples=16, stateful_step_count=20)
        run_state_machine_as_test(Traffic, settings=options)
        # What is drawn depends on Hypothesis's version, and may never run out of pages.
        crowd, long = Traffic(), SamplingParams(seed=0, max_tokens=190)
        crowd.arrive([(prompt_of(2, story), long) for story in range(6)])
        crowd.teardown()
    assert_idle(llm)
    assert llm.stats.cached_tokens > 1000
    assert llm.stats.preemptions or kind == "mamba2" or pages > 9
    assert not speculation or 50 < llm.stats.accepted_tokens < llm.stats.draft_tokens


def test_requests_advance_however_often_the_weights_change():
    llm = fake_llm(max_num_batched_tokens=16)
    with stepped_by_hand(llm) as step:
        handles = llm.submit_all([prompt_of(100, story) for story in range(3)], SEEDED)
        for _ in range(3 * (5 + 1)):
            step()
            update(llm)
        assert all(handle.done() for handle in handles)
    for handle in handles:
        assert_cold(handle.result(), SEEDED)
        versions = handle.result().outputs[0].weight_versions
        assert sorted(versions) == versions != versions[:1] * 5


def test_the_hosts_work_does_not_grow_with_the_cached_pages():
    def calls_for_a_request(cached_prompts):
        llm, calls = fake_llm(max_num_seqs=256, max_num_batched_tokens=8192), itertools.count()
        llm.generate([[s // 200, s % 200] * 100 for s in reversed(range(cached_prompts))], SEEDED)
        assert_idle(llm)
        with stepped_by_hand(llm) as step:
            llm.submit([0, 0] * 110, SEEDED)
            sys.setprofile(lambda *_: next(calls))
            for _ in range(6):
                core_of(llm).step()
            sys.setprofile(None)
            step()
        return next(calls)

    assert calls_for_a_request(300) <= 1.05 * calls_for_a_request(1)


@pytest.fixture
def replicated():
    with jax.default_device(jax.devices("cpu")[0]):
        yield fake_llm(data_parallel_size=4, seed=3)


def test_replicas_take_whole_groups_and_give_what_one_engine_gives(replicated):
    prompts, params = [prompt_of(70, story) for story in range(8)], SamplingParams(n=3)
    assert replicated.generate(prompts, params) == fake_llm(seed=3).generate(prompts, params)
    each = [core.stats() for core in replicated._replicas.cores]
    assert {(s.prompt_tokens, s.cached_tokens) for s in each} == {(6 * 70, 4 * 69)}
    assert replicated.stats.generated_tokens == 8 * 3 * 16
    assert_idle(replicated)


def test_a_conversation_stays_on_its_replica_but_a_system_prompt_is_spread(replicated):
    stories, group = list(range(32)), dataclasses.replace(SEEDED, n=8)
    reused(replicated, [prompt_of(130, story) for story in stories], group)
    random.Random(0).shuffle(stories)
    assert reused(replicated, [prompt_of(200, story) for story in stories], group) == [128] * 32
    replicated.reset_prefix_cache()
    assert reused(replicated, [prompt_of(140, s, shared=130) for s in range(8)]).count(0) == 4


def test_an_update_that_one_replica_refuses_reaches_none(replicated):
    replicated._replicas.cores[2]._runner.weights.arrays[0].delete()
    with pytest.raises(ValueError, match="has been deleted"):
        replicated.update_weights({"norm": {"scale": np.ones(64, "float32")}})
    assert {core.weight_version for core in replicated._replicas.cores} == {0}
