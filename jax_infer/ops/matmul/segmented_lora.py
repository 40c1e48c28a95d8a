"""What LoRA adapters add to a linear layer's result, with an adapter for each sequence."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Float, Int

from jax_infer.ops.checks import Arguments
from jax_infer.ops.implementation import Choice, Implementation, choose, run
from jax_infer.ops.matmul.fused_linear import after_product
from pallas_kernels.matmul import lora_expand as kernel
from pallas_kernels.matmul.fused_linear import LinearSpec


class LoraInputs(NamedTuple):
    """For `residual + activation(base + lora(x))`, in a layer that may fuse several projections."""

    x: Any
    adapters: Any  # each token's, or -1
    base: Any
    residual: Any  # may be None
    a: Any  # [projections, adapters, rank, inputs]
    b: Any  # [projections, adapters, rank, columns], and zero outside a projection's own columns


def segmented_lora(
    x: Float[ArrayLike, "tokens inputs"],
    a: Float[ArrayLike, "adapters rank inputs"],
    b: Float[ArrayLike, "adapters rank outputs"],
    segment_ids: Int[ArrayLike, "tokens"],
    adapter_ids: Int[ArrayLike, "sequences"],
    *,
    base: Float[ArrayLike, "tokens outputs"] | None = None,
    implementation: Implementation | None = None,
) -> Float[Array, "tokens outputs"]:
    """`base + x @ a[i].T @ b[i]` for each token, where `i` is its sequence's adapter.

    An id of -1, of either kind, adds nothing. Pad an adapter of lower rank with zeros. Every entry
    of `b` has to be finite, even in an adapter that no sequence has.

    >>> a, b = jnp.array([2.0, 3.0]).reshape(2, 1, 1), jnp.ones((2, 1, 1))
    >>> segmented_lora(jnp.ones((5, 1)), a, b, [0, 0, 1, 2, -1], [1, -1, 0]).ravel()
    Array([3., 3., 0., 2., 0.], dtype=float32)
    """
    check = Arguments()
    x = check.array("x", x, "tokens inputs")
    a = check.array("a", a, "adapters rank inputs", [x.dtype])
    b = check.array("b", b, "adapters rank outputs", [x.dtype])
    check.nonempty("a", "adapters", "rank", "inputs")
    check.nonempty("b", "outputs")
    base = jnp.zeros((len(x), b.shape[2]), x.dtype) if base is None else base
    base = check.array("base", base, "tokens outputs", [x.dtype])
    adapters = check.indices("adapter_ids", adapter_ids, "sequences", low=-1, high=len(a) - 1)
    check.nonempty("adapter_ids", "sequences")
    segments = check.indices("segment_ids", segment_ids, "tokens", low=-1, high=len(adapters) - 1)
    inputs = LoraInputs(
        x, adapters_of_tokens(segments, adapters, len(a)), base, None, a[None], b[None]
    )
    return run_unchecked(inputs, b.shape[2:], LinearSpec(0.0, gated=False), implementation)


@functools.partial(jax.jit, static_argnames="count")
def adapters_of_tokens(segments: jax.Array, adapters: jax.Array, count: int) -> jax.Array:
    """An id that is out of range gives -1."""
    own = adapters.at[segments].get(mode="fill", fill_value=-1, wrap_negative_indices=False)
    return jnp.where((own >= 0) & (own < count), own, -1)


def kernel_limit(inputs: LoraInputs, widths: tuple[int, ...], spec: LinearSpec) -> str | None:
    _, count, rank, _ = inputs.a.shape
    return kernel.limit(count * rank, widths, spec, inputs.x.dtype)


def run_unchecked(
    inputs: LoraInputs,
    widths: tuple[int, ...],
    spec: LinearSpec,
    implementation: Implementation | None,
) -> jax.Array:
    """`widths` has the outputs of each projection. Of `spec`, only the gate counts."""
    choice = choose("segmented_lora", implementation, limit=kernel_limit(inputs, widths, spec))
    result: jax.Array = _segmented_lora(inputs, widths, spec, choice)
    return result


@functools.partial(jax.jit, static_argnames=("widths", "spec", "choice"))
def _segmented_lora(
    inputs: LoraInputs, widths: tuple[int, ...], spec: LinearSpec, choice: Choice
) -> jax.Array:
    """Two dense products over all the adapters' ranks, with a mask between them.

    Together those ranks fill only a few tiles of the tensor cores. So this takes less time than
    sorting the tokens by adapter would.
    """

    def xla(*arrays: Any) -> jax.Array:
        own = LoraInputs(*arrays)
        owners = lax.broadcasted_iota(jnp.int32, own.a.shape[:3], 1).ravel()
        kept = jnp.where(own.adapters[:, None] == owners[None], _shrink(own), 0)
        out = own.base.astype(jnp.float32) + (kept @ lax.collapse(own.b, 0, 3)).astype(jnp.float32)
        return after_product(out, None, own.residual, spec).astype(own.x.dtype)

    def fused(*arrays: Any, interpret: bool) -> jax.Array:
        own = LoraInputs(*arrays)
        operands = _shrink(own), own.b, own.adapters, own.base, own.residual
        return kernel.lora_expand(*operands, widths=widths, spec=spec, interpret=interpret)

    return run(choice, xla, fused, inputs[:4], inputs[4:])


def _shrink(inputs: LoraInputs) -> jax.Array:
    # Without the barrier XLA merges this product with the base's, by copying both their weights.
    x = lax.optimization_barrier(inputs.x)
    return jnp.einsum("ti,ri->tr", x, lax.collapse(inputs.a, 0, 3))
