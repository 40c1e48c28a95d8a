"""The input of a batch job: JSON Lines with settings, or plain text with a prompt a line."""

import argparse
import contextlib
import dataclasses
import difflib
import json
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from jax_infer.cli import arguments
from jax_infer.ops.checks import refuse
from jax_infer.sampling import SamplingParams

_FORMATS = {".jsonl": "jsonl", ".ndjson": "jsonl", ".json": "jsonl", ".txt": "text"}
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
        raise ValueError(f"{file}, line {number}: {error}") from None


def read(args: argparse.Namespace) -> list[Line]:
    """Every line that is not blank, checked as far as can be done without the model."""
    data = sys.stdin.buffer.read() if args.input == "-" else Path(args.input).read_bytes()
    lines = enumerate(_LINE_END.split(_decoded(args.input, data)), 1)
    # Files that were joined have a byte-order mark at the start of each.
    texts = {n: text for n, line in lines if (text := line.removeprefix("\ufeff")).strip()}
    if not texts:
        raise ValueError(f"{args.input} has no prompts")
    is_json, settings, parsed = (
        _is_json(args, next(iter(texts.values()))),
        arguments.settings(args),
        [],
    )
    for number, text in texts.items():
        with at_line(args.input, number):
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
            raise ValueError("this is not UTF-8: save the file as that") from None


def _is_json(args: argparse.Namespace, first: str) -> bool:
    stated = args.input_format or _FORMATS.get(Path(args.input).suffix.lower())
    if stated is None and first.lstrip().startswith("{"):
        raise ValueError(
            f"{args.input} may be JSON Lines or plain text: say which with --input-format"
        )
    return stated == "jsonl"


def _fields(text: str) -> dict[str, Any]:
    def not_json(constant: str) -> NoReturn:
        raise ValueError(f"{constant} is not valid JSON")

    try:
        fields = json.loads(text, object_pairs_hook=_without_repeats, parse_constant=not_json)
    except json.JSONDecodeError as error:
        raise ValueError(
            f"each line must be a whole JSON object: {error.msg} at column {error.colno}"
        ) from None
    if not isinstance(fields, dict):
        raise refuse("each line", 'a JSON object, such as {"prompt": "Hello"}', fields)
    for key in fields:
        if key not in _KEYS:
            near = difflib.get_close_matches(key.lower(), _KEYS, 1)
            advice = f"did you mean {near[0]!r}?" if near else "put data of your own under 'id'"
            raise ValueError(f"there is no setting {key!r}: {advice}")
    return {key: value for key, value in fields.items() if value is not None}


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
