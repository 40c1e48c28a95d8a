"""The workloads through jax_infer and vLLM in one run, each beside the least time it could take.

A shape's engines start side by side, and then take turns at the GPU. If they do not both fit, one
runs after the other. Choose shapes and workloads to spend less time:
`python -m benchmarks.versus_vllm --shapes 1b --workloads single batch`.
A run replaces the whole file of results of each shape that it times.
"""

import argparse
import concurrent.futures
import contextlib
import multiprocessing
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from benchmarks.support import engines
from benchmarks.support.engines import Engine
from benchmarks.support.shapes import SHAPES, Shape
from benchmarks.support.workloads import WORKLOADS, Ceilings, floor_seconds

_FEWEST_SHORT_RUNS, _MOST_RUNS = 3, 9


def parser() -> argparse.ArgumentParser:
    flags = argparse.ArgumentParser(description=__doc__)
    add = flags.add_argument
    add("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES))
    add("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    add("--baseline", type=Path, metavar="FOLDER", help="also time this checkout of jax_infer")
    add("--no-vllm", action="store_true", help="skip the slow start of vLLM, and save nothing")
    add("--seconds", type=float, default=2.5, help="repeat a workload until it has run this long")
    return flags


def measure_ceilings() -> Ceilings:
    """From a large copy, counting the bytes read and written, and a large bfloat16 product."""
    import torch

    def seconds(work: Callable[[], object]) -> float:
        times = []
        for _ in range(4):
            start = time.perf_counter()
            for _ in range(10):
                work()
            torch.cuda.synchronize()
            times.append((time.perf_counter() - start) / 10)
        return min(times)

    size = 8192
    matrix = torch.randn(size, size, dtype=torch.bfloat16, device="cuda")
    source, target = matrix.repeat(16, 1), matrix.repeat(16, 1)
    copy, product = seconds(lambda: target.copy_(source)), seconds(lambda: matrix @ matrix)
    return Ceilings(2 * source.nbytes / copy, 2 * size**3 / product)


@contextlib.contextmanager
def started(shape: Shape, args: argparse.Namespace) -> Iterator[dict[str, Engine]]:
    checkouts = {"jax_infer": None} | (
        {"baseline": args.baseline.resolve()} if args.baseline else {}
    )
    with contextlib.ExitStack() as running:
        cache, folder = (running.enter_context(tempfile.TemporaryDirectory()) for _ in range(2))
        vllm, ready = None, {}
        if not args.no_vllm:
            vllm = running.enter_context(Engine(engines.start_vllm, shape, folder))
        # In turn and with one cache, so that the second takes the first's autotuned kernels.
        for name, checkout in checkouts.items():
            engine = Engine(engines.start_jax_infer, shape, engines.gpu_bytes(), cache, checkout)
            ready[name] = running.enter_context(engine)
            print(f"{name} started in {engine.wait_until_started():.0f} s", flush=True)
        if vllm:
            print(f"vllm started in {vllm.wait_until_started():.0f} s", flush=True)
            ready["vllm"] = vllm
        yield ready


def compare(running: dict[str, Engine], workload: str, budget: float) -> dict[str, list[float]]:
    """After a run that is not timed, the engines take turns, so that drift touches all alike."""

    def timed(name: str, run: int) -> float:
        try:
            return round(running[name].time(workload, run), 4)
        except (RuntimeError, TimeoutError) as error:
            error.add_note(f"The engine is {name}.")
            raise

    for name in running:
        timed(name, 0)
    seconds: dict[str, list[float]] = {name: [] for name in running}
    for run in range(1, _MOST_RUNS + 1):
        for name in running:
            seconds[name].append(timed(name, run))
        first = next(iter(seconds.values()))
        if sum(first) >= budget and (run >= _FEWEST_SHORT_RUNS or min(first) >= budget):
            break
    return seconds


def timings(shape: Shape, args: argparse.Namespace) -> Iterator[dict[str, list[float]]]:
    """For each workload, each engine's seconds."""
    earlier: list[dict[str, list[float]]] = [{} for _ in args.workloads]
    if not args.no_vllm and 2 * engines.needed_bytes(shape) > engines.gpu_bytes():
        with (
            tempfile.TemporaryDirectory() as folder,
            Engine(engines.start_vllm, shape, folder) as vllm,
        ):
            vllm.wait_until_started()
            earlier = [compare({"vllm": vllm}, name, args.seconds) for name in args.workloads]
        args = argparse.Namespace(**vars(args) | {"no_vllm": True})
    with started(shape, args) as running:
        for name, others in zip(args.workloads, earlier, strict=True):
            yield compare(running, name, args.seconds) | others


def measure(shape: Shape, args: argparse.Namespace, ceilings: Ceilings) -> Iterator[dict[str, Any]]:
    for seconds, name in zip(timings(shape, args), args.workloads, strict=True):
        floor = round(floor_seconds(shape, WORKLOADS[name], ceilings), 4)
        medians = (f"{e} {statistics.median(s):.3f} of {s}" for e, s in seconds.items())
        print(shape.name, name, f"floor {floor:.3f}", *medians, sep="; ", flush=True)
        yield {"shape": shape.name, "workload": name, "floor": floor} | seconds


def main() -> None:
    from benchmarks.support import record

    args = record.parse("versus_vllm", parser())
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        ceilings = pool.submit(measure_ceilings).result()  # whose memory goes with its process
    results: dict[str, Any] = {
        "ceilings": ceilings._asdict(),
        "vllm_samples_with_flashinfer": engines.vllm_samples_with_flashinfer(),
        "baseline": args.baseline and args.baseline.resolve().name,
    }
    for shape in args.shapes:
        results["rows"] = []
        for row in measure(SHAPES[shape], args, ceilings):
            results["rows"].append(row)  # saved as they come, in case the run is cut short
            if not args.no_vllm:
                record.write(f"versus_vllm_{shape}", args, results, "vllm")


if __name__ == "__main__":
    main()
