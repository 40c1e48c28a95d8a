"""The three penalties from token ids. A block walks one row's history, as far as it is live."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import ArrayLike

from pallas_kernels.apply_repetition_penalties import penalise
from pallas_kernels.launch import Ref, at_row, launch, pad_rows
from pallas_kernels.tile import WORD_BITS, Tile

ROWS = 4  # of a tile of ids
MAX_VOCAB = 2**19  # a bit for each token is kept in shared memory


def limit(vocab: int) -> str | None:
    return f"it takes up to {MAX_VOCAB} tokens a row, not {vocab}" if vocab > MAX_VOCAB else None


class History(NamedTuple):
    """Tokens and their penalties: one row's, or with a leading batch axis."""

    token_ids: jax.Array
    prompt_len: jax.Array
    seq_len: jax.Array
    repetition: jax.Array
    frequency: jax.Array
    presence: jax.Array

    def needs_counts(self) -> jax.Array:
        return (self.frequency != 0) | (self.presence != 0)

    def has_penalties(self) -> jax.Array:
        return (self.repetition != 1) | self.needs_counts()

    def penalised(self, x: jax.Array, counts: jax.Array) -> jax.Array:
        """The logits of seen tokens, which the output holds `counts` times."""
        presence = jnp.where(counts > 0, self.presence, 0)
        return penalise(x, self.repetition) - (self.frequency * counts + presence)


def for_ids(
    tile: Tile,
    ids_gmem: Ref,
    start: ArrayLike,
    stop: jax.Array,
    visit: Callable[[jax.Array, jax.Array], None],
) -> None:
    """Call `visit(places, ids)` for each tile of `ids_gmem[start:stop]`, padded with -1."""
    start, stop = (jnp.clip(end, 0, ids_gmem.shape[0]) for end in (start, stop))

    @pl.loop(0, lax.div(stop - start + (tile.size - 1), jnp.int32(tile.size)))
    def _(index: jax.Array) -> None:
        places = start + index * tile.size + tile.places()
        visit(places, tile.gather(ids_gmem, places, -1, where=places < stop))


def count(tile: Tile, history: History, counts_gmem: Ref) -> None:
    """Write how often the output holds each seen token. Other tokens' entries are left alone."""
    walk = functools.partial(for_ids, tile, history.token_ids, stop=history.seq_len)
    walk(0, visit=lambda _, ids: tile.scatter(counts_gmem, ids, 0))
    walk(history.prompt_len, visit=lambda _, ids: tile.add(counts_gmem, ids, 1))


def penalise_seen(
    tile: Tile, history: History, logits_gmem: Ref, counts_gmem: Ref, done_smem: Ref, out_gmem: Ref
) -> None:
    """Write the logit of each seen token whose bit in `done_smem` is not set, and set that."""

    def visit(_: jax.Array, ids: jax.Array) -> None:
        first = tile.claim(done_smem, ids)
        x = tile.gather(logits_gmem, ids, 0, where=first)
        counts = tile.gather(counts_gmem, ids, 0, where=first & history.needs_counts())
        x = history.penalised(x.astype(jnp.float32), counts)
        tile.scatter(out_gmem, ids, x.astype(out_gmem.dtype), where=first)

    for_ids(tile, history.token_ids, 0, history.seq_len, visit)


def apply_penalties(logits: jax.Array, history: History, *, interpret: bool) -> jax.Array:
    """Writes over the logits, which XLA copies first if anything else needs them."""
    batch, vocab = logits.shape
    tile = Tile(interpret, ROWS)

    @pl.run_state
    def overwrite(logits_gmem: Ref) -> None:
        def body(row: jax.Array, history_gmem: History, counts_gmem: Ref, done_smem: Ref) -> None:
            history, x_gmem = at_row(history_gmem, row), logits_gmem.at[row]
            tile.clear(done_smem, 0)
            pl.when(history.needs_counts())(lambda: count(tile, history, counts_gmem.at[row]))
            penalise_seen(tile, history, x_gmem, counts_gmem.at[row], done_smem, x_gmem)

        launch(
            body,
            name="apply_penalties",
            grid=(batch,),
            out_type=jax.ShapeDtypeStruct(logits.shape, jnp.float32),  # mostly never touched
            scratch=[plgpu.SMEM((pl.cdiv(vocab, WORD_BITS),), jnp.int32)],
            infer_layouts=False,
            interpret=interpret,
        )(history._replace(token_ids=pad_rows(history.token_ids, 1, -1)))

    return overwrite(logits)
