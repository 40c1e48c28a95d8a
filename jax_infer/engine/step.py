"""One step on the device: take the tokens from the state, run the model, and sample."""

import jax
import jax.numpy as jnp

from jax_infer import ops
from jax_infer.models import Llama
from jax_infer.models.batch import Batch, Decode, Prefill
from jax_infer.ops.implementation import Implementation
from jax_infer.ops.kv_cache import PAGE_SIZE
from jax_infer.sampling import BatchState, SampleOutput, sample


def step(
    model: Llama,
    caches: list[ops.KVCache],
    state: BatchState,
    page_table: jax.Array,
    scheduled: jax.Array,
    *,
    prefill_tokens: int | None,
    implementations: dict[str, Implementation],
) -> tuple[SampleOutput, BatchState, list[ops.KVCache], jax.Array]:
    """Give each scheduled row its next token. Also returns each token's last hidden state.

    With `prefill_tokens`, the rows' prompts are packed into a run of that length. Without it,
    each row gives its latest token. The host hears of a stop one step late, so a scheduled row
    may be finished: it still owns its pages, and `sample` leaves it alone.
    """
    lengths = jnp.where(scheduled, state.seq_lens, 0)
    phase: Prefill | Decode
    if prefill_tokens is None:
        rows = last = jnp.arange(len(lengths), dtype=jnp.int32)
        positions, phase = lengths - 1, Decode(page_table, lengths)
    else:
        rows, ends = ops.segment_ids(lengths, prefill_tokens), jnp.cumsum(lengths, dtype=jnp.int32)
        offsets = jnp.arange(prefill_tokens, dtype=jnp.int32) - (ends - lengths)[rows]
        positions, last, phase = jnp.where(rows < 0, -1, offsets), ends - 1, Prefill(rows)

    page, offset = jnp.divmod(positions, PAGE_SIZE)
    slots = page_table[rows, page] * PAGE_SIZE + offset
    batch = Batch(
        token_ids=jnp.where(positions < 0, 0, state.token_ids[rows, positions]),
        positions=positions,
        slots=jnp.where(positions < 0, -1, slots),
        phase=phase,
        implementations=implementations,
    )
    with jax.named_scope("model"):
        hidden, caches = model(batch, caches)
    with jax.named_scope("logits"):
        logits = model.logits(hidden[last])
    with jax.named_scope("sample"):
        using = implementations["sample_tokens"]
        out, state = sample(logits, state, active=scheduled, implementation=using)
    return out, state, caches, hidden
