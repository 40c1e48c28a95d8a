"""From a call's prompts and settings to checked requests, and from those to its results."""

import dataclasses
import hashlib
import random
import struct
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from jax_infer.engine.capacity import Capacity
from jax_infer.engine.generation import Caller, Generation
from jax_infer.engine.outputs import RequestOutput
from jax_infer.ops.checks import length
from jax_infer.parallel.devices import Devices
from jax_infer.sampling import Limits, SamplingParams
from jax_infer.sampling.params import reseeded
from jax_infer.sampling.row_format import RowFormat
from jax_infer.text.tokenizer import Tokenizer

Encoded = tuple[str | None, Any]  # a prompt's text if it had one, and its unchecked token ids


@dataclasses.dataclass(frozen=True)
class Group:
    """The `n` outputs of one prompt."""

    text: str | None
    generations: list[Generation]

    def result(self) -> RequestOutput:
        return RequestOutput(
            prompt=self.text,
            prompt_token_ids=self.generations[0].prompt.tolist(),
            outputs=[generation.output() for generation in self.generations],
            prompt_logprobs=self.generations[0].prompt_logprobs,
        )


@dataclasses.dataclass(frozen=True)
class RequestBuilder:
    capacity: Capacity
    row_format: RowFormat
    tokenizer: Tokenizer | None
    seeds: random.Random
    devices: Devices

    def groups(
        self,
        prompts: Sequence[Encoded],
        params: Sequence[SamplingParams],
        caller: Caller,
        kind: str = "prompt",
    ) -> list[Group]:
        samples: dict[int, list[SamplingParams]] = {}  # by identity, as one often serves them all
        groups = []
        for index, (prompt, own) in enumerate(zip(prompts, params, strict=True)):
            if id(own) not in samples:
                samples[id(own)] = self._samples(own)
            groups.append(self._group(f"{kind} {index}", prompt, own, samples[id(own)], caller))
        generations = [generation for group in groups for generation in group.generations]
        self._check_processes_agree(generations)
        # With a seed of its own, a request draws the same tokens however it is scheduled. These
        # come last, so that a refused call uses none.
        for generation in generations:
            if generation.row_params.seed is None:
                generation.row_params = reseeded(generation.row_params, self.seeds.getrandbits(64))
        return groups

    def check(self, prompt: Encoded, params: SamplingParams) -> np.ndarray:
        """The prompt's token ids, if `groups` would take it."""
        group = self._group("the prompt", prompt, params, self._samples(params)[:1], Caller())
        return group.generations[0].prompt

    def _samples(self, params: SamplingParams) -> list[SamplingParams]:
        return row_settings(params, self.tokenizer, self.row_format.limits)

    def _group(
        self,
        name: str,
        encoded: Encoded,
        params: SamplingParams,
        samples: list[SamplingParams],
        caller: Caller,
    ) -> Group:
        text, prompt = encoded
        tokens = length(name, prompt, "a text or a list of token ids")
        max_tokens = self.capacity.max_tokens(name, tokens, params.max_tokens, params.min_tokens)
        ids = self.row_format.check(name, prompt, samples[0])
        if params.max_tokens is None and tokens + max_tokens < self.row_format.max_len:
            # The cache ends the output, and the sampler has to know that.
            samples = [dataclasses.replace(row, max_tokens=max_tokens) for row in samples]
        generations = [
            Generation(
                ids,
                params,
                row,
                max_tokens=max_tokens,
                caller=caller,
                tokenizer=self.tokenizer,
                scores_prompt=params.prompt_logprobs is not None and not sample,
            )
            for sample, row in enumerate(samples)
        ]
        return Group(text, generations)

    def _check_processes_agree(self, generations: Sequence[Generation]) -> None:
        """Each process schedules for itself. With other requests, they would mix tokens or hang."""
        if not self.devices.spans_processes:
            return
        digest = hashlib.sha256(repr((self.capacity, self.row_format)).encode())
        for generation in generations:
            digest.update(generation.prompt.tobytes() + repr(generation.params).encode())
        if len(set(self.devices.all_gather(int.from_bytes(digest.digest()[:8])))) > 1:
            raise ValueError(
                "the processes of this mesh differ in their prompts, settings or limits: each has "
                "to make the same calls"
            )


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
