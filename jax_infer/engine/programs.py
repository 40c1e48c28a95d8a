"""The engine's jitted programs for one model.

XLA runs a program as a CUDA graph, and has to rewrite each node whose buffers have moved since the
last run. For all of a model's nodes, that takes the host longer than a small step takes the device.
So a decode step leaves no new array on the device, where it would shift XLA's scratch space: what
the programs hand each other is donated, and inputs and results lie in the host's pinned memory.
"""

import functools
from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from jax_infer.engine import step
from jax_infer.models.decoder import Decoder
from jax_infer.ops.implementation import Implementation
from jax_infer.sampling import BatchState
from jax_infer.sampling.logprobs import score
from jax_infer.sampling.state import permuted, with_rows
from pallas_kernels.logprobs import Scores
from pallas_kernels.rows import Rows


class Program:
    """`function(size, *arrays)`, with a `jit` of its own for each size.

    If a `jit` is interrupted in its first call for some shapes, JAX compiles it anew on every later
    call. So one is kept only once it has run.
    """

    def __init__(self, function: Callable[..., Any], **options: Any) -> None:
        self._jit = lambda size: jax.jit(functools.partial(function, size), **options)
        self._lowered: dict[Hashable, Any] = {}
        self._proven: dict[Hashable, Any] = {}

    def lower(self, size: Hashable, *arrays: Any) -> jax.stages.Lowered:
        jitted = self._take(size)
        lowered = jitted.lower(*arrays)
        self._lowered[size] = jitted
        return lowered

    def __call__(self, size: Hashable, *arrays: Any) -> Any:
        jitted = self._take(size)
        results = jitted(*arrays)
        self._proven[size] = jitted
        return results

    def _take(self, size: Hashable) -> Any:
        return self._proven.get(size) or self._lowered.pop(size, None) or self._jit(size)


class Programs:
    def __init__(
        self, model: Decoder, implementations: dict[str, Implementation], max_alternatives: int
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

        def staged(x: jax.Array, space: Any) -> jax.Array:
            return jax.device_put(x, space) if pinned else x

        def merged(weights: list[jax.Array]) -> Decoder:
            return nnx.merge(graph, jax.tree.unflatten(tree, weights))

        def forward(shape: step.Shape, weights: list[jax.Array], *arrays: Any) -> Any:
            caches, latest, packed = *arrays[:2], staged(arrays[2], jax.memory.Space.Device)
            return step.forward(merged(weights), caches, latest, packed, shape, implementations)

        def draw(
            rows: int, weights: list[jax.Array], state: BatchState, latest: step.Latest
        ) -> Any:
            using = implementations["sample_tokens"]
            state, latest, results = step.draw(merged(weights), state, latest, rows, using)
            return state, latest, staged(results, jax.memory.Space.Host)

        def score_prompts(_: int, weights: list[jax.Array], *arrays: jax.Array) -> Scores:
            hidden, tokens, alternatives = arrays
            return score(merged(weights).logits(hidden), tokens, alternatives, max_alternatives)

        def take(_: int, hidden: jax.Array, places: jax.Array) -> jax.Array:
            return hidden[places]

        def insert(_: int, state: BatchState, index: jax.Array, rows: Rows) -> BatchState:
            return with_rows(state, index, rows)

        def permute(_: int, state: BatchState, order: jax.Array) -> BatchState:
            return permuted(state, order, implementation=implementations["permute_rows"])

        # An argument that is only overwritten has to be kept, or its buffer would not be reused.
        self.forward = Program(forward, donate_argnums=(1, 2), keep_unused=True)
        outputs = on_device, on_device, self.staging
        self.draw = Program(draw, donate_argnums=(1, 2), out_shardings=outputs)
        self.score, self.take = Program(score_prompts), Program(take)
        self.insert = Program(insert, donate_argnums=0)
        self.permute = Program(permute, donate_argnums=0)
