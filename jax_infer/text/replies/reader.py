"""The parsers of a format, put together for one output."""

from typing import Protocol

from jax_infer.text.replies.markers import MarkedText, unescaped
from jax_infer.text.replies.parts import Reply, ToolCall, ToolParser
from jax_infer.text.replies.reasoning import ReasoningParser


class Output(Protocol):
    """A whole output of the engine, or an update of one."""

    @property
    def text(self) -> str: ...
    @property
    def token_ids(self) -> list[int]: ...
    @property
    def finish_reason(self) -> str | None: ...


class ReplyParser:
    def __init__(self, reasoning: ReasoningParser | None, tools: ToolParser | None) -> None:
        self._reasoning, self._tools = reasoning, tools

    def add(self, text: str, is_last: bool) -> Reply:
        reasoning, text = self._reasoning.add(text, is_last) if self._reasoning else ("", text)
        rest = self._tools.add(text, is_last) if self._tools else Reply(content=text)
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
