"""What `LLM` takes as its `speculative_config`."""

import dataclasses
import os
from collections.abc import Mapping
from typing import Any, Self

from flax import nnx

from jax_infer.ops.checks import flag, integer, prefixed, refuse
from jax_infer.ops.sampling.ngram_draft import LONGEST_NGRAM, MOST_TOKENS, SHORTEST_NGRAM

_MODEL_KEYS = "model", "revision"
_KEYS_OF_METHOD = {
    "ngram": ("prompt_lookup_min", "prompt_lookup_max"),
    "draft_model": _MODEL_KEYS,
    "eagle3": _MODEL_KEYS,
    None: _MODEL_KEYS,
}
_COMMON_KEYS = "method", "num_speculative_tokens", "adaptive"


@dataclasses.dataclass(frozen=True, kw_only=True)
class SpeculativeConfig:
    """The keys are vLLM's, but for `adaptive`. docs/speculation.md describes each."""

    method: str | None = None  # None is whichever suits `model`
    model: Any = None
    revision: str | None = None
    num_speculative_tokens: int = 4
    prompt_lookup_min: int = SHORTEST_NGRAM
    prompt_lookup_max: int = LONGEST_NGRAM
    adaptive: bool = True

    @classmethod
    def parse(cls, config: Any) -> Self:
        """A key that is None counts as left out."""
        if not isinstance(config, Mapping):
            raise refuse("speculative_config", "a dict, such as {'method': 'ngram'}", config)
        given = {key: value for key, value in config.items() if value is not None}
        with prefixed("speculative_config"):
            method, model = given.get("method"), given.get("model")
            if method not in list(_KEYS_OF_METHOD) or method is model is None:
                raise refuse("method", "'ngram', 'draft_model' or 'eagle3'", method)
            known = *_COMMON_KEYS, *_KEYS_OF_METHOD[method]
            if unknown := [key for key in given if key not in known]:
                raise ValueError(f"{unknown[0]!r} is not one of its keys here: {', '.join(known)}")
            if method != "ngram" and not isinstance(model, str | os.PathLike | nnx.Module):
                raise refuse("model", "a hub name, a folder or an nnx.Module", model)
            for key in given.keys() & {"num_speculative_tokens", *_KEYS_OF_METHOD["ngram"]}:
                given[key] = integer(key, given[key], low=1, high=MOST_TOKENS)
            longest = given.setdefault(
                "prompt_lookup_max", max(LONGEST_NGRAM, given.get("prompt_lookup_min", 0))
            )
            shortest = given.setdefault("prompt_lookup_min", min(SHORTEST_NGRAM, longest))
            integer("prompt_lookup_min", shortest, low=1, high=longest)
            given["adaptive"] = flag("adaptive", given.get("adaptive", True))
        return cls(**given)
