"""Mamba2's selective state-space scan over each sequence of a packed run."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from jax_infer.ops.batch.packing import Packing, Sequences, on_devices
from jax_infer.ops.checks import Arguments, integer
from jax_infer.ops.implementation import Choice, Implementation, choose, run
from jax_infer.ops.recurrent.chunks import Kernels, Recurrence, Result, decays, without_padding
from pallas_kernels.recurrent import mamba2_scan as kernel
from pallas_kernels.recurrent import token_by_token
from pallas_kernels.recurrent.chunked_scan import chunked_scan
from pallas_kernels.recurrent.mamba2_scan import ScanInputs

kernel_limit = token_by_token.limit
MAX_CHUNK_SIZE = 1024


def mamba2_scan(
    x: Float[ArrayLike, "tokens heads head_dim"],
    dt: Float[ArrayLike, "tokens heads"],
    a: Float[ArrayLike, "heads"],
    b: Float[ArrayLike, "tokens groups state_size"],
    c: Float[ArrayLike, "tokens groups state_size"],
    states: Float[ArrayLike, "slots heads head_dim state_size"],
    lengths: Int[ArrayLike, "sequences"] | None,
    *,
    d: Float[ArrayLike, "heads"] | None = None,
    slots: Int[ArrayLike, "sequences"] | None = None,
    resume: Bool[ArrayLike, "sequences"] | bool = True,
    chunk_size: int = 64,
    implementation: Implementation | None = None,
) -> tuple[Float[Array, "tokens heads head_dim"], Float[Array, "slots heads head_dim state_size"]]:
    """For each head and token, `h = exp(dt * a) * h + dt * outer(x, b)` and `y = h @ c + d * x`.

    Gives `y`, and `states` with each sequence's last `h`. `dt` is the step after its bias and
    softplus, and `a` is `-exp(A_log)`. Neighbouring heads share a group of `b` and `c`.

    Args:
        lengths: Of the sequences, which lie one after another. The tokens after them are padding,
            and give zeros. None is a decode step, with a sequence for each token.
        slots: The row of `states` that each sequence has: by default, its own index. A sequence
            with slot -1 is padding. Other rows, and those of empty sequences, stay as they are.
        resume: Whether a sequence starts from its slot's state rather than from zeros.
        chunk_size: How many tokens XLA takes at a time. It is static, and changes only rounding.

    No sequence affects another, even with NaN. In a `jax.Array`, `lengths` is read as by
    `segment_ids`, a slot out of range counts as -1, and sequences that share a slot get
    unspecified results.

    >>> x, ones = jnp.array([1.0, 2.0, 3.0, 4.0]).reshape(4, 1, 1), jnp.ones((4, 1, 1))
    >>> states, halve = jnp.array([0.0, 8.0]).reshape(2, 1, 1, 1), jnp.log(jnp.array([0.5]))
    >>> y, states = mamba2_scan(x, ones[:, 0], halve, ones, ones, states, [3, 1])
    >>> print(y.ravel(), states.ravel())
    [1.   2.5  4.25 8.  ] [4.25 8.  ]
    """
    check = Arguments()
    x = check.array("x", x, "tokens heads head_dim")
    dt, a = check.array("dt", dt, "tokens heads"), check.array("a", a, "heads")
    b = check.array("b", b, "tokens groups state_size")
    c = check.array("c", c, "tokens groups state_size")
    d = None if d is None else check.array("d", d, "heads")
    states = check.array("states", states, "slots heads head_dim state_size")
    check.nonempty("states", "heads", "head_dim", "state_size")
    check.nonempty("b", "groups")
    (_, heads, head_dim), (_, groups, state_size) = x.shape, b.shape
    if heads % groups:
        raise ValueError(f"the groups of b and c must divide the {heads} heads, got {groups}")
    sequences = Sequences.checked(check, lengths, slots, resume)
    chunk_size = integer("chunk_size", chunk_size, low=1, high=MAX_CHUNK_SIZE)
    limit = kernel_limit(head_dim, state_size)
    choice = choose("mamba2_scan", implementation, limit=limit)
    own = ScanInputs._make([x, dt, b, c]), states, sequences
    return _mamba2_scan(own, (a, d), chunk_size=chunk_size, choice=choice)


@functools.partial(jax.jit, static_argnames=("chunk_size", "choice"))
def _mamba2_scan(own: tuple[Any, ...], shared: tuple[Any, ...], **static: Any) -> Any:
    return on_devices(functools.partial(_scan, **static), own, shared)


def _scan(
    tokens: ScanInputs,
    states: jax.Array,
    sequences: Sequences,
    a: jax.Array,
    d: jax.Array | None,
    *,
    chunk_size: int,
    choice: Choice,
) -> tuple[jax.Array, jax.Array]:
    if not (len(tokens.x) and len(sequences.resume)):
        return jnp.zeros_like(tokens.x), states
    packing = Packing.of(sequences, len(tokens.x), len(states))
    a = a.astype(jnp.float32)
    d = jnp.zeros_like(a) if d is None else d.astype(jnp.float32)
    xla = Recurrence(_one_token, _one_chunk).for_sequences(sequences, chunk_size)
    kernels = Kernels(kernel.mamba2_scan, chunked_scan, vectors=("x", "b", "c"))
    pallas = kernels.for_sequences(sequences)
    y, states = run(choice, xla, pallas, (), (tokens, (a, d), states, packing))
    return without_padding(y, sequences, packing), states


def _one_token(tokens: ScanInputs, a: jax.Array, d: jax.Array, h: jax.Array) -> Result:
    x, dt, b, c = tokens
    b, c = (jnp.repeat(part, len(a) // part.shape[1], axis=1)[:, :, None] for part in (b, c))
    h = jnp.exp(dt * a[None])[..., None, None] * h + (dt[..., None] * x)[..., None] * b
    return (h * c).sum(axis=3) + d[None, :, None] * x, h


def _one_chunk(tokens: ScanInputs, a: jax.Array, d: jax.Array, h: jax.Array) -> Result:
    """By the state-space duality of Dao and Gu, "Transformers are SSMs" (2024).

    Axes: t and s are tokens, g is a group, k a head of it, p its entry, and n the state's.
    """
    x, dt, b, c = (part.astype(jnp.float32) for part in tokens)
    size, groups = b.shape[:2]
    rate = (dt * a[None]).T.reshape(groups, -1, size)
    fed = (dt[..., None] * x).reshape(size, groups, -1, x.shape[2])
    before = h.reshape(groups, -1, *h.shape[1:])
    left, kept = decays(rate)

    y = jnp.einsum("gkts,sgkp->tgkp", left * jnp.einsum("tgn,sgn->gts", c, b)[:, None], fed)
    y += jnp.einsum("tgn,gkpn->tgkp", c, before) * jnp.moveaxis(kept, 2, 0)[..., None]
    added = jnp.einsum("sgkp,sgn->gkpn", fed * jnp.moveaxis(left[:, :, -1], 2, 0)[..., None], b)
    after = kept[..., -1, None, None] * before + added
    return y.reshape(x.shape) + d[None, :, None] * x, after.reshape(h.shape)
