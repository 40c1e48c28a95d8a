"""`jax-infer serve`"""

import argparse
import dataclasses
import gc
import sys

from jax_infer.checkpoint.adapter import CONFIG
from jax_infer.checkpoint.files import Checkpoint
from jax_infer.cli import engine


def run(args: argparse.Namespace) -> None:
    try:
        from jax_infer.server import ServerOptions, listening
    except ModuleNotFoundError as error:
        raise RuntimeError(f'{error}: install the extra "jax-infer[serve]"') from None
    flags = {field.name: getattr(args, field.name) for field in dataclasses.fields(ServerOptions)}
    flags["lora_modules"] = modules = dict(args.lora_modules or ())
    if len(modules) < len(args.lora_modules or ()):
        raise ValueError("two of --lora-modules have the same name")
    given = {name: value for name, value in flags.items() if value is not None}
    options = ServerOptions(**{"served_model_name": args.model} | given)
    adapters = {"max_lora_rank": args.max_lora_rank, "max_loras": args.max_loras}
    with listening.listen(args.host, args.port, options) as listener:  # before any download
        for path in modules.values():  # so that a mistyped one fails before the model loads
            Checkpoint(path, files=[CONFIG]).json(CONFIG, required=True)
        llm = engine.start(args, enable_lora=bool(modules), **adapters)
        server = listening.server_for(llm, options)
        if args.warmup:
            llm.warmup()
        tune_process()
        url = listening.base_url(listener)
        print(f"serving {options.served_model_name} at {url}", file=sys.stderr, flush=True)
        server.run([listener])


def tune_process() -> None:
    """For a process that only serves, once its engine is ready."""
    gc.freeze()  # or each full collection would go through JAX's objects, and stall every stream
    sys.setswitchinterval(0.0002)  # so that the engine's thread gets the GIL back sooner
    if sys.platform == "linux":  # where a shell often allows only 1,024 connections unless asked
        import resource

        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
