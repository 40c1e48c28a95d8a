"""The repetition, frequency and presence penalties, from each row's token ids."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Float, Int

from jax_infer.ops.checks import FINITE, POSITIVE, Arguments
from jax_infer.ops.implementation import Choice, Implementation, choose, run
from pallas_kernels.sampling import apply_penalties as kernel
from pallas_kernels.sampling.apply_penalties import History
from pallas_kernels.sampling.token_cells import limit

_SHORTEST_PREFIX = 2048


def apply_penalties(
    logits: Float[ArrayLike, "batch vocab"],
    token_ids: Int[ArrayLike, "batch max_len"],
    prompt_lens: Int[ArrayLike, "batch"],
    seq_lens: Int[ArrayLike, "batch"],
    *,
    repetition: Float[ArrayLike, "#batch"] = 1.0,
    frequency: Float[ArrayLike, "#batch"] = 0.0,
    presence: Float[ArrayLike, "#batch"] = 0.0,
    implementation: Implementation | None = None,
) -> Float[Array, "batch vocab"]:
    """Penalise the tokens of each row's history: its prompt, then its output up to `seq_lens`.

    Each distinct token gets `x / repetition` if `x > 0`, else `x * repetition`. A token that the
    output holds `count` times then loses `frequency * count + presence`. Ids outside the
    vocabulary, such as -1, count for nothing.

    >>> logits = jnp.full((1, 4), 2.0)
    >>> apply_penalties(logits, [[0, 0, 1, 1, 2]], [2], [5], frequency=0.5, presence=0.25)
    Array([[2.  , 0.75, 1.25, 2.  ]], dtype=float32)
    """
    check = Arguments()
    logits = check.array("logits", logits, "batch vocab")
    check.nonempty("logits", "vocab")
    ids = check.indices("token_ids", token_ids, "batch max_len", low=-1, high=logits.shape[1] - 1)
    prompt_lens = check.indices("prompt_lens", prompt_lens, "batch", low=0, high=ids.shape[1])
    seq_lens = check.indices("seq_lens", seq_lens, "batch", low=0, high=ids.shape[1])
    on_host = isinstance(prompt_lens, np.ndarray) and isinstance(seq_lens, np.ndarray)
    if on_host and (longer := prompt_lens > seq_lens).any():
        raise ValueError(
            f"prompt_lens must be at most seq_lens, got {prompt_lens[longer][0]} "
            f"and {seq_lens[longer][0]}"
        )
    arrays: tuple[Any, ...] = (
        ids,
        prompt_lens,
        seq_lens,
        check.setting("repetition", repetition, POSITIVE),
        check.setting("frequency", frequency, FINITE),
        check.setting("presence", presence, FINITE),
    )
    choice = choose("apply_penalties", implementation, limit=limit(logits.shape[1]))
    return _apply_penalties(logits, History(*arrays), choice=choice)


@functools.partial(jax.jit, static_argnames="choice")
def _apply_penalties(logits: jax.Array, history: History, *, choice: Choice) -> jax.Array:
    return run(choice, penalise_history, kernel.apply_penalties, (logits, history))


def penalise_history(logits: jax.Array, history: History) -> jax.Array:
    """The XLA version. It reads only as many columns as the longest row has, rounded up."""
    max_len = history.token_ids.shape[1]
    widths = [min(_SHORTEST_PREFIX, max_len)]
    while widths[-1] < max_len:
        widths.append(min(4 * widths[-1], max_len))

    def prefix(width: int, logits: jax.Array) -> jax.Array:
        return _penalise(logits, history._replace(token_ids=history.token_ids[:, :width]))

    too_short = np.array(widths, np.int32) < history.seq_len.max(initial=0)
    branches = [functools.partial(prefix, width) for width in widths]
    return lax.switch(too_short.sum(), branches, logits)


@jax.vmap
def _penalise(logits: jax.Array, history: History) -> jax.Array:
    ids = history.token_ids
    nowhere, position = len(logits), jnp.arange(len(ids), dtype=jnp.int32)
    seen = jnp.where((position < history.seq_len) & (ids >= 0), ids, nowhere)
    generated = jnp.where(position >= history.prompt_len, seen, nowhere)

    # The seen tokens' logits are saved, and their entries then serve as counters. That avoids a
    # second array of the vocabulary's size. The barriers keep XLA from fusing a read into a later
    # write, for which it would have to copy the logits.
    x = logits.astype(jnp.float32)
    x, values = lax.optimization_barrier((x, x.at[seen].get(mode="fill", fill_value=0)))
    x = x.at[seen].set(0, mode="drop").at[generated].add(1, mode="drop")
    x, counts = lax.optimization_barrier((x, x.at[seen].get(mode="fill", fill_value=0)))
    return x.at[seen].set(history.penalised(values, counts), mode="drop").astype(logits.dtype)
