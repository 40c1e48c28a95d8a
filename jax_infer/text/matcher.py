"""Which tokens a grammar allows next, as bitmasks for the sampler. llguidance works that out."""

import dataclasses
import functools
import itertools
import threading
import types
from collections.abc import Callable, Sequence
from typing import NamedTuple, Self

import llguidance
import numpy as np
from llguidance.numpy import consume_token_par, fill_next_token_bitmask_par

from jax_infer.sampling import SamplingParams, StructuredOutputsParams
from jax_infer.sampling.row_format import RowFormat
from jax_infer.text import grammars
from jax_infer.text.compiling import compile_expression, readable
from jax_infer.text.replies import END_OF_THINKING, ends_in_think_tag
from jax_infer.text.tokenizer import Tokenizer

# Copies of a compiled grammar share its lexer, which caches much of their work. But they also take
# turns at it, so a batch needs several compilations to fill its masks in parallel.
_OUTPUTS_PER_COMPILATION = 16
_COMPILATIONS_KEPT = 64
_FEWEST_TO_ADVANCE_IN_PARALLEL = 64  # fewer take less time than handing them to other threads
# Where all that a "slice" matches may come next, llguidance allows its tokens at once. It then
# tries each other token. With only its own lengths of 10 and 30, many are left near a `maxLength`.
# A slice for every length is no faster than these, and takes more memory.
_STRING_LENGTHS = "{1,7}", "{1,10}", "{1,15}", "{1,20}", "{1,30}", "+"
_SLICES = [r"[ \t\n\r]+", *(rf'[^"\\\x00-\x1F\x7F]{length}' for length in _STRING_LENGTHS)]


class _Compiled(NamedTuple):
    start: llguidance.LLMatcher  # only to be copied
    compile_again: Callable[[], llguidance.LLMatcher]


@dataclasses.dataclass
class Matcher:
    """Follows one output through its grammar. Only one thread at a time may use it."""

    _state: llguidance.LLMatcher
    _compile_again: Callable[[], llguidance.LLMatcher]
    _allowed: np.ndarray | None  # the request's `allowed_token_ids`, as a bitmask
    _stop_token_ids: Sequence[int]
    _tokens: list[int] = dataclasses.field(default_factory=list)

    def copy(self) -> Self:
        return dataclasses.replace(self, _state=self._state.deep_copy(), _tokens=[*self._tokens])

    def after(self, token: int) -> Self | None:
        """A copy that has advanced, or None if the grammar does not allow that token."""
        if token < 0:
            return None
        (later := self.copy())._tokens.append(token)
        is_allowed = later._state.try_consume_tokens([token])
        # An error need not be the token's fault: `_finish` compiles the grammar again, and decides.
        return later if is_allowed or later._state.is_error() else None

    def error(self) -> str | None:
        """Which of llguidance's limits on its work keeps it from going on, if any does."""
        self._state.compute_bitmask()
        return readable(self._state.get_error()) or None

    def _finish(self, mask: np.ndarray) -> None:
        """Turn llguidance's mask into the sampler's."""
        if self._state.is_error():  # perhaps other outputs have filled the lexer that it shares
            self._state = self._compile_again()
            self._state.consume_tokens(self._tokens)
            fill_next_token_bitmask_par(_executor(), [(self._state, 0)], mask[None])
        if self._state.is_error():  # llguidance would end the output as if it were complete
            mask[:] = 0
        elif self._stop_token_ids and self._state.is_accepting():
            for token in self._stop_token_ids:
                mask.view(np.uint32)[token >> 5] |= 1 << (token & 31)
        if self._allowed is not None:
            mask &= self._allowed


def advance(drawn: Sequence[tuple[Matcher, int]]) -> None:
    """Move each matcher past the token that its output has drawn."""
    for matcher, token in drawn:
        matcher._tokens.append(token)
    pairs = [(matcher._state, token) for matcher, token in drawn]
    if len(pairs) >= _FEWEST_TO_ADVANCE_IN_PARALLEL:
        consume_token_par(_executor(), pairs)
    else:
        for state, token in pairs:
            state.consume_token(token)


def fill_masks(matchers: Sequence[Matcher | None], masks: np.ndarray) -> None:
    """Write the tokens that each allows next into its row. None allows them all."""
    if pairs := [(matcher._state, row) for row, matcher in enumerate(matchers) if matcher]:
        fill_next_token_bitmask_par(_executor(), pairs, masks)  # which releases the GIL
    for matcher, mask in zip(matchers, masks, strict=True):
        if matcher:
            matcher._finish(mask)
        else:
            mask[:] = -1


def along(matcher: Matcher | None, drafts: Sequence[int]) -> list[Matcher | None]:
    """For each position of a round. None is one that no output can reach, or has no grammar."""
    matchers = [matcher]
    for token in drafts:
        matchers.append(matcher := matcher and matcher.after(token))
    return matchers


class GrammarCompiler:
    """For one model. Any thread may use it, and compiling releases the GIL."""

    def __init__(self, tokenizer: Tokenizer, row_format: RowFormat) -> None:
        self._tokenizer, self._row_format, self._outputs = tokenizer, row_format, itertools.count()
        vocabulary = _Vocabulary(tokenizer, row_format)
        self._compile = functools.lru_cache(_COMPILATIONS_KEPT)(
            functools.partial(_compile, vocabulary)
        )

    def matchers(self, params: SamplingParams, prompt: np.ndarray) -> list[Matcher]:
        """To copy, one for each of the `n` outputs. A fault in the grammar is a `ValueError`."""
        form, is_reasoning = params.structured_outputs, ends_in_think_tag(self._tokenizer, prompt)
        settings = self._row_format.allowed_bitmask(params), params.stop_token_ids or ()
        groups = (next(self._outputs) // _OUTPUTS_PER_COMPILATION for _ in range(params.n))
        return [Matcher(*self._compile(form, is_reasoning, group), *settings) for group in groups]


class _Vocabulary:
    """The tokens by the bytes that the detokeniser gives, so that a grammar is about the text."""

    def __init__(self, tokenizer: Tokenizer, row_format: RowFormat) -> None:
        self._tokenizer, self._row_format, self._lock = tokenizer, row_format, threading.Lock()
        end = tokenizer.token_id(END_OF_THINKING)
        self.special_end_of_thinking = end if end in tokenizer.special_tokens else None

    def indexed(self) -> llguidance.LLTokenizer:
        with self._lock:  # it takes a second to build, and many requests may be the first
            return self._index

    @functools.cached_property
    def _index(self) -> llguidance.LLTokenizer:
        size, eos = self._row_format.vocab_size, list(self._row_format.eos_token_ids)
        if not eos:
            raise ValueError("structured_outputs needs an end-of-sequence token, and there is none")
        described = types.SimpleNamespace(
            tokens=list(map(self._tokenizer.token_bytes, range(size))),
            special_token_ids=[t for t in {*self._tokenizer.special_tokens, *eos} if t < size],
            eos_token_id=eos[0],
            bos_token_id=None,
        )
        wrapped = llguidance.TokenizerWrapper(described)
        return llguidance.LLTokenizer(wrapped, eos_token=eos, slices=_SLICES)


def _compile(
    vocabulary: _Vocabulary,
    form: StructuredOutputsParams,
    is_reasoning: bool,
    _group: int,  # only a part of the cache's key, so that each group of outputs gets its own
) -> _Compiled:
    output = grammars.expression(form)
    if is_reasoning:
        output = grammars.after_reasoning(output, vocabulary.special_end_of_thinking)
    compile_ = functools.partial(compile_expression, vocabulary.indexed(), output)
    if error := (start := compile_()).get_error():
        fault = readable(error, with_position=bool(form.grammar))
        raise ValueError(f"structured_outputs cannot be enforced: {fault}")
    return _Compiled(start, compile_)


@functools.cache
def _executor() -> llguidance.LLExecutor:
    return llguidance.LLExecutor()
