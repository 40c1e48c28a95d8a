"""Flax NNX models for `LLM`, and the layers to build one's own from."""

from jax_infer.layers.attention import Attention
from jax_infer.layers.base import CacheSize
from jax_infer.layers.batch import Batch
from jax_infer.layers.experts import Experts
from jax_infer.layers.projection import project
from jax_infer.layers.recurrent.gated_delta_net import GatedDeltaNet
from jax_infer.layers.recurrent.mamba2 import Mamba2Mixer
from jax_infer.layers.rotary import Rotary
from jax_infer.models.decoding import DecodeCache, next_logits
from jax_infer.models.eagle3 import Eagle3
from jax_infer.models.families.bamba import Bamba
from jax_infer.models.families.gemma3 import Gemma3
from jax_infer.models.families.gemma4 import Gemma4
from jax_infer.models.families.gpt_oss import GptOss
from jax_infer.models.families.granite import GraniteMoeHybrid
from jax_infer.models.families.llama import Llama
from jax_infer.models.families.mamba2 import Mamba2
from jax_infer.models.families.mistral import Mistral
from jax_infer.models.families.nemotron_h import NemotronH
from jax_infer.models.families.qwen2 import Qwen2
from jax_infer.models.families.qwen3 import Qwen3
from jax_infer.models.families.qwen3_5 import Qwen3_5, Qwen3_5Moe
from jax_infer.models.families.qwen3_moe import Qwen3Moe
from jax_infer.models.interface import Model
from jax_infer.models.pretrained import from_pretrained
from jax_infer.models.saving import save_pretrained

__all__ = [
    "Attention",
    "Bamba",
    "Batch",
    "CacheSize",
    "DecodeCache",
    "Eagle3",
    "Experts",
    "GatedDeltaNet",
    "Gemma3",
    "Gemma4",
    "GptOss",
    "GraniteMoeHybrid",
    "Llama",
    "Mamba2",
    "Mamba2Mixer",
    "Mistral",
    "Model",
    "NemotronH",
    "Qwen2",
    "Qwen3",
    "Qwen3Moe",
    "Qwen3_5",
    "Qwen3_5Moe",
    "Rotary",
    "from_pretrained",
    "next_logits",
    "project",
    "save_pretrained",
]
