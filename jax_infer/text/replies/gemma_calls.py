"""Gemma 4's calls: `<|tool_call>call:name{city:<|"|>Paris<|"|>,days:[1,2]}<tool_call|>`.

The arguments are like JSON, but keys are bare, and strings stand between two tokens, unescaped.
"""

import re
from typing import Any

from jax_infer.text.replies.parts import NAME, TaggedParser, ToolCall, after, call_of, leading_json
from jax_infer.text.schemas import Schema

QUOTE = '<|"|>'
KEY = r'[^\s<>\[\]{}",:]+'  # any other needs quotes

_FUNCTION, _KEY = re.compile(NAME), re.compile(rf"{KEY}(?: +{KEY})*")
_BARE_VALUE = re.compile(r"[^<\[\]{},]+")


class Gemma4Parser(TaggedParser):
    START, END = "<|tool_call>", "<tool_call|>"
    MARKERS, ENDINGS = (START, END, QUOTE), (END,)
    STOP_TOKEN, ENDS_REASONING = "<|tool_response>", START

    def _read(self, text: str, is_last: bool) -> tuple[list[ToolCall], str]:
        name, text = _match(_FUNCTION, after("call:", text))
        arguments, rest = _object(text, self._schema(name))
        return [call_of(name, arguments)], after(self.END, rest, may_be_missing=is_last)


# Each of these reads the start of a text, and also returns the rest.


def _value(text: str, schema: Schema) -> tuple[Any, str]:
    text = text.lstrip()
    if text.startswith("{"):
        return _object(text, schema)
    if text.startswith("["):
        return _array(text, schema)
    if text.startswith((QUOTE, '"')):
        string, rest = _string(text)
        return string if "string" in schema.types else schema.typed(string), rest
    word, rest = _match(_BARE_VALUE, text)
    return None if word.strip() in ("null", "None") else schema.typed(word.strip()), rest


def _object(text: str, schema: Schema) -> tuple[dict[str, Any], str]:
    members, text = {}, after("{", text).lstrip()
    while not text.startswith("}"):
        key, text = _string(text) if text.startswith((QUOTE, '"')) else _match(_KEY, text)
        members[key], text = _value(after(":", text), schema.member(key))
        text = text.lstrip().removeprefix(",").lstrip()
    return members, text[1:]


def _array(text: str, schema: Schema) -> tuple[list[Any], str]:
    items, text, of_an_item = [], after("[", text).lstrip(), schema.item()
    while not text.startswith("]"):
        item, text = _value(text, of_an_item)
        items.append(item)
        text = text.lstrip().removeprefix(",").lstrip()
    return items, text[1:]


def _string(text: str) -> tuple[str, str]:
    if not text.startswith(QUOTE):
        return leading_json(text)
    end = text.index(QUOTE, len(QUOTE))
    return text[len(QUOTE) : end], text[end + len(QUOTE) :]


def _match(pattern: re.Pattern[str], text: str) -> tuple[str, str]:
    if not (match := pattern.match(text)):
        raise ValueError(f"{pattern.pattern} has to come next")
    return match[0], text[match.end() :]
