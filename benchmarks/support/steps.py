"""Where the time of the engine's steps goes, from a profiler trace."""

import collections
import itertools
from collections.abc import Sequence
from typing import Any

from benchmarks.support.timer import Launch

PHASES = "dense layers", "attention", "Mamba2's scan", "the rest of the model", "logits", "sampling"
GAPS = "idle between programs", "idle within programs"

_STEP_PROGRAMS = "jit_forward", "jit_draw", "jit_decode_loop"
_MATRIX_PRODUCTS = "gemm", "nvjet", "cutlass", "dot", "splitK", "fused_linear", "dense_matmul"
_FIRST_OF_THE_SAMPLER, _LAST_OF_THE_SAMPLER = "summarise_logits", "sample_tokens"


def prompt_and_decode_steps(launches: Sequence[Launch]) -> tuple[list[list[Launch]], ...]:
    """The launches of each step up to the last one with a prompt in it, and of each after that.

    A step ends with the sampler's last kernel, so packing its results counts towards the next.
    """
    steps: list[list[Launch]] = [[]]
    for launch in launches:
        if launch.program in _STEP_PROGRAMS:
            steps[-1].append(launch)
            if _LAST_OF_THE_SAMPLER in launch.name:
                steps.append([])
    prompts = [i for i, step in enumerate(steps) if any("ragged" in x.name for x in step)]
    return steps[: prompts[-1] + 1], steps[prompts[-1] + 1 : -1]


def _phases(step: Sequence[Launch]) -> list[str]:
    """One for each launch. The last product before the sampler is the head."""
    sampler = next(i for i, launch in enumerate(step) if _FIRST_OF_THE_SAMPLER in launch.name)
    phases = [_phase_in_the_model(launch.name) for launch in step[:sampler]]
    phases[max(i for i, phase in enumerate(phases) if phase == "dense layers")] = "logits"
    return phases + ["sampling"] * (len(step) - sampler)


def _phase_in_the_model(name: str) -> str:
    if "attention" in name:
        return "attention"
    if "mamba2_scan" in name or "chunked_scan" in name:
        return "Mamba2's scan"
    return "dense layers" if any(x in name for x in _MATRIX_PRODUCTS) else "the rest of the model"


def profile(steps: Sequence[Sequence[Launch]]) -> dict[str, Any]:
    """The mean µs of a step in each phase, and with nothing running."""
    launches = list(itertools.chain(*steps))
    totals: dict[str, float] = collections.defaultdict(float)
    busy_until, program = launches[0].start, launches[0].program
    for launch, phase in zip(launches, itertools.chain(*map(_phases, steps)), strict=True):
        totals[GAPS[launch.program == program]] += max(launch.start - busy_until, 0)
        end = max(launch.start + launch.microseconds, busy_until)
        totals[phase] += end - max(launch.start, busy_until)  # launches can overlap
        busy_until, program = end, launch.program
    totals["launches"] = len(launches)
    return {name: round(total / len(steps), 1) for name, total in totals.items()}
