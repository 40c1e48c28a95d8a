"""A LoRA adapter in PEFT's format."""

import hashlib
import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from safetensors import SafetensorError, safe_open

from jax_infer.checkpoint.files import Checkpoint
from jax_infer.checkpoint.tensors import FLOATS, is_beside_the_text_model
from jax_infer.ops.checks import FINITE, flag, integer, refuse

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
PREFIX = "base_model.model."

_HONOURED = """r lora_alpha use_rslora rank_pattern alpha_pattern
    target_modules exclude_modules layers_to_transform"""
# These are about training or provenance, or only say what the model calls its list of layers.
_WITHOUT_EFFECT = """auto_mapping base_model_name_or_path revision peft_version inference_mode
    lora_dropout layers_pattern eva_config megatron_config megatron_core qalora_group_size
    runtime_config ensure_weight_tying"""
# Any other key has to be empty or false, or have one of these values. The other ways to initialise
# an adapter, such as PiSSA, also change the model's own weights.
_ALLOWED: dict[str, list[Any]] = {
    "peft_type": ["LORA"],
    "task_type": ["CAUSAL_LM"],
    "bias": ["none"],
    "init_lora_weights": [True, "gaussian", "eva", "orthogonal", "mica", "nora"],
}
_TENSOR = re.compile(r"(?P<module>.*)\.lora_(?P<factor>[AB])(\.\w+)?\.weight")


class Factors(NamedTuple):
    """A projection gains `x @ a.T @ b`. Both are float32, and `b` includes the scale."""

    a: np.ndarray  # [rank, inputs]
    b: np.ndarray  # [rank, outputs]


def read_adapter(checkpoint: Checkpoint) -> tuple[dict[str, Factors], bytes]:
    """The factors by the name of their module, and a hash of them."""
    config = checkpoint.json(CONFIG, required=True)
    with checkpoint.reading(CONFIG):
        _check_supported(config)
    if not checkpoint.fetch([WEIGHTS]):
        raise FileNotFoundError(f"{checkpoint.name} has no {WEIGHTS}, and only that is read")
    with checkpoint.reading(WEIGHTS):
        checkpoint.refuse_pointer(WEIGHTS)
        try:
            pairs = _by_module(_text_tensors(checkpoint.folder / WEIGHTS))
        except SafetensorError as error:
            raise ValueError(f"truncated, or not safetensors: {error}") from None
    factors, digest = {}, hashlib.sha256()
    for module, (a, b) in sorted(pairs.items()):
        with checkpoint.reading(CONFIG):
            _check_targeted(config, module)
            scale = _scale(config, module, len(a))
        factors[module] = own = Factors(a.astype(np.float32), b.T.astype(np.float32) * scale)
        digest.update(repr((module, a.shape, b.shape)).encode() + own.a.tobytes() + own.b.tobytes())
    return factors, digest.digest()


def _check_supported(config: Mapping[str, Any]) -> None:
    known = {*_HONOURED.split(), *_WITHOUT_EFFECT.split()}
    for key, value in config.items():
        if key not in known and value and value not in (allowed := _ALLOWED.get(key, [])):
            expected = " or ".join(map(repr, allowed)) or "unset, since only plain LoRA runs"
            raise refuse(key, expected, value)


def _check_targeted(config: Mapping[str, Any], module: str) -> None:
    """PEFT would drop the tensors of a module that its config leaves out."""
    targets, layers = config.get("target_modules"), config.get("layers_to_transform")
    targets_all = targets in (None, "all-linear")
    if layers is None or (isinstance(targets, list) and module in targets):
        layers = []  # a module that is named in full can be in any layer
    elif not isinstance(layers, list):
        layers = [layers]
    leaves_it_out = {
        "target_modules": not (targets_all or _is_named(config, "target_modules", module)),
        "exclude_modules": _is_named(config, "exclude_modules", module),
        "layers_to_transform": layers and not any(f".{index}." in module for index in layers),
    }
    for key, is_left_out in leaves_it_out.items():
        if is_left_out:
            raise refuse(key, f"a choice that keeps {module}, since it has tensors", config[key])


def _is_named(config: Mapping[str, Any], key: str, module: str) -> bool:
    """As in PEFT, a string is a regular expression for the whole name, and a list has suffixes."""
    names = config.get(key) or []
    try:
        if isinstance(names, str):
            return re.fullmatch(names, module) is not None
        return any(f".{module}".endswith(f".{end}") for end in names)
    except (TypeError, re.error):
        raise refuse(key, "a list of names, or a regular expression", names) from None


def _text_tensors(path: Path) -> dict[str, np.ndarray]:
    with safe_open(path, "numpy") as file:
        names = [name for name in file.offset_keys() if not is_beside_the_text_model(name)]
        for name in names:
            if (dtype := file.get_slice(name).get_dtype()) not in FLOATS:
                raise refuse(f"the dtype of {name}", " or ".join(FLOATS), dtype)
        return {name: file.get_tensor(name) for name in names}


def _by_module(tensors: Mapping[str, np.ndarray]) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    found: dict[str, dict[str, np.ndarray]] = {}
    for name, tensor in tensors.items():
        if not (match := _TENSOR.fullmatch(name.removeprefix(PREFIX))) or tensor.ndim != 2:
            raise ValueError(f"{name} is not a lora_A or lora_B of a linear layer")
        if found.setdefault(match["module"], {}).setdefault(match["factor"], tensor) is not tensor:
            raise ValueError(f"{match['module']} has several adapters: keep one")
    if not found:
        raise ValueError("it has no tensor for a text model")
    for module, own in found.items():
        if len(own) < 2 or len(own["A"]) != own["B"].shape[1]:
            raise ValueError(f"{module} needs a lora_A and a lora_B of the same rank")
    return {module: (own["A"], own["B"]) for module, own in found.items()}


def _scale(config: Mapping[str, Any], module: str, stored_rank: int) -> float:
    rank = integer("r", _for_module(config, "rank_pattern", module, config.get("r", 8)), low=1)
    if rank != stored_rank:
        raise refuse(f"the rank of {module}", f"{stored_rank}, as in its tensors", rank)
    alpha = _for_module(config, "alpha_pattern", module, config.get("lora_alpha", 8))
    is_stabilised = flag("use_rslora", config.get("use_rslora") or False)
    return FINITE.scalar("lora_alpha", alpha) / (math.sqrt(rank) if is_stabilised else rank)


def _for_module(config: Mapping[str, Any], key: str, module: str, default: Any) -> Any:
    """As in PEFT, the first regular expression that matches whole parts at the name's end."""
    patterns = config.get(key) or {}
    try:
        own = (value for end, value in patterns.items() if re.match(rf"(.*\.)?({end})$", module))
        return next(own, default)
    except (AttributeError, re.error):
        raise refuse(key, "a mapping from regular expressions to numbers", patterns) from None
