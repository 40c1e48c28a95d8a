"""The inner loop of LLM inference in JAX: ops, a sampling step, and a small engine."""

from typing import TYPE_CHECKING, Any

from jax_infer import ops
from jax_infer.buckets import Buckets
from jax_infer.sampling import (
    BatchState,
    FinishReason,
    Limits,
    SampleOutput,
    SamplingParams,
    sample,
)

if TYPE_CHECKING:
    from jax_infer.engine import LLM
else:

    def __getattr__(name: str) -> Any:
        # The engine is imported on first use, so that the ops and the sampler need no Flax.
        if name == "LLM":
            from jax_infer.engine import LLM

            return LLM
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


__all__ = [
    "LLM",
    "BatchState",
    "Buckets",
    "FinishReason",
    "Limits",
    "SampleOutput",
    "SamplingParams",
    "ops",
    "sample",
]
