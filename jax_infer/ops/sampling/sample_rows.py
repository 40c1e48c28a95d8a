"""The op behind `jax_infer.sample`: constraints, penalties, the draw and logprobs for each row.

It also gives the rest of the library the format of the rows, which the kernels define.
"""

import functools

import jax
import jax.numpy as jnp
from jax import lax

from jax_infer.ops.implementation import Choice, run
from jax_infer.ops.sampling.apply_penalties import penalise_history
from jax_infer.ops.sampling.constraints import constrain
from jax_infer.ops.sampling.logprobs import as_drawn, no_scores, score
from jax_infer.ops.sampling.sample_tokens import draw_tokens
from pallas_kernels.common.tile import WORD_BITS
from pallas_kernels.sampling import sample_tokens as kernel
from pallas_kernels.sampling.logprobs import Scores
from pallas_kernels.sampling.rows import PROCESSED, RAW, RUNNING, UNREPORTED, Rows
from pallas_kernels.sampling.token_cells import limit as kernel_limit

__all__ = [
    "PROCESSED",
    "RAW",
    "RUNNING",
    "UNREPORTED",
    "WORD_BITS",
    "Rows",
    "Scores",
    "kernel_limit",
    "sample_rows",
]


def sample_rows(
    logits: jax.Array, rows: Rows, *, width: int, choice: Choice
) -> tuple[jax.Array, Scores]:
    """Each row's token, or -1, and its logprobs with room for `width` alternatives."""
    xla, pallas = (functools.partial(version, width=width) for version in (_xla, kernel.sample))
    return run(choice, xla, pallas, (logits, rows))


def _xla(logits: jax.Array, rows: Rows, *, width: int) -> tuple[jax.Array, Scores]:
    rows = jax.tree.map(lambda x: x[: len(logits)], rows)
    raw, live, history = logits.astype(jnp.float32), rows.live, rows.history()
    with jax.named_scope("constraints"):
        logits = constrain(raw, rows)
    with jax.named_scope("penalties"):
        seq_len = jnp.where(live & history.has_penalties(), history.seq_len, 0)
        logits = penalise_history(logits, history._replace(seq_len=seq_len))
    with jax.named_scope("draw"):
        temperature = jnp.where(live, rows.temperature, 0)  # a greedy row starts no sort
        settings = rows.draw()._replace(temperature=temperature)
        tokens, cutoff = draw_tokens(*lax.stop_gradient((logits, settings)))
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
