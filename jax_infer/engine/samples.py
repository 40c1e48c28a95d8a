"""From a request's settings to those of the rows that draw its `n` outputs."""

import dataclasses
import hashlib
import struct
from collections.abc import Iterator, Sequence

from jax_infer.engine.tokenizer import Tokenizer
from jax_infer.sampling import Limits, SamplingParams
from jax_infer.sampling.params import reseeded


def row_settings(
    params: SamplingParams, tokenizer: Tokenizer | None, limits: Limits
) -> list[SamplingParams]:
    """Settings for each of the `n` rows, with no text in them and nothing that the host does."""
    if params.stop and tokenizer is None:
        raise ValueError("stop needs a tokenizer, and this model has none: use stop_token_ids")
    limits._admit("logprobs", "prompt_logprobs", params.prompt_logprobs or 0)
    bad_words = list(_as_ids(params.bad_words or (), tokenizer))
    first = dataclasses.replace(params, n=1, stop=None, prompt_logprobs=None, bad_words=bad_words)
    if (seed := params.seed) is None:
        return [first] * params.n
    return [first, *(reseeded(first, _seed_of(seed, i)) for i in range(1, params.n))]


def _seed_of(seed: int, sample: int) -> int:
    """A hash, since with `seed + sample` neighbouring seeds would share their outputs."""
    digest = hashlib.blake2b(struct.pack("<QQ", seed, sample), digest_size=8).digest()
    return int.from_bytes(digest, "little")


def _as_ids(
    words: Sequence[str | Sequence[int]], tokenizer: Tokenizer | None
) -> Iterator[Sequence[int]]:
    for word in words:
        if not isinstance(word, str):
            yield word
        elif tokenizer is None:
            raise ValueError("text in bad_words needs a tokenizer, and this model has none")
        elif spellings := tokenizer.spellings(word):
            yield from spellings
        else:
            raise ValueError(f"each of bad_words must have tokens, but {word!r} has none")
