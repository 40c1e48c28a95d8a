"""What passes between host and device lives long enough. Needs no GPU."""

import functools
import weakref
from unittest import mock

import pytest

from jax_infer import SamplingParams
from jax_infer.engine.runner.model_runner import ModelRunner
from jax_infer.engine.runner.pinned import PinnedArrays
from tests.byte_tokenizer import ids
from tests.engine.fakes import assert_idle, stepped_by_hand
from tests.support import core_of

LETTERS = SamplingParams(seed=1, max_tokens=8, allowed_token_ids=ids("abc"))


@pytest.fixture
def unread(cramped, monkeypatch):
    """Weak references to the inputs and results that the device may still be using."""
    runner, read = core_of(cramped)._runner, ModelRunner.read
    stage, draw, references = runner._programs.stage, runner._batch.draw, []

    def staging(packed):
        references.append(weakref.ref(staged := stage(packed)))
        return staged

    def drawing(*arguments):
        references.append(weakref.ref(results := draw(*arguments)))
        return results

    def reading(runner, launched):
        arrays = [reference() for reference in references]
        assert not any(array is None for array in arrays)
        del references[: 1 + [array is launched.results for array in arrays].index(True)]
        return read(runner, launched)

    def waiting(release_all=runner._batch._pinned.release_all):
        assert not any(reference() is None for reference in references)
        references.clear()
        release_all()

    monkeypatch.setattr(runner._batch._pinned, "release_all", waiting)
    monkeypatch.setattr(runner._programs, "stage", staging)
    monkeypatch.setattr(runner._batch, "draw", drawing)
    monkeypatch.setattr(ModelRunner, "read", reading)
    return references


def by_cancelling(llm):
    with stepped_by_hand(llm) as step:
        handle = llm.submit("x", LETTERS)
        step(2)
        handle.cancel()


def by_a_stop_token(llm):
    llm.generate("x", SamplingParams(allowed_token_ids=[7], stop_token_ids=[7]))


def by_new_weights(llm):
    """The update reads the step in flight, so it is the one after that which is discarded."""
    weights = core_of(llm)._runner.weights
    with stepped_by_hand(llm) as step:
        handle = llm.submit("x", LETTERS)
        step(2)
        llm.update_weights(weights.model())
        step()
        handle.cancel()


def test_a_step_that_fails_is_waited_for_before_its_input_is_freed(cramped, unread):
    with (
        mock.patch.object(core_of(cramped)._runner._batch, "draw", side_effect=KeyError),
        pytest.raises(KeyError),
    ):
        cramped.generate("x", LETTERS)
    assert not unread  # which `release_all` has checked and cleared


@pytest.mark.parametrize("discard", [by_cancelling, by_a_stop_token, by_new_weights])
def test_a_step_that_is_never_read_keeps_its_arrays_until_the_device_is_past_it(
    cramped, unread, discard
):
    discard(cramped)
    left = list(unread)
    assert left
    assert all(reference() is not None for reference in left)
    cramped.generate("x", LETTERS)
    assert_idle(cramped)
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
