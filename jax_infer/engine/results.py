"""What `LLM` returns, in vLLM's shapes."""

import dataclasses
from typing import Literal


@dataclasses.dataclass(frozen=True, kw_only=True)
class Logprob:
    logprob: float


@dataclasses.dataclass(frozen=True, kw_only=True)
class CompletionOutput:
    """One continuation of a prompt.

    Attributes:
        text: Without special tokens or the stop token. Empty if there is no tokenizer.
        token_ids: With the stop token.
        finish_reason: "error" means that the model's logits held NaN.
        logprobs: For each step, the chosen token's, if the request asked for them.
    """

    text: str
    token_ids: list[int]
    finish_reason: Literal["stop", "length", "error"]
    logprobs: list[dict[int, Logprob]] | None


@dataclasses.dataclass(frozen=True, kw_only=True)
class RequestOutput:
    """The result for one prompt. `prompt` is None if it was given as token ids."""

    prompt: str | None
    prompt_token_ids: list[int]
    outputs: list[CompletionOutput]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Stats:
    """How many programs an `LLM` has compiled while generating, and how long that took."""

    compilations: int = 0
    compile_seconds: float = 0.0
