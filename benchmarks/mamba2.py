"""Segment ids beside a host loop, and the convolution and the scan of a Bamba-9B layer."""

import functools
import statistics
import timeit
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch

from benchmarks.support import bamba_9b, record
from benchmarks.support.cases import (
    IMPLEMENTATIONS,
    Call,
    Case,
    both,
    check_and_time,
    close_to,
    in_torch,
    normal,
)
from jax_infer import ops
from jax_infer.ops.implementation import Implementation

SEQUENCES, TOKENS = 256, 8192
HEADS, HEAD_DIM, STATE_SIZE = (
    bamba_9b.CONFIG[f"mamba_{key}"] for key in ("n_heads", "d_head", "d_state")
)
TOLERANCE = 2**-6
# The lengths of a step's sequences.
PACKED = {
    "one_prompt": [TOKENS],
    "32_prompts": [TOKENS // 32] * 32,
    "a_prompt_among_decodes": [1] * 255 + [257],
}


def host_loop(ends: Any) -> Any:
    """The lengths are on the device, so slicing by each one waits for it."""
    ids, start = torch.full((TOKENS,), -1, dtype=torch.int32, device=ends.device), 0
    for sequence, end in enumerate(ends):
        ids[start:end], start = sequence, end
    return ids


def segments() -> Case:
    shares = np.random.default_rng(0).lognormal(0, 1, SEQUENCES)
    lengths = np.random.default_rng(0).multinomial(TOKENS, shares / shares.sum()).astype(np.int32)
    on_device = jnp.asarray(lengths)
    variants: dict[str, Call] = {
        name: functools.partial(ops.segment_ids, on_device, TOKENS, implementation=name)
        for name in IMPLEMENTATIONS
    }
    variants["a host loop in PyTorch"] = in_torch(host_loop, torch.from_dlpack(on_device).cumsum(0))
    expected = np.repeat(np.arange(SEQUENCES), lengths)
    return Case("segment_ids", TOKENS, close_to(expected, 0), variants, cold=False)


def wall_times(case: Case) -> Iterator[dict[str, Any]]:
    """The host loop's cost is in waiting, which device time leaves out."""
    for variant, call in case.variants.items():
        waited = functools.partial(lambda call: jax.block_until_ready(call()), call)
        wall_us = round(1e6 * statistics.median(timeit.repeat(waited, number=1, repeat=20)), 1)
        yield {"table": f"{case.table}_wall", "variant": variant, "wall_us": wall_us}


def states(slots: int) -> jax.Array:
    return normal(0, slots, HEADS, HEAD_DIM, STATE_SIZE)


def scanning(name: Implementation, sequences: int, lengths: Sequence[int] | None) -> Call:
    """A call that updates states of its own in place, in shuffled slots, and gives the outputs."""
    tokens = sequences if lengths is None else sum(lengths)
    x = normal(1, tokens, HEADS, HEAD_DIM, dtype=jnp.bfloat16)
    dt = jax.nn.softplus(normal(2, tokens, HEADS) - 4)
    a = -jnp.arange(1, HEADS + 1, dtype=jnp.float32)
    b, c = (normal(seed, tokens, 1, STATE_SIZE, dtype=x.dtype) / 4 for seed in (3, 4))
    on_device = None if lengths is None else jnp.array(lengths)
    slots = jax.random.permutation(jax.random.key(0), sequences)
    scan = jax.jit(functools.partial(ops.mamba2_scan, implementation=name), donate_argnums=5)
    held = [states(sequences)]

    def call() -> jax.Array:
        y, held[0] = scan(x, dt, a, b, c, held[0], on_device, slots=slots)
        return y

    return call


def scan(table: str, sequences: int, lengths: Sequence[int] | None = None) -> Case:
    with jax.default_matmul_precision("highest"):
        expected = scanning("xla", sequences, lengths)()
    variants: dict[str, Call] = {n: scanning(n, sequences, lengths) for n in IMPLEMENTATIONS}
    return Case(table, sequences, close_to(expected, TOLERANCE), variants)


def convolution() -> Case:
    channels, lengths = HEADS * HEAD_DIM + 2 * STATE_SIZE, jnp.array(PACKED["32_prompts"])
    x, weight = (normal(n, n, channels, dtype=jnp.bfloat16) for n in (TOKENS, 4))
    op, pool = functools.partial(ops.causal_conv, silu=True), normal(0, len(lengths), 3, channels)
    return both("convolution", TOKENS, op, x, weight, pool, lengths, tolerance=TOLERANCE)


def cases() -> Iterator[Case]:
    yield segments()
    yield convolution()
    for batch in (1, 32, SEQUENCES):
        yield scan("decode", batch)
        copy = functools.partial(jax.jit(jnp.copy), pool := states(batch))
        yield Case("decode", batch, close_to(pool, 0), {"a copy of the states": copy})
    for name, lengths in PACKED.items():
        yield scan(name, len(lengths), lengths)


def measure() -> list[dict[str, Any]]:
    return [*check_and_time(cases()), *wall_times(segments())]


if __name__ == "__main__":
    record.run("mamba2", measure)
