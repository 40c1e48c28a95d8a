"""One step on the device: `forward` runs the model, and `draw` samples the next tokens.

They are two programs so that the sampler, which is slow to lower, is compiled for a few sizes of
batch rather than for every shape of step. `decode_loop` repeats the two, so that the host
launches several steps at once.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_infer import ops
from jax_infer.layers.batch import Batch, ExecutionConfig, cached_batch
from jax_infer.models.interface import Model
from jax_infer.parallel.tensor_parallel import TensorParallel, all_gather_logits
from jax_infer.sampling import BatchState, FinishReason
from jax_infer.sampling.step import sample_first_rows


class StepInputs(NamedTuple):
    """A step's inputs from the host. A mixed step has prefills, and packs tokens in row order."""

    token_ids: Any  # [tokens]
    source_rows: Any  # [tokens], for `merge_new_tokens`
    query_lens: Any  # [rows]
    seq_lens: Any  # [rows]
    draws: Any  # [rows]
    state_slots: Any  # [rows]
    adapter_slots: Any  # [rows]
    page_table: Any  # [rows, pages]


@dataclasses.dataclass(frozen=True)
class StepShape:
    """What `forward` is compiled for. Its inputs travel as one array, to make one transfer."""

    rows: int
    pages: int
    tokens: int | None = None  # None on a decode step, which has one for each row
    shared_prefixes: bool = False  # only on a decode step

    @property
    def sizes(self) -> list[int]:
        return [self.tokens or self.rows] * 2 + [self.rows] * 5 + [self.rows * self.pages]

    def unpack(self, packed: Any) -> StepInputs:
        """For a NumPy array, these are views."""
        edges = itertools.pairwise(itertools.accumulate(self.sizes, initial=0))
        *columns, table = (packed[start:stop] for start, stop in edges)
        return StepInputs._make([*columns, table.reshape(self.rows, self.pages)])

    def idle(self) -> tuple[np.ndarray, StepInputs]:
        """All padding. Each step gets a new array, since JAX may still be reading the last one."""
        inputs = self.unpack(packed := np.zeros(sum(self.sizes), np.int32))
        inputs.source_rows[:] = inputs.state_slots[:] = inputs.adapter_slots[:] = -1
        return packed, inputs


class DecodeLoop(NamedTuple):
    """What `decode_loop` is compiled for."""

    shape: StepShape
    draw_rows: int
    steps: int


class StepCarry(NamedTuple):
    """What stays on the device between `forward`, `draw` and the next step, for every row."""

    hidden: Any  # the hidden state of the row's last token
    draws: Any
    token_ids: Any  # the row's last sampled token


class StepResults(NamedTuple):
    """A step's results for each row. Like the inputs, they are packed into one array."""

    token_ids: Any
    finish_reason: Any
    seq_lens: Any  # with the new token, for the host to check against its own count
    logprobs: Any
    top_token_ids: Any
    top_logprobs: Any

    def pack(self) -> jax.Array:
        return jnp.column_stack([lax.bitcast_convert_type(x, jnp.int32) for x in self])

    @classmethod
    def unpack(cls, table: np.ndarray) -> "StepResults":
        """Columns come as lists, which are quicker to index."""
        floats, middle = table.view(np.float32), (table.shape[1] + 4) // 2
        token_ids, reasons, seq_lens = table[:, :3].T.tolist()
        logprobs, top = floats[:, 3].tolist(), (table[:, 4:middle], floats[:, middle:])
        return cls(token_ids, reasons, seq_lens, logprobs, *top)


def batch_of(
    shape: StepShape, execution: ExecutionConfig, inputs: StepInputs, new_tokens: jax.Array
) -> Batch:
    """The model's input for this step.

    The host reads results one step late, so it may schedule a row that has just finished, whose new
    token is -1. That is harmless: the row still owns its pages, and the sampler skips it.
    """
    token_ids = ops.merge_new_tokens(inputs.token_ids, new_tokens, inputs.source_rows)
    query_lens = None if shape.tokens is None else inputs.query_lens
    batch = cached_batch(
        token_ids, query_lens, inputs.seq_lens, inputs.page_table, inputs.state_slots, execution
    )
    return dataclasses.replace(batch, _adapter_slots=inputs.adapter_slots)


def forward(
    model: Model,
    caches: Any,
    carry: StepCarry,
    inputs: StepInputs,
    shape: StepShape,
    execution: ExecutionConfig,
) -> tuple[Any, StepCarry, jax.Array | None]:
    """A mixed step also returns every token's hidden state."""
    execution = dataclasses.replace(execution, shared_prefixes=shape.shared_prefixes)
    with jax.named_scope("inputs"):
        batch = execution.tp.shard_map(functools.partial(batch_of, shape, execution))(
            inputs, carry.token_ids
        )
    with jax.named_scope("model"):
        hidden, caches = model(batch, caches)
    last = hidden if shape.tokens is None else hidden[jnp.cumsum(inputs.query_lens) - 1]
    draws = jnp.pad(inputs.draws > 0, (0, len(carry.draws) - shape.rows))
    carry = StepCarry(carry.hidden.at[: shape.rows].set(last), draws, carry.token_ids)
    return caches, carry, None if shape.tokens is None else hidden


def draw(
    model: Model, state: BatchState, carry: StepCarry, rows: int, execution: ExecutionConfig
) -> tuple[BatchState, StepCarry, jax.Array]:
    """Sample a token for each row whose `draws` is set. All of those are among the first `rows`."""

    def sample(logits: jax.Array, state: BatchState, draws: jax.Array) -> Any:
        return sample_first_rows(
            logits, state, None, draws, choice=execution.using("sample_tokens")
        )

    with jax.named_scope("logits"):
        logits = logits_of(model, carry.hidden[:rows], execution.tp, state._format.vocab_size)
    with jax.named_scope("sample"):  # every device draws the same tokens
        out, state = execution.tp.shard_map(sample)(logits, state, carry.draws)
    columns = vars(out) | {"seq_lens": state.seq_lens}
    results = StepResults(*(columns[name][:rows] for name in StepResults._fields))
    drawn = jnp.pad(out.token_ids, (0, len(carry.draws) - rows))
    carry = carry._replace(token_ids=jnp.where(carry.draws, drawn, carry.token_ids))
    return state, carry, results.pack()


def decode_loop(
    forward: Callable[..., Any],
    draw: Callable[..., Any],
    caches: Any,
    state: BatchState,
    carry: StepCarry,
    scheduled: StepInputs,
    steps: int,
) -> tuple[Any, BatchState, StepCarry, jax.Array]:
    """Several decode steps, for the rows that the host has scheduled and reserved pages for.

    Their lengths and tokens come from `state`, and a row that has finished is idle from then on.
    """
    rows = jnp.arange(len(scheduled.draws))

    def one_step(arrays: tuple[Any, BatchState, StepCarry], _: None) -> Any:
        caches, state, carry = arrays
        is_running = state._rows.finish_reason[: len(rows)] == FinishReason.RUNNING.value
        is_live = is_running & (scheduled.draws > 0)
        seq_lens = jnp.where(is_live, state.seq_lens[: len(rows)], 0)
        inputs = scheduled._replace(
            token_ids=state.token_ids[rows, jnp.maximum(seq_lens - 1, 0)],
            source_rows=jnp.full_like(seq_lens, -1),
            seq_lens=seq_lens,
            draws=is_live.astype(jnp.int32),
            state_slots=jnp.where(is_live, scheduled.state_slots, -1),
        )
        caches, carry, _ = forward(caches, carry, inputs)
        state, carry, results = draw(state, carry)
        return (caches, state, carry), results[: len(rows)]

    arrays, results = lax.scan(one_step, (caches, state, carry), length=steps)
    return *arrays, results


def logits_of(model: Model, hidden: jax.Array, tp: TensorParallel, vocab_size: int) -> jax.Array:
    """The logits, replicated, without any padding that sharding added to the vocabulary."""
    logits = model.logits(hidden).astype(jnp.float32)
    if tp.mesh is None or logits.shape[1] % tp.size:
        return logits
    return all_gather_logits(logits)[:, :vocab_size]
