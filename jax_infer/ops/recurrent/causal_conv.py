"""Mamba2's short convolution along each sequence of a packed run."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from jax_infer.ops.batch.packing import Packing, Sequences, on_devices, where_rows
from jax_infer.ops.checks import Arguments, flag
from jax_infer.ops.implementation import Choice, Implementation, choose, run
from pallas_kernels.recurrent import causal_conv as kernel
from pallas_kernels.recurrent.causal_conv import ConvInputs

kernel_limit = kernel.limit


class ConvSpec(NamedTuple):
    """Convolve the columns of `x` from `first_column` on, and split the output into `parts`.

    Those are widths. Slicing outside the kernel would cost a copy at each end.
    """

    silu: bool
    first_column: int
    parts: tuple[int, ...]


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
    implementation: Implementation | None = None,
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
    rows = max(len(x), len(sequences.resume) * len(weight))
    choice = choose("causal_conv", implementation, limit=kernel_limit(rows, *weight.shape))
    spec = ConvSpec(flag("silu", silu), 0, (x.shape[1],))
    (y,), new = run_unchecked((x, states, sequences), (weight, bias), spec=spec, choice=choice)
    return y, new


@functools.partial(jax.jit, static_argnames=("spec", "choice"))
def run_unchecked(own: tuple[Any, ...], shared: tuple[Any, ...], **static: Any) -> Any:
    """`own` is `x`, the states and the `Sequences`, and `shared` the weight and the bias."""
    return on_devices(functools.partial(_convolve, **static), own, shared)


def _convolve(
    x: jax.Array,
    states: jax.Array,
    sequences: Sequences,
    weight: jax.Array,
    bias: jax.Array | None,
    *,
    spec: ConvSpec,
    choice: Choice,
) -> tuple[Sequence[jax.Array], jax.Array]:
    channels = _channels(x, spec)
    if not (channels.size and len(sequences.resume)):
        return lax.split(jnp.zeros_like(channels), spec.parts, axis=1), states
    packing = Packing.of(sequences, len(x), len(states))
    earlier, bias = packing.read(states), jnp.zeros_like(weight[0]) if bias is None else bias
    if sequences.is_decode:  # which XLA fuses with what comes before and after
        window = jnp.concatenate([earlier, channels.astype(jnp.float32)[:, None]], axis=1)
        seen, live = jnp.unstack(window, axis=1), packing.lengths > 0
        return _outputs(seen, live, weight, bias, spec, x.dtype), packing.write(
            states, window[:, 1:]
        )

    owners, live = packing.owners(len(x))
    offsets = jnp.where(live, jnp.arange(len(x), dtype=jnp.int32) - packing.starts[owners], -1)
    inputs = ConvInputs(x, earlier, weight, bias, owners.astype(jnp.int32), offsets)
    xla, pallas = (functools.partial(f, spec=spec) for f in (_xla, _kernel))
    each = jnp.arange(len(earlier), dtype=jnp.int32)[:, None]
    last = packing.lengths[each] + jnp.arange(1 - len(weight), 0, dtype=jnp.int32)[None]
    kept = _inputs_at(channels, earlier, each, last, packing.starts[each] + last)
    return run(choice, xla, pallas, (), (inputs,)), packing.write(states, kept)


def _channels(x: jax.Array, spec: ConvSpec) -> jax.Array:
    return x[:, spec.first_column : spec.first_column + sum(spec.parts)]


def _inputs_at(
    x: jax.Array, earlier: jax.Array, owners: jax.Array, offsets: jax.Array, places: jax.Array
) -> jax.Array:
    """The inputs at these places of the run, or from `earlier` if before their sequence."""
    inputs = jnp.concatenate([x.astype(jnp.float32), lax.collapse(earlier, 0, 2)])
    before = len(x) + (owners + 1) * earlier.shape[1] + offsets
    return inputs[jnp.where(offsets < 0, before, places)]


def _xla(inputs: ConvInputs, *, spec: ConvSpec) -> Sequence[jax.Array]:
    x, earlier, weight, bias, owners, offsets = inputs
    places, channels = jnp.arange(len(x), dtype=jnp.int32), _channels(x, spec)
    shifts = range(1 - len(weight), 1)
    seen = [_inputs_at(channels, earlier, owners, offsets + i, places + i) for i in shifts]
    return _outputs(seen, offsets >= 0, weight, bias, spec, x.dtype)


def _outputs(
    seen: Any, live: jax.Array, weight: jax.Array, bias: jax.Array, spec: ConvSpec, dtype: Any
) -> Sequence[jax.Array]:
    """`seen` is what each tap multiplies, for every token. `live` is False for padding."""
    y = bias[None].astype(jnp.float32)
    for taps, inputs in zip(weight.astype(jnp.float32), seen, strict=True):
        y += taps[None] * where_rows(live, inputs)
    y = where_rows(live, jax.nn.silu(y) if spec.silu else y)
    return lax.split(y.astype(dtype), spec.parts, axis=1)


def _kernel(inputs: ConvInputs, *, spec: ConvSpec, interpret: bool) -> Sequence[jax.Array]:
    options: dict[str, Any] = {"first_column": spec.first_column, "silu": spec.silu}
    bounds = itertools.pairwise(itertools.accumulate(spec.parts, initial=0))
    return [
        kernel.causal_conv(inputs, wanted=range(*b), **options, interpret=interpret) for b in bounds
    ]
