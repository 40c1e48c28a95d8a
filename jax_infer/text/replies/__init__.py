"""An assistant's reply, taken apart into reasoning, content and tool calls as its text arrives.

How the text is cut into pieces never changes the result. What only looks like a call stays content.
"""

from jax_infer.text.replies.formats import TOOL_PARSERS, ReplyFormat, ends_in_think_tag
from jax_infer.text.replies.parts import Reply, ToolCall
from jax_infer.text.replies.reader import ReplyReader
from jax_infer.text.replies.reasoning import END_OF_THINKING, opens_reasoning

__all__ = [
    "END_OF_THINKING",
    "TOOL_PARSERS",
    "Reply",
    "ReplyFormat",
    "ReplyReader",
    "ToolCall",
    "ends_in_think_tag",
    "opens_reasoning",
]
