"""Each op's device time beside its baselines. Every result is checked before it is timed."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch

from benchmarks import record
from benchmarks.timer import device_time
from jax_infer import BatchState, Limits, SamplingParams, ops, sample
from jax_infer.ops.implementation import Implementation
from jax_infer.ops.kv_cache import PAGE_SIZE
from jax_infer.sampling.row_format import RowFormat

Call = Callable[[], Any]

VOCAB, HISTORY = 151_936, 512
IMPLEMENTATIONS: tuple[Implementation, ...] = ("pallas", "xla")


@dataclasses.dataclass(frozen=True)
class Case:
    """One workload, and ways to run it whose first calls all give `expected`."""

    table: str
    size: int
    expected: Any
    variants: dict[str, Call]
    tolerance: float = 1e-5


def normal(seed: int, *shape: int, dtype: Any = jnp.float32) -> jax.Array:
    return jax.random.normal(jax.random.key(seed), shape, dtype)


def histories(batch: int) -> np.ndarray:
    return np.random.default_rng(0).integers(0, VOCAB, (batch, HISTORY), np.int32)


def donating(function: Callable[..., jax.Array], first: jax.Array, *rest: Any) -> Call:
    """A call that feeds each result back as the next one's donated first argument."""
    step, held = jax.jit(function, donate_argnums=0), [jnp.copy(first)]

    def call() -> jax.Array:
        held[0] = step(held[0], *rest)
        return held[0]

    return call


def torch_penalties(logits: Any, prompt_mask: Any, output_mask: Any, penalties: Any) -> Any:
    factor = torch.where(prompt_mask | output_mask, penalties[:, None], 1.0)
    return logits.mul_(torch.where(logits > 0, 1 / factor, factor))


def in_torch(function: Callable[..., Any], *arrays: Any) -> Call:
    tensors = [torch.tensor(np.asarray(array), device="cuda") for array in arrays]

    def call() -> Any:
        result = function(*tensors)
        torch.cuda.synchronize()
        return result

    return call


def repetition_penalties(batch: int) -> Iterator[Case]:
    logits, ids = 3 * normal(0, batch, VOCAB), histories(batch)
    masks = np.zeros((2, batch, VOCAB), bool)
    for mask, half in zip(masks, np.split(ids, 2, axis=1), strict=True):
        np.put_along_axis(mask, half, True, axis=1)
    penalties, x = jnp.full(batch, 1.05, jnp.float32), np.asarray(logits)
    expected = np.where(masks.any(axis=0), np.where(x > 0, x / 1.05, x * 1.05), x)

    variants: dict[str, Call] = {}
    kept: dict[str, Call] = {}
    for dtype in ("int8", "bool"):
        on_device = [jnp.asarray(mask, dtype) for mask in masks]
        for name in IMPLEMENTATIONS:
            op = functools.partial(ops.apply_repetition_penalties, implementation=name)
            variants[f"{name}, {dtype} masks"] = donating(op, logits, *on_device, penalties)
            if dtype == "int8":
                kept[name] = functools.partial(op, logits, *on_device, penalties)
    compiled = torch.compile(torch_penalties, dynamic=False)
    variants["PyTorch, eager"] = in_torch(torch_penalties, logits, *masks, penalties)
    variants["PyTorch, compiled"] = in_torch(compiled, logits, *masks, penalties)
    variants["`apply_penalties`, from ids"] = donating(
        lambda logits, *history: ops.apply_penalties(logits, *history[:3], repetition=history[3]),
        logits,
        *map(jnp.asarray, (ids, np.full(batch, HISTORY // 2), np.full(batch, HISTORY))),
        penalties,
    )
    yield Case("repetition_in_place", batch, expected, variants)
    yield Case("repetition_kept", batch, expected, kept)


def both(table: str, size: int, op: Callable[..., Any], *args: Any, tolerance: float = 0) -> Case:
    """The kernel beside XLA, whose result it has to give."""
    variants: dict[str, Call] = {
        name: functools.partial(jax.jit(functools.partial(op, implementation=name)), *args)
        for name in IMPLEMENTATIONS
    }
    return Case(table, size, variants["xla"](), variants, tolerance)


def sampling(batch: int) -> Iterator[Case]:
    logits, key = 3 * normal(0, batch, VOCAB), jax.random.key(0)
    read = functools.partial(jax.jit(lambda x: x.max(axis=1)), logits)
    yield Case("read", batch, np.asarray(logits).max(axis=1), {"row maximum": read})

    def tokens(key: jax.Array, logits: jax.Array, settings: Any, **options: Any) -> jax.Array:
        return ops.sample_tokens(key, logits, **settings, **options)

    for table, temperature, top_k, top_p in (("draw", 0.8, 0, 1.0), ("filters", 0.8, 50, 0.9)):
        values = {"temperature": temperature, "top_k": top_k, "top_p": top_p}
        settings = {name: jnp.full(batch, value) for name, value in values.items()}
        yield both(table, batch, tokens, key, logits, settings)

    def step(logits: jax.Array, state: BatchState, **options: Any) -> tuple[jax.Array, ...]:
        out, state = sample(logits, state, **options)
        return out.token_ids, out.finish_reason, state.token_ids, state.seq_lens

    params = SamplingParams(temperature=0.8, repetition_penalty=1.05)
    plain = RowFormat(VOCAB, 2 * HISTORY, Limits(), extras=False)  # as the engine's is for these
    prompts = list(histories(batch))
    state = BatchState._of(plain, prompts, [params] * batch, size=batch, key=key, eos_token_ids=())
    yield both("sample", batch, step, logits, state)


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
    sampling: (1, 32, 256),
    rope: (8, 256, 8192),
    attention: (1, 32, 256),
}


def on_host(x: Any) -> np.ndarray:
    return np.asarray(x.cpu() if isinstance(x, torch.Tensor) else x).astype(np.float32)


def time_case(case: Case) -> Iterator[dict[str, Any]]:
    for variant, call in case.variants.items():
        for pair in zip(jax.tree.leaves(call()), jax.tree.leaves(case.expected), strict=True):
            actual, expected = map(on_host, pair)
            if not np.allclose(actual, expected, rtol=case.tolerance, atol=case.tolerance):
                raise AssertionError(f"{case.table} at {case.size} is wrong with {variant}")
        warm, cold = device_time(call), device_time(call, cold=True)
        row = {
            "table": case.table,
            "variant": variant,
            "size": case.size,
            "warm_us": round(warm.microseconds, 2),
            "cold_us": round(cold.microseconds, 2),
            "launches": warm.launches,
        }
        print(*row.values(), sep=" | ", flush=True)
        yield row


def measure() -> list[dict[str, Any]]:
    return [
        row
        for workload, sizes in WORKLOADS.items()
        for size in sizes
        for case in workload(size)
        for row in time_case(case)
    ]


if __name__ == "__main__":
    record.run("ops", measure)
