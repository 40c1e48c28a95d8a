"""The running batch's arrays on the device, and a method for each program that works on them."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_infer.engine.batching.scheduler import Chunk
from jax_infer.engine.batching.sequence import Sequence
from jax_infer.engine.cache.capacity import Capacity
from jax_infer.engine.compilation.compiler import Compiler
from jax_infer.engine.runner import new_rows
from jax_infer.engine.runner.caches import padded_pairs
from jax_infer.engine.runner.masks import MaskInputs, VerifyInputs
from jax_infer.engine.runner.pinned import PinnedArrays
from jax_infer.engine.runner.programs import ProgramKey, Programs
from jax_infer.engine.runner.prompt_logprobs import POSITIONS_AT_A_TIME
from jax_infer.engine.runner.weights import Weights
from jax_infer.engine.speculative.inputs import DraftInputs
from jax_infer.ops.sampling.sample_rows import Scores
from jax_infer.parallel.devices import Devices
from jax_infer.sampling.row_format import RowFormat
from jax_infer.text.matcher import Matcher


class DeviceBatch:
    """Each program takes over the arrays that it updates, and is enqueued without waiting."""

    def __init__(
        self,
        programs: Programs,
        compiler: Compiler,
        weights: Weights,
        devices: Devices,
        capacity: Capacity,
        row_format: RowFormat,
    ) -> None:
        self._programs, self._compiler, self._pinned = programs, compiler, PinnedArrays()
        self._weights, self._devices, self._row_format = weights, devices, row_format
        self._capacity, self._rows = capacity, capacity.max_num_seqs
        self.caches: Any = None
        self.state: Any = None
        self._carry: Any = None
        self._token_hidden: Any = None
        self.allocate()

    def allocate(self) -> None:
        """Start with an empty batch, unless there is one already."""
        if self.caches is not None:
            return
        programs = self._programs
        self.length = self._capacity.length_buckets().sizes[0]  # how many tokens a row has room for
        types = programs.carry_type, programs.token_hidden_type
        small = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), types)
        caches = jax.tree.map(
            lambda x: jnp.zeros(x.shape, x.dtype, device=x.sharding), programs.cache_types
        )
        arrays = caches, *self._devices.put((programs.empty_state(self.length), *small))
        self.caches, self.state, self._carry, self._token_hidden = jax.block_until_ready(arrays)
        pages = self._capacity.table_width(self._capacity.max_model_len)
        self.page_table = np.zeros((self._rows, pages), np.int32)
        self.state_slots, self.adapter_slots = np.zeros((2, self._rows), np.int32)

    def wait(self) -> None:
        self._pinned.release_all()

    def release(self) -> None:
        self.wait()
        arrays = jax.tree.leaves((self.caches, self.state, self._carry, self._token_hidden))
        self.caches = self.state = self._carry = self._token_hidden = None
        for array in arrays:
            array.delete()

    def read(self, results: jax.Array) -> np.ndarray:
        """Wait for what `draw`, `decode` or `verify` returned."""
        tables = np.asarray(results)
        self._pinned.release_up_to(results)
        return tables

    def order(self, moves: dict[int, int]) -> np.ndarray:
        """For each row, the one whose sequence moves there. A row that is vacated gets -1."""
        order = np.arange(self._rows, dtype=np.int32)
        for old, new in moves.items():
            order[new], order[old] = old, -1
        return order

    def place(self, sequence: Sequence) -> None:
        """Record its pages and its slots, for the inputs of the next steps."""
        self.adapter_slots[sequence.row] = sequence.adapter_slot
        self.state_slots[sequence.row], table = sequence.state_slot, self.page_table[sequence.row]
        if self._capacity.windows:
            table[1::2][: len(sequence.window_pages)] = sequence.window_pages
            table = table[::2]
        table[: len(sequence.pages)] = sequence.pages

    def forward(self, key: ProgramKey, packed: np.ndarray) -> None:
        token_hidden = self._token_hidden if key.size.tokens else None
        arrays = self._weights.arrays, self.caches, self._carry, token_hidden
        self.caches, self._carry, token_hidden = self._call(key, *arrays, packed=packed)
        self._token_hidden = token_hidden if key.size.tokens else self._token_hidden

    def draw(self, key: ProgramKey) -> jax.Array:
        arrays = self._weights.arrays, self.state, self._carry
        self.state, self._carry, results = self._pinned.call(self._compiler.get(key), *arrays)
        return results

    def decode(self, key: ProgramKey, packed: np.ndarray) -> jax.Array:
        arrays = self._weights.arrays, self.caches, self.state, self._carry
        self.caches, self.state, self._carry, results = self._call(key, *arrays, packed=packed)
        return results

    def draft(self, key: ProgramKey, packed: np.ndarray) -> jax.Array:
        arrays = self._weights.arrays, self.caches, self.state
        self.caches, drafts = self._call(key, *arrays, packed=packed)
        return drafts

    def verify(
        self, key: ProgramKey, table: np.ndarray, drafts: Any, matchers: list[Matcher | None]
    ) -> jax.Array:
        words = self._row_format.mask_words
        return self.decode(key, VerifyInputs.pack(table, np.asarray(drafts), matchers, words))

    def mask(self, matchers: Mapping[int, Matcher | None], size: int) -> None:
        packed = MaskInputs.pack(matchers, size, self._row_format.mask_words, unused=self._rows)
        key = ProgramKey("mask", size, self.length)
        (self.state,) = self._call(key, self.state, packed=packed)

    def catch_up(self, key: ProgramKey, chunks: list[Chunk]) -> None:
        assert self._capacity.draft_limits is not None
        packed = self.draft_inputs(self._capacity.draft_limits.most_rows, chunks)
        arrays = self._weights.arrays, self.caches, self.state
        (self.caches,) = self._call(key, *arrays, packed=packed)

    def insert(self, started: list[Sequence], size: int) -> None:
        index = np.full(size, self._rows, np.int32)
        index[: len(started)] = [sequence.row for sequence in started]
        prompts, params = [r.request.prompt for r in started], [r.row_params for r in started]
        outputs = [sequence.token_ids for sequence in started]
        rows = self._row_format.build(prompts, params, size, outputs, width=self.length)
        key = ProgramKey("insert", size, self.length)
        (self.state,) = self._call(key, self.state, packed=new_rows.pack(index, rows))

    def copy(self, kind: type, pairs: list[tuple[int, int]]) -> None:
        copy = self._compiler.get(ProgramKey("copy", kind))
        self.caches = copy(self.caches, self._devices.put(padded_pairs(kind, pairs)))

    def permute(self, order: np.ndarray) -> None:
        permute = self._compiler.get(ProgramKey("permute", None, self.length))
        self.state = permute(self.state, self._devices.put(order))

    def resize(self, length: int) -> None:
        if length != self.length:
            resize = self._compiler.get(ProgramKey("resize", length, self.length))
            self.state, self.length = resize(self.state), length

    def score(self, asked: np.ndarray) -> Scores:
        score = self._compiler.get(ProgramKey("score"))
        scores: Scores = score(self._weights.arrays, self._token_hidden, self._devices.put(asked))
        return scores

    def draft_inputs(self, size: int, chunks: list[Chunk]) -> np.ndarray:
        pages, rows = self._capacity.table_width(self.length), [c.sequence.row for c in chunks]
        packed = np.zeros((size, DraftInputs.num_columns(pages)), np.int32)
        inputs, padding = map(DraftInputs.unpack, np.split(packed, [len(rows)]))
        inputs.rows[:], inputs.state_slots[:] = rows, self.state_slots[rows]
        inputs.starts[:], inputs.stops[:] = [c.start for c in chunks], [c.stop for c in chunks]
        inputs.adapter_slots[:] = self.adapter_slots[rows]
        inputs.page_table[:] = self.page_table[rows, :pages]
        padding.rows[:] = padding.state_slots[:] = -1
        return packed

    def run_without_effect(self, key: ProgramKey) -> object:
        match key.name:
            case "forward":
                self.forward(key, key.size.idle()[0])
            case "draw":  # the last `forward` was idle, so no row draws
                self.draw(key)
            case "decode_loop":
                self.decode(key, key.size.shape.idle()[0])
            case "round":
                self.decode(key, self.draft_inputs(key.size.rows, []))
            case "draft":
                self.draft(key, self.draft_inputs(key.size.rows, []))
            case "verify":
                drafts = np.full((key.size.rows, key.size.num_drafts), -1, np.int32)
                self.verify(key, self.draft_inputs(key.size.rows, []), drafts, [])
            case "mask":
                self.mask({}, key.size)
            case "catch_up":
                self.catch_up(key, [])
            case "insert":
                self.insert([], key.size)
            case "copy":
                self.copy(key.size, [])
            case "permute":
                self.permute(self.order({}))
            case "score":
                return self.score(np.zeros((POSITIONS_AT_A_TIME, 3), np.int32))
        return self.caches, self.state

    def _call(self, key: ProgramKey, *arrays: Any, packed: np.ndarray) -> tuple[Any, ...]:
        return self._pinned.call(self._compiler.get(key), *arrays, self._programs.stage(packed))
