"""One step of sampling: from logits to tokens, and the state that follows."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Float, Float32, Int, Int32

from jax_infer.ops import apply_penalties
from jax_infer.ops.checks import Arguments, refuse
from jax_infer.ops.implementation import Choice, Implementation, choose
from jax_infer.ops.sample_tokens import draw_tokens
from jax_infer.sampling.constraints import constrain
from jax_infer.sampling.logprobs import Scores, as_drawn, no_scores, score
from jax_infer.sampling.rows import FinishReason, Rows
from jax_infer.sampling.state import BatchState
from pallas_kernels import draw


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
    batch, row_format = len(state.seq_lens), state._format
    check = Arguments(batch=batch, vocab=row_format.vocab_size, words=row_format.mask_words)
    logits = check.array("logits", logits, "batch vocab")
    if bitmask is not None:
        bitmask = check.bits("bitmask", bitmask, "batch words")
    active = np.ones(batch, bool) if active is None else active
    active = check.array("active", active, "batch", [jnp.bool_])
    return _sample(logits, state, bitmask, active, choice=choose("sample", implementation))


@functools.partial(jax.jit, static_argnames="choice")
def _sample(
    logits: jax.Array,
    state: BatchState,
    bitmask: jax.Array | None,
    active: jax.Array,
    *,
    choice: Choice,
) -> tuple[SampleOutput, BatchState]:
    rows, raw = state._rows, logits.astype(jnp.float32)
    live = active & (rows.finish_reason == FinishReason.RUNNING.value)
    with jax.named_scope("constraints"):
        logits = constrain(raw, rows, bitmask, state._eos_token_ids)
    with jax.named_scope("penalties"):
        logits = _penalise(logits, rows, live)
    with jax.named_scope("draw"):
        tokens, drawn_with = _draw(logits, rows, live, choice)
    rows = _record(rows, tokens, live, state._eos_token_ids)
    with jax.named_scope("logprobs"):
        scores = _report(raw, logits, drawn_with, tokens, rows, state._format.alternatives)
    out = SampleOutput(
        token_ids=tokens,
        **scores._asdict(),
        finished=rows.finish_reason != FinishReason.RUNNING.value,
        finish_reason=rows.finish_reason,
    )
    return out, dataclasses.replace(state, _rows=rows)


def _penalise(logits: jax.Array, rows: Rows, live: jax.Array) -> jax.Array:
    penalised = (
        (rows.repetition_penalty != 1)
        | (rows.frequency_penalty != 0)
        | (rows.presence_penalty != 0)
    )
    return apply_penalties(
        logits,
        rows.token_ids,
        rows.prompt_lens,
        jnp.where(live & penalised, rows.seq_lens, 0),
        repetition=rows.repetition_penalty,
        frequency=rows.frequency_penalty,
        presence=rows.presence_penalty,
    )


def _draw(
    logits: jax.Array, rows: Rows, live: jax.Array, choice: Choice
) -> tuple[jax.Array, draw.Row]:
    streams = jax.random.wrap_key_data(rows.stream, impl="threefry2x32")
    tokens, drawn_with = draw_tokens(
        jax.vmap(jax.random.fold_in)(streams, rows.seq_lens - rows.prompt_lens),
        logits,
        jnp.where(live, rows.temperature, 0),  # a greedy row starts no sort
        rows.top_k,
        rows.top_p,
        rows.min_p,
        choice=choice,
    )
    return jnp.where(live, tokens, -1), drawn_with


def _record(rows: Rows, tokens: jax.Array, live: jax.Array, eos_token_ids: tuple[int, ...]) -> Rows:
    """The rows with their new tokens, and finished where those end them."""
    batch, max_len = rows.token_ids.shape
    drawn = tokens >= 0
    place = jnp.arange(batch), jnp.where(drawn, rows.seq_lens, max_len)
    seq_lens = jnp.where(drawn, rows.seq_lens + 1, rows.seq_lens)

    is_eos = (tokens[:, None] == np.array([eos_token_ids], np.int32)).any(axis=1)
    is_stop = (tokens[:, None] == rows.stop_token_ids).any(axis=1) | (is_eos & ~rows.ignore_eos)
    reason = rows.finish_reason
    for ends, why in (  # a later reason overrides an earlier one
        (seq_lens >= rows.end_lens, FinishReason.LENGTH),
        (is_stop, FinishReason.STOP),
        (~drawn, FinishReason.ERROR),
    ):
        reason = jnp.where(live & ends, why.value, reason)
    token_ids = rows.token_ids.at[place].set(tokens, mode="drop")
    return rows._replace(token_ids=token_ids, seq_lens=seq_lens, finish_reason=reason)


def _report(
    raw: jax.Array,
    penalised: jax.Array,
    drawn_with: draw.Row,
    tokens: jax.Array,
    rows: Rows,
    width: int,
) -> Scores:
    """The logprobs that rows asked for. They are computed only if some row did."""
    drawn, wanted = tokens >= 0, rows.wants_logprobs

    def compute() -> Scores:
        if (extras := rows.extras) is None:
            return score(raw, tokens, jnp.zeros_like(tokens), width)
        logits = jnp.where(extras.processed[:, None], as_drawn(penalised, tokens, drawn_with), raw)
        return score(logits, tokens, jnp.where(drawn, extras.alternatives, 0), width)

    scores = lax.cond((wanted & drawn).any(), compute, lambda: no_scores(len(tokens), width))
    chosen = jnp.where(drawn, jnp.where(wanted, scores.logprobs, -jnp.inf), 0)
    return scores._replace(logprobs=chosen)
