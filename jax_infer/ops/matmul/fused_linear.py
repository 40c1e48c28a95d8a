"""A linear layer with the norm before it, and the gated activation and the residual after it."""

import functools
from typing import Any, cast, get_args

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Float

from jax_infer.ops.checks import NOT_NEGATIVE, Arguments, flag, refuse
from jax_infer.ops.implementation import Choice, Implementation, choose, run
from pallas_kernels.common.chip import Chip
from pallas_kernels.matmul import fused_linear as kernel
from pallas_kernels.matmul import gated_matmul
from pallas_kernels.matmul.fused_linear import LinearInputs, LinearSpec
from pallas_kernels.matmul.gates import GateActivation, gated_in_xla

kernel_limit = kernel.limit


def fused_linear(
    x: Float[ArrayLike, "tokens inputs"],
    weights: Float[ArrayLike, "inputs columns"],
    *,
    bias: Float[ArrayLike, "columns"] | None = None,
    norm_weight: Float[ArrayLike, "inputs"] | None = None,
    eps: float = 1e-6,
    gated: bool = False,
    activation: GateActivation = "silu",
    residual: Float[ArrayLike, "tokens outputs"] | None = None,
    implementation: Implementation | None = None,
) -> Float[Array, "tokens outputs"]:
    """`residual + activation(rms_norm(x) @ weights + bias)`, where all but the product is optional.

    With `norm_weight`, a row `x` becomes `x / sqrt(mean(x**2) + eps) * norm_weight`. If `gated`,
    the result is the `activation` of the first half of the columns, times the second half. All the
    arrays have one dtype, to which the product's input is rounded. The other arguments are static.

    >>> x, weights = jnp.array([[3.0, -3.0]]), jnp.array([[1.0], [0.5]])
    >>> fused_linear(x, weights, norm_weight=jnp.ones(2), eps=0, residual=jnp.array([[10.0]]))
    Array([[10.5]], dtype=float32)
    """
    check, spec = Arguments(), LinearSpec(NOT_NEGATIVE.scalar("eps", eps), flag("gated", gated))
    spec = spec._replace(activation=checked_activation(activation))
    x = check.array("x", x, "tokens inputs")
    dtype = x.dtype
    weights = check.array("weights", weights, "inputs columns", [dtype])
    check.nonempty("weights", "inputs", "columns")
    check.sizes["outputs"] = output_width(weights.shape[1], spec.parts)

    def optional(name: str, value: Any, axes: str) -> Any:
        return None if value is None else check.array(name, value, axes, [dtype])

    inputs = LinearInputs(
        x,
        optional("residual", residual, "tokens outputs"),
        weights,
        optional("bias", bias, "columns"),
        optional("norm_weight", norm_weight, "inputs"),
    )
    return run_unchecked(inputs, spec, implementation)


def output_width(columns: int, parts: int) -> int:
    if columns % parts:
        raise ValueError(f"weights must have an even number of columns to be gated, got {columns}")
    return columns // parts


def checked_activation(activation: Any) -> GateActivation:
    if activation not in (names := get_args(GateActivation)):
        raise refuse("activation", " or ".join(map(repr, names)), activation)
    return cast(GateActivation, activation)


def is_faster(inputs: LinearInputs, spec: LinearSpec) -> bool:
    """Whether a kernel beats XLA at these shapes, which `kernel_limit` has to admit."""
    return kernel.is_faster(inputs, spec) or gated_matmul.is_faster(inputs, spec)


def run_unchecked(
    inputs: LinearInputs, spec: LinearSpec, implementation: Implementation | None
) -> jax.Array:
    width, columns = inputs.weights.shape
    limit = kernel_limit(width, columns // spec.parts, inputs.x.dtype)
    faster = not limit and is_faster(inputs, spec)
    choice = choose("fused_linear", implementation, limit=limit, faster=faster)
    result: jax.Array = _fused_linear(inputs, spec, choice)
    return result


@functools.partial(jax.jit, static_argnames=("spec", "choice"))
def _fused_linear(inputs: LinearInputs, spec: LinearSpec, choice: Choice) -> jax.Array:
    def xla(*arrays: Any) -> jax.Array:
        return _xla(LinearInputs(*arrays), spec)

    def fused(*arrays: Any, interpret: bool) -> jax.Array:
        own = LinearInputs(*arrays)  # whose number of tokens a mesh or `vmap` may have changed
        is_large = gated_matmul.can_run(own, spec) and Chip.current().specialises_warps(interpret)
        launch = gated_matmul.gated_matmul if is_large else kernel.fused_linear
        return launch(own, spec=spec, interpret=interpret)

    return run(choice, xla, fused, inputs[:2], inputs[2:])


def _xla(inputs: LinearInputs, spec: LinearSpec) -> jax.Array:
    x, residual, weights, bias, norm_weight = inputs
    if norm_weight is not None:
        x = x.astype(jnp.float32)
        scale = lax.rsqrt(jnp.mean(x * x, axis=1, keepdims=True) + spec.eps)
        weight = norm_weight.astype(jnp.float32)[None] + spec.norm_offset
        x = (x * scale * weight).astype(weights.dtype)
    out = jnp.dot(x, weights, preferred_element_type=jnp.float32)
    if bias is not None:
        out += bias.astype(jnp.float32)[None]
    if spec.gated:
        out = gated_in_xla(spec.activation, out)
    if residual is not None:
        out += residual.astype(jnp.float32)
    return out.astype(weights.dtype)
