"""The engines behind one `LLM`: one for each replica of the model, and usually just one."""

import dataclasses
import itertools
import random
import threading
from collections.abc import Iterable
from typing import Any

from jax_infer.engine.cache.keys import page_keys
from jax_infer.engine.cache.pool import Pool
from jax_infer.engine.core import EngineCore
from jax_infer.engine.events import wait_for_commands
from jax_infer.engine.outputs import Stats
from jax_infer.engine.request import Request
from jax_infer.engine.sequence import Sequence
from jax_infer.ops.attention.kv_cache import PAGE_SIZE
from jax_infer.sampling.params import reseeded

_PAGES_REMEMBERED = 2**14  # for each replica
_PAGES_WORTH_A_SEQUENCE = 4  # how much prefill has to be saved to join a replica with one more


class Replicas:
    def __init__(self, cores: list[EngineCore], seed: int) -> None:
        self.cores, self._seeds = cores, random.Random(seed)
        self._prefixes = [Pool(_PAGES_REMEMBERED) for _ in cores] if len(cores) > 1 else []
        self._lock = threading.Lock()  # among callers. No engine's thread takes it.

    def route(self, requests: list[Request]) -> list[EngineCore]:
        """For each request, the least busy replica, unless another has enough of its prompt."""
        if len(self.cores) == 1:
            return self.cores * len(requests)
        loads, chosen = [core.load for core in self.cores], []
        with self._lock:
            for request in requests:
                keys = page_keys(request.salt, request.prompt, PAGE_SIZE) if request.salt else []
                costs = [
                    load * _PAGES_WORTH_A_SEQUENCE - _count_known(keys, prefixes)
                    for load, prefixes in zip(loads, self._prefixes, strict=True)
                ]
                best = costs.index(min(costs))
                loads[best] += request.params.n
                for key in reversed(keys):  # so that a prefix outlasts what follows it
                    self._prefixes[best].remember(key)
                chosen.append(self.cores[best])
        return chosen

    def give_seeds(self, sequences: Iterable[Sequence]) -> None:
        """With a seed of its own, a sequence draws the same tokens wherever it runs."""
        for sequence in sequences:
            if sequence.row_params.seed is None:
                sequence.row_params = reseeded(sequence.row_params, self._seeds.getrandbits(64))

    def warm_up(self, *, progress: bool) -> None:
        first = self.cores[0]
        wait_for_commands(core.warm_up(progress=progress and core is first) for core in self.cores)

    def update_weights(self, state: Any) -> None:
        """Every replica gets every update, and in the same order."""
        with self._lock:
            commands = [core.update_weights(state) for core in self.cores]
        wait_for_commands(commands, interruptible=False)
        self._forget_prefixes()

    def release_cache(self) -> None:
        wait_for_commands(core.release_cache() for core in self.cores)
        self._forget_prefixes()

    def reset_prefix_cache(self) -> None:
        wait_for_commands(core.reset_prefix_cache() for core in self.cores)
        self._forget_prefixes()

    def stats(self) -> Stats:
        columns = zip(*(dataclasses.astuple(core.stats()) for core in self.cores), strict=True)
        names = (field.name for field in dataclasses.fields(Stats))
        return Stats(**dict(zip(names, map(sum, columns), strict=True)))

    def _forget_prefixes(self) -> None:
        with self._lock:
            self._prefixes = [Pool(_PAGES_REMEMBERED) for _ in self._prefixes]


def _count_known(keys: list[bytes], prefixes: Pool) -> int:
    return sum(1 for _ in itertools.takewhile(prefixes.__contains__, keys))
