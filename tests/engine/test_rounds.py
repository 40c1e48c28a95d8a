"""When the engine speculates, and what it makes of a round's results, over a fake runner."""

import dataclasses

import pytest
from flax import nnx

from benchmarks.support.shapes import SHAPES
from jax_infer import LLM, SamplingParams
from jax_infer.engine.cache.step_time import StepTime
from jax_infer.engine.runner.buckets import ProgramBuckets
from jax_infer.engine.speculative.planner import RoundPlan
from jax_infer.models import Eagle3, Llama, from_pretrained
from tests import byte_tokenizer
from tests.engine.fakes import assert_idle, fake_llm, fake_tokens, stepped_by_hand
from tests.support import HEADS, TINY, TINY_LLAMA, core_of, edit_json, edited, read_json

SEEDED = SamplingParams(seed=1, max_tokens=200)
NGRAM, EAGLE = {"method": "ngram"}, {"method": "eagle3", "model": HEADS / "original"}
FIXED = {"adaptive": False}


def watched(config, guesses_right, **options):
    """An engine, and the list of the plans that it launches."""
    llm, plans = fake_llm(speculative_config=config, **options), []
    core_of(llm)._runner.before_launch = plans.append
    core_of(llm)._runner.guesses_right = guesses_right
    return llm, plans


def at_the_8b_shape(guesses_right, **options):
    """It chooses as on a GPU, with an EAGLE-3 head."""
    llm, plans = watched(EAGLE, guesses_right, **options)
    core, target = core_of(llm), StepTime(36, SHAPES["8b"].weight_bytes, 64 * 147_456, 0)
    times = {"target_time": target, "draft_time": StepTime(1, 800_000_000, 64 * 4096, 0)}
    drafts = dataclasses.replace(core._capacity.draft_limits, **times)
    core._stepper._capacity = dataclasses.replace(core._capacity, draft_limits=drafts)
    llm.release_cache()
    return llm, plans


def drafts_of(plans):
    return [plan.shape.num_drafts if isinstance(plan, RoundPlan) else 0 for plan in plans]


def generated(llm, prompts, params=SEEDED):
    for prompt, result in zip(prompts, llm.generate(prompts, params), strict=True):
        assert result.outputs[0].token_ids == fake_tokens(prompt, params.seed, params.max_tokens)
    assert_idle(llm)


def test_right_drafts_save_steps_and_the_host_never_waits_between_rounds():
    llm, plans = at_the_8b_shape(lambda _: True)
    waits, runner = [], core_of(llm)._runner
    read = runner.read_round
    runner.read_round = lambda launched: waits.append(launched.plan is plans[-1]) or read(launched)
    generated(llm, [[1]], dataclasses.replace(SEEDED, max_tokens=201))
    assert (drafts_of(plans), waits) == ([0] + [4] * 40, [False] * 39 + [True])
    stats = llm.stats
    assert (stats.steps, stats.generated_tokens) == (41, 201)
    assert (stats.draft_rounds, stats.draft_tokens, stats.accepted_tokens) == (40, 160, 160)


@pytest.mark.parametrize("rows", [1, 16])
def test_wrong_drafts_get_shorter_and_all_but_stop(rows):
    llm, plans = at_the_8b_shape(lambda _: False)
    generated(llm, [[row] for row in range(rows)])
    lengths = drafts_of(plans)
    assert lengths[1] > 0
    assert sum(map(bool, lengths[50:])) <= 15
    assert sum(map(bool, lengths)) < 50


def test_drafting_resumes_once_guesses_are_right_again():
    llm, plans = at_the_8b_shape(lambda history: len(history) > 100)
    generated(llm, [[1]])
    assert 0 in drafts_of(plans)[50:100]
    assert llm.stats.accepted_tokens > 50


def test_a_larger_batch_gets_shorter_drafts_and_then_none():
    llm, plans = at_the_8b_shape(lambda _: True, max_num_seqs=128)
    longest = []
    for rows in (1, 64, 65):
        plans.clear()
        generated(llm, [[row] for row in range(rows)], dataclasses.replace(SEEDED, max_tokens=20))
        longest.append(max(drafts_of(plans)))
    assert longest == [4, 3, 0]


def test_no_round_runs_for_a_request_that_is_past_the_drafts_positions():
    draft = from_pretrained(TINY_LLAMA, max_positions=64)
    llm, plans = watched({"model": draft} | FIXED, lambda _: True)
    generated(llm, [[1] * 60], dataclasses.replace(SEEDED, max_tokens=50))
    assert drafts_of(plans)[1] == 4
    assert not any(drafts_of(plans)[3:])


def test_a_draft_with_attention_leaves_a_mamba2s_limit_as_it_is():
    lengths = {
        core_of(fake_llm("mamba2", speculative_config=config))._capacity.max_model_len
        for config in (None, {"model": TINY_LLAMA})
    }
    assert lengths == {2**17}


def test_a_stored_program_for_catching_up_is_known_by_its_size():
    def keys(tokens):
        capacity = core_of(
            fake_llm(speculative_config=EAGLE, max_num_batched_tokens=tokens)
        )._capacity
        return set(ProgramBuckets(capacity, [], draws_by_kernel=False).catch_ups(0, 256))

    assert keys(16).isdisjoint(keys(128))


def test_a_call_is_scheduled_alike_whatever_came_before():
    llm, plans = at_the_8b_shape(lambda history: len(history) < 50)
    generated(llm, [[1]])
    first = drafts_of(plans)
    generated(llm, [[1]])
    assert drafts_of(plans) == first * 2


def test_a_stop_string_cuts_an_accepted_run(tokenizer_folder):
    llm, _ = watched(NGRAM | FIXED, lambda _: True, tokenizer=tokenizer_folder)
    letters = byte_tokenizer.ids("a.bc")
    params = SamplingParams(allowed_token_ids=letters, stop=".", logprobs=0)
    seed = next(
        s for s in range(9999) if fake_tokens([1], s, 4, params.allowed_token_ids) == letters
    )
    (output,) = llm.generate([1], dataclasses.replace(params, seed=seed))[0].outputs
    assert (output.text, output.token_ids, len(output.logprobs)) == ("a", letters[:2], 2)
    assert (llm.stats.accepted_tokens, llm.stats.generated_tokens) == (1, 2)
    assert_idle(llm)


def test_the_draft_reads_a_shared_prefix_once():
    llm, plans = watched({"model": TINY_LLAMA} | FIXED, lambda _: True)
    for ends in ([1, 2, 3], [4]):
        generated(llm, [[9] * 128 + [end] * 9 for end in ends], SamplingParams(seed=1))
    runs = (run for plan in plans if isinstance(plan, RoundPlan) for run in plan.catch_ups)
    assert sum(stop - start for run in runs for _, start, stop in run) == 128 + 4 * 9


def test_beside_other_calls_no_step_waits_for_a_round_to_compile():
    llm, plans = watched(NGRAM | FIXED, lambda _: True)
    core_of(llm)._runner.prepare_round = lambda *_: len(plans) >= 9
    with stepped_by_hand(llm) as step:
        handles = [llm.submit([row], SEEDED) for row in range(2)]
        step(11)
    assert drafts_of(plans)[:11] == [0] * 9 + [4] * 2
    assert handles[1].result().outputs[0].token_ids == fake_tokens([1], 1, 200)


def test_a_draft_outlives_its_trainers_arrays_and_an_update_leaves_it_alone():
    draft = from_pretrained(TINY_LLAMA, dtype="float32")
    llm = fake_llm(speculative_config={"model": draft})
    before = core_of(llm)._runner.weights.model().draft.norm.scale[...]
    draft.norm.scale[...].delete()
    llm.update_weights({"norm": {"scale": 0 * before}})
    paired = core_of(llm)._runner.weights.model()
    assert not paired.target.norm.scale[...].any()
    assert paired.draft.norm.scale[...] is before
    assert before.all()


@pytest.mark.parametrize(
    ("config", "fault"),
    [
        ("ngram", "must be a dict"),
        ({}, "method must be 'ngram', 'draft_model' or 'eagle3', got None"),
        ({"method": "medusa", "model": "m"}, "method must be .* got 'medusa'"),
        ({"method": ["ngram"]}, "method must be"),
        ({"method": "eagle3"}, "model must be a hub name"),
        (NGRAM | {"model": "m"}, "'model' is not one of its keys"),
        (EAGLE | {"draft_tensor_parallel_size": 1}, "'draft_tensor_parallel_size' is not one"),
        (NGRAM | {"num_speculative_tokens": 0}, "num_speculative_tokens must be"),
        (NGRAM | {"num_speculative_tokens": 33}, "num_speculative_tokens must be"),
        (NGRAM | {"prompt_lookup_min": 4, "prompt_lookup_max": 3}, "prompt_lookup_min must be"),
        (NGRAM | {"adaptive": "no"}, "adaptive must be"),
    ],
)
def test_a_bad_config_is_refused_before_anything_is_loaded(config, fault):
    with pytest.raises(ValueError, match=f"speculative_config.*{fault}"):
        LLM("no/such-model", speculative_config=config)


def assert_refused(fault, config, target=TINY_LLAMA):
    with pytest.raises(ValueError, match=f"speculative_config: .*{fault}"):
        LLM(target, speculative_config=config)


def test_a_draft_with_another_tokenizer_is_refused(with_tokenizer, tmp_path):
    byte_tokenizer.write(draft := edited("llama", tmp_path))
    model = read_json(draft / "tokenizer.json")["model"]
    first, second = list(vocab := model["vocab"])[7:9]
    vocab |= {first: vocab[second], second: vocab[first]}
    edit_json(draft / "tokenizer.json", model=model)
    assert_refused("llama has another tokenizer .*: token 7 is", {"model": draft}, with_tokenizer)


def test_a_draft_that_does_not_suit_its_target_is_refused():
    def abstract(kind, folder, **changes):
        config = read_json(folder / "config.json") | changes
        return {"model": nnx.eval_shape(lambda: kind(config, rngs=nnx.Rngs(0)))}

    class Scaled(Llama):
        def __call__(self, batch, caches=None):
            hidden, caches = super().__call__(batch, caches)
            return 2 * hidden, caches

    class WithoutItsOutput(Llama):
        def hidden_states(self, batch, caches=None):
            states, caches = super().hidden_states(batch, caches)
            return states[:-1], caches

        def __call__(self, batch, caches=None):
            states, caches = super().hidden_states(batch, caches)
            return states[-1], caches

    class NotANumber(WithoutItsOutput):
        def hidden_states(self, batch, caches=None):
            states, caches = Llama.hidden_states(self, batch, caches)
            return [*states[:-1], states[-1] * float("nan")], caches

    head, model = HEADS / "original", from_pretrained(TINY_LLAMA)
    shallow = abstract(Eagle3, head, eagle_aux_hidden_state_layer_ids=[0, 1, 2])
    for kind in (WithoutItsOutput, NotANumber):
        model.__class__ = kind
        assert_refused("the last of hidden_states must be", shallow, model)
    with pytest.raises(ValueError, match="is a draft head and no whole model"):
        LLM(head)
    assert_refused("vocab_size of 2000", abstract(Llama, TINY_LLAMA, vocab_size=2000))
    assert_refused("hidden_size 32, and this one has 64", abstract(Eagle3, head, hidden_size=32))
    deep = abstract(Eagle3, head, eagle_aux_hidden_state_layer_ids=[1, 2, 9])
    assert_refused(r"\[1, 2, 9\], but its target has 3 layers", deep)
    assert_refused("method must be 'eagle3'", EAGLE | {"method": "draft_model"})
    assert_refused("not an EAGLE-3 head", EAGLE | {"model": TINY / "qwen3"})
    assert_refused("Scaled has no hidden_states", EAGLE, abstract(Scaled, TINY_LLAMA)["model"])
