"""`swap`, `permute` and `condense` move all that a row holds."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jax_infer import BatchState, SamplingParams, sample

create = functools.partial(BatchState.create, vocab_size=40, max_len=6, batch_size=4)
EVERYTHING = SamplingParams(
    seed=2**40 + 1,
    temperature=0.5,
    top_k=3,
    top_p=0.9,
    min_p=0.1,
    repetition_penalty=1.1,
    frequency_penalty=0.2,
    presence_penalty=0.3,
    min_tokens=1,
    stop_token_ids=[4],
    logprobs=2,
    logit_bias={5: 1},
    allowed_token_ids=[4, 5, 33],
    bad_words=[[5, 5]],
)
REQUESTS = [
    ([1, 2, 3], EVERYTHING),
    ([9], SamplingParams(temperature=0)),
    ([7] * 6, SamplingParams(seed=1)),
]


def holding(order):
    """A state made afresh, with request `order[r]` in row r. Request 3 and -1 are no request."""
    state = create([], [])
    for row, index in enumerate(order):
        if 0 <= index < len(REQUESTS):
            state = state.insert(row, *REQUESTS[index])
    return state


def test_the_first_request_differs_from_an_empty_row_in_every_array():
    """So that the tests below would miss none that is added later."""
    for array in jax.tree.leaves(holding([0])):
        assert (array[0] != array[1]).any()


@given(st.lists(st.integers(-1, 3), min_size=4, max_size=4))
def test_permute(order):
    chex.assert_trees_all_equal(holding(range(4)).permute(order), holding(order))


@pytest.mark.parametrize(
    ("pair", "order"),
    [((0, 1), [1, 0, 2]), ((3, 0), [3, 1, 2, 0]), ((-1, 0), [0, 1, 2]), ((1, 1), [0, 1, 2])],
)
def test_swap(pair, order):
    state = holding(range(4))
    chex.assert_trees_all_equal(state.swap(*pair), holding(order))
    chex.assert_trees_all_equal(jax.jit(BatchState.swap)(state, *pair), holding(order))


@pytest.mark.parametrize(
    ("before", "order"),
    [
        ([-1, 0, -1, 2], [3, 1, -1, -1]),
        ([-1, -1, 0, 1], [3, 2, -1, -1]),
        ([2, 1, 0, 1], [0, 1, 2, 3]),
        ([-1] * 4, [-1] * 4),
    ],
)
def test_condense_fills_holes_from_the_end_and_keeps_finished_rows(before, order):
    state, actual = jax.jit(BatchState.condense)(holding(before))
    assert actual.tolist() == order
    chex.assert_trees_all_equal(state, holding([[*before, -1][row] for row in order]))


def test_nothing_remains_of_a_row_that_another_takes():
    chex.assert_trees_all_equal(holding([0]).insert(0, *REQUESTS[1]), holding([1]))


def test_the_token_in_flight_is_penalised_after_a_move():
    logits = jnp.full((4, 40), -9.0).at[:, :3].set(jnp.array([[3, 2.5, 0]]))
    first, state = sample(logits, create([[9]], SamplingParams(temperature=0, presence_penalty=1)))
    second, _ = sample(logits, state.swap(0, 2))
    assert (first.token_ids[0], second.token_ids[2]) == (0, 1)


def test_a_request_that_sits_out_four_steps_and_moves_writes_the_same():
    logits, params = jnp.zeros((4, 40)), SamplingParams(seed=3, frequency_penalty=1)
    steady = paused = create([[1], [2]], params)
    for _ in range(4):
        _, steady = sample(logits, steady)
        _, paused = sample(logits, paused, active=np.array([True, False, True, True]))
    paused, _ = paused.remove(0).condense()
    for _ in range(4):
        _, paused = sample(logits, paused)
    assert paused.token_ids[0].tolist() == steady.token_ids[1].tolist()


def test_a_bad_index_is_named():
    with pytest.raises(ValueError, match="each of j must be from -1 to 3, got 4"):
        holding([]).swap(0, 4)
    with pytest.raises(ValueError, match=r"order must have shape \[batch=4\]"):
        holding([]).permute([0])
