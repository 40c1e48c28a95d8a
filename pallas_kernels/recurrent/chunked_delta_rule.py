"""The gated delta rule over prompts, 64 tokens at a time on Hopper's tensor cores.

What each token adds to the state, its delta, depends linearly on the chunk's earlier deltas. The
first warpgroup inverts that triangular system, which needs no state. The second then carries the
state from each chunk to the next, and computes the outputs.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.common.launch import THREADS, WARPGROUP, Ref, load, store, when
from pallas_kernels.common.tensor_cores import (
    ROWS,
    Factors,
    across,
    down,
    iota,
    store_transposed,
    sum_of_products,
    tri,
)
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
    terms_of,
    tiles,
    transposed,
)
from pallas_kernels.recurrent.gated_delta_rule import DeltaInputs

_TERMS = 2  # so a factor has 17 bits, where q, k, v and the outputs have 8
_BY_ROW, _BY_COLUMN = (plgpu.Layout.WGMMA.reduce(axis) for axis in (1, 0))


class _Chunk(NamedTuple):
    """What the first warpgroup hands to the second, in shared memory."""

    v: Ref
    q: Ref
    k: Ref
    solution: Ref  # terms: from what the values lack in the state before the chunk, to the deltas
    readout: Ref  # terms: from the deltas to the outputs
    from_start: Ref  # how much of the state before the chunk is left at each token
    to_end: Ref  # and of each token's delta at the chunk's end
    barriers: Barriers

    @classmethod
    def types(cls, key_dim: int) -> Self:
        """With a leading axis of stages."""
        values, keys = tiles(STAGES, CHUNK, ROWS), tiles(STAGES, CHUNK, key_dim)
        terms, decays = (
            tiles(STAGES, _TERMS, CHUNK, CHUNK),
            plgpu.SMEM((STAGES, CHUNK), jnp.float32),
        )
        return cls(values, keys, keys, terms, terms, decays, decays, Barriers.types(copies=3))


class _Solver(NamedTuple):
    """The first warpgroup's own scratch."""

    g: Ref
    beta: Ref
    later: Ref
    system: Ref  # terms: how much of each earlier delta a token's delta loses

    @classmethod
    def types(cls) -> Self:
        gates = plgpu.SMEM((THREADS,), jnp.float32)
        return cls(gates, gates, tiles(CHUNK, CHUNK), tiles(_TERMS, CHUNK, CHUNK))


def _times(a: Sequence[Any], b: Sequence[Ref]) -> list[Factors]:
    """The products of two factors' terms, but for the two small ones'."""
    return [(a[0], b[1]), (a[1], b[0]), (a[1], b[1])]


def _inverse(system: jax.Array, system_smem: Ref, own_smem: Ref, interpret: bool) -> jax.Array:
    """Of `1 + system`, which is lower triangular, by blocks on the diagonal that double in size.

    The inverse of `[[A, 0], [C, D]]` has `-inv(D) @ C @ inv(A)` for C. A series of powers would
    take fewer products, but those grow huge where keys are alike, and the sum then cancels.
    """
    total = functools.partial(sum_of_products, interpret=interpret)

    def apart() -> jax.Array:
        """Its highest bit is the size of the largest blocks that part the row from the column."""
        return iota(system.shape, 0) ^ iota(system.shape, 1)

    def double(level: jax.Array, inverse: jax.Array) -> jax.Array:
        split_into(own_smem, inverse)
        plgpu.commit_smem()
        left = total(_times(terms_of(own_smem), terms_of(system_smem)))
        left = jnp.where(apart() >> level == 1, -left, 0.0)
        return total(_times(split(left, _TERMS), terms_of(own_smem)), start=inverse)

    split_into(system_smem, system)
    of_pairs = jnp.where(apart() == 0, 1.0, jnp.where(apart() == 1, -system, 0.0))
    return lax.fori_loop(jnp.int32(1), jnp.int32(CHUNK.bit_length() - 1), double, of_pairs)


def _solve(
    block: Block,
    tokens_gmem: DeltaInputs,
    stages: _Chunk,
    smem: _Solver,
    interpret: bool,
    span: Span,
    done: jax.Array,
) -> None:
    threads, total = Tile(interpret), functools.partial(sum_of_products, interpret=interpret)
    sources = block.own_columns(tokens_gmem.v), *map(block.shared_columns, tokens_gmem[1:3])

    def fetch(index: jax.Array) -> list[jax.Array]:
        """Start copying a chunk, and read its `g` and `beta`."""
        chunk = stage_of(stages, done + index)
        gates = [block.read_scalars(ref, span, index, interpret) for ref in tokens_gmem[3:]]
        chunk.barriers.copy(span, index, done, [*zip(sources, chunk[:3], strict=True)])
        return gates

    def prepare(index: jax.Array, gates: list[jax.Array]) -> list[jax.Array]:
        chunk = stage_of(stages, done + index)
        for ref, gate in zip((smem.g, smem.beta), gates, strict=True):
            threads.scatter(ref, threads.places(), gate)
        rates = jnp.maximum(down(load(smem.g.at[:CHUNK], _BY_COLUMN)), chunks.LOWEST_RATE)
        so_far = jnp.where(tri(CHUNK), rates, 0.0)
        store(chunk.from_start, decay(so_far))
        store(chunk.to_end, decay(jnp.where(tri(CHUNK), 0.0, rates)))
        between = jnp.exp(total([(term, smem.later) for term in split(so_far, 3)]))

        plgpu.barrier_wait(chunk.barriers.copied)
        span.clear_others(index, chunk[:3])
        plgpu.commit_smem()
        keys, beta_smem = chunk.k.transpose((1, 0)), smem.beta.at[:CHUNK]
        system = total([(chunk.k, keys)]) * between * across(load(beta_smem, _BY_ROW), CHUNK)
        system = jnp.where(tri(CHUNK, -1), system, 0.0)
        inverse = _inverse(system, smem.system, chunk.solution, interpret)

        gates = fetch(index + 1)  # only now, since the second warpgroup has had that stage
        split_into(chunk.solution, inverse * down(load(beta_smem, _BY_COLUMN)))
        split_into(chunk.readout, jnp.where(tri(CHUNK), total([(chunk.q, keys)]) * between, 0.0))
        plgpu.commit_smem()
        plgpu.barrier_arrive(chunk.barriers.ready)
        return gates

    lax.fori_loop(jnp.int32(0), span.num_chunks, prepare, fetch(jnp.int32(0)))


def _carry_state(
    block: Block, stages: _Chunk, y_smem: Ref, interpret: bool, span: Span, done: jax.Array
) -> None:
    """Here a tile has a row for each entry of a value, and a column for each token."""
    total = functools.partial(sum_of_products, interpret=interpret)

    def advance(index: jax.Array, h: jax.Array) -> jax.Array:
        terms, chunk = split(h, _TERMS), stage_of(stages, done + index)
        plgpu.barrier_wait(chunk.barriers.ready)

        def recalled(vectors_smem: Ref) -> jax.Array:
            product = total([(term, vectors_smem.transpose((1, 0))) for term in terms])
            return product * down(load(chunk.from_start, _BY_COLUMN))

        known, y, solution = recalled(chunk.k), recalled(chunk.q), transposed(chunk.solution)
        of_values = [(chunk.v.transpose((1, 0)), term) for term in solution]
        deltas = total([*_times(split(-known, _TERMS), solution), *of_values])
        y = total(_times(split(deltas, _TERMS), transposed(chunk.readout)), start=y)
        y_gmem = block.own_columns(block.y_gmem)
        span.write(index, y_smem, y_gmem, lambda: store_transposed(y_smem, y))

        kept = split(deltas * down(load(chunk.to_end, _BY_COLUMN)), _TERMS)
        h = h * chunk.from_start[CHUNK - 1] + total([(term, chunk.k) for term in kept])
        plgpu.commit_smem()
        plgpu.barrier_arrive(chunk.barriers.used)
        return h

    h = lax.fori_loop(jnp.int32(0), span.num_chunks, advance, span.first_state(block.states))
    store(block.states.at[span.slot], h.astype(block.states.dtype))


def _body(
    block: Block,
    tokens_gmem: DeltaInputs,
    stages: _Chunk,
    smem: _Solver,
    y_smem: Ref,
    interpret: bool,
) -> None:
    when(lax.axis_index(WARPGROUP) == 0)(lambda: chunks.write_later(smem.later))
    block.run(
        functools.partial(_solve, block, tokens_gmem, stages, smem, interpret),
        functools.partial(_carry_state, block, stages, y_smem, interpret),
        stages.barriers,
    )


def chunked_delta_rule(
    tokens: DeltaInputs,
    _: Sequence[jax.Array],
    y: jax.Array,
    states: jax.Array,
    packing: Sequence[Any],
    *,
    interpret: bool,
) -> tuple[jax.Array, jax.Array]:
    vectors = (chunks.as_rows(x, interpret) for x in tokens[:3])
    inputs = DeltaInputs(*vectors, *(x.astype(jnp.float32).ravel() for x in tokens[3:]))
    scratch = _Chunk.types(states.shape[3]), _Solver.types(), plgpu.SMEM((CHUNK, ROWS), y.dtype)
    options: dict[str, Any] = {"scratch": scratch, "interpret": interpret}
    return chunks.scan(_body, [inputs], y, states, packing, name="chunked_delta_rule", **options)
