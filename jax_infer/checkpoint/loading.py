"""Filling a model's parameters from a checkpoint's tensors."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jax_infer.checkpoint.quantized import (
    SCALES,
    VALUES,
    Quantization,
    QuantizedTensors,
    is_unused_scale,
    mxfp4_types,
)
from jax_infer.checkpoint.tensors import Tensors
from jax_infer.layers.activations import ACTIVATIONS
from jax_infer.layers.base import Buffer
from jax_infer.layers.experts import Experts
from jax_infer.layers.linear import Linear
from jax_infer.layers.quantized import Fp8Param, Matrix, Mxfp4Param, QuantizedParam, matrices_of
from jax_infer.ops.matmul.quantized import FP8
from jax_infer.parallel import layout
from jax_infer.parallel.tensor_parallel import TensorParallel


class _Source(NamedTuple):
    """A parameter is these tensors, concatenated along their first axis, and then transposed.

    Tensors with an axis fewer than the parameter are each one expert's, or a part of that.
    """

    parameter: nnx.Variable
    shapes: dict[str, tuple[int, ...]]
    swapped: tuple[int, int] = (0, 0)  # the axes to exchange. One axis twice changes nothing.

    def tensors(self, value: np.ndarray) -> Iterator[tuple[str, np.ndarray]]:
        """The tensors that store this value of the parameter."""
        ends = np.cumsum([math.prod(shape) for shape in self.shapes.values()])
        parts = np.split(value.swapaxes(*self.swapped).ravel(), ends[:-1])
        for (name, shape), part in zip(self.shapes.items(), parts, strict=True):
            yield name, part.reshape(shape)


def stored_parameters(
    model: nnx.Module, stored_name: Callable[[str], str], has_a_tensor_each: Callable[[str], bool]
) -> dict[str, _Source]:
    """The tensors that make each parameter, by its dotted path in the model.

    `stored_name` gives the checkpoint's name for such a path. From the name of some `Experts`,
    `has_a_tensor_each` says whether each has tensors of its own.
    """
    paths = {id(node): ".".join(map(str, path)) for path, node in nnx.iter_graph(model)}
    sources: list[_Source] = []
    for _, module in nnx.iter_modules(model):
        name = stored_name(path := paths[id(module)])
        if not isinstance(module, Experts):
            sources += _sources(module, name)
        else:
            sources += (
                _of_each_expert(module, name)
                if has_a_tensor_each(name)
                else _packed(module, path, stored_name)
            )
    return {paths[id(source.parameter)]: source for source in sources}


def is_of_a_layer(name: str) -> bool:
    """Old checkpoints store RoPE's frequencies in every layer, and those do not count."""
    return ".layers." in name and ".rotary_emb." not in name


def fill(
    model: nnx.Module,
    stored: Tensors,
    stored_name: Callable[[str], str],
    tp: TensorParallel,
    should_be_used: Callable[[str], bool] = is_of_a_layer,
    *,
    quantization: Quantization = Quantization(),  # noqa: B008 (it is frozen)
    to_fp8: bool = False,
) -> None:
    """Every tensor is checked before any is read, and the host holds one parameter's at a time.

    `quantization` is the checkpoint's. With `to_fp8`, each other matrix is quantised as it comes.
    """
    sources = stored_parameters(model, stored_name, lambda n: f"{n}.0.down_proj.weight" in stored)
    tensors, matrices = QuantizedTensors(stored, quantization), matrices_of(model)
    for path, matrix in matrices.items():
        if own := _keep_quantized(matrix, sources[path], tensors):
            del sources[path]
            sources |= {f"{path}.{name}": source for name, source in own.items()}
    widened = [p for p in matrices if p in sources and any(map(tensors.is_fp8, sources[p].shapes))]
    if widened:
        stored.checkpoint.warn(
            f"{len(widened)} matrices, such as {widened[0]}, are only partly FP8, and so are held "
            "in the model's dtype"
        )
    for source in sources.values():
        for name, shape in source.shapes.items():
            tensors.check(name, shape)
    used = {n for s in sources.values() for name in s.shapes for n in tensors.stored_names(name)}
    expected = {name for name in stored if should_be_used(name) and not is_unused_scale(name)}
    _warn_of_unused(stored, used, expected)
    sharded_axes = layout.sharded_axes_of(model, tp)
    for path, source in sources.items():
        parameter, names, swapped = source
        if sharded := sharded_axes.get(path):
            read = functools.partial(_read_span, tensors, source, sharded.axis)
            value = layout.from_host(read, parameter, sharded, tp)
        else:
            parts = [tensors.read(name) for name in names]
            value = _join(parts, parameter.shape, parameter.dtype, swapped)
        parameter.set_value(value.block_until_ready())
        if to_fp8 and path in matrices and path not in widened:
            matrices[path].to_fp8()
            parameter.set_value(None)  # which `sources` would otherwise keep on the device


def _keep_quantized(
    matrix: Matrix, source: _Source, tensors: QuantizedTensors
) -> dict[str, _Source]:
    """If all its tensors are quantised, give the layer room for them. Returns their sources.

    A fused projection of which only some parts are FP8 is dequantised instead.
    """
    (*experts, inputs, outputs), (first, *_) = matrix.value.shape, source.shapes
    parameter: QuantizedParam
    if experts and tensors.is_mxfp4(first):
        types = mxfp4_types(matrix.value.shape)
        matrix.replace(parameter := Mxfp4Param(*(jax.ShapeDtypeStruct(*own) for own in types)))
        return {
            "values": _Source(parameter.values, {first + VALUES: types[0][0]}),
            "scales": _Source(parameter.scales, {first + SCALES: types[1][0]}),
        }
    if source.swapped == (0, 0) or not all(map(tensors.is_fp8, source.shapes)):
        return {}
    groups = -(-inputs // (group_size := tensors.group_size(inputs)))
    values = jax.ShapeDtypeStruct((*experts, outputs, inputs), FP8)
    scales = jax.ShapeDtypeStruct((*experts, groups, outputs), jnp.float32)
    parameter = Fp8Param(values, scales, group_size, tensors.quantization.allows_fp8_inputs)
    matrix.replace(parameter)
    of_scales = {name + SCALES: (*shape[:-1], groups) for name, shape in source.shapes.items()}
    return {
        "values": _Source(
            parameter.values, {n + VALUES: shape for n, shape in source.shapes.items()}
        ),
        "scales": _Source(parameter.scales, of_scales, source.swapped),
    }


def _sources(module: nnx.Module, name: str) -> Iterator[_Source]:
    """For the parameters that a module holds itself, under the names and shapes of PyTorch."""
    if isinstance(module, Linear):
        for attribute, shapes in module.tensor_shapes(name).items():
            yield _Source(
                getattr(module, attribute), shapes, (0, -1 if attribute == "kernel" else 0)
            )
        return
    for attribute, parameter in vars(module).items():
        if isinstance(parameter, nnx.Param | Buffer):
            is_kernel, is_scale = attribute == "kernel", isinstance(module, nnx.RMSNorm)
            stored = "weight" if is_kernel or is_scale or attribute == "embedding" else attribute
            shape = parameter.shape[::-1] if is_kernel else parameter.shape
            yield _Source(parameter, {f"{name}.{stored}": shape}, (0, -1 if is_kernel else 0))


def _of_each_expert(experts: Experts, name: str) -> Iterator[_Source]:
    """As a list of MLPs."""
    ups = ("gate_proj", "up_proj") if ACTIVATIONS[experts.activation].is_gated else ("up_proj",)
    for parameter, parts in ((experts.up_proj, ups), (experts.down_proj, ("down_proj",))):
        count, inputs, outputs = parameter.shape
        names = (f"{name}.{expert}.{part}.weight" for expert in range(count) for part in parts)
        yield _Source(parameter, dict.fromkeys(names, (outputs // len(parts), inputs)), (1, 2))


def _packed(experts: Experts, path: str, stored_name: Callable[[str], str]) -> Iterator[_Source]:
    """With one tensor for all. Its matrices are transposed, except in gpt-oss."""
    activation = ACTIVATIONS[experts.activation]
    for attribute, parameter in vars(experts).items():
        if isinstance(parameter, nnx.Param):
            stored = attribute.replace("up_", "gate_up_") if activation.is_gated else attribute
            swapped = (0, 0) if activation.is_interleaved else (1, 2)
            shapes = {stored_name(f"{path}.{stored}"): _swap(parameter.shape, swapped)}
            yield _Source(parameter, shapes, swapped)


def _swap(entries: Sequence[int], axes: tuple[int, int]) -> tuple[int, ...]:
    swapped = list(entries)
    swapped[axes[0]], swapped[axes[1]] = entries[axes[1]], entries[axes[0]]
    return tuple(swapped)


def _warn_of_unused(tensors: Tensors, used: set[str], expected: set[str]) -> None:
    """The config decides what is read, but these tensors suggest that it is the wrong config."""
    biases = {f"{name.removesuffix('.weight')}.bias" for name in used}
    if stray := (expected | biases.intersection(tensors)) - used:
        message = f"ignoring {min(stray)} and the like, for which config.json has no place"
        tensors.checkpoint.warn(message)


@functools.partial(jax.jit, static_argnames=("shape", "dtype", "swapped"))
def _join(parts: list[np.ndarray], shape: Any, dtype: np.dtype, swapped: Any) -> jax.Array:
    whole = jnp.concatenate([part.astype(dtype) for part in parts])
    return whole.reshape(_swap(shape, swapped)).swapaxes(*swapped)


def _read_span(tensors: QuantizedTensors, source: _Source, axis: int, span: slice) -> np.ndarray:
    """Part of a parameter, along one of its axes. It is whole experts, or within one tensor."""
    (parameter, shapes, swapped), names = source, list(source.shapes)
    if len(shapes[names[0]]) < len(parameter.shape):
        each = len(names) // parameter.shape[0]
        experts = np.stack(
            [tensors.read(name) for name in names[span.start * each : span.stop * each]]
        )
        stored = experts.reshape(-1, *_swap(parameter.shape, swapped)[1:])
        return stored.swapaxes(*swapped).astype(parameter.dtype)
    axis = _swap(range(len(parameter.shape)), swapped)[axis]
    start, stop = span.start, span.stop
    for name, shape in shapes.items():
        if start == stop:  # a device may have only padding
            part = np.zeros((*shape[:axis], 0, *shape[axis + 1 :]))
            break
        if start < shape[axis]:
            part = tensors.read(name, *[slice(None)] * axis, slice(start, stop))
            break
        start, stop = start - shape[axis], stop - shape[axis]
    return part.swapaxes(*swapped).astype(parameter.dtype)
