"""Which implementation each op gets, for one model in one engine."""

import numpy as np
from flax import nnx

from jax_infer.engine.cache.capacity import Capacity
from jax_infer.engine.speculative.drafters import Drafter
from jax_infer.layers.base import Kernel, Layer
from jax_infer.layers.projection import projection_limit
from jax_infer.ops.batch.move_rows import kernel_limit as moving_limit
from jax_infer.ops.batch.segment_ids import kernel_limit as segments_limit
from jax_infer.ops.implementation import Implementation, choose
from jax_infer.ops.sampling.sample_rows import kernel_limit as sampling_limit
from jax_infer.parallel.tensor_parallel import TensorParallel

_DRAFT = "draft."


def choose_all(
    requested: Implementation | None,
    model: nnx.Module,
    vocab_size: int,
    capacity: Capacity,
    tp: TensorParallel,
) -> dict[str, Implementation]:
    """As each op would choose on one device, except that a kernel's limit is no error.

    Where layers differ, an op gets its kernel only if that suits them all. But attention and
    the matrix products choose for each layer, so they get theirs if it suits any.

    A draft's ops are listed too where they get another one, as "draft.paged_attention".
    """
    if isinstance(model, Drafter):
        own, drafts = (
            choose_all(requested, part, vocab_size, capacity, tp)
            for part in (model.target, model.draft or model.target)
        )
        return own | {_DRAFT + op: used for op, used in drafts.items() if used != own.get(op)}
    rows, tokens = capacity.max_num_seqs, capacity.max_num_batched_tokens
    modules = [module for _, module in nnx.iter_modules(model)]
    layers = [module for module in modules if isinstance(module, Layer)]
    kernels = [
        Kernel("segment_ids", segments_limit(rows, tokens)),
        *(kernel for layer in layers for kernel in layer._kernels(capacity.kv_dtype is not None)),
        Kernel("fused_linear", projection_limit(modules, tp)),
        Kernel("sample_tokens", sampling_limit(vocab_size)),
        Kernel(
            "permute_rows", moving_limit((rows, capacity.max_model_len), np.dtype("int32"), rows)
        ),
    ]
    chosen: dict[str, Implementation] = {}
    for op, _, is_per_layer in dict.fromkeys(kernels):
        suits = (any if is_per_layer else all)(not own.limit for own in kernels if own.op == op)
        choice = choose(op, requested)
        chosen[op] = "xla" if not suits else "pallas" if choice == "pallas_on_gpu" else choice
    return chosen


def of_draft(chosen: dict[str, Implementation]) -> dict[str, Implementation]:
    """The draft's, from what `choose_all` gave."""
    own = {op.removeprefix(_DRAFT): used for op, used in chosen.items() if op.startswith(_DRAFT)}
    return chosen | own
