"""One output, as the host hears of its tokens."""

from typing import Any

from jax_infer.engine.results import CompletionOutput, Logprobs, logprobs_of
from jax_infer.engine.text_stream import TextStream, whole_text
from jax_infer.engine.tokenizer import Tokenizer
from jax_infer.sampling import FinishReason, SamplingParams

_REASONS: dict[int, Any] = {reason: reason.name.lower() for reason in FinishReason}


class Generation:
    def __init__(
        self, prompt: list[int], params: SamplingParams, tokenizer: Tokenizer | None
    ) -> None:
        self.prompt = prompt
        self.token_ids: list[int] = []
        self.finish_reason: int = FinishReason.RUNNING
        self.prompt_logprobs: list[Logprobs | None] | None = None
        self._params, self._tokenizer = params, tokenizer
        self._logprobs: list[Logprobs] | None = None if params.logprobs is None else []
        # Only stop strings need the text before the end.
        self._stream, self._text = None, ""
        if tokenizer and params.stop:
            self._stream = TextStream(tokenizer, prompt, params.stop, params.min_tokens)

    def add(self, out: Any, row: int) -> None:
        """Take a step's result from a `SampleOutput` on the host."""
        token, self.finish_reason = out.token_ids[row], out.finish_reason[row]
        if token < 0:
            return
        self.token_ids.append(token)
        if self._logprobs is not None:
            top = out.top_token_ids[row].tolist(), out.top_logprobs[row].tolist()
            self._logprobs.append(logprobs_of(token, out.logprobs[row], *top))
        # A stop token is not part of the text, but may be one of the stop strings.
        stopped = self.finish_reason == FinishReason.STOP
        if self._stream and (not stopped or token in self._stream.stop_tokens):
            self._text += self._stream.add(token)
            if self._stream.stopped_by:
                self.finish_reason = FinishReason.STOP

    def output(self) -> CompletionOutput:
        tokens, stopped = self.token_ids, self.finish_reason == FinishReason.STOP
        text, stop_reason = "", None
        if self._stream:
            text, stop_reason = self._text + self._stream.finish(), self._stream.stopped_by
        elif self._tokenizer:
            text = whole_text(self._tokenizer, self.prompt, tokens[:-1] if stopped else tokens)
        by_token = stopped and tokens[-1] in (self._params.stop_token_ids or ())
        return CompletionOutput(
            text=text,
            token_ids=tokens,
            finish_reason=_REASONS[self.finish_reason],
            logprobs=self._logprobs,
            stop_reason=tokens[-1] if by_token else stop_reason,
        )
