"""Weights of 8 or 4 bits, as pytrees that `fused_linear` and `grouped_matmul` take for an array."""

import dataclasses
import functools
from typing import Any, Self, TypeAlias

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, ArrayLike, Float

from jax_infer.ops.checks import Arguments, flag, float_dtype, integer, refuse
from pallas_kernels.common import fp8
from pallas_kernels.matmul import mxfp4_matmul as mxfp4
from pallas_kernels.matmul.fp8_matmul import limit as fp8_limit

FP8, MXFP4_BLOCK, MXFP4_WORDS = fp8.FP8, mxfp4.BLOCK, mxfp4.WORDS
_MOST_TOKENS_BY_GROUP = 32  # with more, the sums of groups of 128 outgrow the weights


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Fp8Weights:
    """A matrix of `float8_e4m3fn` with its scales, or one for each expert. Its layout is private.

    >>> weights = Fp8Weights.quantize(jnp.array([[448.0, 1.0], [17.0, 0.5]]))
    >>> print(weights.shape, weights.dequantize().tolist())
    (2, 2) [[448.0, 1.0], [16.0, 0.5]]
    """

    _values: Any  # [..., outputs, inputs], as FP8 tensor cores need them
    _scales: Any  # [..., groups, outputs]
    _group_size: int = dataclasses.field(metadata={"static": True})  # inputs that share a scale

    @property
    def shape(self) -> tuple[int, ...]:
        """Of the array that it stands for: `[..., inputs, outputs]`."""
        *experts, outputs, inputs = self._values.shape
        return *experts, inputs, outputs

    @classmethod
    def create(
        cls, values: ArrayLike, scales: ArrayLike, *, block_size: tuple[int, int] | None = None
    ) -> Self:
        """From a checkpoint's tensors. A weight is its value times its block's scale.

        Args:
            values: `[outputs, inputs]`, perhaps after an axis of experts.
            scales: Likewise, with an entry for each block. The last ones may be short.
            block_size: Its outputs and inputs. By default, each output has one scale.
        """
        check, experts = Arguments(), "experts " * (jnp.ndim(values) == 3)
        values = check.array("values", values, f"{experts}outputs inputs", [FP8])
        check.nonempty("values", "outputs", "inputs")
        *_, outputs, inputs = values.shape
        if not isinstance(size := block_size or (1, inputs), tuple | list) or len(size) != 2:
            raise refuse("block_size", "a number of outputs and one of inputs", block_size)
        rows, columns = (integer("each of block_size", n, low=1) for n in size)
        check.sizes |= {"row_blocks": -(-outputs // rows), "groups": -(-inputs // columns)}
        scales = check.array("scales", scales, f"{experts}row_blocks groups")
        by_output = jnp.asarray(scales, jnp.float32)[..., jnp.arange(outputs) // rows, :]
        return cls(jnp.asarray(values), by_output.swapaxes(-1, -2), min(columns, inputs))

    @classmethod
    def quantize(cls, weights: Float[ArrayLike, "*experts inputs outputs"]) -> Self:
        """With a scale for each output."""
        check, experts = Arguments(), "experts " * (jnp.ndim(weights) == 3)
        weights = check.array("weights", weights, f"{experts}inputs outputs")
        check.nonempty("weights", "inputs", "outputs")
        values, scales = quantize_columns(weights)
        return cls(values, scales, weights.shape[-2])

    def dequantize(self, dtype: DTypeLike = jnp.float32) -> Float[Array, "*experts inputs outputs"]:
        values, inputs = self._values.swapaxes(-1, -2).astype(jnp.float32), self.shape[-2]
        scales = jnp.repeat(self._scales, self._group_size, axis=-2)[..., :inputs, :]
        return (values * scales).astype(float_dtype("dtype", dtype))


@jax.jit
def quantize_columns(weights: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The values and the scales of `Fp8Weights.quantize`."""
    weights = weights.astype(jnp.float32)
    peaks = jnp.abs(weights).max(axis=-2, keepdims=True)
    scales = jnp.maximum(peaks / fp8.LARGEST, jnp.finfo(jnp.float32).tiny)
    values = jnp.clip(weights / scales, -fp8.LARGEST, fp8.LARGEST)
    return values.astype(FP8).swapaxes(-1, -2), scales


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Mxfp4Weights:
    """Experts' matrices of 4-bit floats, where 32 inputs share a power of two.

    >>> blocks = jnp.zeros((1, 1, 1, 16), jnp.uint8).at[..., :2].set(jnp.uint8([0x21, 0xF7]))
    >>> weights = Mxfp4Weights.create(blocks, jnp.full((1, 1, 1), 128, jnp.uint8))
    >>> print(weights.shape, weights.dequantize()[0, :4, 0].tolist())
    (1, 32, 1) [1.0, 2.0, 12.0, -12.0]
    """

    _words: Any  # [experts, blocks, outputs, WORDS]
    _scales: Any  # [experts, blocks, outputs]

    @property
    def shape(self) -> tuple[int, ...]:
        """Of the array that it stands for: `[experts, inputs, outputs]`."""
        *experts, blocks, outputs = self._scales.shape
        return *experts, blocks * MXFP4_BLOCK, outputs

    @classmethod
    def create(cls, blocks: ArrayLike, scales: ArrayLike) -> Self:
        """From uint8 tensors as gpt-oss stores them.

        Args:
            blocks: `[experts, outputs, inputs // 32, 16]`. A byte has two values, low bits first.
            scales: `[experts, outputs, inputs // 32]`. A block is times `2 ** (scale - 127)`.
        """
        check = Arguments(bytes=MXFP4_BLOCK // 2)
        blocks = check.array("blocks", blocks, "experts outputs blocks bytes", [jnp.uint8])
        scales = check.array("scales", scales, "experts outputs blocks", [jnp.uint8])
        check.nonempty("blocks", "experts", "outputs", "blocks")
        return cls(words_of(blocks), jnp.asarray(scales).swapaxes(1, 2))

    def dequantize(self, dtype: DTypeLike = jnp.float32) -> Float[Array, "experts inputs outputs"]:
        values = mxfp4.widen(self._words, self._scales).swapaxes(-1, -2)
        return values.reshape(self.shape).astype(float_dtype("dtype", dtype))


@jax.jit
def words_of(blocks: jax.Array) -> jax.Array:
    """From a checkpoint's bytes to the order in which the kernel's threads need their nibbles."""
    codes = jnp.stack([blocks & 15, blocks >> 4], axis=-1).astype(jnp.uint16)
    by_nibble = jnp.unstack(codes.reshape(*blocks.shape[:3], 4, MXFP4_WORDS), axis=3)
    words = functools.reduce(jnp.bitwise_or, (x << 4 * j for j, x in enumerate(by_nibble)))
    return words.swapaxes(1, 2)


Quantized: TypeAlias = Fp8Weights | Mxfp4Weights


def checked_weights(check: Arguments, weights: Any, axes: str, dtype: DTypeLike) -> Any:
    """An array of this dtype, or quantised weights."""
    if not isinstance(weights, Quantized):
        return check.array("weights", weights, axes, [dtype])
    check.match("weights", weights.shape, axes)
    return weights


def quantizes_input(asked: Any, weights: Any) -> bool:
    if flag("quantize_input", asked) and not isinstance(weights, Fp8Weights):
        raise refuse("quantize_input", "False unless the weights are Fp8Weights", asked)
    return bool(asked)


def format_limit(weights: Any, dtype: DTypeLike) -> str | None:
    """What a kernel needs beyond what it needs for 16-bit weights."""
    if isinstance(weights, Mxfp4Weights) and dtype != jnp.bfloat16:
        return "it takes MXFP4 weights only with bfloat16, which has the range of their scales"
    if isinstance(weights, Fp8Weights):
        return fp8_limit(weights.shape[-2], weights._group_size)
    return None


def product(x: jax.Array, weights: Any, *, quantizes_input: bool = False) -> jax.Array:
    """`x @ weights` in XLA, for one matrix of any kind. The result is float32."""
    if not isinstance(weights, Quantized):
        return jnp.dot(x, weights, preferred_element_type=jnp.float32)
    if isinstance(weights, Mxfp4Weights):
        return product(x, weights.dequantize(x.dtype))
    if quantizes_input:
        return _with_fp8_input(x, weights)
    if len(weights._scales) == 1:
        return product(x, weights._values.T.astype(x.dtype)) * weights._scales
    if x.dtype != jnp.float32 and len(x) <= _MOST_TOKENS_BY_GROUP:
        return _sum_of_groups(x, weights)
    return product(x, weights.dequantize(x.dtype))


@jax.custom_jvp
def _with_fp8_input(x: jax.Array, weights: Fp8Weights) -> jax.Array:
    (values,), scales = fp8.quantize(x, weights._group_size)
    if len(weights._scales) == 1:
        return scaled_product(values, scales[:, 0], weights._values, weights._scales[0], x.dtype)
    return product(Fp8Weights(values, scales.T, weights._group_size).dequantize(x.dtype).T, weights)


# The derivative skips the rounding. In FP8, a small gradient would become zero.
_with_fp8_input.defjvps(lambda tangent, _, x, weights: product(tangent, weights), None)


def scaled_product(
    x: jax.Array, x_scales: jax.Array, values: jax.Array, scales: jax.Array, dtype: DTypeLike
) -> jax.Array:
    """`x @ values.T`, both in FP8 and with a scale for each row. `dtype` is the model's."""
    # cuBLAS writes the sums before they are scaled, so for a 16-bit model they have 16 bits too.
    unscaled = jnp.float32 if dtype == jnp.float32 else jnp.bfloat16
    sums = jnp.einsum("ti,oi->to", x, values, preferred_element_type=unscaled)
    return sums.astype(jnp.float32) * x_scales[:, None] * scales[None]


def _sum_of_groups(x: jax.Array, weights: Fp8Weights) -> jax.Array:
    """Scales each group's sums, since scaling the weights would round them to 16 bits."""

    def grouped(rows: jax.Array) -> jax.Array:
        padded = jnp.pad(rows.astype(x.dtype), ((0, 0), (0, -x.shape[1] % weights._group_size)))
        return padded.reshape(len(rows), len(weights._scales), weights._group_size)

    factors = grouped(x), grouped(weights._values)
    sums = jnp.einsum("tgi,ogi->gto", *factors, preferred_element_type=jnp.float32)
    return (sums * weights._scales[:, None]).sum(axis=0)
