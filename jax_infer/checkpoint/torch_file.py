"""The tensors in a file from `torch.save`, which is how some EAGLE-3 heads are published.

It is a zip file with a pickle, and with a member for the bytes of each tensor's storage. A pickle
can name any function to call. This reader knows only the few names that a dict of tensors needs,
so no code from the file is ever run.
"""

import collections
import contextlib
import math
import pickle
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple

import jax.numpy as jnp
import numpy as np

# By PyTorch's class: the name that safetensors has for it, and the dtype.
_STORAGES: dict[str, tuple[str, Any]] = {
    "DoubleStorage": ("F64", np.float64),
    "FloatStorage": ("F32", np.float32),
    "HalfStorage": ("F16", np.float16),
    "BFloat16Storage": ("BF16", jnp.bfloat16),
    "LongStorage": ("I64", np.int64),
    "IntStorage": ("I32", np.int32),
    "ShortStorage": ("I16", np.int16),
    "CharStorage": ("I8", np.int8),
    "ByteStorage": ("U8", np.uint8),
    "BoolStorage": ("BOOL", np.bool_),
}


class _Storage(NamedTuple):
    archive: zipfile.ZipFile
    member: str
    kind: str


class _Tensor(NamedTuple):
    """With the methods of what safetensors' `get_slice` gives."""

    storage: _Storage
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    def get_shape(self) -> list[int]:
        return list(self.shape)

    def get_dtype(self) -> str:
        return _STORAGES[self.storage.kind][0]

    def __getitem__(self, index: Any) -> Any:
        archive, member, kind = self.storage
        dtype = np.dtype(_STORAGES[kind][1])
        with _as_value_error():
            data, size = archive.read(member), dtype.itemsize
            if math.prod(self.shape) * size > len(data):
                raise ValueError(f"{member} is too short")
            strides = [stride * size for stride in self.strides]
            # NumPy checks that every entry lies within the data.
            return np.ndarray(self.shape, dtype, data, self.offset * size, strides)[index]


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: IO[bytes], archive: zipfile.ZipFile, folder: str) -> None:
        super().__init__(file)
        self._archive, self._folder = archive, folder

    def find_class(self, module: str, name: str) -> Any:
        match module, name:
            case "collections", "OrderedDict":
                return collections.OrderedDict
            case "torch._utils", "_rebuild_tensor_v2":
                return lambda storage, at, shape, strides, *_: _Tensor(
                    _Storage(*storage), at, tuple(map(int, shape)), strides
                )
            case "torch._utils", "_rebuild_parameter":
                return lambda tensor, *_: tensor
            case "torch", _ if name in _STORAGES:
                return name
        raise ValueError(f"it holds a {module}.{name}")

    def persistent_load(self, pid: Any) -> _Storage:
        _, kind, key, *_ = pid
        return _Storage(self._archive, f"{self._folder}data/{key}", kind)


class TorchFile:
    """With the methods of what safetensors' `safe_open` gives."""

    def __init__(self, path: Path) -> None:
        with contextlib.ExitStack() as closing:
            file = closing.enter_context(path.open("rb"))
            with _as_value_error():
                archive = zipfile.ZipFile(file)
                folder = archive.namelist()[0].partition("/")[0] + "/"
                saved = _Unpickler(archive.open(f"{folder}data.pkl"), archive, folder).load()
                self._tensors = {str(k): x for k, x in saved.items() if isinstance(x, _Tensor)}
            self.close = closing.pop_all().close

    def keys(self) -> list[str]:
        return list(self._tensors)

    def get_slice(self, name: str) -> _Tensor:
        return self._tensors[name]

    def get_tensor(self, name: str) -> np.ndarray:
        return np.asarray(self._tensors[name][...])


@contextlib.contextmanager
def _as_value_error() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # a damaged zip file or pickle can raise nearly anything
        expected = "a dict of tensors in the zip format of torch.save"
        raise ValueError(f"truncated, or not {expected}: {error}") from None
