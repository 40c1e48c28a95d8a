"""The inner loop of LLM inference in JAX: ops, a sampling step, and a small engine."""

import importlib
from typing import TYPE_CHECKING, Any

from jax_infer import import_time  # noqa: F401 (which notes the time now)

if TYPE_CHECKING:
    from jax_infer import ops
    from jax_infer.buckets import Buckets
    from jax_infer.engine import (
        LLM,
        CompletionOutput,
        LoRARequest,
        RequestOutput,
        TextPrompt,
        TokensPrompt,
        as_completed,
    )
    from jax_infer.sampling import (
        BatchState,
        FinishReason,
        Limits,
        SampleOutput,
        SamplingParams,
        StructuredOutputsParams,
        VerifyOutput,
        sample,
        verify,
    )
else:
    # Each part is imported on first use. So the ops and the sampler need no Flax, and the command
    # can take charge of Ctrl-C before JAX is imported.
    def __getattr__(name: str) -> Any:
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        of_engine = "LLM", "CompletionOutput", "RequestOutput", "TextPrompt", "TokensPrompt"
        homes = dict.fromkeys((*of_engine, "LoRARequest", "as_completed"), "engine")
        home = (homes | {"Buckets": "buckets", "ops": "ops"}).get(name, "sampling")
        module = importlib.import_module(f"{__name__}.{home}")
        globals()[name] = module if name == home else getattr(module, name)
        return globals()[name]

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})


__version__ = "0.2.0.dev0"
__all__ = [
    "LLM",
    "BatchState",
    "Buckets",
    "CompletionOutput",
    "FinishReason",
    "Limits",
    "LoRARequest",
    "RequestOutput",
    "SampleOutput",
    "SamplingParams",
    "StructuredOutputsParams",
    "TextPrompt",
    "TokensPrompt",
    "VerifyOutput",
    "as_completed",
    "ops",
    "sample",
    "verify",
]
