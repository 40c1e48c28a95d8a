"""`LLM`, and what it returns."""

from jax_infer.engine.llm import LLM
from jax_infer.engine.outputs import CompletionOutput, Logprob, RequestOutput, Stats
from jax_infer.engine.stream import Stream

__all__ = ["LLM", "CompletionOutput", "Logprob", "RequestOutput", "Stats", "Stream"]
