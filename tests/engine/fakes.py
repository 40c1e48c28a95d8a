"""Stand-ins that let the host's logic be tested without compiling anything."""

import contextlib
import threading
import zlib
from unittest import mock

import numpy as np

from jax_infer import LLM, FinishReason
from jax_infer.engine import llm as llm_module
from jax_infer.engine.runner.model_runner import LaunchedStep
from jax_infer.engine.runner.step import StepResults
from tests.byte_tokenizer import ids
from tests.support import TINY_LLAMA

LETTERS = ids("abc")


def fake_tokens(prompt, seed, count, allowed=LETTERS):
    """What the fake model writes. Each token depends on the seed and on all that came before."""
    history = list(prompt)
    for _ in range(count):
        history.append(allowed[zlib.crc32(repr((seed, history)).encode()) % len(allowed)])
    return history[len(prompt) :]


class FakeRunner:
    """Keeps each row's history as the device does, so a wrong plan gives wrong tokens."""

    def __init__(self, weights, info, devices, implementations, capacity, row_format):
        self.weights, self.devices, self.row_format = weights, devices, row_format
        self.before_launch = lambda plan: None
        self.release()

    def release(self):
        self.rows = {}

    def warmup_tasks(self):
        return []

    def launch(self, plan):
        self.before_launch(plan)
        if self.weights.arrays[0].is_deleted():
            raise RuntimeError("Array has been deleted")
        self.rows |= {new: self.rows[old] for old, new in plan.moves.items()}
        self.rows |= {sequence.row: (sequence, []) for sequence in plan.started}
        for sequence, row, start, stop in plan.chunks:
            self.rows[row][1].extend(sequence.tokens(start, stop).tolist())
        table = np.zeros((plan.size, 4), np.int32)
        for row in plan.rows:
            sequence, history = self.rows[row]
            params = sequence.row_params
            (token,) = fake_tokens(history, params.seed, 1, params.allowed_token_ids or LETTERS)
            history.append(token)
            reason = FinishReason.LENGTH * (len(history) == sequence.max_length)
            reason = FinishReason.STOP if token in (params.stop_token_ids or ()) else reason
            table[row, :3] = token, reason, len(history)
        return LaunchedStep(plan, table, None)

    def read(self, launched):
        return StepResults.unpack(launched.results)


def fake_llm(**options):
    with mock.patch.object(llm_module, "ModelRunner", FakeRunner):
        return LLM(TINY_LLAMA, **options)


@contextlib.contextmanager
def stepped_by_hand(llm):
    """Keeps the engine's thread away. Messages are handled at once, and `step(n)` runs n steps."""

    def step(count=1):
        for _ in range(count):
            core.step()

    def read_inbox():
        while core._inbox:
            core._handle_next_message()

    core = llm._core
    with core._thread_is_running, mock.patch.object(core, "_wake", read_inbox):
        yield step
    core.resume(lambda: True)


@contextlib.contextmanager
def held_after(llm, steps):
    """Lets a fake runner launch so many steps, and holds its thread in the next until the end."""
    launched, reached, release = [], threading.Event(), threading.Event()

    def before_launch(plan):
        if len(launched) == steps:
            reached.set()
            release.wait()
        launched.append(plan)

    with mock.patch.object(llm._core._runner, "before_launch", before_launch):
        try:
            yield reached
        finally:
            release.set()


def assert_idle(llm):
    """Once the engine's thread has ended, nothing is held."""
    for thread in threading.enumerate():
        if thread.name == "jax_infer engine" and thread.is_alive():
            thread.join(60)
    scheduler, stats = llm._core._scheduler, llm.stats
    assert not any([scheduler.running, scheduler.waiting, llm._core.has_work])
    assert len(scheduler.free_pages) == llm._core._capacity.num_pages
    assert (stats.running, stats.waiting, stats.used_pages) == (0, 0, 0)
