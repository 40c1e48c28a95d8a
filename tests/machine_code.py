"""Compile every kernel to machine code for a GPU that this machine need not have.

    python -m tests.machine_code 8.9

Mosaic keeps to the first compute capability that it compiles for, so each takes a process.
It needs JAX's CUDA plugin, and the packages nvidia-cuda-nvcc, nvidia-cuda-runtime and nvidia-nvvm.
"""

import contextlib
import functools
import os
import re
import sys
import sysconfig
from pathlib import Path
from unittest import mock

CUDA = Path(sysconfig.get_path("purelib"), "nvidia", "cu13")
os.environ |= {
    "JAX_PLATFORMS": "cpu",
    "CUDA_ROOT": str(CUDA),
    "XLA_FLAGS": f"--xla_gpu_cuda_data_dir={CUDA}",
    "PATH": f"{CUDA / 'bin'}{os.pathsep}{os.environ['PATH']}",
}

import jax  # noqa: E402
import numpy as np  # noqa: E402
from jax.experimental import topologies  # noqa: E402
from jax.experimental.mosaic.gpu import core as mosaic  # noqa: E402
from jax.experimental.mosaic.gpu import utils as mosaic_utils  # noqa: E402

from jax_infer import BatchState, SamplingParams, ops, sample  # noqa: E402
from pallas_kernels.common import chip  # noqa: E402

SOURCE = "".join(path.read_text() for path in Path(chip.__file__).parents[1].rglob("*.py"))
# Those with a fixed name. The others are in the calls below too.
EVERY_KERNEL = set(re.findall(r'\bname="(\w+)"', SOURCE))
HOPPERS_ALONE = {
    "bundled_attention": "its pages come by the tensor memory accelerator and go into wgmma",
    "chunked_delta_rule": "it takes both factors of wgmma from shared memory",
    "chunked_scan": "it does too",
    "fp8_linear": "it needs wgmma in FP8",
    "fp8_matmul": "it does too",
    "fused_linear": "it needs wgmma, clusters and the tensor memory accelerator",
    "dense_matmul": "it needs the same",
    "grouped_matmul": "it needs wgmma and the tensor memory accelerator",
    "lora_expand": "it does too",
    "mxfp4_matmul": "it does too",
    "quantize_rows": "it only feeds Hopper's FP8 products",
}
# What a thread block may have, by CUDA's programming guide.
SHARED_KIB = {(8, 0): 163, (8, 9): 99, (9, 0): 227, (10, 0): 227}
VOCAB = 262_144  # Gemma's, which every chip has to fit


def describe(major, minor):
    """The fields of XLA's `GpuTargetConfigProto` that it needs to compile."""
    sizes = {
        "threads_per_warp": 32,
        "threads_per_block_limit": 1024,
        "threads_per_core_limit": 1536,
        "core_count": 100,
        "fpus_per_core": 128,
        "registers_per_core_limit": 2**16,
        "registers_per_block_limit": 2**16,
        "shared_memory_per_block": 48 * 1024,
        "shared_memory_per_block_optin": SHARED_KIB[major, minor] * 1024,
        "shared_memory_per_core": (SHARED_KIB[major, minor] + 1) * 1024,
        "block_dim_limit_x": 2**31 - 1,
        "block_dim_limit_y": 2**16 - 1,
        "block_dim_limit_z": 2**16 - 1,
        "l2_cache_size": 2**25,
        "device_memory_size": 80 * 2**30,
        "memory_bandwidth": 10**12,
        "clock_rate_ghz": 1.5,
    }
    features = "feature_extension: ACCELERATED_FEATURES" * (major >= 9)
    fields = " ".join(f"{name}: {value}" for name, value in sizes.items())
    capability = f"cuda_compute_capability {{ major: {major} minor: {minor} {features} }}"
    versions = " ".join(f'{part}_version: "13.0.0"' for part in ("driver", "runtime"))
    return f'platform_name: "CUDA" gpu_device_info {{ {capability} {fields} {versions} }}'


def calls(is_hopper):
    """Each op, with arguments that reach its kernels."""
    f32, bf16, fp8, i32, i8, u8 = (
        lambda *shape, dtype=dtype: jax.ShapeDtypeStruct(shape, dtype)
        for dtype in ("float32", "bfloat16", "float8_e4m3fn", "int32", "int8", "uint8")
    )

    def cache(head_dim, dtype="bfloat16"):
        return jax.eval_shape(lambda: ops.KVCache.create(9, 8, head_dim, dtype=dtype))

    def having(op, **keywords):
        return functools.partial(op, **keywords)

    logits, column, table, angles = f32(4, VOCAB), i32(4), i32(4, 16), f32(99, 128)
    state = BatchState.create([[1]] * 4, SamplingParams(seed=0), vocab_size=VOCAB, max_len=64)
    yield sample, logits, state
    yield functools.partial(ops.sample_tokens, jax.random.key(0)), logits
    yield having(ops.apply_penalties, repetition=2), logits, table, column, column
    yield having(ops.apply_repetition_penalties, penalties=2), logits, *[i8(4, VOCAB)] * 2
    yield ops.apply_rope, bf16(4, 32, 128), bf16(4, 8, 128), column, angles
    split = having(ops.split_qkv_rmsnorm_rope, num_heads=32, num_kv_heads=8)
    yield split, bf16(4, 6144), column, angles, bf16(128), bf16(128)
    yield ops.split_qkv_into_cache, bf16(4, 6144), column, angles, cache(128), column
    for op in (ops.segment_ids, ops.segment_positions):
        yield lambda lengths, op=op, **options: op(lengths, 64, **options), column
    yield ops.permute_rows, table, column, column
    yield ops.paged_attention, f32(4, 32, 64), cache(64, "float32"), table, column
    for size in (64, 128):  # which decodes too
        yield ops.ragged_paged_attention, bf16(256, 32, size), cache(size), table, column, column
    window = {"sliding_window": 300, "logits_soft_cap": 30, "sinks": np.zeros(32)}
    yield having(ops.paged_attention, **window), f32(4, 32, 64), cache(64, "float32"), table, column
    for size in (128, 256, 512) if is_hopper else (128, 256):
        windowed = having(ops.ragged_paged_attention, **window)
        yield windowed, bf16(256, 32, size), cache(size), table, column, column
    shared = having(ops.paged_attention, shared_prefixes=True)
    yield shared, bf16(128, 32, 64), cache(64), i32(128, 4), i32(128)
    yield ops.causal_conv, bf16(64, 256), bf16(4, 256), f32(4, 3, 256), column
    tokens = bf16(64, 2, 64), f32(64, 2), f32(2), bf16(64, 1, 128), bf16(64, 1, 128)
    yield ops.mamba2_scan, *tokens, f32(4, 2, 64, 128), column
    tokens = *[bf16(64, 1, 128)] * 2, bf16(64, 2, 128), *[f32(64, 2)] * 2
    yield ops.gated_delta_rule, *tokens, f32(4, 2, 128, 128), column
    yield having(ops.select_experts, top_k=8), f32(4, 128)
    yield lambda ids, x, **o: ops.group_by_expert(ids, 128, **o).dispatch(x), table, bf16(4, 2048)
    for rows in (8, 128) if is_hopper else ():
        yield (
            having(ops.grouped_matmul, gated=rows > 8),
            bf16(4 * rows, 512),
            bf16(3, 512, 768),
            column,
        )
    for rows in (8, 256) if is_hopper else ():
        yield having(ops.fused_linear, gated=True), bf16(rows, 512), bf16(512, 1024)
    if is_hopper:
        by_block = ops.Fp8Weights(fp8(768, 512), f32(4, 768), 128)
        yield ops.fused_linear, bf16(8, 512), by_block
        yield having(ops.fused_linear, quantize_input=True), bf16(256, 512), by_block
        by_output = ops.Fp8Weights(fp8(16384, 512), f32(1, 16384), 512)
        yield having(ops.fused_linear, gated=True, quantize_input=True), bf16(256, 512), by_output
        yield ops.segmented_lora, bf16(8, 512), bf16(4, 16, 512), bf16(4, 16, 768), i32(8), column
        experts = jax.eval_shape(ops.Mxfp4Weights.create, u8(3, 768, 16, 16), u8(3, 768, 16))
        yield ops.grouped_matmul, bf16(32, 512), experts, column
        in_fp8 = cache(128, "float8_e4m3fn")
        yield ops.ragged_paged_attention, bf16(256, 32, 128), in_fp8, table, column, column


@contextlib.contextmanager
def lowering_for(capability):
    """Gives a function that lowers a jitted one for such a GPU, given its arguments' types."""
    topology = topologies.get_topology_desc(
        platform="cuda", target_config=describe(*capability), topology="1x1x1"
    )
    place = jax.sharding.SingleDeviceSharding(topology.devices[0])

    def lower(jitted, *arrays):
        types = jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=place), arrays
        )
        return jitted.lower(*types)

    with (
        mock.patch.object(chip, "capability", return_value=capability),
        mock.patch.object(mosaic_utils, "_infer_arch", return_value=capability),
        mosaic.artificial_shared_memory_limit(SHARED_KIB[capability] * 1024),
    ):
        yield lower


def compiled_kernels(capability):
    names = set()
    with lowering_for(capability) as lower:
        for op, *arrays in calls(capability == chip.HOPPER):
            lowered = lower(jax.jit(functools.partial(op, implementation="pallas")), *arrays)
            lowered.compile()
            own = set(re.findall(r"([a-z_][a-z0-9_]*)_mosaic_gpu", lowered.as_text())) - {"stable"}
            assert own, op
            names |= own
    return names


if __name__ == "__main__":
    jax.devices()
    capability = tuple(map(int, sys.argv[1].split(".")))
    expected = EVERY_KERNEL.difference(() if capability == chip.HOPPER else HOPPERS_ALONE)
    compiled = compiled_kernels(capability)
    assert compiled >= expected, f"these were not reached: {sorted(expected - compiled)}"
    print(f"sm_{capability[0]}{capability[1]}: {len(compiled)} kernels")
