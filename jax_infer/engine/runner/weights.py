"""A model as the engine holds it: a graph, and a flat list of arrays that can be replaced."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np
from flax import nnx

from jax_infer.layers.quantized import Fp8Param, in_fp8, matrices_of
from jax_infer.layers.rotary import RotaryTable
from jax_infer.ops.checks import FLOATS, refuse
from jax_infer.parallel import layout
from jax_infer.parallel.devices import Devices

_MOST_FAULTS_SHOWN = 3


class Weights:
    """A flat list of arrays is much quicker to dispatch than the model's own tree."""

    def __init__(self, model: Any, devices: Devices, *, is_laid_out: bool) -> None:
        self._devices = devices
        graph, variables = nnx.split(model)
        tree, arrays = jax.tree.structure(variables), _named(variables)
        # It holds no array, so neither does a program that is still being compiled.
        self.model_of = lambda arrays: nnx.merge(graph, jax.tree.unflatten(tree, arrays))
        _check_real(arrays)
        self._tables = _named(nnx.filter_state(variables, RotaryTable)).keys()
        self._sharded_axes = layout.sharded_axes_of(model, devices.tp)
        self._types = {name: self._type(name, x) for name, x in arrays.items()}
        # Those with a scale for each output can also be updated from their 16-bit weights.
        self._in_fp8 = {
            path
            for path, matrix in matrices_of(model).items()
            if isinstance(matrix.value, Fp8Param) and matrix.value.scales.shape[-2] == 1
        }
        self._shardings = {name: devices.sharding_for(x) for name, x in arrays.items()}
        self.arrays = [self._placed(name, x, is_laid_out) for name, x in arrays.items()]

    def add_draft(self, pair: Callable[[Any, Any], Any], draft: Any, is_laid_out: bool) -> None:
        """The model becomes `pair(model, draft)`. The draft's arrays come last, and are fixed."""
        own = Weights(draft, self._devices, is_laid_out=is_laid_out)
        target_of, draft_of, count = self.model_of, own.model_of, len(self.arrays)
        self.model_of = lambda arrays: pair(target_of(arrays[:count]), draft_of(arrays[count:]))
        # Nothing could replace an array of a built draft that its trainer has donated.
        self.arrays += [x if is_laid_out else x.copy() for x in own.arrays]

    def model(self) -> Any:
        return self.model_of(self.arrays)

    @property
    def are_alive(self) -> bool:
        """False once a trainer has donated any of them."""
        return not any(array.is_deleted() for array in self.arrays)

    def check_alive(self) -> None:
        _check_real(self._by_name())

    def checked(self, state: Any) -> dict[str, Any]:
        """The arrays of `state` by name, if they can replace some or all of the weights."""
        state = nnx.state(state) if isinstance(state, nnx.Module) else state
        if not isinstance(state, Mapping):
            raise refuse("state", "an nnx.State, its pure dict, or a model", state)
        given = {self._own_name(name): x for name, x in _named(state).items()}
        # A RoPE table follows from the config, and the trainer's may have another length.
        given = {name: x for name, x in given.items() if name not in self._tables}
        self._check_match(given)
        _check_real(self._by_name() | given)
        return given

    def load_adapter(self, slot: int, arrays: dict[str, Any]) -> None:
        """In place. The device runs this after the steps that have read the slot's last adapter."""
        places = {name: index for index, name in enumerate(self._types)}
        for name, x in arrays.items():
            if sharded := self._sharded_axes.get(name):
                own = layout.from_device(x, sharded, self._devices.tp)
            else:
                own = self._devices.put(x)
            slots = _with_slot(self.arrays[places[name]], self._devices.put(np.int32(slot)), own)
            self.arrays[places[name]] = layout.resharded(slots, self._shardings[name])

    def update(self, given: dict[str, Any]) -> None:
        given = dict(given)
        for name in sorted(self._in_fp8 & given.keys()):
            with jax.set_mesh(None):
                given[f"{name}.values"], given[f"{name}.scales"] = in_fp8(given.pop(name))
        arrays = self._by_name() | given
        own = [self._placed(name, x) if name in given else x for name, x in arrays.items()]
        self.arrays = own + self.arrays[len(own) :]

    def _by_name(self) -> dict[str, Any]:
        """Without a draft's."""
        return dict(zip(self._types, self.arrays, strict=False))

    def _own_name(self, name: str) -> str:
        """Orbax restores each variable as a dict with a "value"."""
        return name if name in self._types or name in self._in_fp8 else name.removesuffix(".value")

    def _check_match(self, given: dict[str, Any]) -> None:
        if not given:
            raise ValueError("state holds none of the model's weights, so nothing was updated")
        if faults := [fault for name, x in given.items() if (fault := self._fault(name, x))]:
            more = len(faults) - _MOST_FAULTS_SHOWN
            shown = "; ".join(faults[:_MOST_FAULTS_SHOWN]) + f"; and {more} more" * (more > 0)
            raise ValueError(f"state does not match the model, so nothing was updated: {shown}")

    def _fault(self, name: str, x: Any) -> str | None:
        if name not in self._types and name not in self._in_fp8:
            if f"{name}.scales" in self._types:
                return f"{name} has scales by block, so start from 16 bits with quantization='fp8'"
            return f"the model has no {name}"
        if not isinstance(x, jax.Array | np.ndarray):
            return f"{name} must be an array, got {type(x).__name__}"
        if name in self._in_fp8:
            (*experts, outputs, inputs), _ = self._types[f"{name}.values"]
            shape, dtype = (*experts, inputs, outputs), x.dtype if x.dtype in FLOATS else "float"
        else:
            shape, dtype = self._types[name]
        if x.shape != shape:
            return f"{name} must have shape {list(shape)}, got {list(x.shape)}"
        if x.dtype != dtype:
            return f"{name} must have dtype {dtype}, got {x.dtype}, so cast it"
        return None

    def _type(self, name: str, x: Any) -> tuple[tuple[int, ...], Any]:
        """The shape and dtype that a trainer's array has, before any padding for the mesh."""
        shape = list((aval := jax.typeof(x)).shape)
        if cut := self._sharded_axes.get(name):
            shape[cut.axis] = cut.length
        return tuple(shape), aval.dtype

    def _placed(self, name: str, x: Any, is_laid_out: bool = False) -> jax.Array:
        """The array in its usual sharding and without a weak type, so that nothing recompiles."""
        x = x.copy() if isinstance(x, np.ndarray) else x  # which JAX might otherwise alias
        if name in self._sharded_axes and not is_laid_out:
            x = layout.from_device(x, self._sharded_axes[name], self._devices.tp)
        else:
            x = layout.resharded(x, self._shardings[name])
        if name in self._tables and not is_laid_out:  # a trainer may donate its whole model
            return x.copy()
        return x.astype(x.dtype) if jax.typeof(x).weak_type else x


@functools.partial(jax.jit, donate_argnums=0)
def _with_slot(slots: jax.Array, slot: jax.Array, x: jax.Array) -> jax.Array:
    return slots.at[:, slot].set(x)


def _named(state: Any) -> dict[str, Any]:
    """The leaves by dotted path, whether or not they are wrapped in variables."""
    leaves = jax.tree.leaves_with_path(state)
    wrapper = (jax.tree_util.GetAttrKey("value"),)
    paths = ((path[:-1] if path[-1:] == wrapper else path, x) for path, x in leaves)
    return {jax.tree_util.keystr(path, simple=True, separator="."): x for path, x in paths}


def _check_real(arrays: dict[str, Any]) -> None:
    for name, x in arrays.items():
        if isinstance(x, jax.ShapeDtypeStruct | jax.core.Tracer):
            raise ValueError(f"{name} has a shape but no values, as in eval_shape or under jit")
        if isinstance(x, jax.Array) and x.is_deleted():
            raise ValueError(
                f"{name} has been deleted, as when a training step donates it: pass the new one "
                "to update_weights"
            )
