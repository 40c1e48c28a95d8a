"""Mamba2's recurrence, with the states updated in place.

A thread block loads some rows of one head's state into registers, goes through its sequence's
tokens in order, and stores the rows again. So one launch serves both prefill and decode.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.common.launch import Ref, launch, load, overwriting, store, when
from pallas_kernels.common.tile import WIDE_COLUMNS, WIDE_ROWS, wide_layout

MOST_ROWS, MOST_ENTRIES = 64, 64 * 128  # of a state, for each thread block
RUN = 4  # tokens that are loaded together
MAX_STATE_SIZE = 256


class ScanInputs(NamedTuple):
    x: jax.Array  # [tokens, heads, head_dim]
    dt: jax.Array  # [tokens, heads]
    b: jax.Array  # [tokens, groups, state_size]
    c: jax.Array


def limit(head_dim: int, state_size: int) -> str | None:
    if head_dim % WIDE_ROWS or state_size % WIDE_COLUMNS or state_size > MAX_STATE_SIZE:
        return (
            f"it takes head sizes that divide by {WIDE_ROWS} and state sizes up to "
            f"{MAX_STATE_SIZE} that divide by {WIDE_COLUMNS}, not {head_dim} and {state_size}"
        )
    return None


def mamba2_scan(
    tokens: ScanInputs,
    a: jax.Array,
    d: jax.Array,
    states: jax.Array,
    packing: Sequence[Any],
    *,
    interpret: bool,
) -> tuple[jax.Array, jax.Array]:
    """`packing` is the starts, lengths, slots (or None) and resume flags.

    Padding in `y` is not written.
    """
    pool, heads, head_dim, state_size = states.shape
    packing = [jnp.arange(pool) if column is None else column for column in packing]
    most_rows = min(MOST_ENTRIES // pl.next_power_of_2(state_size), MOST_ROWS)
    shape, layout = (math.gcd(head_dim, most_rows), state_size), wide_layout()

    def along(axis: int, ref: Ref) -> jax.Array:
        return load(ref, layout.reduce(1 - axis)).astype(jnp.float32)

    def spread(x: jax.Array, axis: int) -> jax.Array:
        return plgpu.layout_cast(lax.broadcast_in_dim(x, shape, (axis,)), layout)

    def body(
        states_gmem: Ref, sequence: jax.Array, head: jax.Array, part: jax.Array, *refs: Ref
    ) -> None:
        (x_gmem, dt_gmem, b_gmem, c_gmem), a_gmem, d_gmem, packing_gmem, y_gmem = refs
        start, length, slot, resume = (column[sequence] for column in packing_gmem)
        rows = pl.ds(part * shape[0], shape[0])
        group = lax.div(head, jnp.int32(heads // tokens.b.shape[1]))
        a, d = a_gmem[head], d_gmem[head]

        def advance(h: jax.Array, first: jax.Array, count: int) -> jax.Array:
            """All loads of x come first and all stores last, so that their latencies overlap."""
            run, ys = [first + i for i in range(count)], []
            fed = [(along(0, x_gmem.at[t, head, rows]), dt_gmem[t, head]) for t in run]
            for token, (x, dt) in zip(run, fed, strict=True):
                dt = dt.astype(jnp.float32)
                b, c = (spread(along(1, ref.at[token, group]), 1) for ref in (b_gmem, c_gmem))
                h = jnp.exp(dt * a) * h + spread(dt * x, 0) * b
                ys.append((h * c).sum(axis=1) + d * x)
            for token, y in zip(run, ys, strict=True):
                store(y_gmem.at[token, head, rows], y.astype(y_gmem.dtype))
            return h

        @when(length > 0)
        def _() -> None:
            own_gmem = states_gmem.at[slot, head, rows]
            h = load(own_gmem, layout).astype(jnp.float32)
            h = jnp.where(jnp.full(shape, resume) != 0, h, 0.0)
            runs = lax.div(length, jnp.int32(RUN))
            h = lax.fori_loop(jnp.int32(0), runs, lambda i, h: advance(h, start + i * RUN, RUN), h)
            h = lax.fori_loop(start + runs * RUN, start + length, lambda t, h: advance(h, t, 1), h)
            store(own_gmem, h.astype(own_gmem.dtype))

    def overwrite(states_gmem: Ref) -> jax.Array:
        return launch(
            functools.partial(body, states_gmem),
            name="mamba2_scan",
            grid=(len(packing[0]), heads, head_dim // shape[0]),
            out_type=jax.ShapeDtypeStruct(tokens.x.shape, tokens.x.dtype),
            infer_layouts=False,
            barriers=False,
            interpret=interpret,
        )(tokens, a, d, [column.astype(jnp.int32) for column in packing])

    states, y = overwriting(overwrite, states, tokens.x)
    return y, states
