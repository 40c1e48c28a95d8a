"""One output's text, piece by piece."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Generator, Iterator
from typing import Self

from jax_infer.engine.loop import Loop
from jax_infer.engine.outputs import RequestOutput
from jax_infer.engine.request import Group


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Stream:
    """What `LLM.stream` returns: an iterator over pieces of text, each of whole characters.

    The request starts when the first piece is asked for. It is cancelled by leaving a `for` loop
    or a `with` block over the stream, by `close` in any thread, and when the stream is dropped.
    """

    _pieces: Generator[str, None, None]
    _results: list[RequestOutput]
    _cancel: Callable[[], None]

    @property
    def result(self) -> RequestOutput | None:
        """What `generate` would have returned, once the stream has run to its end."""
        return self._results[0] if self._results else None

    def close(self) -> None:
        self._cancel()
        with contextlib.suppress(ValueError):  # another thread is in it, and will soon leave
            self._pieces.close()

    def __iter__(self) -> Iterator[str]:
        # A loop that is left drops this generator.
        try:
            if (first := next(self, None)) is not None:
                yield first
                yield from self._pieces
        finally:
            self.close()

    def __next__(self) -> str:
        if (piece := next(self._pieces, None)) is not None:
            return piece
        if self._results:
            raise StopIteration
        raise ValueError(
            "this stream was cancelled, by close() or by leaving a loop over it: to stop and go on "
            "later, take pieces with next()"
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def stream_of(group: Group, loop: Loop) -> Stream:
    # The generator must not refer to the stream, or only the cycle collector would close it.
    results: list[RequestOutput] = []
    cancel = functools.partial(loop.cancel, group.generations)
    return Stream(_pieces(group, loop, results), results, cancel)


def _pieces(group: Group, loop: Loop, results: list[RequestOutput]) -> Generator[str, None, None]:
    (generation,) = group.generations
    tokens = characters = 0
    with loop.serving([generation]):
        while not generation.over:
            if tokens == len(generation.seconds):
                loop.advance(generation.caller)
                continue
            piece, tokens = generation.pieces[tokens], tokens + 1
            characters += len(piece)
            if piece:
                yield piece
    generation.raise_if_failed()
    if not generation.finish_reason:  # another thread has closed the stream
        return
    results.append(whole := group.result())
    if rest := whole.outputs[0].text[characters:]:
        yield rest
