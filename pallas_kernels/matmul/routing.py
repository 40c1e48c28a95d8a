"""Choosing each token's experts, sorting the tokens by expert, and copying them to their rows.

XLA takes over a dozen launches for the first two, which is longer than one token's experts take.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.common.launch import THREADS, Layout, Ref, launch, load, row_layout, store
from pallas_kernels.common.tile import Matrix, Tile

MOST_EXPERTS, MOST_TOP_K = 512, 32
_WARPS = 4
_MOST_ROWS = 16  # of a tile of choices
_DISPATCHED_ROWS = 4  # in a thread block, which loads them all before it stores any
_WIDEST_ROW = 8192  # so that those fit in registers
_TAKEN = jnp.iinfo(jnp.int32).min


def limit(num_experts: int, top_k: int) -> str | None:
    if num_experts > MOST_EXPERTS or top_k > MOST_TOP_K:
        return (
            f"it takes up to {MOST_EXPERTS} experts and {MOST_TOP_K} for a token, "
            f"not {num_experts} and {top_k}"
        )
    return None


def _row_for_each_warp() -> Layout:
    tiling = plgpu.Tiling(((_WARPS, THREADS), (4,)))
    return plgpu.Layout.TILED(tiling, warp_dims=(-3,), lane_dims=(-2,), vector_dim=-1)


def _in_order(x: jax.Array) -> jax.Array:
    """Integers above `_TAKEN` that compare as `lax.top_k` compares these floats, NaN included."""
    bits = lax.bitcast_convert_type(x, jnp.int32)
    return jnp.maximum(jnp.where(bits < 0, bits ^ ~_TAKEN, bits), _TAKEN + 1)


def select_experts(
    logits: jax.Array,
    bias: jax.Array | None,
    *,
    top_k: int,
    scoring: str,
    renormalize: bool,
    interpret: bool,
) -> tuple[jax.Array, jax.Array]:
    """A warp takes a token, and picks its best remaining expert `top_k` times."""
    tokens, experts = logits.shape
    tile = Matrix(interpret, _WARPS, wide=True, in_layout=_row_for_each_warp)

    def by_token(pair: Callable[..., Any], whole: Callable[..., Any], parts: Sequence[Any]) -> Any:
        """Reduce over the experts, which lie in several tiles."""
        return tile.unfold(tile.fold(whole, functools.reduce(pair, parts)))

    def body(block: jax.Array, logits_gmem: Ref, bias_gmem: Ref, *outs_gmem: Ref) -> None:
        token = block * _WARPS + tile.row()
        ids = [tile.column() + first for first in range(0, experts, THREADS)]
        x = [
            tile.gather(logits_gmem, token * experts + i, -jnp.inf, where=i < experts) for i in ids
        ]
        if scoring == "softmax":
            peak = by_token(jnp.maximum, jnp.max, x)
            mass = by_token(jnp.add, jnp.sum, scores := [jnp.exp(part - peak) for part in x])
            scores = [part / mass for part in scores]
        else:
            scores = [1 / (1 + jnp.exp(-part)) for part in x]
        if bias_gmem is not None:
            x = [part + tile.gather(bias_gmem, i, 0) for part, i in zip(scores, ids, strict=True)]
        keys = [jnp.where(i < experts, _in_order(p), _TAKEN) for p, i in zip(x, ids, strict=True)]

        weights, chosen = tile.full(0, jnp.float32), tile.full(0, jnp.int32)
        for place in range(top_k):
            best = by_token(jnp.maximum, jnp.max, keys)
            tied = [jnp.where(key == best, i, experts) for key, i in zip(keys, ids, strict=True)]
            first = by_token(jnp.minimum, jnp.min, tied)
            own = [jnp.where(i == first, p, 0.0) for p, i in zip(scores, ids, strict=True)]
            keys = [jnp.where(i != first, key, _TAKEN) for key, i in zip(keys, ids, strict=True)]
            weights = jnp.where(tile.column() == place, by_token(jnp.add, jnp.sum, own), weights)
            chosen = jnp.where(tile.column() == place, first, chosen)
        if renormalize:
            weights /= jnp.maximum(by_token(jnp.add, jnp.sum, [weights]), 1e-20)
        for ref, values in zip(outs_gmem, (weights, chosen), strict=True):
            tile.scatter(ref, token * top_k + tile.column(), values, where=tile.column() < top_k)

    weights, ids = launch(
        body,
        name="select_experts",
        grid=(pl.cdiv(tokens, _WARPS),),
        out_type=tuple(jax.ShapeDtypeStruct((tokens * top_k,), d) for d in ("float32", "int32")),
        infer_layouts=False,
        detect_races=False,  # the interpreter's scatter rewrites a whole array
        interpret=interpret,
    )(logits.ravel(), bias)
    return weights.reshape(tokens, top_k), ids.reshape(tokens, top_k)


def group_by_expert(
    ids: jax.Array, *, num_experts: int, tiles: int, tile_rows: int, interpret: bool
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Each tile's expert, each row's token, and the row of each of a token's choices.

    A thread block takes one expert. It counts every expert's choices to learn where its own rows
    start, so no block waits for another. One more block takes the choices of no expert.
    """
    (tokens, top_k), threads = ids.shape, Tile(interpret)
    tile = threads.of(min(pl.cdiv(ids.size, THREADS), _MOST_ROWS))
    bins = threads.of(pl.cdiv(num_experts, THREADS))

    def fill(ref: Ref, start: jax.Array, stop: jax.Array, value: Any) -> None:
        @pl.loop(start, stop, step=tile.size)
        def _(first: jax.Array) -> None:
            tile.scatter(ref, first + tile.places(), value, where=first + tile.places() < stop)

    def body(expert: jax.Array, ids_gmem: Ref, *refs: Ref) -> None:
        experts_gmem, tokens_gmem, rows_gmem, counts_smem = refs
        is_expert, rounds = expert < num_experts, pl.cdiv(ids.size, tile.size)

        def read(index: jax.Array) -> tuple[jax.Array, jax.Array]:
            choices = index * tile.size + tile.places()
            own = tile.gather(ids_gmem, choices, -1)
            return choices, jnp.where((own >= 0) & (own < num_experts), own, num_experts)

        bins.clear(counts_smem, 0)
        pl.loop(0, rounds)(lambda index: tile.add(counts_smem, read(index)[1], 1))
        counts = bins.gather(counts_smem, bins.places(), 0)
        filled = lax.div(counts + (tile_rows - 1), bins.full(tile_rows, jnp.int32))
        first, stop = (
            bins.reduce(jnp.sum, jnp.where(bins.places() < end, filled, 0))
            for end in (expert, expert + 1)
        )
        stop = jnp.where(is_expert, stop, tiles)

        def place(index: jax.Array, row: jax.Array) -> jax.Array:
            choices, own = read(index)
            numbers, count = tile.number(is_own := own == expert)
            step = jnp.where(is_expert, jnp.int32(1), 0)
            rows = jnp.where(is_expert, row, tiles * tile_rows) + numbers * step
            tile.scatter(rows_gmem, choices, rows, where=is_own)
            token = lax.div(choices, tile.full(top_k, jnp.int32))
            tile.scatter(tokens_gmem, rows, token, where=is_own)
            return row + count * step

        end = lax.fori_loop(jnp.int32(0), jnp.int32(rounds), place, first * tile_rows)
        fill(tokens_gmem, end, stop * tile_rows, tokens)
        fill(experts_gmem, first, stop, jnp.where(is_expert, expert, -1))

    sizes = tiles, tiles * tile_rows, ids.size
    experts, row_tokens, rows = launch(
        body,
        name="group_by_expert",
        grid=(num_experts + 1,),
        out_type=tuple(jax.ShapeDtypeStruct((size,), jnp.int32) for size in sizes),
        scratch=[plgpu.SMEM((num_experts,), jnp.int32)],
        infer_layouts=False,
        detect_races=False,
        interpret=interpret,
    )(ids.ravel())
    return experts, row_tokens, rows.reshape(ids.shape)


def can_dispatch(width: int, rows: int) -> bool:
    return 0 < width <= _WIDEST_ROW and width % THREADS == 0 and rows % _DISPATCHED_ROWS == 0


def dispatch(x: jax.Array, tokens: jax.Array, *, interpret: bool) -> jax.Array:
    """`x[tokens]`, with zeros for a token past the end. XLA's gather takes twice as long."""
    layout = row_layout(width := x.shape[1], width, x.dtype)

    def body(block: jax.Array, x_gmem: Ref, tokens_gmem: Ref, out_gmem: Ref) -> None:
        places = [block * _DISPATCHED_ROWS + i for i in range(_DISPATCHED_ROWS)]
        own = [tokens_gmem[place] for place in places]
        rows = [load(x_gmem.at[jnp.minimum(token, len(x) - 1)], layout) for token in own]
        for place, token, row in zip(places, own, rows, strict=True):
            store(out_gmem.at[place], jnp.where(jnp.full(width, token) < len(x), row, 0))

    rows: jax.Array = launch(
        body,
        name="dispatch_to_experts",
        grid=(len(tokens) // _DISPATCHED_ROWS,),
        out_type=jax.ShapeDtypeStruct((len(tokens), width), x.dtype),
        infer_layouts=False,
        barriers=False,
        interpret=interpret,
    )(x, tokens)
    return rows
