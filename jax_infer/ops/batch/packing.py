"""Sequences that lie one after another in a run of tokens, and the slots that hold their states."""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from jax_infer.ops.checks import Arguments, Checked, refuse
from jax_infer.ops.sharding import on_each_device


def checked_lengths(
    check: Arguments, name: str, value: Any, axis: str, room_name: str, room: int
) -> Checked:
    lengths = check.indices(name, value, axis, low=0)
    if isinstance(lengths, np.ndarray) and (tokens := lengths.sum(dtype=np.int64)) > room:
        raise ValueError(f"{name} must sum to at most {room_name}={room}, got {tokens}")
    return lengths


def spans(lengths: jax.Array, tokens: int) -> tuple[jax.Array, jax.Array]:
    """Each sequence's start, and its length: at least 0, and cut where the tokens end."""
    ends = jnp.minimum(jnp.cumsum(jnp.clip(lengths, 0, tokens), dtype=jnp.int32), tokens)
    lengths = jnp.diff(ends, prepend=jnp.int32(0))
    return ends - lengths, lengths


def where_rows(keep: jax.Array, x: jax.Array) -> jax.Array:
    """`x` in float32, with zeros in its other rows. No NaN in those reaches even a gradient."""
    return jnp.where(jnp.expand_dims(keep, range(1, x.ndim)), x.astype(jnp.float32), 0)


class Sequences(NamedTuple):
    """The `lengths`, `slots` and `resume` arguments of `mamba2_scan` and `causal_conv`."""

    lengths: Any  # None on a decode step
    slots: Any  # None if sequence i has slot i
    resume: Any

    @classmethod
    def checked(cls, check: Arguments, lengths: Any, slots: Any, resume: Any) -> Self:
        """Call this after `check` has seen arrays with a `tokens` and a `slots` axis."""
        tokens, pool = check.sizes["tokens"], check.sizes["slots"]
        check.nonempty("states", "slots")
        if lengths is None:
            check.sizes["sequences"] = tokens
        else:
            lengths = checked_lengths(check, "lengths", lengths, "sequences", "tokens", tokens)
        count = check.sizes["sequences"]
        if slots is not None:
            slots = check.indices("slots", slots, "sequences", low=-1, high=pool - 1)
        elif count != pool:
            raise ValueError(
                f"without slots, states must have a row for each of {count} sequences, got {pool}"
            )
        if isinstance(slots, np.ndarray) and np.bincount(slots[slots >= 0]).max(initial=0) > 1:
            raise refuse("slots", "distinct, but for -1", slots.tolist())
        if isinstance(resume, bool) or getattr(resume, "ndim", None) == 0:
            resume = jnp.broadcast_to(resume, (count,))
        return cls(lengths, slots, check.array("resume", resume, "sequences", [bool]))

    @property
    def is_decode(self) -> bool:
        return self.lengths is None

    @property
    def are_rows(self) -> bool:
        """Whether sequence i has exactly token i and slot i, so that rows are independent."""
        return self.is_decode and self.slots is None


def on_devices(function: Callable[..., Any], own: tuple[Any, ...], shared: tuple[Any, ...]) -> Any:
    """Run an op on a mesh, sharded by row if the last of `own`, a `Sequences`, `are_rows`."""
    if own[-1].are_rows:
        return on_each_device(function, own, shared)
    return on_each_device(function, (), (*own, *shared))


class Packing(NamedTuple):
    """The sequences, normalised: every slot is in range, and a padding sequence has length 0."""

    starts: jax.Array
    lengths: jax.Array
    slots: jax.Array | None  # None if sequence i has slot i
    resume: jax.Array

    @classmethod
    def of(cls, sequences: Sequences, tokens: int, pool: int) -> Self:
        lengths, slots, resume = sequences
        if sequences.is_decode:
            starts, lengths = jnp.arange(tokens, dtype=jnp.int32), jnp.ones(tokens, jnp.int32)
        else:
            starts, lengths = spans(lengths, tokens)
        if sequences.are_rows:
            return cls(starts, lengths, None, resume)
        slots = jnp.arange(pool, dtype=jnp.int32) if slots is None else slots
        has_slot = (slots >= 0) & (slots < pool)
        return cls(starts, jnp.where(has_slot, lengths, 0), jnp.where(has_slot, slots, 0), resume)

    def owners(self, tokens: int) -> tuple[jax.Array, jax.Array]:
        """Each token's sequence, and whether it is one of that sequence's rather than padding."""
        places = jnp.arange(tokens, dtype=jnp.int32)
        owner = jnp.searchsorted(self.starts[1:], places, side="right", method="scan_unrolled")
        return owner, places < (self.starts + self.lengths)[owner]

    def read(self, states: jax.Array) -> jax.Array:
        """The state that each sequence starts from, in float32."""
        own = states if self.slots is None else states[self.slots]
        return where_rows(self.resume & (self.lengths > 0), own)

    def write(self, states: jax.Array, new: jax.Array) -> jax.Array:
        """Put the state of each sequence that has tokens in its slot."""
        if self.slots is None:
            return new.astype(states.dtype)
        slots = jnp.where(self.lengths > 0, self.slots, len(states))
        return states.at[slots].set(new.astype(states.dtype), mode="drop")
