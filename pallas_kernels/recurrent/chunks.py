"""What the recurrences on the tensor cores share: chunks of 64 tokens, and precise products.

A thread block has 64 rows of one head's state, and takes each of its sequences' chunks in turn. One
of its two warpgroups copies a chunk in and prepares it, and then hands it to the other.

The tensor cores multiply bfloat16 exactly. A float32 factor is split into a sum of bfloat16 terms,
each of which holds 8 of its bits.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.common.chip import Chip
from pallas_kernels.common.launch import (
    MULTIPROCESSORS,
    WARPGROUP,
    Ref,
    ceil_div,
    cond,
    launch,
    load,
    overwriting,
    swizzled,
    when,
)
from pallas_kernels.common.tensor_cores import ROWS, fold, iota, tri
from pallas_kernels.common.tile import Tile

CHUNK = ROWS
FEWEST_TOKENS = 16  # a shorter sequence is faster one token at a time
STAGES = 2
LOWEST_RATE = -1e4  # whose exponential is 0 already, and which unlike -inf can be split
_ALIGNMENT = 8  # a copy into swizzled memory has to start at a multiple of this many tokens


def can_run(vectors: Sequence[jax.Array], states: jax.Array, interpret: bool) -> bool:
    are_bfloat16 = all(x.dtype == jnp.bfloat16 for x in vectors)
    fits = states.shape[2] % ROWS == 0 and states.shape[3] in (64, 128)
    return are_bfloat16 and fits and Chip.current().specialises_warps(interpret)


class Span(NamedTuple):
    """A sequence's tokens in the packed run, and its state."""

    start: jax.Array
    length: jax.Array
    slot: jax.Array
    resume: jax.Array

    @property
    def num_chunks(self) -> jax.Array:
        return ceil_div(self.start + self.length - self.top(0), CHUNK)

    def top(self, index: Any) -> jax.Array:
        """A chunk's first token. The first chunk may start in the sequence before."""
        return (self.start & -_ALIGNMENT) + index * CHUNK

    def own_rows(self, index: jax.Array) -> tuple[jax.Array, jax.Array]:
        start = self.start - self.top(index)
        return jnp.maximum(start, 0), jnp.minimum(start + self.length, CHUNK)

    def first_state(self, states_gmem: Ref) -> jax.Array:
        h = load(states_gmem.at[self.slot], plgpu.Layout.WGMMA).astype(jnp.float32)
        return jnp.where(jnp.full(h.shape, self.resume) != 0, h, 0.0)

    def clear_others(self, index: jax.Array, tiles_smem: Sequence[Ref]) -> None:
        """Another sequence may have a NaN in a chunk, and 0 * NaN is NaN."""
        low, high = self.own_rows(index)

        @when(high - low < CHUNK)
        def _() -> None:
            for ref in tiles_smem:
                row = iota(ref.shape, 0)
                ref[...] = jnp.where((row >= low) & (row < high), ref[...], 0)

    def write(self, index: jax.Array, y_smem: Ref, y_gmem: Ref, fill: Callable[[], None]) -> None:
        """Have `fill` put a chunk's outputs into `y_smem`, and copy the sequence's own out."""
        (low, high), top = self.own_rows(index), self.top(index)

        def copy(row: Any, count: int) -> None:
            rows_gmem = y_gmem.at[pl.ds(top + row, count)]
            plgpu.copy_smem_to_gmem(y_smem.at[pl.ds(row, count)], rows_gmem)

        plgpu.wait_smem_to_gmem(0, wait_read_only=True)
        fill()
        plgpu.commit_smem()
        cond(
            high - low < CHUNK,
            lambda: pl.loop(low, high)(lambda row: copy(row, 1)),
            lambda: copy(0, CHUNK),
        )


class Barriers(NamedTuple):
    """A chunk's way through shared memory."""

    copied: Ref
    ready: Ref  # for the second warpgroup
    used: Ref  # by it

    @classmethod
    def types(cls, copies: int) -> "Barriers":
        """With a leading axis of stages."""
        return cls(*(plgpu.Barrier(num_arrivals=n, num_barriers=STAGES) for n in (copies, 1, 1)))

    def copy(
        self, span: Span, index: jax.Array, done: jax.Array, pairs: Sequence[tuple[Ref, Ref]]
    ) -> None:
        """Start copying a chunk from global to shared memory, if the sequence has it."""

        @when(index < span.num_chunks)
        def _() -> None:
            when(done + index >= STAGES)(lambda: plgpu.barrier_wait(self.used))
            rows = pl.ds(pl.multiple_of(span.top(index), _ALIGNMENT), CHUNK)
            for from_gmem, to_smem in pairs:
                plgpu.copy_gmem_to_smem(from_gmem.at[rows], to_smem, self.copied)


def stage_of(refs: Any, number: jax.Array) -> Any:
    return jax.tree.map(lambda ref: ref.at[number & (STAGES - 1)], refs)


class Block(NamedTuple):
    """A thread block takes every `workers`-th sequence, for one part of one head."""

    worker: jax.Array
    workers: int
    head: jax.Array
    part: jax.Array
    spans_gmem: Span
    states_gmem: Ref  # all of them
    y_gmem: Ref

    @property
    def states(self) -> Ref:
        return self.states_gmem.at[:, self.head, pl.ds(self.part * ROWS, ROWS)]

    def own_columns(self, rows_gmem: Ref) -> Ref:
        """Of an array like the outputs."""
        first = self.head * self.states_gmem.shape[2] + self.part * ROWS
        return rows_gmem.at[:, pl.ds(first, ROWS)]

    def shared_columns(self, rows_gmem: Ref) -> Ref:
        """Of an array with a vector as wide as the state for each group of heads."""
        _, heads, _, width = self.states_gmem.shape
        group = lax.div(self.head, jnp.int32(heads * width // rows_gmem.shape[1]))
        return rows_gmem.at[:, pl.ds(group * width, width)]

    def read_scalars(
        self, flat_gmem: Ref, span: Span, index: jax.Array, interpret: bool
    ) -> jax.Array:
        """A chunk's entries of `[tokens, heads]`, one in each thread. Other sequences' are 0."""
        (low, high), row = span.own_rows(index), Tile(interpret).places()
        places = (span.top(index) + row) * self.states_gmem.shape[1] + self.head
        return Tile(interpret).gather(flat_gmem, places, 0, where=(row >= low) & (row < high))

    def run(
        self,
        first: Callable[[Span, jax.Array], None],
        second: Callable[[Span, jax.Array], None],
        barriers: Barriers,
    ) -> None:
        """Each warpgroup's work on a sequence, which also gets the number of chunks before it."""

        def first_warpgroup() -> None:
            last = pl.loop(0, jnp.minimum(self._for_each_sequence(first), STAGES))
            last(lambda stage: plgpu.barrier_wait(barriers.used.at[stage]))

        def second_warpgroup() -> None:
            self._for_each_sequence(second)
            plgpu.wait_smem_to_gmem(0)

        cond(lax.axis_index(WARPGROUP) == 0, first_warpgroup, second_warpgroup)

    def _for_each_sequence(self, work: Callable[[Span, jax.Array], None]) -> jax.Array:
        def visit(number: jax.Array, done: jax.Array) -> jax.Array:
            place = self.worker + number * self.workers

            def scan() -> jax.Array:
                work(span := Span(*(column[place] for column in self.spans_gmem)), done)
                return done + span.num_chunks

            return cond(self.spans_gmem.length[place] > 0, scan, lambda: done)

        count = ceil_div(self.spans_gmem.length.shape[0] - self.worker, self.workers)
        return lax.fori_loop(jnp.int32(0), count, visit, jnp.int32(0))


def tiles(*shape: int) -> Ref:
    return swizzled(shape, jnp.dtype(jnp.bfloat16))


def split(x: jax.Array, count: int) -> list[jax.Array]:
    """Terms of bfloat16 whose sum is `x`, the smallest first."""
    terms = []
    for _ in range(count - 1):
        # `astype` and back would take the slow unit for conversions. Three terms are exact even
        # if truncated, and two have to be rounded.
        bits = lax.bitcast_convert_type(x, jnp.int32)
        bits = bits + (1 << 15) if count < 3 else bits
        terms.append(lax.bitcast_convert_type(bits & -(1 << 16), jnp.float32))
        x -= terms[-1]
    # The barrier keeps these instructions from moving between the products that use them.
    return lax.optimization_barrier([term.astype(jnp.bfloat16) for term in (x, *terms[::-1])])


def split_into(terms_smem: Ref, x: jax.Array) -> None:
    for index, term in enumerate(split(x, terms_smem.shape[0])):
        terms_smem[index] = term


def terms_of(terms_smem: Ref) -> list[Ref]:
    return [terms_smem.at[index] for index in range(terms_smem.shape[0])]


def transposed(terms_smem: Ref) -> list[Ref]:
    return [term.transpose((1, 0)) for term in terms_of(terms_smem)]


def decay(rates: jax.Array) -> jax.Array:
    """For each row, from the logarithms of some tokens' decays.

    The decay between two tokens gets a sum of its own, since subtracting two long sums would lose
    small terms that follow large ones.
    """
    return jnp.exp(fold(jnp.add, rates).sum(axis=1))


def write_later(later_smem: Ref) -> None:
    """1 where the row's token comes after the column's, and otherwise 0."""
    later_smem[...] = tri(CHUNK, -1).astype(jnp.float32).astype(jnp.bfloat16)
    plgpu.commit_smem()


def as_rows(x: jax.Array, interpret: bool) -> jax.Array:
    """A row for each token. A GPU's copy may run past an array's end, and the interpreter's not."""
    return jnp.pad(x.reshape(len(x), -1), ((0, -len(x) % _ALIGNMENT + CHUNK * interpret), (0, 0)))


def scan(
    body: Callable[..., None],
    inputs: Sequence[Any],
    y: jax.Array,
    states: jax.Array,
    packing: Sequence[Any],
    *,
    scratch: Sequence[Any],
    name: str,
    interpret: bool,
) -> tuple[jax.Array, jax.Array]:
    """Write the outputs and the last state of each sequence that has tokens.

    `body` gets a `Block`, and refs to `inputs` and to `scratch`.
    """
    heads, parts = states.shape[1], states.shape[2] // ROWS
    workers = min(max(MULTIPROCESSORS // (heads * parts), 1), len(packing[0]))

    def overwrite(outs_gmem: tuple[Ref, Ref]) -> None:
        def block(worker: Any, head: Any, part: Any, spans_gmem: Span, *refs: Ref) -> None:
            body(Block(worker, workers, head, part, spans_gmem, *outs_gmem), *refs, interpret)

        launch(
            block,
            name=name,
            grid=(workers, heads, parts),
            warpgroups=2,
            scratch=scratch,
            approx_math=True,
            infer_layouts=False,
            interpret=interpret,
        )(Span(*(column.astype(jnp.int32) for column in packing)), *inputs)

    (states, rows), _ = overwriting(overwrite, (states, y.reshape(len(y), -1)))
    return rows.reshape(y.shape), states
