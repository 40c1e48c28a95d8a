"""What the recurrent layers share: their states, and a short convolution before their scan."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias, cast

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jaxtyping import Array, Float

from jax_infer.layers.base import CacheSize, Layer
from jax_infer.layers.batch import Batch, CacheIndices, check_batch
from jax_infer.layers.linear import Linear
from jax_infer.layers.projection import Module, project
from jax_infer.ops.batch.packing import Sequences
from jax_infer.ops.checks import Arguments
from jax_infer.ops.implementation import choose
from jax_infer.ops.recurrent import causal_conv as conv
from jax_infer.parallel.tensor_parallel import REPLICATED

MAX_CONV_WIDTH = 64


class StateUpdates(NamedTuple):
    """What some tokens do to a layer's states. A mesh shards the last axis of each."""

    conv_inputs: Any  # [tokens, channels]
    conv_outputs: Any  # [tokens, channels]: the vectors that the scan takes
    rate: Any  # [tokens, heads]: Mamba2's dt, or the delta rule's beta
    decay: Any  # [tokens, heads]: Mamba2's a, or the delta rule's g


class RecurrentStates(NamedTuple):
    """One layer's states, with a slot for each running sequence. Each layer has a subclass."""

    conv: Any  # [slots, memory, channels]
    scan: Any  # [slots, heads, head_dim, state_size]

    @staticmethod
    def run_scan(
        scan: jax.Array, updates: StateUpdates, batch: Batch, **sequences: Any
    ) -> jax.Array:
        """The scan's states after these tokens."""
        raise NotImplementedError


class TentativeStates(NamedTuple):
    """A cache for a `padded_batch` of tokens that may be taken back, which no state could undo.

    The layer leaves `states` as they are, and replaces `updates`.
    """

    states: RecurrentStates
    updates: StateUpdates


# On one device's heads: from the projection, the convolution's taps, the parameters with an entry
# for each head or channel, the batch and the states, to the outputs and the new states.
Mix: TypeAlias = Callable[
    [jax.Array, jax.Array, tuple[Any, ...], Batch, Any], tuple[Any, Any, StateUpdates]
]


class RecurrentMixer(Layer):
    """A subclass makes these members, and defines `_between_projections`."""

    _fused_projections = ("in_proj",)
    _states_class: type[RecurrentStates]
    hidden_size: int
    sizes: Any  # with `conv_width`, the `convolved` channels and a sequence's `state_shape`
    in_proj: Linear
    conv1d: nnx.Conv
    out_proj: Linear

    def create_cache(self, size: CacheSize) -> Any:
        sizes, slots, dtype = self.sizes, size._slots, size._state_dtype
        channels = size._devices * sum(sizes.convolved.widths(size._devices))
        conv_states = jnp.zeros((slots, sizes.conv_width - 1, channels), dtype)
        return self._states_class(conv_states, jnp.zeros((slots, *sizes.state_shape), dtype))

    def __call__(
        self,
        x: Float[Array, "tokens hidden"],
        batch: Batch,
        cache: Any,
        *,
        norm: Module | None = None,
        residual: Float[Array, "tokens hidden"] | None = None,
    ) -> tuple[Float[Array, "tokens hidden"], Any]:
        """The result, and the cache with each sequence's new states.

        `norm` is applied to `x` first, and `residual` is added last, as in `project`.
        """
        check_batch(batch)
        check = Arguments(tokens=len(batch.positions), hidden=self.hidden_size)
        check.array("x", x, "tokens hidden")
        projected = project(self.in_proj, x, batch, norm=norm)
        out, cache = self._between_projections(projected, batch, cache)
        out = out.reshape(len(x), -1).astype(projected.dtype)
        return project(self.out_proj, out, batch, residual=residual), cache

    def _between_projections(self, projected: jax.Array, batch: Batch, cache: Any) -> Any:
        """The convolution, the scan and the gated norm. Gives their result and the cache."""
        raise NotImplementedError

    def _run(
        self,
        mix: Mix,
        projected: jax.Array,
        vectors: tuple[Any, ...],
        batch: Batch,
        cache: Any,
    ) -> tuple[Any, Any]:
        """Run `mix` on each device, with whichever kind of cache the batch has, or none."""
        kinds = self._states_class | TentativeStates
        if without_cache := batch._cache_indices_for(cache, kinds) is None:
            assert batch._lengths is not None
            cache = self.create_cache(CacheSize(0, len(batch._lengths)))
        channels, state_axes = 1, self._states_class(conv=2, scan=1)
        is_tentative = isinstance(cache, TentativeStates)
        sharded = batch._execution.tp.shard_map(
            functools.partial(_on_copies, mix) if is_tentative else mix,
            in_axes=(channels, channels, 0, REPLICATED, state_axes),
            out_axes=(channels, state_axes, channels),
        )
        states = cache.states if is_tentative else cache
        outputs, states, updates = sharded(
            projected, self.conv1d.kernel[:, 0], vectors, batch, states
        )
        if is_tentative:
            return outputs, TentativeStates(states, updates)
        return outputs, None if without_cache else states


def sequences_of(batch: Batch) -> dict[str, Any]:
    """The keywords that tell a recurrent op where the sequences and their states are."""
    if (indices := batch._cache_indices) is None:
        return {"lengths": batch._lengths, "slots": None, "resume": False}
    return {"lengths": batch._lengths, "slots": indices.state_slots, "resume": indices.resumes}


def convolve(
    projected: jax.Array,
    widths: Sequence[int],
    taps: jax.Array,
    bias: jax.Array | None,
    batch: Batch,
    states: jax.Array,
) -> tuple[Sequence[jax.Array], jax.Array]:
    """`projected` has parts of these widths. The three after the first are convolved, with SiLU."""
    check = Arguments(tokens=len(projected), slots=len(states))
    sequences = Sequences.checked(check, **sequences_of(batch))
    rows = max(len(projected), len(sequences.resume) * len(taps))
    using = batch._execution.using("causal_conv", conv.kernel_limit(rows, len(taps), *widths))
    outputs, states = conv.run_unchecked(
        (projected, states, sequences),
        (taps, bias),
        spec=conv.ConvSpec(silu=True, first_column=widths[0], parts=tuple(widths[1:4])),
        choice=choose("causal_conv", using),
    )
    return outputs, states


def before_the_scan(
    scan_input: jax.Array, conv_states: jax.Array, batch: Batch
) -> tuple[jax.Array, jax.Array]:
    """Have the convolution's states written before the scan starts.

    Nothing in a step reads them, so XLA would be free to write those of all layers at its end, and
    to hold every layer's projection until then.
    """
    pair = scan_input, conv_states
    return pair if batch._cache_indices is None else lax.optimization_barrier(pair)


def _on_copies(
    mix: Mix,
    projected: jax.Array,
    taps: jax.Array,
    vectors: tuple[Any, ...],
    batch: Batch,
    states: RecurrentStates,
) -> tuple[Any, RecurrentStates, StateUpdates]:
    """`mix` for a `padded_batch`, without changing the states."""
    indices = cast(CacheIndices, batch._cache_indices)
    # Without the barrier, XLA would be free to make every layer's copies at the start of the step.
    projected, slots = lax.optimization_barrier((projected, indices.state_slots))
    copies = jax.tree.map(lambda pool: pool.at[slots[::2]].get(mode="clip"), states)
    own = jnp.where(slots < 0, -1, jnp.arange(len(slots), dtype=jnp.int32) // 2)
    batch = dataclasses.replace(batch, _cache_indices=indices._replace(state_slots=own))
    # A scan in chunks would spread a rejected token's NaN to the tokens before it.
    is_finite = jnp.isfinite(projected).all(axis=1, keepdims=True)
    outputs, _, updates = mix(jnp.where(is_finite, projected, 0), taps, vectors, batch, copies)
    return jax.tree.map(lambda x: jnp.where(is_finite, x, jnp.nan), outputs), states, updates
