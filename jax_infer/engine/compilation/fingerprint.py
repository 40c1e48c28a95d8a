"""All that a compiled program depends on, as text, without tracing the model."""

import dataclasses
import functools
import hashlib
import importlib.metadata
import inspect
import os
import platform
from collections.abc import Mapping, Set
from pathlib import Path
from typing import Any

import jax
import numpy as np
import pydantic
from flax import nnx

_OWN_PACKAGES = "jax_infer", "pallas_kernels"
_DEPENDENCIES = "jax", "jaxlib", "flax", "numpy"
_VARIABLE_PREFIXES = "XLA_FLAGS", "MOSAIC_GPU_", "NVIDIA_TF32_OVERRIDE"


class _UnknownCodeError(Exception):
    pass


def of_engine(model: nnx.Module, devices: list[Any], *settings: object) -> str | None:
    """None if the model holds a class or function of the user's.

    Such code can read anything, so only tracing it shows what it computes.
    """
    graph = list(nnx.iter_graph(model))
    paths = {id(node): path for path, node in graph}  # a node that several others hold has one path
    try:
        nodes = [(path, _describe_node(node, paths)) for path, node in graph]
    except _UnknownCodeError:
        return None
    versions = [importlib.metadata.version(name) for name in _DEPENDENCIES]
    variables = sorted(
        item for item in os.environ.items() if item[0].startswith(_VARIABLE_PREFIXES)
    )
    hardware = [(d.id, d.device_kind, d.client.platform_version) for d in devices]
    system = platform.python_version(), platform.machine(), os.cpu_count()
    whole = _of_source(), versions, variables, hardware, system, nodes, settings
    return hashlib.sha256(repr(whole).encode()).hexdigest()


def of_jax_config() -> list[tuple[str, Any]]:
    """As it is now, in this thread. Where and what JAX caches has no effect on a program."""
    return sorted(item for item in jax.config.values.items() if "cache" not in item[0])


@functools.cache
def _of_source() -> str:
    root, digest = Path(__file__).parents[3], hashlib.sha256()
    for package in _OWN_PACKAGES:
        for path in sorted((root / package).rglob("*.py")):
            digest.update(path.read_bytes())
    return digest.hexdigest()


def _describe_node(node: Any, paths: Mapping[int, Any]) -> Any:
    """A module's class and plain attributes, or a variable's class and metadata, but no values."""
    if isinstance(node, nnx.Variable):
        return _name(type(node)), _describe(dict(node.get_metadata()), paths)
    if not isinstance(node, nnx.Module):
        return None
    attributes = {
        name: value
        for name, value in vars(node).items()
        if not (name.startswith("_pytree__") or name.endswith("_init"))  # these never run in a step
    }
    return _name(type(node)), _describe(attributes, paths)


def _describe(value: Any, paths: Mapping[int, Any]) -> Any:
    describe = functools.partial(_describe, paths=paths)
    if value is None or isinstance(value, bool | int | float | str | np.dtype):
        return repr(value)
    if isinstance(value, nnx.Module | nnx.Variable) and id(value) in paths:
        return paths[id(value)]
    if isinstance(value, type) or (inspect.isfunction(value) and value.__closure__ is None):
        return _name(value)
    if isinstance(value, Set):
        return sorted(map(describe, value))
    if isinstance(value, Mapping):
        return [(describe(key), describe(item)) for key, item in value.items()]
    if isinstance(value, list | tuple):
        return [describe(item) for item in value]
    if isinstance(value, pydantic.BaseModel) or dataclasses.is_dataclass(value):
        return _name(type(value)), describe(vars(value))
    raise _UnknownCodeError


def _name(code: Any) -> str:
    if code.__module__.partition(".")[0] not in _OWN_PACKAGES + _DEPENDENCIES:
        raise _UnknownCodeError
    return f"{code.__module__}.{code.__qualname__}"
