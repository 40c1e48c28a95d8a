"""Mamba2's scan over prompts, 64 tokens at a time on Hopper's tensor cores.

This is the state-space duality of `jax_infer.ops.mamba2_scan`, in one launch. A thread block has
64 rows of one head's state, and takes each of its sequences' chunks in turn. One of its warpgroups
copies the chunks in and carries the state from each to the next. The other computes their outputs.

x, b and c are bfloat16, which the tensor cores multiply exactly. A float32 factor is split into a
sum of bfloat16 terms, so that it loses no digit that the result could show.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.common.chip import Chip
from pallas_kernels.common.launch import (
    MULTIPROCESSORS,
    THREADS,
    WARPGROUP,
    Ref,
    ceil_div,
    cond,
    launch,
    load,
    overwriting,
    store,
    swizzled,
    when,
)
from pallas_kernels.common.tensor_cores import ROWS, across, down, fold, iota, sum_of_products, tri
from pallas_kernels.common.tile import Tile
from pallas_kernels.recurrent.mamba2_scan import ScanInputs

CHUNK = ROWS
FEWEST_TOKENS = 16  # a shorter sequence is faster one token at a time
_STAGES = 2
_ALIGNMENT = 8  # a copy into swizzled memory has to start at a multiple of this many tokens
# A term holds 8 bits. The state keeps all of float32's 24, and y, which is rounded to 8, has 17.
_STATE_TERMS, _Y_TERMS = 3, 2
_LOWEST_RATE = -1e4  # whose exponential is 0 already, and which unlike -inf can be split


def can_run(tokens: ScanInputs, states: jax.Array, interpret: bool) -> bool:
    are_bfloat16 = all(part.dtype == jnp.bfloat16 for part in (tokens.x, tokens.b, tokens.c))
    fits = states.shape[2] % ROWS == 0 and states.shape[3] in (64, 128)
    return are_bfloat16 and fits and Chip.current().specialises_warps(interpret)


class _Chunk(NamedTuple):
    """What the state's warpgroup hands to the other, in shared memory, and its barriers."""

    x: Ref
    b: Ref
    c: Ref
    dt: Ref
    state_terms: Ref  # of the state before the chunk
    copied: Ref
    ready: Ref
    used: Ref

    @classmethod
    def types(cls, state_size: int) -> Self:
        """With a leading axis of stages."""
        return cls(
            x=_tiles(_STAGES, CHUNK, ROWS),
            b=_tiles(_STAGES, CHUNK, state_size),
            c=_tiles(_STAGES, CHUNK, state_size),
            dt=plgpu.SMEM((_STAGES, THREADS), jnp.float32),
            state_terms=_tiles(_STAGES, _Y_TERMS, ROWS, state_size),
            copied=plgpu.Barrier(num_arrivals=3, num_barriers=_STAGES),
            ready=plgpu.Barrier(num_barriers=_STAGES),
            used=plgpu.Barrier(num_barriers=_STAGES),
        )

    def at(self, number: jax.Array) -> Self:
        return type(self)(*(ref.at[number & (_STAGES - 1)] for ref in self))

    def dt_by_column(self) -> jax.Array:
        return down(load(self.dt.at[:CHUNK], plgpu.Layout.WGMMA.reduce(0)))

    def rates(self, a: jax.Array) -> jax.Array:
        """The logarithm of each column's token's decay.

        The decay between two tokens gets a sum of its own of these, since subtracting two long sums
        would lose small terms that follow large ones.
        """
        return jnp.maximum(self.dt_by_column() * a, _LOWEST_RATE)


class _Sequence(NamedTuple):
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


class _Head(NamedTuple):
    """One thread block's part of each array."""

    x_gmem: Ref
    b_gmem: Ref
    c_gmem: Ref
    y_gmem: Ref
    states_gmem: Ref
    read_dt: Callable[[jax.Array, jax.Array], jax.Array]  # for tokens, and 0 where not wanted
    a: jax.Array
    d: jax.Array


def _tiles(*shape: int) -> Ref:
    return swizzled(shape, jnp.dtype(jnp.bfloat16))


def _split(x: jax.Array, count: int) -> list[jax.Array]:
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


def _split_into(terms_smem: Ref, x: jax.Array) -> None:
    for index, term in enumerate(_split(x, terms_smem.shape[0])):
        terms_smem[index] = term


def _transposed(terms_smem: Ref) -> list[Ref]:
    return [terms_smem.at[index].transpose((1, 0)) for index in range(terms_smem.shape[0])]


def _carry_state(
    sequence: _Sequence, done: jax.Array, head: _Head, chunks: _Chunk, x_terms: Ref, interpret: bool
) -> None:
    """The first warpgroup's work on a sequence, after `done` chunks of other sequences.

    `x_terms` is scratch for `x`, scaled by `dt` and by its decay up to the chunk's end.
    """
    threads = Tile(interpret)

    def fetch(index: jax.Array) -> jax.Array:
        """Start copying a chunk, and read its `dt`."""
        chunk, top = chunks.at(done + index), sequence.top(index)
        (low, high), row = sequence.own_rows(index), threads.places()
        dt = head.read_dt(top + row, (row >= low) & (row < high))

        @when(index < sequence.num_chunks)
        def _() -> None:
            when(done + index >= _STAGES)(lambda: plgpu.barrier_wait(chunk.used))
            rows = pl.ds(pl.multiple_of(top, _ALIGNMENT), CHUNK)
            for from_gmem, to_smem in zip(head[:3], chunk[:3], strict=True):
                plgpu.copy_gmem_to_smem(from_gmem.at[rows], to_smem, chunk.copied)

        return dt

    def advance(index: jax.Array, carry: tuple[jax.Array, jax.Array]) -> Any:
        (h, dt), chunk, (low, high) = carry, chunks.at(done + index), sequence.own_rows(index)
        threads.scatter(chunk.dt, threads.places(), dt)
        _split_into(chunk.state_terms, h)
        plgpu.barrier_wait(chunk.copied)

        @when(high - low < CHUNK)
        def _() -> None:
            # Another sequence may have a NaN here, and 0 * NaN is NaN.
            for ref in (chunk.x, chunk.b):
                row = iota(ref.shape, 0)
                ref[...] = jnp.where((row >= low) & (row < high), ref[...], 0)

        plgpu.commit_smem()
        plgpu.barrier_arrive(chunk.ready)

        rates, dt = chunk.rates(head.a), load(chunk.dt.at[:CHUNK], plgpu.Layout.WGMMA.reduce(1))
        to_end, whole = _decay(jnp.where(tri(CHUNK), 0.0, rates)), _decay(rates)
        _split_into(x_terms, chunk.x[...].astype(jnp.float32) * across(dt * to_end, ROWS))
        plgpu.commit_smem()
        added, next_dt = sum_of_products(
            [(term, chunk.b) for term in _transposed(x_terms)],
            meanwhile=lambda: fetch(index + 1),
            interpret=interpret,
        )
        return h * across(whole, h.shape[1]) + added, next_dt

    state_gmem = head.states_gmem.at[sequence.slot]
    h, dt = load(state_gmem, plgpu.Layout.WGMMA).astype(jnp.float32), fetch(jnp.int32(0))
    h = jnp.where(jnp.full(h.shape, sequence.resume) != 0, h, 0.0)
    h, _ = lax.fori_loop(jnp.int32(0), sequence.num_chunks, advance, (h, dt))
    store(state_gmem, h.astype(state_gmem.dtype))


def _decay(rates: jax.Array) -> jax.Array:
    return jnp.exp(fold(jnp.add, rates).sum(axis=1))


def _outputs(chunk: _Chunk, head: _Head, later_smem: Ref, interpret: bool) -> jax.Array:
    """`later_smem` is 1 where the row's token comes after the column's, and otherwise 0."""
    total, is_seen = functools.partial(sum_of_products, interpret=interpret), tri(CHUNK)
    so_far = jnp.where(is_seen, chunk.rates(head.a), 0.0)
    between, from_start = total(
        [(term, later_smem) for term in _split(so_far, _STATE_TERMS)],
        meanwhile=lambda: _decay(so_far),
    )
    scores, decays = total(
        [(chunk.c, chunk.b.transpose((1, 0)))],
        meanwhile=lambda: jnp.exp(between) * chunk.dt_by_column(),
    )
    y, weights = total(
        [(chunk.c, term) for term in _transposed(chunk.state_terms)],
        meanwhile=lambda: _split(jnp.where(is_seen, scores * decays, 0.0), _Y_TERMS),
    )
    y = y * across(from_start, ROWS) + head.d * chunk.x[...].astype(jnp.float32)
    return total([(term, chunk.x) for term in weights], start=y)


def _body(
    outs_gmem: tuple[Ref, Ref],
    worker: jax.Array,
    index: jax.Array,
    part: jax.Array,
    tokens_gmem: ScanInputs,
    a_gmem: Ref,
    d_gmem: Ref,
    packing_gmem: _Sequence,
    chunks: _Chunk,
    x_terms: Ref,
    later_smem: Ref,
    y_smem: Ref,
    *,
    workers: int,
    interpret: bool,
) -> None:
    """A thread block takes every `workers`-th sequence, for one part of one head."""
    (states_gmem, y_gmem), (x_gmem, dt_gmem, b_gmem, c_gmem) = outs_gmem, tokens_gmem
    _, heads, head_dim, state_size = states_gmem.shape
    group = lax.div(index, jnp.int32(heads * state_size // b_gmem.shape[1]))
    own, shared = pl.ds(index * head_dim + part * ROWS, ROWS), pl.ds(group * state_size, state_size)
    head = _Head(
        x_gmem.at[:, own],
        b_gmem.at[:, shared],
        c_gmem.at[:, shared],
        y_gmem.at[:, own],
        states_gmem.at[:, index, pl.ds(part * ROWS, ROWS)],
        lambda token, wanted: Tile(interpret).gather(
            dt_gmem, token * heads + index, 0, where=wanted
        ),
        jnp.maximum(a_gmem[index], jnp.finfo(jnp.float32).min),  # or a dt of 0 would give NaN
        d_gmem[index],
    )

    def for_each_sequence(work: Callable[[_Sequence, jax.Array], None]) -> jax.Array:
        def visit(number: jax.Array, done: jax.Array) -> jax.Array:
            place = worker + number * workers

            def scan() -> jax.Array:
                work(sequence := _Sequence(*(column[place] for column in packing_gmem)), done)
                return done + sequence.num_chunks

            return cond(packing_gmem.length[place] > 0, scan, lambda: done)

        count = ceil_div(packing_gmem.length.shape[0] - worker, workers)
        return lax.fori_loop(jnp.int32(0), count, visit, jnp.int32(0))

    def write_outputs(sequence: _Sequence, done: jax.Array) -> None:
        @pl.loop(0, sequence.num_chunks)
        def _(index: jax.Array) -> None:
            plgpu.barrier_wait((chunk := chunks.at(done + index)).ready)
            y = _outputs(chunk, head, later_smem, interpret)
            plgpu.commit_smem()
            plgpu.barrier_arrive(chunk.used)
            _write_rows(y, *sequence.own_rows(index), y_smem, head.y_gmem, sequence.top(index))

    def first_warpgroup() -> None:
        done = for_each_sequence(
            lambda sequence, done: _carry_state(sequence, done, head, chunks, x_terms, interpret)
        )
        last = pl.loop(0, jnp.minimum(done, _STAGES))
        last(lambda stage: plgpu.barrier_wait(chunks.used.at[stage]))

    def second_warpgroup() -> None:
        later_smem[...] = tri(CHUNK, -1).astype(jnp.float32).astype(jnp.bfloat16)
        plgpu.commit_smem()
        for_each_sequence(write_outputs)
        plgpu.wait_smem_to_gmem(0)

    cond(lax.axis_index(WARPGROUP) == 0, first_warpgroup, second_warpgroup)


def _write_rows(
    y: jax.Array, low: jax.Array, high: jax.Array, y_smem: Ref, y_gmem: Ref, top: jax.Array
) -> None:
    """`y_gmem[top + low : top + high] = y[low:high]`."""

    def copy(row: Any, count: int) -> None:
        plgpu.copy_smem_to_gmem(y_smem.at[pl.ds(row, count)], y_gmem.at[pl.ds(top + row, count)])

    plgpu.wait_smem_to_gmem(0, wait_read_only=True)
    store(y_smem, y.astype(y_smem.dtype))
    plgpu.commit_smem()
    cond(
        high - low < CHUNK,
        lambda: pl.loop(low, high)(lambda row: copy(row, 1)),
        lambda: copy(0, CHUNK),
    )


def chunked_scan(
    tokens: ScanInputs,
    a: jax.Array,
    d: jax.Array,
    y: jax.Array,
    states: jax.Array,
    packing: Sequence[Any],
    *,
    interpret: bool,
) -> tuple[jax.Array, jax.Array]:
    """Write the outputs and the last state of each sequence that has tokens."""
    _, heads, head_dim, state_size = states.shape
    # A GPU's copy may run past the end of an array, and the interpreter's may not.
    padding = (0, -len(y) % _ALIGNMENT + CHUNK * interpret), (0, 0)
    x, b, c = (jnp.pad(z.reshape(len(y), -1), padding) for z in (tokens.x, tokens.b, tokens.c))
    sequences = _Sequence(*(column.astype(jnp.int32) for column in packing))
    parts = head_dim // ROWS
    workers = min(max(MULTIPROCESSORS // (heads * parts), 1), len(packing[0]))

    def overwrite(outs_gmem: tuple[Ref, Ref]) -> None:
        launch(
            functools.partial(_body, outs_gmem, workers=workers, interpret=interpret),
            name="chunked_scan",
            grid=(workers, heads, parts),
            warpgroups=2,
            scratch=[
                _Chunk.types(state_size),
                _tiles(_STATE_TERMS, CHUNK, ROWS),
                _tiles(CHUNK, CHUNK),
                plgpu.SMEM((CHUNK, ROWS), jnp.bfloat16),
            ],
            approx_math=True,
            infer_layouts=False,
            interpret=interpret,
        )(ScanInputs(x, tokens.dt.astype(jnp.float32).ravel(), b, c), a, d, sequences)

    (states, rows), _ = overwriting(overwrite, (states, y.reshape(len(y), -1)))
    return rows.reshape(y.shape), states
