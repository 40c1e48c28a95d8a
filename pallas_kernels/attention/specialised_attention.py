"""`ragged_paged_attention` on Hopper, with specialised warps as in FlashAttention 3.

One warpgroup copies queries and pages into shared memory. Two others attend, with 64 queries each,
and do a step's softmax while the tensor cores multiply the values of the step before. A thread
block is persistent: it works through many tiles, and loads the next while it finishes the last.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.attention.pages import (
    LARGEST_SMALL_HEAD,
    PAGE,
    PagedKV,
    Softmax,
    capped,
    causal,
    clear_unfilled,
    flat,
)
from pallas_kernels.attention.ragged_paged_attention import RaggedBatch, first_and_stop
from pallas_kernels.attention.spec import AttentionSpec
from pallas_kernels.common.launch import (
    MULTIPROCESSORS,
    WARPGROUP,
    Ref,
    ceil_div,
    cond,
    launch,
    load,
    quotient_and_remainder,
    store,
    swizzled,
    when,
)
from pallas_kernels.common.tensor_cores import ROWS, across, full, iota, sum_of_products

_ATTENDERS = 2  # warpgroups
_QUERIES = _ATTENDERS * ROWS  # in a tile
_STAGES = 2
_STAGE_ENTRIES = 128 * 128  # of a step's keys. So larger heads take fewer of them at a time.
_MOST_COLUMNS = 256  # of the result, in registers. A larger head takes a tile for each part.
_FEW_REGISTERS, _MANY_REGISTERS = 24, 240


def _span(head_dim: int) -> int:
    """How many keys a step has."""
    return min(_STAGE_ENTRIES // head_dim, 2 * PAGE)


class _Queue(NamedTuple):
    """Buffers that the copier fills in turn, and that both attenders read."""

    tiles: Ref
    filled: Ref
    emptied: Ref

    @classmethod
    def types(
        cls, shape: tuple[int, int, int], dtype: jnp.dtype, *, copies: int = 1, depth: int = 64
    ) -> Self:
        return cls(
            swizzled(shape, dtype, depth),
            plgpu.Barrier(num_arrivals=copies, num_barriers=shape[0]),
            plgpu.Barrier(num_arrivals=_ATTENDERS, num_barriers=shape[0]),
        )

    @property
    def stages(self) -> int:
        return int(self.tiles.shape[0])

    def put(self, number: jax.Array, parts_gmem: list[Ref]) -> None:
        stage = self._stage(number)
        when(number >= self.stages)(lambda: plgpu.barrier_wait(self.emptied.at[stage]))
        for index, part_gmem in enumerate(parts_gmem):
            rows = pl.ds(index * part_gmem.shape[0], part_gmem.shape[0])
            plgpu.copy_gmem_to_smem(part_gmem, self.tiles.at[stage, rows], self.filled.at[stage])

    def drain(self, count: jax.Array) -> None:
        """Wait until the last of `count` buffers has been read."""
        used = pl.loop(0, jnp.minimum(count, self.stages))
        used(lambda stage: plgpu.barrier_wait(self.emptied.at[stage]))

    def wait(self, number: jax.Array) -> None:
        plgpu.barrier_wait(self.filled.at[self._stage(number)])

    def tile(self, number: jax.Array) -> Ref:
        return self.tiles.at[self._stage(number)]

    def release(self, number: jax.Array) -> None:
        plgpu.barrier_arrive(self.emptied.at[self._stage(number)])

    def _stage(self, number: jax.Array) -> jax.Array:
        return lax.rem(number, jnp.int32(self.stages))


class _Scratch(NamedTuple):
    q: _Queue
    k: _Queue
    v: _Queue
    out: Ref | None  # large heads leave no room for it
    cleared: Ref  # a barrier


class _Visit(NamedTuple):
    """One sequence's queries in a tile. Its steps go from its last keys to its first."""

    start: jax.Array  # rows of the tile
    end: jax.Array
    position: jax.Array  # that the tile's first row has in the sequence, or would have
    kv_pages: PagedKV
    is_first: jax.Array  # in its tile
    span: int

    @property
    def steps(self) -> jax.Array:
        return _steps(self.position, self.end, self.kv_pages.length, self.span)


def _steps(position: jax.Array, end: jax.Array, length: jax.Array, span: int) -> jax.Array:
    seen = jnp.minimum(position + jnp.minimum(end, _QUERIES), length)
    return ceil_div(jnp.maximum(seen, 1), span)


class _Schedule(NamedTuple):
    """The tiles, from the one with the most steps down, and the sequences that each visits."""

    tiles: jax.Array
    first: jax.Array
    stop: jax.Array

    @classmethod
    def of(cls, sequences: RaggedBatch, count: int, span: int, window: int | None) -> Self:
        tiles = jnp.arange(count, dtype=jnp.int32)
        end = (sequences.start + sequences.queries)[None] - tiles[:, None] * _QUERIES
        steps = _steps(sequences.length[None] - end, end, sequences.length[None], span)
        if window:
            steps = jnp.minimum(steps, window // span + 2)
        is_visited = sequences.in_tiles(count, _QUERIES)
        cost = jnp.where(is_visited, steps + 1, 0).sum(axis=1, dtype=jnp.int32)
        return cls(*lax.sort((-cost, tiles, *first_and_stop(is_visited)), num_keys=2)[1:])


class _Tile(NamedTuple):
    top: jax.Array  # the index of its first query
    head: jax.Array
    column: jax.Array  # of the head's values, where its part starts
    first: jax.Array
    stop: jax.Array


class _Work(NamedTuple):
    """What a thread block has to do: tiles of queries, each for one part of one head."""

    block: jax.Array
    blocks: int
    heads: int
    kv_heads: int
    spec: AttentionSpec
    sequences: RaggedBatch
    schedule: _Schedule
    pages_gmem: Ref
    sinks_gmem: Ref | None

    @property
    def head_dim(self) -> int:
        return int(self.pages_gmem.shape[-1])

    @property
    def parts(self) -> int:
        return -(-self.head_dim // _MOST_COLUMNS)

    @property
    def num_tiles(self) -> jax.Array:
        rounds, rest = divmod(self.schedule.tiles.shape[0] * self.heads * self.parts, self.blocks)
        return rounds + jnp.where(self._place(rounds) < rest, jnp.int32(1), 0)

    def tile(self, number: jax.Array) -> _Tile:
        item, heads = number * self.blocks + self._place(number), jnp.int32(self.heads)
        item, part = quotient_and_remainder(item, self.parts)
        tile, first, stop = (column[lax.div(item, heads)] for column in self.schedule)
        return _Tile(tile * _QUERIES, lax.rem(item, heads), part * _MOST_COLUMNS, first, stop)

    def for_each_visit(self, tile: _Tile, done: jax.Array, work: Callable[..., None]) -> jax.Array:
        """`work` gets a visit and the number of steps before it. Returns that after the last."""
        sequences = self.sequences
        kv_head = lax.div(tile.head, jnp.int32(self.heads // self.kv_heads))

        def visit(sequence: jax.Array, done: jax.Array) -> jax.Array:
            start, length = sequences.start[sequence] - tile.top, sequences.length[sequence]
            end, table_gmem = start + sequences.queries[sequence], sequences.page_table.at[sequence]
            kv_pages = PagedKV(self.pages_gmem, table_gmem, kv_head, self.kv_heads, length)
            kv_pages = kv_pages.in_window(end - jnp.maximum(start, 0), self.spec)
            is_first, span = sequence == tile.first, _span(self.head_dim)
            own = _Visit(start, end, kv_pages.length - end, kv_pages, is_first, span)
            when(end > start)(lambda: work(own, done))
            return done + jnp.where(end > start, own.steps, 0)

        return lax.fori_loop(tile.first, tile.stop, visit, done)

    def _place(self, number: Any) -> jax.Array:
        """Every other round is dealt backwards, which evens out the blocks' loads."""
        return jnp.where(number & 1 == 0, self.block, self.blocks - 1 - self.block)


def _copy(work: _Work, q_gmem: Ref, smem: _Scratch) -> None:
    head_dim, (_, span, columns) = work.head_dim, smem.v.tiles.shape
    rows = min(span, PAGE)  # in one copy

    def copy_pages(tile: _Tile, visit: _Visit, done: jax.Array) -> None:
        @pl.loop(0, visit.steps)
        def _(step: jax.Array) -> None:
            key = (visit.steps - 1 - step) * span
            page, row = lax.div(key, jnp.int32(PAGE)), key & (PAGE - 1) if span < PAGE else 0
            pages = [visit.kv_pages.page(page + i) for i in range(span // rows)]
            values = pl.ds(PAGE + row, rows), pl.ds(tile.column if work.parts > 1 else 0, columns)
            smem.k.put(done + step, [page_gmem.at[pl.ds(row, rows)] for page_gmem in pages])
            smem.v.put(done + step, [page_gmem.at[values] for page_gmem in pages])

    def copy_tile(number: jax.Array, done: jax.Array) -> jax.Array:
        tile = work.tile(number)
        place = pl.ds(tile.top, _QUERIES), pl.ds(tile.head * head_dim, head_dim)
        smem.q.put(number, [q_gmem.at[place]])
        return work.for_each_visit(tile, done, functools.partial(copy_pages, tile))

    steps = lax.fori_loop(jnp.int32(0), work.num_tiles, copy_tile, jnp.int32(0))
    for queue, count in ((smem.q, work.num_tiles), (smem.k, steps), (smem.v, steps)):
        queue.drain(count)


def _attend(
    visit: _Visit,
    done: jax.Array,
    q_smem: Ref,
    smem: _Scratch,
    spec: AttentionSpec,
    interpret: bool,
) -> Softmax:
    """Each step multiplies its own keys and the last step's values, and then does its softmax."""
    (_, span, columns), steps, scale = (
        smem.v.tiles.shape,
        visit.steps,
        spec.scale * math.log2(math.e),
    )
    position = visit.position + lax.axis_index(WARPGROUP) * ROWS

    def with_scores(step: jax.Array, work: Callable[[Ref], Any]) -> Any:
        """Start a step's product with its keys, and give `work` the accumulator."""

        def multiply(scores: Ref) -> Any:
            smem.k.wait(done + step)
            plgpu.wgmma(scores, q_smem, smem.k.tile(done + step).transpose((1, 0)))
            return work(scores)

        return pl.run_scoped(multiply, plgpu.ACC((ROWS, span), jnp.float32))

    def weigh(step: jax.Array, scores: Ref, old: Softmax, *, masked: bool, later: int) -> Any:
        """`later` products were started after that of the scores, and may go on."""
        x = plgpu.wgmma_accumulator_load(scores, wait_n=0 if interpret else later)
        smem.k.release(done + step)
        x = capped(x, spec)
        if masked:
            x = causal(x, position - (steps - 1 - step) * span, spec)
        new, decay, weights = old.weigh(x, scale)
        weighed = lax.optimization_barrier((new.peak, new.masses, decay, weights))
        # The compiler would wait for those products before the softmax, but cannot move that wait
        # above this one.
        smem.v.wait(done + step)
        return weighed

    def add_values(step: jax.Array, out: jax.Array, weights: jax.Array, **options: Any) -> Any:
        factors = weights, smem.v.tile(done + step)
        result = sum_of_products([factors], start=out, interpret=interpret, **options)
        smem.v.release(done + step)
        return result

    def advance(step: jax.Array, carry: tuple[Softmax, jax.Array], *, masked: bool) -> Any:
        old, weights = carry

        def work(scores: Ref) -> Any:
            softmax = functools.partial(weigh, step, scores, old, masked=masked, later=1)
            return add_values(step - 1, old.out, weights, meanwhile=softmax)

        out, (peak, masses, decay, weights) = with_scores(step, work)
        return Softmax(out * across(decay, columns), peak, masses), weights.astype(q_smem.dtype)

    empty, zero = Softmax.empty(columns), jnp.int32(0)
    peak, masses, _, weights = with_scores(
        zero, lambda scores: weigh(zero, scores, empty, masked=True, later=0)
    )
    _clear_values(visit.kv_pages.length - (steps - 1) * span, smem.v.tile(done), smem.cleared)
    carry = Softmax(empty.out, peak, masses), weights.astype(q_smem.dtype)
    with_mask, without_mask = (functools.partial(advance, masked=m) for m in (True, False))
    if spec.sliding_window:
        last, weights = lax.fori_loop(zero + 1, steps, with_mask, carry)
    else:
        seen_by_all = lax.div(jnp.maximum(position + 1, 0), jnp.int32(span))  # steps
        edge = jnp.maximum(steps - seen_by_all, 1)  # the first step that needs no mask
        carry = lax.fori_loop(zero + 1, edge, with_mask, carry)
        last, weights = lax.fori_loop(edge, steps, without_mask, carry)
    return last._replace(out=add_values(steps - 1, last.out, weights))


def _clear_values(tokens: jax.Array, values_smem: Ref, cleared: Ref) -> None:
    """Each attender clears half of a step's values, and waits for the other."""

    @when(tokens < values_smem.shape[0])
    def _() -> None:
        top = lax.axis_index(WARPGROUP) * (rows := values_smem.shape[0] // _ATTENDERS)
        clear_unfilled(values_smem.at[pl.ds(top, rows)], tokens - top)
        plgpu.barrier_arrive(cleared)
        plgpu.barrier_wait(cleared)


def _attend_all(work: _Work, out_gmem: Ref, smem: _Scratch, interpret: bool) -> None:
    member, shape = lax.axis_index(WARPGROUP), (ROWS, smem.v.tiles.shape[-1])

    def attend_tile(number: jax.Array, done: jax.Array) -> jax.Array:
        tile, q_smem = work.tile(number), smem.q.tile(number).at[pl.ds(member * ROWS, ROWS)]
        columns = pl.ds(tile.head * work.head_dim + tile.column, shape[1])
        own_gmem = out_gmem.at[pl.ds(tile.top + member * ROWS, ROWS), columns]
        out = own_gmem if smem.out is None else smem.out.at[member]
        smem.q.wait(number)

        def write(x: jax.Array) -> None:
            if smem.out is None:
                return store(out, x.astype(out.dtype))
            plgpu.wait_smem_to_gmem(0, wait_read_only=True)
            out[...] = x.astype(out.dtype)

        def merge(is_own: jax.Array, result: jax.Array) -> None:
            write(jnp.where(is_own, result.astype(out.dtype), load(out, plgpu.Layout.WGMMA)))

        def attend(visit: _Visit, done: jax.Array) -> None:
            softmax = _attend(visit, done, q_smem, smem, work.spec, interpret)
            sink = None if work.sinks_gmem is None else work.sinks_gmem[tile.head]
            result = softmax.with_sinks(sink).result()
            row = iota(shape, 0) + member * ROWS
            is_own = (row >= visit.start) & (row < visit.end)
            cond(
                visit.is_first,
                lambda: write(jnp.where(is_own, result, 0.0)),
                lambda: merge(is_own, result),
            )

        when(tile.first >= tile.stop)(lambda: write(full(shape, 0.0)))
        done = work.for_each_visit(tile, done, attend)
        smem.q.release(number)
        if smem.out is not None:
            plgpu.commit_smem()
            plgpu.copy_smem_to_gmem(out, own_gmem)
        return done

    lax.fori_loop(jnp.int32(0), work.num_tiles, attend_tile, jnp.int32(0))
    plgpu.wait_smem_to_gmem(0)


def specialised_attention(
    q: jax.Array,
    sequences: RaggedBatch,
    pages: jax.Array,
    sinks: jax.Array | None,
    *,
    spec: AttentionSpec,
    interpret: bool,
) -> jax.Array:
    """`q` is `[tokens, kv_heads, group, head_dim]`. A token of no sequence gives zeros."""
    tokens, kv_heads, group, head_dim = q.shape
    rows = jnp.pad(q.reshape(tokens, -1), ((0, -tokens % _QUERIES), (0, 0)))
    tiles, heads = len(rows) // _QUERIES, kv_heads * group
    span, columns = _span(head_dim), min(head_dim, _MOST_COLUMNS)
    blocks = min(tiles * heads * head_dim // columns, MULTIPROCESSORS)

    def body(block: jax.Array, q_gmem: Ref, inputs: Any, out_gmem: Ref, smem: _Scratch) -> None:
        work = _Work(block, blocks, heads, kv_heads, spec, *inputs)

        @when(lax.axis_index(WARPGROUP) == _ATTENDERS)
        def _() -> None:
            plgpu.set_max_registers(_FEW_REGISTERS, action="decrease")
            _copy(work, q_gmem, smem)

        @when(lax.axis_index(WARPGROUP) < _ATTENDERS)
        def _() -> None:
            plgpu.set_max_registers(_MANY_REGISTERS, action="increase")
            _attend_all(work, out_gmem, smem, interpret)

    is_small, copies = head_dim <= LARGEST_SMALL_HEAD, -(-span // PAGE)
    scratch = _Scratch(
        q=_Queue.types((_STAGES if is_small else 1, _QUERIES, head_dim), q.dtype),
        k=_Queue.types((_STAGES, span, head_dim), q.dtype, copies=copies),
        v=_Queue.types((_STAGES, span, columns), q.dtype, copies=copies, depth=min(span, 64)),
        out=swizzled((_ATTENDERS, ROWS, head_dim), q.dtype) if is_small else None,
        cleared=plgpu.Barrier(num_arrivals=_ATTENDERS),
    )
    schedule = _Schedule.of(sequences, tiles, span, spec.sliding_window)
    out = launch(
        body,
        name="ragged_paged_attention",
        grid=(blocks,),
        warpgroups=_ATTENDERS + 1,
        out_type=jax.ShapeDtypeStruct(rows.shape, q.dtype),
        scratch=[scratch],
        approx_math=True,
        infer_layouts=False,
        barriers=False,
        interpret=interpret,
    )(rows, (sequences, schedule, flat(pages), None if sinks is None else sinks.ravel()))
    return out[:tokens].reshape(q.shape)
