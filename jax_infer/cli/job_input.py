"""The input of a batch job: JSON Lines with settings, or plain text with a prompt a line."""

import argparse
import contextlib
import dataclasses
import difflib
import json
import math
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from jax_infer.cli import arguments
from jax_infer.ops.checks import refuse
from jax_infer.sampling import SamplingParams

_JSON_FILES, _TABLES = (".jsonl", ".ndjson", ".json"), (".csv", ".tsv")
_LIKE_JSON = re.compile(r'\s*(\[\s*(\{|$)|\{\s*("|$))')
_SETTINGS = [field.name for field in dataclasses.fields(SamplingParams)]
_KEYS = ["prompt", "messages", "chat_template_kwargs", "id", *_SETTINGS]
_LINE_END = re.compile(r"\r\n|\n|\r")  # `splitlines` would also cut at characters within a text


class Line(NamedTuple):
    number: int
    copied: dict[str, Any]  # to its result: the id, and the prompt or the messages
    prompt: Any  # a text, token ids, or if `is_chat`, a conversation
    is_chat: bool
    variables: dict[str, Any] | None
    settings: dict[str, Any]  # its own, over the command's


@contextlib.contextmanager
def at_line(file: str, number: int) -> Iterator[None]:
    try:
        yield
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{_shown(file)}, line {number}: {error}") from None


def _shown(file: str) -> str:
    return "standard input" if file == "-" else file


def read(args: argparse.Namespace) -> list[Line]:
    """Every line that is not blank, checked as far as can be done without the model."""
    data = sys.stdin.buffer.read() if args.input == "-" else Path(args.input).read_bytes()
    lines = enumerate(_LINE_END.split(_decoded(args.input, data)), 1)
    # Files that were joined have a byte-order mark at the start of each.
    texts = {n: text for n, line in lines if (text := line.removeprefix("\ufeff")).strip()}
    if not texts:
        raise ValueError(f"{_shown(args.input)} has no prompts")
    is_json, settings, parsed = (
        _is_json(args, next(iter(texts.values()))),
        arguments.settings(args),
        [],
    )
    for number, text in texts.items():
        with at_line(args.input, number):
            if "\0" in text:
                raise ValueError("this holds a NUL, as when UTF-16 is added to a file in UTF-8")
            fields = _fields(text) if is_json else {"prompt": text}
            parsed.append(_line(number, fields, settings, args))
    if args.chat_template_kwargs is not None and not any(line.is_chat for line in parsed):
        raise ValueError("--chat-template-kwargs needs --chat, or lines with 'messages'")
    return parsed


def _decoded(file: str, data: bytes) -> str:
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        before = error.object[: error.start].decode(error.encoding, "replace")
        with at_line(file, len(_LINE_END.split(before))):
            raise ValueError("this is not text in UTF-8 or UTF-16") from None


def _is_json(args: argparse.Namespace, first: str) -> bool:
    suffix = Path(args.input).suffix.lower()
    if args.input_format or suffix in _JSON_FILES:
        return args.input_format != "text"
    if suffix in _TABLES or _LIKE_JSON.match(first):
        raise ValueError(
            f"{_shown(args.input)} does not look like plain text: say with --input-format whether "
            "it is that, with a prompt a line, or JSON Lines"
        )
    return False


def _fields(text: str) -> dict[str, Any]:
    try:
        fields = json.loads(
            text, object_pairs_hook=_without_repeats, parse_constant=_finite, parse_float=_finite
        )
    except json.JSONDecodeError as error:
        raise ValueError(
            f"each line must be a whole JSON object: {error.msg} at column {error.colno}"
        ) from None
    if not isinstance(fields, dict):
        raise refuse("each line", 'a JSON object, such as {"prompt": "Hello"}', fields)
    for key in fields:
        if key not in _KEYS:
            near = difflib.get_close_matches(key.lower(), _KEYS, 1, cutoff=0.75)
            advice = f"did you mean {near[0]!r}?" if near else f"the keys are {', '.join(_KEYS)}"
            raise ValueError(f"there is no key {key!r}: {advice}")
    return {key: value for key, value in fields.items() if value is not None}


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise refuse("each number", "finite", number)
    return number


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for key, value in pairs:
        if key in fields:
            raise ValueError(f"{key!r} is given twice")
        fields[key] = value
    return fields


def _line(
    number: int, fields: dict[str, Any], settings: dict[str, Any], args: argparse.Namespace
) -> Line:
    if ("prompt" in fields) == ("messages" in fields):
        raise ValueError("give either 'prompt' or 'messages'")
    prompt, is_chat = fields.get("messages", fields.get("prompt")), "messages" in fields
    if is_chat and not isinstance(prompt, list):
        raise refuse("messages", "a list", prompt)
    is_ids = isinstance(prompt, list) and all(isinstance(token, int) for token in prompt)
    if not (is_chat or is_ids or isinstance(prompt, str)):
        raise refuse("the prompt", "a text or a list of token ids", prompt)
    if args.chat and not is_chat:
        if not isinstance(prompt, str):
            raise refuse("prompt", "a text, to go with --chat", prompt)
        prompt, is_chat = [{"role": "user", "content": prompt}], True
    variables = fields.get("chat_template_kwargs", {})
    if not isinstance(variables, dict):
        raise refuse("chat_template_kwargs", "a JSON object", variables)
    if variables and not is_chat:
        raise ValueError("chat_template_kwargs needs 'messages' or --chat")
    variables = (args.chat_template_kwargs or {}) | variables if is_chat else None
    if own := {key: _setting(key, fields[key]) for key in _SETTINGS if key in fields}:
        SamplingParams(**(settings := settings | own))
    copied: dict[str, Any] = {
        key: fields[key] for key in ("id", "prompt", "messages") if key in fields
    }
    return Line(number, copied, prompt, is_chat, variables or None, settings)


def _setting(key: str, value: Any) -> Any:
    if key == "logit_bias" and isinstance(value, dict):  # JSON's keys are texts
        return {int(token) if token.isdecimal() else token: bias for token, bias in value.items()}
    # pandas writes a column of integers as floats if it has gaps. Past 2**53, they lost digits.
    is_whole = isinstance(value, float) and value.is_integer() and abs(value) < 2**53
    return int(value) if is_whole else value
