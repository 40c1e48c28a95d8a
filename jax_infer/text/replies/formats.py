"""Which format a model writes in, found from its tokenizer and its chat template."""

import contextlib
import dataclasses
import functools
import json
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from jax_infer.sampling import SamplingParams
from jax_infer.text.detokenizer import whole_text
from jax_infer.text.replies import harmony, reasoning
from jax_infer.text.replies.gemma_calls import Gemma4Parser
from jax_infer.text.replies.harmony import HarmonyParser
from jax_infer.text.replies.json_calls import (
    HermesParser,
    Llama3Parser,
    MistralParser,
    NemotronParser,
)
from jax_infer.text.replies.markers import MarkedText
from jax_infer.text.replies.parts import ToolCall, ToolParser, Tools
from jax_infer.text.replies.reader import ReplyParser, ReplyReader
from jax_infer.text.replies.reasoning import ReasoningParser, Tags
from jax_infer.text.replies.xml_calls import XmlParser
from jax_infer.text.tokenizer import Tokenizer
from jax_infer.text.user_tokenizer import UserTokenizer, unwrapped

# By their names in vLLM. "nemotron_json" is that of NVIDIA's plugin for it.
TOOL_PARSERS: dict[str, type[ToolParser]] = {
    "hermes": HermesParser,
    "granite4": HermesParser,
    "llama3_json": Llama3Parser,
    "mistral": MistralParser,
    "qwen3_coder": XmlParser,
    "qwen3_xml": XmlParser,
    "gemma4": Gemma4Parser,
    "nemotron_json": NemotronParser,
    "openai": HarmonyParser,
}

_QUESTION = {"role": "user", "content": "Add."}
_CALL = ToolCall("add", json.dumps({"a": 1}))
_PARAMETERS = {"type": "object", "properties": {"a": {"type": "integer", "description": "A"}}}
_FUNCTION = {"name": _CALL.name, "description": "Adds", "parameters": _PARAMETERS}


class ReplyFormat:
    """How a model writes its reasoning and its tool calls.

    Attributes:
        calls: The parser of its calls, if one is known.
        tags: Those around its reasoning, if it has any.
        special_ids: The special tokens' ids, by their texts.
        markers: Those of them that the parsers have to see.
    """

    def __init__(self, tokenizer: UserTokenizer, tool_call_parser: str | None = None) -> None:
        self.tokenizer = unwrapped(tokenizer)
        self.special_ids = {text: token for token, text in self.tokenizer.special_tokens.items()}
        self.calls = TOOL_PARSERS[tool_call_parser] if tool_call_parser else self._calls(tokenizer)
        self.tags = None if self.has_channels else _tags(tokenizer)
        markers = self.calls.MARKERS if self.calls else ()
        self.markers = self._special(*markers, *(self.tags[:2] if self.tags else ()))

    @property
    def has_channels(self) -> bool:
        return self.calls is HarmonyParser

    @property
    def hides_reasoning_tags(self) -> bool:
        """Whether they are special tokens, which the engine's text leaves out."""
        return self.has_channels or (self.tags is not None and self.tags.end in self.markers)

    def for_the_engine(self, params: SamplingParams) -> SamplingParams:
        """If there are markers, it is the reader that puts special tokens in the text."""
        return dataclasses.replace(params, skip_special_tokens=True) if self.markers else params

    def reader(
        self, prompt: Sequence[int], params: SamplingParams, tools: Tools, continued: str = ""
    ) -> ReplyReader:
        """For an output that the engine makes with `for_the_engine(params)`."""
        is_lenient, parser, call_start = params.structured_outputs is None, None, None
        if self.calls and (tools or self.has_channels):
            parser = self.calls(tools, is_lenient=is_lenient)
            call_start = self.calls.ENDS_REASONING if is_lenient else None
        if parser and self.has_channels and self.is_answering(prompt, continued):
            parser.add(harmony.FINAL_HEADER, is_last=False)
        shown = self.markers if params.skip_special_tokens else self.special_ids
        return ReplyReader(
            ReplyParser(self.reasoning(prompt, continued, call_start), parser),
            self._marked_text(prompt, self.markers, shown) if self.markers else None,
            keeps_stop=params.include_stop_str_in_output,
        )

    def reasoning(
        self, prompt: Sequence[int], continued: str, call_start: str | None = None
    ) -> ReasoningParser | None:
        if self.tags is None:
            return None
        # In the prompt, what a client has spelled is no special token.
        continued = self._marked_text((), self.markers, {}).add(continued, ())
        return ReasoningParser(self.tags, self.end_of(prompt), continued, call_start)

    def is_answering(self, prompt: Sequence[int], continued: str) -> bool:
        """For a model with channels: whether the prompt has begun the final one."""
        return bool(continued) or self.end_of(prompt).endswith(harmony.FINAL_HEADER)

    def end_of(self, prompt: Sequence[int]) -> str:
        return self._text(prompt[-reasoning.PROMPT_END_TOKENS :], self.markers, self.special_ids)

    def _calls(self, tokenizer: UserTokenizer) -> type[ToolParser] | None:
        """The parser that reads back a call, after the chat template has written it."""
        if None not in map(self.tokenizer.token_id, HarmonyParser.MARKERS):
            return HarmonyParser
        for answer in _sample_calls(tokenizer):
            for kind in TOOL_PARSERS.values():
                markers = self._special(*kind.MARKERS)
                text = self._text(answer, markers, markers)
                if kind({_CALL.name: _PARAMETERS}).add(text, is_last=True).calls == (_CALL,):
                    return kind
        return None

    def _special(self, *texts: str) -> dict[str, int]:
        return {text: self.special_ids[text] for text in texts if text in self.special_ids}

    def _text(self, tokens: Sequence[int], markers: dict[str, int], shown: dict[str, int]) -> str:
        return _marked(self.tokenizer, tokens, markers, set(shown.values()))

    def _marked_text(
        self, prompt: Sequence[int], markers: dict[str, int], shown: dict[str, int]
    ) -> MarkedText:
        return MarkedText(self.tokenizer, prompt, markers, set(shown.values()))


def ends_in_think_tag(tokenizer: Tokenizer, prompt: np.ndarray) -> bool:
    """Where `<think>` is a special token, the same characters do not count if spelled out."""
    start, special = reasoning.THINK.start, tokenizer.special_tokens
    markers = [start] if tokenizer.token_id(start) in special else []
    end = prompt[-reasoning.PROMPT_END_TOKENS :].tolist()
    return reasoning.opens_reasoning(_marked(tokenizer, end, markers, special))


def _marked(
    tokenizer: Tokenizer, tokens: Sequence[int], markers: Collection[str], shown: Collection[int]
) -> str:
    return MarkedText(tokenizer, (), markers, shown).add(whole_text(tokenizer, (), tokens), tokens)


def _tags(tokenizer: UserTokenizer) -> Tags | None:
    """Those that the vocabulary has. `<think>` may also be plain text that the template writes."""
    for tags in reasoning.REASONING_TAGS:
        if tokenizer.convert_tokens_to_ids(tags.end) is not None:
            return tags
    with contextlib.suppress(ValueError):  # if it has no template
        prompt = tokenizer.apply_chat_template([_QUESTION], add_generation_prompt=True)
        if reasoning.opens_reasoning(tokenizer.decode(prompt)):
            return reasoning.THINK
    return None


def _sample_calls(tokenizer: UserTokenizer) -> list[list[int]]:
    """A turn with a call as the template writes it: without the turn's header, and with it."""
    call = {"id": "abcdefghi", "type": "function", "function": _CALL._asdict()}
    answer: dict[str, Any] = {"role": "assistant", "tool_calls": [call]}
    tools = [{"type": "function", "function": _FUNCTION}]
    apply = functools.partial(tokenizer.apply_chat_template, tools=tools)
    try:
        whole = apply([_QUESTION, answer])
        prompts = [apply([_QUESTION], add_generation_prompt=header) for header in (True, False)]
    except ValueError:  # it has no template, or one without tools
        return []
    return [whole[_num_shared(prompt, whole) :] for prompt in prompts]


def _num_shared(prompt: list[int], whole: list[int]) -> int:
    pairs = enumerate(zip(prompt, whole, strict=False))
    return next((i for i, (one, other) in pairs if one != other), len(prompt))
