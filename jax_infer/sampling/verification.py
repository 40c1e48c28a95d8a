"""Checking a draft's tokens against the ones that `sample` would draw."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Float, Float32, Int, Int32

from jax_infer.ops.checks import Arguments, refuse
from jax_infer.ops.implementation import Choice, Implementation, choose
from jax_infer.ops.sampling.sample_rows import RUNNING, SampleInputs, kernel_limit, sample_rows
from jax_infer.ops.sharding import on_each_device
from jax_infer.sampling.state import BatchState


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class VerifyOutput:
    """As `SampleOutput`, with an axis of positions: one for each draft token, and one more.

    A row's `token_ids` are the accepted drafts, then one token of the target's own unless the row
    has finished, then -1.
    """

    token_ids: Int32[Array, "batch positions"]
    logprobs: Float32[Array, "batch positions"]
    top_token_ids: Int32[Array, "batch positions alternatives"]
    top_logprobs: Float32[Array, "batch positions alternatives"]
    finished: Bool[Array, "batch"]
    finish_reason: Int32[Array, "batch"]


def verify(
    logits: Float[ArrayLike, "batch positions vocab"],
    draft_token_ids: Int[ArrayLike, "batch drafts"],
    state: BatchState,
    *,
    bitmask: Int[ArrayLike, "batch positions words"] | None = None,
    active: Bool[ArrayLike, "batch"] | None = None,
    implementation: Implementation | None = None,
) -> tuple[VerifyOutput, BatchState]:
    """Draw a row's token at each position, for as long as its draft agrees, and record them.

    `logits[:, i]` is what the model gives after the row's history and its first `i` drafts. The
    tokens, their logprobs and the new state are those that `sample` would give one at a time,
    whatever the draft and the settings. A row's draft ends at its first -1, and later logits have
    no effect, even if they are NaN. The keywords are as for `sample`.

    >>> from jax_infer import SamplingParams
    >>> params = SamplingParams(temperature=0, frequency_penalty=1)
    >>> state = BatchState.create([[2]], params, vocab_size=3, max_len=8)
    >>> logits = jnp.broadcast_to(jnp.array([3.0, 2.5, 0.0]), (1, 4, 3))
    >>> out, state = verify(logits, [[0, 0, 0]], state)
    >>> out.token_ids
    Array([[ 0,  1, -1, -1]], dtype=int32)
    """
    if not isinstance(state, BatchState):
        raise refuse("state", "a BatchState", state)
    batch, vocab = len(state.token_ids), state._format.vocab_size
    check = Arguments(batch=batch, vocab=vocab, words=state._format.mask_words)
    drafts = check.indices(
        "draft_token_ids", draft_token_ids, "batch drafts", low=-1, high=vocab - 1
    )
    check.sizes["positions"] = drafts.shape[1] + 1
    logits = check.array("logits", logits, "batch positions vocab")
    if bitmask is not None:
        bitmask = check.bits("bitmask", bitmask, "batch positions words")
    if active is not None:
        active = check.array("active", active, "batch", [jnp.bool_])
    choice = choose("verify", implementation, limit=kernel_limit(vocab))
    return _verify(logits, drafts, state, bitmask, active, choice=choice)


@functools.partial(jax.jit, static_argnames="choice")
def _verify(*arrays: Any, choice: Choice) -> tuple[VerifyOutput, BatchState]:
    return on_each_device(functools.partial(verify_rows, choice=choice), arrays)


def verify_rows(
    logits: jax.Array,
    drafts: jax.Array,
    state: BatchState,
    bitmask: jax.Array | None = None,
    active: jax.Array | None = None,
    *,
    choice: Choice,
) -> tuple[VerifyOutput, BatchState]:
    """Each position becomes a row of its own, whose history ends with the drafts before it.

    A draw depends only on its row's key, length and history, so one pass can sample them all.
    """
    rows, (batch, positions, vocab) = state._rows, logits.shape
    is_drawing = rows.live if active is None else rows.live & active
    lengths = rows.seq_len[:, None] + jnp.arange(positions, dtype=jnp.int32)[None]
    is_reachable = _all_so_far(is_drawing, (drafts >= 0) & (drafts < vocab))
    is_reachable &= lengths < rows.end_len[:, None]

    drafted = dataclasses.replace(rows, token_ids=_appended(rows.token_ids, rows.seq_len, drafts))
    copies = jax.tree.map(lambda x: jnp.repeat(x, positions, axis=0), drafted)
    copies = copies.with_integers(seq_len=jnp.where(is_reachable, lengths, lengths[:, :1]).ravel())
    allowed = None if bitmask is None else copies.allowed & lax.collapse(bitmask, 0, 2)
    draws = is_reachable.ravel().astype(jnp.int32)
    step = SampleInputs(lax.collapse(logits, 0, 2), copies, draws, allowed)
    sampled, _ = sample_rows(step, width=state._format.limits.logprobs, choice=choice)
    tokens, reasons, _, scores = jax.tree.map(
        lambda x: x.reshape(batch, positions, *x.shape[1:]), sampled
    )

    goes_on = (tokens[:, :-1] == drafts) & (reasons[:, :-1] == RUNNING)
    is_reached = is_reachable & _all_so_far(is_drawing, goes_on)
    tokens = jnp.where(is_reached, tokens, -1)
    # Only the last position reached can end a row, and every other reason is above RUNNING.
    reason = jnp.where(is_reached, reasons, rows.finish_reason[:, None]).max(axis=1)
    out = VerifyOutput(
        token_ids=tokens,
        logprobs=jnp.where(is_reached, scores.logprobs, 0),
        top_token_ids=jnp.where(is_reached[..., None], scores.top_token_ids, -1),
        top_logprobs=jnp.where(is_reached[..., None], scores.top_logprobs, -jnp.inf),
        finished=reason != RUNNING,
        finish_reason=reason,
    )
    seq_len = rows.seq_len + (tokens >= 0).sum(axis=1, dtype=jnp.int32)
    rows = dataclasses.replace(rows, token_ids=_appended(rows.token_ids, rows.seq_len, tokens))
    rows = rows.with_integers(seq_len=seq_len, finish_reason=reason)
    return out, dataclasses.replace(state, _rows=rows)


def _all_so_far(first: jax.Array, later: jax.Array) -> jax.Array:
    """For each position, whether a condition holds there and at every position before it."""
    return lax.cummin(jnp.column_stack([first, later]).astype(jnp.int32), axis=1) > 0


def _appended(token_ids: jax.Array, seq_len: jax.Array, tokens: jax.Array) -> jax.Array:
    offsets = jnp.arange(token_ids.shape[1], dtype=jnp.int32)[None] - seq_len[:, None]
    for offset, column in enumerate(jnp.unstack(tokens, axis=1)):
        token_ids = jnp.where(offsets == offset, column[:, None], token_ids)
    return token_ids
