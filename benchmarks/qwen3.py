"""Qwen3-0.6B's shape: agreement with transformers, and the fused kernel's part in a decode step."""

from typing import Any
from unittest import mock

import jax.numpy as jnp
from flax import nnx

from benchmarks import agreement, record, serving
from jax_infer import LLM
from jax_infer.models import Qwen3, self_attention

CONFIG: dict[str, Any] = {
    "model_type": "qwen3",
    "vocab_size": 151_936,
    "hidden_size": 1024,
    "intermediate_size": 3072,
    "num_hidden_layers": 28,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 40_960,
    "rms_norm_eps": 1e-6,
    "tie_word_embeddings": True,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1_000_000.0},
}
FUSED = "split_qkv_rmsnorm_rope"


def fused_kernel(*, on: bool) -> Any:
    """Set this one op's default, and leave the other kernels as they are."""
    return mock.patch.object(self_attention, "KERNEL_IS_FASTER", on)


def decode_steps(model: Qwen3, *, on: bool) -> dict[str, Any]:
    with fused_kernel(on=on):
        llm = LLM(model, seed=0, max_model_len=1024, kv_cache_bytes=2**33)
    row: dict[str, Any] = {FUSED: llm.implementations[FUSED]}
    # The first of each three calls compiles, so the median is one that does not.
    row |= {"single": serving.uniform(llm, 1, 256), "batch": serving.uniform(llm, 256, 128)}
    print(row, flush=True)
    return row


def measure() -> dict[str, Any]:
    with fused_kernel(on=True):
        agreed = agreement.measure(CONFIG, [FUSED])
    model = Qwen3(CONFIG, rngs=nnx.Rngs(0), dtype=jnp.bfloat16)
    return {"agreement": agreed, "steps": [decode_steps(model, on=on) for on in (True, False)]}


if __name__ == "__main__":
    record.run("qwen3", measure)
