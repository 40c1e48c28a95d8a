"""What passes between host and device lives long enough, and is checked. Needs no GPU."""

import _thread
import contextlib
import functools
import operator
import signal
import weakref
from unittest import mock

import pytest

from jax_infer import SamplingParams
from jax_infer.engine.runner.model_runner import ModelRunner
from jax_infer.engine.runner.pinned import PinnedArrays
from jax_infer.engine.scheduler import Scheduler
from tests.byte_tokenizer import ids

LETTERS = SamplingParams(seed=1, max_tokens=8, allowed_token_ids=ids("abc"))


@pytest.fixture
def unread(cramped, monkeypatch):
    """Weak references to the inputs and results that the device may still be using."""
    programs, read = cramped._loop._runner._programs, ModelRunner.read
    stage, draw, references = programs.stage, programs.draw, []

    def staging(packed):
        references.append(weakref.ref(staged := stage(packed)))
        return staged

    def drawing(*arguments):
        references.append(weakref.ref((outputs := draw(*arguments))[-1]))
        return outputs

    def reading(runner, launched):
        arrays = [reference() for reference in references]
        assert not any(array is None for array in arrays)
        del references[: 1 + [array is launched.results for array in arrays].index(True)]
        return read(runner, launched)

    def waiting(release_all=programs.pinned.release_all):
        assert not any(reference() is None for reference in references)
        references.clear()
        release_all()

    monkeypatch.setattr(programs.pinned, "release_all", waiting)
    monkeypatch.setattr(programs, "stage", staging)
    monkeypatch.setattr(programs, "draw", drawing)
    monkeypatch.setattr(ModelRunner, "read", reading)
    return references


def by_cancelling(llm):
    with llm.stream("x", LETTERS) as stream:
        next(stream)


def by_a_stop_token(llm):
    llm.generate("x", SamplingParams(allowed_token_ids=[7], stop_token_ids=[7]))


def by_new_weights(llm):
    weights = llm._loop._runner.weights
    with llm.stream("x", LETTERS) as stream:
        next(stream)
        llm.update_weights(weights.model(weights.arrays))


def by_an_exception_before_the_draw(llm):
    with mock.patch.object(ModelRunner, "_draw", side_effect=KeyError), pytest.raises(KeyError):
        llm.generate("x", LETTERS)


@pytest.mark.parametrize(
    "discard", [by_cancelling, by_a_stop_token, by_new_weights, by_an_exception_before_the_draw]
)
def test_a_step_that_is_never_read_keeps_its_arrays_until_the_device_is_past_it(
    cramped, unread, discard
):
    discard(cramped)
    left = list(unread)
    assert left
    assert all(reference() is not None for reference in left)
    cramped.generate("x", LETTERS)
    assert not unread
    assert all(reference() is None for reference in left)


class Queued:
    """An array whose program is still to run, and which records what happens to it."""

    def __init__(self, events):
        self.block_until_ready = functools.partial(events.append, "ready")
        weakref.finalize(self, events.append, "freed")

    def is_deleted(self):
        return False


@pytest.mark.parametrize("how", ["released", "dropped"])
def test_letting_go_of_everything_waits_for_the_device(how):
    events, pinned = [], PinnedArrays()
    pinned.call(lambda _: (Queued(events),), Queued(events))
    assert not events
    if how == "released":
        pinned.release_all()
    else:
        del pinned
    assert events == ["ready", "ready", "freed", "freed"]


def test_ctrl_c_during_a_dispatch_does_not_lose_its_outputs():
    """Like a jitted call, this one is written in C, so Python sees the signal once it returns."""
    events, pinned = [], PinnedArrays()
    steps = [functools.partial(Queued, events), _thread.interrupt_main]
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            pinned.call(next, map(tuple, [map(operator.call, steps)]), None)
    finally:
        signal.signal(signal.SIGINT, previous)
    assert not events


def losing_a_draw(out):
    out.token_ids[0], out.seq_lens[0] = -1, out.seq_lens[0] - 1


def drawing_twice(out):
    out.seq_lens[0] += 1


def ending_early(out):
    out.finish_reason[0] = 2


def never_ending(out):
    out.finish_reason[0] = 0


@contextlib.contextmanager
def device_that(fault):
    read = ModelRunner.read

    def faulty(runner, launched):
        fault(out := read(runner, launched))
        return out

    with mock.patch.object(ModelRunner, "read", faulty):
        yield


@pytest.mark.parametrize("fault", [losing_a_draw, drawing_twice, ending_early, never_ending])
def test_a_request_fails_if_host_and_device_disagree(cramped, fault):
    expected = cramped.generate("x", LETTERS)
    with device_that(fault):
        with pytest.raises(RuntimeError, match="the host and the device disagree"):
            cramped.generate(["x"] * 6, LETTERS)
        with pytest.raises(RuntimeError, match="the host and the device disagree"):
            list(cramped.stream("x", LETTERS))
    assert (cramped.stats.running, cramped.stats.waiting, cramped.stats.used_pages) == (0, 0, 0)
    assert cramped.generate("x", LETTERS) == expected


def test_a_disagreement_fails_every_request_that_shared_the_step(cramped):
    next(stream := cramped.stream("y", LETTERS))
    with device_that(drawing_twice), pytest.raises(RuntimeError):
        cramped.generate("x", LETTERS)
    with pytest.raises(RuntimeError, match="disagree"):
        list(stream)


def test_a_request_that_the_scheduler_has_lost_fails_and_nothing_spins(cramped):
    with (
        mock.patch.object(Scheduler, "add"),
        pytest.raises(RuntimeError, match="nothing is scheduled"),
    ):
        cramped.generate("x", LETTERS)
