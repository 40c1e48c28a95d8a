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

from jax_infer.engine.runner import step
from jax_infer.engine.runner.caches import copy_blocks
from jax_infer.engine.runner.pinned import PinnedArrays
from jax_infer.engine.runner.weights import Weights
from jax_infer.layers.batch import ExecutionConfig
from jax_infer.ops.implementation import Implementation
from jax_infer.ops.sampling.logprobs import score
from jax_infer.ops.sampling.sample_rows import Rows, Scores
from jax_infer.parallel.devices import Devices
from jax_infer.sampling import BatchState
from jax_infer.sampling.row_format import RowFormat
from jax_infer.sampling.state import permuted, with_max_len, with_rows


class Program:
    """`function(size, *arrays)`, compiled for each size.

    `pinned` holds the last argument and the outputs of each call, if those may be in pinned memory.
    """

    def __init__(
        self, function: Callable[..., Any], pinned: PinnedArrays | None = None, **options: Any
    ) -> None:
        self._pinned = pinned
        self._jit = functools.cache(
            lambda size: jax.jit(functools.partial(function, size), **options)
        )

    def lower(self, size: Hashable, *arrays: Any) -> jax.stages.Lowered:
        return self._jit(size).lower(*arrays)

    def __call__(self, size: Hashable, *arrays: Any) -> Any:
        if self._pinned is None:
            return self._jit(size)(*arrays)
        return self._pinned.call(self._jit(size), *arrays)


class Programs:
    def __init__(
        self,
        weights: Weights,
        devices: Devices,
        cache_shardings: Any,
        implementations: dict[str, Implementation],
        row_format: RowFormat,
        *,
        has_callbacks: bool,
    ) -> None:
        execution, replicated = (
            ExecutionConfig(tuple(implementations.items()), devices.tp),
            devices.replicated,
        )
        model_of, shard_map = weights.model, devices.tp.shard_map
        # JAX cannot lower ordered callbacks beside a second kind of memory.
        has_callbacks = has_callbacks or "interpret" in implementations.values()
        pins = devices.local.platform == "gpu" and devices.tp.mesh is None and not has_callbacks
        staging = replicated.with_memory_kind("pinned_host") if pins else replicated
        self.stage = functools.partial(jax.device_put, device=staging) if pins else devices.put
        self.pinned = pinned = PinnedArrays()

        def staged(x: jax.Array, space: Any) -> jax.Array:
            return jax.device_put(x, space) if pins else x

        def forward(shape: step.StepShape, arrays: list[jax.Array], *rest: Any) -> Any:
            caches, carry, packed = *rest[:2], staged(rest[2], jax.memory.Space.Device)
            # JAX drops an argument that is only overwritten, and then cannot reuse its buffer.
            # With `keep_unused=True` instead, its caches would hold the program for ever.
            carry = jax.lax.optimization_barrier(carry)
            return step.forward(model_of(arrays), caches, carry, packed, shape, execution)

        def draw(
            rows: int, arrays: list[jax.Array], state: BatchState, carry: step.StepCarry
        ) -> Any:
            state, carry, results = step.draw(model_of(arrays), state, carry, rows, execution)
            return state, carry, staged(results, jax.memory.Space.Host)

        def scores(logits: jax.Array, tokens: jax.Array, alternatives: jax.Array) -> Scores:
            return score(logits, tokens, alternatives, row_format.limits.logprobs)

        def score_prompts(
            _: int, arrays: list[jax.Array], hidden: jax.Array, *asked: Any
        ) -> Scores:
            logits = step.logits_of(model_of(arrays), hidden, execution.tp, row_format.vocab_size)
            return shard_map(scores)(logits, *asked)

        def take(_: int, hidden: jax.Array, offsets: jax.Array) -> jax.Array:
            return hidden[offsets]

        def insert(_: int, state: BatchState, index: jax.Array, rows: Rows) -> BatchState:
            return with_rows(state, index, rows)

        def permute(_: int, state: BatchState, order: jax.Array) -> BatchState:
            using = implementations["permute_rows"]
            return shard_map(functools.partial(permuted, implementation=using))(state, order)

        program = functools.partial(Program, out_shardings=replicated)
        outputs = cache_shardings, replicated, replicated
        self.forward = Program(forward, pinned, donate_argnums=(1, 2), out_shardings=outputs)
        outputs = replicated, replicated, staging
        self.draw = Program(draw, pinned, donate_argnums=(1, 2), out_shardings=outputs)
        self.score, self.take = program(score_prompts), program(take)
        self.insert = program(insert, donate_argnums=0)
        self.permute = program(permute, donate_argnums=0)
        self.resize = program(with_max_len)
        self.copy = Program(copy_blocks, donate_argnums=0, out_shardings=cache_shardings)
