"""Keeping rejected tokens out of recurrent states. Each function takes a whole pytree of caches.

A KV cache needs none of this: a rejected token lies past its row's length until it is overwritten.
"""

import math
from collections.abc import Callable
from typing import Any, cast

import jax
import jax.numpy as jnp
from jax import lax

from jax_infer import ops
from jax_infer.layers.batch import Batch, CacheIndices
from jax_infer.layers.recurrent.mixer import RecurrentStates, StateUpdates, TentativeStates
from jax_infer.parallel.tensor_parallel import REPLICATED


def copied(caches: Any, slots: jax.Array) -> Any:
    """With copies of these slots, numbered from 0, in place of each layer's states."""

    def copy(states: RecurrentStates) -> RecurrentStates:
        axis = states.conv.ndim - 3  # layers may be stacked
        return type(states)(*(jnp.take(pool, slots, axis, mode="clip") for pool in states))

    return _each(RecurrentStates, copy, caches)


def restored(caches: Any, originals: Any) -> Any:
    """What `copied` gave, with the original states again."""
    return _each(RecurrentStates, lambda _, states: states, caches, originals)


def tentative(caches: Any, tokens: int) -> Any:
    """For a pass that changes no state until `commit`."""

    def wrap(states: RecurrentStates) -> TentativeStates:
        (*stack, _, _, channels), heads = states.conv.shape, states.scan.shape[-3]
        shapes = (tokens, channels), (tokens, channels), (tokens, heads), (tokens, heads)
        blank = (jnp.zeros((*stack, *shape), jnp.float32) for shape in shapes)
        return TentativeStates(states, StateUpdates(*blank))

    return _each(RecurrentStates, wrap, caches)


def commit(caches: Any, kept: Batch) -> Any:
    """Advance the states by the tokens of `kept`: the pass's batch, without the rejected ones."""

    def advance(cache: TentativeStates) -> Any:
        last = cache.states.conv.ndim - 1
        state_axes = type(cache.states)(conv=last, scan=last - 1)
        in_axes = state_axes, last - 1, REPLICATED
        return kept._execution.tp.shard_map(_advance, in_axes, state_axes)(*cache, kept)

    return _each(TentativeStates, advance, caches)


def _advance(states: RecurrentStates, updates: StateUpdates, batch: Batch) -> RecurrentStates:
    """One device's heads. Stacked layers are taken as one pool of slots, to update it in place."""
    *stack, pool = states.conv.shape[:-2]
    conv, scan = (lax.collapse(x, 0, len(stack) + 1) for x in states)
    indices, layers = cast(CacheIndices, batch._cache_indices), math.prod(stack)
    for layer in range(layers):
        of_layer = StateUpdates(*(x.reshape(layers, *x.shape[-2:])[layer] for x in updates))
        slots = jnp.where(indices.state_slots < 0, -1, layer * pool + indices.state_slots)
        own: dict[str, Any] = {"lengths": batch._lengths, "slots": slots, "resume": indices.resumes}
        # Only the new states are of use, and those of the convolution do not depend on its taps.
        taps = jnp.zeros((conv.shape[1] + 1, conv.shape[2]), jnp.float32)
        _, conv = ops.causal_conv(of_layer.conv_inputs, taps, conv, **own, implementation="xla")
        scan = states.run_scan(scan, of_layer, batch, **own)
    return type(states)(conv.reshape(states.conv.shape), scan.reshape(states.scan.shape))


def _each(kind: type, function: Callable[..., Any], *trees: Any) -> Any:
    def apply(node: Any, *others: Any) -> Any:
        return function(node, *others) if isinstance(node, kind) else node

    return jax.tree.map(apply, *trees, is_leaf=lambda node: isinstance(node, kind))
