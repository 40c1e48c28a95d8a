"""What LoRA adapters add to a linear layer's result, with an adapter for each sequence."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, Int

from jax_infer.ops.checks import Arguments


def segmented_lora(
    x: Float[ArrayLike, "tokens inputs"],
    a: Float[ArrayLike, "adapters rank inputs"],
    b: Float[ArrayLike, "adapters rank outputs"],
    segment_ids: Int[ArrayLike, "tokens"],
    adapter_ids: Int[ArrayLike, "sequences"],
) -> Float[Array, "tokens outputs"]:
    """`x @ a[i].T @ b[i]` for each token, where `i` is its sequence's adapter.

    An id of -1, of either kind, gives zeros. Pad an adapter of lower rank with zeros. Every entry
    of `b` has to be finite, even in an adapter that no sequence has.

    >>> a, b = jnp.array([2.0, 3.0]).reshape(2, 1, 1), jnp.ones((2, 1, 1))
    >>> segmented_lora(jnp.ones((5, 1)), a, b, [0, 0, 1, 2, -1], [1, -1, 0]).ravel()
    Array([3., 3., 0., 2., 0.], dtype=float32)
    """
    check = Arguments()
    x = check.array("x", x, "tokens inputs")
    a = check.array("a", a, "adapters rank inputs", [x.dtype])
    b = check.array("b", b, "adapters rank outputs", [x.dtype])
    adapters = check.indices("adapter_ids", adapter_ids, "sequences", low=-1, high=len(a) - 1)
    check.nonempty("adapter_ids", "sequences")
    segments = check.indices("segment_ids", segment_ids, "tokens", low=-1, high=len(adapters) - 1)
    result: jax.Array = _segmented_lora(x, a, b, segments, adapters)
    return result


@jax.jit
def _segmented_lora(
    x: jax.Array, a: jax.Array, b: jax.Array, segments: jax.Array, adapters: jax.Array
) -> jax.Array:
    """Two dense products over all the adapters' ranks, with a mask between them.

    Together those ranks fill only a few tiles of the tensor cores. So this takes less time than
    sorting the tokens by adapter would, and reads each adapter once.
    """
    own = adapters.at[segments].get(mode="fill", fill_value=-1, wrap_negative_indices=False)
    is_own = (
        own[:, None] == jnp.arange(a.shape[0] * a.shape[1], dtype=jnp.int32)[None] // a.shape[1]
    )
    low_rank = jnp.einsum("ti,ri->tr", x, jax.lax.collapse(a, 0, 2))
    return jnp.where(is_own, low_rank, 0) @ jax.lax.collapse(b, 0, 2)
