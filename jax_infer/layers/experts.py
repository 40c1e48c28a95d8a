"""The experts of a mixture: many MLPs, of which each token goes through a few."""

import functools
from collections.abc import Iterable
from typing import Any, get_args

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from jax_infer import ops
from jax_infer.layers.activations import ACTIVATIONS
from jax_infer.layers.base import Kernel, Layer
from jax_infer.layers.batch import Batch, check_batch
from jax_infer.layers.quantized import QuantizedParam, sharded_axes, takes_fp8_inputs
from jax_infer.ops.checks import Arguments, flag, float_dtype, integer, refuse
from jax_infer.ops.matmul import routing
from jax_infer.ops.matmul.grouped_matmul import (
    GateActivation,
    GroupedSpec,
    kernel_limit,
    run_unchecked,
)
from jax_infer.ops.matmul.quantized import format_limit
from jax_infer.parallel.layout import ShardedAxes
from jax_infer.parallel.tensor_parallel import REPLICATED, ShardedAxis, Units


def route(
    logits: jax.Array, top_k: int, batch: Batch, **options: Any
) -> tuple[jax.Array, jax.Array]:
    """`ops.select_experts`, with the implementation that the engine has chosen."""
    execution, bias = batch._execution, options.pop("bias", None)
    using = execution.using("select_experts", routing.kernel_limit(logits.shape[1], top_k))

    def select(logits: jax.Array, bias: jax.Array | None) -> Any:
        return ops.select_experts(logits, top_k, bias=bias, **options, implementation=using)

    return execution.tp.shard_map(select)(logits, bias)


class Experts(Layer):
    """`num_experts` MLPs of this `width`, with random weights. The router is the model's own.

    The parameters are `up_proj` and `down_proj`, as `[experts, inputs, outputs]`, and with
    `use_bias` also `up_proj_bias` and `down_proj_bias`. A mesh gives each device whole experts.

    Args:
        activation: "silu" or "gelu_pytorch_tanh", whose gate is the first half of `up_proj`.
            gpt-oss's "swigluoai", whose gate is its even columns. Or "relu2", which has no gate.
    """

    def __init__(
        self,
        hidden_size: int,
        width: int,
        num_experts: int,
        *,
        rngs: nnx.Rngs,
        activation: str = "silu",
        use_bias: bool = False,
        dtype: DTypeLike = jnp.float32,
        kernel_init: nnx.Initializer | None = None,
    ) -> None:
        if activation not in list(ACTIVATIONS):
            raise refuse("activation", " or ".join(map(repr, ACTIVATIONS)), activation)
        self.activation, self.num_experts = activation, integer("num_experts", num_experts, low=1)
        self.hidden_size, self.dtype = (
            integer("hidden_size", hidden_size, low=1),
            float_dtype("dtype", dtype),
        )
        self.width = integer("width", width, low=1)
        init = kernel_init or nnx.initializers.lecun_normal(batch_axis=0)

        def kernel(inputs: int, outputs: int) -> nnx.Param:
            return nnx.Param(init(rngs.params(), (num_experts, inputs, outputs), self.dtype))

        def bias(outputs: int) -> nnx.Param | None:
            is_used = flag("use_bias", use_bias)
            return nnx.Param(jnp.zeros((num_experts, outputs), self.dtype)) if is_used else None

        projected = width * (1 + ACTIVATIONS[activation].is_gated)
        self.up_proj, self.down_proj = kernel(hidden_size, projected), kernel(width, hidden_size)
        self.up_proj_bias, self.down_proj_bias = bias(projected), bias(hidden_size)

    def __call__(
        self,
        x: Float[Array, "tokens hidden"],
        weights: Float[Array, "tokens top_k"],
        expert_ids: Int[Array, "tokens top_k"],
        batch: Batch,
    ) -> Float[Array, "tokens hidden"]:
        """The weighted sum of each token's experts, which `ops.select_experts` can choose."""
        check_batch(batch)
        check = Arguments(tokens=len(batch.positions), hidden=self.hidden_size)
        check.array("x", x, "tokens hidden")
        check.array("weights", weights, "tokens top_k")
        ids = check.indices(
            "expert_ids", expert_ids, "tokens top_k", low=-1, high=self.num_experts - 1
        )
        ids = jnp.where(batch.positions[:, None] < 0, -1, ids)  # so that padding reads no expert
        products = (self.up_proj, self.up_proj_bias), (self.down_proj, self.down_proj_bias)
        arrays = [[self._value(parameter) for parameter in product] for product in products]
        mix = functools.partial(self._on_one_device, batch._execution)
        sharded = batch._execution.tp.shard_map(mix, in_axes=(REPLICATED, 0))
        return sharded((x.astype(self.dtype), weights, ids), arrays)

    def _value(self, parameter: Any) -> Any:
        if isinstance(parameter, QuantizedParam):
            return parameter[...]
        return None if parameter is None else parameter[...].astype(self.dtype)

    def _on_one_device(self, execution: Any, tokens: Any, products: Any) -> jax.Array:
        (x, weights, ids), (up, down), mesh = tokens, products, execution.tp.mesh
        if mesh is not None:  # the other devices' experts fall out of range
            ids -= lax.axis_index(mesh.axis_names) * up[0].shape[0]
        tile_rows = routing.default_tile_rows(ids.size, self.num_experts)
        using = execution.using("group_by_expert", routing.kernel_limit(up[0].shape[0], 1))
        groups = ops.group_by_expert(ids, up[0].shape[0], tile_rows=tile_rows, implementation=using)
        using = execution.using("grouped_matmul", self._kernel_limit())
        in_fp8 = using not in (None, "xla") and all(
            takes_fp8_inputs(parameter, ids.size // self.num_experts)
            for parameter in (self.up_proj, self.down_proj)
        )

        def multiply(rows: jax.Array, kernel: jax.Array, bias: Any, gate: Any = None) -> jax.Array:
            # `combine` reads no unused tile.
            spec = GroupedSpec(gate, clears_unused=False, quantizes_input=in_fp8)
            out = run_unchecked(rows, kernel, groups.tile_experts, spec, using)
            return (
                out if bias is None else out + jnp.repeat(bias[groups.tile_experts], tile_rows, 0)
            )

        if up[1] is None and self.activation in get_args(GateActivation):
            hidden = multiply(groups.dispatch(x), up[0], None, self.activation)
        else:
            hidden = ACTIVATIONS[self.activation](multiply(groups.dispatch(x), *up))
        out = groups.combine(multiply(hidden, *down), weights)
        return out if mesh is None else lax.psum(out, mesh.axis_names)

    def _kernel_limit(self) -> str | None:
        limit = kernel_limit(self.hidden_size, self.width, self.dtype)
        for parameter in (self.up_proj, self.down_proj):
            if isinstance(parameter, QuantizedParam):
                limit = limit or format_limit(parameter[...], self.dtype)
        return limit

    def _kernels(self, has_fp8_cache: bool) -> Iterable[Kernel]:
        yield Kernel("grouped_matmul", self._kernel_limit(), is_per_layer=True)
        for op in ("select_experts", "group_by_expert"):
            yield Kernel(op, routing.kernel_limit(self.num_experts, 1), is_per_layer=True)

    def _matrices(self) -> Iterable[str]:
        return "up_proj", "down_proj"

    def _sharded_axes(self) -> ShardedAxes:
        experts = (Units("experts", self.num_experts),)
        kernel, bias = ShardedAxis(-3, experts), ShardedAxis(-2, experts)
        return {
            "up_proj": sharded_axes(self.up_proj, kernel),
            "down_proj": sharded_axes(self.down_proj, kernel),
            "up_proj_bias": bias,
            "down_proj_bias": bias,
        }
