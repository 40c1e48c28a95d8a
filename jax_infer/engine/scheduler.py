"""Which tokens run on each step, and in which rows and pages. Plain Python, with no JAX.

The scheduler counts tokens and never sees them, so it can plan a step while the last one runs.
A step of hundreds of rows leaves the host a few microseconds for each, so a request that is
decoding costs only an entry in each of a step's lists.
"""

import collections
import dataclasses
from collections.abc import Sequence
from typing import Generic, NamedTuple, TypeVar

# A request starts only if it leaves a page for every few that are running. Otherwise it would
# soon be preempted by their growth.
_RUNNING_PER_SPARE_PAGE = 4


@dataclasses.dataclass(eq=False, slots=True)
class Request:
    length: int  # of its prompt and output, with a token that is still being drawn
    end: int  # the length at which it is finished
    num_uncomputed: int = (
        0  # how many of its last tokens the host has yet to send, once it is running
    )
    row: int = -1
    pages: list[int] = dataclasses.field(default_factory=list)


R = TypeVar("R", bound=Request)


class Chunk(NamedTuple, Generic[R]):
    """The tokens `start:stop` of a request, which the host sends."""

    request: R
    row: int
    start: int
    stop: int


@dataclasses.dataclass
class StepPlan(Generic[R]):
    """A request that draws and has no chunk reads the token that it drew in the step before."""

    size: int = 0  # the bucket that every row lies in
    chunks: list[Chunk[R]] = dataclasses.field(default_factory=list)
    # The requests that draw a token, with their rows and their lengths before it:
    drawing: list[R] = dataclasses.field(default_factory=list)
    rows: list[int] = dataclasses.field(default_factory=list)
    lengths: list[int] = dataclasses.field(default_factory=list)
    # What has to happen first, in this order:
    moves: dict[int, int] = dataclasses.field(default_factory=dict)  # from old row to new
    started: list[R] = dataclasses.field(default_factory=list)
    repaged: list[R] = dataclasses.field(default_factory=list)  # with a new row or a new page
    preempted: int = 0


class Scheduler(Generic[R]):
    """First come, first served. Running requests get a token each, and prompts the rest of a step.

    When the pages run out, the youngest request gives up its own and goes back to the head of the
    queue. It resumes by reading its prompt and output again.
    """

    def __init__(
        self, *, sizes: Sequence[int], step_tokens: int, pages: int, page_size: int
    ) -> None:
        self.waiting: collections.OrderedDict[R, None] = collections.OrderedDict()
        self.running: dict[R, None] = {}
        self.free_pages = list(range(pages))
        self._sizes, self._step_tokens, self._page_size = sizes, step_tokens, page_size

    def add(self, request: R) -> None:
        self.waiting[request] = None

    def remove(self, request: R) -> None:
        """Take back what a request holds, if anything. The device runs steps in order, so its row
        and pages can be given away while it is still in flight."""
        self.waiting.pop(request, None)
        if request in self.running:
            del self.running[request]
            self.free_pages += request.pages
            request.row, request.pages = -1, []

    def schedule(self) -> StepPlan[R] | None:
        """The next step, if there is work. All steps but the last must have been heard of."""
        step: StepPlan[R] = StepPlan()
        self._grow(step)
        if not step.preempted:  # a victim's latest token is not known yet
            self._start(step)
        if not self.running:
            return None
        self._compact(step)
        self._read(step)
        step.drawing = [request for request in self.running if not request.num_uncomputed]
        for request in step.drawing:
            step.rows.append(request.row)
            step.lengths.append(request.length)
            request.length += 1
        return step

    def _grow(self, step: StepPlan[R]) -> None:
        page_size = self._page_size
        due = [r for r in self.running if r.length == r.end or r.length > len(r.pages) * page_size]
        for request in due:
            if request.length == request.end:
                self.remove(request)
        for request in due:
            if request in self.running and not self.free_pages:
                victim = next(reversed(self.running))
                self.remove(victim)
                self.add(victim)
                self.waiting.move_to_end(victim, last=False)
                step.preempted += 1
            if request in self.running:
                request.pages.append(self.free_pages.pop())
                step.repaged.append(request)

    def _start(self, step: StepPlan[R]) -> None:
        if not self.waiting or len(self.running) == self._sizes[-1]:
            return
        tokens = sum(request.num_uncomputed or 1 for request in self.running)
        while self.waiting and tokens < self._step_tokens and len(self.running) < self._sizes[-1]:
            request = next(iter(self.waiting))
            pages = -(-request.length // self._page_size)
            if pages + len(self.running) // _RUNNING_PER_SPARE_PAGE > len(self.free_pages):
                return
            request.pages = [self.free_pages.pop() for _ in range(pages)]
            request.num_uncomputed = request.length
            self.running[request] = self.waiting.pop(request)
            step.started.append(request)
            tokens += request.length

    def _compact(self, step: StepPlan[R]) -> None:
        """Give a row of the smallest bucket to each request that has none there."""
        step.size = size = next(size for size in self._sizes if size >= len(self.running))
        outside = [request for request in self.running if not 0 <= request.row < size]
        if not outside:
            return
        free = sorted(set(range(size)) - {request.row for request in self.running})
        for request, row in zip(outside, free, strict=False):
            if request.row >= 0:
                step.moves[request.row] = row
            request.row = row
        step.repaged += outside

    def _read(self, step: StepPlan[R]) -> None:
        """Share out what the decoding requests leave of a step. Only the youngest can go short."""
        reading = [request for request in self.running if request.num_uncomputed]
        budget = self._step_tokens - (len(self.running) - len(reading))
        for request in reading:
            start, count = (
                request.length - request.num_uncomputed,
                min(request.num_uncomputed, budget),
            )
            step.chunks.append(Chunk(request, request.row, start, start + count))
            request.num_uncomputed -= count
            budget -= count
