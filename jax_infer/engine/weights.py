"""A model as the engine holds it: a graph, and a flat list of arrays that can be replaced."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from flax import nnx
from jax.sharding import NamedSharding

from jax_infer.engine.devices import Devices
from jax_infer.models import layout
from jax_infer.ops.checks import refuse

_MOST_FAULTS_SHOWN = 3


class Weights:
    """A flat list of arrays is much quicker to dispatch than the model's own tree."""

    def __init__(self, model: Any, devices: Devices, *, is_laid_out: bool) -> None:
        self._devices = devices
        self._graph, variables = nnx.split(model)
        self._tree, arrays = jax.tree.structure(variables), _named(variables)
        self._parameters = _named(nnx.state(model, nnx.Param)).keys() & arrays.keys()
        self._cuts = {} if devices.split.mesh is None else layout.cuts_of(model)
        self._types = {name: self._type(name, x) for name, x in arrays.items()}
        self._shardings = {name: self._own_sharding(x) for name, x in arrays.items()}
        _check_real(arrays)
        if is_laid_out:
            self.arrays = [layout.resharded(x, self._shardings[name]) for name, x in arrays.items()]
        else:
            self.arrays = [self._placed(name, x) for name, x in arrays.items()]

    def model(self, arrays: list[Any]) -> Any:
        return nnx.merge(self._graph, jax.tree.unflatten(self._tree, arrays))

    def check_alive(self) -> None:
        if any(array.is_deleted() for array in self.arrays):
            raise ValueError(
                "the weights have been deleted, as when a training step donates them: pass the new "
                "ones to update_weights"
            )

    def updated(self, state: Any) -> list[jax.Array]:
        """What `arrays` would be with a trainer's state, if all of it matches."""
        state = nnx.state(state) if isinstance(state, nnx.Module) else state
        if not isinstance(state, Mapping):
            raise refuse("state", "an nnx.State, its pure dict, or a model", state)
        given = _named(state)
        faults = [f"{name} is missing" for name in sorted(self._parameters - given.keys())]
        faults += [fault for name, x in given.items() if (fault := self._fault(name, x))]
        if faults:
            more = len(faults) - _MOST_FAULTS_SHOWN
            shown = "; ".join(faults[:_MOST_FAULTS_SHOWN]) + f"; and {more} more" * (more > 0)
            raise ValueError(f"state does not match the model, so nothing was updated: {shown}")
        _check_real(given)
        olds = zip(self._types, self.arrays, strict=True)
        return [self._placed(name, given[name]) if name in given else old for name, old in olds]

    def _fault(self, name: str, x: Any) -> str | None:
        if name not in self._types:
            return f"the model has no {name}"
        if not isinstance(x, jax.Array | np.ndarray):
            return f"{name} must be an array, got {type(x).__name__}"
        shape, dtype = self._types[name]
        if x.shape != shape:
            return f"{name} must have shape {list(shape)}, got {list(x.shape)}"
        if x.dtype != dtype:
            return f"{name} must have dtype {dtype}, got {x.dtype}, so cast it"
        return None

    def _type(self, name: str, x: Any) -> tuple[tuple[int, ...], Any]:
        """As a trainer has the array, which a mesh may have lengthened."""
        shape = list((aval := jax.typeof(x)).shape)
        if cut := self._cuts.get(name):
            shape[cut.axis] = cut.length
        return tuple(shape), aval.dtype

    def _own_sharding(self, x: Any) -> Any:
        """An array stays as it is sharded on the engine's mesh, and is otherwise whole on each."""
        own, mesh = getattr(x, "sharding", None), self._devices.split.mesh
        if mesh is None or not isinstance(own, NamedSharding) or own.mesh.shape != mesh.shape:
            return self._devices.whole
        return NamedSharding(mesh, own.spec)

    def _placed(self, name: str, x: Any) -> jax.Array:
        x = x.copy() if isinstance(x, np.ndarray) else x  # which JAX might otherwise alias
        if cut := self._cuts.get(name):
            return layout.from_device(x, cut, self._devices.split)
        # With every array committed to its place, a program sees the same arguments each time.
        return layout.resharded(x, self._shardings[name])


def _named(state: Any) -> dict[str, Any]:
    """The leaves by dotted path, whether or not they are wrapped in variables."""
    return {
        jax.tree_util.keystr(path, simple=True, separator=".").removesuffix(".value" * wrapped): x
        for path, x in jax.tree.leaves_with_path(state)
        for wrapped in [bool(path) and isinstance(path[-1], jax.tree_util.GetAttrKey)]
    }


def _check_real(arrays: dict[str, Any]) -> None:
    for name, x in arrays.items():
        if isinstance(x, jax.ShapeDtypeStruct | jax.core.Tracer):
            raise ValueError(f"{name} has a shape but no values, as in eval_shape or under jit")
        if isinstance(x, jax.Array) and x.is_deleted():
            raise ValueError(f"{name} has been deleted, as when a training step donates it")
