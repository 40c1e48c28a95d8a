import dataclasses
import functools
import re

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_infer import BatchState, FinishReason, Limits, SamplingParams, sample
from tests import oracle
from tests.support import DTYPES, ON_HOPPER, lowered_kernels, normal

VOCAB = 40
RUNNING, STOP, LENGTH, ERROR = FinishReason
greedy = functools.partial(SamplingParams, temperature=0)
create = functools.partial(BatchState.create, vocab_size=VOCAB, max_len=80)
CONSTRAINED = {
    "min_tokens": 2,
    "logit_bias": {4: 1.5},
    "allowed_token_ids": range(9),
    "bad_words": [[1], [2, 3]],
    "logprobs": 3,
    "logprobs_mode": "processed",
}

pytestmark = pytest.mark.usefixtures("strict_dtypes")


def favouring(*tokens):
    return np.eye(VOCAB, dtype=np.float32)[list(tokens)]


def draw(state, steps, logits=None, **options):
    """`[batch, steps]` tokens, from flat logits unless others are given."""
    logits = np.zeros((len(state.seq_lens), VOCAB), np.float32) if logits is None else logits
    tokens = []
    for _ in range(steps):
        out, state = sample(logits, state, **options)
        tokens.append(out.token_ids.tolist())
    return np.transpose(tokens).tolist(), state


@pytest.mark.parametrize("dtype", DTYPES if ON_HOPPER else DTYPES[:1])
@pytest.mark.slow_to_interpret
def test_each_row_follows_its_own_settings(implementation, dtype):
    params = [
        greedy(repetition_penalty=1.7, logprobs=0),
        greedy(frequency_penalty=0.6, presence_penalty=0.3, logprobs=0),
        SamplingParams(top_k=2, repetition_penalty=3, presence_penalty=2, logprobs=0),
        SamplingParams(temperature=0.7, top_p=0.4, min_p=0.1, frequency_penalty=-1, logprobs=0),
    ]
    logits = normal(0, (4, VOCAB), dtype)
    prompts, outputs = [[int(np.argmax(row)), 3] for row in logits], [[] for _ in params]
    state = create(prompts, params, key=jax.random.key(0))
    for _ in range(5):
        out, state = sample(logits, state, implementation=implementation)
        for row, (p, token) in enumerate(zip(params, out.token_ids.tolist(), strict=True)):
            penalties = p.repetition_penalty, p.frequency_penalty, p.presence_penalty
            x = oracle.penalties(logits[row], prompts[row], outputs[row], *penalties)
            assert oracle.probabilities(x, p.temperature, p.top_k, p.top_p, p.min_p)[token] > 0
            raw = np.log(oracle.softmax(oracle.wide(logits[row])))
            chex.assert_trees_all_close(out.logprobs[row], raw[token], atol=1e-5)
            outputs[row].append(token)
    assert state.token_ids.tolist() == [
        [*prompt, *output, *[-1] * 73] for prompt, output in zip(prompts, outputs, strict=True)
    ]
    assert (state.prompt_lens.tolist(), state.seq_lens.tolist()) == ([2] * 4, [7] * 4)


def test_greedy_beside_a_row_that_samples():
    state = create([[], []], [greedy(), SamplingParams(seed=1)], vocab_size=4)
    out, _ = sample([[1, 0, 3, -np.inf]] * 2, state)
    assert out.token_ids[0] == 2
    assert out.token_ids[1] in (0, 1, 2)


def test_healthy_rows_give_no_nan():
    state = create([[], []], [greedy(), greedy(logprobs=0)], vocab_size=2)
    with jax.debug_nans():
        out, _ = sample([[0.0, 1.0], [np.inf, 0.0]], state)
    assert out.logprobs.tolist() == [-np.inf, 0]


def test_a_resized_state_can_be_donated_without_the_original():
    state, logits = create([[1]], greedy(), key=jax.random.key(0)), favouring(3)
    jax.jit(sample, donate_argnums=1)(logits, state.resize(1))
    assert sample(logits, state)[0].token_ids.tolist() == [3]


def test_jax_scalars_serve_as_numbers():
    one = jnp.int32(1)
    state = create([[0], [0]], greedy(), eos_token_ids=jnp.array([2]))
    actual = state.insert(one, [one], greedy(top_k=one, top_p=jnp.float32(0.5)))
    chex.assert_trees_all_equal(actual, state.insert(1, [1], greedy(top_k=1, top_p=0.5)))


def test_the_last_token_counts_at_once():
    state = create([[2]], greedy(presence_penalty=1), vocab_size=3)
    assert draw(state, 2, [[3, 2.5, 0]])[0] == [[0, 1]]


def test_every_way_to_finish():
    params = [
        greedy(logprobs=0),
        greedy(stop_token_ids=[7], ignore_eos=True),
        greedy(ignore_eos=True),
        greedy(max_tokens=1),
        greedy(max_tokens=1),
        greedy(max_tokens=None),
        greedy(),
        greedy(),
    ]
    prompts = [[1]] * 5 + [[1] * 3, [1] * 4, [1]]
    state = create(prompts, params, max_len=4, batch_size=9, eos_token_ids=[0, 11])
    logits = favouring(0, 7, 11, 5, 11, 5, 5, 5, 5)
    logits[7, 3] = np.nan
    out, state = sample(logits, state)
    assert out.token_ids.tolist() == [0, 7, 11, 5, 11, 5, -1, -1, -1]
    reasons = [STOP, STOP, RUNNING, LENGTH, STOP, LENGTH, LENGTH, ERROR, LENGTH]
    assert out.finish_reason.tolist() == reasons
    assert out.finished.tolist() == [reason != RUNNING for reason in reasons]
    assert out.logprobs[0] < 0
    assert np.isneginf(out.logprobs[1:6]).all()
    assert out.logprobs[6:].tolist() == [0, 0, 0]
    assert state.token_ids[0].tolist() == [1, 0, -1, -1]

    out, after = sample(favouring(*[5] * 9), state)
    assert out.token_ids.tolist() == [-1, -1, 5, *[-1] * 6]
    assert out.finish_reason.tolist() == reasons
    others = np.arange(9) != 2
    chex.assert_trees_all_equal(*jax.tree.map(lambda x: x[others], (after, state)))


def test_a_seed_gives_a_stream_not_one_draw():
    state = create([[0]], SamplingParams(seed=3, max_tokens=64), vocab_size=2)
    assert set(draw(state, 64, [[0.0, 0.0]])[0][0]) == {0, 1}


def test_all_64_bits_of_a_seed_count():
    seeds = [5, 2**32 + 5, 2**63 + 5, 5]
    tokens, _ = draw(create([[0]] * 4, [SamplingParams(seed=seed) for seed in seeds]), 8)
    assert len({tuple(row) for row in tokens}) == 3
    assert tokens[0] == tokens[3]


@pytest.mark.slow_to_interpret
def test_a_seeded_row_is_the_same_anywhere(implementation):
    seeded = SamplingParams(seed=7)
    (alone,), _ = draw(create([[1]], seeded), 6, implementation="xla")
    params = [SamplingParams(top_k=3), greedy(), seeded]
    state = create([[2], [3], [4, 5]], params, key=jax.random.key(1), batch_size=4)
    first, state = draw(state, 3, implementation=implementation)
    idle, state = draw(state, 2, active=[True, True, False, True], implementation=implementation)
    rest, _ = draw(state.resize(3).resize(4), 3, implementation=implementation)
    assert idle[2] == [-1, -1]
    assert first[2] + rest[2] == alone


def test_unseeded_rows_get_their_own_streams():
    def run(seed):
        state = create([[0]] * 2, SamplingParams(), key=jax.random.key(seed), batch_size=4)
        state = state.insert(2, [0], SamplingParams()).insert(3, [0], SamplingParams())
        return [tuple(row) for row in draw(state, 8)[0]]

    assert run(0) == run(0)
    assert len({*run(0), *run(1)}) == 8


def test_nothing_remains_of_a_rows_last_request():
    old = SamplingParams(seed=1, top_k=1, presence_penalty=2, stop_token_ids=[3], logprobs=0)
    old = dataclasses.replace(old, **CONSTRAINED)
    _, used = draw(create([[9] * 20], old), 4)
    new = SamplingParams(seed=2)
    chex.assert_trees_all_equal(used.insert(0, [1], new), create([[1]], new))
    chex.assert_trees_all_equal(used.remove(0), create([], [], batch_size=1))
    chex.assert_trees_all_equal(used.resize(3).resize(1), used)


@pytest.mark.slow_to_interpret
@pytest.mark.slow
def test_in_a_donated_scan_and_under_vmap(implementation):
    key, logits = jax.random.key(0), normal(0, (2, VOCAB))
    fresh = functools.partial(create, [[1], [2, 3]], SamplingParams(presence_penalty=1), key=key)
    expected, _ = draw(fresh(), 3, logits, implementation="xla")

    def loop(state):
        def step(state, _):
            out, state = sample(logits, state, implementation=implementation)
            return state, out.token_ids

        return jax.lax.scan(step, state, length=3)

    assert jax.jit(loop, donate_argnums=0)(fresh())[1].T.tolist() == expected
    assert not key.is_deleted()
    stacked = jax.tree.map(lambda *x: jnp.stack(x), fresh(), fresh())
    assert jax.vmap(loop)(stacked)[1].mT.tolist() == [expected] * 2


def test_a_donated_state_is_updated_where_it_is():
    def places(state):
        return [leaf.unsafe_buffer_pointer() for leaf in jax.tree.leaves(state)]

    state = create([[1]], greedy())
    before = places(state)
    assert places(jax.jit(sample, donate_argnums=1)(favouring(3), state)[1]) == before


def test_logprobs_have_gradients(implementation):
    state, logits = create([[1]], greedy(logprobs=0, repetition_penalty=2)), favouring(3)
    gradient = jax.grad(lambda x: sample(x, state, implementation=implementation)[0].logprobs[0])
    expected = logits[0] - oracle.softmax(oracle.wide(logits[0]))
    chex.assert_trees_all_close(gradient(logits)[0], expected, atol=1e-6)


@pytest.mark.kernel
def test_lowers_for_cuda_with_the_kernels(as_if_on_hopper):
    assert lowered_kernels(functools.partial(sample, favouring(0)), create([[1]], greedy())) == 2


def test_settings_and_occupancy_compile_nothing(compilations):
    def step(rows, params):
        state = create([[1]] * rows, params, key=key, batch_size=4, max_len=81)
        sample(logits, state.insert(0, [1] * rows, params).remove(3))

    key, logits = jax.random.key(0), normal(0, (4, VOCAB))
    step(1, SamplingParams())
    assert compilations
    compilations.clear()
    step(3, SamplingParams(temperature=2, top_k=5, logprobs=0, seed=1, stop_token_ids=[1, 2]))
    step(4, greedy(top_p=0.5, repetition_penalty=2, max_tokens=10**30))
    step(2, SamplingParams(**CONSTRAINED))
    assert not compilations


BAD_CALLS = {
    "needs key=": lambda: create([[1]], SamplingParams()),
    "neither seeded nor greedy": lambda: create([[1]], greedy()).insert(0, [1], SamplingParams()),
    "each of prompts[1] must be from 0 to 39, got 40": lambda: create([[1], [40]], greedy()),
    "each of prompts[0] must be from 0 to 39, got -1": lambda: create([jnp.array([-1])], greedy()),
    "prompts[0] must be a list of token ids, got": lambda: create(jnp.array([1, 2]), greedy()),
    "prompts[0] must hold integers": lambda: create(["text"], greedy()),
    "at most max_len=80 tokens, got 81": lambda: create([[1] * 81], greedy()),
    "one for each of 2 prompts, got 1": lambda: create([[1], [2]], [greedy()]),
    "params must be a SamplingParams": lambda: create([[1]], {"temperature": 0}),
    "batch_size must be an integer of at least 2": lambda: create(
        [[1], [2]], greedy(), batch_size=1
    ),
    "each of eos_token_ids must be": lambda: create([[1]], greedy(), eos_token_ids=[40]),
    "each of stop_token_ids must be": lambda: create([[1]], greedy(stop_token_ids=[40])),
    "stop_token_ids must be at most 1, got 2": lambda: create(
        [[1]], greedy(stop_token_ids=[1, 2]), limits=Limits(stop_token_ids=1)
    ),
    "row must be an integer from 0 to 0, got -1": lambda: create([[1]], greedy()).remove(-1),
    "logits must have shape [batch=1, vocab=40], got [1, 2]": lambda: sample(
        [[0.0, 1.0]], create([[1]], greedy())
    ),
    "bitmask must have shape [batch=1, words=2], got [1, 40]": lambda: sample(
        favouring(1), create([[1]], greedy()), bitmask=np.ones((1, VOCAB), int)
    ),
    "bitmask must hold integers": lambda: sample(
        favouring(1), create([[1]], greedy()), bitmask=[[True, True]]
    ),
    "bitmask must hold integers of 32 bits, got dtype uint8": lambda: sample(
        favouring(1), create([[1]], greedy()), bitmask=np.full((1, 2), 255, np.uint8)
    ),
    "limits must be a Limits": lambda: create([[1]], greedy(), limits={"logprobs": 1}),
    "limits.logit_bias must be an integer": lambda: Limits(logit_bias=-1),
}


@pytest.mark.parametrize("message", BAD_CALLS)
def test_is_refused(message):
    with pytest.raises(ValueError, match=re.escape(message)):
        BAD_CALLS[message]()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"n": 2}, "n above 1 needs LLM"),
        ({"stop": "END"}, "stop needs LLM"),
        ({"prompt_logprobs": 0}, "prompt_logprobs needs LLM"),
        ({"bad_words": [[1], "word"]}, "text in bad_words needs LLM"),
        (
            {"logit_bias": {3: 1, 40: 1}},
            "each of the keys of logit_bias must be an integer from 0 to 39",
        ),
        ({"allowed_token_ids": [2**70]}, "each of allowed_token_ids must be"),
        ({"bad_words": [[40, 1]]}, "each of the ids in bad_words must be"),
        (
            {"logit_bias": dict.fromkeys(range(1025), 1)},
            "logit_bias must be at most 1024, got 1025",
        ),
        ({"bad_words": [[1] * 2048, [2]]}, "limits=Limits(bad_word_tokens=2049)"),
        ({"logprobs": 21}, "logprobs must be at most 20, got 21"),
        ({"min_tokens": 80, "max_tokens": None}, "min_tokens must be at most 79"),
    ],
)
def test_settings_that_a_row_cannot_hold(settings, message):
    for call in (
        lambda params: create([[1]], params),
        lambda params: create([[1]], greedy()).insert(0, [1], params),
    ):
        with pytest.raises(ValueError, match=re.escape(message)):
            call(greedy(**settings))
