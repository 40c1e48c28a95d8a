"""Flax NNX models for `LLM`."""

from jax_infer.models.decoder import Llama, Qwen2, Qwen3

__all__ = ["Llama", "Qwen2", "Qwen3"]
