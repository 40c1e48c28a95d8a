"""The linear layer of the built-in models."""

import collections
import functools
from collections.abc import Iterable, Sequence
from typing import Any, cast

import jax
from flax import nnx

from jax_infer.layers.base import Buffer, Layer
from jax_infer.layers.quantized import QuantizedParam, sharded_axes
from jax_infer.ops.matmul.quantized import product
from jax_infer.parallel.layout import ShardedAxes
from jax_infer.parallel.tensor_parallel import ShardedAxis, TensorParallel, Units


class AdapterSlots(nnx.Module):
    """The factors in `LoraInputs`, which the engine fills with its requests' adapters.

    `widths` has the outputs of each projection that the layer fuses.
    """

    def __init__(self, a: jax.Array, b: jax.Array, widths: tuple[int, ...]) -> None:
        self.a, self.b, self.widths = Buffer(a), Buffer(b), widths


class Linear(nnx.Linear, Layer):
    """An `nnx.Linear` that knows how a mesh shards it, and which tensors of a checkpoint it holds.

    Its `kernel` may be replaced by a `QuantizedParam`. `project` applies its `adapters`.

    Args:
        inputs: A width, or for a row-parallel layer, the heads or the like that it takes.
        outputs: A width, or for a column-parallel layer, each of the outputs that it fuses.
            With two widths, each device has all of the layer.
        stored_as: The tensor of a checkpoint that holds each fused output, if there are several.
        **options: As for `nnx.Linear`.
    """

    def __init__(
        self,
        inputs: int | Units,
        outputs: int | Sequence[Units],
        *,
        stored_as: Sequence[str] = (),
        **options: Any,
    ) -> None:
        self.stored_as, self.sharded_axis = tuple(stored_as), ShardedAxis(-1, ())
        if isinstance(inputs, Units):
            self.sharded_axis = ShardedAxis(-2, (inputs,))
            inputs = self.sharded_axis.length
        if not isinstance(outputs, int):
            self.sharded_axis = ShardedAxis(-1, tuple(outputs))
            outputs = self.sharded_axis.length
        super().__init__(inputs, outputs, **options)
        self.adapters: AdapterSlots | None = None

    def __call__(self, inputs: jax.Array, out_sharding: Any = None) -> jax.Array:
        if not isinstance(kernel := cast(Any, self.kernel), QuantizedParam):
            return super().__call__(inputs, out_sharding)
        out = product(inputs.reshape(-1, inputs.shape[-1]), kernel[...])
        out = out if self.bias is None else out + self.bias[...].astype(out.dtype)[None]
        dtype = self.preferred_element_type or inputs.dtype
        return out.reshape(*inputs.shape[:-1], -1).astype(dtype)

    @property
    def adapter_axes(self) -> dict[str, ShardedAxis]:
        """The factor that a mesh shards as it does the kernel."""
        return {"b" if self.sharded_axis.axis == -1 else "a": self.sharded_axis._replace(axis=-1)}

    def tensor_shapes(self, name: str) -> dict[str, dict[str, tuple[int, ...]]]:
        """The tensors that make each parameter, given the checkpoint's name for this layer."""
        widths = collections.Counter[str]()
        for part, width in zip(self.stored_as, self.sharded_axis.widths(1), strict=False):
            widths[f"{name.rpartition('.')[0]}.{part}"] += width
        if not self.stored_as:
            widths[name] = self.out_features
        shapes: dict[str, dict[str, tuple[int, ...]]] = {
            "kernel": {f"{part}.weight": (n, self.in_features) for part, n in widths.items()}
        }
        if self.bias is not None:
            shapes["bias"] = {f"{part}.bias": (n,) for part, n in widths.items()}
        return shapes

    def _matrices(self) -> Iterable[str]:
        """A router and the like stay as they are: they are small, and rounding harms them most."""
        return ["kernel"] if self.sharded_axis.parts else []

    def _sharded_axes(self) -> ShardedAxes:
        if not (axis := self.sharded_axis).parts:
            return {}
        axes: ShardedAxes = {"kernel": sharded_axes(self.kernel, axis)}
        if self.adapters is not None:
            axes["adapters"] = {"a": None} | self.adapter_axes
        return axes | {"bias": axis} if axis.axis == -1 else axes


def split_fused(x: jax.Array, outputs: ShardedAxis, tp: TensorParallel) -> Sequence[jax.Array]:
    """The outputs of a fused `Linear`, or of an adapter that a user has put around one."""
    split = functools.partial(jax.lax.split, sizes=outputs.widths(tp.size), axis=1)
    return tp.shard_map(split, in_axes=1, out_axes=1)(x)
