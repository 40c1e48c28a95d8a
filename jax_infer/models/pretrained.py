"""A built-in model with a checkpoint's weights."""

import contextlib
import functools
import os
import re
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import numpy as np
from flax import nnx
from jax.typing import DTypeLike

from jax_infer.checkpoint import adapter
from jax_infer.checkpoint.files import GENERATION, Checkpoint
from jax_infer.checkpoint.loading import fill, is_of_a_layer
from jax_infer.checkpoint.quantized import Quantization
from jax_infer.checkpoint.tensors import HEAD, Tensors
from jax_infer.layers.rotary import RotaryTable
from jax_infer.models.config import eos_token_ids, text_config
from jax_infer.models.decoder import Decoder
from jax_infer.models.registry import family_of
from jax_infer.ops.checks import float_dtype, refuse
from jax_infer.ops.implementation import default_device
from jax_infer.ops.rope.scalings import Lengths
from jax_infer.parallel.layout import check_divides
from jax_infer.parallel.tensor_parallel import TensorParallel

_ROWS_COMPARED_AT_A_TIME = 8192

Built = TypeVar("Built", bound=nnx.Module)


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
    if isinstance(dtype, str) and dtype in ("auto", "float"):  # as vLLM reads them
        return None if dtype == "auto" else np.dtype(np.float32)
    return float_dtype("dtype", dtype)


def read_model(
    checkpoint: Checkpoint,
    dtype: np.dtype | None,
    max_positions: Callable[[Lengths], int | None],
    tp: TensorParallel,
    *,
    to_fp8: bool = False,
) -> Decoder:
    """`max_positions` is called before any weight is downloaded, so it may refuse the config."""
    if checkpoint.has(adapter.CONFIG) and not checkpoint.has("config.json"):
        raise ValueError(f"{checkpoint.name} is an adapter: load its base, and give a lora_request")
    config = checkpoint.json("config.json", required=True)
    with checkpoint.reading("config.json"):
        family = family_of(config := text_config(config))
        parsed = family._config_class.parse(config)
        if dtype is None:
            dtype = native_dtype(config)
            if dtype == np.float16 and parsed.OVERFLOWS_FLOAT16:
                dtype = np.dtype(jax.numpy.bfloat16)
        lengths = parsed.lengths
    generation = checkpoint.json(GENERATION)
    with checkpoint.reading(GENERATION):
        more_eos = eos_token_ids(generation, parsed.vocab_size)
    build = functools.partial(family, dtype=dtype, max_positions=max_positions(lengths))
    with checkpoint.reading("config.json"):
        model = without_weights(build, config)
    check_divides(model, tp)
    with contextlib.ExitStack() as closing:
        tensors = Tensors(checkpoint, closing, family._stored_names.get("model", "model"))
        embedding = _embedding_name(model, tensors)
        if model.lm_head is None and _stores_another_head(model, tensors, embedding):
            model = without_weights(build, config | {"tie_word_embeddings": False})
        outside = {"embed_tokens": embedding, "lm_head": HEAD}
        fill(
            model,
            tensors,
            lambda path: outside.get(path) or stored_name(model, path),
            tp,
            lambda name: is_of_a_layer(name) and not name.endswith(family._may_be_unused),
            quantization=Quantization.parse(config),
            to_fp8=to_fp8,
        )
    model.eos_token_ids += more_eos
    return model


def stored_name(model: Decoder, path: str) -> str:
    names = {"final_norm": "norm", **model._stored_names}
    longest_first = "|".join(map(re.escape, sorted(names, key=len, reverse=True)))
    usual = f"model.{'final_norm' if path == 'norm' else path}"
    return re.sub(rf"\b({longest_first})\b", lambda match: names[match[0]], usual)


def _embedding_name(model: Decoder, tensors: Tensors) -> str:
    usual = stored_name(model, "embed_tokens")
    # Early Mamba2 conversions keep mamba_ssm's singular. Of two tensors that are tied, some tools
    # save the one and some the other.
    names = [usual, usual.replace("embeddings", "embedding"), *[HEAD] * (model.lm_head is None)]
    return next((name for name in names if f"{name}.weight" in tensors), usual)


def without_weights(build: Callable[..., Built], config: dict[str, Any]) -> Built:
    """Its parameters are only shapes, but its RoPE table is real."""
    tables = []

    def abstract() -> Built:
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


def native_dtype(config: dict[str, Any]) -> np.dtype:
    stored = config.get("dtype") or config.get("torch_dtype")
    if stored is None and Quantization.parse(config).method:  # as for gpt-oss
        stored = "bfloat16"
    if default_device().platform == "cpu" or stored in (None, "float64"):
        return np.dtype(np.float32)
    return float_dtype("dtype", stored)
