"""What comes between an MLP's two products, by the names that config.json files use."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp


class Activation(NamedTuple):
    function: Callable[..., jax.Array]  # of the gate and the up projection, or of the latter alone
    is_gated: bool = True
    is_interleaved: bool = False  # the gate has the even columns, and not the first half

    def __call__(self, projected: jax.Array) -> jax.Array:
        if self.is_interleaved:
            return self.of_parts(projected[..., ::2], projected[..., 1::2])
        return self.of_parts(*jnp.split(projected, 1 + self.is_gated, axis=-1))

    def of_parts(self, *parts: jax.Array) -> jax.Array:
        return self.function(*(part.astype(jnp.float32) for part in parts)).astype(parts[0].dtype)


def _clamped_swiglu(gate: jax.Array, up: jax.Array) -> jax.Array:
    """gpt-oss's."""
    gate, up = jnp.minimum(gate, SWIGLU_LIMIT), jnp.clip(up, -SWIGLU_LIMIT, SWIGLU_LIMIT)
    return gate * jax.nn.sigmoid(1.702 * gate) * (up + 1)


SWIGLU_LIMIT = 7.0
ACTIVATIONS = {
    "silu": Activation(lambda gate, up: jax.nn.silu(gate) * up),
    "gelu_pytorch_tanh": Activation(lambda gate, up: jax.nn.gelu(gate, approximate=True) * up),
    "swigluoai": Activation(_clamped_swiglu, is_interleaved=True),
    "relu2": Activation(lambda up: jnp.square(jax.nn.relu(up)), is_gated=False),
}
