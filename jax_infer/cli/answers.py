"""Printing a chat's answer, with any reasoning in special tokens on standard error."""

import sys
from typing import Any

from jax_infer.engine import LLM, CompletionOutput, CompletionUpdate
from jax_infer.sampling import SamplingParams
from jax_infer.text.messages import Conversation
from jax_infer.text.replies import Reply, ReplyFormat


class AnswerPrinter:
    """For one output. The engine's text has no special tags, so reasoning would run into it."""

    def __init__(
        self,
        llm: LLM,
        reply_format: ReplyFormat,
        messages: Conversation,
        params: SamplingParams,
        variables: dict[str, Any] | None,
    ) -> None:
        self._reader, self._is_reasoning = None, False
        if reply_format.hides_reasoning_tags:
            prompt = llm.check(messages, params, chat_template_kwargs=variables)
            self._reader = reply_format.reader(prompt, params, tools={})

    def add(self, part: CompletionOutput | CompletionUpdate) -> str:
        """Print the whole output, or an update of it. Returns what went to standard output."""
        reply = self._reader.add(part) if self._reader else Reply(content=part.text)
        self._is_reasoning = self._is_reasoning or bool(reply.reasoning)
        print(reply.reasoning, end="", file=sys.stderr, flush=True)
        if self._is_reasoning and (reply.content or part.finish_reason):
            print(end="\n\n", file=sys.stderr, flush=True)
            self._is_reasoning = False
        print(reply.content, end="", flush=True)
        return reply.content
