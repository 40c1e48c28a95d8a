"""Feeding the loop from a long source of requests, and handing each back as it finishes."""

import contextlib
from collections.abc import Generator, Iterator
from typing import TypeVar

from jax_infer.engine.generation import Caller, Generation
from jax_infer.engine.loop import Loop
from jax_infer.engine.outputs import RequestOutput
from jax_infer.engine.request import Group

Key = TypeVar("Key")


def as_completed(
    groups: Iterator[tuple[Key, Group]], caller: Caller, loop: Loop, most: int
) -> Generator[tuple[Key, RequestOutput], None, None]:
    """A group is taken from `groups` whenever fewer than `most` outputs are held."""
    # Under one of its outputs: while that runs, a step need not look at the others.
    held: dict[Generation, tuple[Key, Group, contextlib.ExitStack]] = {}
    outputs = 0
    try:
        while True:
            while outputs < most and (taken := next(groups, None)):
                key, group = taken
                held[group.generations[-1]] = key, group, (serving := contextlib.ExitStack())
                serving.enter_context(loop.serving(group.generations))
                outputs += len(group.generations)
            if not held:
                return
            loop.advance(caller)
            for watched in [generation for generation in held if generation.over]:
                key, group, serving = held[watched]
                if all(generation.over for generation in group.generations):
                    yield key, group.result()
                    serving.close()
                    outputs -= len(group.generations)
                    del held[watched]
    finally:
        for *_, serving in held.values():
            serving.close()
