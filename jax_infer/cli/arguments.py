"""The command line."""

import argparse
import contextlib
import json
import os
from collections.abc import Iterable, Sequence
from typing import Any, NoReturn

from jax_infer import __version__
from jax_infer.engine.options import FLAG_FIELDS
from jax_infer.text.replies import TOOL_PARSERS

PLAIN_MAX_TOKENS = 128

_SAMPLING_FLAGS = {
    "temperature": (float, "0 is greedy"),
    "top_k": (int, "keep this many tokens; 0 keeps all"),
    "top_p": (float, "keep the fewest tokens that hold this share of the mass"),
    "min_p": (float, "drop tokens less likely than this share of the likeliest"),
    "repetition_penalty": (float, "above 1, discourage tokens of the prompt and the output"),
    "frequency_penalty": (float, "subtracted for each time that a token is in the output"),
    "presence_penalty": (float, "subtracted once if a token is in the output"),
    "seed": (int, "repeat the same draws"),
    "min_tokens": (int, "do not stop before this many tokens"),
    "n": (int, "how many continuations to print for each prompt"),
}
# These may be repeated.
_LIST_FLAGS = {
    "stop": ("--stop", str, "TEXT", "stop before this text (a line's end is $'\\n' in bash)"),
    "stop_token_ids": ("--stop-token-id", int, "ID", "also stop at this token"),
    "bad_words": ("--bad-word", str, "TEXT", "ban this word's tokens"),
}
_SETTINGS = (
    *_SAMPLING_FLAGS,
    *_LIST_FLAGS,
    "max_tokens",
    "ignore_eos",
    "logprobs",
    "structured_outputs",
)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"jax-infer: error: {message} (see {self.prog} --help)\n")


def _parsers() -> tuple[_Parser, dict[str, _Parser]]:
    """The program's, and each command's."""
    parser = _Parser(prog="jax-infer", description="LLM inference in JAX.", allow_abbrev=False)
    parser.add_argument("--version", action="version", version=f"jax-infer {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, summary, add_own_flags in (
        ("generate", "continue prompts", _add_generate_flags),
        ("chat", "talk to a model in the terminal", _add_chat_flags),
        ("serve", "answer OpenAI's protocol over HTTP", _add_serve_flags),
    ):
        command = commands.add_parser(name, help=summary, allow_abbrev=False)
        text = "a Hugging Face name, or a folder with safetensors"
        command.add_argument("model", metavar="MODEL", help=text)
        add_own_flags(command)
        _add_engine_flags(command)
    return parser, commands.choices


def _add_generate_flags(parser: argparse.ArgumentParser) -> None:
    parser.description = (
        "Print each prompt's continuation. A single one appears as it is written. "
        "A blank line separates one from the next."
    )
    add = parser.add_argument
    add("prompts", metavar="PROMPT", nargs="*", help="a text to continue")
    add("--chat", action="store_true", help="answer each prompt as a user's message")
    _add_conversation_flags(parser)

    add = parser.add_argument_group(
        "batch jobs",
        "Each result is written as a line of JSON when it finishes. To go on after an "
        "interruption, run the same command again.",
    ).add_argument
    add("--input", metavar="FILE", help="JSON Lines, or text with a prompt a line; - reads stdin")
    add("--output", metavar="FILE", default="-", help="default: standard output")
    add("--input-format", choices=["jsonl", "text"], help="default: by the input's extension")
    add("--logprobs", type=int, metavar="N", help="write each token's, and the N likeliest tokens'")
    text = "for lines in OpenAI's format; default: by the chat template"
    add("--tool-call-parser", choices=list(TOOL_PARSERS), help=text)
    _add_sampling_flags(parser, _SAMPLING_FLAGS)


def _add_chat_flags(parser: argparse.ArgumentParser) -> None:
    parser.description = "Answer each line of standard input, within one conversation."
    _add_conversation_flags(parser)
    _add_sampling_flags(parser, [name for name in _SAMPLING_FLAGS if name != "n"])


def _add_serve_flags(parser: argparse.ArgumentParser) -> None:
    parser.description = "Serve a model to OpenAI's clients. SIGTERM finishes what is running."
    add = parser.add_argument
    add("--host", default="127.0.0.1", help="any but a loopback address needs one of the next two")
    text = "that clients must give; default: $JAX_INFER_API_KEY"
    add("--api-key", metavar="KEY", default=os.environ.get("JAX_INFER_API_KEY"), help=text)
    add("--allow-remote", action="store_true", help="answer other machines without a key")
    text = "without a key, a name that clients may use for this machine; may be repeated"
    add("--allowed-host", dest="allowed_hosts", action="append", metavar="NAME", help=text)
    add("--port", type=int, default=8000, metavar="N", help="default: 8000; 0 is any free one")
    add("--served-model-name", metavar="NAME", help="default: MODEL")
    add("--tool-call-parser", choices=list(TOOL_PARSERS), help="default: by the chat template")
    add("--max-body-bytes", type=int, metavar="N", help="of a request; default: 16 MiB")
    add("--max-queued", type=int, metavar="N", help="outputs, running or waiting; default: 8192")
    text = "LoRA adapters, each to serve under its own model name"
    several: dict[str, Any] = {"nargs": "+", "action": "extend"}
    add("--lora-modules", type=_named_path, metavar="NAME=PATH", help=text, **several)
    add("--enable-lora", action="store_true", help="ignored: --lora-modules is enough")
    add("--max-lora-rank", type=int, default=16, metavar="N", help="of any adapter; default: 16")
    add("--max-loras", type=int, default=4, metavar="N", help="adapters in a step; default: 4")
    text = "start at once, and compile while the first requests wait"
    add("--no-warmup", dest="warmup", action="store_false", help=text)


def _named_path(text: str) -> tuple[str, str]:
    name, _, path = text.partition("=")
    if not (name and path):
        raise argparse.ArgumentTypeError(f"expected NAME=PATH, got {text!r}")
    return name, path


def _add_conversation_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--system", metavar="TEXT", help="a system message, for chats without one")
    parser.add_argument(
        "--chat-template-kwargs",
        type=_json_object,
        metavar="JSON",
        help="""variables for the chat template, as in '{"enable_thinking": false}'""",
    )


def _add_sampling_flags(parser: argparse.ArgumentParser, numbers: Iterable[str]) -> None:
    add = parser.add_argument_group(
        "sampling", "What is not given comes from the model's generation_config.json."
    ).add_argument
    text = f"default: to the end of a chat's turn, and {PLAIN_MAX_TOKENS} after a plain prompt"
    add("--max-tokens", type=int, metavar="N", help=text)
    for name in numbers:
        kind, text = _SAMPLING_FLAGS[name]
        add(_flag(name), type=kind, metavar="N" if kind is int else "X", help=text)
    for name, (flag, item, metavar, text) in _LIST_FLAGS.items():
        text += "; may be repeated"
        add(flag, dest=name, type=item, action="append", metavar=metavar, help=text)
    add("--ignore-eos", action="store_true", help="go on past end-of-sequence tokens")
    text = """the output's form, as in '{"json": SCHEMA}' or '{"choice": ["yes", "no"]}'"""
    add("--structured-outputs", type=_json_object, metavar="JSON", help=text)


def _add_engine_flags(parser: argparse.ArgumentParser) -> None:
    engine = parser.add_argument_group("engine")
    caching = engine.add_mutually_exclusive_group()
    for field in FLAG_FIELDS:
        group = caching if field.name == "compilation_cache" else engine
        group.add_argument(_flag(field.name), default=field.default, **field.metadata["flag"])
    caching.add_argument(
        "--no-compilation-cache", action="store_true", help="neither read nor keep any"
    )
    engine.add_argument(
        "--speculative-config",
        type=_json_object,
        metavar="JSON",
        help="""guess several tokens a step, with the same output, as in '{"method": "ngram"}'""",
    )
    engine.add_argument(
        "--devices", type=int, default=1, metavar="N", help="for tensor parallelism"
    )


def _flag(name: str) -> str:
    return _LIST_FLAGS[name][0] if name in _LIST_FLAGS else f"--{name.replace('_', '-')}"


def _json_object(text: str) -> dict[str, Any]:
    with contextlib.suppress(ValueError, RecursionError):
        if isinstance(value := json.loads(text), dict):
            return value
    raise argparse.ArgumentTypeError(f"expected a JSON object, got {text!r}")


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser, commands = _parsers()
    args, rest = parser.parse_known_args(argv)
    parser = commands[args.command]
    if args.command == "generate":
        _finish_generate(parser, args, rest)
    elif rest:
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    return args


def _finish_generate(
    parser: argparse.ArgumentParser, args: argparse.Namespace, rest: list[str]
) -> None:
    """argparse leaves over the prompts that follow a flag."""
    end = rest.index("--") if "--" in rest else len(rest)
    if unknown := [a for a in rest[:end] if a.startswith("-") and " " not in a.partition("=")[0]]:
        parser.error(f"unrecognized arguments: {' '.join(unknown)}")
    args.prompts += rest[:end] + rest[end + 1 :]
    if bool(args.prompts) == (args.input is not None):
        parser.error("give either a PROMPT or --input")
    if args.input is None:
        if args.output != "-" or args.input_format or args.logprobs is not None:
            parser.error("--output, --input-format and --logprobs need --input")
        if args.tool_call_parser:
            parser.error("--tool-call-parser needs --input")
        if not args.chat and (flag := conversation_flag(args)):
            parser.error(f"{flag} needs --chat")


def conversation_flag(args: argparse.Namespace) -> str | None:
    """One of the given flags that apply only to chats."""
    given = (name for name in ("chat_template_kwargs", "system") if getattr(args, name) is not None)
    return next(map(_flag, given), None)


def conversation(args: argparse.Namespace, messages: str | list[Any]) -> list[Any]:
    """A user's text or some messages, after `--system` unless they start with a system message."""
    messages = [{"role": "user", "content": messages}] if isinstance(messages, str) else messages
    if args.system is None or messages[0].get("role") == "system":
        return messages
    return [{"role": "system", "content": args.system}, *messages]


def settings(args: argparse.Namespace, *, is_chat: bool = True) -> dict[str, Any]:
    """The fields of `SamplingParams` that the flags set, and the limit for a plain prompt."""
    given = {name: value for name in _SETTINGS if (value := vars(args).get(name)) is not None}
    return given if is_chat else {"max_tokens": PLAIN_MAX_TOKENS} | given


def affecting_results(args: argparse.Namespace) -> dict[str, Any]:
    """Those of the given flags that change what a batch job writes, with their values."""
    engine = (field.name for field in FLAG_FIELDS if field.metadata["affects_results"])
    return {
        _flag(name): value
        for name in (
            *_SETTINGS,
            "chat",
            "chat_template_kwargs",
            "system",
            "tool_call_parser",
            *engine,
        )
        if (value := getattr(args, name)) is not None and value is not False and value != "auto"
    }
