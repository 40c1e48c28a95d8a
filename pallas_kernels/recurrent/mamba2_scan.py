"""Mamba2's recurrence, token by token."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.common.launch import Ref
from pallas_kernels.recurrent.token_by_token import Advance, Block, scan


class ScanInputs(NamedTuple):
    x: jax.Array  # [tokens, heads, head_dim]
    dt: jax.Array  # [tokens, heads]
    b: jax.Array  # [tokens, groups, state_size]
    c: jax.Array


def _recurrence(block: Block, tokens_gmem: Any, a_gmem: Ref, d_gmem: Ref) -> Advance:
    (x_gmem, dt_gmem, b_gmem, c_gmem), head = tokens_gmem, block.head
    group = lax.div(head, jnp.int32(x_gmem.shape[1] // b_gmem.shape[1]))
    a, d = a_gmem[head], d_gmem[head]

    def advance(h: jax.Array, run: list[jax.Array]) -> tuple[jax.Array, list[jax.Array]]:
        fed, ys = [(block.for_rows(x_gmem, token), dt_gmem[token, head]) for token in run], []
        for token, (x, dt) in zip(run, fed, strict=True):
            dt = dt.astype(jnp.float32)
            b, c = (block.for_columns(ref.at[token, group]) for ref in (b_gmem, c_gmem))
            h = jnp.exp(dt * a) * h + block.spread(dt * x, 0) * b
            ys.append((h * c).sum(axis=1) + d * x)
        return h, ys

    return advance


mamba2_scan = functools.partial(scan, _recurrence, name="mamba2_scan")
