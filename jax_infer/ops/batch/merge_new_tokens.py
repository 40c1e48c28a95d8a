"""The next step's input, from the last step's tokens, without a visit to the host."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Int, Int32

from jax_infer.ops.checks import Arguments
from jax_infer.ops.sharding import moving_rows


def merge_new_tokens(
    input_ids: Int[ArrayLike, "tokens"],
    new_tokens: Int[ArrayLike, "batch"],
    source_rows: Int[ArrayLike, "tokens"],
) -> Int32[Array, "tokens"]:
    """Entry `t` is `new_tokens[source_rows[t]]`, or `input_ids[t]` where the source is -1.

    The host can lay out a step while the one before still runs: it writes the ids that it knows,
    and for the others, which row will have drawn them. In a `jax.Array`, any source outside the
    batch keeps the input.

    >>> merge_new_tokens([10, 20, 30], [11, 99], [1, -1, 0])
    Array([99, 20, 11], dtype=int32)
    """
    check = Arguments()
    input_ids = check.indices("input_ids", input_ids, "tokens", low=-1)
    new_tokens = check.indices("new_tokens", new_tokens, "batch", low=-1)
    sources = check.indices("source_rows", source_rows, "tokens", low=-1, high=len(new_tokens) - 1)
    return _merge_new_tokens(input_ids, new_tokens, sources)


@jax.jit
@moving_rows
def _merge_new_tokens(input_ids: jax.Array, new_tokens: jax.Array, sources: jax.Array) -> jax.Array:
    if not len(new_tokens):
        return input_ids
    is_new = (sources >= 0) & (sources < len(new_tokens))
    return jnp.where(is_new, new_tokens.at[sources].get(mode="clip"), input_ids)
