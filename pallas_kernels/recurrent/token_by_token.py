"""A recurrence that goes through the tokens in order, with the states updated in place.

A thread block loads some rows of one head's state into registers, goes through its sequence's
tokens, and stores the rows again. It serves decoding, and prompts of any length.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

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


def limit(head_dim: int, state_size: int) -> str | None:
    if head_dim % WIDE_ROWS or state_size % WIDE_COLUMNS or state_size > MAX_STATE_SIZE:
        return (
            f"it takes head (or value) sizes that divide by {WIDE_ROWS} and state (or key) sizes "
            f"up to {MAX_STATE_SIZE} that divide by {WIDE_COLUMNS}, not {head_dim} and {state_size}"
        )
    return None


class Block(NamedTuple):
    """A thread block's part of a state. All its values are float32."""

    head: jax.Array
    rows: Any  # a slice
    shape: tuple[int, int]

    def for_rows(self, x_gmem: Ref, token: jax.Array) -> jax.Array:
        """A token's entries for these rows, from `[tokens, heads, head_dim]`."""
        own_gmem = x_gmem.at[token, self.head, self.rows]
        return load(own_gmem, wide_layout().reduce(1)).astype(jnp.float32)

    def for_columns(self, vector_gmem: Ref) -> jax.Array:
        """Repeated in every row."""
        return self.spread(load(vector_gmem, wide_layout().reduce(0)).astype(jnp.float32), 1)

    def spread(self, x: jax.Array, axis: int) -> jax.Array:
        return plgpu.layout_cast(lax.broadcast_in_dim(x, self.shape, (axis,)), wide_layout())


# From a block's state and some consecutive tokens, to its new state and each token's outputs
Advance: TypeAlias = Callable[[jax.Array, list[jax.Array]], tuple[jax.Array, list[jax.Array]]]


def scan(
    recurrence: Callable[..., Advance],
    tokens: Sequence[jax.Array],
    weights: Sequence[jax.Array],
    states: jax.Array,
    packing: Sequence[Any],
    *,
    name: str,
    is_decode: bool = False,
    interpret: bool,
) -> tuple[jax.Array, jax.Array]:
    """`recurrence` gets a `Block`, and refs to `tokens` and to each of `weights`.

    `packing` is the starts, lengths, slots (or None) and resume flags. The outputs are like the
    first of `tokens`, and their padding is not written. With `is_decode`, sequence i has token i.
    """
    pool, heads, head_dim, state_size = states.shape
    packing = [jnp.arange(pool) if column is None else column for column in packing]
    most_rows = min(MOST_ENTRIES // pl.next_power_of_2(state_size), MOST_ROWS)
    shape = math.gcd(head_dim, most_rows), state_size

    def body(
        states_gmem: Ref, sequence: jax.Array, head: jax.Array, part: jax.Array, *refs: Ref
    ) -> None:
        *inputs_gmem, packing_gmem, y_gmem = refs
        start, length, slot, resume = (column[sequence] for column in packing_gmem)
        rows = pl.ds(part * shape[0], shape[0])
        take = recurrence(Block(head, rows, shape), *inputs_gmem)

        def advance(h: jax.Array, first: jax.Array, count: int) -> jax.Array:
            """All the stores come last, so that the latencies of the loads overlap."""
            h, ys = take(h, run := [first + i for i in range(count)])
            for token, y in zip(run, ys, strict=True):
                store(y_gmem.at[token, head, rows], y.astype(y_gmem.dtype))
            return h

        def through_the_sequence(h: jax.Array) -> jax.Array:
            runs = lax.div(length, jnp.int32(RUN))
            h = lax.fori_loop(jnp.int32(0), runs, lambda i, h: advance(h, start + i * RUN, RUN), h)
            return lax.fori_loop(
                start + runs * RUN, start + length, lambda t, h: advance(h, t, 1), h
            )

        @when(length > 0)
        def _() -> None:
            own_gmem = states_gmem.at[slot, head, rows]
            h = load(own_gmem, wide_layout()).astype(jnp.float32)
            h = jnp.where(jnp.full(shape, resume) != 0, h, 0.0)
            # Without the loops, the token is read beside the state, and takes fewer registers.
            h = advance(h, sequence, 1) if is_decode else through_the_sequence(h)
            store(own_gmem, h.astype(own_gmem.dtype))

    def overwrite(states_gmem: Ref) -> jax.Array:
        return launch(
            functools.partial(body, states_gmem),
            name=name,
            grid=(len(packing[0]), heads, head_dim // shape[0]),
            out_type=jax.ShapeDtypeStruct(tokens[0].shape, tokens[0].dtype),
            infer_layouts=False,
            barriers=False,
            interpret=interpret,
        )(tokens, *weights, [column.astype(jnp.int32) for column in packing])

    states, y = overwriting(overwrite, states, tokens[0])
    return y, states
