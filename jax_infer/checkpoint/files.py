"""The files of a checkpoint, in a folder or on the Hugging Face hub."""

import contextlib
import json
import logging
import os
from collections.abc import Sequence
from pathlib import Path, PurePosixPath
from typing import Any

from jax_infer.checkpoint import hub
from jax_infer.ops.checks import prefixed, refuse

WHOLE, INDEX = "model.safetensors", "model.safetensors.index.json"
PICKLED = "pytorch_model.bin"
GENERATION = "generation_config.json"
TEMPLATE, TOOL_TEMPLATE = "chat_template.jinja", "additional_chat_templates/tool_use.jinja"

TOKENIZER_FILES = [
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    TEMPLATE,
    TOOL_TEMPLATE,
]
_SMALL_FILES = ["config.json", GENERATION, INDEX, *TOKENIZER_FILES]
_POINTER = b"version https://git-lfs"


class Checkpoint:
    """A folder, or a hub model whose weights are downloaded only once they are asked for."""

    def __init__(
        self,
        source: str | os.PathLike[str],
        revision: str | None = None,
        *,
        files: Sequence[str] = _SMALL_FILES,
    ) -> None:
        """From the hub, `files` are downloaded at once."""
        if revision is not None and not (isinstance(revision, str) and revision):
            raise refuse("revision", "the name of a branch, a tag or a commit", revision)
        self.name = os.fspath(source)
        self._kept: dict[str, str | None] = {}
        self.folder = Path(os.path.expanduser(source))  # noqa: PTH111 (Path raises on an unknown user)
        self._on_hub = not (self.name and self.folder.is_dir())
        if self._on_hub:
            if self.folder.is_file():
                raise NotADirectoryError(f"{self.name} is a file: give the checkpoint's folder")
            if not isinstance(source, str) or not hub.NAME.fullmatch(source):
                raise FileNotFoundError(f"there is no folder {self.name!r}")
            self.folder = hub.download(source, revision, [*files], progress=False)
        elif revision is not None:
            raise ValueError(f"a revision is for a model on the hub, and {self.name} is a folder")

    @property
    def commit(self) -> str | None:
        """Of a model on the hub, whose snapshot's folder is named after it."""
        return self.folder.name if self._on_hub else None

    def has(self, file: str) -> bool:
        return os.path.isfile(self.folder / file)  # noqa: PTH113 (Path raises on a long name)

    def keep(self, *files: str) -> None:
        """Read these now, since the folder may be gone or changed by the time they are needed.

        A file that cannot be read raises only then.
        """
        for file in files:
            with contextlib.suppress(OSError, ValueError):
                self._kept[file] = self.text(file)

    def text(self, file: str) -> str | None:
        """The file's text, or None if there is no such file."""
        if file in self._kept:
            return self._kept[file]
        if not self.has(file):
            if (path := self.folder / file).is_symlink():  # as in a copy of a hub's snapshot
                raise FileNotFoundError(f"{path} is a link to {path.readlink()}, which is missing")
            return None
        with self.reading(file):
            self.refuse_pointer(file)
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

    def weight_files(self, *, or_pickled: bool = False) -> tuple[list[str], dict[str, str]]:
        """The safetensors files, all on disk, and the index of tensors if there are shards.

        With `or_pickled`, PyTorch's own file will do where there are none.
        """
        index = self.json(INDEX)
        with self.reading(INDEX):
            weight_map = _weight_map(index) if self.has(INDEX) else {}
        shards = sorted(set(weight_map.values()))
        if shards and self.fetch(shards):
            if self.has(WHOLE) and WHOLE not in shards:
                self.warn(f"reading the shards that {INDEX} names, and not {WHOLE}")
            return shards, weight_map
        # transformers leaves the old index behind when it saves one file in place of shards.
        if not any(map(self.has, shards)) and self.fetch([WHOLE]):
            return [WHOLE], {}
        if or_pickled and not shards and self.fetch([PICKLED]):
            return [PICKLED], {}
        name = f"{self.name}, on the hub or as far as it is cached," if self._on_hub else self.name
        if shards:
            missing = next(file for file in shards if not self.has(file))
            raise FileNotFoundError(f"{name} has no {missing}, which {INDEX} names")
        rest = f" or {PICKLED}" if or_pickled else ", and only safetensors are read"
        raise FileNotFoundError(f"{name} has no {WHOLE} or {INDEX}{rest}")

    def warn(self, message: str) -> None:
        logging.getLogger("jax_infer").warning("%s: %s", self.name, message)

    def reading(self, file: str) -> contextlib.AbstractContextManager[None]:
        """Put the file's name on any `ValueError`."""
        return prefixed(os.path.join(self.name, file))  # noqa: PTH118

    def refuse_pointer(self, file: str) -> None:
        """A clone made without Git LFS has a few lines of text in place of each large file."""
        with (self.folder / file).open("rb") as opened:
            if opened.read(len(_POINTER)) == _POINTER:
                raise ValueError("this is only a Git LFS pointer: run `git lfs pull`")

    def fetch(self, files: list[str]) -> bool:
        """Whether all the files are on disk, after downloading those that are not."""
        if self._on_hub and not all(map(self.has, files)):
            # From the config's commit, even if its branch has moved since.
            hub.download(self.name, self.commit, files, progress=True)
        return all(map(self.has, files))


def _weight_map(index: dict[str, Any]) -> dict[str, str]:
    weight_map = index.get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map:
        raise ValueError("expected a weight_map from tensors to files")
    for file in weight_map.values():
        path = PurePosixPath(str(file).replace("\\", "/"))
        if not isinstance(file, str) or path.is_absolute() or ".." in path.parts or ":" in file:
            raise ValueError(f"{file!r} is not a file inside the checkpoint")
    return weight_map
