"""Earlier turns as clients send them, rewritten for templates that would refuse or drop them."""

import hashlib
import itertools
import re
from collections.abc import Iterator, Mapping
from typing import Any, TypeAlias

Message: TypeAlias = dict[str, Any]

_EMPTY_TURN: Message = {"role": "assistant", "content": ""}


def adapted(context: dict[str, Any], source: str) -> dict[str, Any]:
    """A template's variables. The markup in its `source` tells which family it belongs to."""
    messages, tools = context["messages"], context["tools"]
    if "[TOOL_CALLS]" in source:  # Mistral
        messages = list(map(_with_short_ids, messages))
    if "[/THINK]" in source:
        messages = list(map(_with_think_tags, messages))
    if "<|channel|>" in source:  # gpt-oss
        messages = list(_one_call_a_turn(list(map(_with_thinking, messages))))
        tools = list(map(_with_description, tools)) if isinstance(tools, list) else tools
    return context | {"messages": messages, "tools": tools}


def _with_short_ids(message: Message) -> Message:
    """The id of a call has to be nine letters or digits."""

    def shortened(fields: Any, key: str) -> Any:
        given = fields.get(key) if isinstance(fields, Mapping) else None
        if not isinstance(given, str) or re.fullmatch("[a-zA-Z0-9]{9}", given):
            return fields
        return {**fields, key: hashlib.sha256(ascii(given).encode()).hexdigest()[:9]}

    if "tool_calls" in message:
        return message | {"tool_calls": [shortened(call, "id") for call in message["tool_calls"]]}
    return shortened(message, "tool_call_id")


def _with_think_tags(message: Message) -> Message:
    if not (reasoning := _reasoning(message)):
        return message
    return message | {"content": f"[THINK]{reasoning}[/THINK]{message['content']}"}


def _with_thinking(message: Message) -> Message:
    """Beside a call, the template takes only one text, which it writes as reasoning."""
    if not (reasoning := _reasoning(message)):
        return message
    if "tool_calls" in message and message["content"]:
        return message | {"thinking": f"{reasoning}\n{message['content']}", "content": ""}
    return {"thinking": reasoning} | message


def _one_call_a_turn(messages: list[Message]) -> Iterator[Message]:
    """The template writes only a turn's first call. So each gets a turn, and then its result."""
    starts = [i for i, message in enumerate(messages) if i == 0 or message["role"] != "tool"]
    for start, stop in itertools.pairwise([*starts, None]):
        turn, *results = messages[start:stop]
        if len(calls := turn.get("tool_calls", ())) < 2:
            yield from (turn, *results)
            continue
        places = {str(c.get("id")): i for i, c in enumerate(calls) if isinstance(c, Mapping)}
        results.sort(key=lambda result: places.get(str(result.get("tool_call_id")), len(calls)))
        for index, call in enumerate(calls):
            yield (turn if index == 0 else _EMPTY_TURN) | {"tool_calls": [call]}
            yield from results[index : index + 1]
        yield from results[len(calls) :]


def _with_description(tool: Any) -> Any:
    if not (isinstance(tool, Mapping) and isinstance(function := tool.get("function"), Mapping)):
        return tool
    return {**tool, "function": {**function, "description": function.get("description") or ""}}


def _reasoning(message: Message) -> Any:
    given = message.get("reasoning_content") or message.get("reasoning")
    return given if message["role"] == "assistant" else None
