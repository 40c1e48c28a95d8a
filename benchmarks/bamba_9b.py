"""Bamba-9B's shape, and requests with the totals of vLLM's published run on it."""

from typing import Any

import numpy as np

CONFIG: dict[str, Any] = {
    "model_type": "bamba",
    "vocab_size": 128_256,
    "hidden_size": 4096,
    "intermediate_size": 14_336,
    "num_hidden_layers": 32,
    "attn_layer_indices": [9, 18, 27],
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "mamba_n_heads": 128,
    "mamba_d_head": 64,
    "mamba_d_state": 128,
    "mamba_n_groups": 1,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 10_000.0,
        "partial_rotary_factor": 0.5,
    },
}
# The chunk size only bounds the memory that transformers takes.
FEW_LAYERS = CONFIG | {"num_hidden_layers": 3, "attn_layer_indices": [1], "mamba_chunk_size": 64}

REQUESTS, TOKENS_IN, TOKENS_OUT, MOST_OUT = 1000, 215_000, 198_000, 1024


def lengths() -> tuple[list[int], list[int]]:
    """Of the prompts and of the outputs: lognormal with a sigma of 1, and scaled to the totals."""
    ins, outs = np.random.default_rng(0).lognormal(0, 1, (2, REQUESTS))
    return _scaled(ins, TOKENS_IN, TOKENS_IN), _scaled(outs, TOKENS_OUT, MOST_OUT)


def _scaled(draws: np.ndarray, total: int, most: int) -> list[int]:
    lengths = draws
    while abs(lengths.sum() - total) > 1:
        draws = draws * total / lengths.sum()
        lengths = np.clip(draws, 1, most)
    return lengths.round().astype(int).tolist()
