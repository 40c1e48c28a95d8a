"""gpt-oss's replies, which are a series of messages. Each has a header that names its channel:

    <|channel|>analysis<|message|>reasoning<|end|>
    <|start|>assistant<|channel|>commentary to=functions.name json<|message|>{…}<|call|>

The channel `final` has the answer. The prompt ends in the first message's `<|start|>assistant`.
"""

import contextlib
import re

from jax_infer.text import exact_json
from jax_infer.text.replies.parts import (
    NAME,
    Reply,
    ToolParser,
    Tools,
    call_of,
    first_tag,
    joined,
)

START, CHANNEL, MESSAGE, END = "<|start|>", "<|channel|>", "<|message|>", "<|end|>"
CONSTRAIN, FINAL_HEADER = "<|constrain|>", f"{CHANNEL}final{MESSAGE}"

_ENDS = END, "<|call|>", "<|return|>"
_HEADER_STARTS = START, CHANNEL, CONSTRAIN, MESSAGE, "to="
# The model writes the parts of a header in more than one order.
_HEADER = re.compile(
    r"(?:\s|<\|start\|>|assistant|<\|channel\|>|<\|constrain\|>|json|code"
    rf"|(?P<channel>analysis|commentary|final)|to=(?P<recipient>(?>{NAME})))*"
)


class HarmonyParser(ToolParser):
    """It finds the reasoning too. Several messages of one kind get a line each."""

    MARKERS = START, CHANNEL, MESSAGE, CONSTRAIN, *_ENDS

    def __init__(self, tools: Tools, *, is_lenient: bool = False) -> None:
        super().__init__(tools, is_lenient=is_lenient)
        self._header: str | None = None  # of the message that is being read
        self._channel, self._recipient = "", ""
        # The number of the last message with reasoning (under True), and with content (False)
        self._last_message: dict[bool, int] = {}
        self._num_ended = 0

    def add(self, text: str, is_last: bool) -> Reply:
        self._pending += text
        replies = []
        while self._header is not None or self._read_header(is_last):
            end = first_tag(_ENDS, self._pending, is_last)
            body, rest = self._pending[:end], self._pending[end:]
            tag = next((tag for tag in _ENDS if rest.startswith(tag)), "")
            if self._recipient and not (tag or is_last):
                break
            replies.append(self._call(body) if self._recipient else self._text(body))
            self._pending = rest.removeprefix(tag)
            if not tag:
                break
            self._header, self._num_ended = None, self._num_ended + 1
        return joined(replies)

    def _read_header(self, is_last: bool) -> bool:
        """Whether a message has begun. One without a proper header is all content."""
        start = self._pending.lstrip()
        header, found, body = self._pending.partition(MESSAGE)
        has_header = start.startswith(_HEADER_STARTS)
        may_have_one = has_header or any(tag.startswith(start) for tag in _HEADER_STARTS)
        if may_have_one and not (found or is_last):
            return False
        self._header = self._channel = self._recipient = ""
        if has_header and (parts := _HEADER.fullmatch(header)):
            self._header, self._pending = header + found, body
            self._channel, self._recipient = parts["channel"] or "", parts["recipient"] or ""
        return True

    def _call(self, body: str) -> Reply:
        """A message to anything but a function, such as the model's own browser, stays content."""
        name = self._recipient.removeprefix("functions.")
        if self._tools and (name != self._recipient or name in self._tools):
            with contextlib.suppress(ValueError, RecursionError):
                return Reply(calls=(call_of(name, exact_json.loads(body)),))
        return self._text(f"{self._header}{body}")

    def _text(self, text: str) -> Reply:
        is_reasoning = self._channel == "analysis" and not self._recipient
        if text:
            if self._last_message.get(is_reasoning, self._num_ended) != self._num_ended:
                text = f"\n{text}"
            self._last_message[is_reasoning] = self._num_ended
        return Reply(reasoning=text) if is_reasoning else Reply(content=text)
