"""The device time of the ops around the sampler, beside their baselines."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch

from benchmarks.support import record
from benchmarks.support.cases import (
    IMPLEMENTATIONS,
    VOCAB,
    Call,
    Case,
    both,
    check_and_time,
    close_to,
    donating,
    histories,
    in_torch,
    jitted,
    normal,
)
from jax_infer import ops
from jax_infer.ops.attention.kv_cache import PAGE_SIZE
from jax_infer.ops.implementation import Implementation


def torch_penalties(logits: Any, prompt_mask: Any, output_mask: Any, penalties: Any) -> Any:
    factor = torch.where(prompt_mask | output_mask, penalties[:, None], 1.0)
    return logits.mul_(torch.where(logits > 0, 1 / factor, factor))


def repetition_penalties(batch: int) -> Iterator[Case]:
    logits, ids = 3 * normal(0, batch, VOCAB), histories(batch)
    masks = np.zeros((2, batch, VOCAB), bool)
    for mask, half in zip(masks, np.split(ids, 2, axis=1), strict=True):
        np.put_along_axis(mask, half, True, axis=1)
    penalties, x = jnp.full(batch, 1.05, jnp.float32), np.asarray(logits)
    expected = np.where(masks.any(axis=0), np.where(x > 0, x / 1.05, x * 1.05), x)

    variants: dict[str, Call] = {}
    kept: dict[str, Call] = {}
    op = ops.apply_repetition_penalties
    for dtype in ("int8", "bool"):
        arrays = logits, *(jnp.asarray(mask, dtype) for mask in masks), penalties
        for name in IMPLEMENTATIONS:
            variants[f"{name}, {dtype} masks"] = donating(jitted(op, name, 0), *arrays)
            if dtype == "int8":
                kept[name] = functools.partial(op, *arrays, implementation=name)
    compiled = torch.compile(torch_penalties, dynamic=False)
    for mode, function in (("eager", torch_penalties), ("compiled", compiled)):
        tensors = [torch.tensor(np.asarray(a), device="cuda") for a in (x, *masks, penalties)]
        variants[f"PyTorch, {mode}"] = in_torch(function, *tensors)
    yield Case("repetition_in_place", batch, close_to(expected), variants)
    yield Case("repetition_kept", batch, close_to(expected), kept)


def attention(batch: int) -> Iterator[Case]:
    length, pages = 384, batch * 384 // PAGE_SIZE
    page_table = jax.random.permutation(jax.random.key(0), pages).reshape(batch, -1)
    for table, head_dim in (("attention_64", 64), ("attention_128", 128)):
        k, v = (normal(seed, batch * length, 8, head_dim, dtype=jnp.bfloat16) for seed in (1, 2))
        cache = ops.KVCache.create(pages, 8, head_dim, dtype=k.dtype).write(k, v, np.arange(len(k)))
        q, lengths = normal(3, batch, 32, head_dim, dtype=k.dtype), jnp.full(batch, length - 5)
        yield both(
            table, batch, ops.paged_attention, q, cache, page_table, lengths, tolerance=2**-7
        )


def in_cudnn(q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
    """The queries are whole prompts, or one token for each row."""
    rows = q.reshape(len(k), -1, *q.shape[1:])
    causal = rows.shape[1] > 1
    out = jax.nn.dot_product_attention(rows, k, v, is_causal=causal, implementation="cudnn")
    return out.reshape(q.shape)


def gathered_for_cudnn(q: jax.Array, cache: ops.KVCache, page_table: jax.Array) -> jax.Array:
    """JAX's public interface to cuDNN takes no pages."""
    pages = cache._pages[page_table]
    k, v = (jax.lax.collapse(pages[:, :, :, part].swapaxes(2, 3), 1, 3) for part in (0, 1))
    return in_cudnn(q, k, v)


def beside_cudnn(table: str, batch: int, length: int, queries: int) -> Iterator[Case]:
    pages = batch * length // PAGE_SIZE
    page_table = jnp.arange(pages).reshape(batch, -1)
    for head_dim in (64, 128):
        k, v = (normal(seed, batch * length, 8, head_dim, dtype=jnp.bfloat16) for seed in (1, 2))
        cache = ops.KVCache.create(pages, 8, head_dim, dtype=k.dtype).write(k, v, np.arange(len(k)))
        q = normal(3, batch * queries, 32, head_dim, dtype=k.dtype)
        paged = [q, cache, page_table, jnp.full(batch, length)]
        op: Callable[..., Any] = ops.paged_attention
        if queries > 1:
            op, paged = ops.ragged_paged_attention, [*paged, jnp.full(batch, queries)]
        case = both(f"{table}_{head_dim}", length, op, *paged, tolerance=2**-6)
        unpaged = (x.reshape(batch, length, 8, head_dim) for x in (k, v))
        variants = case.variants | {
            "cuDNN, from the pages": functools.partial(jax.jit(gathered_for_cudnn), *paged[:3]),
            "cuDNN, without pages": functools.partial(jax.jit(in_cudnn), q, *unpaged),
        }
        yield dataclasses.replace(case, variants=variants, cold=False)


def prefill(length: int) -> Iterator[Case]:
    return beside_cudnn("prefill", 8192 // length, length, length)


def long_context(length: int) -> Iterator[Case]:
    return beside_cudnn("long_context", 1, length, 1)


def moves(max_len: int) -> Iterator[Case]:
    rows, lengths = np.full((256, max_len), -1, np.int32), jnp.full(256, 700, jnp.int32)
    rows[:, :700] = np.random.default_rng(0).integers(0, VOCAB, (256, 700))
    swapped, rolled = np.r_[255, 1:255, 0], np.roll(np.arange(256), 1)
    for table, op, indices, order in (
        ("swap", ops.swap_rows, (jnp.int32(0), jnp.int32(255)), swapped),
        ("permute", ops.permute_rows, (jnp.array(rolled),), rolled),
    ):

        def in_place(name: Implementation, op: Any = op, indices: Any = indices) -> Call:
            step = jitted(op, name, 0)
            return donating(lambda x: step(x, lengths, *indices)[0], jnp.array(rows))

        variants: dict[str, Call] = {name: in_place(name) for name in IMPLEMENTATIONS}
        yield Case(table, max_len, close_to(rows[order], 0), variants)


WORKLOADS = {
    repetition_penalties: (1, 8, 32, 256, 1024),
    attention: (1, 32, 256),
    long_context: (4096, 32_768),
    prefill: (256, 8192),
    moves: (4096, 131_072),
}


def measure() -> list[dict[str, Any]]:
    return check_and_time(
        case for workload, sizes in WORKLOADS.items() for size in sizes for case in workload(size)
    )


if __name__ == "__main__":
    record.run("ops", measure)
