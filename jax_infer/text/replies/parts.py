"""The parts of a reply, and what the parsers of all formats share."""

import abc
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, TypeAlias

from jax_infer.text import exact_json
from jax_infer.text.schemas import Schema

NAME = r'[^\s<>\[\]{}"]+'  # of a function, in the formats that write it without quotes
_SPACE = re.compile(r"\s*")

Tools: TypeAlias = Mapping[str, Any]  # each function's schema, by its name


class ToolCall(NamedTuple):
    name: str
    arguments: str  # a JSON object


class Reply(NamedTuple):
    """A whole reply, or what a piece of text adds to one."""

    reasoning: str = ""
    content: str = ""
    calls: tuple[ToolCall, ...] = ()


class ToolParser(abc.ABC):
    """Reads one reply. `is_lenient` means that no grammar holds it, so sloppy calls count too.

    Attributes:
        MARKERS: The tags that it has to see, even if they are special tokens.
        ENDS_REASONING: The tag that starts a call even if the reasoning was left open.
    """

    MARKERS: ClassVar[tuple[str, ...]] = ()
    ENDS_REASONING: ClassVar[str | None] = None

    def __init__(self, tools: Tools, *, is_lenient: bool = False) -> None:
        self._tools, self._is_lenient, self._pending = tools, is_lenient, ""

    @abc.abstractmethod
    def add(self, text: str, is_last: bool) -> Reply:
        """The parts that are now certain. What may still become markup is held back."""

    def _schema(self, function: str) -> Schema:
        return Schema.of(self._tools.get(function))


class TaggedParser(ToolParser):
    """For calls that begin with a tag, anywhere in the content."""

    START: ClassVar[str]
    LENIENT_STARTS: ClassVar[tuple[str, ...]] = ()
    ENDINGS: ClassVar[tuple[str, ...]]  # each call ends in one of these

    _has_called = False

    def add(self, text: str, is_last: bool) -> Reply:
        starts = (self.START, *self.LENIENT_STARTS) if self._is_lenient else (self.START,)
        whole, calls = self._pending + text, list[ToolCall]()
        may_end = is_last or any(end in whole[-len(text) - len(end) :] for end in self.ENDINGS)
        content, self._pending = split_before(starts, whole, is_last)
        while may_end and (found := self._first_calls(starts, is_last)):
            more, self._pending = split_before(starts, found[1], is_last=False)
            content, calls, self._has_called = content + more, calls + found[0], True
        if is_last:
            content += self._pending
            content = content.rstrip() if self._has_called else content
        return Reply("", content, tuple(calls))

    def _first_calls(
        self, starts: tuple[str, ...], is_last: bool
    ) -> tuple[list[ToolCall], str] | None:
        if not (text := self._pending.lstrip()).startswith(starts):
            return None
        try:
            return self._read(text.removeprefix(self.START).lstrip(), is_last)
        except (ValueError, RecursionError):
            return None

    @abc.abstractmethod
    def _read(self, text: str, is_last: bool) -> tuple[list[ToolCall], str]:
        """The calls that the text after `START` begins with, and the rest. Or a `ValueError`.

        Once a text gives calls, any longer one has to give the same.
        """


def call_of(name: Any, arguments: Any) -> ToolCall:
    if not (isinstance(name, str) and isinstance(arguments, dict)):
        raise ValueError("a call needs a name, and an object of arguments")
    return ToolCall(name, exact_json.dumps(arguments))


def leading_json(text: str) -> tuple[Any, str]:
    """The value that a text starts with, and the rest."""
    value, end = exact_json.read_at(text, skip_space(text, 0))
    return value, text[end:]


def skip_space(text: str, start: int) -> int:
    """Where the white space at `start` ends."""
    return match.end() if (match := _SPACE.match(text, start)) else start


def after(tag: str, text: str, *, may_be_missing: bool = False) -> str:
    """What follows the tag, which has to come first. It `may_be_missing` if nothing else comes."""
    if (text := text.lstrip()).startswith(tag) or (may_be_missing and not text):
        return text.removeprefix(tag)
    raise ValueError(f"{tag} has to come next")


def joined(replies: Sequence[Reply]) -> Reply:
    return Reply(
        "".join(reply.reasoning for reply in replies),
        "".join(reply.content for reply in replies),
        tuple(call for reply in replies for call in reply.calls),
    )


def split_before(tags: Iterable[str], text: str, is_last: bool) -> tuple[str, str]:
    """The second part starts with a tag, or with what may become one, and white space before."""
    if (end := first_tag(tags, text, is_last)) == len(text) and is_last:
        return text, ""
    before = text[:end].rstrip()
    return before, text[len(before) :]


def first_tag(tags: Iterable[str], text: str, is_last: bool) -> int:
    """Where a tag starts, or what may yet become one. Otherwise the text's length."""

    def start(tag: str) -> int:
        if (index := text.find(tag)) >= 0:
            return index
        lengths = () if is_last else reversed(range(len(tag)))
        return len(text) - next((n for n in lengths if text.endswith(tag[:n])), 0)

    return min(map(start, tags))
