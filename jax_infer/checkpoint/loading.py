"""Filling a model's parameters from a checkpoint's tensors."""

import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jax_infer.checkpoint.tensors import Tensors
from jax_infer.layers.linear import Linear
from jax_infer.parallel import layout
from jax_infer.parallel.tensor_parallel import TensorParallel


class _Source(NamedTuple):
    """A parameter is these tensors, concatenated along their first axis."""

    parameter: nnx.Param
    shapes: dict[str, tuple[int, ...]]
    transposed: bool = False


def stored_parameters(model: nnx.Module, stored_name: Callable[[str], str]) -> dict[str, _Source]:
    """The tensors that make each parameter, by its dotted path in the model.

    `stored_name` gives the checkpoint's name for a module, from its path.
    """
    paths = {id(node): ".".join(map(str, path)) for path, node in nnx.iter_graph(model)}
    modules = (module for _, module in nnx.iter_modules(model))
    sources = (source for m in modules for source in _sources(m, stored_name(paths[id(m)])))
    return {paths[id(source.parameter)]: source for source in sources}


def _is_of_a_layer(name: str) -> bool:
    """Old checkpoints store RoPE's frequencies in every layer, and those do not count."""
    return ".layers." in name and ".rotary_emb." not in name


def fill(
    model: nnx.Module,
    tensors: Tensors,
    stored_name: Callable[[str], str],
    tp: TensorParallel,
    should_be_used: Callable[[str], bool] = _is_of_a_layer,
) -> None:
    """Every tensor is checked before any is read, and the host holds one parameter's at a time."""
    sources = stored_parameters(model, stored_name)
    for source in sources.values():
        for name, shape in source.shapes.items():
            tensors.check(name, shape)
    used = {name for source in sources.values() for name in source.shapes}
    _warn_of_unused(tensors, used, set(filter(should_be_used, tensors)))
    sharded_axes = layout.sharded_axes_of(model, tp)
    for path, source in sources.items():
        parameter, names, transposed = source
        if sharded := sharded_axes.get(path):
            read = functools.partial(_read_span, tensors, source, sharded.axis)
            value = layout.from_host(read, parameter, sharded, tp)
        else:
            value = _join([tensors.read(name) for name in names], parameter.dtype, transposed)
        parameter.set_value(value.block_until_ready())


def _sources(module: nnx.Module, name: str) -> Iterator[_Source]:
    """For the parameters that a module holds itself, under the names and shapes of PyTorch."""
    if isinstance(module, Linear):
        for attribute, shapes in module.tensor_shapes(name).items():
            yield _Source(getattr(module, attribute), shapes, transposed=attribute == "kernel")
        return
    for attribute, parameter in vars(module).items():
        if isinstance(parameter, nnx.Param):
            is_kernel = attribute == "kernel"
            stored = "weight" if is_kernel or attribute in ("embedding", "scale") else attribute
            shape = parameter.shape[::-1] if is_kernel else parameter.shape
            yield _Source(parameter, {f"{name}.{stored}": shape}, transposed=is_kernel)


def _warn_of_unused(tensors: Tensors, used: set[str], expected: set[str]) -> None:
    """The config decides what is read, but these tensors suggest that it is the wrong config."""
    biases = {f"{name.removesuffix('.weight')}.bias" for name in used}
    if stray := (expected | biases.intersection(tensors)) - used:
        message = f"ignoring {min(stray)} and the like, for which config.json has no place"
        tensors.checkpoint.warn(message)


@functools.partial(jax.jit, static_argnames=("dtype", "transposed"))
def _join(parts: list[np.ndarray], dtype: np.dtype, transposed: bool) -> jax.Array:
    whole = jnp.concatenate([part.astype(dtype) for part in parts])
    return whole.T if transposed else whole


def _read_span(tensors: Tensors, source: _Source, axis: int, span: slice) -> np.ndarray:
    """Part of a parameter, along one of its axes. It lies within one tensor."""
    axis = -1 - axis if source.transposed else axis % len(source.parameter.shape)
    start, stop = span.start, span.stop
    for name, shape in source.shapes.items():
        if start == stop:  # a device may have only padding
            part = np.zeros((*shape[:axis], 0, *shape[axis + 1 :]))
            break
        if start < shape[axis]:
            part = tensors.read(name, *[slice(None)] * axis, slice(start, stop))
            break
        start, stop = start - shape[axis], stop - shape[axis]
    return (part.T if source.transposed else part).astype(source.parameter.dtype)
