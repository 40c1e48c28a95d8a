"""What the engine has to know about a model. A user's own model is traced to find it out."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jax_infer.engine.runner import step
from jax_infer.layers.base import CacheSize
from jax_infer.layers.batch import ExecutionConfig
from jax_infer.layers.recurrent.mixer import RecurrentStates
from jax_infer.layers.rotary import Rotary
from jax_infer.models.decoder import Decoder
from jax_infer.models.registry import FAMILIES
from jax_infer.ops import KVCache
from jax_infer.ops.checks import integer, token_id_set

_MEMBERS = "max_positions", "__call__", "logits", "create_caches"
_ROWS, _TOKENS = 3, 7  # sizes to trace with, which no axis of a model is likely to have by chance


class ModelInfo(NamedTuple):
    vocab_size: int
    hidden_size: int
    dtype: np.dtype  # of the hidden states
    max_positions: int
    eos_token_ids: tuple[int, ...]
    has_callbacks: bool = False


def model_info_of(model: nnx.Module) -> ModelInfo:
    """Raises if the model's output shapes show that it does not follow the interface."""
    if type(model) in FAMILIES:  # these are known to be right, and tracing is slow
        assert isinstance(model, Decoder)
        sizes = model.config.vocab_size, model.config.hidden_size
        return ModelInfo(*sizes, model.dtype, _max_positions(model), model.eos_token_ids)
    own: Any = model
    if missing := [member for member in _MEMBERS if not hasattr(own, member)]:
        raise ValueError(
            f"{type(model).__name__} has no {' or '.join(missing)}, which jax_infer.models.Model "
            "describes"
        )
    graph, types = split_into_types(model)
    trace = jax.make_jaxpr(functools.partial(_trace, graph), return_shape=True)
    program, (hidden, logits) = trace(types)
    vocab_size = logits.shape[1]
    eos = token_id_set("eos_token_ids", getattr(own, "eos_token_ids", ()), vocab_size)
    positions = _max_positions(model)
    return ModelInfo(
        vocab_size, hidden.shape[1], hidden.dtype, positions, eos, bool(program.effects)
    )


def split_into_types(modules: Any) -> tuple[Any, Any]:
    """To trace with. Shardings are dropped: the engine treats a mesh's Explicit axes as Auto."""

    def type_of(array: Any) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(np.shape(array), jax.typeof(array).dtype)

    graph, variables = nnx.split(modules)
    return graph, jax.tree.map(type_of, variables)


def _max_positions(model: Any) -> int:
    positions = integer("max_positions", model.max_positions, low=2)
    for _, layer in nnx.iter_modules(model):
        if isinstance(layer, Rotary) and (rows := layer.table.shape[-2]) < positions:
            raise ValueError(f"max_positions is {positions}, but a Rotary has only {rows}")
    return positions


def layers_of(caches: Any) -> list[KVCache | RecurrentStates]:
    layers = jax.tree.leaves(caches, lambda cache: isinstance(cache, KVCache | RecurrentStates))
    for cache in layers:
        if not isinstance(cache, KVCache | RecurrentStates):
            raise ValueError(
                "create_caches must give a pytree of what the layers' create_cache give, but it "
                "holds an array or a number of its own"
            )
    return layers


def _trace(graph: Any, variables: Any) -> tuple[jax.Array, jax.Array]:
    model, shape = nnx.merge(graph, variables), step.StepShape(_ROWS, 1, _TOKENS)
    layers_of(caches := model.create_caches(CacheSize(1, _ROWS)))
    inputs = shape.unpack(jnp.zeros(sum(shape.sizes), int))
    batch = step.batch_of(shape, ExecutionConfig(), inputs, jnp.zeros(_ROWS, int))
    results = model(batch, caches)
    if not isinstance(results, tuple) or len(results) != 2:
        raise ValueError(f"__call__ must return (hidden, caches), got {_summary(results)}")
    hidden, updated = results
    _check_matrix("__call__", hidden, f"tokens={_TOKENS}, hidden", _TOKENS)
    if (before := _summary(caches)) != (after := _summary(updated)):
        raise ValueError(f"__call__ must return caches like those it gets, {before}, got {after}")
    pairs = zip(layers_of(caches), layers_of(updated), strict=True)
    if stale := [index for index, (old, new) in enumerate(pairs) if old is new]:
        raise ValueError(
            f"__call__ returned cache {stale[0]} as it got it: return the one that its layer gave"
        )
    logits = model.logits(hidden[:_ROWS])
    _check_matrix("logits", logits, f"rows={_ROWS}, vocab", _ROWS)
    return hidden, logits


def _check_matrix(method: str, x: Any, axes: str, rows: int) -> None:
    is_matrix = isinstance(x, jax.Array) and x.ndim == 2 and len(x) == rows
    if not (is_matrix and jnp.issubdtype(x.dtype, jnp.floating)):
        raise ValueError(f"{method} must give floats of shape [{axes}], got {_summary(x)}")


def _summary(tree: Any) -> str:
    def short(x: Any) -> Any:
        return f"{x.dtype}{list(x.shape)}" if isinstance(x, jax.Array) else x

    return str(jax.tree.map(short, tree)).replace("'", "")
