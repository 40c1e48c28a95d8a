"""Flax NNX models for `LLM`, and the layers to build one's own from."""

from jax_infer.layers.attention import Attention
from jax_infer.layers.base import CacheSize
from jax_infer.layers.batch import Batch
from jax_infer.layers.mamba2 import Mamba2Mixer
from jax_infer.layers.projection import project
from jax_infer.layers.rotary import Rotary
from jax_infer.models.bamba import Bamba
from jax_infer.models.decoding import DecodeCache, next_logits
from jax_infer.models.eagle3 import Eagle3
from jax_infer.models.interface import Model
from jax_infer.models.llama import Llama
from jax_infer.models.mamba2 import Mamba2
from jax_infer.models.pretrained import from_pretrained
from jax_infer.models.qwen2 import Qwen2
from jax_infer.models.qwen3 import Qwen3
from jax_infer.models.saving import save_pretrained

__all__ = [
    "Attention",
    "Bamba",
    "Batch",
    "CacheSize",
    "DecodeCache",
    "Eagle3",
    "Llama",
    "Mamba2",
    "Mamba2Mixer",
    "Model",
    "Qwen2",
    "Qwen3",
    "Rotary",
    "from_pretrained",
    "next_logits",
    "project",
    "save_pretrained",
]
