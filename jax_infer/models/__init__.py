"""Flax NNX models for `LLM`."""

from jax_infer.models.decoder import Bamba, Llama, Mamba2, Qwen2, Qwen3

__all__ = ["Bamba", "Llama", "Mamba2", "Qwen2", "Qwen3"]
