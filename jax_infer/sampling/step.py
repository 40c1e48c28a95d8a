"""One step of sampling: from logits to tokens, and the state that follows."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, Float32, Int, Int32

from jax_infer.ops.checks import Arguments, refuse
from jax_infer.ops.implementation import Choice, Implementation, choose
from jax_infer.ops.sampling.sample_rows import (
    SampleInputs,
    kernel_limit,
    sample_rows,
)
from jax_infer.ops.sharding import on_each_device
from jax_infer.sampling.state import BatchState


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class SampleOutput:
    """What a step gives for each row.

    Attributes:
        token_ids: The new token, or -1 if the row drew none.
        logprobs: The token's log-probability, raw or processed as the row asked. It is -inf in a
            row that did not ask for it, and 0 where there is no token, so that steps can be summed.
        top_token_ids: As many of the likeliest tokens as the row asked for, likeliest first, and
            then -1. Tokens that cannot occur are left out.
        top_logprobs: Their log-probabilities, and then -inf.
        finished: Whether the row is finished, by this step or an earlier one.
        finish_reason: A `FinishReason`.
    """

    token_ids: Int32[Array, "batch"]
    logprobs: Float32[Array, "batch"]
    top_token_ids: Int32[Array, "batch alternatives"]
    top_logprobs: Float32[Array, "batch alternatives"]
    finished: Bool[Array, "batch"]
    finish_reason: Int32[Array, "batch"]


def sample(
    logits: Float[ArrayLike, "batch vocab"],
    state: BatchState,
    *,
    bitmask: Int[ArrayLike, "batch words"] | None = None,
    active: Bool[ArrayLike, "batch"] | None = None,
    implementation: Implementation | None = None,
) -> tuple[SampleOutput, BatchState]:
    """Apply each row's settings to its logits, draw its token and record it.

    Finished and empty rows, and those where `active` is False, give -1, stay as they are and use
    no randomness. A row with NaN, or with nothing allowed, gives -1 and ends in `ERROR`.

    `bitmask` is int32 `[batch, ceil(vocab / 32)]`, as llguidance and xgrammar write it: bit
    `t & 31` of word `t >> 5` allows token `t`. A row of -1 allows everything.

    >>> from jax_infer import SamplingParams
    >>> params = SamplingParams(temperature=0, repetition_penalty=2)
    >>> state = BatchState.create([[0]], params, vocab_size=3, max_len=4)
    >>> out, state = sample(jnp.array([[3.0, 2.0, 0.0]]), state)
    >>> state.token_ids
    Array([[ 0,  1, -1, -1]], dtype=int32)
    """
    if not isinstance(state, BatchState):
        raise refuse("state", "a BatchState", state)
    batch, row_format = len(state.token_ids), state._format
    check = Arguments(batch=batch, vocab=row_format.vocab_size, words=row_format.mask_words)
    logits = check.array("logits", logits, "batch vocab")
    if bitmask is not None:
        bitmask = check.bits("bitmask", bitmask, "batch words")
    if active is not None:
        active = check.array("active", active, "batch", [jnp.bool_])
    choice = choose("sample", implementation, limit=kernel_limit(row_format.vocab_size))
    return _sample(logits, state, bitmask, active, choice=choice)


@functools.partial(jax.jit, static_argnames="choice")
def _sample(*arrays: Any, choice: Choice) -> tuple[SampleOutput, BatchState]:
    return on_each_device(functools.partial(sample_first_rows, choice=choice), arrays)


@functools.partial(jax.jit, static_argnames="choice")
def sample_first_rows(
    logits: jax.Array,
    state: BatchState,
    bitmask: jax.Array | None,
    active: jax.Array | None,
    *,
    choice: Choice,
) -> tuple[SampleOutput, BatchState]:
    """Logits may cover only the first rows, if no other is active. So does the output then."""
    active = None if active is None else active.astype(jnp.int32)
    allowed = None if bitmask is None else state._rows.allowed & bitmask
    step, width = SampleInputs(logits, state._rows, active, allowed), state._format.limits.logprobs
    (tokens, reason, finished, scores), rows = sample_rows(step, width=width, choice=choice)
    out = SampleOutput(
        token_ids=tokens, **scores._asdict(), finished=finished, finish_reason=reason
    )
    return out, dataclasses.replace(state, _rows=rows)
