"""The `jax-infer` command."""

import argparse
import contextlib
import dataclasses
import json
import os
import sys
import time
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn, get_args

import jax

from jax_infer.ops.implementation import Implementation, default_device
from jax_infer.sampling import SamplingParams

if TYPE_CHECKING:
    from jax_infer.engine import LLM, CompletionOutput

_MOST_OUTPUTS_AT_ONCE = 256
_FEWEST_ROWS_ON_A_GPU = 4  # which run faster than 1
_DTYPES = "float32", "bfloat16", "float16"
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


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"jax-infer: error: {message} (see {self.prog} --help)\n")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="jax-infer", description="LLM inference in JAX.", allow_abbrev=False)
    parser.add_argument("--version", action="version", version=f"jax-infer {_version()}")
    generate = parser.add_subparsers(dest="command", required=True).add_parser(
        "generate",
        help="continue prompts",
        description="Print each prompt's continuation. A single one appears as it is written. "
        "A blank line separates one from the next.",
        allow_abbrev=False,
    )
    add = generate.add_argument
    add("model", metavar="MODEL", help="a Hugging Face name, or a folder with safetensors")
    add("prompts", metavar="PROMPT", nargs="+", help="a text to continue")
    add("--chat", action="store_true", help="answer each prompt as a user's message")
    add(
        "--chat-template-kwargs",
        type=_json_object,
        metavar="JSON",
        help="""with --chat, variables for the template, as in '{"enable_thinking": false}'""",
    )
    add("--revision", metavar="NAME", help="a branch, tag or commit of a model on the hub")

    add = generate.add_argument_group(
        "sampling", "What is not given comes from the model's generation_config.json."
    ).add_argument
    add("--max-tokens", type=int, default=128, metavar="N", help="default: %(default)s")
    for name, (kind, text) in _SAMPLING_FLAGS.items():
        add(
            f"--{name.replace('_', '-')}", type=kind, metavar="N" if kind is int else "X", help=text
        )
    for name, (flag, item, metavar, text) in _LIST_FLAGS.items():
        text += "; may be repeated"
        add(flag, dest=name, type=item, action="append", metavar=metavar, help=text)
    add("--ignore-eos", action="store_true", help="go on past end-of-sequence tokens")

    engine = generate.add_argument_group("engine")
    add = engine.add_argument
    add("--dtype", default="auto", choices=["auto", *_DTYPES])
    add("--state-dtype", choices=_DTYPES, help="of Mamba2's states; default: float32")
    add("--max-model-len", type=int, metavar="N", help="most tokens of prompt and output together")
    add("--kv-cache-bytes", type=int, metavar="N", help="most memory for the KV cache and states")
    add("--implementation", choices=get_args(Implementation), help="default: the fastest here")
    add = engine.add_mutually_exclusive_group().add_argument
    add(
        "--compilation-cache",
        metavar="FOLDER",
        help="keep compiled programs here; default: jax_infer in your cache folder",
    )
    add("--no-compilation-cache", action="store_true", help="neither read nor keep any")
    return parser


def _json_object(text: str) -> dict[str, Any]:
    with contextlib.suppress(ValueError, RecursionError):
        if isinstance(value := json.loads(text), dict):
            return value
    raise argparse.ArgumentTypeError(f"expected a JSON object, got {text!r}")


def _version() -> str:
    try:
        return metadata.version("jax-infer")
    except metadata.PackageNotFoundError:
        return "(not installed)"


def _keep_compilations(args: argparse.Namespace) -> None:
    from jax_infer.engine.compilations import use_cache

    if args.no_compilation_cache:
        jax.config.update("jax_enable_compilation_cache", False)
    elif args.compilation_cache is not None:
        use_cache(args.compilation_cache)
    elif not jax.config.jax_compilation_cache_dir:
        try:
            use_cache(Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "jax_infer"))
        except OSError as error:  # it was not asked for, so the text matters more
            print(f"jax-infer: warning: {error}", file=sys.stderr)


def _write(
    llm: "LLM", prompts: list[Any], params: SamplingParams, variables: dict[str, Any] | None
) -> list["CompletionOutput"]:
    """Print what follows the texts or conversations."""
    if len(prompts) * params.n == 1:
        stream = llm.stream(prompts[0], params, chat_template_kwargs=variables)
        try:
            for piece in stream:
                print(piece, end="", flush=True)
        finally:
            print(flush=True)
        return stream.result.outputs if stream.result else []
    if isinstance(prompts[0], str):
        results = llm.generate(prompts, params)
    else:
        results = llm.chat(prompts, params, chat_template_kwargs=variables)
    outputs = [output for result in results for output in result.outputs]
    print(*(output.text for output in outputs), sep="\n\n", flush=True)
    return outputs


def _generate(args: argparse.Namespace) -> int:
    from jax_infer.engine import LLM  # slow to import, and --help does not need it

    names = (*_SAMPLING_FLAGS, *_LIST_FLAGS, "max_tokens", "ignore_eos")
    settings = {name: value for name in names if (value := getattr(args, name)) is not None}
    n = SamplingParams(**settings).n  # fail before the download, not after it
    fewest = 1 if default_device().platform == "cpu" else _FEWEST_ROWS_ON_A_GPU
    _keep_compilations(args)
    llm = LLM(
        args.model,
        revision=args.revision,
        dtype=args.dtype,
        state_dtype=args.state_dtype,
        max_model_len=args.max_model_len,
        max_num_seqs=min(max(len(args.prompts) * n, fewest), _MOST_OUTPUTS_AT_ONCE),
        kv_cache_bytes=args.kv_cache_bytes,
        implementation=args.implementation,
    )
    params = dataclasses.replace(llm.default_params, **settings)
    prompts = [[{"role": "user", "content": p}] if args.chat else p for p in args.prompts]
    start = time.perf_counter()
    outputs = _write(llm, prompts, params, args.chat_template_kwargs)
    seconds = time.perf_counter() - start - llm.stats.compile_seconds

    tokens = sum(len(output.token_ids) for output in outputs)
    implementations = ", ".join(f"{op}={used}" for op, used in llm.implementations.items())
    print(
        f"device: {default_device().device_kind}",
        f"implementations: {implementations}",
        f"speed: {tokens} tokens in {seconds:.2f} s, {tokens / seconds:.1f} tokens/s, "
        f"after {llm.stats.compile_seconds:.1f} s of compilation",
        sep="\n",
        file=sys.stderr,
    )
    if failed := [i for i, output in enumerate(outputs) if output.finish_reason == "error"]:
        raise ValueError(f"the model gave NaN for prompt {failed[0] // n}: try --dtype float32")
    return 0


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    # argparse leaves over the prompts that follow a flag.
    args, rest = parser.parse_known_args(argv)
    if unknown := [argument for argument in rest if argument.startswith("-")]:
        parser.error(f"unrecognized arguments: {' '.join(unknown)}")
    args.prompts += rest
    if args.chat_template_kwargs is not None and not args.chat:
        parser.error("--chat-template-kwargs needs --chat")
    if hasattr(sys.stdout, "reconfigure"):
        # Text that the terminal's encoding lacks is shown escaped rather than lost.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        return _generate(args)
    except BrokenPipeError:
        # Python would flush to the closed pipe again on its way out.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (ValueError, OSError, jax.errors.JaxRuntimeError) as error:
        print(f"jax-infer: error: {' '.join(str(error).splitlines())}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
