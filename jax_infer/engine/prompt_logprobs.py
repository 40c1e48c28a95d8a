"""The logprobs of prompts' own tokens, a few positions at a time so that logits stay small."""

import dataclasses
import itertools
from collections.abc import Callable, Iterator, Sequence

import jax
import numpy as np

from jax_infer.engine.results import Logprobs, logprobs_of
from pallas_kernels.logprobs import Scores

POSITIONS_AT_A_TIME = 256


@dataclasses.dataclass(frozen=True)
class ScoredPrompt:
    index: int  # of its request
    start: int  # in the step's packed run
    token_ids: np.ndarray
    alternatives: int


class PromptScores:
    """Starts the scoring of a step's prompts. Reading the results waits for it.

    `score(places, tokens, alternatives)` scores each token by the logits at its place in the run.
    """

    def __init__(
        self, prompts: Sequence[ScoredPrompt], score: Callable[..., Scores], run_length: int
    ) -> None:
        self._prompts = prompts
        size = min(POSITIONS_AT_A_TIME, run_length)
        jobs = np.concatenate([_jobs(prompt) for prompt in prompts])
        chunks = np.pad(jobs, ((0, -len(jobs) % size), (0, 0))).reshape(-1, size, jobs.shape[1])
        self._chunks = [jax.copy_to_host_async(score(*chunk.T)) for chunk in chunks]

    def __iter__(self) -> Iterator[tuple[int, list[Logprobs | None]]]:
        """Each request's index and logprobs. Nothing predicts a first token, so it has None."""
        scores = itertools.chain.from_iterable(
            zip(*(column.tolist() for column in chunk), strict=True) for chunk in self._chunks
        )
        for prompt in self._prompts:
            rest = [logprobs_of(token, *next(scores)) for token in prompt.token_ids[1:].tolist()]
            yield prompt.index, [None, *rest]


def _jobs(prompt: ScoredPrompt) -> np.ndarray:
    tokens = prompt.token_ids[1:]
    places = prompt.start + np.arange(len(tokens), dtype=np.int32)
    return np.stack([places, tokens, np.full_like(tokens, prompt.alternatives)], axis=1)
