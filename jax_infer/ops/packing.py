"""Sequences that lie one after another in a run of tokens, and the slots that hold their states."""

from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from jax_infer.ops.checks import Arguments, Checked, refuse


def checked_lengths(check: Arguments, name: str, value: Any, axis: str, **room: int) -> Checked:
    """Lengths that fit in the one size that `room` names."""
    ((size, most),) = room.items()
    lengths = check.indices(name, value, axis, low=0)
    if isinstance(lengths, np.ndarray) and (tokens := lengths.sum(dtype=np.int64)) > most:
        raise ValueError(f"{name} must sum to at most {size}={most}, got {tokens}")
    return lengths


def spans(lengths: jax.Array, tokens: int) -> tuple[jax.Array, jax.Array]:
    """Each sequence's start, and its length: at least 0, and cut where the tokens end."""
    ends = jnp.minimum(jnp.cumsum(jnp.clip(lengths, 0, tokens), dtype=jnp.int32), tokens)
    lengths = jnp.diff(ends, prepend=jnp.int32(0))
    return ends - lengths, lengths


def checked_sequences(
    check: Arguments, lengths: Any, slots: Any, resume: Any
) -> tuple[Checked | None, Checked, Checked]:
    """The arguments of `Packing.of`, once `check` knows the number of tokens and of slots."""
    tokens, pool = check.sizes["tokens"], check.sizes["slots"]
    check.nonempty("states", "slots")
    if lengths is None:
        check.sizes["sequences"] = tokens
    else:
        lengths = checked_lengths(check, "lengths", lengths, "sequences", tokens=tokens)
    sequences = check.sizes["sequences"]
    if slots is None and sequences != pool:
        raise ValueError(
            f"without slots, states must have a row for each of {sequences} sequences, got {pool}"
        )
    slots = np.arange(pool) if slots is None else slots
    slots = check.indices("slots", slots, "sequences", low=-1, high=pool - 1)
    if isinstance(slots, np.ndarray) and np.bincount(slots[slots >= 0]).max(initial=0) > 1:
        raise refuse("slots", "distinct, but for -1", slots.tolist())
    if isinstance(resume, bool) or getattr(resume, "ndim", None) == 0:
        resume = jnp.broadcast_to(resume, (sequences,))
    return lengths, slots, check.array("resume", resume, "sequences", [bool])


class Packing(NamedTuple):
    """An entry for each sequence. One without a slot has length 0, and every slot exists."""

    starts: jax.Array
    lengths: jax.Array
    slots: jax.Array
    resume: jax.Array

    @classmethod
    def of(
        cls, lengths: jax.Array | None, slots: jax.Array, resume: jax.Array, tokens: int, pool: int
    ) -> Self:
        if lengths is None:
            starts, lengths = jnp.arange(tokens, dtype=jnp.int32), jnp.ones(tokens, jnp.int32)
        else:
            starts, lengths = spans(lengths, tokens)
        has_slot = (slots >= 0) & (slots < pool)
        return cls(starts, jnp.where(has_slot, lengths, 0), jnp.where(has_slot, slots, 0), resume)

    def owners(self, tokens: int) -> tuple[jax.Array, jax.Array]:
        """Each token's sequence, and whether it is one of that sequence's rather than padding."""
        places = jnp.arange(tokens, dtype=jnp.int32)
        owner = jnp.searchsorted(self.starts[1:], places, side="right", method="compare_all")
        return owner, places < (self.starts + self.lengths)[owner]

    def read(self, states: jax.Array) -> jax.Array:
        """The state that each sequence starts from, in float32."""
        resume = jnp.expand_dims(self.resume, range(1, states.ndim))
        return jnp.where(resume, states[self.slots].astype(jnp.float32), 0)

    def write(self, states: jax.Array, new: jax.Array) -> jax.Array:
        """Put the state of each sequence that has tokens in its slot."""
        slots = jnp.where(self.lengths > 0, self.slots, len(states))
        return states.at[slots].set(new.astype(states.dtype), mode="drop")
