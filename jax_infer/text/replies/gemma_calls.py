"""Gemma 4's calls: `<|tool_call>call:name{city:<|"|>Paris<|"|>,days:[1,2]}<tool_call|>`.

The arguments are like JSON, but keys are bare, and strings stand between two tokens, unescaped.
"""

import re
from typing import Any

from jax_infer.text import exact_json
from jax_infer.text.replies.parts import NAME, TaggedParser, ToolCall, after, call_of, skip_space
from jax_infer.text.schemas import Schema

QUOTE = '<|"|>'
KEY = r'[^\s<>\[\]{}",:]+'  # any other needs quotes

_FUNCTION, _KEY = re.compile(NAME), re.compile(rf"{KEY}(?: +{KEY})*")
_BARE_VALUE = re.compile(r"[^<\[\]{},]+")


class Gemma4Parser(TaggedParser):
    START, END = "<|tool_call>", "<tool_call|>"
    MARKERS, ENDINGS = (START, END, QUOTE), (END,)
    ENDS_REASONING = START

    def _read(self, text: str, is_last: bool) -> tuple[list[ToolCall], str]:
        cursor = _Cursor(after("call:", text))
        name = cursor.match(_FUNCTION)
        call = call_of(name, cursor.object(self._schema(name)))
        return [call], after(self.END, cursor.rest(), may_be_missing=is_last)


class _Cursor:
    """Each method reads what comes next and moves past it, or raises a `ValueError`."""

    def __init__(self, text: str) -> None:
        self._text, self._position = text, 0

    def rest(self) -> str:
        return self._text[self._position :]

    def match(self, pattern: re.Pattern[str]) -> str:
        if not (match := pattern.match(self._text, self._position)):
            raise ValueError(f"{pattern.pattern} has to come next")
        self._position = match.end()
        return match[0]

    def object(self, schema: Schema) -> dict[str, Any]:
        members = {}
        self._expect("{")
        while not self._takes("}"):
            key = self._string() if self._sees(QUOTE, '"') else self.match(_KEY)
            self._expect(":")
            members[key] = self._value(schema.member(key))
            self._takes(",")
        return members

    def _array(self, schema: Schema) -> list[Any]:
        items, of_an_item = [], schema.item()
        self._expect("[")
        while not self._takes("]"):
            items.append(self._value(of_an_item))
            self._takes(",")
        return items

    def _value(self, schema: Schema) -> Any:
        if self._sees("{"):
            return self.object(schema)
        if self._sees("["):
            return self._array(schema)
        if self._sees(QUOTE, '"'):
            string = self._string()
            return string if "string" in schema.types else schema.typed(string)
        word = self.match(_BARE_VALUE).strip()
        return None if word in ("null", "None") else schema.typed(word)

    def _string(self) -> str:
        if not self._takes(QUOTE):
            string, self._position = exact_json.read_at(self._text, self._position)
            return str(string)
        start, end = self._position, self._text.index(QUOTE, self._position)
        self._position = end + len(QUOTE)
        return self._text[start:end]

    def _sees(self, *texts: str) -> bool:
        """Whether one of them comes next. It moves only past white space."""
        self._position = skip_space(self._text, self._position)
        return self._text.startswith(texts, self._position)

    def _takes(self, text: str) -> bool:
        if is_next := self._sees(text):
            self._position += len(text)
        return is_next

    def _expect(self, text: str) -> None:
        if not self._takes(text):
            raise ValueError(f"{text} has to come next")
