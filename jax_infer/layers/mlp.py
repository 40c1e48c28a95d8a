"""The feed-forward layer of the built-in models."""

from jaxtyping import Array, Float

from jax_infer.layers.base import Layer
from jax_infer.layers.batch import Batch
from jax_infer.layers.factory import LayerFactory
from jax_infer.layers.linear import split_fused
from jax_infer.layers.projection import Module, project, swiglu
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
        self,
        x: Float[Array, "tokens hidden"],
        batch: Batch,
        *,
        norm: Module | None = None,
        residual: Float[Array, "tokens hidden"] | None = None,
    ) -> Float[Array, "tokens hidden"]:
        tp = batch._execution.tp
        hidden = project(self.gate_up_proj, x, batch, norm=norm, gated=tp.mesh is None)
        if tp.mesh is not None:  # where the gate is not the first half, but half of each shard
            hidden = swiglu(*split_fused(hidden, self.gate_up_axis, tp))
        return project(self.down_proj, hidden.astype(x.dtype), batch, residual=residual)
