"""Starting the engine as the flags ask, and saying how it did."""

import argparse
import contextlib
import os
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax

from jax_infer.engine import LLM
from jax_infer.engine.cache.capacity import ACCELERATOR_SEQS, CPU_SEQS, FEWEST_ACCELERATOR_SEQS
from jax_infer.engine.compilation.jax_cache import use_cache
from jax_infer.engine.options import FLAG_FIELDS
from jax_infer.ops.checks import refuse
from jax_infer.ops.implementation import default_device


def start(
    args: argparse.Namespace,
    outputs: int = ACCELERATOR_SEQS,
    commit: str | None = None,
    **more: Any,
) -> LLM:
    """An engine with rows for `outputs` outputs. A batch job gives `commit` to pin the revision."""
    on_cpu = default_device().platform == "cpu"
    fewest, most = (1, CPU_SEQS) if on_cpu else (FEWEST_ACCELERATOR_SEQS, ACCELERATOR_SEQS)
    devices = jax.local_devices()
    if not 1 <= args.devices <= len(devices):
        raise refuse("--devices", f"from 1 to the {len(devices)} that JAX finds", args.devices)
    options = {field.name: getattr(args, field.name) for field in FLAG_FIELDS}
    options["compilation_cache"] = _cache_folder(args)
    options["revision"] = commit or args.revision
    options["speculative_config"] = args.speculative_config
    if args.max_num_seqs is None:
        options["max_num_seqs"] = min(max(outputs, fewest), most)
    return LLM(args.model, tensor_parallel_size=args.devices, **options, **more)


@contextlib.contextmanager
def reporting(llm: LLM, args: argparse.Namespace) -> Iterator[None]:
    """After the block, tell standard error the device, the implementations and the speed."""
    started = time.perf_counter()
    yield
    tokens, compiling = llm.stats.generated_tokens, llm.stats.compile_seconds
    seconds = time.perf_counter() - started - compiling
    implementations = ", ".join(f"{op}={used}" for op, used in llm.implementations.items())
    print(
        f"device: {default_device().device_kind}",
        f"implementations: {implementations}",
        f"speed: {tokens} tokens in {seconds:.2f} s, {tokens / seconds:.1f} tokens/s, "
        f"after {compiling:.1f} s of compilation",
        sep="\n",
        file=sys.stderr,
    )
    if args.speculative_config is not None:
        stats = llm.stats
        print(
            f"drafts: {stats.accepted_tokens} of {stats.draft_tokens} tokens accepted, "
            f"in {stats.draft_rounds} rounds",
            file=sys.stderr,
        )


def _cache_folder(args: argparse.Namespace) -> str | Path | None:
    if args.no_compilation_cache:
        jax.config.update("jax_enable_compilation_cache", False)
    elif args.compilation_cache is None and not jax.config.jax_compilation_cache_dir:
        try:
            return use_cache(Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "jax_infer"))
        except OSError as error:  # it was not asked for, so the text matters more
            print(f"jax-infer: warning: {error}", file=sys.stderr)
    given: str | None = args.compilation_cache
    return given
