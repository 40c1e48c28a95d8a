"""What a round of speculation costs at the 8B shape, in jax_infer and in vLLM.

The EAGLE-3 head has random weights and its guesses are never right, so this shows costs and never
a gain. With a fixed draft length, each round then gives one token, as a plain step does. One
library's engines fill an H200, so the libraries run one after the other.
"""

import argparse
import contextlib
import tempfile
from collections.abc import Iterable, Iterator
from typing import Any, TypeAlias

import numpy as np

from benchmarks.support import engines
from benchmarks.support.engines import Engine
from benchmarks.support.shapes import SHAPES, Shape

SHAPE, DRAFTS = SHAPES["8b"], 4
FOR_ONE_REQUEST = SHAPE._replace(kv_cache_bytes=2**30)
RUNS = {"single": 3, "batch": 2, "mixed": 1}  # that are timed, after one of `single` that is not
# A library's engines, each with its workloads and the arguments of its `Engine`
Variants: TypeAlias = dict[str, tuple[Iterable[str], tuple[Any, ...]]]


def of_jax_infer(cache: str) -> Variants:
    def engine(shape: Shape, **speculation: Any) -> tuple[Any, ...]:
        config = speculation and speculation | {"num_speculative_tokens": DRAFTS}
        return engines.start_jax_infer, shape, engines.gpu_bytes(), cache, None, config

    return {
        "plain": (RUNS, engine(SHAPE)),
        "adaptive": (RUNS, engine(SHAPE, adaptive=True)),
        "fixed": (["single"], engine(FOR_ONE_REQUEST, adaptive=False)),
    }


def of_vllm(folder: str) -> Variants:
    start = engines.start_vllm, FOR_ONE_REQUEST, folder
    return {"plain": (["single"], start), "fixed": (["single"], (*start, DRAFTS))}


def measure(library: str, variants: Variants) -> Iterator[dict[str, Any]]:
    """The engines take turns. "plain" starts first, so that all use the kernels that it tuned."""
    with contextlib.ExitStack() as stack:
        running = {}
        for name, (_, start) in variants.items():
            running[name] = stack.enter_context(Engine(*start))
            running["plain"].wait_until_started()
        for engine in running.values():
            engine.wait_until_started()
            engine.time("single", 0)
        for workload, runs in RUNS.items():
            names = [name for name, (workloads, _) in variants.items() if workload in workloads]
            turns = [[running[n].time(workload, 1 + run) for n in names] for run in range(runs)]
            for name, seconds in zip(names, np.round(turns, 4).T.tolist(), strict=True):
                print(library, name, workload, seconds, flush=True)
                yield {"library": library, "engine": name, "workload": workload, "seconds": seconds}


def main() -> None:
    from benchmarks.support import record

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--no-vllm", action="store_true", help="leave vLLM out")
    args, rows = record.parse("rounds", parser), []
    libraries = {"jax_infer": of_jax_infer} | ({} if args.no_vllm else {"vllm": of_vllm})
    for library, variants in libraries.items():
        with tempfile.TemporaryDirectory() as folder:
            for row in measure(library, variants(folder)):
                rows.append(row)  # saved as they come, in case the run is cut short
                record.write("rounds", args, rows, *["vllm"] * (not args.no_vllm))


if __name__ == "__main__":
    main()
