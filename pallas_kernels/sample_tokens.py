"""The draw of `draw.py` in two launches: summarise every block, then race once a row."""

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import draw
from pallas_kernels.draw import BLOCK, Row
from pallas_kernels.launch import THREADS, Ref, launch, load, pad_rows, row_layout


def _read_block(logits_gmem: Ref, block: jax.Array, row: Row) -> tuple[jax.Array, jax.Array]:
    """A block's filtered logits and token ids."""
    (vocab,) = logits_gmem.shape
    layout = row_layout(BLOCK, vocab, logits_gmem.dtype)
    # The last block reads a whole tile that ends with the row, and masks what is not its own.
    start = jnp.minimum(block * BLOCK, vocab - BLOCK)
    x = load(logits_gmem.at[pl.ds(start, BLOCK)], layout).astype(jnp.float32)
    ids = start + plgpu.broadcasted_iota(jnp.int32, (BLOCK,), 0, layout=layout)
    return jnp.where(ids < block * BLOCK, -jnp.inf, draw.filtered(x, ids, row)), ids


def sample_tokens(logits: jax.Array, rows: Row, *, interpret: bool) -> jax.Array:
    logits = pad_rows(logits, BLOCK, -jnp.inf)
    batch, vocab = logits.shape
    blocks = pl.cdiv(vocab, BLOCK)
    padded_blocks = pl.cdiv(blocks, THREADS) * THREADS

    def summarise(
        index: jax.Array,
        block: jax.Array,
        logits_gmem: Ref,
        rows_gmem: Ref,
        peaks_gmem: Ref,
        masses_gmem: Ref,
    ) -> None:
        row = Row(*(setting[index] for setting in rows_gmem))
        x, _ = _read_block(logits_gmem.at[index], block, row)
        peaks_gmem[index, block], masses_gmem[index, block] = draw.summarise(x, row)

    def race(
        index: jax.Array,
        logits_gmem: Ref,
        rows_gmem: Ref,
        peaks_gmem: Ref,
        masses_gmem: Ref,
        tokens_gmem: Ref,
    ) -> None:
        row = Row(*(setting[index] for setting in rows_gmem))
        layout = row_layout(padded_blocks, padded_blocks, peaks_gmem.dtype)
        block_ids = plgpu.broadcasted_iota(jnp.int32, (padded_blocks,), 0, layout=layout)
        peaks = jnp.where(block_ids < blocks, load(peaks_gmem.at[index], layout), -jnp.inf)
        masses = jnp.where(block_ids < blocks, load(masses_gmem.at[index], layout), 0.0)
        picked = draw.pick_block(peaks, masses, block_ids, row)

        block = jnp.clip(picked, 0, blocks - 1)
        x, ids = _read_block(logits_gmem.at[index], block, row)
        token = draw.pick_token(x, peaks_gmem[index, block], ids, row)
        tokens_gmem[index] = jnp.where(picked == block, token, -1)

    summary = jax.ShapeDtypeStruct((batch, padded_blocks), jnp.float32)
    peaks, masses = launch(
        summarise,
        name="sample_tokens_summarise",
        grid=(batch, blocks),
        out_type=(summary, summary),
        approx_math=True,
        interpret=interpret,
    )(logits, rows)
    tokens = jax.ShapeDtypeStruct((batch,), jnp.int32)
    kernel = launch(
        race, name="sample_tokens_race", grid=(batch,), out_type=tokens, interpret=interpret
    )
    return kernel(logits, rows, peaks, masses)
