"""A checkpoint's tensors, read one at a time from its safetensors files."""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open

from jax_infer.models.checkpoint import INDEX, Checkpoint

_FLOATS = ("F64", "F32", "F16", "BF16")
_ROWS_COMPARED = 256


class Tensors:
    """The files stay open until `closing` is closed."""

    def __init__(self, checkpoint: Checkpoint, closing: contextlib.ExitStack) -> None:
        self._checkpoint = checkpoint
        files, index = checkpoint.weight_files()
        self._shards: dict[str, Any] = {}
        for file in files:
            with self._reading(file):
                # A mapped file would stay in this process's memory, page by page, as it is read.
                shard = safe_open(checkpoint.folder / file, "numpy", backend="pread")
                self._shards[file] = closing.enter_context(shard)
        self._held = {file: set(shard.keys()) for file, shard in self._shards.items()}
        self._list = INDEX if index else files[0]
        self._places = index or dict.fromkeys(self._held[self._list], self._list)

    def __contains__(self, name: str) -> bool:
        return name in self._held.get(self._places.get(name, ""), ())

    def __iter__(self) -> Iterator[str]:
        return filter(self.__contains__, self._places)

    def check(self, name: str, shape: tuple[int, ...]) -> None:
        """Look at the tensor's entry, without reading its values."""
        with self._reading(file := self._places.get(name, self._list)):
            if name not in self:
                raise ValueError(f"the tensor {name} is missing")
            stored = self._shards[file].get_slice(name)
            if (dtype := stored.get_dtype()) not in _FLOATS:
                raise ValueError(
                    f"{name} must hold floats of 16 bits or more, got {dtype}: "
                    "quantised checkpoints are not supported"
                )
            if tuple(stored.get_shape()) != shape:
                raise ValueError(
                    f"{name} must have shape {list(shape)} by config.json, got {stored.get_shape()}"
                )

    def read(self, name: str, *index: slice) -> np.ndarray:
        with self._reading(file := self._places[name]):
            shard = self._shards[file]
            return shard.get_slice(name)[index] if index else shard.get_tensor(name)

    def start_alike(self, name: str, other: str) -> bool:
        """Whether `other` has the shape and the first rows of a matrix that has been checked."""
        with self._reading(self._places[other]):
            a, b = (self._shards[self._places[n]].get_slice(n) for n in (name, other))
            if a.get_shape() != b.get_shape() or b.get_dtype() not in _FLOATS:
                return False
            rows = slice(0, min(a.get_shape()[0], _ROWS_COMPARED))
            return np.array_equal(a[rows], b[rows])

    @contextlib.contextmanager
    def _reading(self, file: str) -> Iterator[None]:
        with self._checkpoint.reading(file):
            try:
                yield
            except SafetensorError as error:
                self._checkpoint.refuse_pointer(file)
                raise ValueError(f"truncated, or not safetensors: {error}") from None
