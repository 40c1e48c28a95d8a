"""Rounds of speculation on real models: their drafts, and what they leave in the caches."""

import math
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from jax_infer import LLM, SamplingParams
from jax_infer.engine.speculative import limits, states
from jax_infer.layers.batch import ExecutionConfig, padded_batch
from jax_infer.layers.recurrent.mamba2 import MambaStates
from jax_infer.layers.recurrent.mixer import StateUpdates, TentativeStates
from jax_infer.models import Llama, from_pretrained
from tests.models.test_eagle3 import drafter
from tests.models.test_own_model import VOCAB, Hybrid, Plain
from tests.support import (
    HEADS,
    TINY,
    TINY_LLAMA,
    as_in,
    assert_reference,
    chosen_logprobs,
    core_of,
    mesh_of,
    read_json,
    tiny_cases,
)

pytestmark = pytest.mark.usefixtures("argmax_sampler")

GREEDY = SamplingParams(temperature=0, max_tokens=12, ignore_eos=True, logprobs=0)


def engine(target, draft, rows=1, **options):
    config = {"model": draft, "adaptive": False}
    # One round to compile, which is padded as on a GPU.
    with mock.patch.multiple(limits, _ROWS=(rows,), _CPU_SIZES=(8, [64])):
        options |= {"max_num_seqs": rows, "max_num_batched_tokens": 64}
        return LLM(target, speculative_config=config, **options)


def rounds_of(llm, *arguments):
    """The results, and for each round and row, the sequence's tokens so far and its drafts."""
    runner, seen = core_of(llm)._runner, []

    def read(launched, original=runner.read_round):
        positions = original(launched)
        for row, sequence in enumerate(launched.plan.drawing):
            drafts = [p.drafts[row] for p in positions if p.drafts[row] >= 0]
            seen.append((sequence.tokens(0, sequence.num_known).tolist(), drafts))
        return positions

    with mock.patch.object(runner, "read_round", read):
        return llm.generate(*arguments), seen


def assert_same(results, expected):
    for result, wanted in zip(results, expected, strict=True):
        outputs = result.outputs[0], wanted.outputs[0]
        assert len({(*output.token_ids, output.finish_reason) for output in outputs}) == 1
        np.testing.assert_allclose(*map(chosen_logprobs, outputs), atol=1e-4)


@pytest.mark.parametrize("devices", [None, pytest.param(2, marks=pytest.mark.slow)])
def test_in_the_engine_a_head_drafts_what_vllm_does_and_goes_on_as_without_caches(devices):
    name = "options" if devices else "original"
    llm = engine(TINY_LLAMA, HEADS / name, dtype="float32", mesh=devices and mesh_of(devices))
    for case in read_json(HEADS / name / "expected.json")["cases"]:
        llm.reset_prefix_cache()
        _, rounds = rounds_of(llm, case["token_ids"][:-1], GREEDY)
        assert rounds[0] == (case["token_ids"], case["drafts"])
    for history, drafts in rounds[1:]:
        assert drafts == drafter(name)(history)[0][: len(drafts)]


@pytest.mark.slow
def test_a_hybrid_that_drafts_for_itself_is_always_right():
    llm, cases = engine(TINY / "bamba", TINY / "bamba", dtype="float32"), tiny_cases("bamba")
    results = llm.generate([c["prompt_token_ids"] for c in cases], [as_in(c) for c in cases])
    for result, case in zip(results, cases, strict=True):
        assert_reference(result, case)
    assert llm.stats.accepted_tokens == llm.stats.draft_tokens > 0.6 * llm.stats.generated_tokens


@pytest.mark.slow
def test_rejected_tokens_leave_nothing_in_stacked_states_on_a_mesh_even_if_they_give_nan():
    class Poisoned(Hybrid):
        """It never draws the last token, and gives NaN if it is fed that."""

        def inputs(self, batch):
            is_last = batch.token_ids[:, None] == VOCAB - 1
            return jnp.where(is_last, jnp.nan, super().inputs(batch) / 3)

        def logits(self, hidden):
            return jnp.roll(super().logits(hidden), 1, axis=1).at[:, -1].add(-99)

    class Guessing(Poisoned):
        def logits(self, hidden):
            return super().logits(hidden).at[:, -1].set(jnp.where(hidden[:, 0] > 0.3, 99, -99))

    prompts, params = [[1, 2, 3], [4] * 50], SamplingParams(**vars(GREEDY) | {"max_tokens": 25})
    llm = engine(Poisoned(), Guessing(), rows=2, mesh=mesh_of(2))
    results, rounds = rounds_of(llm, prompts, params)
    assert_same(results, LLM(Poisoned(), max_num_seqs=1).generate(prompts, params))
    assert {0, 1} <= {drafts.index(VOCAB - 1) for _, drafts in rounds if VOCAB - 1 in drafts}
    # So the draft's own states hold no rejected token either.
    assert llm.stats.accepted_tokens == sum(token < VOCAB - 1 for _, d in rounds for token in d) > 9


@pytest.mark.slow
def test_nan_in_an_accepted_run_ends_the_output_where_it_would_without_drafts():
    class Failing(Plain):
        def inputs(self, batch):
            return jnp.where(batch.positions[:, None] == 5, jnp.nan, super().inputs(batch))

    class Padded(Plain):
        """With more tokens than its target, which it likes best."""

        def logits(self, hidden):
            return jnp.pad(super().logits(hidden), ((0, 0), (0, 3)), constant_values=99)

    results = (llm := engine(Failing(), Padded())).generate([[1, 2, 3], [1], [1] * 5], GREEDY)
    ends = [(len(r.outputs[0].token_ids), r.outputs[0].finish_reason) for r in results]
    assert ends == [(3, "error"), (5, "error"), (1, "error")]
    assert llm.stats.accepted_tokens == 2 + 4


@pytest.mark.slow
def test_a_draft_may_have_less_padding_and_fewer_positions():
    target = from_pretrained(TINY_LLAMA, dtype="float32")
    config = read_json(TINY_LLAMA / "config.json") | {"vocab_size": 250, "eos_token_id": None}
    draft = nnx.eval_shape(lambda: Llama(config, rngs=nnx.Rngs(0)))
    cut = jax.tree.map(lambda x, like: x[: like.shape[0]], nnx.state(target), nnx.state(draft))
    nnx.update(draft, cut)
    draft.max_positions = 64
    cases = sorted(tiny_cases(), key=lambda case: len(case["prompt_token_ids"]))
    cases = cases[0], cases[-1]
    llm = engine(target, draft, rows=2)
    results, rounds = rounds_of(
        llm, [c["prompt_token_ids"] for c in cases], list(map(as_in, cases))
    )
    for result, case in zip(results, cases, strict=True):
        assert_reference(result, case)
    assert {len(history) > 64 for history, _ in rounds} == {False, True}
    assert not any(drafts for history, drafts in rounds if len(history) > 64)
    assert llm.stats.accepted_tokens > llm.stats.draft_tokens / 2


def test_a_state_takes_the_accepted_token_and_not_the_rejected_one():
    def advanced(old, xs, kept):
        """By `h = h / 2 + x`."""
        outputs = jnp.array([[x, 1.0, 1.0] for x in xs])
        updates = StateUpdates(outputs, outputs, jnp.ones((2, 1)), jnp.full((2, 1), math.log(0.5)))
        one = jnp.ones(1, jnp.int32)
        places = jnp.zeros((1, 1), jnp.int32), 0 * one, ExecutionConfig()
        batch = padded_batch(jnp.zeros((1, 2), jnp.int32), one, kept * one, *places)
        return states.commit(TentativeStates(old, updates), batch)

    first = advanced(MambaStates(jnp.zeros((1, 1, 3)), jnp.full((1, 1, 1, 1), 2.5)), [3, 4], 1)
    assert (first.scan.item(), first.conv[0, 0, 0]) == (pytest.approx(4.25), 3)
    assert advanced(first, [1, 9], 1).scan.item() == pytest.approx(3.125)
