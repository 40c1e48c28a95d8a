"""A built-in model as a checkpoint in transformers' format."""

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from flax import nnx
from safetensors.numpy import save

from jax_infer.checkpoint import adapter, saving
from jax_infer.checkpoint.files import GENERATION, Checkpoint
from jax_infer.checkpoint.loading import stored_parameters
from jax_infer.checkpoint.tensors import HEAD
from jax_infer.layers.quantized import QuantizedParam
from jax_infer.models.decoder import Decoder, check_vocabulary
from jax_infer.models.pretrained import stored_name, without_weights
from jax_infer.models.registry import family_of
from jax_infer.ops.checks import flag, refuse

_Adapters: TypeAlias = list[tuple[nnx.Variable, nnx.Variable]]  # the two factors of each LoRA


def save_pretrained(
    model: Decoder,
    folder: str | os.PathLike[str],
    *,
    source: str | os.PathLike[str] | None = None,
    as_adapter: bool = False,
) -> None:
    """Write a folder that `LLM` and transformers load, in the model's dtype.

    Fused projections are taken apart, and any `nnx.LoRA` around a projection is merged into it.
    Quantised weights are dequantised. A checkpoint in `folder` is replaced only once the new one is
    whole. Other files there stay.

    Args:
        model: One of `jax_infer.models`. It is not changed.
        folder: Made if it is missing.
        source: A hub name or a folder, whose tokenizer, chat templates and generation_config.json
            are copied, over any that `folder` has. Usually this is what the model was loaded from.
        as_adapter: Write only the `nnx.LoRA`s, as a PEFT adapter. `source` is its base model.
    """
    if not isinstance(model, Decoder):
        raise refuse("model", "one of the families in jax_infer.models", type(model).__name__)
    if not isinstance(folder, str | os.PathLike) or not os.fspath(folder):
        raise refuse("folder", "a path", folder)
    folder = Path(folder).expanduser()
    if (folder / ("config.json" if flag("as_adapter", as_adapter) else adapter.CONFIG)).exists():
        raise FileExistsError(
            f"{folder} would hold both a model and an adapter, and transformers would always apply "
            "the one to the other: save to another folder"
        )
    if as_adapter:
        return _save_adapter(model, folder, source)
    check_vocabulary(model)
    origin = None if source is None else Checkpoint(source).folder
    config = model.config.stored | {
        "tie_word_embeddings": model.lm_head is None,
        "dtype": model.dtype.name,
    }
    config |= {"torch_dtype": config["dtype"]} if "torch_dtype" in config else {}
    _check_only_text_is_replaced(folder)
    with saving.replacing(folder) as new:
        if origin is not None:
            saving.copy_companions(origin, new, folder)
        elif model.eos_token_ids and not (folder / GENERATION).exists():
            eos = [*dict.fromkeys(model.eos_token_ids)]
            saving.write_json(new / GENERATION, {"eos_token_id": eos})
        saving.write_json(new / "config.json", config)
        saving.write_tensors(new, _tensors(model, config))


def _check_only_text_is_replaced(folder: Path) -> None:
    if (old := folder / "config.json").is_file() and b'"text_config"' in old.read_bytes():
        raise FileExistsError(
            f"{folder} holds a multimodal checkpoint, of which all but the text model would be "
            "lost: save to another folder"
        )


def _save_adapter(model: Decoder, folder: Path, base: str | os.PathLike[str] | None) -> None:
    """The parts of a fused projection share its first factor. Stacked LoRAs add up their ranks."""
    tensors, ranks, root = {}, {}, "model."
    if base is not None and "text_config" in Checkpoint(base).json("config.json"):
        root = "model.language_model."  # where a multimodal model has its layers
    for source, _, adapters in _parameters(model, model.config.stored):
        if not adapters:
            continue
        a, b = (
            np.concatenate([np.asarray(pair[i][...]) for pair in adapters], axis=1 - i)
            for i in (0, 1)
        )
        ends = np.cumsum([shape[0] for shape in source.shapes.values()])
        for name, own in zip(source.shapes, np.split(b.T, ends[:-1]), strict=True):
            ranks[module := re.sub(r"^model\.", root, name.removesuffix(".weight"))] = len(b)
            for factor, matrix in (("A", a.T), ("B", own)):
                tensors[f"{adapter.PREFIX}{module}.lora_{factor}.weight"] = matrix.copy()
    if not ranks:
        raise ValueError("as_adapter needs a model with an nnx.LoRA around some projection")
    rank = max(ranks.values())
    others = {re.escape(module): own for module, own in ranks.items() if own != rank}
    config = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "target_modules": sorted(ranks)}
    sizes = {"r": rank, "lora_alpha": rank, "rank_pattern": others, "alpha_pattern": others}
    named = {"base_model_name_or_path": base and os.fspath(base)}
    with saving.replacing(folder, keeps_weights=True) as new:
        saving.write_json(new / adapter.CONFIG, config | sizes | named)
        (new / adapter.WEIGHTS).write_bytes(save(tensors, metadata={"format": "pt"}))


def _tensors(model: Decoder, config: dict[str, Any]) -> Iterator[tuple[str, np.ndarray]]:
    for source, base, adapters in _parameters(model, config):
        value = base[...].dequantize(model.dtype) if isinstance(base, QuantizedParam) else base[...]
        yield from source.tensors(_merged(np.asarray(value), adapters))


def _parameters(model: Decoder, config: dict[str, Any]) -> Iterator[tuple[Any, Any, _Adapters]]:
    """A plain model of the same config says which tensors there are, and where their values lie."""
    family, config = family_of(config), config | {"tie_word_embeddings": model.lm_head is None}
    plain = without_weights(lambda c, rngs: family(c, rngs=rngs, max_positions=2), config)
    sources = stored_parameters(
        plain,
        lambda path: HEAD if path == "lm_head" else stored_name(plain, path),
        lambda _: family._stores_experts_apart,
    )
    parts = {path: _parts(model, path) for path in sources}
    used = {id(v) for base, adapters in parts.values() for v in (base, *sum(adapters, ()))}
    for keys, node in nnx.iter_graph(model):
        if isinstance(node, nnx.Param) and id(node) not in used:
            name = ".".join(map(str, keys))
            raise ValueError(
                f"{name} has no place in a {family.__name__} checkpoint: merge or remove it first"
            )
    for path, source in sources.items():
        (base, adapters), like = parts[path], source.parameter
        if base.shape != like.shape:
            raise refuse(f"the shape of {path}", f"{list(like.shape)}, by the config", base.shape)
        yield source, base, adapters


def _parts(model: Any, path: str) -> tuple[Any, _Adapters]:
    """The parameter at a plain model's path, and the LoRA matrices that add to it."""
    node, adapters = model, []
    for name in path.split("."):
        loras = []
        while _computes_as(node, nnx.LoRA):
            loras.append(node)
            node = node.base_module
        if _computes_as(node, nnx.LoRALinear):
            loras.append(node.lora)
        adapters += [(lora.lora_a, lora.lora_b) for lora in loras if name == "kernel"]
        if not all(_computes_as(lora, nnx.LoRA) for lora in loras):
            node = None
        node = node[int(name)] if name.isdecimal() else getattr(node, name, None)
    if not isinstance(node, nnx.Variable | QuantizedParam):
        raise ValueError(
            f"{path} is missing, or in a module other than a plain nnx.LoRA: merge that first"
        )
    return node, adapters


def _computes_as(module: Any, kind: type) -> bool:
    """A subclass with a `__call__` of its own may scale its adapter, so it cannot be merged."""
    return isinstance(module, kind) and type(module).__call__ is kind.__call__


def _merged(value: np.ndarray, adapters: _Adapters) -> np.ndarray:
    """Added up in float32, and rounded once."""
    if not adapters:
        return value
    pairs = ([np.asarray(matrix[...]).astype(np.float32) for matrix in pair] for pair in adapters)
    return (value.astype(np.float32) + sum(a @ b for a, b in pairs)).astype(value.dtype)
