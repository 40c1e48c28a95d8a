"""Stand-ins that let the host's logic be tested without compiling anything."""

import contextlib
import functools
import threading
import types
import weakref
import zlib
from unittest import mock

import numpy as np

from jax_infer import LLM, FinishReason
from jax_infer.engine import replicas
from jax_infer.engine.cache import capacity
from jax_infer.engine.runner.masks import MaskInputs
from jax_infer.engine.runner.model_runner import LaunchedStep, PausedStep
from jax_infer.engine.runner.step import StepResults
from jax_infer.engine.speculative.planner import RoundPlan
from jax_infer.engine.speculative.round import PositionResults
from tests.byte_tokenizer import ids
from tests.support import TINY, core_of

LETTERS = ids("abc")


def fake_tokens(prompt, seed, count, allowed=LETTERS):
    """What the fake model writes. Each token depends on the seed and on all that came before."""
    history = list(prompt)
    for _ in range(count):
        history.append(allowed[zlib.crc32(repr((seed, history)).encode()) % len(allowed)])
    return history[len(prompt) :]


class Pages(list):
    """A row's pages, with those of its layers that have a sliding window."""

    def __init__(self, sequence):
        super().__init__(sequence.pages)
        self.in_window = list(sequence.window_pages)


class FakeRunner:
    """Keeps tokens in pages and state slots, as the device keeps what a model makes of them.

    A row's history is read back from there, so a wrong plan gives wrong tokens, or fails. So is a
    draft's. It guesses right wherever `guesses_right(history)` says so.
    """

    def __init__(self, weights, info, devices, implementations, capacity, row_format, cache_folder):
        self.weights, self.devices, self.row_format = weights, devices, row_format
        self.capacity, self.before_launch = capacity, lambda plan: None
        self.compiler = types.SimpleNamespace(compilations=0, seconds=0.0)
        self.prepare_step = self.prepare_loop = self.prepare_round = lambda *_: True
        self.guesses_right = lambda history: zlib.crc32(repr(history).encode()) % 5
        self.release()

    def release(self):
        self.rows, self.places, self.last_tokens, self.pages, self.states = {}, {}, {}, {}, {}
        self.histories, self.window_pages = {}, {}
        self.finished = weakref.WeakSet()
        self.cached_by = self.weights.arrays

    def wait(self):
        pass

    def warm_up(self, longest, is_cancelled, *, progress, grammars):
        pass

    def launch(self, plan, *, may_substitute):
        self.before_launch(plan)
        if self.weights.arrays[0].is_deleted():
            raise RuntimeError("Array has been deleted")
        if self.cached_by is not self.weights.arrays:  # nothing of other weights may be read
            self.release()
        for by_row in (self.rows, self.last_tokens, self.histories):
            by_row |= {new: by_row.get(old) for old, new in plan.moves.items()}
        self.rows |= {sequence.row: sequence for sequence in plan.started}
        self.histories |= {s.row: s.tokens(0, s.num_known).tolist() for s in plan.started}
        self.finished -= set(plan.started)
        self.places |= {s.row: (Pages(s), s.state_slot) for s in plan.changed}
        for blocks, pairs in ((self.pages, plan.copies.pages), (self.states, plan.copies.states)):
            blocks |= {destination: list(blocks[source]) for source, destination in pairs}
            blocks |= {~new: list(blocks.get(~old, [None] * 64)) for old, new in pairs}
        self.window_pages |= {
            new: list(self.window_pages[old]) for old, new in plan.copies.window_pages
        }
        rows = [sequence.row for sequence in plan.drawing]  # which they may lose during a pause
        if isinstance(plan, RoundPlan):
            starts = self._catch_up(plan)
            resume = lambda: LaunchedStep(plan, self._round(plan, rows, starts), None)  # noqa: E731
        else:
            resume = functools.partial(self._steps, plan, *self._inputs(plan))
        return PausedStep(resume) if plan.has_grammars else resume()

    def _inputs(self, plan):
        decodes = zip(plan.rows, plan.lengths, strict=True)
        inputs = {row: (length - 1, [self.last_tokens.get(row)]) for row, length in decodes}
        inputs |= {s.row: (a, s.tokens(a, b).tolist()) for s, a, b in plan.chunks}
        assert sum(len(new) for _, new in inputs.values()) <= self.capacity.max_num_batched_tokens
        lengths = dict(zip(plan.rows, plan.lengths, strict=True))
        # The host may not know yet that these have stopped. A single step feeds them a wrong token.
        for row in [row for row in lengths if self.rows[row] in self.finished]:
            del lengths[row]
            start, _ = inputs.pop(row)
            if plan.steps == 1:
                self._write(*self.places[row], start, [None])
        return inputs, lengths

    def _steps(self, plan, inputs, lengths):
        tables, matchers = [], {row: self.rows[row].matcher for row in lengths}
        for _ in range(plan.steps):
            for row, (start, tokens) in inputs.items():
                assert start + len(tokens) <= plan.longest
                self._write(*self.places[row], start, tokens)
            tables.append(table := self._draw(plan.size, lengths, matchers))
            lengths = {row: n + 1 for row, n in lengths.items() if not table[row, 1]}
            inputs = {row: (n - 1, [self.last_tokens[row]]) for row, n in lengths.items()}
        return LaunchedStep(plan, tables, None)

    def _catch_up(self, plan):
        """A draft's page or slot n is kept under ~n."""
        limits = self.capacity.draft_limits
        for chunks in plan.catch_ups:
            assert (
                sum(stop - start for _, start, stop in chunks) <= limits.catch_up_tokens.sizes[-1]
            )
            for sequence, start, stop in chunks:
                self._draft_reads(sequence.row, start, stop)
        return [sequence.num_draft_computed for sequence in plan.drawing]

    def _round(self, plan, rows, starts):
        limits = self.capacity.draft_limits
        tables = np.full((plan.steps, plan.size, 5), -1, np.int32)
        for index, (sequence, row, start) in enumerate(
            zip(plan.drawing, rows, starts, strict=True)
        ):
            if sequence in self.finished:
                continue
            history, places, matcher = self.histories[row], self.places[row], sequence.matcher
            stop, is_drafting = len(history) - limits.shift, True
            if limits.draft_time and (is_drafting := stop <= limits.max_positions):
                assert 0 < stop - start <= plan.steps
                self._draft_reads(row, start, stop)
            # Rejected drafts are written too, so their slots have to be the row's own.
            end = min(len(history) + plan.steps, sequence.max_length)
            assert end <= plan.longest
            self._write(places[0], None, len(history) - 1, [None] * (end - len(history)))
            for position in range(plan.steps):
                self._write(*places, len(history) - 1, history[-1:])
                token, reason, *rest = self._draw(row + 1, {row: len(history)}, {row: matcher})[row]
                matcher = matcher and matcher.after(token)
                draft = token + (not self.guesses_right(history))
                draft = draft if is_drafting and position < plan.shape.num_drafts else -1
                tables[position, index] = token, reason, *rest, draft
                if reason or draft != token:
                    break
        return tables

    def _draft_reads(self, row, start, stop):
        (pages, slot), history = self.places[row], self.histories[row]
        tokens = (history + [None] * stop)[start:stop]
        draft = self.capacity.draft_limits.draft_time
        assert stop <= self.capacity.draft_limits.max_positions
        pages, slot = [~page for page in pages], ~slot if draft.state_bytes else None
        self._write(pages, slot, start, tokens)
        if self.rows[row] not in self.finished:
            assert not draft.page_bytes or self._paged(pages, stop) == history[:stop]
            assert slot is None or self.states[slot] == history[:stop]

    def _draw(self, size, lengths, matchers):
        table = np.full((size, 4), -1, np.int32)
        for row, length in lengths.items():
            sequence, history = self.rows[row], self._history(*self.places[row], length)
            params, stops = sequence.row_params, {*(sequence.row_params.stop_token_ids or ())}
            allowed = params.allowed_token_ids or LETTERS
            if matchers[row]:
                allowed, stops = (
                    self._allowed(matchers[row]),
                    {*stops, *self.row_format.eos_token_ids},
                )
            if not allowed:
                table[row, 1] = FinishReason.ERROR
                self.finished.add(sequence)
                continue
            (token,) = fake_tokens(history, params.seed, 1, allowed)
            reason = FinishReason.LENGTH * (len(history) + 1 == sequence.max_length)
            reason = FinishReason.STOP if token in stops else reason
            self.last_tokens[row], table[row] = token, (token, reason, len(history) + 1, 0)
            self.histories[row].append(token)
            self.finished |= {sequence} if reason else set()
        return table

    def _allowed(self, matcher):
        packed = MaskInputs.pack({0: matcher}, 1, self.row_format.mask_words, unused=1)
        bits = np.unpackbits(MaskInputs.unpack(packed, 1).masks.view(np.uint8), bitorder="little")
        return np.flatnonzero(bits).tolist()

    def _write(self, pages, slot, start, tokens):
        for position, token in enumerate(tokens if self.capacity.num_pages else (), start):
            self.pages.setdefault(pages[position // 64], [None] * 64)[position % 64] = token
        if self.capacity.windows and isinstance(pages, Pages):
            self._write_in_window(pages, start, tokens)
        if self.capacity.num_state_slots and slot is not None:
            self.states[slot] = (self.states[slot] if start else []) + tokens

    def _write_in_window(self, pages, start, tokens):
        def page_of(position):
            assert pages.in_window[position // 64] >= 0
            return self.window_pages.setdefault(pages.in_window[position // 64], [None] * 64)

        for position, token in enumerate(tokens, start):
            page_of(position)[position % 64] = token
        seen = range(max(start - self.capacity.windows.window + 1, 0), start + len(tokens))
        assert [page_of(i)[i % 64] for i in seen] == self._paged(pages, seen.stop)[seen.start :]

    def _history(self, pages, slot, length):
        if not self.capacity.num_pages:
            return self.states[slot]
        history = self._paged(pages, length)
        assert not self.capacity.num_state_slots or history == self.states[slot]
        return history

    def _paged(self, pages, length):
        return [token for page in pages for token in self.pages.get(page, [None] * 64)][:length]

    def read(self, launched):
        return list(map(StepResults.unpack, launched.results))

    def read_round(self, launched):
        return list(map(PositionResults.unpack, launched.results))


def looping(loops=True):
    """Makes an `LLM` launch 8 decode steps at a time, as on a GPU."""
    return mock.patch.object(capacity, "_can_loop", return_value=loops)


def fake_llm(name="llama", *, loops=False, **options):
    """In float32 on a GPU too, where a 16-bit checkpoint would otherwise get twice the pages."""
    options.setdefault("dtype", "float32")
    with mock.patch.object(replicas, "ModelRunner", FakeRunner), looping(loops):
        return LLM(TINY / name if isinstance(name, str) else name, **options)


@contextlib.contextmanager
def stepped_by_hand(llm):
    """Keeps the engine's thread away. Messages are handled at once, and `step(n)` runs n steps."""

    def step(count=1):
        for _ in range(count):
            core.step()
            core._stepper.scheduler.cache.check(core._stepper.scheduler.running)

    def read_inbox():
        while core._inbox:
            core._handle_next_message()

    core = core_of(llm)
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

    with mock.patch.object(core_of(llm)._runner, "before_launch", before_launch):
        try:
            yield reached
        finally:
            release.set()


def assert_idle(llm):
    """Once the engine's thread has ended, nothing is held."""
    for thread in threading.enumerate():
        if thread.name == "jax_infer engine" and thread.is_alive():
            thread.join(60)
    for core in llm._replicas.cores:
        assert not any(
            [core._stepper.scheduler.running, core._stepper.scheduler.waiting, core.has_work]
        )
        core._stepper.scheduler.cache.check([])
    assert (llm.stats.running, llm.stats.waiting, llm.stats.used_pages) == (0, 0, 0)
