import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jax_infer.ops import apply_penalties
from tests import oracle
from tests.support import DTYPES, assert_rounded, normal

VOCAB, MAX_LEN = 17, 24
history = st.lists(st.integers(0, VOCAB - 1), max_size=MAX_LEN // 2)
penalty = st.sampled_from([0.0, 0.25, -1.5, 2.0])
row = st.tuples(history, history, st.sampled_from([1.0, 0.5, 1.3]), penalty, penalty)


def test_repetition_applies_once_a_token():
    actual = apply_penalties([[2.0, -2, 0, 1]], [[1, 0, 0, 0]], [1], [4], repetition=2)
    chex.assert_trees_all_equal(actual, np.float32([[1, -4, 0, 1]]))


def test_frequency_and_presence_count_the_output_only():
    ids = [[0, 0, 1, 1, 2]]
    actual = apply_penalties([[2.0] * 4], ids, [2], [5], frequency=0.5, presence=0.25)
    chex.assert_trees_all_equal(actual, np.float32([[2, 0.75, 1.25, 2]]))


@pytest.mark.parametrize("dtype", DTYPES)
@given(rows=st.lists(row, min_size=3, max_size=3))
def test_matches_the_oracle(dtype, rows):
    logits = normal(0, (len(rows), VOCAB), dtype, 3)
    prompts, outputs, repetition, frequency, presence = zip(*rows, strict=True)
    # What lies past a row's length is a real token, which must not count.
    ids = [(prompt + output + [5] * MAX_LEN)[:MAX_LEN] for prompt, output, *_ in rows]
    actual = apply_penalties(
        logits,
        ids,
        [len(prompt) for prompt in prompts],
        [len(prompt + output) for prompt, output in zip(prompts, outputs, strict=True)],
        repetition=repetition,
        frequency=frequency,
        presence=presence,
    )
    exact = np.stack([oracle.penalties(x, *row) for x, row in zip(logits, rows, strict=True)])
    assert_rounded(actual, exact, dtype, atol=2e-6)


def test_counts_past_what_bfloat16_can_hold():
    logits = jnp.zeros((1, 2), jnp.bfloat16)
    actual = apply_penalties(logits, [[1] * 512], [0], [512], frequency=1)
    chex.assert_trees_all_equal(actual, jnp.array([[0, -512]], jnp.bfloat16))


def test_ids_outside_the_vocabulary_touch_nothing():
    logits, ids = jnp.ones((2, 3)), jnp.array([[-1, 3, -2], [7, -1, -3]])
    actual = apply_penalties(logits, ids, [1, 0], [3, 3], repetition=2, presence=1)
    chex.assert_trees_all_equal(actual, logits)


def test_gradients_at_the_neutral_settings():
    def total(logits, settings):
        return apply_penalties(logits, [[0] * 4], [1], [4], **settings).sum()

    gradient, logits = jax.grad(total, (0, 1)), jnp.array([[2.0, -2, 0, 1]])
    neutral = {"repetition": 1.0, "frequency": 0.0, "presence": 0.0}
    assert gradient(logits, neutral)[1] == {"repetition": -2, "frequency": -3, "presence": -1}
    assert gradient(logits, {"repetition": 2.0})[0].tolist() == [[0.5, 1, 1, 1]]


def test_lists_of_traced_values():
    op = jax.jit(lambda i, r: apply_penalties([[4.0, 4.0]], [[i]], [1], [1], repetition=[r]))
    assert op(1, 2.0).tolist() == [[4, 2]]
