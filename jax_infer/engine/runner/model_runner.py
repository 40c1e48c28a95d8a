"""The device's side of the engine: its arrays, and the launch of each scheduled step."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_infer.buckets import Buckets
from jax_infer.engine.cache.capacity import Capacity
from jax_infer.engine.runner.caches import cache_types
from jax_infer.engine.runner.model_info import ModelInfo, layers_of
from jax_infer.engine.runner.programs import Programs
from jax_infer.engine.runner.prompt_logprobs import POSITIONS_AT_A_TIME, PromptScores, is_scored
from jax_infer.engine.runner.step import StepCarry, StepResults, StepShape
from jax_infer.engine.runner.weights import Weights
from jax_infer.engine.scheduler import Chunk, StepPlan
from jax_infer.engine.sequence import Sequence
from jax_infer.layers.mamba2 import MambaStates
from jax_infer.ops import KVCache
from jax_infer.ops.attention.kv_cache import pages_for
from jax_infer.ops.attention.paged_attention import gains_from_shared_prefixes
from jax_infer.ops.implementation import Implementation
from jax_infer.ops.sampling.sample_rows import Rows, Scores
from jax_infer.parallel.devices import Devices
from jax_infer.sampling import BatchState
from jax_infer.sampling.row_format import RowFormat

_INSERT_SIZES = 4, 32
_COPIES_AT_A_TIME = {KVCache: 32, MambaStates: 8}  # each takes scratch memory, and states are large
# `draw` has few buckets, since its kernels take seconds to lower and skip idle rows cheaply.
_KERNEL_DRAW_SIZES = 16, 256


class LaunchedStep(NamedTuple):
    """A step that the device may not have reached yet."""

    plan: StepPlan
    results: jax.Array
    prompt_scores: PromptScores | None


class WarmupTask(NamedTuple):
    """How to lower one program, and how to run it without effect."""

    lower: Callable[[], jax.stages.Lowered]
    run: Callable[[], object]


class ModelRunner:
    """Launches steps without waiting for them. After an error, call `release`."""

    def __init__(
        self,
        weights: Weights,
        info: ModelInfo,
        devices: Devices,
        implementations: dict[str, Implementation],
        capacity: Capacity,
        row_format: RowFormat,
    ) -> None:
        self.weights, self.devices = weights, devices
        self._info, self._capacity, self.row_format = info, capacity, row_format
        self._cache_types = cache_types(weights, devices, capacity)
        shardings = jax.tree.map(lambda x: x.sharding, self._cache_types)
        self._programs = Programs(
            weights,
            devices,
            shardings,
            implementations,
            row_format,
            has_callbacks=info.has_callbacks,
        )

        self._rows, self._length_buckets = capacity.max_num_seqs, capacity.length_buckets()
        self._token_buckets, self._draw_buckets = capacity.token_buckets(), capacity.row_buckets()
        if implementations["sample_tokens"] != "xla":
            small, large = _KERNEL_DRAW_SIZES
            sizes = self._draw_buckets.sizes
            self._draw_buckets = Buckets(
                min(small if n <= small else max(n, large), self._rows) for n in sizes
            )
        self._insert_buckets = Buckets(min(size, self._rows) for size in _INSERT_SIZES)
        # These row buckets have a second program for decoding, which reads shared pages once.
        self._shared_prefix_buckets = [
            rows
            for rows in capacity.row_buckets().sizes
            if implementations.get("paged_attention", "xla") != "xla"
            and any(
                isinstance(cache, KVCache)
                and gains_from_shared_prefixes(rows, cache, devices.tp.size)
                for cache in layers_of(self._cache_types)
            )
        ]
        self._caches: Any = None
        self._state: Any = None
        self._carry: Any = None
        self._allocate()

    def release(self) -> None:
        """Free all but the weights, even if a traceback holds them. The next step starts afresh."""
        self._programs.pinned.release_all()
        arrays = jax.tree.leaves((self._caches, self._state, self._carry))
        self._caches = self._state = self._carry = None
        for array in arrays:
            array.delete()

    def _allocate(self) -> None:
        """Start with an empty batch, unless there is one already."""
        if self._caches is not None:
            return
        self._length = self._length_buckets.sizes[0]  # how many tokens a row has room for
        row_format = dataclasses.replace(self.row_format, max_len=self._length)
        state = BatchState(row_format.build([], [], self._rows), None, row_format)
        token_ids = np.full(self._rows, -1, np.int32)
        carry = StepCarry(self._hidden(self._rows), np.zeros(self._rows, bool), token_ids)
        caches = jax.tree.map(
            lambda x: jnp.zeros(x.shape, x.dtype, device=x.sharding), self._cache_types
        )
        arrays = jax.block_until_ready((caches, *self.devices.put((state, carry))))
        self._caches, self._state, self._carry = arrays
        pages = self._pages_for(self._capacity.max_model_len)
        self._page_table = np.zeros((self._rows, pages), np.int32)
        self._state_slots = np.zeros(self._rows, np.int32)

    def _pages_for(self, length: int) -> int:
        return pages_for(length) if self._capacity.num_pages else 1

    def _fit_length(self, longest: int) -> None:
        if (length := self._length_buckets.fit(longest)) != self._length:
            self._state, self._length = self._programs.resize(length, self._state), length

    def launch(self, plan: StepPlan) -> LaunchedStep:
        self._allocate()
        self._fit_length(plan.longest)
        order = self._order(plan.moves)
        if plan.moves:
            self._permute(order)
        most = self._insert_buckets.sizes[-1]
        for first in range(0, len(plan.started), most):
            started = plan.started[first : first + most]
            self._insert(*self._new_rows(started, self._insert_buckets.fit(len(started))))
        for sequence in plan.changed:
            self._page_table[sequence.row, : len(sequence.pages)] = sequence.pages
            self._state_slots[sequence.row] = sequence.state_slot
        for kind, pairs in ((KVCache, plan.copies.pages), (MambaStates, plan.copies.states)):
            for first in range(0, len(pairs), most := _COPIES_AT_A_TIME[kind]):
                self._copy(kind, _padded_pairs(kind, pairs[first : first + most]))

        shape, packed, scored = self._prepare_inputs(plan, order)
        hidden = self._forward(packed, shape)
        results = self._draw(self._draw_buckets.fit(plan.size))
        scores = PromptScores(scored, functools.partial(self._score, hidden)) if scored else None
        return LaunchedStep(plan, results, scores)

    def read(self, launched: LaunchedStep) -> StepResults:
        """Wait for a step's results."""
        table = np.asarray(launched.results)
        self._programs.pinned.release_up_to(launched.results)
        return StepResults.unpack(table)

    def _prepare_inputs(
        self, plan: StepPlan, order: np.ndarray
    ) -> tuple[StepShape, np.ndarray, list[tuple[Chunk, int]]]:
        """A step's inputs, and the chunks whose logprobs are wanted, each with its first offset.

        `order[row]` is the row that the sequence had in the last step, where its new token lies.
        """
        counts, rows = np.zeros(plan.size, np.int32), np.array(plan.rows, np.intp)
        counts[rows] = 1
        for sequence, start, stop in plan.chunks:
            counts[sequence.row] = stop - start
        pages = self._pages_for(self._length)
        shares = plan.shared_prefixes and plan.size in self._shared_prefix_buckets
        shape, offsets = StepShape(plan.size, pages, shared_prefixes=shares), np.arange(plan.size)
        if any(chunk.stop - chunk.start > 1 or is_scored(chunk) for chunk in plan.chunks):
            shape = StepShape(self._rows, pages, self._token_buckets.fit(int(counts.sum())))
            offsets = np.cumsum(counts) - counts

        packed, inputs = shape.idle()
        inputs.query_lens[: plan.size] = counts
        inputs.state_slots[: plan.size] = np.where(counts, self._state_slots[: plan.size], -1)
        inputs.page_table[: plan.size] = self._page_table[: plan.size, :pages]
        inputs.seq_lens[rows], inputs.draws[rows] = plan.lengths, True
        inputs.source_rows[offsets[rows]] = order[rows]
        # A row that finishes its prefill also draws, but its input tokens come from the host.
        for sequence, start, stop in plan.chunks:
            row = sequence.row
            inputs.seq_lens[row], inputs.source_rows[offsets[row]] = stop, -1
            inputs.token_ids[offsets[row] :][: stop - start] = sequence.tokens(start, stop)
        return shape, packed, [(c, offsets[c.sequence.row]) for c in plan.chunks if is_scored(c)]

    def _hidden(self, tokens: int) -> np.ndarray:
        return np.zeros((tokens, self._info.hidden_size), self._info.dtype)

    def _order(self, moves: dict[int, int]) -> np.ndarray:
        order = np.arange(self._rows, dtype=np.int32)
        for old, new in moves.items():
            order[new], order[old] = old, -1
        return order

    def _new_rows(self, started: list[Sequence], size: int) -> tuple[np.ndarray, Rows]:
        index = np.full(size, self._rows, np.int32)
        index[: len(started)] = [sequence.row for sequence in started]
        prompts, params = [r.request.prompt for r in started], [r.row_params for r in started]
        outputs = [sequence.token_ids for sequence in started]
        return index, self.row_format.build(prompts, params, size, outputs, width=self._length)

    def _forward(self, packed: np.ndarray, shape: StepShape) -> jax.Array:
        arrays = self.weights.arrays, self._caches, self._carry, self._programs.stage(packed)
        self._caches, self._carry, hidden = self._programs.forward(shape, *arrays)
        return hidden

    def _draw(self, rows: int) -> jax.Array:
        arrays = self.weights.arrays, self._state, self._carry
        self._state, self._carry, results = self._programs.draw(rows, *arrays)
        return results

    def _insert(self, index: np.ndarray, rows: Rows) -> None:
        self._state = self._programs.insert(len(index), self._state, index, rows)

    def _copy(self, kind: type, pairs: np.ndarray) -> None:
        self._caches = self._programs.copy(kind, self._caches, pairs)

    def _permute(self, order: np.ndarray) -> None:
        self._state = self._programs.permute(len(order), self._state, order)

    def _score(self, hidden: jax.Array, offsets: np.ndarray, *asked: np.ndarray) -> Scores:
        states = self._programs.take(len(hidden), hidden, offsets)
        return self._programs.score(len(offsets), self.weights.arrays, states, *asked)

    def warmup_tasks(self, longest: int) -> Iterator[WarmupTask]:
        """One for every program of the length bucket that holds `longest` tokens.

        Lower them all, then run them in order.
        """
        self._allocate()
        self._fit_length(longest)
        programs, weights, bind = self._programs, self.weights.arrays, functools.partial
        caches, state, carry = self._caches, self._state, self._carry
        zeros = np.zeros(POSITIONS_AT_A_TIME, np.int32)

        def forward(shape: StepShape) -> object:
            hidden = self._forward(shape.idle()[0], shape)
            return shape.tokens and self._score(hidden, zeros, zeros, zeros)

        pages = self._pages_for(self._length)
        mixed = [StepShape(self._rows, pages, n) for n in reversed(self._token_buckets.sizes)]
        decode = [StepShape(n, pages) for n in self._capacity.row_buckets().sizes]
        decode += [StepShape(n, pages, shared_prefixes=True) for n in self._shared_prefix_buckets]
        for shape in mixed + decode:
            arrays = weights, caches, carry, self._programs.stage(shape.idle()[0])
            yield WarmupTask(bind(programs.forward.lower, shape, *arrays), bind(forward, shape))
        for rows in self._draw_buckets.sizes:
            lower = bind(programs.draw.lower, rows, weights, state, carry)
            yield WarmupTask(lower, bind(self._draw, rows))
        states = self.devices.put(self._hidden(len(zeros)))
        asked = len(zeros), weights, states, zeros, zeros
        yield WarmupTask(bind(programs.score.lower, *asked), bind(programs.score, *asked))

        for size in self._insert_buckets.sizes:
            new = self._new_rows([], size)
            yield WarmupTask(
                bind(programs.insert.lower, size, state, *new), bind(self._insert, *new)
            )
        order = self._order({})
        lower = bind(programs.permute.lower, len(order), state, order)
        yield WarmupTask(lower, bind(self._permute, order))
        for kind in dict.fromkeys(map(type, layers_of(caches))):
            pairs = _padded_pairs(kind, [])
            lower = bind(programs.copy.lower, kind, caches, pairs)
            yield WarmupTask(lower, bind(self._copy, kind, pairs))


def _padded_pairs(kind: type, pairs: list[tuple[int, int]]) -> np.ndarray:
    return np.array(pairs + [(0, -1)] * (_COPIES_AT_A_TIME[kind] - len(pairs)), np.int32)
