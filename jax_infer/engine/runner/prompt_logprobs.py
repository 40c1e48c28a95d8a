"""The logprobs of prompts' own tokens, a few positions at a time so that logits stay small."""

import itertools
from collections.abc import Callable, Sequence

import jax
import numpy as np

from jax_infer.engine.outputs import logprobs_of
from jax_infer.engine.scheduler import Chunk
from jax_infer.ops.sampling.sample_rows import Scores

POSITIONS_AT_A_TIME = 256


def is_scored(chunk: Chunk) -> bool:
    """Whether this chunk yields prompt logprobs that its request wants and does not have yet."""
    so_far, size = chunk.sequence.prompt_logprobs, len(chunk.sequence.request.prompt)
    return so_far is not None and max(len(so_far), chunk.start + 1) < size


def _predicted(chunk: Chunk) -> np.ndarray:
    return chunk.sequence.request.prompt[chunk.start + 1 : chunk.stop + 1]


class PromptScores:
    """Starts the scoring of a step's chunks, each given with its offset among the step's tokens.

    `score(offsets, tokens, alternatives)` scores each token by the logits at its offset.
    """

    def __init__(self, chunks: Sequence[tuple[Chunk, int]], score: Callable[..., Scores]) -> None:
        self._chunks = [chunk for chunk, _ in chunks]
        jobs = np.concatenate([_jobs(*pair) for pair in chunks])
        jobs = np.pad(jobs, ((0, -len(jobs) % POSITIONS_AT_A_TIME), (0, 0)))
        parts = jobs.reshape(-1, POSITIONS_AT_A_TIME, jobs.shape[1])
        self._parts = [jax.copy_to_host_async(score(*part.T)) for part in parts]

    def deliver(self) -> None:
        """Wait for the scores, and give them to their requests."""
        scores = itertools.chain.from_iterable(
            zip(*(column.tolist() for column in part), strict=True) for part in self._parts
        )
        for chunk in self._chunks:
            entries = [logprobs_of(token, *next(scores)) for token in _predicted(chunk).tolist()]
            if (so_far := chunk.sequence.prompt_logprobs) is not None:
                so_far[chunk.start + 1 : chunk.stop + 1] = entries


def _jobs(chunk: Chunk, offset: int) -> np.ndarray:
    tokens = _predicted(chunk)
    alternatives = np.full_like(tokens, chunk.sequence.request.params.prompt_logprobs)
    return np.stack([offset + np.arange(len(tokens)), tokens, alternatives], axis=1, dtype=np.int32)
