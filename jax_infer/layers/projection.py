"""Calling a linear layer together with its norm, activation and residual, so that they can fuse."""

import dataclasses
from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

import jax
from flax import nnx
from flax.nnx.nn.dtypes import promote_dtype
from jax import lax
from jaxtyping import Array, Float

from jax_infer.layers.activations import ACTIVATIONS
from jax_infer.layers.batch import Batch, check_batch
from jax_infer.layers.linear import Linear
from jax_infer.layers.norms import NORM_OFFSETS
from jax_infer.layers.quantized import Fp8Param, takes_fp8_inputs
from jax_infer.ops.checks import FLOATS, flag, refuse
from jax_infer.ops.matmul.fused_linear import (
    GateActivation,
    LinearInputs,
    LinearSpec,
    checked_activation,
    is_faster,
    run_unchecked,
    weights_limit,
)
from jax_infer.ops.matmul.segmented_lora import LoraInputs, adapters_of_tokens
from jax_infer.ops.matmul.segmented_lora import kernel_limit as lora_limit
from jax_infer.ops.matmul.segmented_lora import run_unchecked as run_lora
from jax_infer.parallel.tensor_parallel import TensorParallel

Module: TypeAlias = Callable[[jax.Array], jax.Array]


def project(
    layer: Module,
    x: Float[Array, "tokens inputs"],
    batch: Batch,
    *,
    norm: Module | None = None,
    gated: bool = False,
    activation: GateActivation = "silu",
    residual: Float[Array, "tokens outputs"] | None = None,
) -> Float[Array, "tokens outputs"]:
    """`residual + activation(layer(norm(x)))`. There is an activation only if it is `gated`.

    The modules may be of any kind. In a step with caches, a plain `nnx.Linear` and `nnx.RMSNorm`
    run with the rest as one `ops.fused_linear`, where that is faster. A `residual` gives the
    result its dtype.
    """
    check_batch(batch)
    spec = LinearSpec(0.0, flag("gated", gated), activation=checked_activation(activation))
    if norm is not None and not callable(norm):
        raise refuse("norm", "a module, such as an nnx.RMSNorm", type(norm).__name__)
    if isinstance(layer, Linear) and layer.adapters and batch._adapter_slots is not None:
        return _with_adapters(layer, x if norm is None else norm(x), batch, spec, residual)
    if not is_plain_norm(norm, x) and norm is not None:
        x, norm = norm(x), None
    if (out := _fused(layer, x, batch, norm, spec, residual)) is not None:
        return out
    out = layer(x if norm is None else norm(x))
    if gated and out.shape[-1] % 2:
        raise ValueError(f"layer must give an even width to be gated, got {out.shape[-1]}")
    return add_residual(residual, ACTIVATIONS[activation](out) if gated else out)


def projection_limit(modules: Iterable[Any], tp: TensorParallel) -> str | None:
    """Why `project` could run none of a model's modules through the kernel, if that is so."""
    if tp.mesh is not None:
        return "on a mesh, XLA partitions the products"
    return None if any(map(_suits_kernel, modules)) else "it takes none of the linear layers"


def add_residual(residual: jax.Array | None, out: jax.Array) -> jax.Array:
    if residual is None:
        return out
    if residual.shape != out.shape or residual.dtype not in FLOATS:
        got = f"{residual.dtype}{list(residual.shape)}"
        raise ValueError(f"residual must be floats of shape {list(out.shape)}, got {got}")
    return residual + out.astype(residual.dtype)


def _with_adapters(
    layer: Any, x: jax.Array, batch: Batch, spec: LinearSpec, residual: jax.Array | None
) -> jax.Array:
    base = project(layer, x, dataclasses.replace(batch, _adapter_slots=None))
    a, b, widths = layer.adapters.a[...], layer.adapters.b[...], layer.adapters.widths
    adapters = adapters_of_tokens(batch.segment_ids, batch._adapter_slots, a.shape[1])
    fused = _fusable(residual, (len(x), base.shape[1] // spec.parts), a.dtype)
    inputs = LoraInputs(x.astype(a.dtype), adapters, base, fused, a, b)
    using = batch._execution.using("fused_linear", lora_limit(inputs, widths, spec))
    out = run_lora(inputs, widths, spec, using)
    return add_residual(residual, out) if fused is None else out


def _fusable(residual: jax.Array | None, shape: tuple[int, int], dtype: Any) -> jax.Array | None:
    """The residual, if it has the type of the product."""
    fits = residual is not None and (residual.shape, residual.dtype) == (shape, dtype)
    return residual if fits else None


def _fused(
    layer: Any, x: jax.Array, batch: Batch, norm: Any, spec: LinearSpec, residual: jax.Array | None
) -> jax.Array | None:
    """None if no kernel should run."""
    execution, gated = batch._execution, spec.gated
    using = execution.using("fused_linear")
    if batch._cache_indices is None or using == "xla" or not _suits_kernel(layer, gated):
        return None
    is_fp8 = isinstance(layer.kernel, Fp8Param)
    weights = layer.kernel[...] if is_fp8 else _value(layer, "kernel")
    (width, columns), dtype = weights.shape[-2:], _dtype(layer)
    if (x.shape[1:], x.dtype, len(weights.shape)) != ((width,), dtype, 2):
        return None
    fused = _fusable(residual, (len(x), columns // spec.parts), dtype)
    inputs = LinearInputs(x, fused, weights, _value(layer, "bias"), _value(norm, "scale"))
    spec = spec._replace(
        constant_weights=execution.constant_ids.issuperset(map(id, jax.tree.leaves(weights))),
        quantizes_input=using is not None and takes_fp8_inputs(layer.kernel, len(x)),
    )
    if norm is not None:
        spec = spec._replace(eps=norm.epsilon, norm_offset=NORM_OFFSETS[type(norm)])
    if not is_faster(inputs, spec):
        return None
    out = run_unchecked(inputs, spec, using)
    return add_residual(residual, out) if fused is None else out


def _suits_kernel(layer: Any, gated: bool = False) -> bool:
    """Only these very classes: a subclass, such as `nnx.LoRALinear`, may compute something else."""
    if type(layer) not in (nnx.Linear, Linear):
        return False
    if (layer.dot_general, layer.promote_dtype) != (lax.dot_general, promote_dtype):
        return False
    weights = layer.kernel[...] if isinstance(layer.kernel, Fp8Param) else layer.kernel
    dtype = _dtype(layer)
    dtypes = layer.dtype, layer.preferred_element_type, getattr(layer.bias, "dtype", None)
    is_plain = all(own is None or dtype == own for own in dtypes)
    return is_plain and not weights_limit(weights, 1 + gated, dtype)


def _dtype(layer: Any) -> Any:
    """The dtype of the layer's inputs and outputs, even if its weights are FP8."""
    return layer.param_dtype if isinstance(layer.kernel, Fp8Param) else layer.kernel.dtype


def is_plain_norm(norm: Any, x: jax.Array) -> bool:
    """Whether a fused op may read `norm`'s scale and epsilon instead of calling it on `x`."""
    if type(norm) not in NORM_OFFSETS or norm.scale is None or norm.scale.dtype != x.dtype:
        return False
    options = norm.reduction_axes, norm.feature_axes, norm.axis_name, norm.promote_dtype
    return options == (-1, -1, None, promote_dtype) and (
        norm.dtype is None or norm.dtype == x.dtype
    )


def _value(module: Any, name: str) -> Any:
    variable = getattr(module, name, None)
    return None if variable is None else variable.get_value()
