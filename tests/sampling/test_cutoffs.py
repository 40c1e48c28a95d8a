"""Where the filters cut, for rows that take each of the ways to find that.

A processed logprob is the token's weight over the kept mass, so it shows one token too many or few.
"""

import itertools

import jax
import numpy as np
import pytest

from jax_infer import BatchState, SamplingParams, sample
from tests import oracle
from tests.support import KERNEL, ON_HOPPER, normal

VOCAB = 151_936 if ON_HOPPER else 20_001  # more than the kernel's list holds


def masked(x, value, every):
    return np.where(np.arange(len(x)) % every, np.float32(value), x)


SHAPES = {
    "peaked": lambda x: 3 * x,
    "flat": lambda x: x / 8,
    "tied": np.round,
    "bfloat16": lambda x: (x + 20).astype("bfloat16").astype(np.float32),
    "equal": np.zeros_like,
    "signed zeros": lambda x: x * 0,
    "neighbouring floats": lambda x: np.where(x > 0, np.float32(1), np.nextafter(np.float32(1), 2)),
    "likely tokens together": lambda x: np.sort(x)[::-1],
    "few allowed": lambda x: masked(x, -np.inf, len(x) // 30),
    "masked by the lowest float": lambda x: masked(x, np.finfo(np.float32).min, 2),
    "far from zero": lambda x: x - 1000,
}
FILTERS = [
    {"top_k": 50, "top_p": 0.9012, "temperature": 0.8},
    {"top_k": 1},
    {"top_k": 129},
    {"top_k": 5000, "top_p": 0.9871},
    {"top_k": 9000, "temperature": 50},
    {"top_k": 12_000, "top_p": 0.1234, "temperature": 4},
    {"top_p": 0.9012},
    {"top_p": 0.0123},
    {"min_p": 0.05},
    {"min_p": 0.001, "top_p": 0.7012},
]


def step(shape, filters, implementation, seed=0, **more):
    logits = np.stack([SHAPES[shape](normal(seed + row, VOCAB)) for row in range(len(filters))])
    params = [SamplingParams(seed=seed + row, **own, **more) for row, own in enumerate(filters)]
    state = BatchState.create([[0]] * len(params), params, vocab_size=VOCAB, max_len=2)
    return logits, jax.device_get(sample(logits, state, implementation=implementation)[0])


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.slow
def test_the_kept_tokens_are_the_oracles(implementation, shape):
    logits, out = step(shape, FILTERS, implementation, logprobs=2, logprobs_mode="processed")
    if implementation == "interpret":  # a GPU compares more rows, below
        assert out.token_ids.tolist() == step(shape, FILTERS, "xla")[1].token_ids.tolist()
    for row, own in enumerate(FILTERS):
        p = oracle.probabilities(logits[row], **own)
        assert p[out.token_ids[row]] > 0, own
        assert out.logprobs[row] == pytest.approx(np.log(p[out.token_ids[row]]), abs=2e-5), own
        best = np.argsort(-logits[row], kind="stable")[: min(2, np.count_nonzero(p))]
        assert out.top_token_ids[row, : len(best) + 1].tolist() == [*best, -1], own


@pytest.mark.kernel
@pytest.mark.skipif(not ON_HOPPER, reason="a thousand rows take the interpreter too long")
@pytest.mark.parametrize("shape", SHAPES)
def test_the_kernel_draws_what_xla_draws(shape):
    filters = list(itertools.islice(itertools.cycle(FILTERS), 1000))
    kernel, xla = (step(shape, filters, name, seed=100)[1] for name in (KERNEL, "xla"))
    assert np.sum(kernel.token_ids != xla.token_ids) <= len(filters) // 1000  # near-ties


@pytest.mark.slow
def test_a_token_does_not_depend_on_its_neighbours_filters_or_on_logprobs(implementation):
    few = [{"top_k": k, "top_p": 0.8} for k in range(1, 65, 7)]
    _, alone = step("tied", few, implementation)
    _, beside = step("tied", [*few[:-1], {"top_p": 0.5}], implementation, logprobs=1)
    assert alone.token_ids[:-1].tolist() == beside.token_ids[:-1].tolist()
