"""One output's text, piece by piece."""

from collections.abc import Callable, Generator, Iterator
from typing import Self

from jax_infer.engine.generation import Generation
from jax_infer.engine.loop import Loop
from jax_infer.engine.results import RequestOutput


class Stream:
    """What `LLM.stream` returns: an iterator over pieces of text, each of whole characters.

    The request starts when the first piece is asked for. It is cancelled by leaving a `for` loop
    or a `with` block over the stream, by `close`, and when the stream is dropped.
    """

    def __init__(
        self, _loop: Loop, _generation: Generation, _result: Callable[[], RequestOutput]
    ) -> None:
        self._results: list[RequestOutput] = []
        # The generator must not refer to the stream, or only the cycle collector would close it.
        self._pieces = _pieces(_loop, _generation, _result, self._results.append)

    @property
    def result(self) -> RequestOutput | None:
        """What `generate` would have returned, once the stream has run to its end."""
        return self._results[0] if self._results else None

    def close(self) -> None:
        self._pieces.close()

    def __iter__(self) -> Iterator[str]:
        # A loop that is left drops this generator, which passes its closing on.
        yield from self._pieces

    def __next__(self) -> str:
        return next(self._pieces)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _pieces(
    loop: Loop,
    generation: Generation,
    result: Callable[[], RequestOutput],
    keep: Callable[[RequestOutput], None],
) -> Generator[str, None, None]:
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
    keep(whole := result())
    if rest := whole.outputs[0].text[characters:]:
        yield rest
