"""Continuing the prompts of the command line, as plain text."""

import argparse
from typing import Any

from jax_infer.cli import arguments, engine
from jax_infer.cli.answers import AnswerPrinter
from jax_infer.engine import LLM, CompletionOutput
from jax_infer.engine.defaults import NO_TOKEN_LIMIT, with_settings
from jax_infer.sampling import SamplingParams
from jax_infer.text.replies import ReplyFormat


def run(args: argparse.Namespace) -> None:
    settings = arguments.settings(args, is_chat=args.chat)
    n = with_settings(NO_TOKEN_LIMIT, settings).n  # fail before the download, not after it
    llm = engine.start(args, len(args.prompts) * n)
    params = with_settings(llm.default_params, settings)
    prompts = [arguments.conversation(args, p) if args.chat else p for p in args.prompts]
    reply_format = ReplyFormat(llm.get_tokenizer()) if args.chat else None
    with engine.reporting(llm, args):
        outputs = _write(llm, reply_format, prompts, params, args.chat_template_kwargs)
    if failed := [i for i, output in enumerate(outputs) if output.finish_reason == "error"]:
        raise ValueError(f"prompt {failed[0] // n}: {why_it_failed(outputs[failed[0]])}")


def why_it_failed(output: CompletionOutput) -> str:
    return str(output.stop_reason or "the model gave NaN: try --dtype float32")


def _write(
    llm: LLM,
    reply_format: ReplyFormat | None,
    prompts: list[Any],
    params: SamplingParams,
    variables: dict[str, Any] | None,
) -> list[CompletionOutput]:
    """Print what follows the texts, or the conversations if there is a `reply_format`."""
    printers = [
        AnswerPrinter(llm, reply_format, prompt, params, variables)
        for prompt in prompts
        for _ in range(params.n)
    ]
    if len(printers) == 1:
        with llm.submit(prompts[0], params, chat_template_kwargs=variables) as handle:
            try:
                for update in handle:
                    printers[0].add(update)
            finally:
                print(flush=True)
            return handle.result().outputs
    if reply_format:
        results = llm.chat(prompts, params, chat_template_kwargs=variables)
    else:
        results = llm.generate(prompts, params)
    outputs = [output for result in results for output in result.outputs]
    for printer, output in zip(printers, outputs, strict=True):
        printer.add(output)
        print(end="\n" if printer is printers[-1] else "\n\n", flush=True)
    return outputs
