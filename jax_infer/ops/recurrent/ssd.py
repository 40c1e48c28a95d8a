"""`mamba2_scan` in jnp: one token by the recurrence, and a chunk of them by matrix products.

The second is the state-space duality of Dao and Gu, "Transformers are SSMs" (2024). Each sequence
is cut into chunks of its own, since a mask could not keep one sequence's NaN from its neighbour: 0
* NaN is NaN.
"""

import functools
from typing import TypeAlias

import jax
import jax.numpy as jnp
from jax import lax

from jax_infer.ops.batch.packing import Packing, where_rows
from jax_infer.ops.batch.segment_ids import segment_ids, segment_positions
from pallas_kernels.recurrent.mamba2_scan import ScanInputs

Result: TypeAlias = tuple[jax.Array, jax.Array]  # outputs and states


def step(
    tokens: ScanInputs, a: jax.Array, d: jax.Array, states: jax.Array, packing: Packing
) -> Result:
    """A decode step: token i is the only one of sequence i."""
    x, dt, b, c = (where_rows(packing.lengths > 0, part) for part in tokens)
    b, c = (jnp.repeat(part, len(a) // part.shape[1], axis=1)[:, :, None] for part in (b, c))
    decay = jnp.exp(dt * a[None])[..., None, None]
    h = decay * packing.read(states) + (dt[..., None] * x)[..., None] * b
    y = (h * c).sum(axis=3) + d[None, :, None] * x
    return y.astype(tokens.x.dtype), packing.write(states, h)


def scan(
    tokens: ScanInputs,
    a: jax.Array,
    d: jax.Array,
    states: jax.Array,
    packing: Packing,
    chunk_size: int,
) -> Result:
    """Sequences of one token share a call to `step`, and longer ones go chunk by chunk."""
    single = packing.lengths == 1
    places = jnp.where(single, packing.starts, len(tokens.x))
    singles = packing._replace(lengths=single.astype(jnp.int32))
    stepped, states = step(_at(tokens, places), a, d, states, singles)
    y = jnp.zeros_like(tokens.x).at[places].set(stepped, mode="drop")

    # A loop of traced length has no reverse-mode gradient. So for derivatives the loop has a fixed
    # length: the most chunks that any `lengths` could need.
    loop = functools.partial(_in_chunks, size=min(chunk_size, len(y)))
    chunked = jax.custom_jvp(functools.partial(loop, idle_too=False))
    chunked.defjvp(functools.partial(jax.jvp, functools.partial(loop, idle_too=True)))
    longer = packing._replace(lengths=jnp.where(single, 0, packing.lengths))
    return chunked(tokens, a, d, y, states, longer)


def _in_chunks(
    tokens: ScanInputs,
    a: jax.Array,
    d: jax.Array,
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
        out, h = _chunk(_at(tokens, places), a, d, h)
        y = y.at[places].set(out.astype(y.dtype), mode="drop", unique_indices=True)
        states = own.write(states, h[None])
        # `h` is carried in float32, since the dtype of `states` might round it. The next sequence's
        # state is read after this write, so that XLA can update `states` in place.
        return y, states, jnp.where(numbers[i + 1] > 0, h, owner(i + 1).read(states)[0])

    start = y, states, owner(0).read(states)[0]
    return lax.fori_loop(0, most if idle_too else counts.sum(), take, start)[:2]


def _at(tokens: ScanInputs, places: jax.Array) -> ScanInputs:
    """Gather tokens. An index past the end gives zeros, which leave a state unchanged."""
    return jax.tree.map(lambda part: part.at[places].get(mode="fill", fill_value=0), tokens)


def _chunk(tokens: ScanInputs, a: jax.Array, d: jax.Array, h: jax.Array) -> Result:
    """Axes: t and s are tokens, g is a group, k a head of it, p its entry, and n the state's."""
    x, dt, b, c = (part.astype(jnp.float32) for part in tokens)
    size, groups = b.shape[:2]
    rate = (dt * a[None]).T.reshape(groups, -1, size)
    fed = (dt[..., None] * x).reshape(size, groups, -1, x.shape[2])
    before = h.reshape(groups, -1, *h.shape[1:])

    # How far token s's input has decayed by token t. Each s gets its own cumulative sum, since
    # subtracting two long sums would lose small terms that follow large ones.
    later = jnp.tri(size, k=-1, dtype=bool)[None, None]
    left = jnp.tril(jnp.exp(jnp.cumsum(jnp.where(later, rate[..., None], 0), axis=2)))
    kept = jnp.exp(jnp.cumsum(rate, axis=2))  # the decay of the state before the chunk

    y = jnp.einsum("gkts,sgkp->tgkp", left * jnp.einsum("tgn,sgn->gts", c, b)[:, None], fed)
    y += jnp.einsum("tgn,gkpn->tgkp", c, before) * jnp.moveaxis(kept, 2, 0)[..., None]
    added = jnp.einsum("sgkp,sgn->gkpn", fed * jnp.moveaxis(left[:, :, -1], 2, 0)[..., None], b)
    after = kept[..., -1, None, None] * before + added
    return y.reshape(x.shape) + d[None, :, None] * x, after.reshape(h.shape)
