"""A linear layer with the norm before it, and the gated activation and the residual after it."""

import functools
from collections.abc import Callable
from typing import Any, cast, get_args

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Float

from jax_infer.ops.checks import NOT_NEGATIVE, Arguments, flag, refuse
from jax_infer.ops.implementation import Choice, Implementation, check_interpreter, choose, run
from jax_infer.ops.matmul.quantized import (
    Fp8Weights,
    checked_weights,
    format_limit,
    product,
    quantizes_input,
    scaled_product,
)
from pallas_kernels.common.chip import Chip
from pallas_kernels.matmul import dense_matmul
from pallas_kernels.matmul import fused_linear as kernel
from pallas_kernels.matmul.expert_tiles import GroupedSpec
from pallas_kernels.matmul.fp8_linear import fp8_linear
from pallas_kernels.matmul.fp8_matmul import fp8_matmul
from pallas_kernels.matmul.fused_linear import LinearInputs, LinearSpec
from pallas_kernels.matmul.gates import GateActivation, gated_in_xla
from pallas_kernels.matmul.grouped_matmul import TILE_ROWS
from pallas_kernels.matmul.quantize_rows import quantize_rows

kernel_limit = kernel.limit


def fused_linear(
    x: Float[ArrayLike, "tokens inputs"],
    weights: Float[ArrayLike, "inputs columns"] | Fp8Weights,
    *,
    bias: Float[ArrayLike, "columns"] | None = None,
    norm_weight: Float[ArrayLike, "inputs"] | None = None,
    eps: float = 1e-6,
    gated: bool = False,
    activation: GateActivation = "silu",
    residual: Float[ArrayLike, "tokens outputs"] | None = None,
    quantize_input: bool = False,
    implementation: Implementation | None = None,
) -> Float[Array, "tokens outputs"]:
    """`residual + activation(rms_norm(x) @ weights + bias)`, where all but the product is optional.

    With `norm_weight`, a row `x` becomes `x / sqrt(mean(x**2) + eps) * norm_weight`. If `gated`,
    the result is the `activation` of the first half of the columns, times the second half. All the
    arrays have one dtype, to which the product's input is rounded. The other arguments are static.

    The weights may be `Fp8Weights`. With `quantize_input`, the product's input is then rounded to
    FP8 too, with a scale for each token and each of the weights' groups, which for many tokens is
    faster.

    >>> x, weights = jnp.array([[3.0, -3.0]]), jnp.array([[1.0], [0.5]])
    >>> fused_linear(x, weights, norm_weight=jnp.ones(2), eps=0, residual=jnp.array([[10.0]]))
    Array([[10.5]], dtype=float32)
    """
    check, spec = Arguments(), LinearSpec(NOT_NEGATIVE.scalar("eps", eps), flag("gated", gated))
    spec = spec._replace(activation=checked_activation(activation))
    x = check.array("x", x, "tokens inputs")
    dtype = x.dtype
    weights = checked_weights(check, weights, "inputs columns", dtype)
    spec = spec._replace(quantizes_input=quantizes_input(quantize_input, weights))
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


def weights_limit(weights: Any, parts: int, dtype: Any) -> str | None:
    """Why no kernel can take these weights, with so many columns for each output."""
    inputs, columns = weights.shape[-2:]
    return kernel_limit(inputs, columns // parts, dtype) or format_limit(weights, dtype)


def is_faster(inputs: LinearInputs, spec: LinearSpec) -> bool:
    """Whether a kernel beats XLA at these shapes, which `weights_limit` has to admit."""
    if isinstance(inputs.weights, Fp8Weights):
        return True
    # Without a gate, cuBLAS leaves nothing to fuse.
    has_many = spec.gated and dense_matmul.fills_the_gpu(inputs, inputs.weights.shape[1])
    return has_many or kernel.is_faster(inputs, spec)


def run_unchecked(
    inputs: LinearInputs, spec: LinearSpec, implementation: Implementation | None
) -> jax.Array:
    limit = weights_limit(inputs.weights, spec.parts, inputs.x.dtype)
    faster = not limit and is_faster(inputs, spec)
    choice = choose("fused_linear", implementation, limit=limit, faster=faster)
    result: jax.Array = _fused_linear(inputs, spec, choice)
    return result


@functools.partial(jax.jit, static_argnames=("spec", "choice"))
def _fused_linear(inputs: LinearInputs, spec: LinearSpec, choice: Choice) -> jax.Array:
    def xla(*arrays: Any) -> jax.Array:
        multiply = functools.partial(product, quantizes_input=spec.quantizes_input)
        return _around(multiply, LinearInputs(*arrays), spec)

    def fused(*arrays: Any, interpret: bool) -> jax.Array:
        own = LinearInputs(*arrays)  # whose number of tokens a mesh or `vmap` may have changed
        if isinstance(own.weights, Fp8Weights):
            return _fp8_kernels(own, spec, interpret)
        is_large = dense_matmul.can_run(own, own.weights.shape[1])
        if is_large and Chip.current().specialises_warps(interpret):
            return dense_matmul.dense_matmul(own, spec=spec, interpret=interpret)
        return kernel.fused_linear(own, spec=spec, interpret=interpret)

    return run(choice, xla, fused, inputs[:2], inputs[2:])


def _fp8_kernels(inputs: LinearInputs, spec: LinearSpec, interpret: bool) -> jax.Array:
    values, scales = inputs.weights._values, inputs.weights._scales
    inputs = inputs._replace(weights=(values, scales))
    if spec.quantizes_input and len(scales) == 1:
        return _with_a_scale_for_each_token(inputs, spec, interpret)
    if len(inputs.x) <= kernel.MOST_TOKENS and not spec.quantizes_input:
        return fp8_linear(inputs, spec=spec, interpret=interpret)
    return _as_one_expert(inputs, spec, interpret)


def _with_a_scale_for_each_token(
    inputs: LinearInputs, spec: LinearSpec, interpret: bool
) -> jax.Array:
    """Such scales can wait until the sums are done, so for other shapes cuBLAS can do those."""
    x, residual, (values, scales), bias, norm_weight = inputs
    is_large = dense_matmul.fills_the_gpu(inputs, len(values))
    if is_large and Chip.current().specialises_warps(interpret):
        return dense_matmul.in_fp8(inputs, spec=spec, interpret=interpret)
    rows = quantize_rows(x, norm_weight, spec=spec, interpret=interpret)
    out = after_product(scaled_product(*rows, values, scales[0], x.dtype), bias, residual, spec)
    # The barrier keeps XLA from computing this again where a later layer adds it as a residual.
    return lax.optimization_barrier(out.astype(x.dtype))


def _as_one_expert(inputs: LinearInputs, spec: LinearSpec, interpret: bool) -> jax.Array:
    check_interpreter("fused_linear", interpret)
    activation = spec.activation if spec.gated and inputs.bias is None else None
    grouped, tokens = GroupedSpec(activation, quantizes_input=spec.quantizes_input), len(inputs.x)

    def multiply(x: jax.Array, weights: Any) -> jax.Array:
        rows = next((n for n in TILE_ROWS if n >= tokens), TILE_ROWS[-1])
        x = jnp.pad(x, ((0, -tokens % rows), (0, 0)))
        operands = *(array[None] for array in weights), jnp.zeros(len(x) // rows, jnp.int32)
        out = fp8_matmul(x, *operands, spec=grouped, interpret=interpret)
        return out[:tokens].astype(jnp.float32)

    return _around(multiply, inputs, spec._replace(gated=spec.gated and not activation))


def _around(
    multiply: Callable[..., jax.Array], inputs: LinearInputs, spec: LinearSpec
) -> jax.Array:
    """All but the product, in XLA."""
    (x, residual, weights, bias, norm_weight), dtype = inputs, inputs.x.dtype
    if norm_weight is not None:
        x = x.astype(jnp.float32)
        scale = lax.rsqrt(jnp.mean(x * x, axis=1, keepdims=True) + spec.eps)
        x = (x * scale * (norm_weight.astype(jnp.float32)[None] + spec.norm_offset)).astype(dtype)
    return after_product(multiply(x, weights), bias, residual, spec).astype(dtype)


def after_product(
    out: jax.Array, bias: jax.Array | None, residual: jax.Array | None, spec: LinearSpec
) -> jax.Array:
    """The bias, the gate and the residual, for sums in float32."""
    if bias is not None:
        out += bias.astype(jnp.float32)[None]
    if spec.gated:
        out = gated_in_xla(spec.activation, out)
    return out if residual is None else out + residual.astype(jnp.float32)
