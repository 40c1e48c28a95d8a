"""One output of a request: its tokens so far, and its place in the batch."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from jax_infer.engine.events import Events
from jax_infer.engine.outputs import Logprobs, TokenText, logprobs_of
from jax_infer.engine.request import Request
from jax_infer.engine.runner.step import StepResults
from jax_infer.sampling import FinishReason

_STOP = FinishReason.STOP.value

# Takes each token, and whether it is a stop token. Says whether the output ends with it.
StopCheck = Callable[[int, bool], bool]


class Sequence:
    """Only the engine's thread writes to a sequence. Callers may read its outputs at any time."""

    def __init__(
        self,
        request: Request,
        index: int,
        events: Events,
        stop_check: StopCheck | None = None,
        token_text: TokenText | None = None,
    ) -> None:
        self.request, self.events, self._stop_check = request, events, stop_check
        self.token_text = token_text
        self.row_params = request.row_params[index]  # which gets a seed if it has none
        # Only for the engine's thread. `Stepper` advances those of a whole step together.
        self.matcher = request.matchers[index].copy() if request.matchers else None

        self.token_ids: list[int] = []
        self.logprobs: list[Logprobs] | None = None if request.params.logprobs is None else []
        self.prompt_logprobs: list[Logprobs | None] | None = None
        if request.scored and index == 0:
            self.prompt_logprobs = [None] * request.scored.start
        self.weight_versions: list[int] = []
        self.finish_reason: int = FinishReason.RUNNING
        self.ends_in_stop_token = False
        self.grammar_error: str | None = None
        self.token_seconds: list[float] = []

        self.has_started = False
        self.num_cached: int | None = None  # of its prompt's tokens, when it first started
        self.restarted_at = -1  # how many tokens it had when new weights last preempted it
        self.page_keys: list[bytes] = []  # of its first pages, as far as they have been hashed
        self.is_retired = False  # finished, cancelled or failed
        self.max_length = len(request.prompt) + request.max_tokens
        self.unschedule()

    def unschedule(self) -> None:
        """Forget what the scheduler has given it, and any tokens that are still being drawn."""
        # The scheduler's count, which includes the tokens that the device is still sampling.
        self.length = self.num_known
        self.num_uncomputed = 0  # tokens that it has yet to prefill, once it is running
        self.num_draft_computed = 0  # positions that a draft's caches hold
        self.row = -1
        self.pages: list[int] = []
        self.window_pages: list[int] = []  # for the layers with a sliding window
        self.num_dropped_pages = 0  # so many of those lie before the window, and are given back
        self.branch_position = 0  # where it leaves the prefixes that were cached when it started
        self.num_published_pages = 0
        self.state_slot = self.adapter_slot = -1
        self.snapshot_positions: list[int] = []  # at which it has yet to publish a snapshot

    @property
    def num_known(self) -> int:
        """How many of its tokens, the prompt's included, the host has."""
        return len(self.request.prompt) + len(self.token_ids)

    @property
    def num_computed(self) -> int:
        """How many of a running sequence's tokens are in the caches, and known to the host.

        The last known token does not count: if it is a stop token, it may never be fed back.
        """
        return min(self.length - (self.num_uncomputed or 1), self.num_known - 1)

    @property
    def is_scoring_prompt(self) -> bool:
        scored, so_far = self.request.scored, self.prompt_logprobs
        return scored is not None and so_far is not None and len(so_far) < scored.stop

    @property
    def most_cached(self) -> int:
        """How many tokens it may take from the cache. Logits need a token to be computed."""
        if self.request.scored and self.is_scoring_prompt:
            return self.request.scored.start - 1
        return self.length - 1

    def progress(self) -> tuple[int, bool]:
        """For other threads: how many tokens they may read, and whether that is all of them."""
        count = len(self.token_seconds)  # which `append` writes last
        return count, bool(self.finish_reason) and count == len(self.token_ids)

    def tokens(self, start: int, stop: int) -> np.ndarray:
        """A span of the prompt and output together."""
        prompt = self.request.prompt
        first, last = (max(i - len(prompt), 0) for i in (start, stop))
        return np.concatenate([prompt[start:stop], np.array(self.token_ids[first:last], np.int32)])

    def record_weight_version(self, version: int) -> None:
        """For the tokens since the last call, which saves doing it at every step."""
        self.weight_versions += [version] * (len(self.token_ids) - len(self.weight_versions))

    def append(self, results: StepResults, row: int, now: float) -> None:
        token, reason = results.token_ids[row], results.finish_reason[row]
        if token < 0:
            self.grammar_error = self.matcher.error() if self.matcher else None
            self.finish_reason = reason
            return
        self.token_ids.append(token)
        if self.logprobs is not None:
            top: tuple[list[Any], ...] = ()
            if self.request.params.logprobs:
                top = results.top_token_ids[row].tolist(), results.top_logprobs[row].tolist()
            self.logprobs.append(logprobs_of(self.token_text, token, results.logprobs[row], *top))
        self.ends_in_stop_token = reason == _STOP
        if self._stop_check and self._stop_check(token, self.ends_in_stop_token):
            reason = _STOP
        self.finish_reason = reason
        self.token_seconds.append(now - self.events.start_time)


def any_grammar(sequences: Iterable[Sequence]) -> bool:
    return any(sequence.matcher for sequence in sequences)
