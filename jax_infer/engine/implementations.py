"""Which implementation each op gets, for one model in one engine."""

import numpy as np

from jax_infer.engine.capacity import Capacity
from jax_infer.models.decoder import Decoder
from jax_infer.ops.apply_rope import kernel_is_faster as rope_is_faster
from jax_infer.ops.apply_rope import kernel_limit as rope_limit
from jax_infer.ops.implementation import Implementation, choose
from jax_infer.ops.mamba2_scan import KERNEL_IS_FASTER as SCAN_IS_FASTER
from jax_infer.ops.mamba2_scan import kernel_limit as scan_limit
from jax_infer.ops.paged_attention import kernel_limit as attention_limit
from jax_infer.ops.ragged_paged_attention import kernel_limit as ragged_limit
from jax_infer.ops.segment_ids import KERNEL_IS_FASTER as SEGMENTS_ARE_FASTER
from jax_infer.ops.segment_ids import kernel_limit as segments_limit
from jax_infer.ops.split_qkv_rmsnorm_rope import KERNEL_IS_FASTER as FUSED_IS_FASTER
from jax_infer.ops.split_qkv_rmsnorm_rope import kernel_limit as fused_limit
from pallas_kernels.move_rows import limit as moving_limit
from pallas_kernels.slots import limit as sampling_limit


def choose_all(
    requested: Implementation | None, model: Decoder, capacity: Capacity
) -> dict[str, Implementation]:
    """As each op would choose on one device, except that a kernel's limit is no error."""

    chosen: dict[str, Implementation] = {}

    def add(op: str, limit: str | None, faster: bool = True) -> None:
        choice = choose(op, requested, faster=faster)
        chosen[op] = "xla" if limit else "pallas" if choice == "pallas_on_gpu" else choice

    rows = capacity.max_num_seqs
    add("segment_ids", segments_limit(rows, capacity.max_num_batched_tokens), SEGMENTS_ARE_FASTER)
    if sizes := model.config.attention:
        head, group = sizes.head_dim, sizes.num_heads // sizes.num_kv_heads
        rope = head, sizes.rotary_width
        if sizes.head_norms:
            add("split_qkv_rmsnorm_rope", fused_limit(*rope), FUSED_IS_FASTER)
        else:
            add("apply_rope", rope_limit(*rope), rope_is_faster(*rope, False))
        add("paged_attention", attention_limit(head, group))
        add("ragged_paged_attention", ragged_limit(head, group, model.dtype))
    if mamba := model.config.mamba:
        add("mamba2_scan", scan_limit(mamba.head_dim, mamba.state_size), SCAN_IS_FASTER)
    add("sample_tokens", sampling_limit(model.config.vocab_size))
    add("permute_rows", moving_limit((rows, capacity.max_model_len), np.dtype(np.int32), rows))
    return chosen
