"""Qwen3-0.6B's shape: agreement with transformers, and the fused kernel's part in a decode step."""

from collections.abc import Callable
from typing import Any
from unittest import mock

import jax.numpy as jnp
from flax import nnx

from benchmarks import agreement, serving
from benchmarks.support import record
from jax_infer import LLM, ops
from jax_infer.layers import self_attention
from jax_infer.models import Qwen3
from jax_infer.ops.rope.split_qkv_rmsnorm_rope import QkvSpec, split_into_cache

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


def in_xla(*arguments: Any) -> Any:
    return split_into_cache(*arguments[:-1], "xla")


def write_apart(arrays: Any, slots: Any, cache: Any, spec: QkvSpec, _: Any) -> Any:
    heads, kv_heads, eps = spec
    q, k, v = ops.split_qkv_rmsnorm_rope(*arrays, num_heads=heads, num_kv_heads=kv_heads, eps=eps)
    return q, cache.write(k, v, slots)


# What takes a layer from its projection to q and the cache.
VARIANTS: dict[str, Callable[..., Any]] = {
    "the kernel, which writes the cache": split_into_cache,
    "the kernel, then XLA's write": write_apart,
    "XLA": in_xla,
}


def decode_steps(model: Qwen3, variant: str) -> dict[str, Any]:
    llm = LLM(model, seed=0, enable_prefix_caching=False, max_model_len=1024, kv_cache_bytes=2**33)
    with mock.patch.object(self_attention, "split_into_cache", VARIANTS[variant]):
        llm.warmup(progress=False)
        row = {"single": serving.uniform(llm, 1, 256), "batch": serving.uniform(llm, 256, 128)}
    print(variant, row, flush=True)
    return row


def measure() -> dict[str, Any]:
    agreed = agreement.measure(CONFIG, ["split_qkv_rmsnorm_rope"])
    model = Qwen3(CONFIG, rngs=nnx.Rngs(0), dtype=jnp.bfloat16)
    return {"agreement": agreed, "steps": {name: decode_steps(model, name) for name in VARIANTS}}


if __name__ == "__main__":
    record.run("qwen3", measure)
