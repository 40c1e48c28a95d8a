"""Which KV pages, state slots and adapter slots each sequence holds, and which others can reuse.

A whole page is published under the hash of its prefix, and is then shared by reference. Two things
are reused by copying, because their holder goes on writing to them: a recurrent state, and a page
that is partly filled. Together they are a snapshot, which a sequence publishes at these positions:

- Its request's fork position: where `n` outputs, or the continuations of one context, diverge.
- With recurrent layers, also the prompt's last page boundary, and the one where it diverges from
  the cached prompts. A state exists only where a chunk ends, so a prefill is cut at each.

Copies run before a step's forward pass. So a snapshot can be used from the step after the one that
reaches it, whereas a whole page can be used in the very step that fills it.

Layers with a sliding window have pages of their own. Of those, a prefix needs only its last window.
"""

import collections
import dataclasses
from collections.abc import Collection, Iterable
from typing import NamedTuple

from jax_infer.engine.adapters import Adapter
from jax_infer.engine.batching.sequence import Sequence
from jax_infer.engine.cache.keys import key_after, page_keys
from jax_infer.engine.cache.memory import WindowLimits
from jax_infer.engine.cache.pool import PAGES_REMEMBERED, Pool
from jax_infer.engine.cache.windows import DROPPED, WindowPages
from jax_infer.ops.attention.kv_cache import PAGE_SIZE


@dataclasses.dataclass
class Copies:
    """Pairs of a source and a destination. A later copy may overwrite an earlier one's source."""

    pages: list[tuple[int, int]] = dataclasses.field(default_factory=list)
    window_pages: list[tuple[int, int]] = dataclasses.field(default_factory=list)
    states: list[tuple[int, int]] = dataclasses.field(default_factory=list)
    adapters: list[tuple[Adapter, int]] = dataclasses.field(default_factory=list)  # from the host


class Match(NamedTuple):
    """What the cache holds for a sequence that has yet to start."""

    num_cached: int  # its prefill can start after so many tokens
    num_known_pages: int  # its first pages that were seen before, whether or not it can use them
    should_wait: bool  # since a running sequence is about to reach a later snapshot


class _Claim(NamedTuple):
    """The pages that a sequence needs from one pool to start."""

    pool: Pool
    shared: list[bytes]  # the keys of the first ones
    total: int

    def fits(self, spare: int) -> bool:
        taken = self.pool.num_to_take(self.shared, self.total - len(self.shared))
        return taken + spare <= self.pool.num_free

    def take(self, partial: bytes | None, copies: list[tuple[int, int]]) -> list[int]:
        """The first page of its own starts as a copy of the one under `partial`, if that is set."""
        pages = [self.pool[key] for key in self.shared]
        for page in pages:
            self.pool.acquire(page)
        pages.append(_allocate_copy(self.pool, partial, copies))
        return pages + [self.pool.allocate() for _ in range(self.total - len(pages))]


class CacheManager:
    """A model without attention has 0 pages, and one without recurrent layers 0 state slots."""

    def __init__(
        self,
        *,
        pages: int,
        state_slots: int,
        page_size: int,
        windows: WindowLimits | None = None,
        adapter_slots: int = 0,
    ) -> None:
        assert windows is None or page_size == PAGE_SIZE
        self._windows = WindowPages(windows) if windows else None
        self._has_kv, self._has_states, self._page_size = pages > 0, state_slots > 0, page_size
        # Without a KV cache, the pages' keys still show where prompts branch.
        self._pages, self._states = Pool(pages or PAGES_REMEMBERED), Pool(state_slots)
        self._adapters = Pool(adapter_slots)
        self._promised: set[bytes] = set()  # the keys of running sequences' snapshots
        self._at_snapshot: dict[Sequence, None] = {}  # since the last step

    @property
    def used_pages(self) -> int:
        return self._pages.size - self._pages.num_free

    @property
    def usage(self) -> tuple[int, int]:
        """The used and the total pages of the fuller pool. Any thread may ask."""
        pools = [self._pages, *([self._windows.pool] if self._windows else [])]
        fuller = min(pools, key=lambda pool: (pool.num_free / pool.size, pool.size))
        return (fuller.size - fuller.num_free, fuller.size) if self._has_kv else (0, 0)

    @property
    def draft_computed_pages(self) -> set[int]:
        """Those whose part in a draft's caches is filled too. The round planner adds to them."""
        return self._pages.marked

    @property
    def holders_per_page(self) -> float:
        """The mean, over the pages that running sequences hold."""
        return self._pages.num_references / max(self.used_pages, 1)

    def match(self, sequence: Sequence) -> Match:
        if sequence.request.salt is None:
            return Match(0, 0, should_wait=False)
        size, most, fork = self._page_size, sequence.most_cached, sequence.request.fork_position
        keys = self._hash_pages(sequence, sequence.length - 1)
        known = self._pages.count_known(keys)
        # Without states or windows any known page will do, so only the last one is a candidate.
        last = most // size if self._has_states else min(known, most // size)
        pages = range(1, last + 1) if self._has_states or self._windows else [last]
        candidates = {page * size for page in pages} | ({fork} if fork <= most else set())
        should_wait = False
        for position in sorted(candidates - {0}, reverse=True):
            key = self._key_at(sequence, position)
            has_kv = position // size <= known and key in self._pages
            if has_kv and self._windows:
                has_kv = self._windows.has_prefix(sequence, position, key)
            if (has_kv or not self._has_kv) and (key in self._states or not self._has_states):
                return Match(position, known, should_wait)
            should_wait = should_wait or key in self._promised
        return Match(0, known, should_wait)

    def lacks_adapter_slot(self, sequence: Sequence) -> bool:
        """If so, it cannot start: running sequences hold every slot for other adapters."""
        adapter = sequence.request.adapter
        return not (adapter is None or adapter.key in self._adapters or self._adapters.num_free)

    def start(self, sequence: Sequence, match: Match, spare_pages: int, copies: Copies) -> bool:
        """Give it room for its tokens so far, unless that leaves fewer than `spare_pages`."""
        position, size = match.num_cached, self._page_size
        key = self._key_at(sequence, position) if position else None
        if self._has_kv and not self._claim_pages(sequence, position, spare_pages, copies):
            return False
        if adapter := sequence.request.adapter:
            sequence.adapter_slot = self._hold_adapter(adapter, copies)
        sequence.branch_position = match.num_known_pages * size
        if self._has_states:
            sequence.state_slot = _allocate_copy(self._states, key, copies.states)
        sequence.num_published_pages = position // size
        self._plan_snapshots(sequence, match)
        return True

    def slide_windows(self, sequences: Iterable[Sequence]) -> None:
        if self._windows:
            self._windows.slide(sequences)

    def needs_page(self, sequences: Iterable[Sequence], steps: int = 1) -> list[Sequence]:
        """Those whose pages lack room for so many steps."""
        # The last token of a sequence is never fed back, so it needs no slot.
        return [
            s
            for s in (sequences if self._has_kv else ())
            if min(s.length + steps, s.max_length) - 1 > len(s.pages) * self._page_size
            or (self._windows and len(s.window_pages) < len(s.pages))  # in a long prefill
        ]

    def reserve(self, sequences: Collection[Sequence], steps: int) -> list[Sequence] | None:
        """Add pages for so many decode steps, if enough are free. Returns those who got one."""
        self.slide_windows(sequences)
        lacking = self.needs_page(sequences, steps)
        return lacking if self.add_pages(lacking, steps) else None

    def add_pages(self, sequences: list[Sequence], steps: int = 1) -> bool:
        """All that these need for so many steps, or none."""
        lacking: dict[Pool, list[list[int]]] = collections.defaultdict(list)
        for s in sequences:
            tokens = min(s.length + steps, s.max_length) - 1
            lacking[self._pages] += [s.pages] * (-(-tokens // self._page_size) - len(s.pages))
            if windows := self._windows:
                lacking[windows.pool] += [s.window_pages] * windows.num_lacking(s, tokens)
        if any(len(tables) > pool.num_free for pool, tables in lacking.items()):
            return False
        for pool, tables in lacking.items():
            for pages in tables:
                pages.append(pool.allocate())
        return True

    def prefill(self, sequence: Sequence, stop: int) -> int:
        """Record that this step prefills up to `stop`. Returns that, or where it has to be cut."""
        if self._windows:
            stop = min(stop, len(sequence.window_pages) * self._page_size)
        if sequence.snapshot_positions and sequence.snapshot_positions[0] <= stop:
            self._at_snapshot[sequence] = None
            stop = sequence.snapshot_positions[0] if self._has_states else stop
        self._publish_pages(sequence, stop)
        return stop

    def publish_snapshots(self, copies: Copies) -> list[Sequence]:
        """Those that the last step reached. Returns the sequences that have changed slots.

        A sequence's slot becomes the snapshot, and it goes on in a copy. So no copy reads what
        another copy of the same step has written.
        """
        moved = []
        for sequence in list(self._at_snapshot):
            has_slot = self._states.num_free > 0
            self._publish_snapshot(sequence, with_state=has_slot)
            if has_slot:
                old, sequence.state_slot = sequence.state_slot, self._states.allocate()
                self._states.release(old)
                copies.states.append((old, sequence.state_slot))
                moved.append(sequence)
        return moved

    def release(self, sequence: Sequence) -> None:
        """Take back what it holds. The device runs steps in order, so one may still be using it."""
        if sequence in self._at_snapshot:
            self._publish_snapshot(sequence, with_state=self._has_states)
        for position in sequence.snapshot_positions:
            self._promised.discard(self._key_at(sequence, position))
        if not self._has_states:  # an output's pages are of no use without a state to go with them
            self._publish_pages(sequence, sequence.num_computed)
        for page in reversed(sequence.pages):  # so that a prefix outlasts what follows it
            self._pages.release(page)
        if self._windows:
            self._windows.release(sequence)
        if self._has_states:
            self._states.release(sequence.state_slot)
        sequence.pages, sequence.state_slot, sequence.snapshot_positions = [], -1, []
        if sequence.adapter_slot >= 0:
            self._adapters.release(sequence.adapter_slot)
        sequence.num_draft_computed, sequence.adapter_slot = 0, -1

    def forget_prefixes(self) -> None:
        self._pages.forget_all()
        self._states.forget_all()
        if self._windows:
            self._windows.pool.forget_all()

    def check(self, running: Iterable[Sequence]) -> None:
        """Assert that these sequences hold all that is not free, and that no state is shared."""
        running = list(running)
        slots = [sequence.state_slot for sequence in running if self._has_states]
        self._pages.check([page for sequence in running for page in sequence.pages])
        self._states.check(slots)
        self._adapters.check([s.adapter_slot for s in running if s.request.adapter])
        if windows := self._windows:
            windows.pool.check([page for sequence in running for page in windows.held(sequence)])
        assert len(set(slots)) == len(slots)
        assert self._at_snapshot.keys() <= set(running)
        assert self._promised <= {
            self._key_at(s, at) for s in running for at in s.snapshot_positions
        }

    def _hold_adapter(self, adapter: Adapter, copies: Copies) -> int:
        if adapter.key in self._adapters:
            self._adapters.acquire(slot := self._adapters[adapter.key])
        else:
            self._adapters.publish(adapter.key, slot := self._adapters.allocate())
            copies.adapters.append((adapter, slot))
        return slot

    def _claim_pages(self, sequence: Sequence, position: int, spare: int, copies: Copies) -> bool:
        """In both pools or in neither, for a sequence that starts at `position`."""
        size = self._page_size
        partial = self._key_at(sequence, position) if position % size else None
        shared = sequence.page_keys[: position // size]
        full = _Claim(self._pages, shared, -(-sequence.length // size))
        if not full.fits(spare):
            return False
        if windows := self._windows:
            count = windows.num_to_hold(position, sequence.length)
            in_window = _Claim(windows.pool, windows.keys_before(sequence, position), count)
            if not in_window.fits(spare):
                return False
            sequence.num_dropped_pages = dropped = windows.first_needed(position)
            sequence.window_pages = [DROPPED] * dropped + in_window.take(
                partial, copies.window_pages
            )
        sequence.pages = full.take(partial, copies.pages)
        return True

    def _plan_snapshots(self, sequence: Sequence, match: Match) -> None:
        size, fork = self._page_size, sequence.request.fork_position
        positions = {fork} if fork % size else set()
        if self._has_states:
            last_page = (len(sequence.request.prompt) - 1) // size
            positions = {fork, last_page * size, match.num_known_pages * size}
        if sequence.request.salt is None or (self._has_states and not self._states.num_free):
            return
        for position in sorted(p for p in positions if p > match.num_cached):
            if (key := self._key_at(sequence, position)) not in self._promised:
                self._promised.add(key)
                sequence.snapshot_positions.append(position)

    def _publish_snapshot(self, sequence: Sequence, *, with_state: bool) -> None:
        del self._at_snapshot[sequence]
        key = self._key_at(sequence, position := sequence.snapshot_positions.pop(0))
        self._promised.discard(key)
        if self._has_kv and position % self._page_size:
            self._publish_page(key, sequence, position // self._page_size)
        if with_state:
            self._states.publish(key, sequence.state_slot)

    def _publish_pages(self, sequence: Sequence, stop: int) -> None:
        first, last = sequence.num_published_pages, stop // self._page_size
        if sequence.request.salt is None or last <= first:
            return
        for index, key in enumerate(self._hash_pages(sequence, stop)[first:], first):
            if self._has_kv:
                self._publish_page(key, sequence, index)
            else:
                self._pages.remember(key)
        sequence.num_published_pages = last

    def _publish_page(self, key: bytes, sequence: Sequence, index: int) -> None:
        self._pages.publish(key, sequence.pages[index])
        if self._windows and index >= sequence.num_dropped_pages:
            self._windows.pool.publish(key, sequence.window_pages[index])

    def _hash_pages(self, sequence: Sequence, stop: int) -> list[bytes]:
        """The keys of the whole pages before `stop`."""
        keys, size = sequence.page_keys, self._page_size
        if stop >= (len(keys) + 1) * size:
            tokens = sequence.tokens(len(keys) * size, stop)
            keys += page_keys(self._key_at(sequence, len(keys) * size), tokens, size)
        return keys[: stop // size]

    def _key_at(self, sequence: Sequence, position: int) -> bytes:
        """For the tokens before `position`, whose whole pages have been hashed."""
        pages, rest = divmod(position, self._page_size)
        key = sequence.page_keys[pages - 1] if pages else sequence.request.salt
        assert key is not None
        return key_after(key, sequence.tokens(position - rest, position)) if rest else key


def _allocate_copy(pool: Pool, key: bytes | None, copies: list[tuple[int, int]]) -> int:
    """A new block, which starts as a copy of the one under `key`, if there is a key."""
    if key is None:
        return pool.allocate()
    pool.touch(source := pool[key])
    copies.append((source, block := pool.allocate()))
    return block
