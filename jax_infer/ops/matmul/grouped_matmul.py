"""A matrix product in which each tile of rows has its own expert's weights."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Float, Int

from jax_infer.ops.checks import Arguments, flag
from jax_infer.ops.implementation import Choice, Implementation, choose, run
from jax_infer.ops.matmul.fused_linear import checked_activation, output_width
from pallas_kernels.common.chip import Chip
from pallas_kernels.matmul import grouped_matmul as kernel
from pallas_kernels.matmul.gates import GateActivation, gated_in_xla
from pallas_kernels.matmul.grouped_matmul import GroupedSpec

kernel_limit = kernel.limit


def grouped_matmul(
    x: Float[ArrayLike, "rows inputs"],
    weights: Float[ArrayLike, "experts inputs outputs"],
    tile_experts: Int[ArrayLike, "tiles"],
    *,
    gated: bool = False,
    activation: GateActivation = "silu",
    implementation: Implementation | None = None,
) -> Float[Array, "rows outputs"]:
    """Cut `x` into tiles of equal height, and multiply tile i by `weights[tile_experts[i]]`.

    `group_by_expert` lays tokens out in that way. A tile whose expert is -1 gives zeros, and in a
    `jax.Array` so does any other that is out of range. The weights of other experts are not read.
    `gated` and `activation` are as for `fused_linear`.

    >>> weights = jnp.array([2.0, 3.0]).reshape(2, 1, 1)
    >>> grouped_matmul(jnp.ones((6, 1)), weights, [1, 0, -1]).ravel()
    Array([3., 3., 2., 2., 0., 0.], dtype=float32)
    """
    check = Arguments()
    x = check.array("x", x, "rows inputs")
    weights = check.array("weights", weights, "experts inputs outputs", [x.dtype])
    check.nonempty("weights", "experts", "inputs", "outputs")
    experts = check.indices("tile_experts", tile_experts, "tiles", low=-1, high=len(weights) - 1)
    check.nonempty("tile_experts", "tiles")
    if len(x) % len(experts):
        raise ValueError(f"x must have a multiple of tiles={len(experts)} rows, got {len(x)}")
    activation = checked_activation(activation)
    spec = GroupedSpec(activation if flag("gated", gated) else None)
    output_width(weights.shape[2], spec.parts)
    return run_unchecked(x, weights, experts, spec, implementation)


def run_unchecked(
    x: Any, weights: Any, experts: Any, spec: GroupedSpec, implementation: Implementation | None
) -> jax.Array:
    outputs = weights.shape[2] // spec.parts
    limit = kernel_limit(x.shape[1], outputs, x.dtype, len(x) // len(experts))
    choice = choose("grouped_matmul", implementation, limit=limit)
    result: jax.Array = _grouped_matmul(x, weights, experts, spec=spec, choice=choice)
    return result


@functools.partial(jax.jit, static_argnames=("spec", "choice"))
def _grouped_matmul(
    x: jax.Array, weights: jax.Array, experts: jax.Array, *, spec: GroupedSpec, choice: Choice
) -> jax.Array:
    def xla(*arrays: jax.Array) -> jax.Array:
        out = _xla(*arrays, jnp.dtype(jnp.float32) if spec.activation else x.dtype)
        return gated_in_xla(spec.activation, out).astype(x.dtype) if spec.activation else out

    experts = jnp.where(experts < len(weights), experts, -1)
    return run(choice, xla, functools.partial(_kernel, spec=spec), (), (x, weights, experts))


def _kernel(*arrays: jax.Array, spec: GroupedSpec, interpret: bool) -> jax.Array:
    if not Chip.current().specialises_warps(interpret):
        raise ValueError(
            "implementation='interpret' cannot run grouped_matmul on a mesh, under jax.enable_x64, "
            "or with fewer than four CPU devices (JAX_NUM_CPU_DEVICES=4)"
        )
    return kernel.grouped_matmul(*arrays, spec=spec, interpret=interpret)


def _for_each_tile(
    experts: jax.Array, work: Callable[[jax.Array, jax.Array], jax.Array], start: jax.Array
) -> jax.Array:
    """Only those that have an expert. Their number is traced, so the loop has no gradient."""
    tiles = jnp.argsort(experts < 0, stable=True)
    count = (experts >= 0).sum(dtype=jnp.int32)
    return lax.fori_loop(jnp.int32(0), count, lambda i, carry: work(tiles[i], carry), start)


def _product(axes: str, a: jax.Array, b: jax.Array) -> jax.Array:
    return jnp.einsum(axes, a, b, preferred_element_type=jnp.float32)


def _multiply(
    x: jax.Array, weights: jax.Array, experts: jax.Array, axis: int, dtype: Any
) -> jax.Array:
    """Sums over that axis of an expert's weights. `lax.ragged_dot` would use every expert's."""
    tiles, axes = x.reshape(len(experts), -1, x.shape[1]), ("ri,io->ro", "ro,io->ri")[axis]

    def multiply(tile: jax.Array, out: jax.Array) -> jax.Array:
        return out.at[tile].set(_product(axes, tiles[tile], weights[experts[tile]]).astype(dtype))

    zeros = jnp.zeros((*tiles.shape[:2], weights.shape[2 - axis]), dtype)
    return lax.collapse(_for_each_tile(experts, multiply, zeros), 0, 2)


@functools.partial(jax.custom_vjp, nondiff_argnums=(3,))
def _xla(x: jax.Array, weights: jax.Array, experts: jax.Array, dtype: Any) -> jax.Array:
    return _multiply(x, weights, experts, 0, dtype)


def _backward(_: Any, inputs: Any, cotangent: jax.Array) -> Any:
    x, weights, experts = inputs
    cotangent = cotangent.astype(x.dtype)
    tiles = [rows.reshape(len(experts), -1, rows.shape[1]) for rows in (x, cotangent)]

    def add(tile: jax.Array, sums: jax.Array) -> jax.Array:
        return sums.at[experts[tile]].add(_product("ri,ro->io", tiles[0][tile], tiles[1][tile]))

    sums = _for_each_tile(experts, add, jnp.zeros(weights.shape, jnp.float32))
    return _multiply(cotangent, weights, experts, 1, x.dtype), sums.astype(weights.dtype), None


_xla.defvjp(lambda *inputs: (_xla(*inputs), inputs[:3]), _backward)
