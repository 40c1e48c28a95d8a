"""Rounding a product's input to FP8, with a scale for each token and with the norm before it.

XLA reads the input once for each of the norm, the scale and the rounding. Here a thread block keeps
one token in its registers.
"""

import functools

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.common import fp8
from pallas_kernels.common.launch import Ref, launch, load, row_layout, store
from pallas_kernels.matmul.fused_linear import LinearSpec


def _body(
    token: jax.Array,
    x_gmem: Ref,
    norm_weight_gmem: Ref | None,
    values_gmem: Ref,
    scales_gmem: Ref,
    *,
    spec: LinearSpec,
) -> None:
    width, dtype = x_gmem.shape[1], x_gmem.dtype
    layout = row_layout(width, width, dtype)
    x = load(x_gmem.at[token], layout).astype(jnp.float32)
    if norm_weight_gmem is not None:
        weight = load(norm_weight_gmem, layout).astype(jnp.float32) + spec.norm_offset
        x *= lax.rsqrt((x * x).sum() * (1 / width) + spec.eps)
        x = (x * weight).astype(dtype).astype(jnp.float32)
    scale = fp8.scale_for(jnp.abs(x).max())
    store(values_gmem.at[token], (x * fp8.inverse(scale)).astype(fp8.FP8))
    scales_gmem[token] = scale


def quantize_rows(
    x: jax.Array, norm_weight: jax.Array | None, *, spec: LinearSpec, interpret: bool
) -> tuple[jax.Array, jax.Array]:
    """The values, and each row's scale."""
    values, scales = launch(
        functools.partial(_body, spec=spec),
        name="quantize_rows",
        grid=(len(x),),
        out_type=[
            jax.ShapeDtypeStruct(x.shape, fp8.FP8),
            jax.ShapeDtypeStruct((len(x),), jnp.float32),
        ],
        infer_layouts=False,
        interpret=interpret,
    )(x, norm_weight)
    return values, scales
