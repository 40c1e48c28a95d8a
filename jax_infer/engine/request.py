"""From a call's prompts and settings to checked requests."""

import dataclasses
import hashlib
import itertools
import struct
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, NotRequired, TypedDict

import numpy as np

from jax_infer.engine.adapters import Adapter
from jax_infer.engine.cache.capacity import Capacity
from jax_infer.ops import checks
from jax_infer.ops.checks import length, prefixed, refuse
from jax_infer.sampling import Limits, SamplingParams
from jax_infer.sampling.params import frozen, replace_unchecked
from jax_infer.sampling.row_format import RowFormat
from jax_infer.text.chat import ChatEncoder, Variables
from jax_infer.text.matcher import GrammarCompiler, Matcher
from jax_infer.text.tokenizer import Tokenizer

# A scored request draws one token too, which is dropped.
_SCORING = SamplingParams(temperature=0, seed=0, max_tokens=1, prompt_logprobs=1, detokenize=False)


class TextPrompt(TypedDict):
    """A prompt shares cached prefixes only with those that have the same `cache_salt`."""

    prompt: str
    cache_salt: NotRequired[str]


class TokensPrompt(TypedDict):
    prompt_token_ids: Sequence[int]
    cache_salt: NotRequired[str]


class ScoredTokens(NamedTuple):
    """`token_ids[start:]` get logprobs. They are the prompt's, and may go one token past it."""

    token_ids: np.ndarray
    start: int

    @property
    def stop(self) -> int:
        return len(self.token_ids)


@dataclasses.dataclass(frozen=True, eq=False)
class Request:
    """One prompt, for which the engine can generate `params.n` outputs."""

    text: str | None  # None if it came as token ids
    prompt: np.ndarray
    params: SamplingParams  # as the user gave them
    row_params: list[SamplingParams]  # what the sampler gets for each output
    max_tokens: int  # within the model's length and the KV cache
    id: int = 0
    salt: bytes | None = None  # the root of its keys in the prefix cache, or None to stay out of it
    fork_position: int = 0  # other sequences are likely to share exactly this many tokens
    scored: ScoredTokens | None = None
    matchers: Sequence[Matcher] = ()  # for each output, at the start of its grammar
    adapter: Adapter | None = None

    def with_adapter(self, adapter: Adapter | None) -> "Request":
        """It then shares cached prefixes only with requests whose adapter has the same weights."""
        if adapter is None:
            return self
        salt = self.salt and hashlib.sha256(self.salt + adapter.key).digest()
        return dataclasses.replace(self, adapter=adapter, salt=salt)


class _Encoded(NamedTuple):
    text: str | None
    token_ids: Any  # not checked yet
    cache_salt: str | None = None


def is_conversation(prompt: Any) -> bool:
    return isinstance(prompt, list | tuple) and bool(prompt) and isinstance(prompt[0], Mapping)


class RequestBuilder:
    """Tokenises and checks, on the caller's thread."""

    def __init__(
        self,
        capacity: Capacity,
        row_format: RowFormat,
        tokenizer: Tokenizer | None,
        *,
        caches_prefixes: bool,
    ) -> None:
        self._capacity, self._row_format, self._tokenizer = capacity, row_format, tokenizer
        self._chats = ChatEncoder(tokenizer) if tokenizer else None
        self._grammars = GrammarCompiler(tokenizer, row_format) if tokenizer else None
        self._caches_prefixes, self._ids = caches_prefixes, itertools.count()

    def build(
        self,
        prompts: Sequence[Any],
        params: Sequence[SamplingParams],
        variables: Variables,
        *,
        are_chats: bool = False,
        template: str | None = None,
        name: str | None = None,
    ) -> list[Request]:
        """An error calls a prompt by its index, or by `name`."""
        settings: dict[int, Any] = {}  # by identity, as one often serves them all
        requests = []
        for index, (prompt, own) in enumerate(zip(prompts, params, strict=True)):
            is_chat = are_chats or is_conversation(prompt)
            called = name or f"{'conversation' if is_chat else 'prompt'} {index}"
            if variables is not None and not is_chat:
                raise refuse(called, "a conversation, to go with chat_template_kwargs", prompt)
            with prefixed(called):
                encoded = self._encode(prompt, is_chat, variables, template)
            if id(own) not in settings:
                kept = frozen(own)
                settings[id(own)] = (
                    kept,
                    row_settings(kept, self._tokenizer, self._row_format.limits),
                )
            requests.append(self._checked(called, encoded, *settings[id(own)]))
        return requests

    def build_for_scoring(
        self, contexts: Sequence[Any], continuations: Sequence[Any], variables: Variables
    ) -> list[Request]:
        """A request for each continuation. One context serves them all."""
        if contexts and isinstance(contexts[0], Mapping) and "role" in contexts[0]:
            contexts = [contexts]  # these were the messages of one conversation
        if len(contexts) == 1:
            contexts = [contexts[0]] * len(continuations)
        if len(contexts) != len(continuations):
            raise ValueError(
                f"contexts must be one, or one for each of {len(continuations)} continuations, "
                f"got {len(contexts)}"
            )
        rows, requests = row_settings(_SCORING, None, self._row_format.limits), []
        encoded: dict[int, _Encoded] = {}  # by identity, as one context often serves them all
        for index, (context, continuation) in enumerate(zip(contexts, continuations, strict=True)):
            with prefixed(name := f"pair {index}"):
                if not (is_chat := is_conversation(context)) and variables is not None:
                    raise refuse("the context", "a conversation, for chat_template_kwargs", context)
                if id(context) not in encoded:
                    encoded[id(context)] = self._encode(context, is_chat, variables)
                scored = self._joined(context, encoded[id(context)], continuation)
            fed = _Encoded(None, scored.token_ids[:-1], encoded[id(context)].cache_salt)
            request = self._checked(name, fed, _SCORING, rows)
            fork = scored.start - 1 if request.salt else 0
            requests.append(dataclasses.replace(request, scored=scored, fork_position=fork))
        return requests

    def _encode(
        self, prompt: Any, is_chat: bool, variables: Variables = None, template: str | None = None
    ) -> _Encoded:
        if is_chat:
            self._needs_tokenizer()
            assert self._chats
            return _Encoded(*self._chats.encode(prompt, variables, template))
        if isinstance(prompt, Mapping):
            return self._encode_mapping(prompt)
        if isinstance(prompt, str):
            return _Encoded(prompt, self._needs_tokenizer().encode(prompt))
        return _Encoded(None, prompt)

    def _encode_mapping(self, prompt: Mapping[Any, Any]) -> _Encoded:
        """As in vLLM, ids take precedence over a text that comes with them."""
        text, ids, salt = map(prompt.get, keys := ("prompt", "prompt_token_ids", "cache_salt"))
        if prompt.keys() - set(keys) or (text is None and ids is None):
            expected = "'prompt' or 'prompt_token_ids', and perhaps 'cache_salt'"
            raise refuse("its keys", expected, list(prompt))
        if not isinstance(text, str | None):
            raise refuse("'prompt'", "a text", text)
        ids = self._needs_tokenizer().encode(text or "") if ids is None else ids
        return _Encoded(text, ids, None if salt is None else checks.text("cache_salt", salt))

    def _joined(self, context: Any, encoded: _Encoded, continuation: Any) -> ScoredTokens:
        """Two texts are tokenised as one. A token that spans both counts as the continuation's."""
        vocab_size, longest = self._row_format.vocab_size, self._row_format.max_len
        start = length("the context", before := encoded.token_ids, "a text or a list of token ids")
        if not length("the continuation", continuation, "a text or a list of token ids"):
            raise ValueError("the continuation is empty")
        is_plain_text = isinstance(context, str) or (
            isinstance(context, Mapping) and context.get("prompt_token_ids") is None
        )
        if isinstance(continuation, str) and is_plain_text:
            whole = self._needs_tokenizer().encode(f"{encoded.text}{continuation}")
            same = itertools.takewhile(
                lambda pair: pair[0] == pair[1], zip(before, whole, strict=False)
            )
            start = sum(1 for _ in same)
            before, continuation = whole[:start], whole[start:]
        elif isinstance(continuation, str):
            continuation = self._needs_tokenizer().encode(continuation, add_special=False)
        if not start:
            raise ValueError("the context has no token of its own: start it with the BOS or EOS")
        if (total := start + len(continuation)) > longest:
            raise ValueError(f"its {total} tokens are more than max_model_len={longest}")
        parts = ("the context", before), ("the continuation", continuation)
        ids = [checks.token_ids(name, part, vocab_size) for name, part in parts]
        return ScoredTokens(np.array(ids[0] + ids[1], np.int32), start)

    def _checked(
        self, name: str, encoded: _Encoded, params: SamplingParams, rows: list[SamplingParams]
    ) -> Request:
        tokens = length(name, encoded.token_ids, "a text or a list of token ids")
        max_tokens = self._capacity.max_tokens(name, tokens, params.max_tokens, params.min_tokens)
        prompt = self._row_format.check(name, encoded.token_ids, rows[0])
        if params.max_tokens is None and tokens + max_tokens < self._row_format.max_len:
            # The KV cache is what limits this output, so the sampler gets that limit as max_tokens.
            rows = [replace_unchecked(row, max_tokens=max_tokens) for row in rows]
        matchers: Sequence[Matcher] = ()
        if params.structured_outputs and self._grammars:
            with prefixed(name):
                matchers = self._grammars.matchers(params, prompt)
        number, salt = next(self._ids), None
        if self._caches_prefixes or params.n > 1:  # a request's own outputs always share
            owner = encoded.cache_salt if self._caches_prefixes else number
            salt = hashlib.sha256(repr(owner).encode()).digest()
        return Request(
            encoded.text,
            prompt,
            params,
            rows,
            max_tokens,
            id=number,
            salt=salt,
            fork_position=tokens - 1 if params.n > 1 else 0,
            scored=None if params.prompt_logprobs is None else ScoredTokens(prompt, 1),
            matchers=matchers,
        )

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
    if params.structured_outputs and tokenizer is None:
        raise ValueError("structured_outputs needs a tokenizer, and this model has none")
    limits._admit("logprobs", "prompt_logprobs", params.prompt_logprobs or 0)
    first = replace_unchecked(params, n=1, stop=None, prompt_logprobs=None, structured_outputs=None)
    if params.bad_words:
        first = dataclasses.replace(first, bad_words=list(_as_ids(params.bad_words, tokenizer)))
    if (seed := params.seed) is None:
        return [first] * params.n
    return [first, *(replace_unchecked(first, seed=_seed_of(seed, i)) for i in range(1, params.n))]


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
