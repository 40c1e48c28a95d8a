"""From messages as OpenAI's clients write them to messages as chat templates expect them."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

from jax_infer.ops.checks import prefixed, refuse

Conversation: TypeAlias = Sequence[Mapping[str, Any]]


class ToolArguments(dict[str, Any]):
    """A tool call's arguments, which came as JSON text.

    Most templates expect an object. For those that print it or add it to a string, it is text.
    """

    def __str__(self) -> str:
        return json.dumps(self, ensure_ascii=False)

    def __add__(self, other: str) -> str:
        return str(self) + other

    def __radd__(self, other: str) -> str:
        return other + str(self)


def are_several(messages: Any) -> bool:
    """Whether this is a list of conversations, rather than one."""
    is_list = isinstance(messages, Sequence) and not isinstance(messages, str)
    return is_list and (not messages or any(isinstance(m, list | tuple) for m in messages))


def normalised(messages: Any) -> list[dict[str, Any]]:
    """Each `content` is one string, and each tool call's `arguments` an object."""
    if isinstance(messages, str) or not isinstance(messages, Sequence) or not messages:
        raise refuse("messages", "a list of at least one message", messages)
    checked = []
    for index, message in enumerate(messages):
        with prefixed(f"message {index}"):
            checked.append(_message(message))
    return checked


def called_functions(messages: Sequence[Mapping[str, Any]]) -> Iterator[str]:
    for call in (call for message in messages for call in message["tool_calls"]):
        function = call.get("function", call) if isinstance(call, Mapping) else None
        if isinstance(function, Mapping) and isinstance(name := function.get("name"), str):
            yield name


def _message(message: Any) -> dict[str, Any]:
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise refuse("each message", "a mapping with a 'role' and a 'content'", message)
    fields = dict(message)
    _refuse_media(key for key, value in fields.items() if not _is_empty(value))
    # Templates ask whether the key is there, and clients send it as null or empty.
    if calls := fields.get("tool_calls"):
        if not isinstance(calls, list | tuple):
            raise refuse("tool_calls", "a list", calls)
        fields["tool_calls"] = [_tool_call(call) for call in calls]
    else:
        fields.pop("tool_calls", None)
    content = fields.get("content")
    return fields | {"content": "" if calls and content is None else _text(content)}


def _text(content: Any) -> str:
    if isinstance(content, str):
        return content
    if not isinstance(content, list | tuple):
        raise refuse("content", "a text or a list of text parts", content)
    for part in content:
        if isinstance(part, Mapping):
            _refuse_media([part["type"]] if "type" in part else part)
        is_text = isinstance(part, Mapping) and part.get("type") == "text"
        if not (is_text and isinstance(part.get("text"), str)):
            raise refuse("each part of content", 'text, as {"type": "text", "text": ...}', part)
    return "\n".join(part["text"] for part in content)  # as vLLM joins them


def _refuse_media(names: Iterable[Any]) -> None:
    """The names are keys or the types of parts, such as "images", "image_url" or "input_audio"."""
    for name in names:
        if media := re.fullmatch(
            r"(?:input_)?(image|audio|video)(?:s|_url|_pil|_embeds)?", str(name)
        ):
            raise ValueError(
                f"{media[1]} input is not supported, since jax_infer runs only a checkpoint's text "
                f"model: leave out {name!r}"
            )


def _is_empty(value: Any) -> bool:
    return value is None or (isinstance(value, list | tuple) and not value)


def _tool_call(call: Any) -> Any:
    """Its name and arguments may be under "function". Malformed arguments stay as they were."""
    if not isinstance(call, Mapping):
        return call
    if "function" in call:
        return {**call, "function": _tool_call(call["function"])}
    if not isinstance(text := call.get("arguments"), str):
        return call
    try:
        parsed = json.loads(text or "{}")
    except ValueError:
        return call
    return {**call, "arguments": ToolArguments(parsed)} if isinstance(parsed, dict) else call
