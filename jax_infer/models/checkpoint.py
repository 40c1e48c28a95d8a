"""The files of a checkpoint, in a folder or on the Hugging Face hub."""

import contextlib
import json
import os
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Any

import huggingface_hub
from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError
from tqdm.auto import tqdm

_SMALL_FILES = [
    "config.json",
    "generation_config.json",
    "model.safetensors.index.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
]
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


class Checkpoint:
    """A folder, or a hub model whose weights are downloaded only once they are asked for."""

    def __init__(self, source: str | os.PathLike[str]) -> None:
        self.name = os.fspath(source)
        self.folder = Path(os.path.expanduser(source))  # noqa: PTH111 (Path raises on an unknown user)
        self._on_hub = not (self.name and self.folder.is_dir())
        if self._on_hub:
            if self.folder.is_file():
                raise NotADirectoryError(f"{self.name} is a file: give the checkpoint's folder")
            if not isinstance(source, str) or not _HUB_NAME.fullmatch(source):
                raise FileNotFoundError(f"there is no folder {self.name!r}")
            self.folder = self._download(_SMALL_FILES, revision=None, bar=_Hidden)

    def has(self, file: str) -> bool:
        return (self.folder / file).exists()

    def text(self, file: str) -> str | None:
        """The file's text, or None if there is no such file."""
        if not self.has(file):
            return None
        with self.reading(file):
            data = (self.folder / file).read_bytes()
            # Editors leave byte-order marks, and PowerShell writes UTF-16.
            return data.decode(json.detect_encoding(data))

    def json(self, file: str, *, required: bool = False) -> dict[str, Any]:
        text = self.text(file)
        if text is None:
            if required:
                raise FileNotFoundError(f"{self.name} has no {file}")
            return {}
        with self.reading(file):
            try:
                content = json.loads(text)
            except (json.JSONDecodeError, RecursionError) as error:
                raise ValueError(f"not valid JSON: {error}") from None
            if not isinstance(content, dict):
                raise ValueError(f"expected a JSON object, got {type(content).__name__}")
            return content

    def weight_files(self) -> tuple[list[str], dict[str, str]]:
        """The safetensors files, all on disk, and the index of tensors if there are shards."""
        index_file = "model.safetensors.index.json"
        index = self.json(index_file)
        with self.reading(index_file):
            weight_map = _weight_map(index) if index else {}
        files = sorted(set(weight_map.values())) or ["model.safetensors"]
        if self._on_hub and not all(map(self.has, files)):
            # A snapshot's folder is named after its commit, so the weights match the config.
            self._download(files, revision=self.folder.name, bar=_OnTerminal)
        for file in files:
            if not self.has(file):
                raise FileNotFoundError(f"{self.name} has no {file} (only safetensors are read)")
        return files, weight_map

    @contextlib.contextmanager
    def reading(self, file: str) -> Iterator[None]:
        """Put the file's name on any `ValueError`."""
        try:
            yield
        except ValueError as error:
            raise ValueError(f"{os.path.join(self.name, file)}: {error}") from None  # noqa: PTH118

    def _download(self, files: list[str], revision: str | None, bar: type[tqdm]) -> Path:
        try:
            folder = huggingface_hub.snapshot_download(
                self.name, revision=revision, allow_patterns=files, tqdm_class=bar
            )
        except GatedRepoError as error:
            raise PermissionError(
                f"{self.name} is gated: accept its terms on the hub, then run `hf auth login`"
            ) from error
        except RepositoryNotFoundError as error:
            raise FileNotFoundError(
                f"{self.name!r} is neither a folder nor a model that you can see on the hub"
            ) from error
        except Exception as error:  # the hub's versions raise from different HTTP libraries
            cause = (str(error).strip().splitlines() or [type(error).__name__])[0]
            raise FileNotFoundError(
                f"{self.name!r} is not a folder, and the hub did not deliver it: {cause}"
            ) from error
        return Path(folder)


def _weight_map(index: dict[str, Any]) -> dict[str, str]:
    weight_map = index.get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map:
        raise ValueError("expected a weight_map from tensors to files")
    for file in weight_map.values():
        path = PurePosixPath(str(file).replace("\\", "/"))
        if not isinstance(file, str) or path.is_absolute() or ".." in path.parts or ":" in file:
            raise ValueError(f"{file!r} is not a file inside the checkpoint")
    return weight_map


class _Hidden(tqdm):
    hidden: bool | None = True

    def __init__(self, *args: Any, **options: Any) -> None:
        options.pop("name", None)  # the hub's own addition to tqdm
        options["disable"] = self.hidden
        super().__init__(*args, **options)


class _OnTerminal(_Hidden):
    hidden = None
