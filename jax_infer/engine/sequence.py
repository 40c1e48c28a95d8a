"""One output of a request: its tokens so far, and its place in the batch."""

from collections.abc import Callable

import numpy as np

from jax_infer.engine.events import Events
from jax_infer.engine.outputs import Logprobs, logprobs_of
from jax_infer.engine.request import Request
from jax_infer.engine.runner.step import StepResults
from jax_infer.sampling import FinishReason

_STOP = FinishReason.STOP.value

# Takes each token, and whether it is a stop token. Says whether the output ends with it.
StopCheck = Callable[[int, bool], bool]


class Sequence:
    """Only the engine's thread writes to a sequence. Callers may read its outputs at any time."""

    def __init__(
        self, request: Request, index: int, events: Events, stop_check: StopCheck | None = None
    ) -> None:
        self.request, self.events, self._stop_check = request, events, stop_check
        self.row_params = request.row_params[index]  # the engine adds a seed if there is none

        self.token_ids: list[int] = []
        self.logprobs: list[Logprobs] | None = None if request.params.logprobs is None else []
        scores_prompt = request.params.prompt_logprobs is not None and index == 0
        self.prompt_logprobs: list[Logprobs | None] | None = [None] if scores_prompt else None
        self.finish_reason: int = FinishReason.RUNNING
        self.ends_in_stop_token = False
        self.token_seconds: list[float] = []

        self.has_started = False
        self.is_retired = False  # finished, cancelled or failed
        self.max_length = len(request.prompt) + request.max_tokens
        self.unschedule()

    def unschedule(self) -> None:
        """Forget what the scheduler has given it, and any token that is still being drawn."""
        # The scheduler's count, which includes a token that the device is still sampling.
        self.length = len(self.request.prompt) + len(self.token_ids)
        self.num_uncomputed = 0  # tokens that it has yet to prefill, once it is running
        self.row = -1
        self.pages: list[int] = []

    def progress(self) -> tuple[int, bool]:
        """For other threads: how many tokens they may read, and whether that is all of them."""
        count = len(self.token_seconds)  # which `append` writes last
        return count, bool(self.finish_reason) and count == len(self.token_ids)

    def tokens(self, start: int, stop: int) -> np.ndarray:
        """A span of the prompt and output together."""
        prompt = self.request.prompt
        first, last = (max(i - len(prompt), 0) for i in (start, stop))
        return np.concatenate([prompt[start:stop], np.array(self.token_ids[first:last], np.int32)])

    def append(self, results: StepResults, row: int, now: float) -> None:
        token, reason = results.token_ids[row], results.finish_reason[row]
        if token < 0:
            self.finish_reason = reason
            return
        self.token_ids.append(token)
        if self.logprobs is not None:
            top = results.top_token_ids[row].tolist(), results.top_logprobs[row].tolist()
            self.logprobs.append(logprobs_of(token, results.logprobs[row], *top))
        self.ends_in_stop_token = reason == _STOP
        if self._stop_check and self._stop_check(token, self.ends_in_stop_token):
            reason = _STOP
        self.finish_reason = reason
        self.token_seconds.append(now - self.events.start_time)
