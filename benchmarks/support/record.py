"""The command line that the benchmarks share, and the JSON that they write."""

import argparse
import datetime
import importlib.util
import json
import os
import platform
import re
import subprocess
from collections.abc import Callable
from importlib import metadata
from pathlib import Path
from typing import Any

import jax

RESULTS = Path(__file__).parents[1] / "results"

_PACKAGES = ("jax", "jaxlib", "flax", "torch", "transformers")  # as far as they are installed


def run(name: str, measure: Callable[[], Any], *peers: str) -> None:
    write(name, parse(name, argparse.ArgumentParser()), measure(), *peers)


def parse(
    name: str, parser: argparse.ArgumentParser, *, needs_gpu: bool = True
) -> argparse.Namespace:
    """The flags that every benchmark has, beside those of its own parser."""
    parser.prog = f"python -m benchmarks.{name}"
    parser.add_argument("--out", type=Path, default=RESULTS, help="the folder for the results")
    parser.add_argument("--commit", help="the commit to record, where git cannot tell")
    args = parser.parse_args()
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # PyTorch shares the card
    if needs_gpu and jax.default_backend() != "gpu":
        parser.exit(1, "the benchmarks need an NVIDIA GPU\n")
    args.commit = args.commit or _commit()
    args.out.mkdir(parents=True, exist_ok=True)
    return args


def write(name: str, args: argparse.Namespace, results: Any, *peers: str) -> None:
    installed = filter(importlib.util.find_spec, _PACKAGES)
    record = {
        "gpu": jax.devices()[0].device_kind,
        "cpu": _cpu(),
        "cores": os.cpu_count(),
        "date": datetime.date.today().isoformat(),
        "commit": args.commit,
        "versions": {"python": platform.python_version()}
        | {package: metadata.version(package) for package in (*installed, *peers)},
    }
    text = json.dumps(record | {"results": results}, indent=1)
    (args.out / f"{name}.json").write_text(text + "\n")


def _cpu() -> str:
    """The host sets the pace of small steps."""
    name = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return name[1] if name else platform.machine()


def _commit() -> str:
    command = ["git", "describe", "--always", "--dirty"]
    return subprocess.check_output(command, cwd=Path(__file__).parent, text=True).strip()
