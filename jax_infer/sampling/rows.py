"""Everything that a batch holds for each request."""

import enum
from typing import Any, NamedTuple

WORD_BITS = 32  # tokens in each int32 of a bitmask


class FinishReason(enum.IntEnum):
    """The values of `SampleOutput.finish_reason`. An empty row reads as `LENGTH`."""

    RUNNING = 0
    STOP = 1
    LENGTH = 2
    ERROR = 3


class Extras(NamedTuple):
    """The settings that constrain tokens, or that report more than the chosen one's raw logprob."""

    allowed: Any  # a bitmask
    bias_ids: Any
    bias: Any
    min_lens: Any  # the length from which a row may stop
    bad_word_ids: Any  # one word after another
    bad_word_ends: Any  # True at each word's last token, and on the padding
    alternatives: Any
    processed: Any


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
    extras: Extras | None
