"""`LLM`, and what it returns."""

from jax_infer.engine.adapters import LoRARequest
from jax_infer.engine.handle import RequestHandle, Stream, as_completed
from jax_infer.engine.llm import LLM
from jax_infer.engine.outputs import (
    CompletionOutput,
    CompletionUpdate,
    Logprob,
    RequestOutput,
    Score,
    Stats,
)
from jax_infer.engine.request import TextPrompt, TokensPrompt
from jax_infer.text.user_tokenizer import UserTokenizer

__all__ = [
    "LLM",
    "CompletionOutput",
    "CompletionUpdate",
    "LoRARequest",
    "Logprob",
    "RequestHandle",
    "RequestOutput",
    "Score",
    "Stats",
    "Stream",
    "TextPrompt",
    "TokensPrompt",
    "UserTokenizer",
    "as_completed",
]
