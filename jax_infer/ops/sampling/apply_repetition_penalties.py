"""The repetition penalty, from dense masks of the tokens seen."""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, Shaped

from jax_infer.ops.checks import POSITIVE, Arguments
from jax_infer.ops.implementation import Choice, Implementation, choose, run
from pallas_kernels.sampling import apply_repetition_penalties as kernel


def apply_repetition_penalties(
    logits: Float[ArrayLike, "batch vocab"],
    prompt_mask: Shaped[ArrayLike, "batch vocab"],
    output_mask: Shaped[ArrayLike, "batch vocab"],
    penalties: Float[ArrayLike, "#batch"],
    *,
    implementation: Implementation | None = None,
) -> Float[Array, "batch vocab"]:
    """Where either mask is set, `x / penalty` if `x > 0`, else `x * penalty`.

    The masks are bool or int8, where anything but 0 is set. `apply_penalties` does the same from
    token ids, and moves far fewer bytes.

    >>> logits = jnp.array([[2.0, -2.0, 1.0]])
    >>> apply_repetition_penalties(logits, [[True, False, False]], [[False, True, False]], 2.0)
    Array([[ 1., -4.,  1.]], dtype=float32)
    """
    check = Arguments()
    logits = check.array("logits", logits, "batch vocab")
    check.nonempty("logits", "vocab")
    masks = [
        check.array(name, mask, "batch vocab", (jnp.bool_, jnp.int8))
        for name, mask in (("prompt_mask", prompt_mask), ("output_mask", output_mask))
    ]
    penalties = check.setting("penalties", penalties, POSITIVE)
    # The kernel writes in place only under the caller's jit, where the logits may be donated or
    # intermediate. If they are neither, that costs a copy, so under jit the default is XLA, which
    # is as fast. So it is for bool masks, which the kernel would first have to convert.
    in_place = isinstance(logits, jax.core.Tracer)
    faster = not in_place and all(mask.dtype == jnp.int8 for mask in masks)
    choice = choose("apply_repetition_penalties", implementation, faster=faster)
    return _apply_repetition_penalties(logits, *masks, penalties, in_place=in_place, choice=choice)


@functools.partial(jax.jit, static_argnames=("in_place", "choice"))
def _apply_repetition_penalties(*arrays: jax.Array, in_place: bool, choice: Choice) -> jax.Array:
    pallas = functools.partial(kernel.apply_repetition_penalties, in_place=in_place)
    return run(choice, _xla, pallas, arrays)


def _xla(
    logits: jax.Array, prompt_mask: jax.Array, output_mask: jax.Array, penalties: jax.Array
) -> jax.Array:
    x = logits.astype(jnp.float32)
    seen = prompt_mask.astype(bool) | output_mask.astype(bool)
    return jnp.where(seen, kernel.penalise(x, penalties[:, None]), x).astype(logits.dtype)
