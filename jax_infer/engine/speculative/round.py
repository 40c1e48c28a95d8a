"""One round on the device: guess, run the target on the guesses, and keep the right ones.

The rows' lengths and tokens come from the `BatchState`, so the host can launch a round before it
knows what the last one kept.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_infer.engine.runner.step import StepCarry, StepResults, logits_of
from jax_infer.engine.speculative import states
from jax_infer.engine.speculative.drafters import Caches
from jax_infer.engine.speculative.inputs import DraftInputs, RoundShape
from jax_infer.layers.batch import Batch, ExecutionConfig, padded_batch
from jax_infer.ops.sampling.sample_rows import ERROR, LENGTH, RUNNING, Rows
from jax_infer.sampling import BatchState, VerifyOutput
from jax_infer.sampling.verification import verify_rows


class PositionResults(NamedTuple):
    """Of one of a round's positions. A row reaches the next if it has drawn its draft here."""

    step: StepResults
    drafts: list[int]

    @classmethod
    def unpack(cls, table: np.ndarray) -> "PositionResults":
        return cls(StepResults.unpack(table[:, :-1]), table[:, -1].tolist())


def run_round(
    model: Any,
    caches: Caches,
    state: BatchState,
    carry: StepCarry,
    inputs: DraftInputs,
    shape: RoundShape,
    executions: tuple[ExecutionConfig, ExecutionConfig],
) -> tuple[Caches, BatchState, StepCarry, jax.Array]:
    """`model` is a `Drafter`, and `executions` are the target's and the draft's."""
    rows = rows_of(state, inputs)
    caches, drafts = draft(model, caches, rows, inputs, shape, executions[1])
    return verify(model, caches, state, carry, rows, inputs, shape, executions[0], drafts)


def rows_of(state: BatchState, inputs: DraftInputs) -> Rows:
    """The round's own. Its padding counts as finished."""
    rows: Rows = jax.tree.map(lambda x: x[jnp.maximum(inputs.rows, 0)], state._rows)
    return rows.with_integers(finish_reason=jnp.where(inputs.rows < 0, LENGTH, rows.finish_reason))


def draft(
    model: Any,
    caches: Caches,
    rows: Rows,
    inputs: DraftInputs,
    shape: RoundShape,
    execution: ExecutionConfig,
) -> tuple[Caches, jax.Array]:
    with jax.named_scope("draft"):
        drafts, caches = model.propose(rows, inputs, caches, shape, execution)
    # A row's last token is never fed back, so it has no slot, and guessing it would gain nothing.
    lengths = rows.seq_len[:, None] + jnp.arange(1, shape.positions, dtype=jnp.int32)[None]
    return caches, jnp.where(rows.live[:, None] & (lengths < rows.end_len[:, None]), drafts, -1)


def verify(
    model: Any,
    caches: Caches,
    state: BatchState,
    carry: StepCarry,
    rows: Rows,
    inputs: DraftInputs,
    shape: RoundShape,
    execution: ExecutionConfig,
    drafts: jax.Array,
    bitmask: jax.Array | None = None,
) -> tuple[Caches, BatchState, StepCarry, jax.Array]:
    """Run the target on the drafts, and keep what it would have drawn itself."""

    def first_tokens(counts: jax.Array) -> Batch:
        """Of each row's last token and its drafts."""
        token_ids = jnp.column_stack([_last_tokens(rows), drafts])
        token_ids = jnp.pad(token_ids, ((0, 0), (0, shape.width - shape.positions)))
        places = inputs.page_table, inputs.state_slots
        batch = padded_batch(token_ids, rows.seq_len - 1, counts, *places, execution)
        return dataclasses.replace(batch, _adapter_slots=inputs.adapter_slots)

    batch = first_tokens(jnp.where(rows.live, 1 + (drafts >= 0).sum(axis=1, dtype=jnp.int32), 0))
    with jax.named_scope("model"):
        tentative = states.tentative(caches.target, len(batch.positions))
        hidden, caches = model(batch, caches._replace(target=tentative))
        hidden = hidden.reshape(shape.rows, shape.width, -1)[:, : shape.positions]
        logits = logits_of(
            model, lax.collapse(hidden, 0, 2), execution.tp, state._format.vocab_size
        )
    with jax.named_scope("verify"):  # every device draws the same tokens
        draw = functools.partial(verify_rows, choice=execution.using("sample_tokens") or "xla")
        logits, own = logits.reshape(*hidden.shape[:2], -1), dataclasses.replace(state, _rows=rows)
        out, after = execution.tp.shard_map(draw)(logits, drafts, own, bitmask)
    kept = first_tokens(after.seq_lens - rows.seq_len)
    caches = caches._replace(target=states.commit(caches.target, kept))

    def put(whole: jax.Array, own: jax.Array) -> jax.Array:
        return whole.at[jnp.where(rows.live, inputs.rows, len(whole))].set(own, mode="drop")

    changed = {
        name: put(getattr(state._rows, name), getattr(after._rows, name))
        for name in ("token_ids", "integers")
    }
    state = dataclasses.replace(state, _rows=dataclasses.replace(state._rows, **changed))
    carry = carry._replace(token_ids=put(carry.token_ids, _last_tokens(after._rows)))
    return caches, state, carry, _tables(out, drafts, rows.seq_len)


def _last_tokens(rows: Rows) -> Any:
    return rows.token_ids[jnp.arange(len(rows.token_ids)), jnp.maximum(rows.seq_len - 1, 0)]


def _tables(out: VerifyOutput, drafts: jax.Array, lengths: jax.Array) -> jax.Array:
    """One for each position, as if that had been a step."""
    drafts = jnp.pad(drafts, ((0, 0), (0, 1)), constant_values=-1)
    seq_lens = lengths[:, None] + jnp.cumsum(out.token_ids >= 0, axis=1, dtype=jnp.int32)
    # A row that has failed did so at the position after its last token.
    has_failed = (out.finish_reason == ERROR)[:, None]
    is_last = jnp.where(has_failed, out.token_ids < 0, seq_lens == seq_lens[:, -1:])
    reasons = jnp.where(is_last, out.finish_reason[:, None], RUNNING)
    columns = vars(out) | {"finish_reason": reasons, "seq_lens": seq_lens}
    results = StepResults(*(columns[name] for name in StepResults._fields))
    tables = jax.vmap(StepResults.pack, in_axes=1)(results)
    return jnp.concatenate([tables, drafts.T[:, :, None]], axis=2)
