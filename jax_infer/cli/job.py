"""A batch job: from the lines of one file to those of another, going on where it was stopped."""

import argparse
import contextlib
import itertools
import sys
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from jax_infer.cli import arguments, engine, job_input, job_output, job_resume
from jax_infer.cli.job_input import BadLines, Line, settings_of
from jax_infer.engine import LLM, RequestOutput, as_completed
from jax_infer.engine.defaults import NO_TOKEN_LIMIT, with_settings
from jax_infer.progress import Bar
from jax_infer.sampling import SamplingParams

_MOST_OUTPUTS_QUEUED = 2**17  # which bounds the memory of a job with millions


def run(args: argparse.Namespace) -> None:
    with_settings(NO_TOKEN_LIMIT, arguments.settings(args))  # or a line would get the blame
    lines = job_input.read(args)
    target = Path(args.output)
    if "-" not in (args.input, args.output) and target.is_file() and target.samefile(args.input):
        raise ValueError("--output must be another file than --input")
    if columns := job_input.own_columns(lines):
        print(f"copying to the results: {', '.join(map(repr, columns))}", file=sys.stderr)
    with job_output.opened(args.output) as output:
        stored = output.stored()
        if args.max_tokens is None and any(result.origin is None for result in stored):
            args.max_tokens = arguments.PLAIN_MAX_TOKENS  # which in format 1 held for chats too
        origin = job_resume.origin_of(args, stored)
        requests = job_resume.fingerprints(args, lines, origin)
        output.resume(stored, job_resume.lines_answered(args, lines, requests, stored))
        if output.done:
            print(f"{args.output} has {len(output.done)} of {len(lines)} results", file=sys.stderr)
        if old := sum(result.origin is None for result in stored):
            print(
                f"jax-infer: warning: {old} of them are from version 0.1.0, which had other "
                "defaults and could give wrong tokens on a shared GPU: see CHANGELOG.md",
                file=sys.stderr,
            )
        if left := [line for line in lines if line.number not in output.done]:
            with _generating(args, left, origin["model"].get("commit")) as results:
                for line, result in results:
                    output.add(line, result, requests[line.number], origin)
    if output.failed:
        raise ValueError(
            f"{job_input.place(args.input, [min(output.failed)])}: the model gave NaN, or no token "
            f"was allowed. All results are written, and {len(output.failed)} of them have the "
            'finish_reason "error": delete those to run their lines again'
        )


@contextlib.contextmanager
def _generating(
    args: argparse.Namespace, lines: list[Line], commit: str | None
) -> Iterator[Iterator[tuple[Line, RequestOutput]]]:
    llm = engine.start(args, sum(settings_of(line, args).get("n", 1) for line in lines), commit)
    defaults, requests = llm.default_params, []
    # A flag that does not suit the model is no line's fault.
    llm.check([0], with_settings(defaults, arguments.settings(args)))
    with BadLines(args.input) as bad:
        for line in lines:
            with bad.at(line.number):
                params = with_settings(defaults, settings_of(line, args))
                token_ids = llm.check(line.prompt, params, chat_template_kwargs=line.variables)
                requests.append((line, np.array(token_ids, np.int32), params))
    with engine.reporting(llm, args), contextlib.closing(_as_they_finish(llm, requests)) as results:
        yield iter(Bar(results, total=len(lines), unit="line", disable=None, leave=False))


def _as_they_finish(
    llm: LLM, requests: list[tuple[Line, Any, SamplingParams]]
) -> Generator[tuple[Line, RequestOutput], None, None]:
    totals = itertools.accumulate(params.n for *_, params in requests)
    for _, group in itertools.groupby(requests, lambda _: next(totals) // _MOST_OUTPUTS_QUEUED):
        lines, prompts, params = zip(*group, strict=True)
        pending = dict(zip(llm.submit_all(prompts, params), lines, strict=True))
        try:
            for handle in as_completed(pending):
                yield pending.pop(handle), handle.result()
        finally:
            for handle in pending:
                handle.cancel()
