"""The device time of both RoPE ops, on 32 query and 8 key heads in bfloat16."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import torch
from flashinfer import rope as flashinfer

from benchmarks.support import record
from benchmarks.support.cases import (
    Call,
    Case,
    both,
    check_and_time,
    close_to,
    donating,
    in_torch,
    normal,
)
from jax_infer import ops

HEADS, KV_HEADS, POSITIONS = 32, 8, 8192
TOLERANCE = 2**-7
# The head size, the rotary width, and whether pairs are interleaved.
SHAPES = {
    "64": (64, 64, False),
    "128": (128, 128, False),
    "128_interleaved": (128, 128, True),
    "128_partial": (128, 64, False),
    "80": (80, 80, False),
    "96": (96, 96, False),
    "256": (256, 256, False),
}


def lookup(tokens: int, rotary_dim: int) -> tuple[jax.Array, jax.Array]:
    positions = jax.random.randint(jax.random.key(0), (tokens,), 0, POSITIONS)
    return positions, ops.rope_cache({"head_dim": rotary_dim}, POSITIONS)


def in_flashinfer(q: Any, k: Any, positions: Any, cache: Any, *, interleaved: bool) -> Any:
    rotated = flashinfer.apply_rope_with_cos_sin_cache(
        positions, q.flatten(1), k.flatten(1), q.shape[2], cache, is_neox=not interleaved
    )
    return rotated[0].view(q.shape), rotated[1].view(k.shape)


def rope(tokens: int) -> Iterator[Case]:
    for name, (head_dim, rotary_dim, interleaved) in SHAPES.items():
        q, k = (normal(n, tokens, n, head_dim, dtype=jnp.bfloat16) for n in (HEADS, KV_HEADS))
        arrays = jax.block_until_ready((q, k, *lookup(tokens, rotary_dim)))
        op = functools.partial(ops.apply_rope, interleaved=interleaved)
        case = both(f"rope_{name}", tokens, op, *arrays, tolerance=TOLERANCE)
        if head_dim in (64, 128, 256):
            theirs = functools.partial(in_flashinfer, interleaved=interleaved)
            call = in_torch(theirs, *map(torch.from_dlpack, arrays))
            case = dataclasses.replace(case, variants=case.variants | {"FlashInfer": call})
        if name == "128":
            case = dataclasses.replace(case, variants=case.variants | donated(*arrays))
        yield case


def donated(q: jax.Array, k: jax.Array, *lookup: jax.Array) -> dict[str, Call]:
    step = jax.jit(functools.partial(ops.apply_rope, in_place=True), donate_argnums=(0, 1))
    return {"pallas, donated and `in_place`": donating(lambda both: step(*both, *lookup), (q, k))}


def fused(tokens: int) -> Iterator[Case]:
    qkv = normal(0, tokens, (HEADS + 2 * KV_HEADS) * 128, dtype=jnp.bfloat16)
    weights = (normal(seed, 128, dtype=qkv.dtype) for seed in (1, 2))
    op = functools.partial(ops.split_qkv_rmsnorm_rope, num_heads=HEADS, num_kv_heads=KV_HEADS)
    yield both("fused", tokens, op, qkv, *lookup(tokens, 128), *weights, tolerance=TOLERANCE)
    copy = functools.partial(jax.jit(jnp.copy), qkv)
    yield Case("fused", tokens, close_to(qkv, 0), {"a copy of the projection": copy})


def measure() -> list[dict[str, Any]]:
    return check_and_time(c for work in (fused, rope) for n in (8, 256, 8192) for c in work(n))


if __name__ == "__main__":
    record.run("rope", measure, "flashinfer-python")
