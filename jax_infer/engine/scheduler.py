"""Which requests run on each step, and in which rows and pages. Plain Python, with no JAX."""

import collections
import dataclasses
import heapq
from collections.abc import Iterable


@dataclasses.dataclass(eq=False)
class Request:
    index: int  # among the call's outputs
    prompt_len: int
    max_tokens: int
    num_pages: int
    prompt_logprobs: int | None = None
    steps: int = 0  # scheduled so far; each gives a token
    row: int = -1
    pages: list[int] = dataclasses.field(default_factory=list)


@dataclasses.dataclass(frozen=True)
class Step:
    prefill: bool
    requests: list[Request]


class Scheduler:
    """First come, first served. A request gets all the pages that it may need when it starts."""

    def __init__(
        self, requests: Iterable[Request], *, rows: int, pages: int, step_tokens: int
    ) -> None:
        self._waiting = collections.deque(requests)
        self._running: dict[int, Request] = {}
        self._free_rows = list(range(rows))
        self._free_pages = list(range(pages))
        self._step_tokens = step_tokens

    def schedule(self) -> Step | None:
        """Prefill whatever can start, else decode. None if nothing can run until one finishes."""
        started = self._start()
        requests = started or [r for r in self._running.values() if r.steps < r.max_tokens]
        for request in requests:
            request.steps += 1
        return Step(bool(started), requests) if requests else None

    def finish(self, request: Request) -> None:
        del self._running[request.row]
        heapq.heappush(self._free_rows, request.row)
        self._free_pages += request.pages

    @property
    def done(self) -> bool:
        return not (self._waiting or self._running)

    def _start(self) -> list[Request]:
        started, tokens = [], 0
        while self._waiting and self._free_rows:
            request = self._waiting[0]
            tokens += request.prompt_len
            if tokens > self._step_tokens or request.num_pages > len(self._free_pages):
                break
            request.row = heapq.heappop(self._free_rows)
            request.pages = [self._free_pages.pop() for _ in range(request.num_pages)]
            self._running[request.row] = request
            started.append(self._waiting.popleft())
        return started
