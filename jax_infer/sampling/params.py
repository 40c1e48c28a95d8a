"""One request's settings."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy as np

from jax_infer.ops import checks

_PENALTY = checks.Range("from -2 to 2", lambda x: np.abs(x) <= 2)
_REALS = {
    "temperature": checks.TEMPERATURE,
    "top_p": checks.TOP_P,
    "min_p": checks.MIN_P,
    "repetition_penalty": checks.POSITIVE,
    "frequency_penalty": _PENALTY,
    "presence_penalty": _PENALTY,
}
_OPTIONAL_INTEGERS = {"seed": (0, 2**64 - 1), "max_tokens": (1, None), "logprobs": (0, None)}
# Settings that are not supported, with the values that ask for nothing.
_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "n": (1,),
    "min_tokens": (0,),
    "stop": (None, (), []),
    "logprobs": (None, 0),
    "logprobs_mode": ("raw",),
    "prompt_logprobs": (None,),
    "logit_bias": (None, {}),
    "allowed_token_ids": (None,),
    "bad_words": (None, (), []),
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """How to sample one request, with vLLM's names and defaults.

    Attributes:
        temperature: Divides the logits. 0 is greedy.
        top_k: Keep exactly this many tokens. 0 and -1 keep all.
        top_p: Keep the fewest tokens that hold this share of the mass.
        min_p: Drop tokens less likely than this share of the likeliest.
        repetition_penalty: Divides positive logits of tokens in the prompt or the output, and
            multiplies negative ones.
        frequency_penalty: Subtracted for each time that a token is in the output.
        presence_penalty: Subtracted once if a token is in the output.
        seed: Makes the draws the same in any row of any batch.
        max_tokens: The most tokens to generate. None leaves only the limit on the whole length.
        stop_token_ids: Tokens that end the request, beside the end-of-sequence tokens.
        ignore_eos: Go on past end-of-sequence tokens. `stop_token_ids` still apply.
        logprobs: 0 reports the chosen token's logprob under the model's raw logits.

    The other settings are not supported: any value that asks for something raises `ValueError`.
    """

    n: int = 1
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    seed: int | None = None
    max_tokens: int | None = 16
    min_tokens: int = 0
    stop: str | Sequence[str] | None = None
    stop_token_ids: Sequence[int] | None = None
    ignore_eos: bool = False
    logprobs: int | None = None
    logprobs_mode: Literal["raw", "processed"] = "raw"
    prompt_logprobs: int | None = None
    logit_bias: Mapping[int, float] | None = None
    allowed_token_ids: Sequence[int] | None = None
    bad_words: Sequence[str | Sequence[int]] | None = None

    def __post_init__(self) -> None:
        # What is stored is plain and immutable, whatever kind of number or list was given.
        store = functools.partial(object.__setattr__, self)
        for name, allowed in _REALS.items():
            store(name, allowed.scalar(name, getattr(self, name)))
        store("top_k", checks.integer("top_k", self.top_k, low=-1))
        for name, (low, high) in _OPTIONAL_INTEGERS.items():
            if (value := getattr(self, name)) is not None:
                store(name, checks.integer(name, value, low=low, high=high))
        store("ignore_eos", checks.flag("ignore_eos", self.ignore_eos))
        if self.stop_token_ids is not None:
            store("stop_token_ids", checks.token_id_set("stop_token_ids", self.stop_token_ids))
        for name, neutral in _UNSUPPORTED.items():
            value = getattr(self, name)
            if getattr(value, "ndim", 0) or value not in neutral:
                shown = " or ".join(map(repr, neutral[:2]))
                raise checks.refuse(name, f"{shown} (nothing else is supported yet)", value)
            if isinstance(value, list | dict):
                store(name, None)


def one_each(params: Any, prompts: int) -> list[SamplingParams]:
    """A `SamplingParams` for each prompt, from those or from one for all."""
    if isinstance(params, SamplingParams):
        return [params] * prompts
    if not isinstance(params, Sequence) or not all(isinstance(p, SamplingParams) for p in params):
        raise checks.refuse("params", "a SamplingParams or a list of them", params)
    if len(params) != prompts:
        raise ValueError(f"params must hold one for each of {prompts} prompts, got {len(params)}")
    return list(params)
