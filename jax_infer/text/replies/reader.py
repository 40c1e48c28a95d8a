"""The parsers of a format, put together for one output."""

from typing import Protocol

from jax_infer.text.replies.markers import MarkedText, unescaped
from jax_infer.text.replies.parts import Reply, ToolCall, ToolParser, joined
from jax_infer.text.replies.reasoning import ReasoningParser

_PIECE_CHARACTERS = 2048
_GROWTH = 8  # a longer text that is held back is parsed again once it has grown by an eighth


class Output(Protocol):
    """A whole output of the engine, or an update of one."""

    @property
    def text(self) -> str: ...
    @property
    def token_ids(self) -> list[int]: ...
    @property
    def finish_reason(self) -> str | None: ...


class ReplyParser:
    """Splits off the reasoning, and then the calls, in time that is linear in the reply's length.

    For each piece of text, a parser scans all that it holds back, such as an unfinished call. For
    each call, it copies the rest of the piece. So pieces are joined or cut here to suit it.
    """

    def __init__(self, reasoning: ReasoningParser | None, tools: ToolParser | None) -> None:
        self._reasoning, self._tools = reasoning, tools
        self._num_held = 0  # characters that the parsers have read since they last gave anything
        self._unread, self._num_unread = list[str](), 0

    def add(self, text: str, is_last: bool) -> Reply:
        self._unread.append(text)
        self._num_unread += len(text)
        is_early = self._num_held > max(_PIECE_CHARACTERS, _GROWTH * self._num_unread)
        if is_early and not is_last:
            return Reply()
        text, start, replies = "".join(self._unread), 0, []
        self._unread, self._num_unread = [], 0
        while (end := start + max(_PIECE_CHARACTERS, self._num_held // _GROWTH)) < len(text):
            replies.append(self._parse(text[start:end], is_last=False))
            start = end
        last = self._parse(text[start:], is_last)
        return joined([*replies, last]) if replies else last

    def _parse(self, text: str, is_last: bool) -> Reply:
        self._num_held += len(text)
        reasoning, text = self._reasoning.add(text, is_last) if self._reasoning else ("", text)
        rest = self._tools.add(text, is_last) if self._tools else Reply(content=text)
        if reasoning or any(rest):
            self._num_held = 0
        calls = tuple(ToolCall(*map(unescaped, call)) for call in rest.calls)
        return Reply(unescaped(reasoning + rest.reasoning), unescaped(rest.content), calls)


class ReplyReader:
    """Takes one output apart, whole or an update at a time."""

    def __init__(self, parser: ReplyParser, text: MarkedText | None, *, keeps_stop: bool) -> None:
        self._parser, self._text, self._keeps_stop = parser, text, keeps_stop

    def add(self, output: Output) -> Reply:
        text, tokens = output.text, output.token_ids
        if self._text:
            drops_last = output.finish_reason == "stop" and not self._keeps_stop
            text = self._text.add(text, tokens[:-1] if drops_last else tokens)
        return self._parser.add(text, is_last=output.finish_reason is not None)
