"""The gated activations that a product's kernel can apply, by their names in config.json."""

import math
from typing import Literal, TypeAlias

import jax
import jax.numpy as jnp

GateActivation: TypeAlias = Literal["silu", "gelu_pytorch_tanh"]


def _sigmoid_input(activation: GateActivation, gate: jax.Array) -> jax.Array:
    """Either activation is the gate times the sigmoid of this."""
    if activation == "silu":
        return gate
    return gate * (1 + 0.044715 * gate * gate) * math.sqrt(8 / math.pi)


def gated_in_xla(activation: GateActivation, projected: jax.Array) -> jax.Array:
    """The gate is the first half of the columns."""
    gate, up = jnp.split(projected, 2, axis=-1)
    return gate * jax.nn.sigmoid(_sigmoid_input(activation, gate)) * up


def gated(activation: GateActivation, gate: jax.Array, up: jax.Array) -> jax.Array:
    return gate / (1 + jnp.exp(-_sigmoid_input(activation, gate))) * up
