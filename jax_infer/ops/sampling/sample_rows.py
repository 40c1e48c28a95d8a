"""The op behind `jax_infer.sample`: constraints, penalties, the draw, logprobs and the new rows.

It also gives the rest of the library the format of the rows, which the kernels define.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_infer.ops.implementation import Choice, run
from jax_infer.ops.sampling.apply_penalties import penalise_history
from jax_infer.ops.sampling.constraints import constrain
from jax_infer.ops.sampling.logprobs import as_drawn, no_scores, score
from jax_infer.ops.sampling.sample_tokens import draw_tokens
from jax_infer.ops.sharding import has_auto_axes
from pallas_kernels.common.tile import WORD_BITS
from pallas_kernels.sampling import sample_tokens as kernel
from pallas_kernels.sampling.logprobs import Scores
from pallas_kernels.sampling.rows import (
    ERROR,
    LENGTH,
    PROCESSED,
    RAW,
    RUNNING,
    STOP,
    UNREPORTED,
    Rows,
    SampleInputs,
)
from pallas_kernels.sampling.sample_tokens import Sampled
from pallas_kernels.sampling.token_cells import limit as kernel_limit

__all__ = [
    "ERROR",
    "LENGTH",
    "PROCESSED",
    "RAW",
    "RUNNING",
    "STOP",
    "UNREPORTED",
    "WORD_BITS",
    "Rows",
    "SampleInputs",
    "Scores",
    "kernel_limit",
    "sample_rows",
]


def sample_rows(step: SampleInputs, *, width: int, choice: Choice) -> tuple[Sampled, Rows]:
    """Each row's token, or -1, its logprobs with `width` alternatives, and the new rows."""

    def xla(*arrays: Any) -> tuple[Sampled, Rows]:
        return _xla(SampleInputs(*arrays), width)

    def pallas(*arrays: Any, interpret: bool) -> tuple[Sampled, Rows]:
        return kernel.sample(SampleInputs(*arrays), width=width, interpret=interpret)

    return run(choice, xla, pallas, step)


def _xla(step: SampleInputs, width: int) -> tuple[Sampled, Rows]:
    rows, batch = step.rows, len(step.logits)
    seen = jax.tree.map(lambda x: x[:batch], dataclasses.replace(rows, allowed=step.mask.allowed))
    tokens, scores = draw_and_score(step.logits, seen, step.is_drawing[:batch], width)
    every = jnp.pad(tokens, (0, len(rows.token_ids) - batch), constant_values=-1)
    changed = rows.after(every, (every[:, None] == rows.stop_ids).any(axis=1), step.is_drawing)
    # Without the barrier, XLA spends three more launches on reading and writing the table.
    changed = lax.optimization_barrier(changed)
    token_ids = _append(rows.token_ids, every, changed["seq_len"])
    rows = dataclasses.replace(rows.with_integers(**changed), token_ids=token_ids)
    reason = changed["finish_reason"][:batch]
    return Sampled(tokens, reason, reason != RUNNING, scores), rows


def _append(token_ids: jax.Array, tokens: jax.Array, seq_len: jax.Array) -> jax.Array:
    """Make each token its row's last. A token of -1 loses to what is there."""
    # XLA turns a scatter of one entry into three launches, and gathers a sharded one's entries.
    if len(tokens) == 1 or has_auto_axes(tokens):
        places = jnp.arange(token_ids.shape[1], dtype=jnp.int32)[None, :]
        return jnp.maximum(
            token_ids, jnp.where(places == seq_len[:, None] - 1, tokens[:, None], -1)
        )
    last = jnp.arange(len(tokens)), jnp.maximum(seq_len - 1, 0)
    return token_ids.at[last].max(tokens, mode="promise_in_bounds", unique_indices=True)


def draw_and_score(
    logits: jax.Array, rows: Rows, live: jax.Array, width: int
) -> tuple[jax.Array, Scores]:
    raw, history = logits.astype(jnp.float32), rows.history()
    with jax.named_scope("constraints"):
        logits = constrain(raw, rows)
    with jax.named_scope("penalties"):
        seq_len = jnp.where(live & history.has_penalties(), history.seq_len, 0)
        logits = penalise_history(logits, history._replace(seq_len=seq_len))
    with jax.named_scope("draw"):
        temperature = jnp.where(live, rows.temperature, 0)  # a greedy row starts no search
        settings = rows.draw()._replace(temperature=temperature)
        tokens, cutoff = draw_tokens(
            *lax.stop_gradient((logits, settings)), rows.reported == PROCESSED
        )
        tokens = jnp.where(live, tokens, -1)
    drawn, wanted = tokens >= 0, rows.reported != UNREPORTED

    def report() -> Scores:
        processed = rows.reported[:, None] == PROCESSED
        reported = jnp.where(processed, as_drawn(logits, tokens, temperature, cutoff), raw)
        alternatives = jnp.where(drawn, rows.alternatives, 0)
        return score(reported, tokens, alternatives, width, jnp.where(processed, logits, raw))

    with jax.named_scope("logprobs"):
        scores = lax.cond((wanted & drawn).any(), report, lambda: no_scores(len(tokens), width))
    chosen = jnp.where(drawn, jnp.where(wanted, scores.logprobs, -jnp.inf), 0)
    return tokens, scores._replace(logprobs=chosen)
