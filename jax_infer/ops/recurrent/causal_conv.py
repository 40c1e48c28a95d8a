"""Mamba2's short convolution along each sequence of a packed run."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from jax_infer.ops.batch.packing import Packing, Sequences, on_devices, where_rows
from jax_infer.ops.checks import Arguments, flag


class _Windows(NamedTuple):
    seen: Sequence[jax.Array]  # what each tap multiplies, for every token
    live: jax.Array  # False for padding
    kept: jax.Array  # each sequence's new state


def causal_conv(
    x: Float[ArrayLike, "tokens channels"],
    weight: Float[ArrayLike, "width channels"],
    states: Float[ArrayLike, "slots memory channels"],
    lengths: Int[ArrayLike, "sequences"] | None,
    *,
    bias: Float[ArrayLike, "channels"] | None = None,
    silu: bool = False,
    slots: Int[ArrayLike, "sequences"] | None = None,
    resume: Bool[ArrayLike, "sequences"] | bool = True,
) -> tuple[Float[Array, "tokens channels"], Float[Array, "slots memory channels"]]:
    """`y[t] = bias + sum(weight[-1 - i] * x[t - i])` for each channel, and the new states.

    A sequence's state is its last `memory = width - 1` inputs, the oldest first. With `silu`,
    which is static, that activation is applied before `y` is rounded. `lengths`, `slots` and
    `resume` are as in `mamba2_scan`.

    >>> states = jnp.array([[[1.0], [2.0], [3.0]]])
    >>> y, states = causal_conv(jnp.array([[4.0], [5.0]]), jnp.ones((4, 1)), states, [2])
    >>> print(y.ravel(), states.ravel())
    [10. 14.] [3. 4. 5.]
    """
    check = Arguments()
    x = check.array("x", x, "tokens channels")
    weight = check.array("weight", weight, "width channels")
    check.nonempty("weight", "width")
    check.sizes["memory"] = len(weight) - 1
    states = check.array("states", states, "slots memory channels")
    bias = None if bias is None else check.array("bias", bias, "channels")
    sequences = Sequences.checked(check, lengths, slots, resume)
    return _causal_conv((x, states, sequences), (weight, bias), silu=flag("silu", silu))


@functools.partial(jax.jit, static_argnames="silu")
def _causal_conv(own: tuple[Any, ...], shared: tuple[Any, ...], *, silu: bool) -> Any:
    return on_devices(functools.partial(_convolve, silu=silu), own, shared)


def _convolve(
    x: jax.Array,
    states: jax.Array,
    sequences: Sequences,
    weight: jax.Array,
    bias: jax.Array | None,
    *,
    silu: bool,
) -> tuple[jax.Array, jax.Array]:
    if not (len(x) and len(sequences.resume)):
        return jnp.zeros_like(x), states
    packing = Packing.of(sequences, len(x), len(states))
    windows = _single_windows if sequences.is_decode else _packed_windows
    seen, live, kept = windows(x.astype(jnp.float32), packing.read(states), packing)
    y = jnp.zeros((1, 1), jnp.float32) if bias is None else bias[None].astype(jnp.float32)
    for taps, inputs in zip(weight.astype(jnp.float32), seen, strict=True):
        y += taps[None] * where_rows(live, inputs)
    y = where_rows(live, jax.nn.silu(y) if silu else y)
    return y.astype(x.dtype), packing.write(states, kept)


def _single_windows(x: jax.Array, earlier: jax.Array, packing: Packing) -> _Windows:
    window = jnp.concatenate([earlier, x[:, None]], axis=1)
    return _Windows(jnp.unstack(window, axis=1), packing.lengths > 0, window[:, 1:])


def _packed_windows(x: jax.Array, earlier: jax.Array, packing: Packing) -> _Windows:
    tokens, (sequences, memory, _) = len(x), earlier.shape
    inputs = jnp.concatenate([x, lax.collapse(earlier, 0, 2)])

    def seen_by(sequence: jax.Array, place: jax.Array) -> jax.Array:
        """The input at a packed index, read from the state if it precedes the sequence's start."""
        offset = place - packing.starts[sequence]
        return inputs[jnp.where(offset < 0, tokens + (sequence + 1) * memory + offset, place)]

    owner, live = packing.owners(tokens)
    places = jnp.arange(tokens, dtype=jnp.int32)
    seen = [seen_by(owner, places + offset) for offset in range(-memory, 1)]
    each, ends = jnp.arange(sequences, dtype=jnp.int32)[:, None], packing.starts + packing.lengths
    last = ends[each] + jnp.arange(-memory, 0, dtype=jnp.int32)[None]
    return _Windows(seen, live, seen_by(each, last))
