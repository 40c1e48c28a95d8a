"""Where the time of the engine's steps goes, from a profiler trace."""

import collections
import itertools
from collections.abc import Sequence
from typing import Any

from benchmarks.support.timer import Launch

PHASES = "dense layers", "attention", "Mamba2's scan", "the rest of the model", "logits", "sampling"
GAPS = "idle between programs", "idle within programs"

_FORWARD, _DRAW = "jit_forward", "jit_draw"
_MATRIX_PRODUCTS = "gemm", "nvjet", "cutlass", "dot", "splitK"


def prompt_and_decode_steps(launches: Sequence[Launch]) -> tuple[list[list[Launch]], ...]:
    """The launches of each step up to the last one with a prompt in it, and of each after that."""
    steps: list[list[Launch]] = []
    previous = _DRAW
    for launch in launches:
        if launch.program in (_FORWARD, _DRAW):
            if (previous, launch.program) == (_DRAW, _FORWARD):
                steps.append([])
            steps[-1].append(launch)
            previous = launch.program
    prompts = [i for i, step in enumerate(steps) if any("ragged" in x.name for x in step)]
    return steps[: prompts[-1] + 1], steps[prompts[-1] + 1 :]


def _phase(launch: Launch) -> str:
    is_product = any(name in launch.name for name in _MATRIX_PRODUCTS)
    if launch.program == _DRAW:
        return "logits" if is_product else "sampling"
    if "attention" in launch.name:
        return "attention"
    if "mamba2_scan" in launch.name:
        return "Mamba2's scan"
    return "dense layers" if is_product else "the rest of the model"


def profile(steps: Sequence[Sequence[Launch]]) -> dict[str, Any]:
    """The mean µs of a step in each phase, and with nothing running."""
    launches = list(itertools.chain(*steps))
    totals: dict[str, float] = collections.defaultdict(float)
    busy_until, program = launches[0].start, launches[0].program
    for launch in launches:
        totals[GAPS[launch.program == program]] += max(launch.start - busy_until, 0)
        end = max(launch.start + launch.microseconds, busy_until)
        totals[_phase(launch)] += end - max(launch.start, busy_until)  # launches can overlap
        busy_until, program = end, launch.program
    totals["launches"] = len(launches)
    return {name: round(total / len(steps), 1) for name, total in totals.items()}
