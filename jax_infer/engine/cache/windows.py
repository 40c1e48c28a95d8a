"""The pages of the layers with a sliding window, which a sequence gives back as it goes on.

They have a pool and a page table of their own, and the same keys as the other layers' pages.
"""

from collections.abc import Iterable

from jax_infer.engine.batching.sequence import Sequence
from jax_infer.engine.cache.memory import WindowLimits
from jax_infer.engine.cache.pool import Pool
from jax_infer.ops.attention.kv_cache import PAGE_SIZE, pages_for

DROPPED = -1  # in place of a page that lies before the window


class WindowPages:
    def __init__(self, limits: WindowLimits) -> None:
        self.pool, self._limits = Pool(limits.pages), limits

    def first_needed(self, position: int) -> int:
        """The first page that is needed to go on from `position`.

        That counts from the start of its page, where another request could take over the prefix.
        """
        return max(position - position % PAGE_SIZE - self._limits.window + 1, 0) // PAGE_SIZE

    def keys_before(self, sequence: Sequence, position: int) -> list[bytes]:
        """Of the whole pages that are needed to go on from `position`."""
        return sequence.page_keys[self.first_needed(position) : position // PAGE_SIZE]

    def has_prefix(self, sequence: Sequence, position: int, key: bytes) -> bool:
        """Whether it could go on from `position`, whose key that is."""
        return key in self.pool and all(
            k in self.pool for k in self.keys_before(sequence, position)
        )

    def num_to_hold(self, position: int, length: int) -> int:
        """For a sequence that starts at `position`. Its prefill then reuses them as it goes."""
        return min(pages_for(length) - self.first_needed(position), self._limits.most_held)

    def num_lacking(self, sequence: Sequence, tokens: int) -> int:
        """To go on towards so many tokens."""
        end = pages_for(tokens)
        if sequence.num_uncomputed:
            end = min(end, sequence.num_dropped_pages + self._limits.most_held)
        return max(end - len(sequence.window_pages), 0)

    def slide(self, running: Iterable[Sequence]) -> None:
        """Take back the pages that no later step reads. The device runs steps in order."""
        for sequence in running:
            if sequence.length > self._limits.window:
                while sequence.num_dropped_pages < self.first_needed(sequence.num_computed):
                    self._drop_first(sequence)

    def release(self, sequence: Sequence) -> None:
        self.slide([sequence])
        for page in reversed(self.held(sequence)):
            self.pool.release(page)
        sequence.window_pages, sequence.num_dropped_pages = [], 0

    @staticmethod
    def held(sequence: Sequence) -> list[int]:
        return sequence.window_pages[sequence.num_dropped_pages :]

    def _drop_first(self, sequence: Sequence) -> None:
        """Most such pages are never asked for again, and must not evict those that may be."""
        index = sequence.num_dropped_pages
        request = sequence.request
        ends = sequence.branch_position, request.fork_position, len(request.prompt) - 1
        is_useful = any(self.first_needed(end) <= index <= end // PAGE_SIZE for end in ends)
        self.pool.release(sequence.window_pages[index], evict_first=not is_useful)
        sequence.window_pages[index] = DROPPED
        sequence.num_dropped_pages += 1
