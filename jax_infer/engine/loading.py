"""From what `LLM` was given to a model, with the settings that came with it."""

import dataclasses
import functools
import os
from collections.abc import Callable
from typing import Any

import numpy as np
from jax.typing import DTypeLike

from jax_infer.engine import defaults
from jax_infer.engine.capacity import model_len
from jax_infer.models.checkpoint import Checkpoint
from jax_infer.models.config import ModelConfig, eos_token_ids
from jax_infer.models.decoder import Decoder, decoder_for
from jax_infer.models.weights import load_model
from jax_infer.ops.checks import float_dtype, refuse
from jax_infer.ops.implementation import default_device
from jax_infer.ops.rope_scalings import Lengths
from jax_infer.sampling import SamplingParams


@dataclasses.dataclass(frozen=True)
class Loaded:
    model: Decoder
    max_model_len: int
    eos_token_ids: tuple[int, ...]
    checkpoint: Checkpoint | None
    # Called only when needed, so that a fault in it cannot stop a caller with their own params.
    default_params: Callable[[], SamplingParams] = SamplingParams


def load(
    source: Any, dtype: DTypeLike, max_model_len: int | None, revision: str | None = None
) -> Loaded:
    wanted = None if isinstance(dtype, str) and dtype == "auto" else float_dtype("dtype", dtype)
    if isinstance(source, Decoder):
        if wanted is not None and wanted != source.dtype:
            raise refuse("dtype", f"'auto' or the model's own, {source.dtype}", wanted.name)
        if revision is not None:
            raise refuse("revision", "None for a model that is already built", revision)
        length = model_len(max_model_len, Lengths(source.max_positions, source.max_positions))
        return Loaded(source, length, source.config.eos_token_ids, None)
    if not isinstance(source, str | os.PathLike):
        raise refuse("model", "a hub name, a folder or one of jax_infer.models", source)

    checkpoint = Checkpoint(source, revision)
    config = checkpoint.json("config.json", required=True)
    with checkpoint.reading("config.json"):
        kind = decoder_for(config)
        sizes = ModelConfig.parse(config, kind.family)
        wanted = _native_dtype(config) if wanted is None else wanted
    generation = checkpoint.json(defaults.FILE)
    with checkpoint.reading(defaults.FILE):
        eos = sizes.eos_token_ids + eos_token_ids(generation, sizes.vocab_size)
    length = model_len(max_model_len, sizes.lengths)
    model = load_model(kind, checkpoint, config, dtype=wanted, max_positions=length)
    params = functools.partial(defaults.default_params, checkpoint, generation)
    return Loaded(model, length, eos, checkpoint, params)


def _native_dtype(config: dict[str, Any]) -> np.dtype:
    stored = config.get("dtype") or config.get("torch_dtype")
    if default_device().platform == "cpu" or stored in (None, "float64"):
        return np.dtype(np.float32)
    return float_dtype("dtype", stored)
