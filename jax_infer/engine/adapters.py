"""LoRA adapters: how a request names one, and the host's copies of those in recent use."""

import dataclasses
import functools
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jax_infer.checkpoint.adapter import CONFIG, WEIGHTS, read_adapter
from jax_infer.checkpoint.files import Checkpoint
from jax_infer.models.adapters import AdapterLayout
from jax_infer.ops.checks import integer, length, prefixed, refuse, text

_KEPT_FOR_EACH_SLOT = 4  # adapters on the host. Any others are read again when they are asked for.


@dataclasses.dataclass(frozen=True)
class LoRARequest:
    """A PEFT adapter in a folder or on the hub, as in vLLM.

    Here the name and the id are only labels: what counts is the weights. If the folder's files
    change, later requests get the new ones.
    """

    lora_name: str
    lora_int_id: int
    lora_path: str | os.PathLike[str]

    def __post_init__(self) -> None:
        text("lora_name", self.lora_name)
        integer("lora_int_id", self.lora_int_id, low=1)
        if not isinstance(self.lora_path, str | os.PathLike):
            raise refuse("lora_path", "a hub name or a folder", self.lora_path)


class Adapter(NamedTuple):
    key: bytes  # a hash of its weights
    arrays: dict[str, np.ndarray]  # for a slot, by the paths of the model's arrays


class AdapterLibrary:
    """Reads and checks adapters, on the caller's thread."""

    def __init__(self, layout: AdapterLayout | None, slots: int) -> None:
        self._is_enabled = layout is not None

        def reader(path: Any) -> Callable[[object], Adapter]:
            """It keeps only the latest version."""
            return functools.lru_cache(1)(functools.partial(_read, layout, path))

        self._readers: Any = functools.lru_cache(_KEPT_FOR_EACH_SLOT * slots)(reader)

    def one_each(self, asked: Any, count: int) -> list[Adapter | None]:
        """From a call's `lora_request`, for so many prompts."""
        if isinstance(asked, LoRARequest | None):
            return [self._get(asked)] * count
        expected = f"a LoRARequest, or one or None for each of {count} prompts"
        if isinstance(asked, str) or length("lora_request", asked, expected) != count:
            raise refuse("lora_request", expected, asked)
        if not all(isinstance(own, LoRARequest | None) for own in asked):
            raise refuse("lora_request", expected, asked)
        adapters = {own: self._get(own) for own in dict.fromkeys(asked)}
        return [adapters[own] for own in asked]

    def _get(self, asked: LoRARequest | None) -> Adapter | None:
        if asked is None:
            return None
        if not self._is_enabled:
            raise ValueError("lora_request needs an LLM with enable_lora=True")
        with prefixed(f"the adapter {asked.lora_name!r}"):
            adapter: Adapter = self._readers(asked.lora_path)(_version(asked.lora_path))
        return adapter


def _version(path: str | os.PathLike[str]) -> object:
    """It changes when a folder's files do. A name on the hub has none."""
    files = (Path(path).expanduser() / file for file in (CONFIG, WEIGHTS))
    stats = (file.stat() for file in files if file.is_file())
    return tuple((stat.st_ino, stat.st_size, stat.st_ctime_ns) for stat in stats)


def _read(layout: Any, path: str | os.PathLike[str], _version: object) -> Adapter:
    factors, key = read_adapter(Checkpoint(path, files=[CONFIG]))
    return Adapter(key, layout.arrays(factors))
