"""`LLM`, and what it returns."""

from jax_infer.engine.handle import RequestHandle, Stream, as_completed
from jax_infer.engine.llm import LLM
from jax_infer.engine.outputs import (
    CompletionOutput,
    CompletionUpdate,
    Logprob,
    RequestOutput,
    Stats,
)

__all__ = [
    "LLM",
    "CompletionOutput",
    "CompletionUpdate",
    "Logprob",
    "RequestHandle",
    "RequestOutput",
    "Stats",
    "Stream",
    "as_completed",
]
