"""Requests come, go, wait and are preempted, and none of it changes what they write."""

import dataclasses
import functools
import io
import itertools
import threading
from unittest import mock

import chex
import jax
import numpy as np
import pytest
from flax import nnx
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, precondition, rule, run_state_machine_as_test
from tqdm import tqdm

from jax_infer import LLM, Buckets, Limits, SamplingParams
from jax_infer.engine.cache import capacity
from jax_infer.engine.request import row_settings
from jax_infer.engine.speculative import limits as draft_limits
from jax_infer.models import from_pretrained
from jax_infer.progress import Bar
from tests.engine.fakes import assert_idle, stepped_by_hand
from tests.support import (
    HEADS,
    ON_HOPPER,
    TINY_LLAMA,
    TINY_PAGE_BYTES,
    chosen_logprobs,
    core_of,
    target_of,
    tiny_cases,
)

SETTINGS = [
    {"temperature": 0},
    {"temperature": 0, "presence_penalty": 1, "frequency_penalty": 0.5, "logprobs": 2},
    {"seed": 1, "top_k": 20, "top_p": 0.9, "repetition_penalty": 1.3, "prompt_logprobs": 1},
    {"seed": 2, "stop": ["e", "t"], "min_tokens": 1, "logit_bias": {7: 3}},
    {"seed": 3, "allowed_token_ids": range(40), "bad_words": [[5, 6]], "stop_token_ids": [9]},
    {"seed": 7, "n": 3, "logprobs": 0, "prompt_logprobs": 0},
    {"seed": 4, "top_p": 0.9, "logprobs": 0, "structured_outputs": {"regex": "([ab]{2}c|d){9,}"}},
]


def request(length, max_tokens, kind):
    """Prompts of odd length start alike, and so do those of even length."""
    prompt = np.random.default_rng(length % 2).integers(0, 256, length).tolist()
    return prompt, SamplingParams(max_tokens=max_tokens, **SETTINGS[kind])


def generate(llm, shapes):
    return llm.generate(*zip(*(request(*shape) for shape in shapes), strict=True))


@pytest.fixture(scope="module")
def assert_as_alone(cramped):
    """Compares with an engine that has room, and that reads each prompt in one step."""
    roomy = LLM(TINY_LLAMA, tokenizer=cramped._tokenizer.checkpoint.folder, max_num_seqs=1)

    @functools.cache
    def alone(shape):
        """With each output in a cold run of its own."""
        (prompt, params), results = request(*shape), []
        for row in row_settings(params, cramped._tokenizer, Limits()):
            roomy.reset_prefix_cache()
            results += roomy.generate(prompt, dataclasses.replace(params, n=1, seed=row.seed))
        return dataclasses.replace(results[0], outputs=[r.outputs[0] for r in results])

    def check(result, shape):
        for actual, expected in zip(result.outputs, alone(shape).outputs, strict=True):
            for field in ("token_ids", "text", "finish_reason", "stop_reason"):
                assert getattr(actual, field) == getattr(expected, field)
            if expected.logprobs:
                chex.assert_trees_all_close(*map(chosen_logprobs, (actual, expected)), atol=1e-4)
        scores = [
            np.array(
                [next(iter(entry.values())).logprob for entry in (r.prompt_logprobs or [])[1:]]
            )
            for r in (result, alone(shape))
        ]
        np.testing.assert_allclose(*scores, atol=1e-4, strict=True)

    return check


def test_any_traffic_leaves_each_output_as_it_is_alone(cramped, assert_as_alone):
    assert_any_traffic_is_as_alone(cramped, assert_as_alone)


@pytest.mark.parametrize("method", ["ngram", "draft_model", "eagle3"])
@pytest.mark.slow
def test_speculation_changes_no_output(method, cramped, assert_as_alone, monkeypatch):
    draft = from_pretrained(TINY_LLAMA, dtype="float32")
    draft.layers = nnx.List(draft.layers[:2])
    model, page_share = {"ngram": (None, 1), "draft_model": (draft, 1.7)}.get(
        method, (HEADS / "original", 1.7)
    )
    config = {"method": method, "model": model, "num_speculative_tokens": 3, "adaptive": False}
    config["prompt_lookup_min"] = None if model else 1
    # One bucket of rows, to compile less.
    monkeypatch.setattr(draft_limits, "_ROWS", (4,))
    monkeypatch.setattr(capacity.Capacity, "row_buckets", lambda _: Buckets([4]))
    llm = LLM(
        TINY_LLAMA,
        tokenizer=cramped._tokenizer.checkpoint.folder,
        speculative_config=config,
        kv_cache_bytes=int(5 * page_share * TINY_PAGE_BYTES),
        max_num_seqs=4,
        max_num_batched_tokens=48,
    )
    assert_any_traffic_is_as_alone(llm, assert_as_alone)
    for kinds in ([0, 1, 2, 4], [6, 6, 0, 4]):  # in one program, and in two for the grammar
        before, shapes = llm.stats, [(2, 75, kind) for kind in kinds]
        for result, shape in zip(generate(llm, shapes), shapes, strict=True):
            assert_as_alone(result, shape)
        accepted = llm.stats.accepted_tokens - before.accepted_tokens
        assert 3 <= accepted < llm.stats.draft_tokens - before.draft_tokens


def assert_any_traffic_is_as_alone(cramped, assert_as_alone):
    lengths = st.sampled_from([60, 1, 63, 2, 64, 65, 49, 120, 127, 170])
    shapes = st.tuples(lengths, st.sampled_from([30, 1, 2, 9, 75]), st.integers(0, 6))

    class Traffic(RuleBasedStateMachine):
        def __init__(self):
            super().__init__()
            self.handles = []

        @rule(batch=st.lists(shapes, min_size=1, max_size=4))
        def arrive(self, batch):
            handles = cramped.submit_all(*zip(*(request(*shape) for shape in batch), strict=True))
            self.handles += zip(handles, batch, strict=True)

        @rule(steps=st.integers(1, 12))
        def run(self, steps):
            step(steps)

        @precondition(lambda self: self.handles)
        @rule(which=st.integers(0, 9))
        def cancel(self, which):
            self.handles.pop(which % len(self.handles))[0].cancel()

        @rule()
        def update_weights(self):
            cramped.update_weights(target_of(cramped))

        def teardown(self):
            while core_of(cramped).has_work:
                step()
            for handle, shape in self.handles:
                pieces = (update.text for update in handle if update.index == 0)
                assert "".join(pieces) == handle.result().outputs[0].text
                assert_as_alone(handle.result(), shape)

    cramped.warmup()  # or how soon an arrival starts would depend on the compiler's speed
    before = cramped.stats
    with stepped_by_hand(cramped) as step:
        run_state_machine_as_test(
            Traffic, settings=settings(max_examples=8, stateful_step_count=10)
        )
    assert_idle(cramped)
    assert cramped.stats.preemptions >= before.preemptions + 5
    assert cramped.stats.cached_tokens >= before.cached_tokens + 4 * 64
    assert cramped.stats.compilations == before.compilations


def test_a_request_is_preempted_with_a_token_in_flight(cramped, assert_as_alone):
    shapes, before = [(60, 30, kind) for kind in (0, 1, 1, 2)], cramped.stats
    results = generate(cramped, shapes)
    for result, shape in zip(results, shapes, strict=True):
        assert_as_alone(result, shape)
    assert cramped.stats.preemptions > before.preemptions
    assert cramped.stats.prompt_tokens - before.prompt_tokens == 240
    tokens = sum(len(result.outputs[0].token_ids) for result in results)
    assert cramped.stats.generated_tokens - before.generated_tokens == tokens


def test_the_batch_shrinks_as_requests_finish(cramped, assert_as_alone):
    smallest, llm = 1, cramped
    if jax.default_backend() != "cpu":
        smallest, llm = 8, LLM(TINY_LLAMA, tokenizer=cramped._tokenizer.checkpoint.folder)
    *_, last = generate(llm, [(2, 2, 0)] * smallest + [(2, 30, 2)])
    assert llm.stats.batch_size == smallest
    assert_as_alone(last, (2, 30, 2))


class OnTheDevice:
    """An array that can be passed to a program, and that tells when the host reads it."""

    def __init__(self, array, on_read):
        self.array, self._on_read = array, on_read

    def __array__(self, *_, **__):
        self._on_read()
        return np.asarray(self.array)

    def delete(self):
        self.array.delete()


def test_no_step_waits_for_the_tokens_of_the_one_before(tiny, monkeypatch):
    compiler, events, steps = core_of(tiny)._runner.compiler, [], itertools.count()

    def hiding_its_results(key, get=compiler.get):
        def call(*arrays):
            results = get(key)(*jax.tree.map(shown, arrays))
            if key.name not in ("draw", "decode_loop"):
                return results
            events.append(("launch", step := next(steps)))
            on_read = functools.partial(events.append, ("read", step))
            return jax.tree.map(lambda x: OnTheDevice(x, on_read), results)

        return call

    def shown(x):
        return x.array if isinstance(x, OnTheDevice) else x

    case = tiny_cases()[1]
    with monkeypatch.context() as patch:
        patch.setattr(compiler, "get", hiding_its_results)
        patch.setattr(jax, "block_until_ready", lambda _: events.append("wait"))
        (result,) = tiny.generate(case["prompt_token_ids"], SamplingParams(temperature=0))
    tiny.release_cache()
    assert result.outputs[0].token_ids == case["token_ids"]
    last = next(steps) - 1
    assert last > 1
    overlapped = [event for n in range(last) for event in (("launch", n + 1), ("read", n))]
    assert events == [("launch", 0), *overlapped, ("read", last)]


def test_nothing_compiles_after_a_warm_up(compilations):
    rows, tokens = (20, 512) if ON_HOPPER else (4, 128)
    llm = LLM(
        TINY_LLAMA,
        max_num_seqs=rows,
        max_num_batched_tokens=tokens,
        kv_cache_bytes=(rows + 1) * TINY_PAGE_BYTES,
    )
    compilations.clear()
    llm.warmup()
    assert llm.stats.compilations == len(compilations) > 0
    before = llm.stats
    compilations.clear()
    llm.warmup()
    for batch in (1, 3, 4, 25):
        generate(llm, [((1, 60, 127, 170, 9)[i % 5], 3 + 4 * i % 70, i % 3) for i in range(batch)])
    llm.generate([1, 2], SamplingParams(temperature=1, top_p=1, n=2, logprobs=0))
    llm.score([1, 2], [[3], [4, 5]])
    llm.generate([1], SamplingParams(temperature=0.5, logprobs=20, logprobs_mode="processed"))
    assert llm.stats.preemptions > 0
    assert (compilations, llm.stats.compilations) == ([], before.compilations)


@pytest.mark.slow
def test_rows_widen_for_a_long_sequence_and_narrow_after_it(monkeypatch, tiny):
    monkeypatch.setattr(capacity, "_USUAL_LEN", 64)
    llm = LLM(TINY_LLAMA, max_num_seqs=1, max_num_batched_tokens=64)
    widths = []
    for length, max_tokens in ((2, 9), (55, 20), (2, 9), (170, 3)):
        prompt, params = request(length, max_tokens, 1)
        (actual,), (expected,) = (e.generate(prompt, params)[0].outputs for e in (llm, tiny))
        assert actual.token_ids == expected.token_ids
        widths.append(core_of(llm)._runner._batch.state.token_ids.shape[1])
    assert widths == [64, 256, 64, 256]


def test_a_warm_up_leaves_a_running_request_as_it_was(cramped, assert_as_alone):
    with stepped_by_hand(cramped) as step:
        handle = cramped.submit(*request(2, 30, 2))
        step(3)
        cramped.warmup()
    assert_as_alone(handle.result(), (2, 30, 2))


def test_ctrl_c_in_a_progress_bar_holds_up_no_other_thread(cramped):
    bar = Bar(file=io.StringIO(), leave=False)
    with (
        mock.patch.object(bar, "display", side_effect=KeyboardInterrupt),
        pytest.raises(KeyboardInterrupt),
    ):
        bar.refresh()
    bar.close()
    other = threading.Thread(target=generate, args=(cramped, [(1, 2, 3)]), daemon=True)
    with tqdm.get_lock():  # as an interrupt can leave it
        other.start()
        other.join(120)
        assert not other.is_alive()
