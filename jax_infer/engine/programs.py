"""The engine's jitted programs for one model. Each takes the weights as a flat list.

XLA runs a program as a CUDA graph, and has to rewrite each node whose buffers have moved since the
last run. For all of a model's nodes, that takes the host longer than a small step takes the device.
So a decode step leaves no new array on the device, where it would shift XLA's scratch space: what
the programs hand each other is donated, and inputs and results lie in the host's pinned memory.
"""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from jax_infer.engine import step
from jax_infer.models import Llama
from jax_infer.ops.implementation import Implementation
from jax_infer.sampling.logprobs import score
from jax_infer.sampling.state import permuted, with_rows
from pallas_kernels.logprobs import Scores


def _take(hidden: jax.Array, places: jax.Array) -> jax.Array:
    return hidden[places]


class Programs:
    def __init__(
        self, model: Llama, implementations: dict[str, Implementation], max_alternatives: int
    ) -> None:
        graph, variables = nnx.split(model)
        # A flat list of arrays is much quicker to dispatch than the model's own tree.
        weights, tree = jax.tree.flatten(variables)
        # With every array committed to the device, a program sees the same arguments each time.
        (self.device,) = jnp.asarray(weights[0]).devices()
        self.weights = jax.device_put(weights, self.device)
        on_device = self.weights[0].sharding
        # JAX cannot lower the interpreter's ordered callbacks beside a second kind of memory.
        pinned = self.device.platform == "gpu" and "interpret" not in implementations.values()
        self.staging = on_device.with_memory_kind("pinned_host") if pinned else on_device

        def staged(x: jax.Array, space: jax.memory.Space) -> jax.Array:
            return jax.device_put(x, space) if pinned else x

        def merged(weights: list[jax.Array]) -> Llama:
            return nnx.merge(graph, jax.tree.unflatten(tree, weights))

        def forward(weights: list[jax.Array], *arrays: Any, shape: step.Shape) -> Any:
            caches, latest, packed = *arrays[:2], staged(arrays[2], jax.memory.Space.Device)
            return step.forward(merged(weights), caches, latest, packed, shape, implementations)

        def draw(weights: list[jax.Array], state: Any, latest: step.Latest, *, rows: int) -> Any:
            using = implementations["sample_tokens"]
            state, latest, results = step.draw(merged(weights), state, latest, rows, using)
            return state, latest, staged(results, jax.memory.Space.Host)

        def score_prompts(weights: list[jax.Array], hidden: jax.Array, *asked: jax.Array) -> Scores:
            tokens, alternatives = asked
            return score(merged(weights).logits(hidden), tokens, alternatives, max_alternatives)

        # An argument that is only overwritten has to be kept, or its buffer would not be reused.
        self.forward = jax.jit(
            forward, static_argnames="shape", donate_argnums=(1, 2), keep_unused=True
        )
        self.draw = jax.jit(
            draw,
            static_argnames="rows",
            donate_argnums=(1, 2),
            out_shardings=(on_device, on_device, self.staging),
        )
        self.score = jax.jit(score_prompts)
        self.take = jax.jit(_take)
        self.insert = jax.jit(with_rows, donate_argnums=0)
        self.permute = jax.jit(permuted, static_argnames="implementation", donate_argnums=0)
