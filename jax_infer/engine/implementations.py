"""Which implementation each op gets, for one model in one engine."""

import numpy as np

from jax_infer.engine.capacity import Capacity
from jax_infer.models.decoder import Decoder
from jax_infer.ops.apply_rope import kernel_is_faster as rope_is_faster
from jax_infer.ops.apply_rope import kernel_limit as rope_limit
from jax_infer.ops.implementation import Implementation, choose
from jax_infer.ops.paged_attention import kernel_limit as attention_limit
from jax_infer.ops.ragged_paged_attention import kernel_limit as ragged_limit
from jax_infer.ops.split_qkv_rmsnorm_rope import KERNEL_IS_FASTER as FUSED_IS_FASTER
from jax_infer.ops.split_qkv_rmsnorm_rope import kernel_limit as fused_limit
from pallas_kernels.move_rows import limit as moving_limit
from pallas_kernels.slots import limit as sampling_limit


def choose_all(
    requested: Implementation | None, model: Decoder, capacity: Capacity
) -> dict[str, Implementation]:
    """As each op would choose on one device, except that a kernel's limit is no error."""

    def one(op: str, limit: str | None, faster: bool = True) -> dict[str, Implementation]:
        choice = choose(op, requested, faster=faster)
        return {op: "xla" if limit else "pallas" if choice == "pallas_on_gpu" else choice}

    sizes, rows = model.config, capacity.max_num_seqs
    width, group = sizes.head_dim, sizes.num_heads // sizes.num_kv_heads
    if sizes.head_norms:
        rope = one("split_qkv_rmsnorm_rope", fused_limit(width, width), FUSED_IS_FASTER)
    else:
        rope = one("apply_rope", rope_limit(width, width), rope_is_faster(width, width, False))
    history = rows, capacity.max_model_len
    return (
        rope
        | one("paged_attention", attention_limit(width, group))
        | one("ragged_paged_attention", ragged_limit(width, group, model.dtype))
        | one("sample_tokens", sampling_limit(sizes.vocab_size))
        | one("permute_rows", moving_limit(history, np.dtype(np.int32), rows))
    )
