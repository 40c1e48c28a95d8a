"""The formats that write a call's arguments as JSON."""

import re
from typing import Any

from jax_infer.text import exact_json
from jax_infer.text.replies.parts import (
    NAME,
    Reply,
    TaggedParser,
    ToolCall,
    ToolParser,
    after,
    call_of,
    leading_json,
    skip_space,
)

PYTHON_TAG = "<|python_tag|>"  # a special token, which may come before Llama 3's calls


class HermesParser(TaggedParser):
    """Qwen3's and Granite 4's: `<tool_call>{"name": …, "arguments": {…}}</tool_call>`."""

    START, END = "<tool_call>", "</tool_call>"
    MARKERS, ENDINGS = (START, END), (END,)

    def _read(self, text: str, is_last: bool) -> tuple[list[ToolCall], str]:
        call, rest = leading_json(text)
        return [_call(call)], after(self.END, rest, may_be_missing=is_last)


class NemotronParser(TaggedParser):
    """Nemotron Nano 2's: `<TOOLCALL>[{"name": …, "arguments": {…}}, …]</TOOLCALL>`."""

    START, END = "<TOOLCALL>", "</TOOLCALL>"
    MARKERS, ENDINGS = (START, END), (END,)

    def _read(self, text: str, is_last: bool) -> tuple[list[ToolCall], str]:
        calls, rest = _leading_list(text)
        return calls, after(self.END, rest, may_be_missing=is_last)


class MistralParser(TaggedParser):
    """`[TOOL_CALLS]name[ARGS]{…}` for each call, or in older models `[TOOL_CALLS]` and a list."""

    START, CALL_ID, ARGS = "[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"
    MARKERS, ENDINGS = (START, CALL_ID, ARGS), ("}", "]")
    _HEAD = re.compile(rf"({NAME})(\[CALL_ID\]\w*)?(\[ARGS\])?")

    def _read(self, text: str, is_last: bool) -> tuple[list[ToolCall], str]:
        if not (head := self._HEAD.match(text)):
            return _leading_list(text)
        arguments, rest = leading_json(text[head.end() :])
        return [call_of(head[1], arguments)], rest


class Llama3Parser(ToolParser):
    """The whole reply is `{"name": …, "parameters": {…}}`, or several of those with `;` between."""

    _is_content = False

    def add(self, text: str, is_last: bool) -> Reply:
        if self._is_content:
            return Reply(content=text)
        self._pending += text
        start = self._pending.lstrip()
        rest = start.removeprefix(PYTHON_TAG).lstrip()
        if not is_last:
            self._is_content = rest[:1] not in ("", "{") and not PYTHON_TAG.startswith(start)
            return Reply(content=self._pending if self._is_content else "")
        calls, position = list[ToolCall](), 0
        try:
            while position < len(rest) or not calls:
                call, position = exact_json.read_at(rest, position)
                fields = call if isinstance(call, dict) else {}
                arguments = fields.get("parameters", fields.get("arguments"))
                calls.append(call_of(fields.get("name"), arguments))
                if rest.startswith(";", position := skip_space(rest, position)):
                    position = skip_space(rest, position + 1)
        except (ValueError, RecursionError):
            return Reply(content=self._pending)
        return Reply(calls=tuple(calls))


def _leading_list(text: str) -> tuple[list[ToolCall], str]:
    calls, rest = leading_json(text)
    if not (isinstance(calls, list) and calls):
        raise ValueError("not a list of calls")
    return list(map(_call, calls)), rest


def _call(written: Any) -> ToolCall:
    """A name alone is a call too. Some models write the arguments' JSON inside a string."""
    fields = written if isinstance(written, dict) else {}
    arguments = fields.get("arguments", {} if len(fields) == 1 else None)
    arguments = exact_json.loads(arguments) if isinstance(arguments, str) else arguments
    return call_of(fields.get("name"), arguments)
