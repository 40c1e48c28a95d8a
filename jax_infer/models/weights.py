"""Filling a model from a checkpoint: which tensors make each parameter."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jax_infer.models.checkpoint import Checkpoint
from jax_infer.models.decoder import Decoder
from jax_infer.models.layers import Projections
from jax_infer.models.tensors import Tensors

_EMBEDDING, _HEAD = "model.embed_tokens", "lm_head"


class _Source(NamedTuple):
    """A parameter is these tensors, one after another along their first axis."""

    parameter: nnx.Param
    shapes: dict[str, tuple[int, ...]]
    transposed: bool = False


def load_model(
    kind: type[Decoder],
    checkpoint: Checkpoint,
    config: dict[str, Any],
    *,
    dtype: np.dtype,
    max_positions: int,
) -> Decoder:
    """Every tensor is checked before any is read, and the host holds one parameter's at a time."""
    tables = []

    def build() -> Decoder:
        model = kind(config, rngs=nnx.Rngs(0), dtype=dtype, max_positions=max_positions)
        tables.append(model.rope.get_value())
        return model

    with checkpoint.reading("config.json"):
        model = nnx.eval_shape(build)
    model.rope.set_value(tables[0])
    with contextlib.ExitStack() as closing:
        tensors = Tensors(checkpoint, closing)
        sources = list(_sources(model, tensors))
        for source in sources:
            for name, shape in source.shapes.items():
                tensors.check(name, shape)
        _warn_of_unused(checkpoint, tensors, {name for s in sources for name in s.shapes})
        for parameter, names, transposed in sources:
            value = _join([tensors.read(name) for name in names], dtype, transposed)
            parameter.set_value(value.block_until_ready())
    return model


def _warn_of_unused(checkpoint: Checkpoint, tensors: Tensors, used: set[str]) -> None:
    """The config decides, but these tensors suggest that it is not the model's own."""
    biases = {f"{name.removesuffix('.weight')}.bias" for name in used} - used
    if stray := sorted(name for name in biases if name in tensors):
        checkpoint.warn(f"ignoring {stray[0]} and the like, since config.json has no such bias")
    head, embedding = f"{_HEAD}.weight", f"{_EMBEDDING}.weight"
    if head in tensors and head not in used and not tensors.start_alike(embedding, head):
        checkpoint.warn(
            f"ignoring {head}, which differs from the embedding: to use it, set "
            "tie_word_embeddings to false in config.json"
        )


@functools.partial(jax.jit, static_argnames=("dtype", "transposed"))
def _join(parts: list[np.ndarray], dtype: np.dtype, transposed: bool) -> jax.Array:
    whole = jnp.concatenate([part.astype(dtype) for part in parts])
    return whole.T if transposed else whole


def _sources(model: Decoder, tensors: Tensors) -> Iterator[_Source]:
    # Of two tensors that are tied, some tools save the one and some the other.
    as_head = model.lm_head is None and f"{_EMBEDDING}.weight" not in tensors
    renamed = {_EMBEDDING: _HEAD} if as_head and f"{_HEAD}.weight" in tensors else {}
    for path, module in nnx.iter_modules(model):
        name = _HEAD if module is model.lm_head else ".".join(["model", *map(str, path)])
        yield from _own_sources(module, renamed.get(name, name))


def _own_sources(module: nnx.Module, name: str) -> Iterator[_Source]:
    if isinstance(module, nnx.Embed):
        yield _Source(module.embedding, {f"{name}.weight": module.embedding.shape})
    elif isinstance(module, nnx.RMSNorm) and module.scale is not None:
        yield _Source(module.scale, {f"{name}.weight": module.scale.shape})
    elif isinstance(module, nnx.Linear):
        widths = {name: module.out_features}
        if isinstance(module, Projections):
            widths = {f"{name.rpartition('.')[0]}.{part}": n for part, n in module.widths}
        inputs = module.in_features
        yield _Source(module.kernel, {f"{p}.weight": (n, inputs) for p, n in widths.items()}, True)
        if module.bias is not None:
            yield _Source(module.bias, {f"{part}.bias": (n,) for part, n in widths.items()})
