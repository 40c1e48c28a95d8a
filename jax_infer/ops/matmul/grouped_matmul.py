"""A matrix product in which each tile of rows has its own expert's weights."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Float, Int

from jax_infer.ops.checks import Arguments, flag
from jax_infer.ops.implementation import Choice, Implementation, check_interpreter, choose, run
from jax_infer.ops.matmul.fused_linear import checked_activation, output_width
from jax_infer.ops.matmul.quantized import (
    Fp8Weights,
    Mxfp4Weights,
    Quantized,
    checked_weights,
    format_limit,
    product,
    quantizes_input,
)
from pallas_kernels.matmul import grouped_matmul as kernel
from pallas_kernels.matmul.expert_tiles import GroupedSpec
from pallas_kernels.matmul.fp8_matmul import fp8_matmul
from pallas_kernels.matmul.gates import GateActivation, gated_in_xla
from pallas_kernels.matmul.mxfp4_matmul import mxfp4_matmul

kernel_limit = kernel.limit


def grouped_matmul(
    x: Float[ArrayLike, "rows inputs"],
    weights: Float[ArrayLike, "experts inputs outputs"] | Fp8Weights | Mxfp4Weights,
    tile_experts: Int[ArrayLike, "tiles"],
    *,
    gated: bool = False,
    activation: GateActivation = "silu",
    quantize_input: bool = False,
    implementation: Implementation | None = None,
) -> Float[Array, "rows outputs"]:
    """Cut `x` into tiles of equal height, and multiply tile i by `weights[tile_experts[i]]`.

    `group_by_expert` lays tokens out in that way. A tile whose expert is -1 gives zeros, and in a
    `jax.Array` so does any other that is out of range. The weights of other experts are not read.
    The weights may be quantised. `gated`, `activation` and `quantize_input` are as for
    `fused_linear`.

    >>> weights = jnp.array([2.0, 3.0]).reshape(2, 1, 1)
    >>> grouped_matmul(jnp.ones((6, 1)), weights, [1, 0, -1]).ravel()
    Array([3., 3., 2., 2., 0., 0.], dtype=float32)
    """
    check = Arguments()
    x = check.array("x", x, "rows inputs")
    weights = checked_weights(check, weights, "experts inputs outputs", x.dtype)
    check.nonempty("weights", "experts", "inputs", "outputs")
    experts = check.indices(
        "tile_experts", tile_experts, "tiles", low=-1, high=weights.shape[0] - 1
    )
    check.nonempty("tile_experts", "tiles")
    if len(x) % len(experts):
        raise ValueError(f"x must have a multiple of tiles={len(experts)} rows, got {len(x)}")
    activation = checked_activation(activation)
    spec = GroupedSpec(activation if flag("gated", gated) else None)
    spec = spec._replace(quantizes_input=quantizes_input(quantize_input, weights))
    output_width(weights.shape[2], spec.parts)
    return run_unchecked(x, weights, experts, spec, implementation)


def run_unchecked(
    x: Any, weights: Any, experts: Any, spec: GroupedSpec, implementation: Implementation | None
) -> jax.Array:
    outputs = weights.shape[2] // spec.parts
    limit = kernel_limit(x.shape[1], outputs, x.dtype, len(x) // len(experts))
    limit = limit or format_limit(weights, x.dtype)
    choice = choose("grouped_matmul", implementation, limit=limit)
    result: jax.Array = _grouped_matmul(x, weights, experts, spec=spec, choice=choice)
    return result


@functools.partial(jax.jit, static_argnames=("spec", "choice"))
def _grouped_matmul(
    x: jax.Array, weights: Any, experts: jax.Array, *, spec: GroupedSpec, choice: Choice
) -> jax.Array:
    def xla(*arrays: Any) -> jax.Array:
        out = _xla(*arrays, spec)
        return gated_in_xla(spec.activation, out).astype(x.dtype) if spec.activation else out

    experts = jnp.where(experts < weights.shape[0], experts, -1)
    return run(choice, xla, functools.partial(_kernel, spec=spec), (), (x, weights, experts))


def _kernel(
    x: jax.Array, weights: Any, experts: jax.Array, *, spec: GroupedSpec, interpret: bool
) -> jax.Array:
    check_interpreter("grouped_matmul", interpret)
    arrays = x, *jax.tree.leaves(weights), experts
    if not isinstance(weights, Mxfp4Weights):
        launch = fp8_matmul if isinstance(weights, Fp8Weights) else kernel.grouped_matmul
        return launch(*arrays, spec=spec, interpret=interpret)
    out = mxfp4_matmul(*arrays, spec=spec._replace(activation=None), interpret=interpret)
    if spec.activation:
        return gated_in_xla(spec.activation, out.astype(jnp.float32)).astype(x.dtype)
    return out


def _for_each_tile(
    experts: jax.Array, work: Callable[[jax.Array, jax.Array], jax.Array], start: jax.Array
) -> jax.Array:
    """Only those that have an expert. Their number is traced, so the loop has no gradient."""
    tiles = jnp.argsort(experts < 0, stable=True)
    count = (experts >= 0).sum(dtype=jnp.int32)
    return lax.fori_loop(jnp.int32(0), count, lambda i, carry: work(tiles[i], carry), start)


def _multiply(
    x: jax.Array, weights: Any, experts: jax.Array, multiply: Callable[..., jax.Array], dtype: Any
) -> jax.Array:
    """`multiply(tile, matrix)` for each tile. `lax.ragged_dot` would use every expert's weights."""
    tiles = x.reshape(len(experts), -1, x.shape[1])

    def result(tile: Any) -> jax.Array:
        matrix = jax.tree.map(lambda w: w[experts[tile]], weights)
        return multiply(tiles[tile], matrix).astype(dtype)

    zeros = jnp.zeros((len(tiles), *jax.eval_shape(result, 0).shape), dtype)
    return lax.collapse(
        _for_each_tile(experts, lambda i, out: out.at[i].set(result(i)), zeros), 0, 2
    )


@functools.partial(jax.custom_vjp, nondiff_argnums=(3,))
def _xla(x: jax.Array, weights: Any, experts: jax.Array, spec: GroupedSpec) -> jax.Array:
    """Before any gate, and then in float32."""
    multiply = functools.partial(product, quantizes_input=spec.quantizes_input)
    return _multiply(x, weights, experts, multiply, jnp.float32 if spec.activation else x.dtype)


def _backward(_: GroupedSpec, inputs: Any, cotangent: jax.Array) -> Any:
    """Quantised weights get no gradient."""
    (x, weights, experts), is_quantized = inputs, isinstance(inputs[1], Quantized)
    cotangent = cotangent.astype(x.dtype)
    tiles = [rows.reshape(len(experts), -1, rows.shape[1]) for rows in (x, cotangent)]

    def back(rows: jax.Array, matrix: Any) -> jax.Array:
        return product(rows, (matrix.dequantize(x.dtype) if is_quantized else matrix).T)

    def add(tile: jax.Array, sums: jax.Array) -> jax.Array:
        return sums.at[experts[tile]].add(product(tiles[0][tile].T, tiles[1][tile]))

    of_x = _multiply(cotangent, weights, experts, back, x.dtype)
    if is_quantized:
        return of_x, None, None
    sums = _for_each_tile(experts, add, jnp.zeros(weights.shape, jnp.float32))
    return of_x, sums.astype(weights.dtype), None


_xla.defvjp(lambda *inputs: (_xla(*inputs), inputs[:3]), _backward)
