"""What the RoPE kernels share: one token's heads in registers, and their rotation."""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.common import ptx
from pallas_kernels.common.launch import Layout, Ref, load, store

MAX_HEAD_DIM = 512
WARPS, LANES = 4, 32
# From the number of heads in a tile to the number of threads that share each head.
LANES_PER_HEAD = {16: 8, 8: 16, 4: 8, 1: 8}
WIDEST_LOAD = 8  # entries: 16 bytes of bfloat16


def limit(head_dim: int, rotary_dim: int) -> str | None:
    """Mosaic has no layout for a span of one column, so each half has to be even."""
    if head_dim % 2 or head_dim > MAX_HEAD_DIM or rotary_dim % 4:
        return (
            f"it takes even head sizes up to {MAX_HEAD_DIM} and rotary widths that divide by 4, "
            f"not {head_dim} and {rotary_dim}"
        )
    return None


class Span(NamedTuple):
    """The same columns of each head in a tile. A thread holds `vector` neighbours of them."""

    heads: int
    start: int
    width: int
    vector: int

    @property
    def columns(self) -> slice:
        return slice(self.start, self.start + self.width)

    @property
    def layout(self) -> Layout:
        """With under 8 heads or 8 columns, spare threads repeat the others' work."""
        sharing = LANES_PER_HEAD[self.heads]
        lanes, per_warp = min(self.width // self.vector, sharing), LANES // sharing
        across_warps, within_warp = self.heads == WARPS * per_warp, self.heads > 1
        # The tiled shape ends in (warps, 1, heads of a warp, lanes, vector).
        rows = (self.heads, per_warp) if across_warps else (self.heads,)
        spare = [plgpu.Replicated(sharing // lanes)] * (lanes < sharing)
        return plgpu.Layout.TILED(
            plgpu.Tiling((*((n, lanes * self.vector) for n in rows), (self.vector,))),
            warp_dims=(-5 if across_warps else plgpu.Replicated(WARPS),),
            lane_dims=(-3 if within_warp else plgpu.Replicated(per_warp), *spare, -2),
            vector_dim=-1,
        )

    def shifted(self, by: int) -> Self:
        return self._replace(start=self.start + by)

    def doubled(self) -> Self:
        return self._replace(start=2 * self.start, width=2 * self.width, vector=2 * self.vector)

    def repeat(self, x: jax.Array, axis: int) -> jax.Array:
        """Spread values that lie along one axis over the other."""
        spread = lax.broadcast_in_dim(x, (self.heads, self.width), (axis,))
        return plgpu.layout_cast(spread, self.layout)

    def for_each_head(self, row_gmem: Ref) -> jax.Array:
        row = load(row_gmem.at[self.columns], self.layout.reduce(0))
        return self.repeat(row.astype(jnp.float32), axis=1)


def _spans(heads: int, start: int, stop: int, alignment: int) -> Iterator[Span]:
    """Cut columns into powers of two, such as 40 into 32 and 8, which threads can share evenly."""
    while start < stop:
        width = 1 << (stop - start).bit_length() - 1
        vector = math.gcd(max(width // LANES_PER_HEAD[heads], 1), start, alignment)
        yield Span(heads, start, width, vector)
        start += width


class Heads(NamedTuple):
    """A tile of one token's heads, in float32."""

    rows: slice
    parts: dict[Span, jax.Array]


def write(tiles: Sequence[Heads], out_gmem: Ref) -> None:
    """The compiler cannot move a load above a store, so call this after all the loads."""
    for rows, parts in tiles:
        for span, x in parts.items():
            store(out_gmem.at[rows, span.columns], x.astype(out_gmem.dtype))


class Rotation:
    """Reads the heads of a token so that the same thread holds both entries of a pair."""

    def __init__(
        self,
        cos_sin_gmem: Ref,
        position: jax.Array,
        head_dim: int,
        *,
        interleaved: bool,
        interpret: bool,
    ) -> None:
        positions, rotary_dim = cos_sin_gmem.shape
        self._half, self._head_dim = rotary_dim // 2, head_dim
        self._interleaved, self._interpret = interleaved, interpret
        self._position = position
        row_gmem = cos_sin_gmem.at[jnp.clip(position, 0, positions - 1)]
        validity = jnp.where(position < positions, 1.0, jnp.nan)
        self._look_up = functools.cache(lambda span: span.for_each_head(row_gmem) * validity)

    def read(self, x_gmem: Ref, first: int, count: int) -> list[Heads]:
        """`count` heads from the `first` on. Their `rows` count from there."""
        # A tile of 8 heads has 16 threads a head, so it is used only if every span keeps all 16
        # busy.
        fills = math.gcd(self._half, self._head_dim) % LANES_PER_HEAD[8] == 0
        heads = next(size for size in LANES_PER_HEAD if size <= count and (size != 8 or fills))
        spans = [span for pairs in self._pairs(heads) for span in self._holding(pairs)]
        spans += _spans(
            heads, 2 * self._half, self._head_dim, math.gcd(self._head_dim, WIDEST_LOAD)
        )

        def tile(start: int) -> Heads:
            rows_gmem = x_gmem.at[first + start : first + start + heads]
            parts = {span: load(rows_gmem.at[:, span.columns], span.layout) for span in spans}
            parts = {span: x.astype(jnp.float32) for span, x in parts.items()}
            return Heads(slice(start, start + heads), parts)

        # The last tile overlaps the one before it, rather than run past the heads.
        return [tile(min(start, count - heads)) for start in range(0, count, heads)]

    def rotate(self, tile: Heads) -> Heads:
        parts = dict(tile.parts)
        for pairs in self._pairs(tile.rows.stop - tile.rows.start):
            spans = self._holding(pairs)
            held = [parts[span] for span in spans]
            a, b = self._unzip(pairs, *held) if self._interleaved else held
            cos, sin = self._look_up(pairs), self._look_up(pairs.shifted(self._half))
            padding = jnp.full(a.shape, self._position) < 0
            a, b = (
                jnp.where(padding, a, a * cos - b * sin),
                jnp.where(padding, b, b * cos + a * sin),
            )
            held = [self._zip(pairs, a, b)] if self._interleaved else [a, b]
            parts.update(zip(spans, held, strict=True))
        return tile._replace(parts=parts)

    def _pairs(self, heads: int) -> Iterator[Span]:
        """The pairs of entries to rotate, in the order of their cosines in the cache."""
        alignment = math.gcd(self._head_dim, WIDEST_LOAD) // (2 if self._interleaved else 1)
        return _spans(heads, 0, self._half, math.gcd(self._half, alignment))

    def _holding(self, pairs: Span) -> list[Span]:
        return [pairs.doubled()] if self._interleaved else [pairs, pairs.shifted(self._half)]

    def _unzip(self, pairs: Span, x: jax.Array) -> Sequence[jax.Array]:
        if self._interpret:
            return x[:, ::2], x[:, 1::2]
        inline = plgpu.inline_mgpu(
            arg_types=(pairs.doubled().layout,), return_type=(_type(pairs),) * 2
        )
        return inline(lambda _, x: ptx.unzip(x, pairs.layout.to_mgpu()))(x)

    def _zip(self, pairs: Span, a: jax.Array, b: jax.Array) -> jax.Array:
        if self._interpret:
            return jnp.stack([a, b], axis=2).reshape(len(a), -1)
        whole = pairs.doubled()
        inline = plgpu.inline_mgpu(arg_types=(pairs.layout,) * 2, return_type=_type(whole))
        return inline(lambda _, a, b: ptx.interleave(a, b, whole.layout.to_mgpu()))(a, b)


def _type(span: Span) -> plgpu.ShapeDtypeStruct:
    return plgpu.ShapeDtypeStruct(
        (span.heads, span.width), jnp.dtype("float32"), layout=span.layout
    )
