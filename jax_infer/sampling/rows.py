"""Everything that a batch holds for each request, and how it is built on the host."""

import dataclasses
import enum
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jax_infer.ops.checks import Arguments, integer, length, on_host, token_id_set
from jax_infer.sampling.params import SamplingParams


class FinishReason(enum.IntEnum):
    """The values of `SampleOutput.finish_reason`. An empty row reads as `LENGTH`."""

    RUNNING = 0
    STOP = 1
    LENGTH = 2
    ERROR = 3


@dataclasses.dataclass(frozen=True, kw_only=True)
class Limits:
    """How much a row's settings may hold. These fix the state's shapes."""

    stop_token_ids: int = 32

    def __post_init__(self) -> None:
        integer("limits.stop_token_ids", self.stop_token_ids, low=0)


class Rows(NamedTuple):
    """Arrays with a leading batch axis. Whatever moves a row maps over all of them."""

    token_ids: Any
    prompt_lens: Any
    seq_lens: Any
    end_lens: Any  # the length at which a row is finished
    finish_reason: Any
    temperature: Any
    top_k: Any
    top_p: Any
    min_p: Any
    repetition_penalty: Any
    frequency_penalty: Any
    presence_penalty: Any
    stop_token_ids: Any
    ignore_eos: Any
    wants_logprobs: Any
    seeded: Any
    stream: Any  # the two words of the key that all of a row's draws derive from


@dataclasses.dataclass(frozen=True)
class RowFormat:
    """The static sizes of a batch's rows."""

    vocab_size: int
    max_len: int
    limits: Limits

    def check(self, name: str, prompt: Any, params: SamplingParams) -> np.ndarray:
        """The prompt as an array, if a row can hold it and its settings."""
        if length(name, prompt, "a list of token ids") > self.max_len:
            raise ValueError(
                f"{name} must hold at most max_len={self.max_len} tokens, got {len(prompt)}"
            )
        stops = token_id_set("stop_token_ids", params.stop_token_ids or (), self.vocab_size)
        if len(stops) > self.limits.stop_token_ids:
            raise ValueError(
                f"stop_token_ids must hold at most {self.limits.stop_token_ids} ids, "
                f"got {len(stops)}"
            )
        high = self.vocab_size - 1
        ids = Arguments().indices(name, on_host(name, prompt), "tokens", low=0, high=high)
        return np.asarray(ids)

    def build(
        self, prompts: Sequence[np.ndarray], params: Sequence[SamplingParams], size: int
    ) -> Rows:
        """Rows for checked prompts, then empty rows up to `size`."""
        used = len(prompts)

        def column(values: Sequence[Any], dtype: type, empty: float = 0) -> np.ndarray:
            return np.array([*values, *[empty] * (size - used)], dtype)

        def setting(name: str, dtype: type = np.float32, empty: float = 0) -> np.ndarray:
            return column([getattr(p, name) for p in params], dtype, empty)

        def ragged(lists: Sequence[Any], width: int) -> np.ndarray:
            table = np.full((size, width), -1, np.int32)
            for row, values in zip(table, lists, strict=False):
                row[: len(values)] = values
            return table

        lengths = column([len(prompt) for prompt in prompts], np.int32)
        room = column([min(p.max_tokens or self.max_len, self.max_len) for p in params], np.int64)
        end_lens = np.minimum(lengths + room, self.max_len).astype(np.int32)
        seeds = column([p.seed or 0 for p in params], np.uint64)
        finish_reason = np.where(lengths < end_lens, FinishReason.RUNNING, FinishReason.LENGTH)
        return Rows(
            token_ids=ragged(prompts, self.max_len),
            prompt_lens=lengths,
            seq_lens=lengths.copy(),
            end_lens=end_lens,
            finish_reason=finish_reason.astype(np.int32),
            temperature=setting("temperature"),
            top_k=column([min(p.top_k, self.vocab_size) for p in params], np.int32),
            top_p=setting("top_p", empty=1),
            min_p=setting("min_p"),
            repetition_penalty=setting("repetition_penalty", empty=1),
            frequency_penalty=setting("frequency_penalty"),
            presence_penalty=setting("presence_penalty"),
            stop_token_ids=ragged(
                [p.stop_token_ids or () for p in params], self.limits.stop_token_ids
            ),
            ignore_eos=setting("ignore_eos", bool),
            wants_logprobs=column([p.logprobs is not None for p in params], bool),
            seeded=column([p.seed is not None or p.temperature == 0 for p in params], bool, True),
            stream=np.stack([seeds >> 32, seeds], axis=1).astype(np.uint32),
        )
