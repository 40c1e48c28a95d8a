"""Flax NNX models for `LLM`, and the layers to build one's own from."""

from jax_infer.layers.attention import Attention
from jax_infer.layers.batch import Batch
from jax_infer.layers.mamba2 import Mamba2Mixer
from jax_infer.layers.rotary import Rotary
from jax_infer.models.decoder import Bamba, Llama, Mamba2, Qwen2, Qwen3
from jax_infer.models.interface import CacheSize, Model
from jax_infer.models.pretrained import from_pretrained

__all__ = [
    "Attention",
    "Bamba",
    "Batch",
    "CacheSize",
    "Llama",
    "Mamba2",
    "Mamba2Mixer",
    "Model",
    "Qwen2",
    "Qwen3",
    "Rotary",
    "from_pretrained",
]
