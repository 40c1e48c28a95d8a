"""Filling a model from a checkpoint's safetensors."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from safetensors import SafetensorError, safe_open

from jax_infer.models.checkpoint import Checkpoint
from jax_infer.models.layers import Projections
from jax_infer.models.llama import Llama

Read = Callable[[str, tuple[int, ...]], np.ndarray]

_FLOATS = ("F64", "F32", "F16", "BF16")


def load_llama(
    checkpoint: Checkpoint, config: dict[str, Any], *, dtype: np.dtype, max_positions: int
) -> Llama:
    tables = []

    def build() -> Llama:
        model = Llama(config, rngs=nnx.Rngs(0), dtype=dtype, max_positions=max_positions)
        tables.append(model.rope.get_value())
        return model

    with checkpoint.reading("config.json"):
        model = nnx.eval_shape(build)
    model.rope.set_value(tables[0])
    with _tensors(checkpoint) as read:
        for path, module in nnx.iter_modules(model):
            names = [str(part) for part in path]
            prefix = names if names == ["lm_head"] else ["model", *names]
            _fill(module, ".".join(prefix), read, dtype)
    return model


def _fill(module: nnx.Module, name: str, read: Read, dtype: np.dtype) -> None:
    """Replace the shapes that stand for a module's own parameters with their tensors."""

    def tensor(name: str, *shape: int) -> jax.Array:
        return jnp.asarray(read(name, shape)).astype(dtype)

    if isinstance(module, nnx.Embed):
        module.embedding.set_value(tensor(f"{name}.weight", *module.embedding.shape))
    elif isinstance(module, nnx.RMSNorm) and module.scale is not None:
        module.scale.set_value(tensor(f"{name}.weight", *module.scale.shape))
    elif isinstance(module, nnx.Linear):
        parts = [(name, module.out_features)]
        if isinstance(module, Projections):
            parts = [(f"{name.rpartition('.')[0]}.{part}", n) for part, n in module.widths]
        weights = [tensor(f"{part}.weight", width, module.in_features) for part, width in parts]
        module.kernel.set_value(jnp.concatenate(weights).T)
        if module.bias is not None:
            module.bias.set_value(jnp.concatenate([tensor(f"{p}.bias", n) for p, n in parts]))


@contextlib.contextmanager
def _tensors(checkpoint: Checkpoint) -> Iterator[Read]:
    """A function that reads one tensor, after checking its shape and dtype."""
    files, index = checkpoint.weight_files()
    with contextlib.ExitStack() as stack:
        shards = {}
        for file in files:
            with checkpoint.reading(file):
                try:
                    shards[file] = stack.enter_context(safe_open(checkpoint.folder / file, "numpy"))
                except SafetensorError as error:
                    raise ValueError(f"truncated, or not safetensors: {error}") from None

        def read(name: str, shape: tuple[int, ...]) -> np.ndarray:
            file = index.get(name, files[0])
            with checkpoint.reading(file if name in index or not index else "the index"):
                if (index and name not in index) or name not in shards[file].keys():  # noqa: SIM118
                    raise ValueError(f"the tensor {name} is missing")
                stored = shards[file].get_slice(name)
                if stored.get_dtype() not in _FLOATS:
                    raise ValueError(f"{name} must hold floats, got {stored.get_dtype()}")
                if tuple(stored.get_shape()) != shape:
                    raise ValueError(
                        f"{name} must have shape {list(shape)}, got {stored.get_shape()}"
                    )
                return shards[file].get_tensor(name)

        yield read
