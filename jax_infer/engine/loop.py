"""The engine's loop: schedule a step, start it, then read the one before."""

from collections.abc import Callable, Sequence

import jax
import numpy as np

from jax_infer.engine.generation import Generation
from jax_infer.engine.prompt_logprobs import PromptScores
from jax_infer.engine.runner import Runner
from jax_infer.engine.scheduler import Scheduler, Step
from jax_infer.sampling import SampleOutput


def run_to_completion(
    generations: Sequence[Generation],
    scheduler: Scheduler,
    runner: Runner,
    advance: Callable[[int], object],
) -> None:
    """Fill in each request's output. `advance` hears how much of `max_tokens` a step settles."""

    def collect(step: Step, out: SampleOutput, scores: PromptScores | None) -> None:
        for index, logprobs in scores or ():
            generations[index].prompt_logprobs = logprobs
        out = jax.tree.map(lambda x: x.tolist() if x.ndim == 1 else np.asarray(x), out)
        settled = 0
        for request in step.requests:
            generation = generations[request.index]
            if generation.finish_reason:  # it ended while this step was in flight
                continue
            before = len(generation.token_ids)
            generation.add(out, request.row)
            if generation.finish_reason:
                scheduler.finish(request)
            settled += request.max_tokens - before if generation.finish_reason else 1
        advance(settled)

    in_flight = None
    while not scheduler.done:
        with jax.profiler.TraceAnnotation("schedule and launch"):
            step = scheduler.schedule()
            launched = (step, *runner.run(step)) if step else None
        if in_flight:
            with jax.profiler.TraceAnnotation("collect"):
                collect(*in_flight)
        in_flight = launched
