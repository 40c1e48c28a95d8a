"""The repetition penalty from two dense masks. A thread block takes one tile of one row."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from pallas_kernels.common.launch import (
    THREADS,
    Ref,
    launch,
    load,
    overwriting,
    pad_rows,
    row_layout,
    when,
)

TILE = 1024


def penalise(x: jax.Array, penalty: jax.Array) -> jax.Array:
    return jnp.where(x > 0, x / penalty, x * penalty)


def _body(
    row: jax.Array,
    index: jax.Array,
    logits_gmem: Ref,
    prompt_gmem: Ref,
    output_gmem: Ref,
    penalties_gmem: Ref,
    out_gmem: Ref,
    *,
    tile: int,
) -> None:
    length = logits_gmem.shape[1]
    layout = row_layout(tile, length, logits_gmem.dtype)

    def penalised(span: pl.Slice) -> jax.Array:
        x = load(logits_gmem.at[row, span], layout).astype(jnp.float32)
        seen = load(prompt_gmem.at[row, span], layout) | load(output_gmem.at[row, span], layout)
        scaled = penalise(x, penalties_gmem[row])
        return jnp.where(seen.astype(jnp.int32) != 0, scaled, x).astype(out_gmem.dtype)

    span = pl.ds(index * tile, tile)
    result = penalised(span)
    if length % tile:
        # The last thread block also takes the rest of the row, as a second, overlapping tile.
        # Both are read before either is written, so even in place no entry is penalised twice.
        @when(index == length // tile - 1)
        def _() -> None:
            rest = pl.ds(length - tile, tile)
            out_gmem[row, rest] = penalised(rest)

    out_gmem[row, span] = result


def apply_repetition_penalties(
    logits: jax.Array,
    prompt_mask: jax.Array,
    output_mask: jax.Array,
    penalties: jax.Array,
    *,
    in_place: bool,
    interpret: bool,
) -> jax.Array:
    """`in_place` writes over the logits, which XLA copies first if anything else needs them."""
    batch, vocab = logits.shape
    length = max(vocab, THREADS)
    tile = min(TILE, length - length % THREADS)
    logits = pad_rows(logits, length)
    # Mosaic cannot load bool arrays.
    masks = [pad_rows(mask.astype(jnp.int8), length) for mask in (prompt_mask, output_mask)]
    body: Callable[..., None] = functools.partial(_body, tile=tile)
    kernel = functools.partial(
        launch, name="apply_repetition_penalties", grid=(batch, length // tile), interpret=interpret
    )

    def overwrite(logits_gmem: Ref) -> None:
        def block(row: jax.Array, index: jax.Array, *inputs: Ref) -> None:
            body(row, index, logits_gmem, *inputs, logits_gmem)

        kernel(block)(*masks, penalties)

    if in_place:
        return overwriting(overwrite, logits)[0][:, :vocab]
    out_type = jax.ShapeDtypeStruct(logits.shape, logits.dtype)
    return kernel(body, out_type=out_type)(logits, *masks, penalties)[:, :vocab]
