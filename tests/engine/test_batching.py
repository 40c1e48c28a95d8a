"""Requests come, go, wait and are preempted, and none of it changes what they write."""

import concurrent.futures
import functools
import gc
import io
import itertools
import linecache
import sys
import threading
import tracemalloc
from unittest import mock

import chex
import jax
import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, precondition, rule, run_state_machine_as_test
from tqdm import tqdm

from jax_infer import LLM, SamplingParams
from jax_infer.engine import loop
from jax_infer.engine.runner import model_runner as runner
from jax_infer.engine.runner.step import StepResults
from jax_infer.progress import Bar
from tests.support import ON_HOPPER, ROOT, TINY_LLAMA, TINY_PAGE_BYTES, chosen_logprobs, tiny_cases

SETTINGS = [
    {"temperature": 0},
    {"temperature": 0, "presence_penalty": 1, "frequency_penalty": 0.5, "logprobs": 2},
    {"seed": 1, "top_k": 20, "top_p": 0.9, "repetition_penalty": 1.3, "prompt_logprobs": 1},
    {"seed": 2, "stop": ["e", "t"], "min_tokens": 1, "logit_bias": {7: 3}},
    {"seed": 3, "allowed_token_ids": range(40), "bad_words": [[5, 6]], "stop_token_ids": [9]},
]


def request(length, max_tokens, kind):
    prompt = np.random.default_rng(length).integers(0, 256, length).tolist()
    return prompt, SamplingParams(max_tokens=max_tokens, **SETTINGS[kind])


def generate(llm, shapes):
    return llm.generate(*zip(*(request(*shape) for shape in shapes), strict=True))


@pytest.fixture(scope="module")
def assert_as_alone(cramped):
    """Compares with an engine that has room, and that reads each prompt in one step."""
    roomy = LLM(TINY_LLAMA, tokenizer=cramped._tokenizer.checkpoint.folder, max_num_seqs=1)
    alone = functools.cache(lambda shape: roomy.generate(*request(*shape))[0])

    def check(result, shape):
        (actual,), (expected,) = result.outputs, alone(shape).outputs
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


def assert_idle(llm):
    assert (llm.stats.running, llm.stats.waiting, llm.stats.used_pages) == (0, 0, 0)


def test_any_traffic_leaves_each_output_as_it_is_alone(cramped, assert_as_alone):
    lengths = st.sampled_from([60, 1, 63, 2, 64, 65, 49, 120, 127, 170])
    shapes = st.tuples(lengths, st.sampled_from([30, 1, 2, 9, 75]), st.integers(0, 4))

    class Traffic(RuleBasedStateMachine):
        def __init__(self):
            super().__init__()
            self.streams = []

        @rule(shape=shapes)
        def arrive(self, shape):
            stream = cramped.stream(*request(*shape))
            self.streams.append((stream, [next(stream, "")], shape))

        @precondition(lambda self: self.streams)
        @rule(which=st.integers(0, 9), pieces=st.integers(1, 12))
        def read(self, which, pieces):
            stream, text, _ = self.streams[which % len(self.streams)]
            text += [next(stream, "") for _ in range(pieces)]

        @precondition(lambda self: self.streams)
        @rule(which=st.integers(0, 9))
        def cancel(self, which):
            self.streams.pop(which % len(self.streams))[0].close()

        @rule(batch=st.lists(shapes, min_size=1, max_size=6))
        def call(self, batch):
            for result, shape in zip(generate(cramped, batch), batch, strict=True):
                assert_as_alone(result, shape)

        def teardown(self):
            for stream, text, shape in self.streams:
                assert "".join([*text, *stream]) == stream.result.outputs[0].text
                assert_as_alone(stream.result, shape)
            assert_idle(cramped)

    before = cramped.stats.preemptions
    run_state_machine_as_test(Traffic, settings=settings(max_examples=15, stateful_step_count=12))
    assert cramped.stats.preemptions >= before + 10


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
        smallest, llm = 4, LLM(TINY_LLAMA, tokenizer=cramped._tokenizer.checkpoint.folder)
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
    programs, events, steps = tiny._loop._runner._programs, [], itertools.count()

    def hiding_its_results(program, is_draw):
        def call(*arrays, **options):
            results = program(*jax.tree.map(shown, arrays), **options)
            if not is_draw:
                return results
            events.append(("launch", step := next(steps)))
            on_read = functools.partial(events.append, ("read", step))
            return jax.tree.map(lambda x: OnTheDevice(x, on_read), results)

        return call

    def shown(x):
        return x.array if isinstance(x, OnTheDevice) else x

    case = tiny_cases()[1]
    with monkeypatch.context() as patch:
        for name in ("forward", "draw", "insert", "permute"):
            patch.setattr(
                programs, name, hiding_its_results(getattr(programs, name), name == "draw")
            )
        patch.setattr(jax, "block_until_ready", lambda _: events.append("wait"))
        (result,) = tiny.generate(case["prompt_token_ids"], SamplingParams(temperature=0))
    tiny._loop._runner.reset()
    assert result.outputs[0].token_ids == case["token_ids"]
    overlapped = [event for n in range(15) for event in (("launch", n + 1), ("read", n))]
    assert events == [("launch", 0), *overlapped, ("read", 15)]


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
    llm.generate([1], SamplingParams(temperature=1, top_p=1, n=2, logprobs=0))
    llm.generate([1], SamplingParams(temperature=0.5, logprobs=20, logprobs_mode="processed"))
    assert llm.stats.preemptions > 0
    assert (compilations, llm.stats.compilations) == ([], before.compilations)


def test_a_warm_up_leaves_an_open_stream_as_it_was(cramped, assert_as_alone):
    stream = cramped.stream(*request(2, 30, 2))
    next(stream)
    cramped.warmup()
    list(stream)
    assert_as_alone(stream.result, (2, 30, 2))


def interrupted_at(line, work):
    """Whether `work` ran so many of the engine's lines, and so got a KeyboardInterrupt there."""
    lines, engine = itertools.count(), str(ROOT / "jax_infer" / "engine")

    def on_line(frame, event, _):
        # Python looks for signals at calls and in loops, never between a block and its `__exit__`.
        source = linecache.getline(frame.f_code.co_filename, frame.f_lineno).strip()
        if event == "line" and not source.startswith("with ") and next(lines) == line:
            raise KeyboardInterrupt
        return on_line

    sys.settrace(lambda frame, *_: on_line if frame.f_code.co_filename.startswith(engine) else None)
    try:
        work()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(None)
    return False


def test_ctrl_c_at_any_line_harms_neither_an_open_stream_nor_the_next_call(
    cramped, assert_as_alone
):
    work, shape = functools.partial(generate, cramped, [(49, 2, 2), (1, 2, 3)]), (60, 9, 1)
    work()  # so that nothing is left to compile
    for line in itertools.count(step=11):
        stream = cramped.stream(*request(*shape))
        text = next(stream)
        was_interrupted = interrupted_at(line, work)
        assert "".join([text, *stream]) == stream.result.outputs[0].text
        assert_as_alone(stream.result, shape)
        assert_idle(cramped)
        if not was_interrupted:
            break
    assert line > 500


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


def test_ctrl_c_in_a_compilation_costs_only_that_one():
    llm, params, lowered = LLM(TINY_LLAMA, max_num_seqs=1), SamplingParams(seed=1), []

    def interrupt_the_decode_step(event, _, fun_name="", **__):
        if "jaxpr_to_mlir" in event and "forward" in fun_name:
            lowered.append(fun_name)
            if len(lowered) == 2:
                raise KeyboardInterrupt

    jax.monitoring.register_event_duration_secs_listener(interrupt_the_decode_step)
    try:
        with pytest.raises(KeyboardInterrupt):
            llm.generate([1, 2], params)
    finally:
        jax.monitoring.unregister_event_duration_listener(interrupt_the_decode_step)
    before = llm.stats.compilations
    assert llm.generate([1, 2], params) == llm.generate([1, 2], params)
    assert llm.stats.compilations == before + 1


def test_a_refused_call_changes_nothing():
    params = SamplingParams(max_tokens=4)
    refusing, other = (LLM(TINY_LLAMA, seed=5, max_num_seqs=1) for _ in range(2))
    with pytest.raises(ValueError, match="prompt 1 is too long"):
        refusing.generate([[1], [1] * 256], params)
    assert refusing.generate([1], params) == other.generate([1], params)
    assert refusing.stats.prompt_tokens == 1


def test_threads_share_the_batch(cramped, assert_as_alone, monkeypatch):
    launch, callers = runner.ModelRunner.launch, []

    def watched(self, step):
        callers.append(len({request.caller for request in step.drawing}))
        return launch(self, step)

    def call(shape):
        if shape[2] % 2:
            return generate(cramped, [shape])[0]
        list(stream := cramped.stream(*request(*shape)))
        return stream.result

    monkeypatch.setattr(runner.ModelRunner, "launch", watched)
    shapes = list(itertools.product((2, 60), (30, 75), range(5)))
    with concurrent.futures.ThreadPoolExecutor(6) as pool:
        results = list(pool.map(call, shapes))
    for result, shape in zip(results, shapes, strict=True):
        assert_as_alone(result, shape)
    assert max(callers) > 1
    assert_idle(cramped)


def test_the_hosts_work_and_memory_grow_linearly(monkeypatch):
    """The device is left out, and work is counted in calls, of Python's functions and of C's."""

    def read(_, launched):
        step = launched.step
        table, lengths = np.zeros((step.size, 4), np.int32), np.array(step.lengths) + 1
        table[step.rows, 1] = 2 * (lengths == [request.end for request in step.drawing])
        table[step.rows, 2] = lengths
        return StepResults.unpack(table)

    monkeypatch.setattr(
        loop.ModelRunner, "launch", lambda _, step: runner.Launched(step, None, None)
    )
    monkeypatch.setattr(loop.ModelRunner, "read", read)
    llm, costs = LLM(TINY_LLAMA), []
    for requests in (1000, 10_000):
        prompts, calls = [[1, 2, 3]] * requests, itertools.count()
        gc.collect()
        tracemalloc.start()
        sys.setprofile(lambda *_, calls=calls: next(calls))
        try:
            llm.generate(prompts, SamplingParams(max_tokens=2), progress=False)
        finally:
            sys.setprofile(None)
            gc.collect()
            costs.append((next(calls), *tracemalloc.get_traced_memory()))
            tracemalloc.stop()
    (few_calls, _, few_peak), (many_calls, kept, many_peak) = costs
    assert many_calls < 10.5 * few_calls
    assert many_peak < 11 * few_peak
    assert kept < 0.1 * many_peak
