"""The gated delta rule, a linear attention, over each sequence of a packed run."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from jax_infer.ops.batch.packing import Packing, Sequences, on_devices
from jax_infer.ops.checks import Arguments, integer
from jax_infer.ops.implementation import Choice, Implementation, choose, run
from jax_infer.ops.recurrent.chunks import Kernels, Recurrence, Result, decays, without_padding
from jax_infer.ops.recurrent.mamba2_scan import MAX_CHUNK_SIZE
from pallas_kernels.recurrent import gated_delta_rule as kernel
from pallas_kernels.recurrent import token_by_token
from pallas_kernels.recurrent.chunked_delta_rule import chunked_delta_rule
from pallas_kernels.recurrent.gated_delta_rule import DeltaInputs

kernel_limit = token_by_token.limit


def gated_delta_rule(
    q: Float[ArrayLike, "tokens key_heads key_dim"],
    k: Float[ArrayLike, "tokens key_heads key_dim"],
    v: Float[ArrayLike, "tokens heads value_dim"],
    g: Float[ArrayLike, "tokens heads"],
    beta: Float[ArrayLike, "tokens heads"],
    states: Float[ArrayLike, "slots heads value_dim key_dim"],
    lengths: Int[ArrayLike, "sequences"] | None,
    *,
    slots: Int[ArrayLike, "sequences"] | None = None,
    resume: Bool[ArrayLike, "sequences"] | bool = True,
    chunk_size: int = 64,
    implementation: Implementation | None = None,
) -> tuple[Float[Array, "tokens heads value_dim"], Float[Array, "slots heads value_dim key_dim"]]:
    """For each head and token, `h *= exp(g)`, `h += beta * outer(v - h @ k, k)` and `y = h @ q`.

    Gives `y`, and `states` with each sequence's last `h`. Neither `q` nor `k` is normalised or
    scaled here. Neighbouring heads share a head of those. `lengths` and the keywords are as in
    `mamba2_scan`, and so are padding and NaN.

    >>> v, ones = jnp.array([4.0, 8.0, 2.0]).reshape(3, 1, 1), jnp.ones((3, 1, 1))
    >>> g, beta, states = jnp.zeros((3, 1)), jnp.full((3, 1), 0.5), jnp.zeros((2, 1, 1, 1))
    >>> y, states = gated_delta_rule(ones, ones, v, g, beta, states, [2, 1])
    >>> print(y.ravel(), states.ravel())
    [2. 5. 1.] [5. 1.]
    """
    check = Arguments()
    q = check.array("q", q, "tokens key_heads key_dim")
    k = check.array("k", k, "tokens key_heads key_dim")
    v = check.array("v", v, "tokens heads value_dim")
    g, beta = check.array("g", g, "tokens heads"), check.array("beta", beta, "tokens heads")
    states = check.array("states", states, "slots heads value_dim key_dim")
    check.nonempty("states", "heads", "value_dim", "key_dim")
    check.nonempty("k", "key_heads")
    (_, heads, value_dim), (_, key_heads, key_dim) = v.shape, k.shape
    if heads % key_heads:
        raise ValueError(f"the heads of q and k must divide the {heads} of v, got {key_heads}")
    sequences = Sequences.checked(check, lengths, slots, resume)
    chunk_size = integer("chunk_size", chunk_size, low=1, high=MAX_CHUNK_SIZE)
    choice = choose("gated_delta_rule", implementation, limit=kernel_limit(value_dim, key_dim))
    own = DeltaInputs._make([v, q, k, g, beta]), states, sequences
    return _gated_delta_rule(own, chunk_size=chunk_size, choice=choice)


@functools.partial(jax.jit, static_argnames=("chunk_size", "choice"))
def _gated_delta_rule(own: tuple[Any, ...], **static: Any) -> Any:
    return on_devices(functools.partial(_scan, **static), own, ())


def _scan(
    tokens: DeltaInputs, states: jax.Array, sequences: Sequences, *, chunk_size: int, choice: Choice
) -> Result:
    if not (len(tokens.v) and len(sequences.resume)):
        return jnp.zeros_like(tokens.v), states
    packing = Packing.of(sequences, len(tokens.v), len(states))
    xla = Recurrence(_one_token, _one_chunk).for_sequences(sequences, chunk_size)
    kernels = Kernels(kernel.gated_delta_rule, chunked_delta_rule, vectors=("q", "k", "v"))
    y, states = run(
        choice, xla, kernels.for_sequences(sequences), (), (tokens, (), states, packing)
    )
    return without_padding(y, sequences, packing), states


def _one_token(tokens: DeltaInputs, h: jax.Array) -> Result:
    v, q, k, g, beta = tokens
    q, k = (jnp.repeat(part, v.shape[1] // part.shape[1], axis=1)[:, :, None] for part in (q, k))
    h = jnp.exp(g)[..., None, None] * h
    h += (beta[..., None] * (v - (h * k).sum(axis=3)))[..., None] * k
    return (h * q).sum(axis=3), h


def _one_chunk(tokens: DeltaInputs, h: jax.Array) -> Result:
    """Each token's delta depends linearly on the earlier ones, so one triangular solve gives all.

    Axes: t and s are tokens, g is a key head, h a head that shares it, p an entry of a value, and n
    one of a key. See Yang, Kautz and Hatamizadeh, "Gated Delta Networks" (2024).
    """
    v, q, k, g, beta = (part.astype(jnp.float32) for part in tokens)
    size, groups = k.shape[:2]
    left, kept = decays(g.T.reshape(groups, -1, size))
    before, beta = h.reshape(groups, -1, *h.shape[1:]), beta.T.reshape(groups, -1, size, 1)
    v = v.swapaxes(0, 1).reshape(groups, -1, size, v.shape[2])

    def from_the_state(x: jax.Array) -> jax.Array:
        return jnp.einsum("tgn,ghpn->ghtp", x, before) * kept[..., None]

    def from_each_delta(x: jax.Array) -> jax.Array:
        return jnp.einsum("tgn,sgn->gts", x, k)[:, None] * left

    deltas = lax.linalg.triangular_solve(
        jnp.tril(beta * from_each_delta(k), -1),
        beta * (v - from_the_state(k)),
        left_side=True,
        lower=True,
        unit_diagonal=True,
    )
    y = from_the_state(q) + from_each_delta(q) @ deltas
    added = jnp.einsum("ghsp,sgn->ghpn", deltas * left[:, :, -1, :, None], k)
    after = kept[..., -1, None, None] * before + added
    return lax.collapse(y, 0, 2).swapaxes(0, 1), after.reshape(h.shape)
