"""FP8 products at Qwen3-8B's shape, MXFP4 experts at gpt-oss-20b's, and attention to an FP8 cache.

Each is beside the same op in bfloat16.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.support import record
from benchmarks.support.cases import Call, Case, check_and_time, normal, on_host
from jax_infer import ops
from jax_infer.ops.attention.kv_cache import PAGE_SIZE

BF16, FP8 = jnp.bfloat16, jnp.float8_e4m3fn
HIDDEN, MLP, BLOCK = 4096, 12_288, 128
HEADS, KV_HEADS, HEAD_DIM = 32, 8, 128
EXPERTS, TOP_K, WIDTH = 32, 4, 2880
MOST_EXACT_TOKENS = 16  # as in the layers, more have their inputs rounded to FP8 too


def case(table: str, size: int, calls: dict[str, Call], tolerance: float, **more: Any) -> Case:
    """Each result has to be near that in bfloat16, as a share of its root mean square."""
    expected = on_host(calls["bfloat16"]())

    def is_right(result: Any) -> bool:
        error = np.linalg.norm(on_host(result) - expected)
        return bool(error < tolerance * np.linalg.norm(expected))

    return Case(table, size, is_right, calls, **more)


def call(op: Callable[..., Any], *args: Any, **options: Any) -> Call:
    return functools.partial(jax.jit(functools.partial(op, **options)), *args)


def mlp(tokens: int) -> Case:
    """A layer's norm, both products and residual. All three forms hold the same weights."""

    def run(x: jax.Array, scale: jax.Array, gate_up: Any, down: Any, **options: Any) -> jax.Array:
        hidden = ops.fused_linear(x, gate_up, norm_weight=scale, gated=True, **options)
        return ops.fused_linear(hidden, down, residual=x, **options)

    def stored(block: tuple[int, int], outputs: int, inputs: int) -> ops.Fp8Weights:
        scales = jnp.full((outputs // block[0], -(-inputs // block[1])), 2**-6)
        values = normal(outputs, outputs, inputs).astype(FP8)
        return ops.Fp8Weights.create(values, scales, block_size=block)

    inputs = normal(0, tokens, HIDDEN, dtype=BF16) / 8, jnp.ones(HIDDEN, BF16)
    calls, rounds_inputs = {}, tokens > MOST_EXACT_TOKENS
    for name, block in {"FP8 by output": (1, MLP), "FP8 by block": (BLOCK, BLOCK)}.items():
        weights = stored(block, 2 * MLP, HIDDEN), stored(block, HIDDEN, MLP)
        calls[name] = call(run, *inputs, *weights, quantize_input=rounds_inputs)
    dense = {"bfloat16": call(run, *inputs, *(own.dequantize(BF16) for own in weights))}
    return case("mlp", tokens, dense | calls, 0.08 if rounds_inputs else 0.01, cold=False)


def experts(tokens: int) -> Case:
    """The product of gate and up. Each token takes experts at random."""
    ids = np.random.default_rng(0).random((tokens, EXPERTS)).argsort(axis=1)[:, :TOP_K]
    groups = ops.group_by_expert(ids, EXPERTS)
    rows = groups.dispatch(normal(0, tokens, WIDTH, dtype=BF16))
    blocks = jax.random.bits(jax.random.key(1), (EXPERTS, 2 * WIDTH, WIDTH // 32, 16), jnp.uint8)
    packed = ops.Mxfp4Weights.create(blocks, jnp.full(blocks.shape[:3], 120, jnp.uint8))
    forms = {"bfloat16": jax.jit(lambda own: own.dequantize(BF16))(packed), "MXFP4": packed}
    calls = {
        name: call(ops.grouped_matmul, rows, weights, groups.tile_experts, gated=True)
        for name, weights in forms.items()
    }
    return case("experts", tokens, calls, 0.01)


def attention(batch: int, length: int, *, is_prefill: bool = False) -> Case:
    tokens, calls = batch * length, {}
    k, v = (normal(seed, tokens, KV_HEADS, HEAD_DIM, dtype=BF16) for seed in (1, 2))
    table, lengths = jnp.arange(tokens // PAGE_SIZE).reshape(batch, -1), jnp.full(batch, length)
    q = normal(3, tokens if is_prefill else batch, HEADS, HEAD_DIM, dtype=BF16)
    for name, dtype in {"bfloat16": BF16, "FP8": FP8}.items():
        cache = ops.KVCache.create(tokens // PAGE_SIZE, KV_HEADS, HEAD_DIM, dtype=dtype)
        paged = q, cache.write(k, v, np.arange(tokens)), table, lengths
        ragged = ops.ragged_paged_attention, *paged, lengths
        calls[name] = call(*ragged) if is_prefill else call(ops.paged_attention, *paged)
    return case("fp8_prefill" if is_prefill else "fp8_decode", length, calls, 0.08, cold=False)


def cases() -> Iterator[Case]:
    for tokens in (1, 16, 256, 8192):
        yield mlp(tokens)
        yield experts(tokens)
    for batch, length in ((256, 512), (32, 8192), (8, 32_768)):
        yield attention(batch, length)
    yield attention(2, 4096, is_prefill=True)


if __name__ == "__main__":
    record.run("quantized", lambda: check_and_time(cases()))
