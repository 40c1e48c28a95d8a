"""Mamba2's short convolution along each sequence of a packed run."""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from jax_infer.ops.checks import Arguments, flag
from jax_infer.ops.packing import Packing, checked_sequences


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
    sequences = checked_sequences(check, lengths, slots, resume)
    return _causal_conv(x, weight, bias, states, sequences, silu=flag("silu", silu))


@functools.partial(jax.jit, static_argnames="silu")
def _causal_conv(
    x: jax.Array,
    weight: jax.Array,
    bias: jax.Array | None,
    states: jax.Array,
    sequences: tuple[jax.Array | None, jax.Array, jax.Array],
    *,
    silu: bool,
) -> tuple[jax.Array, jax.Array]:
    tokens, memory = len(x), len(weight) - 1
    packing = Packing.of(*sequences, tokens, len(states))
    if not (tokens and len(packing.slots)):
        return jnp.zeros_like(x), states
    inputs = jnp.concatenate([x.astype(jnp.float32), lax.collapse(packing.read(states), 0, 2)])

    def seen_by(sequence: jax.Array, place: jax.Array) -> jax.Array:
        """The input at a place in the run, or from the state if that is before the sequence."""
        offset = place - packing.starts[sequence]
        return inputs[jnp.where(offset < 0, tokens + (sequence + 1) * memory + offset, place)]

    owner, live = packing.owners(tokens)
    places = jnp.arange(tokens, dtype=jnp.int32)
    y = jnp.zeros((1, 1), jnp.float32) if bias is None else bias[None].astype(jnp.float32)
    for lag, taps in enumerate(weight[::-1].astype(jnp.float32)):
        y += taps[None] * seen_by(owner, places - lag)
    y = jnp.where(live[:, None], jax.nn.silu(y) if silu else y, 0)

    each = jnp.arange(len(packing.slots), dtype=jnp.int32)[:, None]
    ends = packing.starts + packing.lengths
    last = ends[each] + jnp.arange(-memory, 0, dtype=jnp.int32)[None]
    return y.astype(x.dtype), packing.write(states, seen_by(each, last))
