"""One output, as the host hears of its tokens."""

import queue
import time
from typing import Any

import numpy as np

from jax_infer.engine.outputs import CompletionOutput, Logprobs, logprobs_of
from jax_infer.engine.runner.step import StepResults
from jax_infer.engine.scheduler import Request
from jax_infer.sampling import FinishReason, SamplingParams
from jax_infer.text.detokenizer import Detokenizer, whole_text
from jax_infer.text.tokenizer import Tokenizer

_REASONS: dict[int, Any] = {reason: reason.name.lower() for reason in FinishReason}


class Caller:
    """What the outputs of one call tell the thread that waits for them."""

    def __init__(self, *, streaming: bool = False) -> None:
        self.streaming = streaming
        self.start = time.perf_counter()
        self.settled = 0  # how much of their `max_tokens` they have used or given up
        self.news: queue.SimpleQueue[None] = queue.SimpleQueue()


class Generation(Request):
    """A request with its tokens. `row_params` has its seed, and nothing that the host does."""

    def __init__(
        self,
        prompt: np.ndarray,
        params: SamplingParams,
        row_params: SamplingParams,
        *,
        max_tokens: int,
        caller: Caller,
        tokenizer: Tokenizer | None,
        scores_prompt: bool,
    ) -> None:
        super().__init__(len(prompt), len(prompt) + max_tokens)
        self.prompt, self.params, self.row_params, self.caller = prompt, params, row_params, caller
        self.token_ids: list[int] = []
        self.logprobs: list[Logprobs] | None = None if params.logprobs is None else []
        self.prompt_logprobs: list[Logprobs | None] | None = [None] if scores_prompt else None
        self.pieces: list[str] = []  # of text, one for each token, if it is needed before the end
        self.seconds: list[float] = []  # an entry here is what makes a token count as heard
        self.finish_reason: int = FinishReason.RUNNING
        self.started = False
        self.over = False  # finished, cancelled or failed
        self.fault: str | None = None  # how the host and the device disagreed, if it failed
        self._tokenizer = tokenizer
        self._text: Detokenizer | None = None

    def tokens(self, start: int, stop: int) -> np.ndarray:
        """Part of the prompt and output together."""
        before, after = (max(i - len(self.prompt), 0) for i in (start, stop))
        output = np.array(self.token_ids[before:after], np.int32)
        return np.concatenate([self.prompt[start:stop], output])

    def add(self, out: StepResults, row: int, now: float) -> None:
        token, reason = out.token_ids[row], out.finish_reason[row]
        if token < 0:
            self.finish_reason = reason
            return
        self.token_ids.append(token)
        if self.logprobs is not None:
            top = out.top_token_ids[row].tolist(), out.top_logprobs[row].tolist()
            self.logprobs.append(logprobs_of(token, out.logprobs[row], *top))
        if self._tokenizer and (self.params.stop or self.caller.streaming):
            text = self._text = self._text or self._text_stream(self._tokenizer)
            # A stop token is not part of the text, but a special one may complete a stop string.
            shown = reason != FinishReason.STOP or token in self._tokenizer.special_tokens
            self.pieces.append(text.add(token) if shown else "")
            reason = FinishReason.STOP if text.stopped_by else reason
        self.finish_reason = reason
        self.seconds.append(now - self.caller.start)

    def restart(self) -> None:
        """Forget a token that an exception left half added, and all that the scheduler gave."""
        if len(self.token_ids) > (heard := len(self.seconds)):
            self.finish_reason, self._text = FinishReason.RUNNING, None
            for entries in (self.pieces, self.logprobs or [], self.token_ids):
                del entries[heard:]
        super().__init__(len(self.prompt) + len(self.token_ids), self.end)

    def _text_stream(self, tokenizer: Tokenizer) -> Detokenizer:
        """One that has seen all tokens but the latest."""
        stop = self.params.stop or ()
        text = Detokenizer(tokenizer, self.prompt.tolist(), stop, self.params.min_tokens)
        for token in self.token_ids[:-1]:
            text.add(token)
        return text

    def raise_if_failed(self) -> None:
        if self.fault:
            raise RuntimeError(
                f"the host and the device disagree ({self.fault}), so the output cannot be "
                "trusted. This is a fault in jax_infer or below it. The LLM can be used again."
            )

    def output(self) -> CompletionOutput:
        self.raise_if_failed()
        tokens, stopped = self.token_ids, self.finish_reason == FinishReason.STOP
        text, stop_reason = "", None
        if self._text:
            text, stop_reason = "".join(self.pieces) + self._text.finish(), self._text.stopped_by
        elif self._tokenizer:
            shown = tokens[:-1] if stopped else tokens
            text = whole_text(self._tokenizer, self.prompt.tolist(), shown)
        by_token = stopped and tokens[-1] in (self.params.stop_token_ids or ())
        return CompletionOutput(
            text=text,
            token_ids=tokens,
            finish_reason=_REASONS[self.finish_reason],
            logprobs=self.logprobs,
            stop_reason=tokens[-1] if by_token else stop_reason,
            token_seconds=self.seconds,
        )
