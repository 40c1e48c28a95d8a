"""`verify` gives what `sample` gives one token at a time, and `ngram_draft` proposes for it."""

import chex
import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jax_infer import FinishReason, SamplingParams, ops, sample, verify
from tests.sampling.test_every_setting import (
    EOS,
    LIKELY,
    VOCAB,
    any_params,
    create,
    greedy,
    ranking,
    token,
)
from tests.support import assert_drawn_from, lowered_kernels

pytestmark = pytest.mark.usefixtures("strict_dtypes")


def rankings(*tokens):
    """One row, with each of these on top at its position."""
    return np.stack([ranking(token) for token in tokens], axis=1)


def everywhere(*logits, rows=1):
    """The same logits at four positions. The rest of the vocabulary cannot be drawn."""
    row = np.full(VOCAB, -np.inf, np.float32)
    row[: len(logits)] = logits
    return np.broadcast_to(row, (rows, 4, VOCAB))


def test_any_settings_and_drafts_give_what_sample_gives(implementation):
    @settings(max_examples=1 if implementation == "interpret" else 60)
    @given(
        rows=st.lists(st.tuples(st.lists(token, max_size=9), any_params), min_size=4, max_size=4),
        seed=st.integers(0, 2**32),
    )
    def check(rows, seed):
        rng, (prompts, params) = np.random.default_rng(seed), zip(*rows, strict=True)
        prompts = [prompt[: 12 - p.min_tokens] for prompt, p in rows]
        logits = rng.integers(-8, 8, (4, 4, VOCAB)).astype(np.float32) / 4
        logits[..., LIKELY] += 5
        masks = np.bitwise_or.reduce(rng.integers(-(2**31), 2**31, (3, 4, 4, 2), np.int32))
        start, active = create(prompts, params, key=jax.random.key(seed)), rng.random(4) < 0.9

        def one_at_a_time(active):
            state, outs = start, []
            for i in range(4):
                out, state = sample(logits[:, i], state, bitmask=masks[:, i], active=active[:, i])
                outs.append(out)
            return jax.tree.map(lambda *x: np.stack(x, axis=1), *outs), state

        # A draft that is right, until it is wrong or ends.
        drafts = one_at_a_time(np.ones((4, 4), bool))[0].token_ids[:, :3].copy()
        is_right = (rng.random((4, 3)) < 0.8) & (drafts >= 0)
        drafts[~is_right] = np.where(rng.random((4, 3)) < 0.5, -1, (drafts + 1) % VOCAB)[~is_right]
        reached = np.logical_and.accumulate(np.column_stack([active, is_right]), axis=1)
        expected, expected_state = one_at_a_time(reached)
        logits[~reached] = np.nan

        options = {"bitmask": masks, "active": active, "implementation": implementation}
        out, state = verify(logits, drafts, start, **options)
        chex.assert_trees_all_equal(state._rows, expected_state._rows)
        for name, actual in vars(out).items():
            wanted = getattr(expected, name)
            wanted = wanted[:, -1] if name.startswith("finish") else wanted
            np.testing.assert_allclose(actual, wanted, atol=2e-5, strict=True)

    check()


def test_a_penalty_counts_the_drafts_before_a_position():
    state = create([[2]], greedy(frequency_penalty=1))
    for _ in range(2):
        _, state = verify(everywhere(3, 2.5, 0), [[0, 0, 0]], state)
    assert state.token_ids[0, 1:6].tolist() == [0, 1, 0, 1, -1]


@pytest.mark.parametrize(
    ("max_tokens", "tokens", "reason"),
    [(5, [4, 6, EOS, -1], FinishReason.STOP), (2, [4, 6, -1, -1], FinishReason.LENGTH)],
)
def test_an_accepted_run_is_cut_where_the_row_ends(max_tokens, tokens, reason):
    state = create([[2]], greedy(max_tokens=max_tokens))
    out, state = verify(rankings(4, 6, EOS, 7), [[4, 6, EOS]], state)
    assert (out.token_ids[0].tolist(), out.finish_reason[0]) == (tokens, reason)
    assert state.token_ids[0, 1:5].tolist() == tokens


def test_accepted_tokens_have_the_targets_logprobs():
    out, _ = verify(everywhere(2, 1, 0), [[0, 0, 0]], create([[2]], greedy(logprobs=0)))
    np.testing.assert_allclose(out.logprobs[0], [-0.407606] * 4, atol=1e-6)


@pytest.mark.slow
def test_a_draft_does_not_shift_the_distribution():
    state = create([[2]] * 2000, SamplingParams(), key=jax.random.key(0))
    out, _ = verify(everywhere(0, 0, rows=2000), np.zeros((2000, 3), np.int32), state)
    for column in np.asarray(out.token_ids).T:
        assert_drawn_from(np.bincount(column[column >= 0]), np.array([0.5, 0.5]))


@pytest.mark.parametrize(
    ("drafts", "fault"),
    [
        ([[0, 0]], "logits must have shape"),
        ([[0, 0, VOCAB]], "draft_token_ids must be"),
        ([0, 0, 0], "draft_token_ids must have shape"),
    ],
)
def test_bad_drafts_are_refused(drafts, fault):
    with pytest.raises(ValueError, match=fault):
        verify(everywhere(0), drafts, create([[2]], greedy()))


@pytest.mark.kernel
@pytest.mark.usefixtures("as_if_on_hopper")
def test_all_positions_share_the_kernels_of_one_step():
    state, logits = create([[2]], greedy()), everywhere(0)
    kernels = lowered_kernels(verify, logits, np.zeros((1, 3), np.int32), state)
    assert 0 < kernels == lowered_kernels(sample, logits[:, 0], state)


@settings(max_examples=100)
@given(st.lists(st.lists(st.integers(0, 2), max_size=14), min_size=3, max_size=3))
def test_an_ngram_draft_continues_the_longest_and_latest_match(rows):
    def looked_up(row):
        for n in (4, 3, 2):
            if starts := [i for i in range(n, len(row)) if row[i - n : i] == row[-n:]]:
                return (row[starts[-1] :] * 3)[:3]
        return [-1] * 3

    padded = [(row + row[::-1] + [0] * 14)[:14] for row in rows]  # the padding must not count
    drafts = ops.ngram_draft(padded, list(map(len, rows)), 3, max_ngram=4)
    assert drafts.tolist() == list(map(looked_up, rows))
