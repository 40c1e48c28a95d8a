"""The feed-forward layer of the built-in models."""

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from jax_infer.layers.base import Layer
from jax_infer.layers.batch import Batch
from jax_infer.layers.factory import LayerFactory
from jax_infer.layers.linear import split_fused
from jax_infer.parallel.tensor_parallel import Units


class GatedMLP(Layer):
    """`down(silu(gate(x)) * up(x))`, with the gate and the up projection in one product."""

    _fused_projections = ("gate_up_proj",)

    def __init__(self, make: LayerFactory, width: int, *, bias: bool = False) -> None:
        units = Units("MLP units", width)
        self.gate_up_proj = make.column_parallel({"gate_proj": units, "up_proj": units}, bias=bias)
        self.down_proj = make.row_parallel(units, bias=bias)
        self.gate_up_axis = self.gate_up_proj.sharded_axis

    def __call__(
        self, x: Float[Array, "tokens hidden"], batch: Batch
    ) -> Float[Array, "tokens hidden"]:
        parts = split_fused(self.gate_up_proj(x), self.gate_up_axis, batch._execution.tp)
        gate, up = (part.astype(jnp.float32) for part in parts)
        return self.down_proj((nnx.silu(gate) * up).astype(x.dtype))
