"""The mixed workload from streaming clients, through our server and `vllm serve` in one run.

First all the requests arrive at once. Then they arrive at random, at half the rate that the slower
server managed. It also times our engine offline: on that workload, and with a schema on each row.
"""

import argparse
import contextlib
import itertools
import json
import shutil
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.support import engines
from benchmarks.support.clients import Clients, Request
from benchmarks.support.shapes import SHAPES, Shape
from benchmarks.support.workloads import WORKLOADS, Workload

MIXED = WORKLOADS["mixed"]
_CLIENT_PROCESSES, _OFFLINE_RUNS = 4, 3

_until_exit = contextlib.ExitStack()


def parser() -> argparse.ArgumentParser:
    flags = argparse.ArgumentParser(description=__doc__)
    add = flags.add_argument
    add("--shapes", nargs="+", choices=SHAPES, default=["1b", "bamba"])
    add("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a byte-level one")
    add("--no-vllm", action="store_true", help="skip the slow start of vLLM, and save nothing")
    add("--seconds", type=float, default=15, help="the longest that requests arrive at half rate")
    return flags


def write_tokenizer(source: str, vocab_size: int, folder: Path) -> None:
    """That tokenizer, filled up with pairs of its words, so that every token has a text."""
    from jax_infer.checkpoint.files import Checkpoint

    checkpoint = Checkpoint(source)
    spec = checkpoint.json("tokenizer.json", required=True)
    vocab = spec["model"]["vocab"]
    words = [word for word in vocab if word.isalpha()]
    pairs = (a + b for gap in itertools.count(1) for a, b in zip(words, words[gap:], strict=False))
    while len(vocab) < vocab_size:
        vocab.setdefault(next(pairs), len(vocab))
    (folder / "tokenizer.json").write_text(json.dumps(spec))
    (folder / "tokenizer_config.json").write_text(
        json.dumps(checkpoint.json("tokenizer_config.json"))
    )


def start_jax_infer(shape: Shape, gpu_bytes: int, folder: Path, port: int) -> engines.Generate:
    llm = engines.jax_infer_llm(shape, gpu_bytes, str(folder / "cache"), tokenizer=folder)
    from jax_infer.cli.serve import tune_process  # only now that JAX's share of the GPU is set
    from jax_infer.server import serving

    tune_process()
    _until_exit.enter_context(serving(llm, port=port))
    return engines.generating(llm, detokenize=False)


@contextlib.contextmanager
def vllm_serve(shape: Shape, folder: Path, port: int) -> Iterator[subprocess.Popen[bytes]]:
    (folder / "config.json").write_text(json.dumps(engines.vllm_config(shape)))
    options = engines.vllm_options(shape) | {"host": "127.0.0.1", "port": port}
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", str(folder), *flags]
    engines.set_vllm_environment()
    with subprocess.Popen([*command, "--disable-uvicorn-access-log"]) as process:
        try:
            yield process
        finally:
            process.terminate()


def wait_for_port(port: int, process: subprocess.Popen[bytes]) -> None:
    while process.poll() is None:
        with socket.socket() as probe:
            if probe.connect_ex(("127.0.0.1", port)) == 0:
                return
        time.sleep(0.5)
    raise RuntimeError("vllm serve has failed: its error is above")


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])


def requests(
    workload: Workload, vocab_size: int, run: int, per_second: float = np.inf
) -> list[Request]:
    """Each run has prompts of its own, so that no prefix is cached."""
    prompts = workload.prompts(vocab_size, [run, *b"serve"])
    arrivals = np.random.default_rng(run).exponential(1 / per_second, len(prompts)).cumsum()
    return list(map(Request, arrivals.tolist(), prompts, workload.output_lengths))


def compare(ports: dict[str, int], vocab_size: int, seconds: float) -> dict[str, Any]:
    with Clients(_CLIENT_PROCESSES) as clients:
        for port in ports.values():
            clients.send(port, requests(MIXED.warm_up(), vocab_size, 0))
        at_once = {
            name: clients.send(port, requests(MIXED, vocab_size, 1)) for name, port in ports.items()
        }
        slowest = min(figures["tokens_per_second"] for figures in at_once.values())
        rate = slowest / statistics.mean(MIXED.output_lengths) / 2
        spread = [r for r in requests(MIXED, vocab_size, 2, rate) if r.arrival < seconds]
        at_half = {name: clients.send(port, spread) for name, port in ports.items()}
    return {"at_once": at_once, "requests_per_second": round(rate, 1), "at_half": at_half}


def measure(shape: Shape, args: argparse.Namespace) -> dict[str, Any]:
    with contextlib.ExitStack() as running:
        folder = Path(running.enter_context(tempfile.TemporaryDirectory()))
        write_tokenizer(args.tokenizer, vocab_size := shape.config["vocab_size"], folder)
        ports, vllm = {"jax_infer": free_port()}, None
        if not args.no_vllm:
            ports["vllm"], own = free_port(), shutil.copytree(folder, folder / "vllm")
            vllm = running.enter_context(vllm_serve(shape, own, ports["vllm"]))
        options = engines.gpu_bytes(), folder, ports["jax_infer"]
        ours = running.enter_context(engines.Engine(start_jax_infer, shape, *options))
        ours.wait_until_started()
        if vllm:
            wait_for_port(ports["vllm"], vllm)
        offline = {
            name: [round(ours.time(name, run), 4) for run in range(runs + 1)][1:]
            for name, runs in (("mixed", 1), ("batch", _OFFLINE_RUNS), ("schema", _OFFLINE_RUNS))
        }
        return {"shape": shape.name, "offline": offline} | compare(ports, vocab_size, args.seconds)


def main() -> None:
    from benchmarks.support import record

    args = record.parse("versus_vllm_serve", parser())
    for shape in args.shapes:
        print(row := measure(SHAPES[shape], args), flush=True)
        if not args.no_vllm:
            record.write(f"versus_vllm_serve_{shape}", args, row, "vllm")


if __name__ == "__main__":
    main()
