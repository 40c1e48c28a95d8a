"""Floats of 8 bits: a value as one or two of them, times a power of two.

The tensor cores multiply FP8 only by FP8. An entry of FP8 has 4 bits of precision, so the sum of
two holds a bfloat16. Splitting the small factor of a product like that is far less work than
widening the large one.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.common.launch import Ref, store
from pallas_kernels.common.tensor_cores import spread

FP8 = jnp.dtype(jnp.float8_e4m3fn)
LARGEST = 448.0
GROUP = 128  # inputs that share a scale in the kernels: one row of a swizzled tile

_EXPONENT, _DROPPED_BITS = 0x7F800000, 20
_SMALLEST_PEAK = 2.0**-100


def scale_for(peak: jax.Array) -> jax.Array:
    """The power of two that leaves `peak / scale` from 128 to 256."""
    bits = lax.bitcast_convert_type(jnp.maximum(peak, _SMALLEST_PEAK), jnp.int32)
    return lax.bitcast_convert_type(bits & _EXPONENT, jnp.float32) * 2.0**-7


def inverse(scale: jax.Array) -> jax.Array:
    """Of a power of two, exactly and without a division."""
    bits = lax.bitcast_convert_type(scale, jnp.int32)
    return lax.bitcast_convert_type(-bits + (254 << 23), jnp.float32)


def two_terms(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """For float32 that has been scaled. An entry below 2**-10 of the peak may lose some bits."""
    bits = lax.bitcast_convert_type(x, jnp.int32) + (1 << _DROPPED_BITS - 1)
    high = lax.bitcast_convert_type(bits & -(1 << _DROPPED_BITS), jnp.float32)
    return high.astype(FP8), (x - high).astype(FP8)


def store_in_two_terms(terms_smem: Ref, x: jax.Array) -> jax.Array:
    """In a kernel: the first terms of a few rows, and then the second. Gives each row's scale."""
    scale = scale_for(jnp.abs(x).max(axis=1))
    for index, term in enumerate(two_terms(x * spread(inverse(scale), x.shape, 0))):
        store(terms_smem.at[pl.ds(index * len(x), len(x))], term)
    plgpu.commit_smem()
    return scale


def sum_of_terms(product: jax.Array) -> jax.Array:
    """Of a product with the transpose of those."""
    return product[:, : product.shape[1] // 2] + product[:, product.shape[1] // 2 :]


def quantize(x: Any, group_size: int, terms: int = 1) -> tuple[jax.Array, jax.Array]:
    """In XLA. Gives `[terms, *x.shape]`, and the scales of each row's groups, which come last."""
    *rows, width = x.shape
    padded = jnp.pad(x.astype(jnp.float32), [(0, 0)] * len(rows) + [(0, -width % group_size)])
    groups = padded.reshape(*rows, padded.shape[-1] // group_size, group_size)
    scales = scale_for(jnp.abs(groups).max(axis=-1, keepdims=True))
    scaled = (groups * inverse(scales)).reshape(padded.shape)[..., :width]
    return jnp.stack(two_terms(scaled) if terms == 2 else [scaled.astype(FP8)]), scales[..., 0]
