"""The command line."""

import argparse
import contextlib
import json
from collections.abc import Sequence
from typing import Any, NoReturn

from jax_infer import __version__
from jax_infer.engine.options import FLAG_FIELDS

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
_SETTINGS = *_SAMPLING_FLAGS, *_LIST_FLAGS, "max_tokens", "ignore_eos"


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"jax-infer: error: {message} (see jax-infer generate --help)\n")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="jax-infer", description="LLM inference in JAX.", allow_abbrev=False)
    parser.add_argument("--version", action="version", version=f"jax-infer {__version__}")
    generate = parser.add_subparsers(dest="command", required=True).add_parser(
        "generate",
        help="continue prompts",
        description="Print each prompt's continuation. A single one appears as it is written. "
        "A blank line separates one from the next.",
        allow_abbrev=False,
    )
    add = generate.add_argument
    add("model", metavar="MODEL", help="a Hugging Face name, or a folder with safetensors")
    add("prompts", metavar="PROMPT", nargs="*", help="a text to continue")
    add("--chat", action="store_true", help="answer each prompt as a user's message")
    add(
        "--chat-template-kwargs",
        type=_json_object,
        metavar="JSON",
        help="""variables for the chat template, as in '{"enable_thinking": false}'""",
    )

    add = generate.add_argument_group(
        "batch jobs",
        "Each result is written as a line of JSON when it finishes. To go on after an "
        "interruption, run the same command again.",
    ).add_argument
    add("--input", metavar="FILE", help="JSON Lines, or text with a prompt a line; - reads stdin")
    add("--output", metavar="FILE", default="-", help="default: standard output")
    add("--input-format", choices=["jsonl", "text"], help="default: by the input's extension")

    add = generate.add_argument_group(
        "sampling", "What is not given comes from the model's generation_config.json."
    ).add_argument
    text = f"default: to the end of a chat's turn, and {PLAIN_MAX_TOKENS} after a plain prompt"
    add("--max-tokens", type=int, metavar="N", help=text)
    for name, (kind, text) in _SAMPLING_FLAGS.items():
        add(_flag(name), type=kind, metavar="N" if kind is int else "X", help=text)
    for name, (flag, item, metavar, text) in _LIST_FLAGS.items():
        text += "; may be repeated"
        add(flag, dest=name, type=item, action="append", metavar=metavar, help=text)
    add("--ignore-eos", action="store_true", help="go on past end-of-sequence tokens")

    engine = generate.add_argument_group("engine")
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
    return parser


def _flag(name: str) -> str:
    return _LIST_FLAGS[name][0] if name in _LIST_FLAGS else f"--{name.replace('_', '-')}"


def _json_object(text: str) -> dict[str, Any]:
    with contextlib.suppress(ValueError, RecursionError):
        if isinstance(value := json.loads(text), dict):
            return value
    raise argparse.ArgumentTypeError(f"expected a JSON object, got {text!r}")


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = _parser()
    # argparse leaves over the prompts that follow a flag.
    args, rest = parser.parse_known_args(argv)
    end = rest.index("--") if "--" in rest else len(rest)
    if unknown := [a for a in rest[:end] if a.startswith("-") and " " not in a.partition("=")[0]]:
        parser.error(f"unrecognized arguments: {' '.join(unknown)}")
    args.prompts += rest[:end] + rest[end + 1 :]
    if bool(args.prompts) == (args.input is not None):
        parser.error("give either a PROMPT or --input")
    if args.input is None:
        if args.output != "-" or args.input_format:
            parser.error("--output and --input-format need --input")
        if args.chat_template_kwargs is not None and not args.chat:
            parser.error("--chat-template-kwargs needs --chat")
    return args


def settings(args: argparse.Namespace, *, is_chat: bool = True) -> dict[str, Any]:
    """The fields of `SamplingParams` that the flags set, and the limit for a plain prompt."""
    given = {name: value for name in _SETTINGS if (value := getattr(args, name)) is not None}
    return given if is_chat else {"max_tokens": PLAIN_MAX_TOKENS} | given


def affecting_results(args: argparse.Namespace) -> dict[str, Any]:
    """Those of the given flags that change what a batch job writes, with their values."""
    engine = (field.name for field in FLAG_FIELDS if field.metadata["affects_results"])
    return {
        _flag(name): value
        for name in (*_SETTINGS, "chat", "chat_template_kwargs", *engine)
        if (value := getattr(args, name)) is not None and value is not False and value != "auto"
    }
