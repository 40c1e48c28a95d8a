"""Arrays in, arrays out. Every op is jit-compiled, and works under `jit`, `vmap` and `scan`."""

from jax_infer.ops.attention.kv_cache import KVCache
from jax_infer.ops.attention.paged_attention import paged_attention
from jax_infer.ops.attention.prefill_attention import prefill_attention
from jax_infer.ops.attention.ragged_paged_attention import ragged_paged_attention
from jax_infer.ops.batch.merge_new_tokens import merge_new_tokens
from jax_infer.ops.batch.move_rows import permute_rows, swap_rows
from jax_infer.ops.batch.segment_ids import segment_ids, segment_positions
from jax_infer.ops.matmul.fused_linear import fused_linear
from jax_infer.ops.matmul.grouped_matmul import grouped_matmul
from jax_infer.ops.matmul.quantized import Fp8Weights, Mxfp4Weights
from jax_infer.ops.matmul.routing import ExpertGroups, group_by_expert, select_experts
from jax_infer.ops.matmul.segmented_lora import segmented_lora
from jax_infer.ops.recurrent.causal_conv import causal_conv
from jax_infer.ops.recurrent.gated_delta_rule import gated_delta_rule
from jax_infer.ops.recurrent.mamba2_scan import mamba2_scan
from jax_infer.ops.rope.apply_rope import apply_rope
from jax_infer.ops.rope.rope_cache import rope_cache
from jax_infer.ops.rope.split_qkv_into_cache import split_qkv_into_cache
from jax_infer.ops.rope.split_qkv_rmsnorm_rope import split_qkv_rmsnorm_rope
from jax_infer.ops.sampling.apply_penalties import apply_penalties
from jax_infer.ops.sampling.apply_repetition_penalties import apply_repetition_penalties
from jax_infer.ops.sampling.ngram_draft import ngram_draft
from jax_infer.ops.sampling.sample_tokens import sample_tokens

__all__ = [
    "ExpertGroups",
    "Fp8Weights",
    "KVCache",
    "Mxfp4Weights",
    "apply_penalties",
    "apply_repetition_penalties",
    "apply_rope",
    "causal_conv",
    "fused_linear",
    "gated_delta_rule",
    "group_by_expert",
    "grouped_matmul",
    "mamba2_scan",
    "merge_new_tokens",
    "ngram_draft",
    "paged_attention",
    "permute_rows",
    "prefill_attention",
    "ragged_paged_attention",
    "rope_cache",
    "sample_tokens",
    "segment_ids",
    "segment_positions",
    "segmented_lora",
    "select_experts",
    "split_qkv_into_cache",
    "split_qkv_rmsnorm_rope",
    "swap_rows",
]
