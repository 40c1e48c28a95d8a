"""The outputs of Mamba2's convolution over a packed run.

A thread block takes 128 channels of 64 tokens, and each of its warps slides along 16 of those.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.common.launch import THREADS, Layout, Ref, cond, launch, store
from pallas_kernels.common.tile import Tile

_WARPS, _STEPS = 4, 16
_TOKENS, _CHANNELS = _WARPS * _STEPS, THREADS
_RUN = 4  # channels that a thread has
MOST_TAPS = 8
_MOST_ENTRIES = 2**30  # so that indices fit in int32, also just past the end


def limit(tokens: int, width: int, *channels: int) -> str | None:
    """`channels` are the widths of the parts of the input, which lie side by side.

    `tokens` counts the rows of the input or of the sequences' states, whichever are more.
    """
    if tokens * sum(channels) > _MOST_ENTRIES:
        return f"it takes up to {_MOST_ENTRIES} inputs and states, not {tokens * sum(channels)}"
    if width > MOST_TAPS or any(count % _RUN for count in channels):
        return (
            f"it takes up to {MOST_TAPS} taps and channels that divide by {_RUN}, "
            f"not {width} and {', '.join(map(str, channels))}"
        )
    return None


class ConvInputs(NamedTuple):
    x: jax.Array  # [tokens, columns], of which the channels are some
    earlier: jax.Array  # [sequences, memory, channels]: the inputs before each sequence
    weight: jax.Array  # [width, channels]
    bias: jax.Array  # [channels]
    owners: jax.Array  # each token's sequence
    offsets: jax.Array  # and its index in that, or -1 for padding


@dataclasses.dataclass(frozen=True)
class _WarpRows(Tile):
    """A row for each warp."""

    @property
    def layout(self) -> Layout:
        tiling = plgpu.Tiling(((_WARPS, _CHANNELS), (_RUN,)))
        return plgpu.Layout.TILED(tiling, (-3,), (-2,), -1)


def causal_conv(
    inputs: ConvInputs, *, first_column: int, wanted: range, silu: bool, interpret: bool
) -> jax.Array:
    """The `wanted` channels' outputs. Channel 0 is `first_column` of `x`."""
    (tokens, columns), (width, channels) = inputs.x.shape, inputs.weight.shape
    grid = pl.cdiv(tokens, _TOKENS), pl.cdiv(len(wanted), _CHANNELS)
    tile = _WarpRows(interpret, _WARPS)
    read = functools.partial(tile.gather, fill=0, runs="aligned")

    def body(down: jax.Array, across: jax.Array, gmem: ConvInputs, y_gmem: Ref) -> None:
        top, left = down * _TOKENS, across * _CHANNELS
        channel = wanted.start + left + tile.column()
        taps = [read(gmem.weight, i * channels + channel).astype(jnp.float32) for i in range(width)]
        bias = read(gmem.bias, channel).astype(jnp.float32)

        first = top + tile.row() * _STEPS

        def input_at(token: jax.Array) -> jax.Array:
            return read(gmem.x, token * columns + first_column + channel)

        def output(window: list[jax.Array]) -> jax.Array:
            y = sum(
                (tap * x.astype(jnp.float32) for tap, x in zip(taps, window, strict=True)), bias
            )
            return y / (1 + jnp.exp(-y)) if silu else y

        def write(step: Any, y: jax.Array) -> None:
            place = pl.ds(down * _WARPS, _WARPS), step, pl.ds(left, _CHANNELS)
            store(y_gmem.at[place], y.astype(y_gmem.dtype))

        def within_one_sequence() -> None:
            xs = [input_at(first + step) for step in range(1 - width, _STEPS)]
            for step in range(_STEPS):
                write(step, output(xs[step : step + width]))

        def in_general(step: jax.Array) -> None:
            token = first + step
            owner, offset = (tile.gather(r, token, -1, runs="equal") for r in gmem[-2:])

            def seen(shift: int) -> jax.Array:
                before = ((owner + 1) * (width - 1) + offset + shift) * channels + channel
                is_own = offset + shift >= 0
                earlier = read(gmem.earlier, jnp.where(is_own, tile.full(-_RUN), before))
                return jnp.where(is_own, input_at(token + shift).astype(jnp.float32), earlier)

            y = output([seen(shift) for shift in range(1 - width, 1)])
            write(step, jnp.where(offset >= 0, y, 0.0))

        # Offsets start again in each sequence, so these two are so far apart only within one.
        start, end = gmem.offsets[top], gmem.offsets[jnp.minimum(top + _TOKENS, tokens) - 1]
        is_inside = (start >= width - 1) & (end - start == _TOKENS - 1)
        cond(is_inside, within_one_sequence, lambda: pl.loop(0, _STEPS)(in_general))

    flat = inputs._replace(earlier=jnp.pad(inputs.earlier.ravel(), (0, _RUN * (width == 1))))
    y = launch(
        body,
        name="causal_conv",
        grid=grid,
        out_type=jax.ShapeDtypeStruct(
            (grid[0] * _WARPS, _STEPS, grid[1] * _CHANNELS), inputs.x.dtype
        ),
        approx_math=True,
        infer_layouts=False,
        barriers=False,
        interpret=interpret,
    )(jax.tree.map(jnp.ravel, flat))
    return lax.collapse(y, 0, 2)[:tokens, : len(wanted)]
