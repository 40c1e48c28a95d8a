"""Mamba2's scan over prompts, 64 tokens at a time on Hopper's tensor cores.

This is the state-space duality of `jax_infer.ops.mamba2_scan`, in one launch. The first warpgroup
carries the state from each chunk to the next, and the second computes their outputs.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.common.launch import THREADS, WARPGROUP, Ref, load, store, when
from pallas_kernels.common.tensor_cores import ROWS, across, down, sum_of_products, tri
from pallas_kernels.common.tile import Tile
from pallas_kernels.recurrent import chunks
from pallas_kernels.recurrent.chunks import (
    CHUNK,
    STAGES,
    Barriers,
    Block,
    Span,
    decay,
    split,
    split_into,
    stage_of,
    tiles,
    transposed,
)
from pallas_kernels.recurrent.mamba2_scan import ScanInputs

# The state keeps all of float32's 24 bits, and y, which is rounded to 8, has 17.
_STATE_TERMS, _Y_TERMS = 3, 2


class _Chunk(NamedTuple):
    """What the first warpgroup hands to the second, in shared memory."""

    x: Ref
    b: Ref
    c: Ref
    dt: Ref
    state_terms: Ref  # of the state before the chunk
    barriers: Barriers

    @classmethod
    def types(cls, state_size: int) -> Self:
        """With a leading axis of stages."""
        return cls(
            x=tiles(STAGES, CHUNK, ROWS),
            b=tiles(STAGES, CHUNK, state_size),
            c=tiles(STAGES, CHUNK, state_size),
            dt=plgpu.SMEM((STAGES, THREADS), jnp.float32),
            state_terms=tiles(STAGES, _Y_TERMS, ROWS, state_size),
            barriers=Barriers.types(copies=3),
        )

    def dt_by_column(self) -> jax.Array:
        return down(load(self.dt.at[:CHUNK], plgpu.Layout.WGMMA.reduce(0)))

    def rates(self, a: jax.Array) -> jax.Array:
        """The logarithm of each column's token's decay."""
        return jnp.maximum(self.dt_by_column() * a, chunks.LOWEST_RATE)


def _carry_state(
    block: Block,
    tokens_gmem: ScanInputs,
    a: jax.Array,
    stages: _Chunk,
    x_terms: Ref,
    interpret: bool,
    span: Span,
    done: jax.Array,
) -> None:
    """`x_terms` is scratch for `x`, scaled by `dt` and by its decay up to the chunk's end."""
    threads, (x_gmem, dt_gmem, *shared_gmem) = Tile(interpret), tokens_gmem
    sources = block.own_columns(x_gmem), *map(block.shared_columns, shared_gmem)

    def fetch(index: jax.Array) -> jax.Array:
        """Start copying a chunk, and read its `dt`."""
        chunk = stage_of(stages, done + index)
        dt = block.read_scalars(dt_gmem, span, index, interpret)
        chunk.barriers.copy(span, index, done, [*zip(sources, chunk[:3], strict=True)])
        return dt

    def advance(index: jax.Array, carry: tuple[jax.Array, jax.Array]) -> Any:
        (h, dt), chunk = carry, stage_of(stages, done + index)
        threads.scatter(chunk.dt, threads.places(), dt)
        split_into(chunk.state_terms, h)
        plgpu.barrier_wait(chunk.barriers.copied)
        span.clear_others(index, (chunk.x, chunk.b))
        plgpu.commit_smem()
        plgpu.barrier_arrive(chunk.barriers.ready)

        rates, dt = chunk.rates(a), load(chunk.dt.at[:CHUNK], plgpu.Layout.WGMMA.reduce(1))
        to_end, whole = decay(jnp.where(tri(CHUNK), 0.0, rates)), decay(rates)
        split_into(x_terms, chunk.x[...].astype(jnp.float32) * across(dt * to_end, ROWS))
        plgpu.commit_smem()
        added, next_dt = sum_of_products(
            [(term, chunk.b) for term in transposed(x_terms)],
            meanwhile=lambda: fetch(index + 1),
            interpret=interpret,
        )
        return h * across(whole, h.shape[1]) + added, next_dt

    start = span.first_state(block.states), fetch(jnp.int32(0))
    h, _ = lax.fori_loop(jnp.int32(0), span.num_chunks, advance, start)
    store(block.states.at[span.slot], h.astype(block.states.dtype))


def _outputs(
    chunk: _Chunk, a: jax.Array, d: jax.Array, later_smem: Ref, interpret: bool
) -> jax.Array:
    total, is_seen = functools.partial(sum_of_products, interpret=interpret), tri(CHUNK)
    so_far = jnp.where(is_seen, chunk.rates(a), 0.0)
    between, from_start = total(
        [(term, later_smem) for term in split(so_far, _STATE_TERMS)],
        meanwhile=lambda: decay(so_far),
    )
    scores, decays = total(
        [(chunk.c, chunk.b.transpose((1, 0)))],
        meanwhile=lambda: jnp.exp(between) * chunk.dt_by_column(),
    )
    y, weights = total(
        [(chunk.c, term) for term in transposed(chunk.state_terms)],
        meanwhile=lambda: split(jnp.where(is_seen, scores * decays, 0.0), _Y_TERMS),
    )
    y = y * across(from_start, ROWS) + d * chunk.x[...].astype(jnp.float32)
    return total([(term, chunk.x) for term in weights], start=y)


def _body(
    block: Block,
    tokens_gmem: ScanInputs,
    a_gmem: Ref,
    d_gmem: Ref,
    stages: _Chunk,
    x_terms: Ref,
    later_smem: Ref,
    y_smem: Ref,
    interpret: bool,
) -> None:
    a = jnp.maximum(a_gmem[block.head], jnp.finfo(jnp.float32).min)  # or a dt of 0 would give NaN
    d, y_gmem = d_gmem[block.head], block.own_columns(block.y_gmem)

    def write_outputs(span: Span, done: jax.Array) -> None:
        @pl.loop(0, span.num_chunks)
        def _(index: jax.Array) -> None:
            plgpu.barrier_wait((chunk := stage_of(stages, done + index)).barriers.ready)
            y = _outputs(chunk, a, d, later_smem, interpret)
            plgpu.commit_smem()
            plgpu.barrier_arrive(chunk.barriers.used)
            span.write(index, y_smem, y_gmem, lambda: store(y_smem, y.astype(y_smem.dtype)))

    when(lax.axis_index(WARPGROUP) == 1)(lambda: chunks.write_later(later_smem))
    carry = functools.partial(_carry_state, block, tokens_gmem, a, stages, x_terms, interpret)
    block.run(carry, write_outputs, stages.barriers)


def chunked_scan(
    tokens: ScanInputs,
    weights: Sequence[jax.Array],
    y: jax.Array,
    states: jax.Array,
    packing: Sequence[Any],
    *,
    interpret: bool,
) -> tuple[jax.Array, jax.Array]:
    x, b, c = (chunks.as_rows(z, interpret) for z in (tokens.x, tokens.b, tokens.c))
    inputs = ScanInputs(x, tokens.dt.astype(jnp.float32).ravel(), b, c), *weights
    scratch = (
        _Chunk.types(states.shape[3]),
        tiles(_STATE_TERMS, CHUNK, ROWS),
        tiles(CHUNK, CHUNK),
        plgpu.SMEM((CHUNK, ROWS), jnp.bfloat16),
    )
    return chunks.scan(
        _body, inputs, y, states, packing, scratch=scratch, name="chunked_scan", interpret=interpret
    )
