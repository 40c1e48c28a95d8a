import gc
import itertools
import re
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from jax_infer import SamplingParams
from tests.byte_tokenizer import ids
from tests.engine.fakes import assert_idle, held_after

LONG = SamplingParams(seed=1, max_tokens=100, ignore_eos=True, allowed_token_ids=ids("abc"))


def test_pieces_are_whole_characters_that_add_up_to_the_text(cramped):
    bias = {token: 1000 - 50 * i for i, token in enumerate(ids("aé🙂b"))}
    params = SamplingParams(temperature=0, logit_bias=bias, repetition_penalty=1000, max_tokens=8)
    stream = cramped.stream("x", params)
    assert stream.result is None
    assert list(stream) == ["a", "é", "🙂", "b"]
    assert [stream.result] == cramped.generate("x", params)
    seconds = stream.result.outputs[0].token_seconds
    assert (len(seconds), seconds) == (8, sorted(seconds))


def test_no_part_of_a_stop_string_gets_out(cramped):
    params = SamplingParams(seed=1, max_tokens=100, allowed_token_ids=ids("abc"), stop="abc")
    text = "".join(stream := cramped.stream("x", params))
    assert stream.result.outputs[0].stop_reason == "abc"
    assert text == cramped.generate("x", params)[0].outputs[0].text


def test_a_conversation_goes_through_the_chat_template(cramped):
    messages = [{"role": "user", "content": "hi"}]
    list(stream := cramped.stream(messages, LONG))
    assert [stream.result] == cramped.chat(messages, LONG)


def by_break(stream):
    for _ in stream:
        break


def by_exception(stream):
    with pytest.raises(ZeroDivisionError):  # noqa: PT012
        for _ in stream:
            raise ZeroDivisionError


def by_close(stream):
    for _ in stream:
        stream.close()


def by_slice(stream):
    list(itertools.islice(stream, 1))


def by_with(stream):
    with stream:
        next(stream)


@pytest.mark.parametrize("leave", [by_break, by_exception, by_close, by_slice, by_with])
def test_leaving_frees_the_request_though_the_stream_is_still_held(fake, leave):
    before = fake.stats.steps
    with held_after(fake, 2):
        leave(stream := fake.stream("x", LONG))
        assert (fake.stats.running, fake.stats.used_pages) == (0, 0)
    assert_idle(fake)
    assert stream.result is None
    with pytest.raises(ValueError, match="this stream was cancelled"):
        list(stream)
    assert fake.stats.steps - before <= 3


def test_another_thread_can_close_a_stream_that_is_being_waited_for(fake):
    with held_after(fake, 2), ThreadPoolExecutor(1) as pool:
        next(stream := fake.stream("x", LONG))
        waiting = pool.submit(next, stream)
        while not stream._handle._events.has_waiter:
            time.sleep(0.001)
        stream.close()
        with pytest.raises(ValueError, match="this stream was cancelled"):
            waiting.result()
    assert_idle(fake)


def test_dropping_a_stream_frees_its_request(fake):
    gc.disable()
    try:
        with held_after(fake, 2):
            next(stream := fake.stream("x", LONG))
            assert (fake.stats.running, fake.stats.used_pages) == (1, 1)
            del stream
            assert (fake.stats.running, fake.stats.used_pages) == (0, 0)
    finally:
        gc.enable()
    assert_idle(fake)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("x", SamplingParams(n=2)), "n must be 1 for a stream"),
        (("x", [LONG]), "params must be a SamplingParams"),
        (("x" * 300,), "the prompt is too long"),
        ((["x", "y"],), "prompt must be one text, list of token ids or conversation"),
    ],
)
def test_a_bad_request_is_refused_before_the_loop(cramped, arguments, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        cramped.stream(*arguments)


def test_a_stream_needs_a_tokenizer(tiny):
    with pytest.raises(ValueError, match="a stream of text needs one"):
        tiny.stream([1])
