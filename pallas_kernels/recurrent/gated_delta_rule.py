"""The gated delta rule, token by token. Each row of a state is independent of the others."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.recurrent.token_by_token import Advance, Block, scan


class DeltaInputs(NamedTuple):
    v: jax.Array  # [tokens, heads, value_dim]
    q: jax.Array  # [tokens, key_heads, key_dim]
    k: jax.Array
    g: jax.Array  # [tokens, heads]
    beta: jax.Array


def _recurrence(block: Block, tokens_gmem: Any) -> Advance:
    (v_gmem, q_gmem, k_gmem, *gates_gmem), head = tokens_gmem, block.head
    key_head = lax.div(head, jnp.int32(v_gmem.shape[1] // k_gmem.shape[1]))

    def advance(h: jax.Array, run: list[jax.Array]) -> tuple[jax.Array, list[jax.Array]]:
        values, ys = [block.for_rows(v_gmem, token) for token in run], []
        gates = [[ref[token, head].astype(jnp.float32) for ref in gates_gmem] for token in run]
        for token, v, (g, beta) in zip(run, values, gates, strict=True):
            q, k = (block.for_columns(ref.at[token, key_head]) for ref in (q_gmem, k_gmem))
            h = jnp.exp(g) * h
            h += block.spread(beta * (v - (h * k).sum(axis=1)), 0) * k
            ys.append((h * q).sum(axis=1))
        return h, ys

    return advance


gated_delta_rule = functools.partial(scan, _recurrence, name="gated_delta_rule")
