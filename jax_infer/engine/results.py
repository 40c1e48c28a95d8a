"""What `LLM` returns, in vLLM's shapes."""

import dataclasses
from collections.abc import Sequence
from typing import Literal, TypeAlias


@dataclasses.dataclass(frozen=True, kw_only=True)
class Logprob:
    logprob: float


Logprobs: TypeAlias = dict[int, Logprob]


def logprobs_of(
    token: int, logprob: float, top_token_ids: Sequence[int], top_logprobs: Sequence[float]
) -> Logprobs:
    """One position's entry: its own token, then the likeliest ones in order."""
    pairs = (token, logprob), *zip(top_token_ids, top_logprobs, strict=True)
    return {i: Logprob(logprob=value) for i, value in pairs if i >= 0}


@dataclasses.dataclass(frozen=True, kw_only=True)
class CompletionOutput:
    """One continuation of a prompt.

    Attributes:
        text: Without special tokens, the stop token or the stop string. Empty with no tokenizer.
        token_ids: With the stop token, or up to the token that completed the stop string.
        finish_reason: "error" means that the model's logits held NaN, or that no token was allowed.
        logprobs: For each step, the chosen token's and then the likeliest tokens', if asked for.
        stop_reason: The one of `stop` or `stop_token_ids` that ended it, if any did.
    """

    text: str
    token_ids: list[int]
    finish_reason: Literal["stop", "length", "error"]
    logprobs: list[Logprobs] | None
    stop_reason: str | int | None = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class RequestOutput:
    """The result for one prompt.

    Attributes:
        prompt: None if it was given as token ids.
        outputs: One for each of `n`.
        prompt_logprobs: If asked for, an entry for each token of the prompt. The first is None.
    """

    prompt: str | None
    prompt_token_ids: list[int]
    outputs: list[CompletionOutput]
    prompt_logprobs: list[Logprobs | None] | None = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class Stats:
    """How many programs an `LLM` has compiled while generating, and how long that took."""

    compilations: int = 0
    compile_seconds: float = 0.0
