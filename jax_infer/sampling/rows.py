"""Everything that a batch holds for each request."""

import enum
from typing import Any, NamedTuple

from pallas_kernels.edit_logits import Constraints


class FinishReason(enum.IntEnum):
    """The values of `SampleOutput.finish_reason`. An empty row reads as `LENGTH`."""

    RUNNING = 0
    STOP = 1
    LENGTH = 2
    ERROR = 3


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
    constraints: Constraints
    reported: Any  # which logprobs, as in a `Request`
    alternatives: Any
    seeded: Any
    stream: Any  # the two words of the key that all of a row's draws derive from
