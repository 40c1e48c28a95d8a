"""Where a built-in model's projections hold LoRA adapters, and an adapter's arrays for them."""

import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from flax import nnx

from jax_infer.checkpoint.adapter import Factors
from jax_infer.layers.linear import AdapterSlots, Linear
from jax_infer.models.decoder import Decoder
from jax_infer.models.pretrained import stored_name
from jax_infer.ops.checks import refuse
from jax_infer.parallel import layout
from jax_infer.parallel.tensor_parallel import TensorParallel


class _Projection(NamedTuple):
    path: str
    inputs: int
    parts: dict[str, int]  # the width of each output that it fuses, by `_within_layers`


class AdapterLayout(NamedTuple):
    """Each part of a fused projection has `max_rank` rows of its own, in both factors."""

    projections: list[_Projection]
    max_rank: int
    dtype: np.dtype

    def arrays(self, adapter: Mapping[str, Factors]) -> dict[str, np.ndarray]:
        """What one slot holds, by the paths of the model's arrays. Unused ranks are zeros."""
        modules = {_within_layers(module): module for module in adapter}
        known = {part for projection in self.projections for part in projection.parts}
        if stray := sorted(module for part, module in modules.items() if part not in known):
            raise ValueError(
                f"the model has no projection for {stray[0]}. Adapters can change only those of "
                "attention, MLPs and recurrent layers, where no nnx.LoRA does"
            )
        if len(modules) < len(adapter):
            raise ValueError("it has tensors for the same layer of several models: keep one")
        arrays: dict[str, np.ndarray] = {}
        for path, inputs, parts in self.projections:
            ends = np.cumsum([*parts.values()])
            a, b = (
                np.zeros((len(parts), self.max_rank, n), self.dtype) for n in (inputs, ends[-1])
            )
            for index, (part, width) in enumerate(parts.items()):
                if part in modules:
                    own = self._checked(modules[part], adapter[modules[part]], inputs, width)
                    columns = slice(ends[index] - width, ends[index])
                    a[index, : len(own.a)], b[index, : len(own.a), columns] = own
            arrays |= {f"{path}.adapters.a": a, f"{path}.adapters.b": b}
        return arrays

    def _checked(self, module: str, own: Factors, inputs: int, outputs: int) -> Factors:
        if len(own.a) > self.max_rank:
            expected = f"at most max_lora_rank={self.max_rank}"
            raise refuse(f"the rank of {module}", expected, len(own.a))
        if (sizes := (own.a.shape[1], own.b.shape[1])) != (inputs, outputs):
            raise refuse(f"the inputs and outputs of {module}", f"{inputs, outputs}", sizes)
        if not all((np.abs(factor) <= float(jnp.finfo(self.dtype).max)).all() for factor in own):
            raise ValueError(f"{module} has a weight that is not finite in {self.dtype}")
        return own


def add_slots(model: Decoder, count: int, max_rank: int, tp: TensorParallel) -> AdapterLayout:
    """Give each projection room for so many adapters. `tp` is what the model is laid out for."""
    projections = []
    for path, layer in _projections(model):
        shapes = layer.tensor_shapes(stored_name(model, path))["kernel"]
        parts = {_within_layers(n.removesuffix(".weight")): shape[0] for n, shape in shapes.items()}
        projections.append(_Projection(path, layer.in_features, parts))
        rows = len(parts), count, max_rank
        a, b = (jnp.zeros((*rows, n), model.dtype) for n in (layer.in_features, layer.out_features))
        layer.adapters = nnx.data(AdapterSlots(a, b, tuple(parts.values())))
        for name, axis in layer.adapter_axes.items() if tp.mesh is not None else ():
            factor = getattr(layer.adapters, name)
            factor.set_value(layout.from_device(factor[...], axis, tp))
    return AdapterLayout(projections, max_rank, model.dtype)


def _projections(model: Decoder) -> Iterator[tuple[str, Linear]]:
    """Those that `project` calls. One inside an `nnx.LoRA` is called by that instead."""
    for path, module in list(nnx.iter_modules(model)):
        if isinstance(module, Linear) and module.sharded_axis.parts and "base_module" not in path:
            yield ".".join(map(str, path)), module


def _within_layers(name: str) -> str:
    """What comes before the layers depends on the class that an adapter was trained on."""
    return re.sub(r"^.*\b(?=layers\.\d)", "", name)
