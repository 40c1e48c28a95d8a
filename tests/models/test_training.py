"""Beside a trainer: the same model without caches, new weights, and memory given back."""

import gc
import re
import weakref

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from jax_infer import LLM, SamplingParams
from jax_infer.models import Batch, from_pretrained
from tests.engine.fakes import stepped_by_hand
from tests.support import (
    TINY,
    TINY_LLAMA,
    as_in,
    assert_reference,
    chosen_logprobs,
    core_of,
    edit_json,
    tiny_cases,
)

CASE = tiny_cases()[0]
LETTERS = as_in(CASE, allowed_token_ids=range(65, 91))


def every_logprob(model, batch):
    return jax.nn.log_softmax(model.logits(model(batch)[0]))


def packed(prompts, outputs):
    """A padded batch, and the places and ids of the tokens that were generated."""
    lengths = np.array([len(p) + len(o) for p, o in zip(prompts, outputs, strict=True)])
    ids = np.concatenate([p + o for p, o in zip(prompts, outputs, strict=True)] + [[-1] * 5])
    ends = zip(lengths.cumsum(), map(len, outputs), strict=True)
    places = np.concatenate([np.arange(end - new, end) for end, new in ends])
    return Batch.pack(ids, lengths), (places - 1, ids[places])


SLOW_TO_DIFFERENTIATE = ["gemma4", "gemma4_moe", "gpt_oss", "nemotron_h", "qwen3_5_moe"]


@pytest.mark.parametrize(
    "name",
    ["llama", "qwen3", "bamba"]
    + [pytest.param(name, marks=pytest.mark.slow) for name in SLOW_TO_DIFFERENTIATE],
)
def test_without_caches_a_model_gives_the_reference_and_its_gradient(name):
    model, cases = from_pretrained(TINY / name, dtype="float32"), tiny_cases(name)[:4]
    batch, generated = packed(*([c[k] for c in cases] for k in ("prompt_token_ids", "token_ids")))

    def loss(model):
        logprobs = every_logprob(model, batch)[generated]
        return -logprobs.mean(), logprobs

    step = nnx.jit(nnx.value_and_grad(loss, has_aux=True))
    (before, logprobs), gradients = step(model)
    np.testing.assert_allclose(logprobs, np.concatenate([c["logprobs"] for c in cases]), atol=1e-4)

    slopes = jax.device_get(jax.tree.leaves(gradients))
    assert all(slope.any() for slope in slopes)
    rate = 1e-3 / sum((slope**2).sum() for slope in slopes)
    weights = jax.device_get(nnx.state(model, nnx.Param))
    nnx.update(model, jax.tree.map(lambda x, g: x - rate * np.asarray(g), weights, gradients))
    assert before - step(model)[0][0] == pytest.approx(1e-3, rel=0.05)


@pytest.fixture(scope="module")
def engine():
    return LLM(TINY_LLAMA, max_num_seqs=4, max_num_batched_tokens=64)


@pytest.fixture
def model():
    return from_pretrained(TINY_LLAMA, dtype="float32")


@pytest.fixture
def llm(engine, model):
    engine.update_weights(model)
    return engine


def changed(model):
    return jax.tree.map(lambda x: x * 0.9, nnx.state(model, nnx.Param))


def as_orbax_restores(state):
    return jax.tree.map(lambda x: {"value": x}, nnx.to_pure_dict(state))


def assert_as_at_first(llm):
    assert_reference(*llm.generate(CASE["prompt_token_ids"], as_in(CASE)), CASE)


@pytest.mark.parametrize("temperature", [1, 0.7])
def test_rollout_logprobs_are_the_training_passs(llm, model, temperature):
    nnx.update(model, changed(model))
    llm.update_weights(nnx.state(model))
    prompts = [case["prompt_token_ids"] for case in tiny_cases()]
    params = SamplingParams(temperature=temperature, logprobs=0, logprobs_mode="processed")
    outputs = [result.outputs[0] for result in llm.generate(prompts, params)]
    batch, generated = packed(prompts, [output.token_ids for output in outputs])
    trained = jax.nn.log_softmax(nnx.jit(every_logprob)(model, batch) / temperature)[generated]
    np.testing.assert_allclose(np.concatenate([*map(chosen_logprobs, outputs)]), trained, atol=1e-4)


@pytest.mark.parametrize(
    "form", [lambda state: state, nnx.to_pure_dict, jax.device_get, as_orbax_restores]
)
def test_new_weights_compile_nothing(llm, model, form, compilations):
    assert_as_at_first(llm)
    other, first = form(changed(model)), form(nnx.state(model, nnx.Param))
    compilations.clear()
    llm.update_weights(other)
    with pytest.raises(AssertionError):
        assert_as_at_first(llm)
    llm.release_cache()
    llm.update_weights(first)
    assert_as_at_first(llm)
    assert not compilations


def test_the_trainers_arrays_are_shared_kept_and_let_go(llm, model):
    state = changed(model)
    llm.update_weights(state)
    llm.generate([1])
    llm.release_cache()
    pointers = {x.unsafe_buffer_pointer() for x in jax.tree.leaves(state)}  # none was donated
    assert pointers < {x.unsafe_buffer_pointer() for x in core_of(llm)._runner.weights.arrays}
    held = weakref.ref(core_of(llm)._runner.weights.arrays[0])
    llm.update_weights(model)
    del state
    gc.collect()
    assert held() is None


def test_weights_that_the_trainer_donated_are_named(llm, model):
    llm.update_weights(state := changed(model))
    jax.tree.leaves(state)[0].delete()
    with pytest.raises(
        ValueError, match=r"embedding has been deleted.* pass the new one to update_weights"
    ):
        llm.generate([1])
    with pytest.raises(ValueError, match=r"embed_tokens\.embedding has been deleted"):
        llm.update_weights(state)
    llm.update_weights(model)
    assert_as_at_first(llm)


def test_the_engine_keeps_a_rope_table_of_its_own(model):
    llm = LLM(model, max_num_seqs=4, max_num_batched_tokens=64)
    model.rope.table[...].delete()  # as when a step donates the whole model
    llm.update_weights(nnx.state(model, nnx.Param))
    llm.update_weights(from_pretrained(TINY_LLAMA, dtype="float32", max_positions=8))
    assert_as_at_first(llm)


def test_a_weak_type_compiles_no_step(llm, model):
    assert_as_at_first(llm)
    before = llm.stats.compilations
    model.norm.scale.set_value(jnp.full(64, 0.5))
    llm.update_weights(model)
    llm.generate(CASE["prompt_token_ids"], as_in(CASE))
    assert llm.stats.compilations == before


def test_a_pretrained_model_has_the_stop_tokens_of_both_its_configs(folder):
    edit_json(folder / "config.json", eos_token_id=3)
    edit_json(folder / "generation_config.json", eos_token_id=[79])
    assert set(from_pretrained(folder).eos_token_ids) == {3, 79}


@pytest.mark.parametrize(
    ("norm", "message"),
    [
        ({"scale": np.ones(64, "float32"), "bias": np.ones(1)}, "the model has no norm.bias"),
        ({"scale": np.ones(65, "float32")}, "norm.scale must have shape [64], got [65]"),
        ({"scale": np.ones(64, jnp.bfloat16)}, "norm.scale must have dtype float32, got bfloat16"),
        ({"scale": "1"}, "norm.scale must be an array, got str"),
    ],
)
def test_a_mismatched_tree_is_refused_whole(llm, model, norm, message):
    with pytest.raises(ValueError, match=re.escape(f"nothing was updated: {message}")):
        llm.update_weights(nnx.to_pure_dict(changed(model)) | {"norm": norm})
    assert_as_at_first(llm)


def test_a_request_under_way_goes_on_with_the_new_weights_alone(llm, model):
    (before,) = llm.generate(CASE["prompt_token_ids"], LETTERS)[0].outputs
    with stepped_by_hand(llm) as step:
        handle = llm.submit(CASE["prompt_token_ids"], LETTERS)
        while not handle._sequences[0].token_ids:
            step()
        nnx.update(model, changed(model))
        llm.update_weights(model)
    (output,) = handle.result().outputs
    batch, generated = packed([CASE["prompt_token_ids"]], [output.token_ids])
    new = nnx.jit(every_logprob)(model, batch)[generated]
    # One token had been read, and another step was in flight, or with the kernels a loop of them.
    old, version = 1 + core_of(llm)._capacity.decode_steps(1), llm.weight_version
    assert old < len(new)
    assert output.weight_versions == [version - 1] * old + [version] * (len(new) - old)
    actual = chosen_logprobs(output)
    chex.assert_trees_all_close(actual[:old], chosen_logprobs(before)[:old], atol=1e-4)
    chex.assert_trees_all_close(actual[old:], new[old:], atol=1e-4)


def test_a_part_of_the_state_updates_that_part(llm, model):
    norm, version = {"scale": np.full(64, 3, "float32")}, llm.weight_version
    llm.update_weights({"norm": norm})
    model.norm.scale.set_value(jnp.asarray(norm["scale"]))
    (output,) = llm.generate(CASE["prompt_token_ids"], LETTERS)[0].outputs
    batch, generated = packed([CASE["prompt_token_ids"]], [output.token_ids])
    expected = nnx.jit(every_logprob)(model, batch)[generated]
    chex.assert_trees_all_close(chosen_logprobs(output), expected, atol=1e-4)
    with pytest.raises(ValueError, match="holds none of the model's weights"):
        llm.update_weights(nnx.state(model, nnx.LoRAParam))
    assert llm.weight_version == version + 1


def test_the_cache_is_given_back_and_a_request_outlives_that(llm):
    expected = llm.generate(CASE["prompt_token_ids"], as_in(CASE, logprobs=None))
    runner = core_of(llm)._runner
    with stepped_by_hand(llm) as step:
        handle = llm.submit(CASE["prompt_token_ids"], as_in(CASE, logprobs=None))
        step(5)
        arrays = jax.tree.leaves((runner._batch.caches, runner._batch.state))
        llm.release_cache()
        llm.release_cache()
        step()
        assert all(x.is_deleted() for x in arrays)
        assert runner._batch.caches is None
    assert [handle.result()] == expected
