"""How much one row's settings may hold."""

import dataclasses
from typing import Any

from jax_infer.ops.checks import INT32_MAX, integer, refuse


@dataclasses.dataclass(frozen=True, kw_only=True)
class Limits:
    """How much a row's settings may hold. These fix the state's shapes.

    Attributes:
        stop_token_ids: Stop tokens, not counting the end-of-sequence tokens.
        logit_bias: Entries of the bias.
        bad_word_tokens: Tokens in all the bad words together.
        logprobs: Alternatives reported beside a token.
    """

    stop_token_ids: int = 32
    logit_bias: int = 1024
    bad_word_tokens: int = 2048
    logprobs: int = 20

    def __post_init__(self) -> None:
        for name, value in list(vars(self).items()):
            object.__setattr__(self, name, integer(f"limits.{name}", value, low=0, high=INT32_MAX))

    def _admit(self, limit: str, what: str, count: int) -> None:
        if count > (most := getattr(self, limit)):
            raise ValueError(
                f"{what} must be at most {most}, got {count}: "
                f"in Python, pass limits=Limits({limit}={count}) to allow it"
            )


def checked_limits(limits: Any) -> Limits:
    if not isinstance(limits, Limits):
        raise refuse("limits", "a Limits", limits)
    return limits
