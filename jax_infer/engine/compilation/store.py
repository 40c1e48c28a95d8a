"""Finished programs on disk, under names that take no tracing to work out.

JAX's own cache is keyed by the lowered program, so a hit still costs the tracing and lowering,
which are most of a start. An entry here is keyed by all that goes into those: see `fingerprint.py`.
"""

import hashlib
import logging
import pickle
import tempfile
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
from jax.experimental import serialize_executable

from jax_infer.engine.compilation.fingerprint import of_jax_config

_DIGEST_BYTES = hashlib.sha256().digest_size


class ProgramStore:
    """A file is a SHA-256 of its name and the rest, and then a pickle of the serialised program."""

    def __init__(self, folder: Path, fingerprint: str, devices: list[Any]) -> None:
        self._folder, self._fingerprint, self._devices = folder, fingerprint, devices

    def load_or_make(
        self, description: object, make: Callable[[dict[str, Any]], jax.stages.Compiled]
    ) -> jax.stages.Compiled:
        """`description` tells this engine's programs apart, by its `repr`.

        `make` compiles the program with the options that it is given.
        """
        key = repr((self._fingerprint, of_jax_config(), description))
        path = self._folder / f"{hashlib.sha256(key.encode()).hexdigest()}.program"
        try:
            return self._load(path)
        except Exception as error:  # it is missing or damaged
            logging.getLogger("jax_infer").debug("compiling anew: %r", error)
        # A CPU program that came from JAX's cache serialises without its code, and then fails when
        # it is run. An option that has no effect, with a new value, makes that cache miss.
        program = make({"xla_dump_emitter_re": uuid.uuid4().hex})
        try:
            self._save(path, program)
        except Exception as error:  # the program itself is good
            logging.getLogger("jax_infer").warning("a compiled program was not kept: %s", error)
        return program

    def _load(self, path: Path) -> jax.stages.Compiled:
        entry = path.read_bytes()
        digest, payload = entry[:_DIGEST_BYTES], entry[_DIGEST_BYTES:]
        if digest != _digest(path, payload):
            raise ValueError(f"{path} is damaged")
        serialized, in_tree, out_tree = pickle.loads(payload)
        return serialize_executable.deserialize_and_load(
            serialized, in_tree, out_tree, self._devices[0].client, self._devices
        )

    def _save(self, path: Path, program: jax.stages.Compiled) -> None:
        payload = pickle.dumps(serialize_executable.serialize(program))
        with tempfile.TemporaryDirectory(dir=self._folder) as scratch:
            (whole := Path(scratch, path.name)).write_bytes(_digest(path, payload) + payload)
            whole.replace(path)


def _digest(path: Path, payload: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + payload).digest()
