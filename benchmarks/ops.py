"""The device time of the ops around the sampler, beside their baselines."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch

from benchmarks import record
from benchmarks.cases import (
    IMPLEMENTATIONS,
    VOCAB,
    Call,
    Case,
    close_to,
    donating,
    histories,
    in_torch,
    jitted,
    normal,
)
from jax_infer import ops
from jax_infer.ops.kv_cache import PAGE_SIZE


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


def both(table: str, size: int, op: Callable[..., Any], *args: Any, tolerance: float) -> Case:
    """The kernel beside XLA, whose result it has to give."""
    variants: dict[str, Call] = {
        n: functools.partial(jitted(op, n), *args) for n in IMPLEMENTATIONS
    }
    return Case(table, size, close_to(variants["xla"](), tolerance), variants)


def rope(tokens: int) -> Iterator[Case]:
    for table, head_dim in (("rope_64", 64), ("rope_128", 128)):
        q, k = (normal(heads, tokens, heads, head_dim, dtype=jnp.bfloat16) for heads in (32, 8))
        positions = jax.random.randint(jax.random.key(0), (tokens,), 0, 8192)
        cache = ops.rope_cache({"head_dim": head_dim}, 8192)
        yield both(table, tokens, ops.apply_rope, q, k, positions, cache, tolerance=2**-7)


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


WORKLOADS = {
    repetition_penalties: (1, 8, 32, 256, 1024),
    rope: (8, 256, 8192),
    attention: (1, 32, 256),
}


def measure() -> list[dict[str, Any]]:
    rows: list[dict[str, Any]] = []
    for workload, sizes in WORKLOADS.items():
        for case in (case for size in sizes for case in workload(size)):
            case.check()
            rows += case.time()
    return rows


if __name__ == "__main__":
    record.run("ops", measure)
