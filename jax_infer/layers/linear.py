"""The linear layer of the built-in models."""

import collections
import functools
from collections.abc import Sequence
from typing import Any

import jax
from flax import nnx

from jax_infer.layers.base import Layer
from jax_infer.parallel.layout import ShardedAxes
from jax_infer.parallel.tensor_parallel import ShardedAxis, TensorParallel, Units


class Linear(nnx.Linear, Layer):
    """An `nnx.Linear` that knows how a mesh shards it, and which tensors of a checkpoint it holds.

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

    def _sharded_axes(self) -> ShardedAxes:
        is_column_parallel = self.sharded_axis.axis == -1
        names = ("kernel", "bias") if is_column_parallel else ("kernel",)
        return dict.fromkeys(names, self.sharded_axis) if self.sharded_axis.parts else {}


def split_fused(x: jax.Array, outputs: ShardedAxis, tp: TensorParallel) -> Sequence[jax.Array]:
    """The outputs of a fused `Linear`, or of an adapter that a user has put around one."""
    split = functools.partial(jax.lax.split, sizes=outputs.widths(tp.size), axis=1)
    return tp.shard_map(split, in_axes=1, out_axes=1)(x)
