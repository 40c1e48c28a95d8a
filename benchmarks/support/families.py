"""A few layers of each family's real shape, with every kind of layer that it has."""

from typing import Any, NamedTuple

SLIDING, FULL, LINEAR = "sliding_attention", "full_attention", "linear_attention"
_EXPERTS = "select_experts", "group_by_expert", "grouped_matmul"
_DELTA = "causal_conv", "gated_delta_rule", "chunked_delta_rule"


class FewLayers(NamedTuple):
    config: dict[str, Any]
    kernels: tuple[str, ...] = ()  # beside those of attention and the sampler


def _config(
    model_type: str, vocab: int, hidden: int, heads: tuple[int, int, int], **more: Any
) -> dict[str, Any]:
    keys = "num_attention_heads", "num_key_value_heads", "head_dim"
    # With a tied head, a random Gemma repeats its last token for certain, and no error would show.
    more.setdefault("tie_word_embeddings", False)
    sizes = {"vocab_size": vocab, "hidden_size": hidden} | dict(zip(keys, heads, strict=True))
    return {"model_type": model_type, "num_hidden_layers": 2} | sizes | more


FAMILIES = {
    "Mistral-7B, with a window of 1,024": FewLayers(
        _config(
            "mistral", 32_000, 4096, (32, 8, 128), intermediate_size=14_336, sliding_window=1024
        )
    ),
    "Gemma 3 12B": FewLayers(
        _config("gemma3_text", 262_208, 3840, (16, 8, 256), intermediate_size=15_360)
        | {"layer_types": [SLIDING, FULL], "sliding_window": 1024}
    ),
    "Gemma 4 26B-A4B": FewLayers(
        _config("gemma4_text", 262_144, 2816, (16, 8, 256), intermediate_size=2112)
        | {
            "layer_types": [SLIDING, FULL],
            "sliding_window": 1024,
            "hidden_size_per_layer_input": 0,
        }
        | {
            "attention_k_eq_v": True,
            "num_global_key_value_heads": 2,
            "final_logit_softcapping": 30.0,
        }
        | {
            "enable_moe_block": True,
            "num_experts": 128,
            "top_k_experts": 8,
            "moe_intermediate_size": 704,
        },
        _EXPERTS,
    ),
    "Qwen3-30B-A3B": FewLayers(
        _config("qwen3_moe", 151_936, 2048, (32, 4, 128), intermediate_size=6144)
        | {
            "num_experts": 128,
            "num_experts_per_tok": 8,
            "moe_intermediate_size": 768,
            "norm_topk_prob": True,
        },
        _EXPERTS,
    ),
    "Qwen3.5-9B": FewLayers(
        _config("qwen3_5_text", 248_320, 4096, (16, 4, 256), intermediate_size=12_288)
        | {"layer_types": [LINEAR, FULL], "linear_num_value_heads": 32, "linear_num_key_heads": 16}
        | {"linear_value_head_dim": 128, "linear_key_head_dim": 128},
        _DELTA,
    ),
    "Qwen3.5-35B-A3B": FewLayers(
        _config("qwen3_5_moe_text", 248_320, 2048, (16, 2, 256), layer_types=[LINEAR, FULL]),
        (*_DELTA, *_EXPERTS),
    ),
    "gpt-oss-20b": FewLayers(
        _config(
            "gpt_oss", 201_088, 2880, (64, 8, 64), intermediate_size=2880, num_local_experts=32
        ),
        _EXPERTS,
    ),
    "Granite 4.0 H Tiny": FewLayers(
        _config("granitemoehybrid", 100_352, 1536, (12, 4, 128), intermediate_size=512)
        | {"layer_types": ["mamba", "attention"], "attention_multiplier": 2**-7}
        | {"mamba_n_heads": 48, "mamba_d_state": 128, "mamba_chunk_size": 64}
        | {"num_local_experts": 64, "num_experts_per_tok": 6, "tie_word_embeddings": True},
        ("mamba2_scan", *_EXPERTS),
    ),
    "Nemotron 3 Nano 30B-A3B": FewLayers(
        _config("nemotron_h", 131_072, 2688, (32, 2, 128), intermediate_size=1856)
        | {"hybrid_override_pattern": "ME*", "num_hidden_layers": 3, "routed_scaling_factor": 2.5}
        # transformers would clamp the step to `time_step_min`, which vLLM and jax_infer do not.
        | {"mamba_num_heads": 64, "chunk_size": 64, "time_step_min": 1e-9}
        | {"n_routed_experts": 128, "num_experts_per_tok": 6, "moe_intermediate_size": 1856}
        | {"moe_shared_expert_intermediate_size": 3712},
        ("mamba2_scan", *_EXPERTS),
    ),
}
