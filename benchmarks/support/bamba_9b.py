"""Bamba-9B's shape."""

from typing import Any

CONFIG: dict[str, Any] = {
    "model_type": "bamba",
    "vocab_size": 128_256,
    "hidden_size": 4096,
    "intermediate_size": 14_336,
    "num_hidden_layers": 32,
    "attn_layer_indices": [9, 18, 27],
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "tie_word_embeddings": False,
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
