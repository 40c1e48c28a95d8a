"""From a call's prompts and settings to checked requests."""

import dataclasses
import functools
import hashlib
import struct
import threading
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from jax_infer.engine.capacity import Capacity
from jax_infer.ops.checks import length, prefixed, refuse
from jax_infer.sampling import Limits, SamplingParams
from jax_infer.sampling.params import reseeded
from jax_infer.sampling.row_format import RowFormat
from jax_infer.text.chat import ChatTemplate, Variables
from jax_infer.text.tokenizer import Tokenizer


@dataclasses.dataclass(frozen=True, eq=False)
class Request:
    """One prompt, for which the engine can generate `params.n` outputs."""

    text: str | None  # None if it came as token ids
    prompt: np.ndarray
    params: SamplingParams  # as the user gave them
    row_params: list[SamplingParams]  # what the sampler gets for each output
    max_tokens: int  # within the model's length and the KV cache


def is_conversation(prompt: Any) -> bool:
    return isinstance(prompt, list | tuple) and bool(prompt) and isinstance(prompt[0], Mapping)


class RequestBuilder:
    """Tokenises and checks, on the caller's thread."""

    def __init__(
        self, capacity: Capacity, row_format: RowFormat, tokenizer: Tokenizer | None
    ) -> None:
        self._capacity, self._row_format, self._tokenizer = capacity, row_format, tokenizer
        self._chat_lock = threading.Lock()  # encoding a chat changes its tokenizer's settings

    def build(
        self,
        prompts: Sequence[Any],
        params: Sequence[SamplingParams],
        variables: Variables,
        *,
        are_chats: bool = False,
        name: str | None = None,
    ) -> list[Request]:
        """An error calls a prompt by its index, or by `name`."""
        rows: dict[int, list[SamplingParams]] = {}  # by identity, as one often serves them all
        requests = []
        for index, (prompt, own) in enumerate(zip(prompts, params, strict=True)):
            is_chat = are_chats or is_conversation(prompt)
            called = name or f"{'conversation' if is_chat else 'prompt'} {index}"
            if variables is not None and not is_chat:
                raise refuse(called, "a conversation, to go with chat_template_kwargs", prompt)
            with prefixed(called):
                text, token_ids = self._encode(prompt, is_chat, variables)
            if id(own) not in rows:
                rows[id(own)] = row_settings(own, self._tokenizer, self._row_format.limits)
            requests.append(self._checked(called, text, token_ids, own, rows[id(own)]))
        return requests

    def _encode(self, prompt: Any, is_chat: bool, variables: Variables) -> tuple[str | None, Any]:
        if is_chat:
            with self._chat_lock:
                return self._chat_template.encode(prompt, variables)
        if isinstance(prompt, str):
            return prompt, self._needs_tokenizer().encode(prompt)
        return None, prompt

    def _checked(
        self,
        name: str,
        text: str | None,
        token_ids: Any,
        params: SamplingParams,
        rows: list[SamplingParams],
    ) -> Request:
        tokens = length(name, token_ids, "a text or a list of token ids")
        max_tokens = self._capacity.max_tokens(name, tokens, params.max_tokens, params.min_tokens)
        prompt = self._row_format.check(name, token_ids, rows[0])
        if params.max_tokens is None and tokens + max_tokens < self._row_format.max_len:
            # The KV cache is what limits this output, so the sampler gets that limit as max_tokens.
            rows = [dataclasses.replace(row, max_tokens=max_tokens) for row in rows]
        return Request(text, prompt, params, rows, max_tokens)

    @functools.cached_property
    def _chat_template(self) -> ChatTemplate:
        return ChatTemplate(self._needs_tokenizer())

    def _needs_tokenizer(self) -> Tokenizer:
        if self._tokenizer is None:
            raise ValueError("this model has no tokenizer.json: give token ids, or a tokenizer")
        return self._tokenizer


def row_settings(
    params: SamplingParams, tokenizer: Tokenizer | None, limits: Limits
) -> list[SamplingParams]:
    """The sampler's settings for each of the `n` outputs. Bad words become token ids."""
    if params.stop and tokenizer is None:
        raise ValueError("stop needs a tokenizer, and this model has none: use stop_token_ids")
    limits._admit("logprobs", "prompt_logprobs", params.prompt_logprobs or 0)
    bad_words = list(_as_ids(params.bad_words or (), tokenizer))
    first = dataclasses.replace(params, n=1, stop=None, prompt_logprobs=None, bad_words=bad_words)
    if (seed := params.seed) is None:
        return [first] * params.n
    return [first, *(reseeded(first, _seed_of(seed, i)) for i in range(1, params.n))]


def _seed_of(seed: int, sample: int) -> int:
    """A hash, since with `seed + sample` neighbouring seeds would share their outputs."""
    digest = hashlib.blake2b(struct.pack("<QQ", seed, sample), digest_size=8).digest()
    return int.from_bytes(digest, "little")


def _as_ids(
    words: Sequence[str | Sequence[int]], tokenizer: Tokenizer | None
) -> Iterator[Sequence[int]]:
    for word in words:
        if not isinstance(word, str):
            yield word
        elif tokenizer is None:
            raise ValueError("text in bad_words needs a tokenizer, and this model has none")
        elif spellings := tokenizer.spellings(word):
            yield from spellings
        else:
            raise ValueError(f"each of bad_words must have tokens, but {word!r} has none")
