"""From a call's prompts and settings to checked requests, and from those to its results."""

import dataclasses
import random
from collections.abc import Sequence
from typing import Any

from jax_infer.engine.capacity import Capacity
from jax_infer.engine.generation import Caller, Generation
from jax_infer.engine.results import RequestOutput
from jax_infer.engine.samples import row_settings
from jax_infer.engine.tokenizer import Tokenizer
from jax_infer.ops.checks import length
from jax_infer.sampling import SamplingParams
from jax_infer.sampling.params import reseeded
from jax_infer.sampling.row_format import RowFormat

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
class Intake:
    capacity: Capacity
    row_format: RowFormat
    tokenizer: Tokenizer | None
    seeds: random.Random

    def groups(
        self, prompts: Sequence[Encoded], params: Sequence[SamplingParams], caller: Caller
    ) -> list[Group]:
        samples: dict[int, list[SamplingParams]] = {}  # by identity, as one often serves them all
        groups = []
        for index, ((text, prompt), own) in enumerate(zip(prompts, params, strict=True)):
            if id(own) not in samples:
                samples[id(own)] = row_settings(own, self.tokenizer, self.row_format.limits)
            rows, name = samples[id(own)], f"prompt {index}"
            tokens = length(name, prompt, "a text or a list of token ids")
            max_tokens = self.capacity.max_tokens(index, tokens, own.max_tokens)
            ids = self.row_format.check(name, prompt, rows[0])
            generations = [
                Generation(
                    ids,
                    own,
                    row,
                    max_tokens=max_tokens,
                    caller=caller,
                    tokenizer=self.tokenizer,
                    scores_prompt=own.prompt_logprobs is not None and not sample,
                )
                for sample, row in enumerate(rows)
            ]
            groups.append(Group(text, generations))
        # With a seed of its own, a request draws the same tokens however it is scheduled. These
        # come last, so that a refused call uses none.
        for generation in (generation for group in groups for generation in group.generations):
            if generation.row_params.seed is None:
                generation.row_params = reseeded(generation.row_params, self.seeds.getrandbits(64))
        return groups
