"""Making a built-in model's layers, with random weights."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from flax import nnx

from jax_infer.layers.experts import Experts
from jax_infer.layers.linear import Linear
from jax_infer.layers.norms import OffsetRMSNorm
from jax_infer.parallel.tensor_parallel import Units


@dataclasses.dataclass(frozen=True, kw_only=True)
class LayerFactory:
    """What all of a model's layers have in common."""

    hidden_size: int
    norm_eps: float
    initializer: nnx.Initializer
    dtype: jnp.dtype
    rngs: nnx.Rngs
    input_size: int | None = None  # of a block's first product, if that is not `hidden_size`
    norms_add_one: bool = False  # to their scale

    def norm(self, width: int | None = None) -> nnx.RMSNorm:
        width = width or self.hidden_size
        own: dict[str, Any] = {"dtype": self.dtype, "param_dtype": self.dtype, "rngs": self.rngs}
        if self.norms_add_one:
            zeros = nnx.initializers.zeros
            return OffsetRMSNorm(width, epsilon=self.norm_eps, scale_init=zeros, **own)
        return nnx.RMSNorm(width, epsilon=self.norm_eps, **own)

    def embedding(self, vocab_size: int, width: int | None = None) -> nnx.Embed:
        return nnx.Embed(
            vocab_size,
            width or self.hidden_size,
            embedding_init=self.initializer,
            param_dtype=self.dtype,
            rngs=self.rngs,
        )

    def column_parallel(
        self, outputs: dict[str, Units], *, bias: bool, is_stored_fused: bool = False
    ) -> Linear:
        """From the hidden state to several outputs in one product, by their stored names."""
        inputs = self.input_size or self.hidden_size
        names = () if is_stored_fused else [*outputs]
        return self.linear(inputs, [*outputs.values()], bias=bias, stored_as=names)

    def row_parallel(self, inputs: Units, *, bias: bool) -> Linear:
        """Back to the hidden state."""
        return self.linear(inputs, self.hidden_size, bias=bias)

    def router(self, num_experts: int, *, bias: bool = False) -> Linear:
        """Its logits are float32, since rounding them could change the choice of experts."""
        options: dict[str, Any] = {"bias": bias, "preferred_element_type": jnp.float32}
        return self.linear(self.hidden_size, num_experts, **options)

    def experts(
        self, num_experts: int, width: int, *, inputs: int | None = None, **options: Any
    ) -> Experts:
        own: dict[str, Any] = {"dtype": self.dtype, "kernel_init": self.initializer}
        return Experts(
            inputs or self.hidden_size, width, num_experts, rngs=self.rngs, **own | options
        )

    def linear(
        self,
        inputs: int | Units,
        outputs: int | Sequence[Units],
        *,
        bias: bool = False,
        **options: Any,
    ) -> Linear:
        return Linear(
            inputs,
            outputs,
            use_bias=bias,
            kernel_init=self.initializer,
            **options,
            param_dtype=self.dtype,
            rngs=self.rngs,
        )
