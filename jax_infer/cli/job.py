"""A batch job: from the lines of one file to those of another, going on where it was stopped."""

import argparse
import contextlib
import dataclasses
import sys
from pathlib import Path

from jax_infer.cli import arguments, engine, fingerprint, job_input, job_output
from jax_infer.cli.job_input import Line
from jax_infer.cli.job_output import Output
from jax_infer.progress import Bar
from jax_infer.sampling import SamplingParams


def run(args: argparse.Namespace) -> None:
    SamplingParams(**arguments.settings(args))  # or the fault would be put down to a line
    lines = job_input.read(args)
    target = Path(args.output)
    if "-" not in (args.input, args.output) and target.is_file() and target.samefile(args.input):
        raise ValueError("--output must be another file than --input")
    model = fingerprint.of_model(args)
    fingerprints = {line.number: fingerprint.of_line(line, model) for line in lines}
    with job_output.opened(args.output, fingerprints) as output:
        if output.done:
            print(f"{args.output} has {len(output.done)} of {len(lines)} results", file=sys.stderr)
        if left := [line for line in lines if line.number not in output.done]:
            _generate(args, left, output)
    if output.failed:
        with job_input.at_line(args.input, min(output.failed)):
            raise ValueError(
                "the model gave NaN, or no token was allowed. All results are written, and "
                f'{len(output.failed)} of them have the finish_reason "error": delete those to '
                "run their lines again"
            )


def _generate(args: argparse.Namespace, lines: list[Line], output: Output) -> None:
    llm = engine.start(args, sum(line.settings.get("n", 1) for line in lines))
    defaults, requests = llm.default_params, []
    # A flag that does not suit the model is no line's fault.
    llm._checked_ids([0], dataclasses.replace(defaults, **arguments.settings(args)), False, None)
    for line in lines:
        with job_input.at_line(args.input, line.number):
            params = dataclasses.replace(defaults, **line.settings)
            ids = llm._checked_ids(line.prompt, params, line.is_chat, line.variables)
            requests.append((line, ids, params))
    with engine.reporting(llm), contextlib.closing(llm._as_completed(requests)) as results:
        for line, result in Bar(results, total=len(lines), unit="line", disable=None, leave=False):
            output.add(line, result)
