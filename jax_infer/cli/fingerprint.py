"""Telling whether a stored result answers a line. Files hold these digests: never change them."""

import argparse
import hashlib
import json
import os
from pathlib import Path

from jax_infer.cli.job_input import Line

_SAMPLES, _SAMPLE_BYTES = 256, 1024  # of each file of weights
_SETTINGS = (
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
)


def of_model(args: argparse.Namespace) -> str:
    """A folder counts by what it holds, since many are called "final" and any may be moved."""
    options = args.revision, args.dtype, args.state_dtype, args.max_model_len
    digest = hashlib.sha256(json.dumps(options).encode())
    folder = Path(os.path.expanduser(args.model))  # noqa: PTH111 (Path's raises on "~nobody")
    if not (folder / "config.json").is_file():
        digest.update(os.fsencode(args.model))
        return digest.hexdigest()
    for path in filter(Path.is_file, (folder / name for name in _SETTINGS)):
        digest.update(b"".join(path.read_bytes().split()))
    for path in sorted(folder.glob("*.safetensors")):
        with path.open("rb") as file:
            for sample in range(_SAMPLES):
                file.seek(path.stat().st_size * sample // _SAMPLES)
                digest.update(file.read(_SAMPLE_BYTES))
    return digest.hexdigest()


def of_line(line: Line, model: str) -> str:
    asked = model, line.copied, line.prompt, line.variables, line.settings
    return hashlib.sha256(json.dumps(asked, sort_keys=True).encode()).hexdigest()[:16]
