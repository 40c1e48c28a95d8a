"""The sampling step's device time, beside FlashInfer, a sort and one read of the logits."""

import collections
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.support import model_logits, other_samplers, record
from benchmarks.support.cases import (
    HISTORY,
    IMPLEMENTATIONS,
    VOCAB,
    Call,
    Case,
    close_to,
    donating,
    histories,
    jitted,
    normal,
    on_host,
)
from benchmarks.support.other_samplers import Settings
from benchmarks.support.timer import trace
from jax_infer import BatchState, SamplingParams, ops, sample
from jax_infer.ops.implementation import Implementation

BATCHES = (1, 32, 256, 1024)
LARGEST_COLD = 256
MAX_LEN, LONG_MAX_LEN = 1024, 131_072

NEUTRAL: dict[str, Any] = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0}
FILTERS: dict[str, Any] = {"temperature": 0.8, "top_k": 50, "top_p": 0.9}
MIXED = {"temperature": [0.8, 0, 0.7, 1], "top_k": [50, 0, 0, 0], "top_p": [0.9, 1, 1, 0.9]}
PENALTIES = {"repetition": 1.05, "frequency": 0.1, "presence": 0.1}
USUAL = SamplingParams(
    repetition_penalty=PENALTIES["repetition"],
    frequency_penalty=PENALTIES["frequency"],
    presence_penalty=PENALTIES["presence"],
    **FILTERS,
)
STEPS = {
    "Penalties and filters": USUAL,
    "With the raw logprob": dataclasses.replace(USUAL, logprobs=0),
    "With 20 alternatives": dataclasses.replace(USUAL, logprobs=20),
    "With every constraint": dataclasses.replace(
        USUAL,
        allowed_token_ids=range(0, VOCAB, 2),
        logit_bias=dict.fromkeys(range(0, 600, 2), 1.0),
        bad_words=[[i, i + 1, i + 2] for i in range(100)],
        stop_token_ids=[2],
        min_tokens=HISTORY,
        max_tokens=None,
    ),
    "Temperature alone": SamplingParams(temperature=0.8),
}
PARTS = {
    "summarise_logits": "the pass over the logits",
    "sample_tokens": "the edits, the cutoff, the draw and the update",
}


def columns(batch: int, settings: dict[str, Any]) -> Settings:
    return {name: jnp.asarray(np.resize(value, batch)) for name, value in settings.items()}


def read(table: str, logits: jax.Array) -> Case:
    call = functools.partial(jnp.max, logits, axis=1)
    return Case(table, len(logits), close_to(np.asarray(logits).max(axis=1)), {"one read": call})


def _tokens(key: jax.Array, logits: jax.Array, settings: Any, **options: Any) -> jax.Array:
    return ops.sample_tokens(key, logits, **settings, **options)


def draws(table: str, logits: jax.Array, given: dict[str, Any], *, sort: bool = False) -> Case:
    settings = columns(len(logits), NEUTRAL | given)

    def with_fresh_keys(function: Callable[..., jax.Array]) -> Call:
        keys = itertools.cycle(_keys())  # top-p's time depends on what it draws
        return lambda: function(next(keys), logits, settings)

    def is_right(tokens: Any) -> bool:
        ids = on_host(tokens).astype(np.int32)
        return bool(other_samplers.could_be_drawn(ids, logits, settings))

    variants: dict[str, Call] = {n: with_fresh_keys(jitted(_tokens, n)) for n in IMPLEMENTATIONS}
    variants |= other_samplers.in_flashinfer(logits, settings)
    if sort:
        variants["a sort in JAX"] = with_fresh_keys(other_samplers.by_sorting)
    return Case(table, len(logits), is_right, variants)


@functools.cache
def _keys() -> list[jax.Array]:
    return list(jax.random.split(jax.random.key(0), 64))


def steps(table: str, label: str, logits: jax.Array, max_len: int = MAX_LEN) -> Case:
    """`sample` with a donated state, so that the history grows by a token a call."""
    batch, params = len(logits), dataclasses.replace(STEPS[label], max_tokens=None)
    prompts = list(histories(batch))
    state = BatchState.create(prompts, params, vocab_size=VOCAB, max_len=max_len, key=_keys()[0])
    rows = state._rows.with_integers(prompt_len=state.prompt_lens // 2)
    state = dataclasses.replace(state, _rows=rows)

    def stepping(name: Implementation) -> Call:
        held = [jax.tree.map(jnp.copy, state)]

        def call() -> Any:
            out, held[0] = jitted(sample, name, 1)(logits, held[0])
            return out

        return call

    def is_right(out: Any) -> bool:
        return not out.finished.any() and close_to(stepping("xla")())(out)

    label += f", `max_len` {max_len:,}" if max_len != MAX_LEN else ""
    return labelled(Case(table, batch, is_right, {n: stepping(n) for n in IMPLEMENTATIONS}), label)


def parts(case: Case, variant: str, calls: int = 20) -> Iterator[dict[str, Any]]:
    """The mean µs of each of a step's kernels, with any time that it waits for the one before."""
    step = case.variants[variant]
    jax.block_until_ready(step())
    means: dict[str, float] = collections.defaultdict(float)
    for launch in trace(lambda: [jax.block_until_ready(step()) for _ in range(calls)]):
        named = (part for kernel, part in PARTS.items() if kernel in launch.name)
        means[next(named)] += launch.microseconds / calls
    for part, mean in means.items():
        yield {"table": "parts", "variant": part, "size": case.size, "warm_mean_us": round(mean, 2)}


def _penalties(logits: jax.Array, history: Any, settings: Any, **options: Any) -> jax.Array:
    ids, prompt_lens, seq_lens = history
    return ops.apply_penalties(logits, ids, prompt_lens, seq_lens, **settings, **options)


def penalties(logits: jax.Array) -> Case:
    batch, ids = len(logits), histories(len(logits))
    expected = np.array(logits)
    for x, own in zip(expected, ids, strict=True):
        x[own] *= np.where(x[own] > 0, 1 / PENALTIES["repetition"], PENALTIES["repetition"])
        output, counts = np.unique(own[HISTORY // 2 :], return_counts=True)
        x[output] -= PENALTIES["frequency"] * counts + PENALTIES["presence"]
    padded = jnp.pad(ids, ((0, 0), (0, MAX_LEN - HISTORY)), constant_values=-1)
    history = padded, jnp.full(batch, HISTORY // 2), jnp.full(batch, HISTORY)
    variants: dict[str, Call] = {
        name: donating(jitted(_penalties, name, 0), logits, history, columns(batch, PENALTIES))
        for name in IMPLEMENTATIONS
    }
    return Case("penalties", batch, close_to(expected), variants)


def of_draws(batch: int) -> Iterator[Case]:
    flat = normal(0, batch, VOCAB)
    logits = 3 * flat
    yield read("read", logits)
    yield draws("filters", logits, FILTERS, sort=True)
    yield draws("top_p", logits, {"top_p": 0.9})
    yield draws("min_p", logits, {"min_p": 0.05})
    yield draws("temperature", logits, {"temperature": 0.8})
    yield draws("greedy", logits, {"temperature": 0.0})
    yield draws("mixed", logits, MIXED)
    yield draws("worst", flat, {"top_k": 5000, "top_p": 0.99})


def of_steps(batch: int) -> Iterator[Case]:
    logits = 3 * normal(0, batch, VOCAB)
    yield penalties(logits)
    yield from (steps("step", label, logits) for label in STEPS)


def of_other_logits(table: str, logits: jax.Array) -> Iterator[Case]:
    yield read(table, logits)
    yield labelled(draws(table, logits, FILTERS), "Top-k and top-p")
    yield labelled(draws(table, logits, {"top_p": 0.9}), "Top-p")


def labelled(case: Case, label: str) -> Case:
    variants = {f"{label}: {name}": call for name, call in case.variants.items()}
    return dataclasses.replace(case, variants=variants)


def checked(cases: Iterable[Case]) -> list[Case]:
    ready = [dataclasses.replace(case, cold=case.size <= LARGEST_COLD) for case in cases]
    for case in ready:
        case.check()
    return ready


def measure() -> list[dict[str, Any]]:
    real, usual = jnp.asarray(model_logits.load(), jnp.float32), next(iter(STEPS))
    logits = 3 * normal(0, len(real), VOCAB)
    short = logits.astype(jnp.bfloat16)
    groups: list[Iterable[Case]] = [
        *map(of_draws, BATCHES),
        *map(of_steps, BATCHES),
        [steps("step", usual, logits, LONG_MAX_LEN)],
        of_other_logits("bf16", short),
        [steps("bf16", usual, short)],
        of_other_logits("model", real),
    ]
    with ThreadPoolExecutor() as pool:  # most of the time goes into compiling
        cases = list(itertools.chain(*pool.map(checked, groups)))
    rows = [row for case in cases for row in case.time()]
    return [*rows, *parts(steps("step", usual, logits), f"{usual}: pallas")]


if __name__ == "__main__":
    record.run("sampling", measure, "flashinfer-python")
