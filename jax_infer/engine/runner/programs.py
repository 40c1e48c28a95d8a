"""The engine's programs for one model: what each computes, and the types of its arguments.

XLA runs a program as a CUDA graph, and has to rewrite each node whose buffers have moved since the
last run. For all of a model's nodes, that takes the host longer than a small step takes the device.
So a step leaves no new array on the device, where it would shift XLA's scratch space: what the
programs hand each other is donated, and inputs and results lie in the host's pinned memory.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from jax_infer.engine import thread
from jax_infer.engine.cache.capacity import Capacity
from jax_infer.engine.runner import new_rows, step
from jax_infer.engine.runner.caches import COPIES_AT_A_TIME, cache_types, copy_blocks
from jax_infer.engine.runner.implementations import of_draft
from jax_infer.engine.runner.masks import MaskInputs, VerifyInputs
from jax_infer.engine.runner.model_info import ModelInfo
from jax_infer.engine.runner.prompt_logprobs import POSITIONS_AT_A_TIME
from jax_infer.engine.runner.step import StepCarry, StepShape
from jax_infer.engine.runner.weights import Weights
from jax_infer.engine.speculative.inputs import DraftInputs, RoundShape
from jax_infer.engine.speculative.round import draft, rows_of, run_round, verify
from jax_infer.layers.batch import ExecutionConfig
from jax_infer.ops.implementation import Implementation
from jax_infer.ops.sampling.logprobs import score
from jax_infer.parallel.devices import Devices
from jax_infer.sampling import BatchState
from jax_infer.sampling.row_format import RowFormat
from jax_infer.sampling.state import permuted, with_masks, with_max_len, with_rows


class ProgramKey(NamedTuple):
    name: str  # of a method of `Programs`, without its underscore
    size: Any = None  # whatever else it is compiled for
    length: int = 0  # how many tokens a row of the `BatchState` has room for, if it takes that


class _Definition(NamedTuple):
    function: Callable[..., Any]
    types: tuple[Any, ...]
    donated: tuple[int, ...]
    out_shardings: Any


class Programs:
    """Each method with a program's name defines it. Any thread may trace one."""

    def __init__(
        self,
        weights: Weights,
        info: ModelInfo,
        devices: Devices,
        implementations: dict[str, Implementation],
        capacity: Capacity,
        row_format: RowFormat,
    ) -> None:
        self.devices, self._model_of = devices, weights.model_of
        self._execution, self._draft_execution = (
            ExecutionConfig(tuple(own.items()), devices.tp, has_windows=bool(capacity.windows))
            for own in (implementations, of_draft(implementations))
        )
        self._row_format, self._capacity, self._rows = row_format, capacity, capacity.max_num_seqs
        self._has_loops = capacity.decode_steps(1) > 1
        self._lowered_once: dict[Any, Callable[..., Any]] = {}

        # JAX cannot lower ordered callbacks beside a second kind of memory.
        self.has_callbacks = info.has_callbacks or "interpret" in implementations.values()
        is_one_gpu = devices.local.platform == "gpu" and devices.tp.mesh is None
        self._pins, replicated = is_one_gpu and not self.has_callbacks, devices.replicated
        self._staging = replicated.with_memory_kind("pinned_host") if self._pins else replicated

        self.cache_types = cache_types(weights, devices, capacity)
        self._cache_shardings = jax.tree.map(lambda x: x.sharding, self.cache_types)
        self._weight_types = [_typed(x.shape, x.dtype, x.sharding) for x in weights.arrays]
        hidden = (
            _typed((rows, info.hidden_size), info.dtype, replicated)
            for rows in (self._rows, capacity.max_num_batched_tokens)
        )
        draws, token_ids = (_typed((self._rows,), dtype, replicated) for dtype in (bool, np.int32))
        self.carry_type = StepCarry(next(hidden), draws, token_ids)
        self.token_hidden_type = next(hidden)

    def stage(self, packed: np.ndarray) -> jax.Array:
        """Hand over a program's input from the host. `PinnedArrays` has to hold the result."""
        return jax.device_put(packed, self._staging) if self._pins else self.devices.put(packed)

    def empty_state(self, length: int, rows: int | None = None) -> BatchState:
        """On the host."""
        row_format = dataclasses.replace(self._row_format, max_len=length)
        return BatchState(row_format.build([], [], rows or self._rows), None, row_format)

    def argument_types(self, key: ProgramKey) -> tuple[Any, ...]:
        return self._define(key).types

    def trace(self, key: ProgramKey) -> jax.stages.Traced:
        function, types, donated, outputs = self._define(key)
        return jax.jit(function, donate_argnums=donated, out_shardings=outputs).trace(*types)

    def _define(self, key: ProgramKey) -> _Definition:
        definition: _Definition = getattr(self, f"_{key.name}")(key.size, key.length)
        return definition

    def _forward(self, shape: StepShape, _: int) -> _Definition:
        """A mixed step also leaves each token's hidden state in `token_hidden`, for `score`."""

        def forward(weights: Any, caches: Any, carry: Any, token_hidden: Any, packed: Any) -> Any:
            # JAX drops an argument that is only overwritten, and then cannot reuse its buffer.
            # With `keep_unused=True` instead, its caches would hold the program for ever.
            carry, token_hidden = jax.lax.optimization_barrier((carry, token_hidden))
            inputs = shape.unpack(self._to_device(packed))
            caches, carry, hidden = self._run_model(shape)(weights, caches, carry, inputs)
            if shape.tokens:
                token_hidden = token_hidden.at[: shape.tokens].set(hidden)
            return caches, carry, token_hidden

        token_hidden = self.token_hidden_type if shape.tokens else None
        arrays = self._weight_types, self.cache_types, self.carry_type, token_hidden
        replicated = self.devices.replicated
        outputs = self._cache_shardings, replicated, replicated
        return _Definition(forward, (*arrays, self._staged(sum(shape.sizes))), (1, 2, 3), outputs)

    def _draw(self, rows: int, length: int) -> _Definition:
        def draw(weights: Any, state: BatchState, carry: StepCarry) -> Any:
            state, carry, results = self._run_sampler(rows, length)(weights, state, carry)
            return state, carry, self._to_host(results[None])

        types = self._weight_types, self._state_type(length), self.carry_type
        replicated = self.devices.replicated
        return _Definition(draw, types, (1, 2), (replicated, replicated, self._staging))

    def _decode_loop(self, size: step.DecodeLoop, length: int) -> _Definition:
        """`forward` and `draw`, several times over."""

        def decode_loop(weights: Any, caches: Any, state: Any, carry: Any, packed: Any) -> Any:
            forward = functools.partial(self._run_model(size.shape), weights)
            draw = functools.partial(self._run_sampler(size.draw_rows, length), weights)
            inputs = size.shape.unpack(self._to_device(packed))
            *arrays, results = step.decode_loop(
                forward, draw, caches, state, carry, inputs, size.steps
            )
            return *arrays, self._to_host(results)

        arrays = self._weight_types, self.cache_types, self._state_type(length), self.carry_type
        replicated, packed = self.devices.replicated, self._staged(sum(size.shape.sizes))
        outputs = self._cache_shardings, replicated, replicated, self._staging
        return _Definition(decode_loop, (*arrays, packed), (1, 2, 3), outputs)

    def _round(self, shape: RoundShape, length: int) -> _Definition:
        def speculate(weights: Any, caches: Any, state: Any, carry: Any, packed: Any) -> Any:
            model, inputs = self._model_of(weights), DraftInputs.unpack(self._to_device(packed))
            both = _reading(self._execution, weights), _reading(self._draft_execution, weights)
            *arrays, results = run_round(model, caches, state, carry, inputs, shape, both)
            return *arrays, self._to_host(results)

        arrays = self._weight_types, self.cache_types, self._state_type(length), self.carry_type
        replicated, packed = self.devices.replicated, self._draft_inputs(shape.rows, length)
        outputs = self._cache_shardings, replicated, replicated, self._staging
        return _Definition(speculate, (*arrays, packed), (1, 2, 3), outputs)

    def _draft(self, shape: RoundShape, length: int) -> _Definition:
        """The first half of a round with grammars."""

        def propose(weights: Any, caches: Any, state: BatchState, packed: Any) -> Any:
            model, inputs = self._model_of(weights), DraftInputs.unpack(self._to_device(packed))
            execution, rows = _reading(self._draft_execution, weights), rows_of(state, inputs)
            caches, drafts = draft(model, caches, rows, inputs, shape, execution)
            return caches, self._to_host(drafts)

        arrays = self._weight_types, self.cache_types, self._state_type(length)
        packed = self._draft_inputs(shape.rows, length)
        return _Definition(propose, (*arrays, packed), (1,), (self._cache_shardings, self._staging))

    def _verify(self, shape: RoundShape, length: int) -> _Definition:
        """The second half."""
        words = self._row_format.mask_words

        def check(weights: Any, caches: Any, state: Any, carry: Any, packed: Any) -> Any:
            table, drafts, masks = VerifyInputs.unpack(self._to_device(packed), shape, words)
            model, inputs = self._model_of(weights), DraftInputs.unpack(table)
            execution, rows = _reading(self._execution, weights), rows_of(state, inputs)
            *arrays, results = verify(
                model, caches, state, carry, rows, inputs, shape, execution, drafts, masks
            )
            return *arrays, self._to_host(results)

        _, (*arrays, table), donated, outputs = self._round(shape, length)
        packed = self._staged(shape.rows, table.shape[1] + VerifyInputs.more_columns(shape, words))
        return _Definition(check, (*arrays, packed), donated, outputs)

    def _catch_up(self, tokens: int, length: int) -> _Definition:
        limits = self._capacity.draft_limits
        assert limits is not None

        def catch_up(weights: Any, caches: Any, state: BatchState, packed: Any) -> Any:
            model, inputs = self._model_of(weights), DraftInputs.unpack(self._to_device(packed))
            token_ids, execution = state.token_ids[inputs.rows], self._draft_execution
            return (model.catch_up(token_ids, inputs, caches, tokens, execution),)

        arrays = self._weight_types, self.cache_types, self._state_type(length)
        packed = self._draft_inputs(limits.most_rows, length)
        return _Definition(catch_up, (*arrays, packed), (1,), (self._cache_shardings,))

    def _score(self, *_: Any) -> _Definition:
        tp, row_format = self.devices.tp, self._row_format

        def score_prompts(weights: Any, token_hidden: jax.Array, asked: jax.Array) -> Any:
            offsets, tokens, alternatives = asked.T
            model, width = self._model_of(weights), row_format.limits.logprobs
            logits = step.logits_of(model, token_hidden[offsets], tp, row_format.vocab_size)
            return tp.shard_map(functools.partial(score, width=width))(logits, tokens, alternatives)

        types = self._weight_types, self.token_hidden_type, self._indices(POSITIONS_AT_A_TIME, 3)
        return _Definition(score_prompts, types, (), self.devices.replicated)

    def _insert(self, rows: int, length: int) -> _Definition:
        def insert(state: BatchState, packed: jax.Array) -> tuple[BatchState]:
            return (with_rows(state, *new_rows.unpack(self._to_device(packed), state._rows)),)

        state = self._state_type(length)
        packed = self._staged(rows, new_rows.width(state._rows))
        return _Definition(insert, (state, packed), (0,), self.devices.replicated)

    def _mask(self, rows: int, length: int) -> _Definition:
        """Grammars' masks go where `allowed_token_ids` has its own, so `draw` needs no variant."""

        def mask(state: BatchState, packed: jax.Array) -> tuple[BatchState]:
            return (with_masks(state, *MaskInputs.unpack(self._to_device(packed), rows)),)

        types = self._state_type(length), self._staged(rows * (1 + self._row_format.mask_words))
        return _Definition(mask, types, (0,), self.devices.replicated)

    def _permute(self, _: None, length: int) -> _Definition:
        def permute(state: BatchState, order: jax.Array) -> Any:
            move = functools.partial(permuted, implementation=self._execution.using("permute_rows"))
            return self.devices.tp.shard_map(move)(state, order)

        types = self._state_type(length), self._indices(self._rows)
        return _Definition(permute, types, (0,), self.devices.replicated)

    def _resize(self, new_length: int, length: int) -> _Definition:
        resize = functools.partial(with_max_len, new_length)
        return _Definition(resize, (self._state_type(length),), (), self.devices.replicated)

    def _copy(self, kind: type, _: int) -> _Definition:
        types = self.cache_types, self._indices(COPIES_AT_A_TIME[kind], 2)
        return _Definition(functools.partial(copy_blocks, kind), types, (0,), self._cache_shardings)

    def _run_model(self, shape: StepShape) -> Callable[..., Any]:
        def run_model(weights: Any, caches: Any, carry: StepCarry, inputs: Any) -> Any:
            execution = _reading(self._execution, weights)
            return step.forward(self._model_of(weights), caches, carry, inputs, shape, execution)

        return run_model if shape.tokens else self._shared(shape, run_model)

    def _run_sampler(self, rows: int, length: int) -> Callable[..., Any]:
        def run_sampler(weights: Any, state: BatchState, carry: StepCarry) -> Any:
            return step.draw(self._model_of(weights), state, carry, rows, self._execution)

        return self._shared((rows, length), run_sampler)

    def _shared(self, name: Any, function: Callable[..., Any]) -> Callable[..., Any]:
        """For a function that is also in `decode_loop`. JAX would lower it for each anew."""
        if not self._has_loops:
            return function
        return self._lowered_once.setdefault((name, thread.jax_settings()), _lower_once(function))

    def _state_type(self, length: int) -> Any:
        def typed(row: np.ndarray) -> jax.ShapeDtypeStruct:
            return _typed((self._rows, *row.shape[1:]), row.dtype, self.devices.replicated)

        return jax.tree.map(typed, self.empty_state(length, 1))

    def _draft_inputs(self, rows: int, length: int) -> jax.ShapeDtypeStruct:
        return self._staged(rows, DraftInputs.num_columns(self._capacity.table_width(length)))

    def _indices(self, *shape: int) -> jax.ShapeDtypeStruct:
        return _typed(shape, np.int32, self.devices.replicated)

    def _staged(self, *shape: int) -> jax.ShapeDtypeStruct:
        return _typed(shape, np.int32, self._staging)

    def _to_device(self, x: jax.Array) -> Any:
        return jax.device_put(x, jax.memory.Space.Device) if self._pins else x

    def _to_host(self, x: jax.Array) -> Any:
        return jax.device_put(x, jax.memory.Space.Host) if self._pins else x


def _reading(execution: ExecutionConfig, weights: list[jax.Array]) -> ExecutionConfig:
    return dataclasses.replace(execution, constant_ids=frozenset(map(id, weights)))


def _typed(shape: tuple[int, ...], dtype: Any, sharding: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, dtype, sharding=sharding)


def _lower_once(function: Callable[..., Any]) -> Callable[..., Any]:
    """For arguments that always have the same types. Each caller embeds one lowered module."""
    exported: list[Callable[..., Any]] = []

    def call(*arguments: Any) -> Any:
        if not exported:
            types = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), arguments)
            # That check is for modules that outlive the process.
            unchecked = [jax.export.DisabledSafetyCheck.custom_call("ALL")]
            try:
                export = jax.export.export(jax.jit(function), disabled_checks=unchecked)
                exported.append(export(*types).call)
            except NotImplementedError:  # it calls back to Python
                exported.append(function)
        return exported[0](*arguments)

    return call
