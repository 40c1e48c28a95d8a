"""Compile a prefill of Bamba-9B's layers for an H100, and check how much scratch memory it takes.

    python -m tests.scratch_memory

A step that held every layer's projection at once would take 300 MB more for each. XLA plans a
GPU's memory otherwise than a CPU's, so only this can show that. It needs what `machine_code` needs,
and no GPU.
"""

from tests import machine_code  # isort: skip (it sets up the environment for JAX)

import jax
from flax import nnx

from benchmarks.support.bamba_9b import CONFIG
from jax_infer.layers.batch import ExecutionConfig, cached_batch
from jax_infer.models import Bamba, CacheSize
from pallas_kernels.common.chip import HOPPER

TOKENS, ROWS, LAYERS = 8192, 16, 6
MOST_BYTES = 2**30


def scratch_bytes():
    config = CONFIG | {"num_hidden_layers": LAYERS, "attn_layer_indices": []}
    model = nnx.eval_shape(lambda: Bamba(config, rngs=nnx.Rngs(0), dtype="bfloat16"))
    graph, weights = nnx.split(model)
    execution = ExecutionConfig((("causal_conv", "pallas"), ("mamba2_scan", "pallas")))

    def prefill(weights, caches, token_ids, lengths, slots):
        batch = cached_batch(token_ids, lengths, lengths, slots[:, None], slots, execution)
        return nnx.merge(graph, weights)(batch, caches)

    caches = jax.eval_shape(lambda: model.create_caches(CacheSize(1, ROWS)))
    inputs = (jax.ShapeDtypeStruct((size,), "int32") for size in (TOKENS, ROWS, ROWS))
    with machine_code.lowering_for(HOPPER) as lower:
        lowered = lower(jax.jit(prefill, donate_argnums=1), weights, caches, *inputs)
        options = {"xla_gpu_autotune_level": 0, "xla_gpu_enable_triton_gemm": False}
        return lowered.compile(options).memory_analysis().temp_size_in_bytes


if __name__ == "__main__":
    jax.devices()
    print(f"a prefill's scratch memory: {(used := scratch_bytes()) / 1e6:.0f} MB")
    assert used < MOST_BYTES
