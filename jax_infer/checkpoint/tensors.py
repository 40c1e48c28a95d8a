"""A checkpoint's tensors, read one at a time from its safetensors files."""

import contextlib
import functools
import json
import math
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
from safetensors import SafetensorError, safe_open

from jax_infer.checkpoint.files import INDEX, PICKLED, Checkpoint
from jax_infer.checkpoint.torch_file import TorchFile

FLOATS = ("F64", "F32", "F16", "BF16")  # as safetensors names them
FP8_ENTRY = "F8_E4M3"


class Tensors:
    """By their usual names, which start with `root`. The files stay open until `closing` closes."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        closing: contextlib.ExitStack,
        root: str = "model",
        *,
        or_pickled: bool = False,
    ) -> None:
        self.checkpoint = checkpoint
        files, index = checkpoint.weight_files(or_pickled=or_pickled)
        self._shards: dict[str, Any] = {}
        for file in files:
            with self._reading(file):
                if or_pickled and file == PICKLED:
                    checkpoint.refuse_pointer(file)
                    shard: Any = contextlib.closing(TorchFile(checkpoint.folder / file))
                else:  # a mapped file would stay in this process's memory as it is read
                    shard = safe_open(checkpoint.folder / file, "numpy", backend="pread")
                self._shards[file] = closing.enter_context(shard)
        self._offsets = functools.cache(_header)
        self._held = {file: set(shard.keys()) for file, shard in self._shards.items()}
        self._list = INDEX if index else files[0]
        files_by_name = index or dict.fromkeys(self._held[self._list], self._list)
        with checkpoint.reading(self._list):
            self._stored_names = usual_names(files_by_name, root)
        self._files = {name: files_by_name[stored] for name, stored in self._stored_names.items()}

    def __contains__(self, name: str) -> bool:
        return name in self._files and self._stored_names[name] in self._held[self._files[name]]

    def __iter__(self) -> Iterator[str]:
        return filter(self.__contains__, self._files)

    def size(self, name: str) -> int:
        return math.prod(self.shape(name))

    def shape(self, name: str) -> tuple[int, ...]:
        return tuple(self._entry(name).get_shape())

    def dtype(self, name: str) -> str:
        """As safetensors names it."""
        return str(self._entry(name).get_dtype())

    def check(
        self, name: str, shape: tuple[int, ...] | None, dtypes: Sequence[str] = FLOATS
    ) -> None:
        """Look at the tensor's entry, without reading its values."""
        with self._reading(self._files.get(name, self._list)):
            if name not in self:
                raise ValueError(f"the tensor {name} is missing")
            entry = self._entry(name)
            if (dtype := entry.get_dtype()) not in dtypes:
                expected = "floats of 16 bits or more" if dtypes == FLOATS else " or ".join(dtypes)
                raise ValueError(f"{name} must hold {expected} by config.json, got {dtype}")
            if shape is not None and tuple(entry.get_shape()) != shape:
                raise ValueError(
                    f"{name} must have shape {list(shape)} by config.json, got {entry.get_shape()}"
                )

    def read(self, name: str, *index: slice) -> np.ndarray:
        with self._reading(file := self._files[name]):
            if self.dtype(name) == FP8_ENTRY:
                return self._read_fp8(name)[index]
            if index:
                return self._entry(name)[index]
            return self._shards[file].get_tensor(self._stored_names[name])

    def _read_fp8(self, name: str) -> np.ndarray:
        """safetensors has checked the file, but cannot give NumPy this type."""
        file = self._files[name]
        start, offsets = self._offsets(self.checkpoint.folder / file)
        first = start + offsets[self._stored_names[name]]["data_offsets"][0]
        data = np.fromfile(self.checkpoint.folder / file, np.uint8, self.size(name), offset=first)
        return data.view(jnp.float8_e4m3fn).reshape(self.shape(name))

    def _entry(self, name: str) -> Any:
        return self._shards[self._files[name]].get_slice(self._stored_names[name])

    @contextlib.contextmanager
    def _reading(self, file: str) -> Iterator[None]:
        with self.checkpoint.reading(file):
            try:
                yield
            except SafetensorError as error:
                self.checkpoint.refuse_pointer(file)
                raise ValueError(f"truncated, or not safetensors: {error}") from None


def _header(path: Path) -> tuple[int, Any]:
    """Where a safetensors file's data starts, and its tensors' entries."""
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        return 8 + length, json.loads(file.read(length))


HEAD = "lm_head"

# What torch.compile, DDP, FSDP, activation checkpointing, Fabric and PEFT add to a module's path.
_WRAPPERS = {
    "_orig_mod",
    "module",
    "_fsdp_wrapped_module",
    "_checkpoint_wrapped_module",
    "_forward_module",
    "base_layer",
}
# The modules that a checkpoint may have beside its text model: for images and sound, and Qwen3.5's
# and Nemotron's heads that predict several tokens.
_BESIDE_THE_TEXT_MODEL = {"vision_tower", "visual", "multi_modal_projector", "embed_vision"}
_BESIDE_THE_TEXT_MODEL |= {"vision_embedder", "audio_tower", "embed_audio", "mtp"}


def is_beside_the_text_model(name: str) -> bool:
    return not _BESIDE_THE_TEXT_MODEL.isdisjoint(name.split("."))


def usual_names(stored: Iterable[str], root: str) -> dict[str, str]:
    """Each tensor's stored name, by its usual one. `root` usually comes before `.layers.0.`."""
    names: dict[str, str] = {}
    for name in sorted(stored, key=len):  # a name without wrappers comes before its copies
        parts = name.replace(".modules_to_save.default", "").split(".")
        if is_beside_the_text_model(name):
            continue
        if any(part.startswith("lora_") for part in parts):
            raise ValueError(f"{name} is part of a LoRA adapter: merge that into the weights first")
        names.setdefault(".".join(part for part in parts if part not in _WRAPPERS), name)

    # A trainer may save the model as one of its attributes, or save only the model's body.
    prefixes = {name.partition("layers.0.")[0] for name in names if ".layers.0." in f".{name}"}
    if not prefixes or f"{root}." in prefixes:
        return names
    if len(prefixes) > 1:
        raise ValueError(f"there are several models here, under {sorted(prefixes)}: keep one")
    (body,) = prefixes
    usual = {f"{root}.{n.removeprefix(body)}": names[n] for n in names if n.startswith(body)}
    heads = [name for name in names if f".{name}".endswith(f".{HEAD}.weight")]
    if len(heads) > 1:
        raise ValueError(f"there are several heads here, {heads}: keep one")
    return usual | {f"{HEAD}.weight": names[head] for head in heads}
