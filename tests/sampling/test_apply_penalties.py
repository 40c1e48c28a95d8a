import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jax_infer.ops import apply_penalties
from tests import oracle
from tests.support import (
    DTYPES,
    FEWER_SHAPES,
    ON_HOPPER,
    assert_rounded,
    lowered_kernels,
    normal,
    shaped,
)

VOCAB, MAX_LEN = 17, 24
history = st.lists(st.integers(0, VOCAB - 1), max_size=MAX_LEN // 2)
penalty = st.sampled_from([0.0, 0.25, -1.5, 2.0])
row = st.tuples(history, history, st.sampled_from([1.0, 0.5, 1.3]), penalty, penalty)


@pytest.fixture
def op(implementation):
    return functools.partial(apply_penalties, implementation=implementation)


def test_repetition_applies_once_a_token(op):
    actual = op([[2.0, -2, 0, 1]], [[1, 0, 0, 0]], [1], [4], repetition=2)
    chex.assert_trees_all_equal(actual, np.float32([[1, -4, 0, 1]]))


def test_frequency_and_presence_count_the_output_only(op):
    ids = [[0, 0, 1, 1, 2]]
    actual = op([[2.0] * 4], ids, [2], [5], frequency=0.5, presence=0.25)
    chex.assert_trees_all_equal(actual, np.float32([[2, 0.75, 1.25, 2]]))


def assert_as_the_oracle(op, logits, rows, max_len):
    prompts, outputs, repetition, frequency, presence = zip(*rows, strict=True)
    # What lies past a row's length is a real token, which must not count.
    ids = np.full((len(rows), max_len), 5, np.int32)
    for own, prompt, output in zip(ids, prompts, outputs, strict=True):
        own[: len(prompt + output)] = prompt + output
    actual = op(
        logits,
        ids,
        [len(prompt) for prompt in prompts],
        [len(prompt + output) for prompt, output in zip(prompts, outputs, strict=True)],
        repetition=repetition,
        frequency=frequency,
        presence=presence,
    )
    exact = np.stack([oracle.penalties(x, *row) for x, row in zip(logits, rows, strict=True)])
    assert_rounded(actual, exact, logits.dtype, atol=2e-6)


@pytest.mark.parametrize("dtype", DTYPES)
def test_matches_the_oracle(op, dtype):
    @given(rows=st.lists(row, min_size=3, max_size=3))
    def check(rows):
        assert_as_the_oracle(op, normal(0, (len(rows), VOCAB), dtype, 3), rows, MAX_LEN)

    check()


@pytest.mark.parametrize(("batch", "vocab", "dtype"), FEWER_SHAPES)
def test_long_histories_with_repeats(op, batch, vocab, dtype):
    rng, rows = np.random.default_rng(0), []
    for index in range(batch if ON_HOPPER else min(batch, 3)):
        tokens = [0, vocab - 1, *rng.integers(0, vocab, 700)]
        prompt, output = (rng.choice(tokens, rng.integers(0, 1300)).tolist() for _ in range(2))
        rows.append((prompt, output, 1.3, *[(0.25, -0.5), (0, 0)][index % 2]))
    assert_as_the_oracle(op, normal(0, (len(rows), vocab), dtype, 3), rows, 2601)


@pytest.mark.kernel
@pytest.mark.parametrize("dtype", DTYPES)
def test_lowers_for_cuda(as_if_on_hopper, dtype):
    history = shaped((3, 777), "int32"), *[shaped((3,), "int32")] * 2
    assert lowered_kernels(apply_penalties, shaped((3, 50_257), dtype), *history) == 1


def test_counts_past_what_bfloat16_can_hold(op):
    logits = jnp.zeros((1, 2), jnp.bfloat16)
    actual = op(logits, [[1] * 512], [0], [512], frequency=1)
    chex.assert_trees_all_equal(actual, jnp.array([[0, -512]], jnp.bfloat16))


def test_ids_outside_the_vocabulary_touch_nothing(op):
    logits, ids = jnp.ones((2, 3)), jnp.array([[-1, 3, -2], [7, -1, -3]])
    actual = op(logits, ids, [1, 0], [3, 3], repetition=2, presence=1)
    chex.assert_trees_all_equal(actual, logits)


def test_gradients_at_the_neutral_settings(op):
    def total(logits, settings):
        return op(logits, [[0] * 4], [1], [4], **settings).sum()

    gradient, logits = jax.grad(total, (0, 1)), jnp.array([[2.0, -2, 0, 1]])
    neutral = {"repetition": 1.0, "frequency": 0.0, "presence": 0.0}
    assert gradient(logits, neutral)[1] == {"repetition": -2, "frequency": -3, "presence": -1}
    assert gradient(logits, {"repetition": 2.0})[0].tolist() == [[0.5, 1, 1, 1]]


def test_lists_of_traced_values():
    op = jax.jit(lambda i, r: apply_penalties([[4.0, 4.0]], [[i]], [1], [1], repetition=[r]))
    assert op(1, 2.0).tolist() == [[4, 2]]
