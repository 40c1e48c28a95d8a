"""Feeding the loop from a long source of requests, and handing each back as it finishes."""

import contextlib
from collections.abc import Generator, Iterator
from typing import TypeVar

from jax_infer.engine.generation import Caller
from jax_infer.engine.loop import Loop
from jax_infer.engine.requests import Group
from jax_infer.engine.results import RequestOutput

Key = TypeVar("Key")


def as_completed(
    groups: Iterator[tuple[Key, Group]], caller: Caller, loop: Loop, most: int
) -> Generator[tuple[Key, RequestOutput], None, None]:
    """A group is taken from `groups` whenever fewer than `most` outputs are held."""
    held: list[tuple[Key, Group, contextlib.ExitStack]] = []
    outputs = 0
    try:
        while True:
            while outputs < most and (taken := next(groups, None)):
                held.append((*taken, serving := contextlib.ExitStack()))
                serving.enter_context(loop.serving(taken[1].generations))
                outputs += len(taken[1].generations)
            if not held:
                return
            loop.advance(caller)
            going = []
            for key, group, serving in held:
                if all(generation.over for generation in reversed(group.generations)):
                    yield key, group.result()
                    serving.close()
                    outputs -= len(group.generations)
                else:
                    going.append((key, group, serving))
            held = going
    finally:
        for *_, serving in held:
            serving.close()
