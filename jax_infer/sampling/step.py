"""One step of sampling: from logits to tokens, and the state that follows."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Float, Float32, Int, Int32

from jax_infer.ops.apply_penalties import penalise_history
from jax_infer.ops.checks import Arguments, refuse
from jax_infer.ops.implementation import Choice, Implementation, choose, run
from jax_infer.ops.sample_tokens import draw_tokens
from jax_infer.sampling.constraints import constrain
from jax_infer.sampling.logprobs import as_drawn, no_scores, score
from jax_infer.sampling.rows import FinishReason, Rows
from jax_infer.sampling.state import BatchState
from pallas_kernels import draw
from pallas_kernels import sample_tokens as kernel
from pallas_kernels.apply_penalties import History, limit
from pallas_kernels.edit_logits import Constraints
from pallas_kernels.logprobs import Scores
from pallas_kernels.summarise import PROCESSED, UNREPORTED, Request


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
    choice = choose("sample", implementation, limit=limit(row_format.vocab_size))
    return _sample(logits, state, bitmask, active, choice=choice)


@functools.partial(jax.jit, static_argnames="choice")
def _sample(
    logits: jax.Array,
    state: BatchState,
    bitmask: jax.Array | None,
    active: jax.Array,
    *,
    choice: Choice,
) -> tuple[SampleOutput, BatchState]:
    rows, rules = state._rows, state._rows.constraints
    live = active & (rows.finish_reason == FinishReason.RUNNING.value)
    if bitmask is not None:
        rules = rules._replace(allowed=rules.allowed & bitmask, masked=jnp.ones_like(rules.masked))
    filters = rows.temperature, rows.top_k, rows.top_p, rows.min_p
    penalties = rows.repetition_penalty, rows.frequency_penalty, rows.presence_penalty
    arrays = (
        logits,
        draw.Row(rows.stream, rows.seq_lens - rows.prompt_lens, *filters),
        History(rows.token_ids, rows.prompt_lens, rows.seq_lens, *penalties),
        rules,
        Request(live.astype(jnp.int32), rows.reported, rows.alternatives),
    )
    width = state._format.limits.logprobs
    xla, pallas = (functools.partial(version, width=width) for version in (_xla, kernel.sample))
    tokens, scores = run(choice, xla, pallas, arrays)
    rows = _record(rows, tokens, live)
    out = SampleOutput(
        token_ids=tokens,
        **scores._asdict(),
        finished=rows.finish_reason != FinishReason.RUNNING.value,
        finish_reason=rows.finish_reason,
    )
    return out, dataclasses.replace(state, _rows=rows)


def _xla(
    logits: jax.Array,
    rows: draw.Row,
    history: History,
    rules: Constraints,
    request: Request,
    *,
    width: int,
) -> tuple[jax.Array, Scores]:
    raw, live = logits.astype(jnp.float32), request.live != 0
    with jax.named_scope("constraints"):
        logits = constrain(raw, history, rules)
    with jax.named_scope("penalties"):
        seq_len = jnp.where(live & history.has_penalties(), history.seq_len, 0)
        logits = penalise_history(logits, history._replace(seq_len=seq_len))
    with jax.named_scope("draw"):
        temperature = jnp.where(live, rows.temperature, 0)  # a greedy row starts no sort
        tokens, cutoff = draw_tokens(*lax.stop_gradient((logits, rows._replace(temperature=temperature))))
        tokens = jnp.where(live, tokens, -1)
    drawn, wanted = tokens >= 0, request.reported != UNREPORTED

    def report() -> Scores:
        processed = as_drawn(logits, tokens, temperature, cutoff)
        reported = jnp.where(request.reported[:, None] == PROCESSED, processed, raw)
        return score(reported, tokens, jnp.where(drawn, request.alternatives, 0), width)

    with jax.named_scope("logprobs"):
        scores = lax.cond((wanted & drawn).any(), report, lambda: no_scores(len(tokens), width))
    chosen = jnp.where(drawn, jnp.where(wanted, scores.logprobs, -jnp.inf), 0)
    return tokens, scores._replace(logprobs=chosen)


def _record(rows: Rows, tokens: jax.Array, live: jax.Array) -> Rows:
    """The rows with their new tokens, and finished where those end them."""
    batch, max_len = rows.token_ids.shape
    drawn = tokens >= 0
    place = jnp.arange(batch), jnp.where(drawn, rows.seq_lens, max_len)
    seq_lens = jnp.where(drawn, rows.seq_lens + 1, rows.seq_lens)

    is_stop = (tokens[:, None] == rows.constraints.stop_ids).any(axis=1)
    reason = rows.finish_reason
    for ends, why in (  # a later reason overrides an earlier one
        (seq_lens >= rows.end_lens, FinishReason.LENGTH),
        (is_stop, FinishReason.STOP),
        (~drawn, FinishReason.ERROR),
    ):
        reason = jnp.where(live & ends, why.value, reason)
    token_ids = rows.token_ids.at[place].set(tokens, mode="drop")
    return rows._replace(token_ids=token_ids, seq_lens=seq_lens, finish_reason=reason)
