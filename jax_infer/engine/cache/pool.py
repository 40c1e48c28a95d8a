"""Blocks of device memory, such as KV pages, with reference counts and an LRU cache."""

import collections
import itertools
from collections.abc import Iterable

# The size of a pool that only remembers which prefixes were seen, and has no memory behind it.
PAGES_REMEMBERED = 2**14


class Pool:
    """Blocks are numbered from 0. One that is published under a key can be found and shared.

    A published block that nobody holds counts as free, but keeps its content until no empty block
    is left. Then the one that was released first is evicted. No method but `forget_all` and `check`
    takes longer as the pool fills.
    """

    def __init__(self, size: int) -> None:
        self.size, self.num_references = size, 0
        self.marked: set[int] = set()  # for the pool's user. Allocating a block clears its mark.
        self._references = [0] * size
        self._empty = list(range(size))
        self._evictable = collections.OrderedDict[int, None]()
        self._by_key: dict[bytes, int] = {}
        # A page can have two keys: one for its first tokens, and later one for all of them.
        self._keys: dict[int, list[bytes]] = {}

    @property
    def num_free(self) -> int:
        return len(self._empty) + len(self._evictable)

    def __contains__(self, key: bytes) -> bool:
        return key in self._by_key

    def __getitem__(self, key: bytes) -> int:
        return self._by_key[key]

    def count_known(self, keys: Iterable[bytes]) -> int:
        """How many of these come before the first that is not published."""
        return sum(1 for _ in itertools.takewhile(self._by_key.__contains__, keys))

    def allocate(self) -> int:
        if self._empty:
            block = self._empty.pop()
        else:
            block, _ = self._evictable.popitem(last=False)
            for key in self._keys.pop(block):
                del self._by_key[key]
        self.marked.discard(block)
        self.acquire(block)
        return block

    def acquire(self, block: int) -> None:
        """Hold a block, which others may hold too."""
        self.num_references += 1
        self._references[block] += 1
        self._evictable.pop(block, None)

    def num_to_take(self, shared: list[bytes], own: int) -> int:
        """How many free blocks it takes to hold those under these keys, and `own` new ones."""
        return own + sum(not self._references[self._by_key[key]] for key in shared)

    def release(self, block: int, *, evict_first: bool = False) -> None:
        self.num_references -= 1
        self._references[block] -= 1
        if self._references[block]:
            return
        if block in self._keys:
            self._evictable[block] = None
            self._evictable.move_to_end(block, last=not evict_first)
        else:
            self._empty.append(block)

    def touch(self, block: int) -> None:
        """Make a published block the last to be evicted."""
        if block in self._evictable:
            self._evictable.move_to_end(block)

    def publish(self, key: bytes, block: int) -> None:
        """Give a held block a key, which an older block with the same content loses."""
        if (older := self._by_key.get(key)) is not None:
            self._keys[older].remove(key)
            if not self._keys[older]:
                del self._keys[older]
                if older in self._evictable:
                    del self._evictable[older]
                    self._empty.append(older)
        self._by_key[key] = block
        self._keys.setdefault(block, []).append(key)

    def remember(self, key: bytes) -> None:
        """For a pool without memory behind it, which is then a set of the most recent keys."""
        self.publish(key, block := self.allocate())
        self.release(block)

    def forget_all(self) -> None:
        self._empty += self._evictable
        self._evictable, self._by_key, self._keys = collections.OrderedDict(), {}, {}

    def check(self, held: list[int]) -> None:
        """Assert that the books balance. `held` has a block once for each of its holders."""
        counts = collections.Counter(held)
        assert self._references == [counts[block] for block in range(self.size)]
        assert self.num_references == len(held)
        assert sorted([*counts, *self._empty, *self._evictable]) == list(range(self.size))
        assert self._evictable.keys() == self._keys.keys() - counts.keys()
        assert self._by_key == {key: block for block, keys in self._keys.items() for key in keys}
