"""Which tokens run in each step, and in which rows and pages of the KV cache.

The scheduler counts tokens and never looks at them, so it can plan a step while the last one runs.
With hundreds of rows, the host has a few microseconds for each. So a sequence that is decoding
costs only an entry in each of a plan's lists.
"""

import collections
import dataclasses
from typing import NamedTuple

from jax_infer.engine.sequence import Sequence

# A sequence starts only if it leaves a free page for every few that are running. Otherwise their
# growth would soon preempt it.
_RUNNING_PER_SPARE_PAGE = 4


class Chunk(NamedTuple):
    """The tokens `start:stop` of a sequence, to prefill."""

    sequence: Sequence
    row: int
    start: int
    stop: int


@dataclasses.dataclass
class StepPlan:
    """A sequence that draws and has no chunk is decoding: its input is already on the device."""

    size: int = 0  # the bucket of rows, which every row lies in
    chunks: list[Chunk] = dataclasses.field(default_factory=list)
    # The sequences that draw a token, with their rows and their lengths before that token:
    drawing: list[Sequence] = dataclasses.field(default_factory=list)
    rows: list[int] = dataclasses.field(default_factory=list)
    lengths: list[int] = dataclasses.field(default_factory=list)
    # What the runner has to do before the forward pass, in this order:
    moves: dict[int, int] = dataclasses.field(default_factory=dict)  # from old row to new
    started: list[Sequence] = dataclasses.field(default_factory=list)
    with_new_pages: list[Sequence] = dataclasses.field(default_factory=list)  # new row or new page
    preempted: int = 0


class Scheduler:
    """First come, first served. Each decode gets a token, and prefills share the rest of a step.

    When the pages run out, the youngest sequence is preempted: it gives up its pages, goes back to
    the head of the queue, and later prefills its prompt and output again.
    """

    def __init__(
        self, *, row_buckets: tuple[int, ...], step_tokens: int, pages: int, page_size: int
    ) -> None:
        self.waiting: collections.OrderedDict[Sequence, None] = collections.OrderedDict()
        self.running: dict[Sequence, None] = {}
        self.free_pages = list(range(pages))
        self._row_buckets, self._step_tokens, self._page_size = row_buckets, step_tokens, page_size

    def add(self, sequence: Sequence) -> None:
        self.waiting[sequence] = None

    def remove(self, sequence: Sequence) -> None:
        """Take back its row and pages, if it has any.

        The device runs steps in order, so they can be reused even if a step with this sequence is
        still in flight.
        """
        self.waiting.pop(sequence, None)
        if sequence in self.running:
            del self.running[sequence]
            self.free_pages += sequence.pages
            sequence.row, sequence.pages = -1, []

    def schedule(self) -> StepPlan | None:
        """The next step, if there is work. At most one earlier step may have unread results."""
        plan = StepPlan()
        self._allocate_pages(plan)
        # A preempted sequence must not restart before its last token is read.
        if not plan.preempted:
            self._admit(plan)
        if not self.running:
            return None
        self._assign_rows(plan)
        self._chunk_prefills(plan)
        plan.drawing = [sequence for sequence in self.running if not sequence.num_uncomputed]
        for sequence in plan.drawing:
            plan.rows.append(sequence.row)
            plan.lengths.append(sequence.length)
            sequence.length += 1
        return plan

    def _allocate_pages(self, plan: StepPlan) -> None:
        """Remove the sequences whose last token is in flight, and give others a page if needed."""
        size = self._page_size
        due = [
            s for s in self.running if s.length == s.max_length or s.length > len(s.pages) * size
        ]
        for sequence in due:
            if sequence.length == sequence.max_length:
                self.remove(sequence)
        for sequence in due:
            if sequence in self.running and not self.free_pages:
                victim = next(reversed(self.running))
                self.remove(victim)
                self.add(victim)
                self.waiting.move_to_end(victim, last=False)
                plan.preempted += 1
            if sequence in self.running:
                sequence.pages.append(self.free_pages.pop())
                plan.with_new_pages.append(sequence)

    def _admit(self, plan: StepPlan) -> None:
        most_rows = self._row_buckets[-1]
        if not self.waiting or len(self.running) == most_rows:  # which saves the sum below
            return
        tokens = sum(sequence.num_uncomputed or 1 for sequence in self.running)
        while self.waiting and tokens < self._step_tokens and len(self.running) < most_rows:
            sequence = next(iter(self.waiting))
            pages = -(-sequence.length // self._page_size)
            if pages + len(self.running) // _RUNNING_PER_SPARE_PAGE > len(self.free_pages):
                return
            sequence.pages = [self.free_pages.pop() for _ in range(pages)]
            sequence.num_uncomputed = sequence.length
            self.running[sequence] = self.waiting.pop(sequence)
            plan.started.append(sequence)
            tokens += sequence.length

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
        plan.with_new_pages += outside

    def _chunk_prefills(self, plan: StepPlan) -> None:
        """Share out the tokens that the decodes leave. Only the youngest prefill can be cut."""
        prefills = [sequence for sequence in self.running if sequence.num_uncomputed]
        budget = self._step_tokens - (len(self.running) - len(prefills))
        for sequence in prefills:
            start = sequence.length - sequence.num_uncomputed
            count = min(sequence.num_uncomputed, budget)
            plan.chunks.append(Chunk(sequence, sequence.row, start, start + count))
            sequence.num_uncomputed -= count
            budget -= count
