"""Printing an output, with any reasoning in special tokens on standard error."""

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
        reply_format: ReplyFormat | None,
        prompt: str | Conversation,
        params: SamplingParams,
        variables: dict[str, Any] | None,
    ) -> None:
        self._reader, self._is_reasoning = None, False
        if reply_format and reply_format.hides_reasoning_tags:
            token_ids = llm.check(prompt, params, chat_template_kwargs=variables)
            self._reader = reply_format.reader(token_ids, params, tools={})

    def add(self, part: CompletionOutput | CompletionUpdate) -> str:
        """Print the whole output, or an update of it. Returns what went to standard output."""
        reply = self._reader.add(part) if self._reader else Reply(content=part.text)
        if reply.reasoning:
            self._is_reasoning = True
            print(reply.reasoning, end="", file=sys.stderr, flush=True)
        if self._is_reasoning and (reply.content or part.finish_reason):
            print(end="\n\n", file=sys.stderr, flush=True)
            self._is_reasoning = False
        print(reply.content, end="", flush=True)
        return reply.content
