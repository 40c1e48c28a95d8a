"""All that a compiled program depends on, as text, without tracing the model."""

import dataclasses
import functools
import hashlib
import inspect
import os
import platform
import re
from collections.abc import Mapping, Set
from pathlib import Path
from typing import Any

import flax
import jax
import jaxlib
import numpy as np
import pydantic
from flax import nnx

from jax_infer.import_time import IMPORT_TIME

_ROOT = Path(__file__).parents[3]
_OWN_FOLDERS = _ROOT / "jax_infer", _ROOT / "pallas_kernels"
_DEPENDENCIES = jax, jaxlib, flax, np
_KNOWN_FOLDERS = *_OWN_FOLDERS, *(Path(next(iter(module.__path__))) for module in _DEPENDENCIES)
_KNOWN_PACKAGES = {folder.name for folder in _KNOWN_FOLDERS}
_VARIABLE_PREFIXES = "XLA_FLAGS", "MOSAIC_GPU_", "NVIDIA_TF32_OVERRIDE"


class _UnknownCodeError(Exception):
    pass


def of_engine(model: nnx.Module, devices: list[Any], *settings: object) -> str | None:
    """None if only tracing can show what the model computes.

    That is so if it holds code of the user's, which can read anything, or if this library's files
    have changed since they were imported.
    """
    graph = list(nnx.iter_graph(model))
    paths = {id(node): path for path, node in graph}  # a node that several others hold has one path
    try:
        code = _of_source(), [(path, _describe_node(node, paths)) for path, node in graph]
    except _UnknownCodeError:
        return None
    versions = platform.python_version(), [module.__version__ for module in _DEPENDENCIES]
    variables = sorted(
        item for item in os.environ.items() if item[0].startswith(_VARIABLE_PREFIXES)
    )
    hardware = _of_processor(), [(d.id, d.device_kind, d.client.platform_version) for d in devices]
    return hashlib.sha256(
        repr((code, versions, variables, hardware, settings)).encode()
    ).hexdigest()


def of_jax_config() -> list[tuple[str, Any]]:
    """As it is now, in this thread. Where and what JAX caches has no effect on a program."""
    return sorted(item for item in jax.config.values.items() if "cache" not in item[0])


def _of_source() -> str:
    digest = hashlib.sha256()
    for path in sorted(path for folder in _OWN_FOLDERS for path in folder.rglob("*.py")):
        digest.update(path.read_bytes())
        if path.stat().st_ctime > IMPORT_TIME:
            raise _UnknownCodeError
    return digest.hexdigest()


def _of_processor() -> object:
    """XLA compiles for the host's instruction set, and would load the result on any other."""
    linux = Path("/proc/cpuinfo")
    features = (
        re.search(r"^(flags|Features).*", linux.read_text(), re.M) if linux.exists() else None
    )
    return platform.machine(), os.cpu_count(), features[0] if features else platform.node()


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
    """Of a known package's function, or of its class, if no method of that has been replaced."""
    functions = [code]
    if isinstance(code, type):
        own = (vars(base) for base in code.__mro__ if issubclass(base, nnx.Module))
        functions = [x for members in own for x in members.values() if inspect.isfunction(x)]
    files = {function.__code__.co_filename for function in functions}
    if code.__module__.partition(".")[0] not in _KNOWN_PACKAGES or not all(map(_is_known, files)):
        raise _UnknownCodeError
    return f"{code.__module__}.{code.__qualname__}"


@functools.cache
def _is_known(file: str) -> bool:
    return any(map(Path(file).is_relative_to, _KNOWN_FOLDERS))
