"""Which tokens run in each step, and in which rows of the batch.

The scheduler needs no token that is being drawn, so it can plan a step while the last one runs.
With hundreds of rows, the host has a few microseconds for each. So a sequence that is decoding
costs only an entry in each of a plan's lists.
"""

import collections
import dataclasses
import functools
import itertools
from collections.abc import Callable
from typing import NamedTuple

from jax_infer.engine.batching.sequence import Sequence, any_grammar
from jax_infer.engine.cache.manager import CacheManager, Copies

# A sequence starts only if it leaves a free page for every few that are running. Otherwise their
# growth would soon preempt it.
_RUNNING_PER_SPARE_PAGE = 4
# With less sharing than this, reading shared pages once saves less than it costs to find them.
_MANY_HOLDERS_PER_PAGE = 1.5
# Cutting steps to save padding uses more token buckets. Only after so many full steps' worth of
# prompts is that likely to repay compiling them.
_STEPS_BEFORE_CUTTING = 4


class Chunk(NamedTuple):
    """The tokens `start:stop` of a sequence, to prefill."""

    sequence: Sequence
    start: int
    stop: int


@dataclasses.dataclass
class StepPlan:
    """A sequence that draws and has no chunk is decoding: its input is already on the device."""

    size: int = 0  # the bucket of rows, which every row lies in
    steps: int = 1  # more only if every row is decoding. A row that finishes sits out the rest.
    longest: int = 0  # the most tokens that a row will hold afterwards
    chunks: list[Chunk] = dataclasses.field(default_factory=list)
    # The sequences that draw a token, with their rows and their lengths before that token:
    drawing: list[Sequence] = dataclasses.field(default_factory=list)
    rows: list[int] = dataclasses.field(default_factory=list)
    lengths: list[int] = dataclasses.field(default_factory=list)
    # What the runner has to do before the forward pass, in this order:
    moves: dict[int, int] = dataclasses.field(default_factory=dict)  # from old row to new
    started: list[Sequence] = dataclasses.field(default_factory=list)
    changed: list[Sequence] = dataclasses.field(default_factory=list)  # in row, pages or slot
    copies: Copies = dataclasses.field(default_factory=Copies)
    preempted: int = 0
    shared_prefixes: bool = False  # whether enough pages are shared to use bundled attention
    precedes_decoding: bool = False  # it ends the last prefill, and the same rows go on

    @functools.cached_property
    def has_grammars(self) -> bool:
        """If so, it cannot draw until the host has read every earlier token."""
        return any_grammar(self.drawing)

    @property
    def num_tokens(self) -> int:
        """In the forward pass of one step."""
        decoding = set(self.drawing).difference(chunk.sequence for chunk in self.chunks)
        return len(decoding) + sum(chunk.stop - chunk.start for chunk in self.chunks)


class Scheduler:
    """First come, first served. Each decode gets a token, and prefills share the rest of a step.

    When the pages run out, the youngest sequence is preempted: it gives up its pages, goes back to
    the head of the queue, and later prefills whatever the cache has lost of its prompt and output.
    """

    def __init__(
        self, cache: CacheManager, *, row_buckets: tuple[int, ...], token_buckets: tuple[int, ...]
    ) -> None:
        self.cache = cache
        self.waiting: collections.OrderedDict[Sequence, None] = collections.OrderedDict()
        self.running: dict[Sequence, None] = {}
        self._row_buckets, self._token_buckets = row_buckets, token_buckets
        self._prefilled = 0  # tokens, since the scheduler last had no sequence
        self._overtakes = 0  # starts in a row, each ahead of one that waits for an adapter's slot

    def add(self, sequence: Sequence) -> None:
        if not (self.running or self.waiting):
            self._prefilled = 0
        self.waiting[sequence] = None

    def remove(self, sequence: Sequence) -> None:
        """Take back its row and its part of the caches, if it has any."""
        self.waiting.pop(sequence, None)
        if sequence in self.running:
            del self.running[sequence]
            self.cache.release(sequence)
            sequence.row = -1

    def remove_ending(self) -> None:
        """Those whose last token is in flight."""
        for sequence in [s for s in self.running if s.length == s.max_length]:
            self.remove(sequence)

    @property
    def only_decodes(self) -> bool:
        """Whether nothing is left to prefill, and no waiting sequence could get a row."""
        return not (self._next_to_start() or any(s.num_uncomputed for s in self.running))

    def schedule(
        self,
        can_run: Callable[[int, int, int], bool] | None = None,
        decode_steps: Callable[[StepPlan], int] = lambda _: 1,
    ) -> StepPlan | None:
        """The next plan, if there is work. At most one earlier plan may have unread results.

        Beside running sequences, another starts only if `can_run(rows, tokens, longest)` allows the
        step that would result. `decode_steps` says how many steps a plan of decodes may take.
        """
        plan = StepPlan()
        self.remove_ending()
        self._allocate_pages(plan)
        plan.changed += self.cache.publish_snapshots(plan.copies)

        prefills = [sequence for sequence in self.running if sequence.num_uncomputed]
        step_tokens = self._step_tokens(prefills)
        budget = step_tokens - (len(self.running) - len(prefills))
        for sequence in prefills:
            budget -= self._add_chunk(plan, sequence, budget)
        # A preempted sequence must not restart before its last token is read.
        if not plan.preempted:
            self._admit(plan, step_tokens, budget, can_run if self.running else None)
        if not self.running:
            return None

        self._assign_rows(plan)
        plan.shared_prefixes = self.cache.holders_per_page >= _MANY_HOLDERS_PER_PAGE
        plan.drawing = [sequence for sequence in self.running if not sequence.num_uncomputed]
        if not (plan.chunks or self.waiting):
            self._add_steps(plan, decode_steps(plan))
        for sequence in plan.drawing:
            plan.rows.append(sequence.row)
            plan.lengths.append(sequence.length)
            sequence.length = min(sequence.length + plan.steps, sequence.max_length)
        plan.longest = max(sequence.length for sequence in self.running)
        if plan.chunks and not self.waiting and len(plan.drawing) == len(self.running):
            plan.precedes_decoding = all(s.length < s.max_length for s in self.running)
        return plan

    def _next_to_start(self) -> list[Sequence]:
        return list(itertools.islice(self.waiting, self._row_buckets[-1] - len(self.running)))

    def _step_tokens(self, prefills: list[Sequence]) -> int:
        """The limit for this step. Rather than pad a bucket much, it fills the one below."""
        sizes = self._token_buckets
        if self._prefilled < _STEPS_BEFORE_CUTTING * sizes[-1]:
            return sizes[-1]
        wanted = len(self.running) + sum(sequence.num_uncomputed - 1 for sequence in prefills)
        wanted += sum(sequence.length for sequence in self._next_to_start())
        for lower, upper in itertools.pairwise(sizes):
            pads_much = lower < wanted <= upper - max(sizes[0], upper // 8)
            if pads_much and lower >= 2 * len(self.running):  # which leaves room for prefills
                return lower
        return sizes[-1]

    def _add_steps(self, plan: StepPlan, steps: int) -> None:
        """If some sequence can use them all, and their pages are free."""
        if steps == 1 or all(s.length + steps > s.max_length for s in self.running):
            return
        if (grown := self.cache.reserve(self.running, steps)) is not None:
            plan.steps = steps
            plan.changed += grown

    def _allocate_pages(self, plan: StepPlan) -> None:
        self.cache.slide_windows(self.running)
        for sequence in self.cache.needs_page(self.running):
            # A victim whose pages are all shared frees none, so it can take several.
            while sequence in self.running and not self.cache.add_pages([sequence]):
                victim = next(reversed(self.running))
                self.remove(victim)
                self.add(victim)
                self.waiting.move_to_end(victim, last=False)
                plan.preempted += 1
            if sequence in self.running:
                plan.changed.append(sequence)

    def _admit(
        self,
        plan: StepPlan,
        step_tokens: int,
        budget: int,
        can_run: Callable[[int, int, int], bool] | None,
    ) -> None:
        """Start waiting sequences in order, while there are rows, pages and tokens for them.

        One whose prefix a running sequence is about to publish is skipped, and its row kept free.
        So is one that waits for an adapter's slot, until a batch's worth of others has passed it.
        """
        is_overtaking = False
        for sequence in self._next_to_start():
            if not budget:
                return
            if self.cache.lacks_adapter_slot(sequence):
                if self._overtakes >= self._row_buckets[-1]:
                    return
                is_overtaking = True
                continue
            if (match := self.cache.match(sequence)).should_wait:
                continue
            tokens = step_tokens - max(budget - (sequence.length - match.num_cached), 0)
            if can_run and not can_run(len(self.running) + 1, tokens, sequence.length + 1):
                return
            spare_pages = len(self.running) // _RUNNING_PER_SPARE_PAGE
            if not self.cache.start(sequence, match, spare_pages, plan.copies):
                return
            self.running[sequence] = self.waiting.pop(sequence)
            self._overtakes = self._overtakes + 1 if is_overtaking else 0
            sequence.num_uncomputed = sequence.length - match.num_cached
            if sequence.num_cached is None:
                sequence.num_cached = match.num_cached
            plan.started.append(sequence)
            budget -= self._add_chunk(plan, sequence, budget)

    def _add_chunk(self, plan: StepPlan, sequence: Sequence, budget: int) -> int:
        """Prefill as much as the budget allows. Returns how many tokens that is."""
        if not budget:
            return 0
        start = sequence.length - sequence.num_uncomputed
        stop = self.cache.prefill(sequence, min(sequence.length, start + budget))
        plan.chunks.append(Chunk(sequence, start, stop))
        sequence.num_uncomputed -= stop - start
        self._prefilled += stop - start
        return stop - start

    def _assign_rows(self, plan: StepPlan) -> None:
        """Choose the smallest bucket, and give a row in it to each sequence that has none there."""
        plan.size = size = next(size for size in self._row_buckets if size >= len(self.running))
        outside = [sequence for sequence in self.running if not 0 <= sequence.row < size]
        if not outside:
            return
        free = sorted(set(range(size)) - {sequence.row for sequence in self.running})
        for sequence, row in zip(outside, free, strict=False):
            if sequence.row >= 0:
                plan.moves[sequence.row] = row
            sequence.row = row
        plan.changed += outside
