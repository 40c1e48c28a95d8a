"""What a round of speculation costs at the 8B shape, in jax_infer and in vLLM.

The EAGLE-3 head has random weights and its guesses are never right, so this shows costs and never
a gain. With a fixed draft length, each round then gives one token, as a plain step does. The
engines do not fit on a card together, so they run one after another.
"""

import argparse
import statistics
import tempfile
from collections.abc import Iterator
from typing import Any

from benchmarks.support import engines
from benchmarks.support.engines import Engine
from benchmarks.support.workloads import SHAPES

SHAPE, DRAFTS = SHAPES["8b"], 4
RUNS = {"single": 3, "batch": 2, "mixed": 1}  # that are timed, after one of `single` that is not


def measure(with_vllm: bool) -> Iterator[dict[str, Any]]:
    fixed = {"num_speculative_tokens": DRAFTS, "adaptive": False}
    with tempfile.TemporaryDirectory() as cache, tempfile.TemporaryDirectory() as folder:
        ours = engines.start_jax_infer, SHAPE, engines.gpu_bytes(), cache, None
        variants: dict[str, tuple[Any, ...]] = {
            "plain": (RUNS, *ours, None),
            "adaptive": (RUNS, *ours, fixed | {"adaptive": True}),
            "fixed": (["single"], *ours, fixed),
        }
        if with_vllm:
            theirs = ["single"], engines.start_vllm, SHAPE, folder
            variants |= {"vllm plain": (*theirs, None), "vllm fixed": (*theirs, DRAFTS)}
        for name, (workloads, *start) in variants.items():
            with Engine(*start) as engine:
                engine.wait_until_started()
                engine.time("single", 0)
                for workload in workloads:
                    seconds = [
                        round(engine.time(workload, 1 + i), 4) for i in range(RUNS[workload])
                    ]
                    print(name, workload, statistics.median(seconds), flush=True)
                    yield {"engine": name, "workload": workload, "seconds": seconds}


def main() -> None:
    from benchmarks.support import record

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--no-vllm", action="store_true", help="leave vLLM out")
    args, rows = record.parse("rounds", parser), []
    for row in measure(not args.no_vllm):  # saved as they come, in case the run is cut short
        rows.append(row)
        record.write("rounds", args, rows, *["vllm"] * (not args.no_vllm))


if __name__ == "__main__":
    main()
