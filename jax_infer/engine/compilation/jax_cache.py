"""Keeping compiled programs on disk, in JAX's persistent compilation cache."""

import contextlib
import importlib
import os
import tempfile
import zlib
from pathlib import Path

import jax
from jax.experimental.compilation_cache import compilation_cache

from jax_infer.ops.checks import refuse

_LAST_CHECK = "checked"  # an empty file: entries older than it are known to be whole
_ZSTD_MAGIC = b"\x28\xb5\x2f\xfd"


def use_cache(folder: str | os.PathLike[str]) -> Path:
    """Turn on JAX's persistent compilation cache, for this whole process and for every program."""
    if not isinstance(folder, str | os.PathLike) or folder == "":
        raise refuse("compilation_cache", "a folder", folder)
    path = Path(os.path.expanduser(folder)).absolute()  # noqa: PTH111 (Path's raises on "~nobody")
    try:
        path.mkdir(parents=True, exist_ok=True, mode=0o700)  # what lies there is run as code
        tempfile.TemporaryFile(dir=path).close()
        _delete_damaged_entries(path)
    except OSError as error:
        raise OSError(f"compilation_cache cannot be written at {path}: {error.strerror}") from None
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    if jax.config.jax_compilation_cache_dir != str(path):
        compilation_cache.set_cache_dir(str(path))
        compilation_cache.reset_cache()  # JAX settles on a folder, or on none, at first use
    return path


def _delete_damaged_entries(folder: Path) -> None:
    """JAX writes an entry in place and never replaces one, so one cut short would stay for good."""
    stamp = folder / _LAST_CHECK
    last_check = stamp.stat().st_mtime_ns if stamp.exists() else 0
    newest = last_check
    for entry in folder.glob("*-cache"):
        with contextlib.suppress(FileNotFoundError):  # another process has deleted it
            if (written := entry.stat().st_mtime_ns) >= last_check:
                newest = max(newest, written)
                if not _is_whole(entry.read_bytes()):
                    entry.unlink()
    stamp.touch()
    os.utime(stamp, ns=(newest, newest))


def _is_whole(entry: bytes) -> bool:
    """JAX compresses an entry with zstd if it finds a module for that, and otherwise with zlib."""
    try:
        if not entry.startswith(_ZSTD_MAGIC):
            zlib.decompress(entry)
            return True
        for name in ("compression.zstd", "zstandard"):
            with contextlib.suppress(ImportError):
                importlib.import_module(name).decompress(entry)
                break
    except Exception:  # each of them has an error of its own
        return False
    return True
