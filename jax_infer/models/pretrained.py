"""A built-in model with a checkpoint's weights."""

import os
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.typing import DTypeLike

from jax_infer.checkpoint.files import GENERATION, Checkpoint
from jax_infer.models.config import ModelConfig, eos_token_ids
from jax_infer.models.decoder import Decoder, decoder_for
from jax_infer.models.weights import load_model
from jax_infer.ops.checks import float_dtype, refuse
from jax_infer.ops.implementation import default_device
from jax_infer.parallel.tensor_parallel import TensorParallel


def from_pretrained(
    model: str | os.PathLike[str],
    *,
    revision: str | None = None,
    dtype: DTypeLike = "auto",
    max_positions: int | None = None,
) -> Decoder:
    """Load a Hugging Face name or a folder as `LLM` does, to train as well as to generate.

    `max_positions` is as for the models' constructors. The model keeps its end-of-sequence tokens,
    but not its default sampling settings or its tokenizer: give `LLM` the name as `tokenizer`.
    """
    if not isinstance(model, str | os.PathLike):
        raise refuse("model", "a hub name or a folder", model)
    wanted = wanted_dtype(dtype)
    with jax.set_mesh(None):
        return read_model(
            Checkpoint(model, revision), wanted, lambda _: max_positions, TensorParallel()
        )


def wanted_dtype(dtype: DTypeLike) -> np.dtype | None:
    return None if isinstance(dtype, str) and dtype == "auto" else float_dtype("dtype", dtype)


def read_model(
    checkpoint: Checkpoint,
    dtype: np.dtype | None,
    max_positions: Callable[[ModelConfig], int | None],
    tp: TensorParallel,
) -> Decoder:
    """`max_positions` is called before any weight is downloaded, so it may refuse the config."""
    config = checkpoint.json("config.json", required=True)
    with checkpoint.reading("config.json"):
        kind = decoder_for(config)
        sizes = ModelConfig.parse(config, kind.family)
        dtype = _native_dtype(config) if dtype is None else dtype
    generation = checkpoint.json(GENERATION)
    with checkpoint.reading(GENERATION):
        more_eos = eos_token_ids(generation, sizes.vocab_size)
    model = load_model(
        kind, checkpoint, config, tp, dtype=dtype, max_positions=max_positions(sizes)
    )
    model.eos_token_ids += more_eos
    return model


def _native_dtype(config: dict[str, Any]) -> np.dtype:
    stored = config.get("dtype") or config.get("torch_dtype")
    if default_device().platform == "cpu" or stored in (None, "float64"):
        return np.dtype(np.float32)
    return float_dtype("dtype", stored)
