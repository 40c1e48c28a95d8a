"""The engine's loop: schedule a step, start it, then read the one before."""

import dataclasses
from collections.abc import Callable, Sequence

import jax

from jax_infer.engine.runner import Runner
from jax_infer.engine.scheduler import Request, Scheduler, Step
from jax_infer.sampling import FinishReason, SampleOutput


@dataclasses.dataclass
class Generation:
    token_ids: list[int] = dataclasses.field(default_factory=list)
    logprobs: list[float] = dataclasses.field(default_factory=list)
    finish_reason: int = FinishReason.RUNNING


def run_to_completion(
    requests: Sequence[Request],
    scheduler: Scheduler,
    runner: Runner,
    advance: Callable[[int], object],
) -> list[Generation]:
    """Each request's output. `advance` hears how much of the sum of `max_tokens` a step settles."""
    generations = [Generation() for _ in requests]

    def collect(step: Step, out: SampleOutput) -> None:
        out = jax.tree.map(lambda column: column.tolist(), out)
        settled = 0
        for request in step.requests:
            generation, row = generations[request.index], request.row
            if generation.finish_reason:
                continue
            if out.token_ids[row] >= 0:
                generation.token_ids.append(int(out.token_ids[row]))
                generation.logprobs.append(float(out.logprobs[row]))
                settled += 1
            if out.finished[row]:
                generation.finish_reason = int(out.finish_reason[row])
                settled += request.max_tokens - len(generation.token_ids)
                scheduler.finish(request)
        advance(settled)

    in_flight = None
    while not scheduler.done:
        with jax.profiler.TraceAnnotation("schedule and launch"):
            step = scheduler.schedule()
            launched = (step, runner.run(step)) if step else None
        if in_flight:
            with jax.profiler.TraceAnnotation("collect"):
                collect(*in_flight)
        in_flight = launched
    return generations
