"""Attention with heads of 256 and 512, as in Gemma and Qwen3.5. Columns are head sizes."""

import dataclasses
from collections.abc import Iterator

import jax.numpy as jnp
import numpy as np

from benchmarks.support import record
from benchmarks.support.cases import Case, both, check_and_time, normal
from jax_infer import ops
from jax_infer.ops.attention.kv_cache import PAGE_SIZE

HEADS, KV_HEADS = 16, {256: 8, 512: 2}


def attention(head_dim: int, batch: int, length: int, *, is_prefill: bool) -> Case:
    tokens, kv_heads = batch * length, KV_HEADS[head_dim]
    k, v = (normal(seed, tokens, kv_heads, head_dim, dtype=jnp.bfloat16) for seed in (1, 2))
    cache = ops.KVCache.create(tokens // PAGE_SIZE, kv_heads, head_dim, dtype=k.dtype)
    table, lengths = jnp.arange(tokens // PAGE_SIZE).reshape(batch, -1), jnp.full(batch, length)
    q = normal(3, tokens if is_prefill else batch, HEADS, head_dim, dtype=k.dtype)
    paged = q, cache.write(k, v, np.arange(tokens)), table, lengths
    call = (
        (ops.ragged_paged_attention, *paged, lengths)
        if is_prefill
        else (ops.paged_attention, *paged)
    )
    name = "large_heads_prefill" if is_prefill else "large_heads_decode"
    return dataclasses.replace(both(name, head_dim, *call, tolerance=2**-6), cold=False)


def cases() -> Iterator[Case]:
    for head_dim in KV_HEADS:
        yield attention(head_dim, 256, 384, is_prefill=False)
        yield attention(head_dim, 2, 4096, is_prefill=True)


if __name__ == "__main__":
    record.run("large_heads", lambda: check_and_time(cases()))
