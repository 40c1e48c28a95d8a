"""Quantised checkpoints: which formats are read, and their tensors as our layers hold them."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from jax_infer.checkpoint.tensors import FP8_ENTRY, Tensors
from jax_infer.ops import Fp8Weights, Mxfp4Weights
from jax_infer.ops.checks import integer, refuse
from jax_infer.ops.matmul.quantized import MXFP4_BLOCK, MXFP4_WORDS

KEYS = "quantization_config", "compression_config", "quantization"  # of config.json
# Added to a weight's name, these ask for one of the arrays of its `Fp8Weights` or `Mxfp4Weights`.
VALUES, SCALES = ":values", ":scales"

_FP8_SCALES = "_scale_inv", "_scale"  # after a weight's name. Either multiplies it.
_OTHER_SCALES = "input_scale", "activation_scale", "k_scale", "v_scale", "q_scale", "kv_scale"
_FORMATS = "FP8, as quant_method 'fp8' or 'compressed-tensors', or 'mxfp4'"


class Quantization(NamedTuple):
    """What config.json says. The tensors themselves say which layers are quantised."""

    method: str | None = None  # "fp8" or "mxfp4"
    block_size: tuple[int, int] | None = None  # outputs and inputs
    allows_fp8_inputs: bool = False

    @classmethod
    def parse(cls, config: Mapping[str, Any]) -> "Quantization":
        key = next((key for key in KEYS if config.get(key)), None)
        if key is None:
            return cls()
        given = config[key]
        method = given.get("quant_method") if isinstance(given, Mapping) else None
        if method == "mxfp4":
            return cls(method)
        if method == "compressed-tensors":
            return _of_compressed_tensors(given)
        if method != "fp8":
            raise refuse(f"the format in {key}", _FORMATS, method or given)
        if (kind := given.get("fmt") or "e4m3") != "e4m3":
            raise refuse("the fmt of FP8", "'e4m3'", kind)
        return cls(method, _block_size(given.get("weight_block_size")), allows_fp8_inputs=True)


def _block_size(size: Any) -> tuple[int, int] | None:
    if size is None:
        return None
    if not isinstance(size, list | tuple) or len(size) != 2:
        raise refuse("the size of a block", "a number of outputs and one of inputs", size)
    rows, columns = (integer("the size of a block", n, low=1) for n in size)
    return rows, columns


def _of_compressed_tensors(given: Mapping[str, Any]) -> Quantization:
    if (layout := given.get("format")) not in ("float-quantized", "naive-quantized"):
        raise refuse("the format of compressed-tensors", "'float-quantized'", layout)
    if given.get("transform_config"):
        raise ValueError("compressed-tensors with a transform_config is not supported")
    if (sparsity := given.get("sparsity_config")) and sparsity.get("format", "dense") != "dense":
        raise refuse("the format in sparsity_config", "'dense'", sparsity["format"])
    found, groups = set(), given.get("config_groups")
    for group in groups.values() if isinstance(groups, Mapping) else ():
        if not isinstance(group, Mapping):
            raise refuse("each of config_groups", "a scheme for weights and inputs", group)
        weights, inputs = group.get("weights") or {}, group.get("input_activations") or {}
        kind = weights.get("type"), weights.get("num_bits"), weights.get("symmetric", True)
        strategy = weights.get("strategy")
        if kind != ("float", 8, True) or strategy not in ("tensor", "channel", "block"):
            expected = "symmetric floats of 8 bits, with scales by tensor, channel or block"
            raise refuse("the weights of compressed-tensors", expected, (*kind, strategy))
        allows = (inputs.get("type"), inputs.get("num_bits")) == ("float", 8)
        found.add(Quantization("fp8", _block_size(weights.get("block_structure")), allows))
    if len({own.block_size for own in found}) != 1:
        raise refuse("config_groups", "one or more groups with the same block_structure", groups)
    return min(found, key=lambda own: own.allows_fp8_inputs)


def is_unused_scale(name: str) -> bool:
    """Inputs, keys and values get scales from their own size as they come, and not stored ones."""
    return name.endswith(_OTHER_SCALES)


class QuantizedTensors:
    """A view of `Tensors`. A quantised weight reads as float32, or with `VALUES` or `SCALES`."""

    def __init__(self, tensors: Tensors, quantization: Quantization) -> None:
        self.stored, self.quantization = tensors, quantization

    def is_mxfp4(self, name: str) -> bool:
        return self.quantization.method == "mxfp4" and f"{name}_blocks" in self.stored

    def is_fp8(self, name: str) -> bool:
        is_wanted = self.quantization.method == "fp8" and name in self.stored
        return is_wanted and self.stored.dtype(name) == FP8_ENTRY

    def group_size(self, inputs: int) -> int:
        block_size = self.quantization.block_size
        return min(block_size[1], inputs) if block_size else inputs

    def stored_names(self, name: str) -> list[str]:
        """The tensors that reading this one reads."""
        name, _ = _split(name)
        if self.is_mxfp4(name):
            return [f"{name}_blocks", f"{name}_scales"]
        if not self.is_fp8(name):
            return [name]
        scales = (name + ending for ending in _FP8_SCALES if name + ending in self.stored)
        return [name, next(scales, name + _FP8_SCALES[0])]

    def check(self, name: str, shape: tuple[int, ...]) -> None:
        """Checking `VALUES` covers `SCALES`."""
        (base, part), names = _split(name), self.stored_names(name)
        if len(names) == 1:
            self.stored.check(name, shape)
        elif part == SCALES:
            return
        elif self.is_mxfp4(base):
            experts, blocks, outputs, _ = shape
            self.stored.check(names[0], (experts, outputs, blocks, MXFP4_BLOCK // 2), ["U8"])
            self.stored.check(names[1], (experts, outputs, blocks), ["U8"])
        else:
            self.stored.check(base, shape, [FP8_ENTRY])
            scales, is_one = names[1], names[1] in self.stored and self.stored.size(names[1]) == 1
            self.stored.check(scales, None if is_one else self._scales_shape(shape))

    def read(self, name: str, *index: slice) -> np.ndarray:
        (base, part), names = _split(name), self.stored_names(name)
        if len(names) == 1 or (part == VALUES and self.is_fp8(base)):
            return self.stored.read(base, *index)
        if self.is_mxfp4(base):
            own = Mxfp4Weights.create(*(self.stored.read(n, *index) for n in names))
            return np.asarray(own._words if part == VALUES else own._scales)
        scales = self._by_output(base, self.stored.read(names[1]))
        if part:
            return scales[index]
        values = self.stored.read(base)
        weights = Fp8Weights(values, scales.swapaxes(-1, -2), self.group_size(values.shape[-1]))
        return np.asarray(weights.dequantize()).swapaxes(-1, -2)[index]

    def _scales_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        *experts, outputs, inputs = shape
        rows, columns = self.quantization.block_size or (1, inputs)
        return *experts, -(-outputs // rows), -(-inputs // columns)

    def _by_output(self, name: str, scales: np.ndarray) -> np.ndarray:
        """`[..., outputs, groups]`, so that weights can be fused or divided at any output."""
        shape, (rows, _) = self.stored.shape(name), self.quantization.block_size or (1, 0)
        scales = np.broadcast_to(
            scales.item() if scales.size == 1 else scales, self._scales_shape(shape)
        )
        return scales.astype(np.float32).repeat(rows, axis=-2)[..., : shape[-2], :]


def _split(name: str) -> tuple[str, str]:
    """A weight's own name, and `VALUES`, `SCALES` or nothing."""
    base, colon, part = name.partition(":")
    return base, colon + part


def mxfp4_types(shape: tuple[int, ...]) -> list[tuple[tuple[int, ...], Any]]:
    """The shapes and dtypes of the two arrays that stand for `[experts, inputs, outputs]`."""
    experts, inputs, outputs = shape
    if inputs % MXFP4_BLOCK:
        raise refuse("the inputs of MXFP4 experts", f"a multiple of {MXFP4_BLOCK}", inputs)
    scales = experts, inputs // MXFP4_BLOCK, outputs
    return [((*scales, MXFP4_WORDS), jnp.uint16), (scales, jnp.uint8)]
