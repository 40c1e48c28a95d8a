"""Writing a checkpoint's folder, so that a failure leaves what was there."""

import contextlib
import filecmp
import json
import os
import re
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from jax_infer.checkpoint.files import GENERATION, INDEX, TEMPLATE, WHOLE

# What goes with a model's weights, as patterns.
_COMPANIONS = (
    GENERATION,
    TEMPLATE,
    "additional_chat_templates/*.jinja",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "tokenizer.model",
    "vocab.json",
    "merges.txt",
)
_WEIGHTS = re.compile(r"model(-\d+-of-\d+)?\.safetensors(\.index\.json)?")
_SHARD_BYTES = 5 * 10**9  # the host holds one shard at a time


def write_tensors(folder: Path, tensors: Iterable[tuple[str, np.ndarray]]) -> None:
    shards: list[list[str]] = []
    total = 0
    for shard in _in_shards(tensors):
        save_file(shard, folder / f"{len(shards)}.part", metadata={"format": "pt"})
        shards.append(list(shard))
        total += sum(tensor.nbytes for tensor in shard.values())
        shard.clear()
    files = [f"model-{i + 1:05}-of-{len(shards):05}.safetensors" for i in range(len(shards))]
    for index, file in enumerate(files if len(files) > 1 else [WHOLE]):
        # safetensors makes files that only their owner can read.
        shutil.copymode(folder / "config.json", part := folder / f"{index}.part")
        part.rename(folder / file)
    if len(files) > 1:
        weight_map = {n: file for file, names in zip(files, shards, strict=True) for n in names}
        write_json(folder / INDEX, {"metadata": {"total_size": total}, "weight_map": weight_map})


def _in_shards(tensors: Iterable[tuple[str, np.ndarray]]) -> Iterator[dict[str, np.ndarray]]:
    shard, size = dict[str, np.ndarray](), 0
    for name, tensor in tensors:
        if shard and size + tensor.nbytes > _SHARD_BYTES:
            yield shard
            shard, size = {}, 0
        shard[name], size = np.ascontiguousarray(tensor), size + tensor.nbytes
    yield shard


def write_json(path: Path, content: object) -> None:
    """A config that was written in Python may hold NumPy's numbers."""
    path.write_text(
        json.dumps(content, indent=2, default=lambda x: x.tolist()) + "\n", encoding="utf-8"
    )


def copy_companions(source: Path, new: Path, folder: Path) -> None:
    """Copy the source's tokenizer and the like into `new`, on their way to `folder`.

    Those that only `folder` has will stay there, so they must not belong to another tokenizer.
    """
    names, ours, theirs = _companions(source), folder / "tokenizer.json", source / "tokenizer.json"
    if not names:
        raise FileNotFoundError(f"{source} has no tokenizer, chat template or {GENERATION} to copy")
    left = _companions(folder) - names
    if (
        left
        and ours.is_file()
        and theirs.is_file()
        and not filecmp.cmp(ours, theirs, shallow=False)
    ):
        raise FileExistsError(
            f"{folder / min(left)} belongs to another tokenizer than the source's: delete it, or "
            "save to another folder"
        )
    for name in names:
        (new / name).parent.mkdir(exist_ok=True)
        shutil.copyfile(source / name, new / name)


def _companions(folder: Path) -> set[Path]:
    return {path.relative_to(folder) for pattern in _COMPANIONS for path in folder.glob(pattern)}


@contextlib.contextmanager
def replacing(folder: Path, *, keeps_weights: bool = False) -> Iterator[Path]:
    """A place to write new files. They then take the place of the checkpoint in `folder`.

    Its other files stay. The old checkpoint is moved aside before any new file is moved in, so even
    a crash cannot leave a mixture that loads.
    """
    folder.mkdir(parents=True, exist_ok=True)
    work = Path(tempfile.mkdtemp(prefix=".saving-", dir=folder))
    new, old = work / "new", work / "old"
    moves: list[tuple[Path, Path]] = []
    try:
        new.mkdir()
        yield new
        written = [path.relative_to(new) for path in new.rglob("*") if path.is_file()]
        stale = {Path(path.name) for path in folder.iterdir() if _WEIGHTS.fullmatch(path.name)}
        stale = set() if keeps_weights else stale
        stale |= {name for name in written if (folder / name).exists()}
        planned = [(folder / name, old / name) for name in sorted(stale, key=_config_first)]
        planned += [
            (new / name, folder / name) for name in sorted(written, key=_config_first)[::-1]
        ]
        for source, target in planned:
            target.parent.mkdir(exist_ok=True, parents=True)
            moves.append((source, target))
            source.rename(target)
    except BaseException:
        for source, target in reversed(moves):
            if not os.path.lexists(source):
                target.rename(source)
        shutil.rmtree(work)
        raise
    shutil.rmtree(work)


def _config_first(name: Path) -> bool:
    """Nothing loads without config.json, so it is the first to go and the last to come."""
    return name.name not in ("config.json", "adapter_config.json")
