"""`jax-infer chat`: a conversation in the terminal."""

import argparse
import contextlib
import signal
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError
from typing import Any

from jax_infer.cli import arguments, engine, prompts
from jax_infer.cli.answers import AnswerPrinter
from jax_infer.engine import RequestHandle
from jax_infer.engine.defaults import NO_TOKEN_LIMIT, with_settings
from jax_infer.text.replies import ReplyFormat

_HELP = "Ctrl-C ends an answer, /clear starts again, and Ctrl-D quits."


def run(args: argparse.Namespace) -> None:
    settings, variables = arguments.settings(args), args.chat_template_kwargs
    with_settings(NO_TOKEN_LIMIT, settings)  # fail before the download, not after it
    llm = engine.start(args, outputs=1)
    params = with_settings(llm.default_params, settings)
    # So that a model without a chat template fails before anything has been typed
    llm.check(arguments.conversation(args, "Hello"), params, chat_template_kwargs=variables)
    reply_format = ReplyFormat(llm.get_tokenizer())
    history: list[dict[str, str]] = []
    for line in _lines():
        if line.strip() == "/clear":
            history = []
            continue
        asked = [*history, {"role": "user", "content": line}]
        try:
            messages = arguments.conversation(args, asked)
            printer = AnswerPrinter(llm, reply_format, messages, params, variables)
            answer = _printed(llm.submit(messages, params, chat_template_kwargs=variables), printer)
        except ValueError as error:  # such as a conversation that has grown too long
            print(f"jax-infer: error: {error}. /clear starts again.", file=sys.stderr)
        else:
            history = [*asked, {"role": "assistant", "content": answer}]


def _lines() -> Iterator[str]:
    """Those that are not blank. Ctrl-C drops the one that is being typed."""
    if is_terminal := sys.stdin.isatty():
        with contextlib.suppress(ImportError):  # Windows edits lines without it
            import readline  # noqa: F401 (which gives `input` line editing and a history)
        print(_HELP, file=sys.stderr)
    while True:
        try:
            with _on_ctrl_c(signal.default_int_handler):
                line = input("> " if is_terminal else "")
        except (EOFError, KeyboardInterrupt) as end:
            print(end="\n" * is_terminal)
            if isinstance(end, EOFError):
                return
        else:
            if line.strip():
                yield line


def _printed(handle: RequestHandle, printer: AnswerPrinter) -> str:
    """The answer, as far as it got."""
    pieces = []
    try:
        with handle, _on_ctrl_c(lambda *_: handle.cancel()), contextlib.suppress(CancelledError):
            for update in handle:
                pieces.append(printer.add(update))
                if update.finish_reason == "error":
                    raise RuntimeError(prompts.why_it_failed(handle.result().outputs[0]))
    finally:
        print(flush=True)
    return "".join(pieces)


@contextlib.contextmanager
def _on_ctrl_c(handler: Callable[..., Any]) -> Iterator[None]:
    before = signal.signal(signal.SIGINT, handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, before)
