"""Filling a model from a checkpoint: which tensors make each parameter."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jax_infer.checkpoint.files import Checkpoint
from jax_infer.checkpoint.tensors import HEAD, Tensors
from jax_infer.layers.mamba2 import Mamba2Mixer
from jax_infer.layers.rotary import RotaryTable
from jax_infer.models.decoder import Decoder
from jax_infer.models.layers import Projections
from jax_infer.parallel import layout
from jax_infer.parallel.tensor_parallel import TensorParallel

_ROWS_COMPARED_AT_A_TIME = 8192


class _Source(NamedTuple):
    """A parameter is these tensors, one after another along their first axis."""

    parameter: nnx.Param
    shapes: dict[str, tuple[int, ...]]
    transposed: bool = False


def load_model(
    kind: type[Decoder],
    checkpoint: Checkpoint,
    config: dict[str, Any],
    tp: TensorParallel,
    *,
    dtype: np.dtype,
    max_positions: int | None,
) -> Decoder:
    """Every tensor is checked before any is read, and the host holds one parameter's at a time."""
    build = functools.partial(kind, dtype=dtype, max_positions=max_positions)
    with checkpoint.reading("config.json"):
        model = _without_weights(build, config)
    layout.check_divides(model, tp)
    with contextlib.ExitStack() as closing:
        tensors = Tensors(checkpoint, closing, _stored_name(model, "layers").partition(".")[0])
        embedding = _embedding_name(model, tensors)
        if model.lm_head is None and _stores_another_head(model, tensors, embedding):
            model = _without_weights(build, config | {"tie_word_embeddings": False})
        paths = {id(node): ".".join(map(str, path)) for path, node in nnx.iter_graph(model)}
        axes = layout.sharded_axes_of(model, tp)
        sources = list(_sources(model, embedding))
        for source in sources:
            for name, shape in source.shapes.items():
                tensors.check(name, shape)
        used = {name for source in sources for name in source.shapes}
        _warn_of_unused(checkpoint, tensors, used)
        for source in sources:
            parameter, names, transposed = source
            if cut := axes.get(paths[id(parameter)]):
                read = functools.partial(_read_span, tensors, source, cut.axis)
                value = layout.from_host(read, parameter, cut, tp)
            else:
                value = _join([tensors.read(name) for name in names], parameter.dtype, transposed)
            parameter.set_value(value.block_until_ready())
    return model


def _without_weights(build: Callable[..., Decoder], config: dict[str, Any]) -> Decoder:
    """Its parameters are only shapes, but its RoPE table is real."""
    tables = []

    def abstract() -> Decoder:
        model = build(config, rngs=nnx.Rngs(0))
        tables.append(nnx.to_pure_dict(nnx.state(model, RotaryTable)))
        return model

    model = nnx.eval_shape(abstract)
    nnx.update(model, tables[0])
    return model


def _stores_another_head(model: Decoder, tensors: Tensors, embedding: str) -> bool:
    """Tuning often unties the head and leaves the config as it was. transformers then uses it."""
    names, like = (f"{HEAD}.weight", f"{embedding}.weight"), model.embed_tokens.embedding
    if embedding == HEAD or names[0] not in tensors or tensors.size(names[0]) <= 1:
        return False  # some tools leave an empty tensor in a tied one's place
    for name in names:
        tensors.check(name, like.shape)
    for start in range(0, like.shape[0], _ROWS_COMPARED_AT_A_TIME):
        rows = slice(start, min(start + _ROWS_COMPARED_AT_A_TIME, like.shape[0]))
        head, own = (tensors.read(name, rows).astype(like.dtype).tobytes() for name in names)
        if head != own:
            return True
    return False


def _warn_of_unused(checkpoint: Checkpoint, tensors: Tensors, used: set[str]) -> None:
    """The config decides, but these tensors suggest that it is not the model's own."""
    biases = {f"{name.removesuffix('.weight')}.bias" for name in used}
    # Old checkpoints store RoPE's frequencies in every layer.
    of_layers = {name for name in tensors if ".layers." in name and ".rotary_emb." not in name}
    if stray := (of_layers | biases.intersection(tensors)) - used:
        checkpoint.warn(f"ignoring {min(stray)} and the like, for which config.json has no place")


@functools.partial(jax.jit, static_argnames=("dtype", "transposed"))
def _join(parts: list[np.ndarray], dtype: np.dtype, transposed: bool) -> jax.Array:
    whole = jnp.concatenate([part.astype(dtype) for part in parts])
    return whole.T if transposed else whole


def _read_span(tensors: Tensors, source: _Source, axis: int, span: slice) -> np.ndarray:
    """Part of a parameter, along one of its axes. It lies within one tensor."""
    axis = -1 - axis if source.transposed else axis % len(source.parameter.shape)
    start, stop = span.start, span.stop
    for name, shape in source.shapes.items():
        if start == stop:  # a device may have only padding
            part = np.zeros((*shape[:axis], 0, *shape[axis + 1 :]))
            break
        if start < shape[axis]:
            part = tensors.read(name, *[slice(None)] * axis, slice(start, stop))
            break
        start, stop = start - shape[axis], stop - shape[axis]
    return (part.T if source.transposed else part).astype(source.parameter.dtype)


def _stored_name(model: Decoder, *path: object) -> str:
    name = ".".join(["model", *map(str, path)])
    for ours, theirs in model.family.renamed.items():
        name = name.replace(ours, theirs)
    return name


def _embedding_name(model: Decoder, tensors: Tensors) -> str:
    usual = _stored_name(model, "embed_tokens")
    # Early Mamba2 conversions keep mamba_ssm's singular. Of two tensors that are tied, some tools
    # save the one and some the other.
    names = [usual, usual.replace("embeddings", "embedding"), *[HEAD] * (model.lm_head is None)]
    return next((name for name in names if f"{name}.weight" in tensors), usual)


def _sources(model: Decoder, embedding: str) -> Iterator[_Source]:
    outside: dict[Any, str] = {("embed_tokens",): embedding, ("lm_head",): HEAD}
    for path, module in nnx.iter_modules(model):
        yield from _own_sources(module, outside.get(path) or _stored_name(model, *path))


def _own_sources(module: nnx.Module, name: str) -> Iterator[_Source]:
    if isinstance(module, nnx.Embed):
        yield _Source(module.embedding, {f"{name}.weight": module.embedding.shape})
    elif isinstance(module, nnx.RMSNorm) and module.scale is not None:
        yield _Source(module.scale, {f"{name}.weight": module.scale.shape})
    elif isinstance(module, Mamba2Mixer):
        for part in ("A_log", "D", "dt_bias"):
            yield _Source(getattr(module, part), {f"{name}.{part}": (module.sizes.num_heads,)})
    elif isinstance(module, nnx.Conv):
        yield _Source(module.kernel, {f"{name}.weight": module.kernel.shape[::-1]}, True)
        if module.bias is not None:
            yield _Source(module.bias, {f"{name}.bias": module.bias.shape})
    elif isinstance(module, nnx.Linear):
        widths = {name: module.out_features}
        if isinstance(module, Projections):
            parts = (f"{name.rpartition('.')[0]}.{part}" for part in module.names)
            widths = dict(zip(parts, module.cut.widths(1), strict=True))
        inputs = module.in_features
        yield _Source(module.kernel, {f"{p}.weight": (n, inputs) for p, n in widths.items()}, True)
        if module.bias is not None:
            yield _Source(module.bias, {f"{part}.bias": (n,) for part, n in widths.items()})
