"""Making a built-in model's layers, with random weights."""

import dataclasses
from collections.abc import Sequence

import jax.numpy as jnp
from flax import nnx

from jax_infer.layers.linear import Linear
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

    def norm(self, width: int | None = None) -> nnx.RMSNorm:
        width, dtype = width or self.hidden_size, self.dtype
        return nnx.RMSNorm(
            width, epsilon=self.norm_eps, dtype=dtype, param_dtype=dtype, rngs=self.rngs
        )

    def embedding(self, vocab_size: int) -> nnx.Embed:
        return nnx.Embed(
            vocab_size,
            self.hidden_size,
            embedding_init=self.initializer,
            param_dtype=self.dtype,
            rngs=self.rngs,
        )

    def column_parallel(self, outputs: dict[str, Units], *, bias: bool) -> Linear:
        """From the hidden state to several outputs in one product, by their stored names."""
        inputs = self.input_size or self.hidden_size
        return self._linear(inputs, [*outputs.values()], bias, [*outputs])

    def row_parallel(self, inputs: Units, *, bias: bool) -> Linear:
        """Back to the hidden state."""
        return self._linear(inputs, self.hidden_size, bias)

    def _linear(
        self, inputs: int | Units, outputs: int | list[Units], bias: bool, names: Sequence[str] = ()
    ) -> Linear:
        return Linear(
            inputs,
            outputs,
            stored_as=names,
            use_bias=bias,
            kernel_init=self.initializer,
            param_dtype=self.dtype,
            rngs=self.rngs,
        )
