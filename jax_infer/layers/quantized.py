"""Quantised weights in a layer. They take the place of its parameter, and are not trained."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx

from jax_infer.layers.base import Buffer, Layer
from jax_infer.ops import Fp8Weights, Mxfp4Weights
from jax_infer.ops.matmul.quantized import quantize_columns
from jax_infer.parallel.tensor_parallel import ShardedAxis

_FEWEST_TOKENS_FOR_FP8_INPUTS = 17  # with fewer, reading the weights takes all the time


class QuantizedParam(nnx.Module):
    """Like a parameter, `[...]` gives its value and `shape` that of the array it stands for."""

    def __init__(self, values: Any, scales: Any) -> None:
        self.values, self.scales = Buffer(values), Buffer(scales)

    def __getitem__(self, _: Any) -> Any:
        raise NotImplementedError

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self[...].shape)

    def sharded_as(self, dense: ShardedAxis) -> dict[str, ShardedAxis]:
        """The axes of its arrays, given that of the parameter which it replaces."""
        raise NotImplementedError


class Fp8Param(QuantizedParam):
    """With `allows_fp8_inputs`, a product with many tokens may round those to FP8 too."""

    def __init__(self, values: Any, scales: Any, group_size: int, allows_fp8_inputs: bool) -> None:
        super().__init__(values, scales)
        self.group_size, self.allows_fp8_inputs = group_size, allows_fp8_inputs

    @classmethod
    def of(cls, weights: Any) -> "Fp8Param":
        return cls(*in_fp8(weights), weights.shape[-2], allows_fp8_inputs=True)

    def __getitem__(self, _: Any) -> Fp8Weights:
        return Fp8Weights(self.values.get_value(), self.scales.get_value(), self.group_size)

    def sharded_as(self, dense: ShardedAxis) -> dict[str, ShardedAxis]:
        if dense.axis == -2:  # a device's inputs need not be whole groups, so each has all scales
            return {"values": dense._replace(axis=-1)}
        return {"values": dense._replace(axis=min(dense.axis, -2)), "scales": dense}


class Mxfp4Param(QuantizedParam):
    def __getitem__(self, _: Any) -> Mxfp4Weights:
        return Mxfp4Weights(self.values.get_value(), self.scales.get_value())

    def sharded_as(self, dense: ShardedAxis) -> dict[str, ShardedAxis]:
        return {"values": dense._replace(axis=-4), "scales": dense}


class Matrix(NamedTuple):
    """A layer's parameter that may be quantised."""

    layer: Layer
    name: str

    @property
    def value(self) -> Any:
        return getattr(self.layer, self.name)

    def replace(self, parameter: QuantizedParam) -> None:
        setattr(self.layer, self.name, parameter)

    def to_fp8(self) -> None:
        if not isinstance(self.value, QuantizedParam):
            self.replace(Fp8Param.of(self.value[...]))


def matrices_of(model: nnx.Module) -> dict[str, Matrix]:
    """By dotted path."""
    layers = ((path, own) for path, own in nnx.iter_modules(model) if isinstance(own, Layer))
    return {
        ".".join(map(str, (*path, name))): Matrix(layer, name)
        for path, layer in layers
        for name in layer._matrices()
    }


def in_fp8(weights: Any) -> tuple[jax.Array, jax.Array]:
    """Its values and scales. An array is committed first, so that each shape compiles only once."""
    weights = jnp.asarray(weights)
    values, scales = quantize_columns(jax.device_put(weights, weights.sharding))
    return values, scales


def sharded_axes(parameter: Any, dense: ShardedAxis) -> ShardedAxis | dict[str, ShardedAxis]:
    return parameter.sharded_as(dense) if isinstance(parameter, QuantizedParam) else dense


def takes_fp8_inputs(parameter: Any, tokens: int) -> bool:
    """Whether a kernel should round so many tokens to FP8."""
    is_allowed = isinstance(parameter, Fp8Param) and parameter.allows_fp8_inputs
    return is_allowed and tokens >= _FEWEST_TOKENS_FOR_FP8_INPUTS
