"""From a scheduled step to the programs that run it, and their inputs."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np

from jax_infer.engine.batching.scheduler import Chunk, StepPlan
from jax_infer.engine.cache.capacity import Capacity
from jax_infer.engine.compilation import fingerprint
from jax_infer.engine.compilation.compiler import Compiler
from jax_infer.engine.compilation.store import ProgramStore
from jax_infer.engine.runner.buckets import ProgramBuckets
from jax_infer.engine.runner.caches import COPIES_AT_A_TIME, kind_of
from jax_infer.engine.runner.device_batch import DeviceBatch
from jax_infer.engine.runner.model_info import ModelInfo, layers_of
from jax_infer.engine.runner.programs import ProgramKey, Programs
from jax_infer.engine.runner.prompt_logprobs import PromptScores, is_scored
from jax_infer.engine.runner.step import StepResults, StepShape
from jax_infer.engine.runner.weights import Weights
from jax_infer.engine.speculative.inputs import RoundShape
from jax_infer.engine.speculative.planner import RoundPlan
from jax_infer.engine.speculative.round import PositionResults
from jax_infer.layers.batch import WindowKVCache
from jax_infer.layers.recurrent.mixer import RecurrentStates
from jax_infer.ops import KVCache
from jax_infer.ops.attention.paged_attention import gains_from_shared_prefixes
from jax_infer.ops.implementation import Implementation
from jax_infer.parallel.devices import Devices
from jax_infer.progress import Bar
from jax_infer.sampling.row_format import RowFormat


class LaunchedStep(NamedTuple):
    """A plan's steps, which the device may not have reached yet."""

    plan: StepPlan
    results: jax.Array  # a table for each step
    prompt_scores: PromptScores | None


class PausedStep(NamedTuple):
    """A step with grammars, launched as far as it can be without their masks."""

    resume: Callable[[], LaunchedStep]  # once every earlier token has been appended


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
        cache_folder: Path | None = None,
    ) -> None:
        self.weights, self.devices, self.row_format = weights, devices, row_format
        self._programs = Programs(weights, info, devices, implementations, capacity, row_format)

        store = None
        if cache_folder and not (self._programs.has_callbacks or devices.spans_processes):
            settings = implementations, row_format, devices.tp
            if name := fingerprint.of_engine(weights.model(), devices.all, *settings):
                store = ProgramStore(cache_folder, name, devices.all)
        self.compiler = Compiler(self._programs, store)

        layers = layers_of(self._programs.cache_types)
        self._cache_kinds = list(dict.fromkeys(map(kind_of, layers)))
        shared_prefix_rows = [
            rows
            for rows in capacity.row_buckets().sizes
            if implementations.get("paged_attention", "xla") != "xla"
            and any(
                type(cache) is KVCache and gains_from_shared_prefixes(rows, cache, devices.tp.size)
                for cache in layers
            )
        ]
        by_kernel = implementations["sample_tokens"] != "xla"
        self._buckets = ProgramBuckets(capacity, shared_prefix_rows, draws_by_kernel=by_kernel)
        self._batch = DeviceBatch(
            self._programs, self.compiler, weights, devices, capacity, row_format
        )

    def wait(self) -> None:
        """Until the device has run every step, even one that will not be read."""
        self._batch.wait()

    def release(self) -> None:
        """Free all but the weights, even if a traceback holds them. The next step starts afresh."""
        self._batch.release()

    def prepare_step(self, rows: int, tokens: int, longest: int) -> bool:
        """Start compiling what such a step and its decodes lack. True if that is nothing."""
        return self._prepare(rows, tokens, self._length_for(longest))

    def prepare_loop(self, plan: StepPlan) -> bool:
        """Start compiling the loop for a plan of decodes. True if it is ready."""
        self.compiler.start([key := self._loop(plan)])
        return self.compiler.is_ready(key)

    def prepare_round(self, shape: RoundShape, longest: int, has_grammars: bool) -> bool:
        """Start compiling what such a round lacks. True if that is nothing."""
        length = self._length_for(longest)
        keys = self._buckets.round(shape, length, has_grammars) + self._buckets.catch_ups(0, length)
        self.compiler.start(keys)
        return all(map(self.compiler.is_ready, keys))

    def launch(self, plan: StepPlan, *, may_substitute: bool = False) -> LaunchedStep | PausedStep:
        """With `may_substitute`, a larger program runs while the one that fits is being compiled.

        That changes the rounding, so results then depend on timing.
        """
        (batch := self._batch).allocate()
        if isinstance(plan, RoundPlan):
            batch.resize(self._length_for(plan.longest))
            return self._launch_round(plan)
        length = self._buckets.lengths.fit(plan.longest)
        may_stay_long = may_substitute and length < batch.length
        if not may_stay_long or self._prepare(plan.size, plan.num_tokens, length):
            batch.resize(length)
        shape, keys = self._choose_programs(plan, may_substitute)
        order = batch.order(plan.moves)
        if plan.moves:
            batch.permute(order)
        most = self._buckets.inserts.sizes[-1]
        for first in range(0, len(plan.started), most):
            started = plan.started[first : first + most]
            batch.insert(started, self._buckets.inserts.fit(len(started)))
        self._update_places(plan)

        packed, scored = self._prepare_inputs(plan, shape, order)
        if plan.steps > 1:
            return LaunchedStep(plan, batch.decode(keys[0], packed), None)
        batch.forward(keys[0], packed)
        launch_draw = functools.partial(self._launch_draw, plan, keys[1], scored)
        return PausedStep(launch_draw) if plan.has_grammars else launch_draw()

    def read(self, launched: LaunchedStep) -> list[StepResults]:
        """Wait for the results of each of a plan's steps."""
        return list(map(StepResults.unpack, self._batch.read(launched.results)))

    def read_round(self, launched: LaunchedStep) -> list[PositionResults]:
        return list(map(PositionResults.unpack, self._batch.read(launched.results)))

    def warm_up(
        self, longest: int, is_cancelled: Callable[[], bool], *, progress: bool, grammars: bool
    ) -> None:
        """Compile every program of the length bucket that holds `longest` tokens."""
        (batch := self._batch).allocate()
        batch.resize(length := self._buckets.lengths.fit(longest))
        keys = [ProgramKey("insert", size, length) for size in self._buckets.inserts.sizes]
        keys += [ProgramKey("copy", kind) for kind in self._cache_kinds]
        keys += [ProgramKey("permute", None, length), ProgramKey("score")]
        keys += self._buckets.for_grammars(length) if grammars else []
        keys = self._buckets.every_step(length) + keys
        self.compiler.start(self._buckets.draw(0, length))  # the slowest to compile
        ready, hidden = self.compiler.as_ready(keys, is_cancelled), None if progress else True
        for key in Bar(ready, "Warming up", len(keys), unit="program", disable=hidden, leave=False):
            jax.block_until_ready(batch.run_without_effect(key))  # a first run loads the kernels

    def _length_for(self, longest: int) -> int:
        """The length bucket for a row of so many tokens, or the batch's own if that is larger."""
        return max(self._buckets.lengths.fit(longest), self._batch.length)

    def _update_places(self, plan: StepPlan) -> None:
        """Take over the plan's new pages and state slots, and fill those that start as copies."""
        for sequence in plan.changed:
            self._batch.place(sequence)
        for adapter, slot in plan.copies.adapters:
            self.weights.load_adapter(slot, adapter.arrays)
        copies = {
            KVCache: plan.copies.pages,
            WindowKVCache: plan.copies.window_pages,
            RecurrentStates: plan.copies.states,
        }
        for kind in self._cache_kinds:
            pairs = copies[kind]
            for first in range(0, len(pairs), most := COPIES_AT_A_TIME[kind]):
                self._batch.copy(kind, pairs[first : first + most])

    def _launch_draw(
        self, plan: StepPlan, key: ProgramKey, scored: list[tuple[Chunk, int]]
    ) -> LaunchedStep:
        pairs = zip(plan.rows, plan.drawing, strict=True) if plan.has_grammars else ()
        if matchers := {row: s.matcher for row, s in pairs if s.matcher and not s.is_retired}:
            self._batch.mask(matchers, self._buckets.masks.fit(len(matchers)))
        results, score = self._batch.draw(key), self._batch.score
        return LaunchedStep(plan, results, PromptScores(scored, score) if scored else None)

    def _launch_round(self, plan: RoundPlan) -> LaunchedStep | PausedStep:
        batch = self._batch
        keys = self._buckets.round(plan.shape, batch.length, plan.has_grammars)
        self.compiler.start(keys)
        self._update_places(plan)
        for chunks in plan.catch_ups:
            tokens = sum(chunk.stop - chunk.start for chunk in chunks)
            batch.catch_up(self._buckets.catch_ups(tokens, batch.length)[0], chunks)
        # Only the device knows where each ends, since the last round may be in flight.
        chunks = [Chunk(s, s.num_draft_computed, s.num_draft_computed) for s in plan.drawing]
        table = batch.draft_inputs(plan.shape.rows, chunks)
        if not plan.has_grammars:
            return LaunchedStep(plan, batch.decode(keys[0], table), None)
        # The mask that a row has from its last plain step would hold at every position.
        cleared = {sequence.row: None for sequence in plan.drawing if sequence.matcher}
        batch.mask(cleared, self._buckets.masks.fit(len(cleared)))
        drafts = batch.draft(keys[0], table)
        matchers = [sequence.matcher for sequence in plan.drawing]
        return PausedStep(
            lambda: LaunchedStep(plan, batch.verify(keys[1], table, drafts, matchers), None)
        )

    def _prepare(self, rows: int, tokens: int, length: int) -> bool:
        buckets = self._buckets
        parts = (
            buckets.mixed(tokens, length),
            buckets.draw(rows, length),
            buckets.decode(rows, length),
        )
        missing = [keys[0] for keys in parts if not any(map(self.compiler.is_ready, keys))]
        self.compiler.start(missing)
        return not missing

    def _choose_programs(
        self, plan: StepPlan, may_substitute: bool
    ) -> tuple[StepShape, list[ProgramKey]]:
        """The loop, or `forward` and `draw`. They start compiling side by side, if they have to."""
        if plan.steps > 1:
            return (loop := self._loop(plan)).size.shape, [loop]
        buckets, length = self._buckets, self._batch.length
        forwards = decodes = buckets.decode(plan.size, length, plan.shared_prefixes)
        if any(chunk.stop - chunk.start > 1 or is_scored(chunk) for chunk in plan.chunks):
            forwards = buckets.mixed(plan.num_tokens, length)
        parts = forwards, buckets.draw(plan.size, length)
        self.compiler.start(keys[0] for keys in reversed(parts))  # `draw` takes longest
        if plan.precedes_decoding:
            self.compiler.start(decodes[:1])
            if (loop := self._loop(plan)).size.steps > 1:
                self.compiler.start([loop])
        chosen = [
            next(filter(self.compiler.is_ready, keys), keys[0]) if may_substitute else keys[0]
            for keys in parts
        ]
        return chosen[0].size, chosen

    def _loop(self, plan: StepPlan) -> ProgramKey:
        return self._buckets.loop(plan.size, self._batch.length, plan.shared_prefixes)

    def _prepare_inputs(
        self, plan: StepPlan, shape: StepShape, order: np.ndarray
    ) -> tuple[np.ndarray, list[tuple[Chunk, int]]]:
        """A step's inputs, and the chunks whose logprobs are wanted, each with its first offset.

        `order[row]` is the row that the sequence had in the last step, where its new token lies.
        """
        counts, rows = np.zeros(plan.size, np.int32), np.array(plan.rows, np.intp)
        counts[rows] = 1
        for sequence, start, stop in plan.chunks:
            counts[sequence.row] = stop - start
        offsets = np.cumsum(counts) - counts if shape.tokens else np.arange(plan.size)

        packed, inputs = shape.idle()
        inputs.query_lens[: plan.size] = counts
        inputs.state_slots[: plan.size] = np.where(counts, self._batch.state_slots[: plan.size], -1)
        inputs.adapter_slots[: plan.size] = self._batch.adapter_slots[: plan.size]
        inputs.page_table[: plan.size] = self._batch.page_table[: plan.size, : shape.pages]
        inputs.seq_lens[rows], inputs.draws[rows] = plan.lengths, True
        inputs.source_rows[offsets[rows]] = order[rows]
        # A row that finishes its prefill also draws, but its input tokens come from the host.
        for sequence, start, stop in plan.chunks:
            row = sequence.row
            inputs.seq_lens[row], inputs.source_rows[offsets[row]] = stop, -1
            inputs.token_ids[offsets[row] :][: stop - start] = sequence.tokens(start, stop)
        return packed, [(c, int(offsets[c.sequence.row])) for c in plan.chunks if is_scored(c)]
