"""Flax NNX models for `LLM`."""

from jax_infer.models.llama import Llama

__all__ = ["Llama"]
