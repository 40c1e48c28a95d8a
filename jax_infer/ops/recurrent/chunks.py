"""A recurrence over a packed run: single tokens at once, and longer sequences in chunks.

Each sequence is cut into chunks of its own, since a mask could not keep one sequence's NaN from its
neighbour: 0 * NaN is NaN.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jax import lax

from jax_infer.ops.batch.packing import Packing, Sequences, where_rows
from jax_infer.ops.batch.segment_ids import segment_ids, segment_positions
from pallas_kernels.recurrent.chunks import FEWEST_TOKENS, can_run

Result: TypeAlias = tuple[jax.Array, jax.Array]  # outputs and states


class Recurrence(NamedTuple):
    """In jnp. Each function takes the tokens' inputs, any weights, and states in float32.

    The inputs are a tuple, whose first has the outputs' shape and dtype. Inputs of zero must leave
    a state as it is.
    """

    one_token: Callable[..., Result]  # of each sequence, with a state for each
    one_chunk: Callable[..., Result]  # of one sequence

    def for_sequences(self, sequences: Sequences, chunk_size: int) -> Callable[..., Result]:
        scan = functools.partial(self.scan, chunk_size=chunk_size)
        return self.decode if sequences.is_decode else scan

    def decode(self, tokens: Any, weights: Any, states: jax.Array, packing: Packing) -> Result:
        """Token i is the only one of sequence i."""
        live = jax.tree.map(functools.partial(where_rows, packing.lengths > 0), tokens)
        y, h = self.one_token(live, *weights, packing.read(states))
        return y.astype(tokens[0].dtype), packing.write(states, h)

    def scan(
        self, tokens: Any, weights: Any, states: jax.Array, packing: Packing, chunk_size: int
    ) -> Result:
        single = packing.lengths == 1
        places = jnp.where(single, packing.starts, len(tokens[0]))
        singles = packing._replace(lengths=single.astype(jnp.int32))
        stepped, states = self.decode(_at(tokens, places), weights, states, singles)
        y = jnp.zeros_like(tokens[0]).at[places].set(stepped, mode="drop")

        # A loop of traced length has no reverse-mode gradient. So for derivatives the loop has a
        # fixed length: the most chunks that any `lengths` could need.
        loop = functools.partial(_in_chunks, self.one_chunk, size=min(chunk_size, len(y)))
        chunked = jax.custom_jvp(functools.partial(loop, idle_too=False))
        chunked.defjvp(functools.partial(jax.jvp, functools.partial(loop, idle_too=True)))
        longer = packing._replace(lengths=jnp.where(single, 0, packing.lengths))
        return chunked(tokens, weights, y, states, longer)


class Kernels(NamedTuple):
    """A recurrence's two kernels, and the inputs that the second gives to the tensor cores."""

    by_token: Callable[..., Result]
    in_chunks: Callable[..., Result]
    vectors: tuple[str, ...]

    def for_sequences(self, sequences: Sequences) -> Callable[..., Result]:
        decode = functools.partial(self.by_token, is_decode=True)
        return decode if sequences.is_decode else self._by_length

    def _by_length(
        self, tokens: Any, weights: Any, states: jax.Array, packing: Packing, *, interpret: bool
    ) -> Result:
        """Short sequences go token by token, and the others in chunks."""
        vectors = [getattr(tokens, name) for name in self.vectors]
        if len(tokens[0]) < FEWEST_TOKENS or not can_run(vectors, states, interpret):
            return self.by_token(tokens, weights, states, packing, interpret=interpret)
        is_short = packing.lengths < FEWEST_TOKENS
        short = packing._replace(lengths=jnp.where(is_short, packing.lengths, 0))
        long = packing._replace(lengths=packing.lengths - short.lengths)
        y, states = self.by_token(tokens, weights, states, short, interpret=interpret)
        return self.in_chunks(tokens, weights, y, states, long, interpret=interpret)


def without_padding(y: jax.Array, sequences: Sequences, packing: Packing) -> jax.Array:
    """Zeros for the tokens of no sequence, which a kernel does not write."""
    live = packing.lengths > 0 if sequences.is_decode else packing.owners(len(y))[1]
    return jnp.where(live[:, None, None], y, 0)


def decays(rates: jax.Array) -> tuple[jax.Array, jax.Array]:
    """From a chunk's log decays `[groups, heads, tokens]`, how much is left at each token t.

    The first is of token s's input, as `[groups, heads, t, s]`, and the second of the state before
    the chunk.
    """
    # Each s gets its own cumulative sum, since subtracting two long sums would lose small terms
    # that follow large ones.
    later = jnp.tri(rates.shape[2], k=-1, dtype=bool)[None, None]
    left = jnp.tril(jnp.exp(jnp.cumsum(jnp.where(later, rates[..., None], 0), axis=2)))
    return left, jnp.exp(jnp.cumsum(rates, axis=2))


def _in_chunks(
    one_chunk: Callable[..., Result],
    tokens: Any,
    weights: Any,
    y: jax.Array,
    states: jax.Array,
    packing: Packing,
    *,
    size: int,
    idle_too: bool,
) -> Result:
    counts = (packing.lengths + size - 1) // size
    # A sequence has two tokens or more, and leaves at most one chunk unfilled.
    most = len(y) // size + min(len(counts), len(y) // 2)
    owners = segment_ids(counts, most + 1, implementation="xla")
    numbers = segment_positions(counts, most + 1, implementation="xla")

    def owner(i: jax.Array | int) -> Packing:
        own = jax.tree.map(lambda column: column[owners[i], None], packing)
        return own._replace(lengths=jnp.where(owners[i] < 0, 0, own.lengths))

    def take(i: jax.Array, carry: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        (y, states, h), own, within = carry, owner(i), jnp.arange(size, dtype=jnp.int32)
        offsets = jnp.maximum(numbers[i], 0) * size + within
        places = jnp.where(offsets < own.lengths, own.starts + offsets, len(y) + within)
        out, h = one_chunk(_at(tokens, places), *weights, h)
        y = y.at[places].set(out.astype(y.dtype), mode="drop", unique_indices=True)
        states = own.write(states, h[None])
        # `h` is carried in float32, since the dtype of `states` might round it. The next sequence's
        # state is read after this write, so that XLA can update `states` in place.
        return y, states, jnp.where(numbers[i + 1] > 0, h, owner(i + 1).read(states)[0])

    start = y, states, owner(0).read(states)[0]
    return lax.fori_loop(0, most if idle_too else counts.sum(), take, start)[:2]


def _at(tokens: Any, places: jax.Array) -> Any:
    """Gather tokens. An index past the end gives zeros, which leave a state unchanged."""
    return jax.tree.map(lambda part: part.at[places].get(mode="fill", fill_value=0), tokens)
