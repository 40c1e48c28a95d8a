"""The feed-forward layers of the built-in models. Each is handed its norm and its residual."""

import jax
from jaxtyping import Array, Float

from jax_infer.layers.activations import ACTIVATIONS
from jax_infer.layers.base import Layer
from jax_infer.layers.batch import Batch
from jax_infer.layers.experts import Experts, route
from jax_infer.layers.factory import LayerFactory
from jax_infer.layers.linear import split_fused
from jax_infer.layers.projection import Module, add_residual, project
from jax_infer.ops.checks import integer
from jax_infer.ops.matmul.fused_linear import GateActivation
from jax_infer.parallel.tensor_parallel import Units


class GatedMLP(Layer):
    """`down(activation(gate(x)) * up(x))`, with the gate and the up projection in one product."""

    _fused_projections = ("gate_up_proj",)

    def __init__(
        self,
        make: LayerFactory,
        width: int,
        *,
        bias: bool = False,
        activation: GateActivation = "silu",
        is_stored_fused: bool = False,
    ) -> None:
        units, self.activation = Units("MLP units", width), activation
        outputs = {"gate_proj": units, "up_proj": units}
        self.gate_up_proj = make.column_parallel(
            outputs, bias=bias, is_stored_fused=is_stored_fused
        )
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
        # On a mesh the gate is not the first half, but half of each shard.
        fuses = (tp := batch._execution.tp).mesh is None
        hidden = project(
            self.gate_up_proj, x, batch, norm=norm, gated=fuses, activation=self.activation
        )
        if not fuses:
            parts = split_fused(hidden, self.gate_up_axis, tp)
            hidden = ACTIVATIONS[self.activation].of_parts(*parts)
        return project(self.down_proj, hidden.astype(x.dtype), batch, residual=residual)


class SquaredReluMLP(Layer):
    """`down(relu(up(x)) ** 2)`"""

    def __init__(self, make: LayerFactory, width: int, *, bias: bool = False) -> None:
        units = Units("MLP units", width)
        self.up_proj = make.column_parallel({"up_proj": units}, bias=bias)
        self.down_proj = make.row_parallel(units, bias=bias)

    def __call__(
        self,
        x: Float[Array, "tokens hidden"],
        batch: Batch,
        *,
        norm: Module | None = None,
        residual: Float[Array, "tokens hidden"] | None = None,
    ) -> Float[Array, "tokens hidden"]:
        hidden = ACTIVATIONS["relu2"](project(self.up_proj, x, batch, norm=norm))
        return project(self.down_proj, hidden, batch, residual=residual)


def checked_top_k(top_k: int, num_experts: int) -> int:
    return integer("the number of experts for each token", top_k, low=1, high=num_experts)


class SparseMLP(Layer):
    """A mixture of experts, weighted by the softmax of a linear router, `gate`.

    A family that routes in another way, or adds a shared expert, overrides `_mix`.
    """

    def __init__(
        self,
        make: LayerFactory,
        experts: Experts,
        top_k: int,
        *,
        renormalize: bool = True,
        router_bias: bool = False,
    ) -> None:
        self.gate, self.experts = make.router(experts.num_experts, bias=router_bias), experts
        self.top_k, self.renormalize = checked_top_k(top_k, experts.num_experts), renormalize

    def __call__(
        self,
        x: Float[Array, "tokens hidden"],
        batch: Batch,
        *,
        norm: Module | None = None,
        residual: Float[Array, "tokens hidden"] | None = None,
    ) -> Float[Array, "tokens hidden"]:
        return add_residual(residual, self._mix(x if norm is None else norm(x), batch))

    def _mix(self, x: jax.Array, batch: Batch) -> jax.Array:
        routing = route(self.gate(x), self.top_k, batch, renormalize=self.renormalize)
        return self.experts(x, *routing, batch)
