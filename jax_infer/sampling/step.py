"""One step of sampling: from logits to tokens, and the state that follows."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Float, Float32, Int32

from jax_infer.ops import apply_penalties, sample_tokens
from jax_infer.ops.checks import Arguments, refuse
from jax_infer.ops.implementation import Choice, Implementation, choose
from jax_infer.sampling.rows import FinishReason, Rows
from jax_infer.sampling.state import BatchState


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class SampleOutput:
    """What a step gives for each row.

    Attributes:
        token_ids: The new token, or -1 if the row drew none.
        logprobs: The token's log-probability under the raw logits. It is -inf in a row that did
            not ask for it, and 0 where there is no token, so that steps can be summed.
        finished: Whether the row is finished, by this step or an earlier one.
        finish_reason: A `FinishReason`.
    """

    token_ids: Int32[Array, "batch"]
    logprobs: Float32[Array, "batch"]
    finished: Bool[Array, "batch"]
    finish_reason: Int32[Array, "batch"]


def sample(
    logits: Float[ArrayLike, "batch vocab"],
    state: BatchState,
    *,
    bitmask: None = None,
    active: Bool[ArrayLike, "batch"] | None = None,
    implementation: Implementation | None = None,
) -> tuple[SampleOutput, BatchState]:
    """Apply each row's penalties, temperature and filters, draw its token and record it.

    Finished and empty rows, and those where `active` is False, give -1, stay as they are and use
    no randomness. A row with NaN, or with nothing above -inf, gives -1 and ends in `ERROR`.
    `bitmask` is not supported yet.

    >>> from jax_infer import SamplingParams
    >>> params = SamplingParams(temperature=0, repetition_penalty=2)
    >>> state = BatchState.create([[0]], params, vocab_size=3, max_len=4)
    >>> out, state = sample(jnp.array([[3.0, 2.0, 0.0]]), state)
    >>> state.token_ids
    Array([[ 0,  1, -1, -1]], dtype=int32)
    """
    if not isinstance(state, BatchState):
        raise refuse("state", "a BatchState", state)
    if bitmask is not None:
        raise refuse("bitmask", "None (nothing else is supported yet)", bitmask)
    batch = len(state.seq_lens)
    check = Arguments(batch=batch, vocab=state._format.vocab_size)
    logits = check.array("logits", logits, "batch vocab")
    active = np.ones(batch, bool) if active is None else active
    active = check.array("active", active, "batch", [jnp.bool_])
    return _sample(logits, state, active, choice=choose("sample", implementation))


@functools.partial(jax.jit, static_argnames="choice")
def _sample(
    logits: jax.Array, state: BatchState, active: jax.Array, *, choice: Choice
) -> tuple[SampleOutput, BatchState]:
    rows, logits = state._rows, logits.astype(jnp.float32)
    live = active & (rows.finish_reason == FinishReason.RUNNING.value)
    tokens = jnp.where(live, _draw(logits, rows, live, choice), -1)
    rows = _record(rows, tokens, live, state._eos_token_ids)
    out = SampleOutput(
        token_ids=tokens,
        logprobs=_logprobs(logits, tokens, rows.wants_logprobs),
        finished=rows.finish_reason != FinishReason.RUNNING.value,
        finish_reason=rows.finish_reason,
    )
    return out, dataclasses.replace(state, _rows=rows)


def _draw(logits: jax.Array, rows: Rows, live: jax.Array, choice: Choice) -> jax.Array:
    penalised = (
        (rows.repetition_penalty != 1)
        | (rows.frequency_penalty != 0)
        | (rows.presence_penalty != 0)
    )
    with jax.named_scope("penalties"):
        logits = apply_penalties(
            logits,
            rows.token_ids,
            rows.prompt_lens,
            jnp.where(live & penalised, rows.seq_lens, 0),
            repetition=rows.repetition_penalty,
            frequency=rows.frequency_penalty,
            presence=rows.presence_penalty,
        )
    streams = jax.random.wrap_key_data(rows.stream, impl="threefry2x32")
    with jax.named_scope("draw"):
        return sample_tokens(
            jax.vmap(jax.random.fold_in)(streams, rows.seq_lens - rows.prompt_lens),
            logits,
            temperature=jnp.where(live, rows.temperature, 0),  # a greedy row starts no sort
            top_k=rows.top_k,
            top_p=rows.top_p,
            min_p=rows.min_p,
            implementation=None if choice == "pallas_on_gpu" else choice,
        )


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


def _logprobs(logits: jax.Array, tokens: jax.Array, wanted: jax.Array) -> jax.Array:
    def compute() -> jax.Array:
        chosen = jnp.maximum(tokens, 0)[:, None]
        finite = jnp.minimum(logits, jnp.finfo(jnp.float32).max)
        return jnp.take_along_axis(jax.nn.log_softmax(finite), chosen, axis=1)[:, 0]

    drawn = tokens >= 0
    values = lax.cond((wanted & drawn).any(), compute, lambda: jnp.zeros(len(tokens), jnp.float32))
    return jnp.where(drawn, jnp.where(wanted, values, -jnp.inf), 0)
