"""The experts' product at Qwen3-30B-A3B's shape, and the delta rule at Qwen3.5-9B's."""

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.support import record
from benchmarks.support.cases import (
    IMPLEMENTATIONS,
    Call,
    Case,
    both,
    check_and_time,
    close_to,
    jitted,
    normal,
)
from jax_infer import ops
from jax_infer.ops.implementation import Implementation

EXPERTS, TOP_K, HIDDEN, GATE_AND_UP = 128, 8, 2048, 1536
HEADS, KEY_HEADS, HEAD_DIM = 32, 16, 128
TOLERANCE = 2**-6


def grouped(tokens: int) -> Iterator[Case]:
    """Each token takes experts at random. The baselines have the same bytes, or the same sums."""
    ids = np.random.default_rng(0).random((tokens, EXPERTS)).argsort(axis=1)[:, :TOP_K]
    groups, x = ops.group_by_expert(ids, EXPERTS), normal(0, tokens, HIDDEN, dtype=jnp.bfloat16)
    weights = normal(1, EXPERTS, HIDDEN, GATE_AND_UP, dtype=x.dtype) / 32
    arrays = groups.dispatch(x), weights, groups.tile_experts
    case = both("grouped", tokens, ops.grouped_matmul, *arrays, tolerance=TOLERANCE)
    yield case
    chosen = weights[np.unique(ids)]
    copy = functools.partial(jax.jit(jnp.copy), chosen)
    yield Case("grouped", tokens, close_to(chosen, 0), {"a copy of the chosen experts": copy})
    rows, one = jnp.tile(x, (TOP_K, 1)), weights[0]
    exact = close_to(rows.astype(jnp.float32) @ one.astype(jnp.float32), TOLERANCE)
    dense: Call = functools.partial(jax.jit(jnp.dot), rows, one)
    yield dataclasses.replace(
        case, is_right=exact, variants={"a dense product of as many rows": dense}
    )


def _route(logits: jax.Array, **options: Any) -> tuple[jax.Array, Any]:
    weights, ids = ops.select_experts(logits, TOP_K, **options)
    groups = ops.group_by_expert(ids, EXPERTS, **options)
    return weights, groups


def routing(tokens: int) -> Case:
    logits, numbers = normal(0, tokens, EXPERTS), np.arange(1.0, tokens + 1)[:, None]

    def is_right(result: Any) -> bool:
        weights, groups = result
        return close_to(numbers)(groups.combine(groups.dispatch(numbers), weights))

    variants: dict[str, Call] = {
        n: functools.partial(jitted(_route, n), logits) for n in IMPLEMENTATIONS
    }
    return Case("routing", tokens, is_right, variants, cold=False)


def states(slots: int) -> jax.Array:
    return normal(0, slots, HEADS, HEAD_DIM, HEAD_DIM)


def scanning(name: Implementation, sequences: int, lengths: Sequence[int] | None) -> Call:
    """A call that updates states of its own in place, in shuffled slots, and gives the outputs."""
    tokens = sequences if lengths is None else sum(lengths)
    q, k = (
        normal(seed, tokens, KEY_HEADS, HEAD_DIM, dtype=jnp.bfloat16) / HEAD_DIM**0.5
        for seed in (1, 2)
    )
    v = normal(3, tokens, HEADS, HEAD_DIM, dtype=jnp.bfloat16)
    g, beta = (
        -jax.nn.softplus(normal(4, tokens, HEADS) - 2),
        jax.nn.sigmoid(normal(5, tokens, HEADS)),
    )
    on_device = None if lengths is None else jnp.array(lengths)
    slots, held = jax.random.permutation(jax.random.key(0), sequences), [states(sequences)]
    scan = jax.jit(functools.partial(ops.gated_delta_rule, implementation=name), donate_argnums=5)

    def call() -> jax.Array:
        y, held[0] = scan(q, k, v, g, beta, held[0], on_device, slots=slots)
        return y

    return call


def delta(table: str, sequences: int, lengths: Sequence[int] | None = None) -> Case:
    with jax.default_matmul_precision("highest"):
        expected = scanning("xla", sequences, lengths)()
    variants: dict[str, Call] = {n: scanning(n, sequences, lengths) for n in IMPLEMENTATIONS}
    return Case(table, sequences, close_to(expected, TOLERANCE), variants, cold=False)


def cases() -> Iterator[Case]:
    for tokens in (1, 16, 256, 8192):
        yield from grouped(tokens)
        yield routing(tokens)
    for batch in (1, 32, 256):
        yield delta("delta_decode", batch)
        copy = {"a copy of the states": functools.partial(jax.jit(jnp.copy), pool := states(batch))}
        yield Case("delta_decode", batch, close_to(pool, 0), dict(copy), cold=False)
    for prompts in (1, 32):
        yield delta("delta_prefill", prompts, [8192 // prompts] * prompts)


if __name__ == "__main__":
    record.run("experts", lambda: check_and_time(cases()))
