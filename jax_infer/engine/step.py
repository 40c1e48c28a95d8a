"""One step on the device: `forward` runs the model, and `draw` samples from what it leaves.

They are two programs so that the sampler, which is slow to lower, is compiled for a few sizes of
batch rather than for every shape of step.
"""

import dataclasses
import itertools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jax_infer import ops
from jax_infer.models import Llama
from jax_infer.models.batch import Batch
from jax_infer.ops.implementation import Implementation
from jax_infer.ops.kv_cache import PAGE_SIZE
from jax_infer.sampling import BatchState, SampleOutput
from jax_infer.sampling.step import sample_first_rows


class Inputs(NamedTuple):
    """What the host tells a step. In a mixed step the rows' tokens are packed in their order."""

    token_ids: Any  # [tokens]
    source_rows: Any  # [tokens], for `merge_new_tokens`
    query_lens: Any  # [rows]
    seq_lens: Any  # [rows]
    draws: Any  # [rows]
    page_table: Any  # [rows, pages]


@dataclasses.dataclass(frozen=True)
class Shape:
    """What `forward` is compiled for. Its inputs travel as one array, to make one transfer."""

    rows: int
    pages: int
    tokens: int | None = None  # None on a decode step, which has one for each row

    @property
    def sizes(self) -> list[int]:
        return [self.tokens or self.rows] * 2 + [self.rows] * 3 + [self.rows * self.pages]

    def unpack(self, packed: Any) -> Inputs:
        """For a NumPy array, these are views."""
        edges = itertools.pairwise(itertools.accumulate(self.sizes, initial=0))
        *columns, table = (packed[start:stop] for start, stop in edges)
        return Inputs._make([*columns, table.reshape(self.rows, self.pages)])


class Latest(NamedTuple):
    """For each row of the whole batch: its last token's hidden state, and whether it draws."""

    hidden: jax.Array
    draws: jax.Array


def forward(
    model: Llama,
    caches: list[ops.KVCache],
    new_tokens: jax.Array,
    packed: jax.Array,
    shape: Shape,
    implementations: dict[str, Implementation],
) -> tuple[Latest, jax.Array | None, list[ops.KVCache]]:
    """A mixed step also returns every token's hidden state.

    The host hears of a stop one step late, so a row may be finished and its new token -1. It still
    owns its pages, and the sampler leaves it alone.
    """
    inputs = shape.unpack(packed)
    with jax.named_scope("inputs"):
        token_ids = ops.merge_new_tokens(inputs.token_ids, new_tokens, inputs.source_rows)
        if shape.tokens is None:
            rows, positions = jnp.arange(shape.rows, dtype=jnp.int32), inputs.seq_lens - 1
        else:
            rows = ops.segment_ids(inputs.query_lens, shape.tokens)
            ends = jnp.cumsum(inputs.query_lens, dtype=jnp.int32)
            places = jnp.arange(shape.tokens, dtype=jnp.int32)
            positions = jnp.where(rows < 0, -1, places + (inputs.seq_lens - ends)[rows])
        page, offset = jnp.divmod(positions, PAGE_SIZE)
        batch = Batch(
            token_ids=jnp.maximum(token_ids, 0),
            positions=positions,
            slots=jnp.where(positions < 0, -1, inputs.page_table[rows, page] * PAGE_SIZE + offset),
            page_table=inputs.page_table,
            seq_lens=inputs.seq_lens,
            query_lens=None if shape.tokens is None else inputs.query_lens,
            implementations=implementations,
        )
    with jax.named_scope("model"):
        hidden, caches = model(batch, caches)
    if shape.tokens is not None:
        return Latest(hidden[ends - 1], inputs.draws > 0), hidden, caches
    idle = 0, len(new_tokens) - shape.rows
    return Latest(jnp.pad(hidden, (idle, (0, 0))), jnp.pad(inputs.draws > 0, idle)), None, caches


def draw(
    model: Llama, state: BatchState, latest: Latest, rows: int, implementation: Implementation
) -> tuple[SampleOutput, BatchState]:
    """Give each drawing row its next token. They all lie within the first `rows`."""
    with jax.named_scope("logits"):
        logits = model.logits(latest.hidden[:rows])
    with jax.named_scope("sample"):
        return sample_first_rows(logits, state, None, latest.draws, choice=implementation)
