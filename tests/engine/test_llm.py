import functools
import gc
import json
import re
import weakref
from unittest import mock

import chex
import jax
import jax.extend
import numpy as np
import pytest
from flax import nnx

from jax_infer import LLM, BatchState, Limits, SamplingParams, ops
from jax_infer.models import Llama
from tests.byte_tokenizer import ids
from tests.engine.fakes import assert_idle
from tests.support import (
    KERNEL,
    ON_HOPPER,
    TINY_LLAMA,
    TINY_PAGE_BYTES,
    chosen_logprobs,
    core_of,
    edit_json,
    read_json,
    tiny_cases,
)

CASE = tiny_cases()[1]
PROMPT, TOKENS = CASE["prompt_token_ids"], CASE["token_ids"]
GREEDY = SamplingParams(temperature=0)


def outputs(llm, prompts, params=None):
    return [result.outputs[0] for result in llm.generate(prompts, params)]


def tokens(llm, prompts, params=None):
    return [output.token_ids for output in outputs(llm, prompts, params)]


def wide_headed(dtype):
    """A model whose heads are large enough for the kernels."""
    changes = {"head_dim": 64, "num_attention_heads": 3, "num_key_value_heads": 1}
    changes |= {"num_hidden_layers": 1, "initializer_range": 0.1, "max_position_embeddings": 384}
    config = read_json(TINY_LLAMA / "config.json") | changes
    return Llama(config, rngs=nnx.Rngs(0), dtype=dtype)


@pytest.mark.kernel
@pytest.mark.parametrize(
    ("dtype", "tolerance"),
    [pytest.param("float32", 1e-4, marks=pytest.mark.slow_to_interpret), ("bfloat16", 0.03)],
)
@pytest.mark.slow
def test_each_kernel_runs_and_agrees_with_xla(kernels_run, dtype, tolerance):
    """On a GPU the batch also shrinks, which moves the last request."""
    model, prompts = wide_headed(dtype), [[5]] * 8 * ON_HOPPER + [list(range(63))]
    asking = functools.partial(SamplingParams, seed=1, repetition_penalty=1.2, logprobs=0)
    params = [asking(max_tokens=2 if len(prompt) == 1 else 4) for prompt in prompts]
    limits = {"max_num_seqs": len(prompts), "max_num_batched_tokens": 48}
    expected = outputs(LLM(model, implementation="xla", **limits), prompts, params)
    assert not kernels_run()

    llm = LLM(model, implementation=None if ON_HOPPER else KERNEL, **limits)
    actual = outputs(llm, prompts, params)
    kernels = {"split_qkv_into_cache", "paged_attention", "summarise_logits"}
    through_xla = {"ragged_paged_attention", "fused_linear"}
    if dtype != "float32":
        kernels, through_xla = {*kernels, *through_xla, "join_attention"}, set()
    kernels |= {"sample_tokens", "segment_ids", "segment_positions", *["move_rows"] * ON_HOPPER}
    assert kernels_run() == kernels
    assert {op for op, used in llm.implementations.items() if used != KERNEL} == through_xla
    for one, other in zip(actual, expected, strict=True):
        assert one.token_ids == other.token_ids
        chex.assert_trees_all_close(chosen_logprobs(one), chosen_logprobs(other), atol=tolerance)


@pytest.mark.kernel
@pytest.mark.skipif(not ON_HOPPER, reason="slow to interpret")
def test_many_samples_of_a_prompt_reach_the_kernel_that_reads_it_once(kernels_run):
    config = read_json(TINY_LLAMA / "config.json") | {"max_position_embeddings": 384}
    config |= {"head_dim": 64, "num_attention_heads": 16, "num_key_value_heads": 8}
    llm = LLM(Llama(config, rngs=nnx.Rngs(0), dtype="bfloat16"), max_num_seqs=64)
    prompts = np.random.default_rng(0).integers(0, 200, (64, 250))
    params = functools.partial(SamplingParams, seed=1, max_tokens=9, logprobs=0, ignore_eos=True)
    llm.generate(prompts, params())
    assert "bundled_attention" not in kernels_run()

    def rollouts():
        llm.reset_prefix_cache()
        return llm.generate(prompts[:8], params(n=8))

    bundled = rollouts()
    assert "bundled_attention" in kernels_run()
    core_of(llm)._runner._buckets.shared_prefix_rows.clear()
    assert rollouts() == bundled


@pytest.mark.slow
def test_attention_is_told_when_a_step_shares_much(argmax_sampler):
    llm = LLM(TINY_LLAMA, max_num_seqs=4)
    core_of(llm)._runner._buckets.shared_prefix_rows = [4]
    with mock.patch.object(ops, "paged_attention", wraps=ops.paged_attention) as attend:
        for length, shared in [(9, False), (200, True)]:
            llm.generate([5] * length, SamplingParams(n=4, max_tokens=3, ignore_eos=True))
            assert attend.call_args.kwargs["shared_prefixes"] == shared


@pytest.mark.kernel
def test_only_kernels_that_admit_the_model_are_used():
    expected = dict.fromkeys(["paged_attention", "ragged_paged_attention", "fused_linear"], "xla")
    expected |= dict.fromkeys(
        ["segment_ids", "apply_rope", "split_qkv_into_cache", "sample_tokens", "permute_rows"],
        KERNEL,
    )
    assert LLM(TINY_LLAMA, implementation=KERNEL).implementations == expected


def test_a_stop_token_ends_its_own_request_only(tiny):
    stop = SamplingParams(temperature=0, stop_token_ids=[TOKENS[3]])
    stopped, free = outputs(tiny, [PROMPT] * 2, [stop, GREEDY])
    assert stopped.token_ids == TOKENS[: TOKENS.index(TOKENS[3]) + 1]
    assert (stopped.finish_reason, stopped.logprobs, stopped.text) == ("stop", None, "")
    assert (free.token_ids, free.finish_reason) == (TOKENS, "length")


@pytest.mark.usefixtures("argmax_sampler")
def test_requests_that_stop_early_hand_on_their_rows():
    llm = LLM(TINY_LLAMA, max_num_seqs=2)
    ends = [TOKENS.index(token) + 1 for token in TOKENS[::2]]
    params = [SamplingParams(temperature=0, stop_token_ids=[token]) for token in TOKENS[::2]]
    assert tokens(llm, [PROMPT] * len(params), params) == [TOKENS[:end] for end in ends]


@pytest.mark.usefixtures("argmax_sampler")
def test_eos_comes_from_both_config_files(folder):
    later = next(token for token in TOKENS if token != TOKENS[0])
    edit_json(folder / "config.json", eos_token_id=TOKENS[0])
    edit_json(folder / "generation_config.json", eos_token_id=[later], do_sample=False)
    llm = LLM(folder)
    assert tokens(llm, [PROMPT]) == [TOKENS[:1]]
    assert tokens(llm, [PROMPT + TOKENS[: TOKENS.index(later)]]) == [[later]]
    assert tokens(llm, [PROMPT], SamplingParams(temperature=0, ignore_eos=True)) == [TOKENS]


def test_generation_config_gives_the_defaults(folder):
    settings = {"temperature": 0.6, "top_p": 0.9, "repetition_penalty": 1.1}
    edit_json(folder / "generation_config.json", max_new_tokens=5, top_k=None, **settings)
    llm = LLM(folder)
    (folder / "generation_config.json").unlink()  # it was read with the model
    assert llm.default_params == SamplingParams(max_tokens=5, **settings)


def test_generation_config_matters_only_when_it_is_used(folder, caplog):
    edit_json(folder / "generation_config.json", num_beams=4, typical_p=1.0, top_p=0)
    llm = LLM(folder)
    assert not caplog.messages
    with pytest.raises(ValueError, match=r"generation_config\.json: top_p must be"):
        llm.generate([[1]])
    assert "does not apply num_beams from" in caplog.text
    edit_json(folder / "generation_config.json", do_sample=False)
    assert LLM(folder).default_params == SamplingParams(temperature=0, max_tokens=None)


@pytest.mark.slow
def test_generation_config_can_ban_tokens_and_set_a_minimum(folder):
    def generated(limits=Limits(), **settings):  # noqa: B008
        (folder / "generation_config.json").write_text(json.dumps({"do_sample": False} | settings))
        return tokens(LLM(folder, max_num_seqs=1, limits=limits), [PROMPT])[0]

    assert generated(eos_token_id=TOKENS[0], bad_words_ids=[TOKENS[:1]]) == TOKENS[:1]
    assert len(generated(eos_token_id=TOKENS[0], min_new_tokens=20)) == 20
    assert len(generated(min_new_tokens=20, max_new_tokens=3)) == 3
    banned = generated(bad_words_ids=[TOKENS[:2]])
    assert (banned[0], banned[1] != TOKENS[1]) == (TOKENS[0], True)
    for limits in (Limits(), Limits(bad_word_tokens=8)):
        assert generated(limits, suppress_tokens=[*range(9), *range(10, 300)]) == [9] * 16


def test_generation_config_can_stop_at_a_text(with_tokenizer):
    settings = {"stop_strings": "ab", "suppress_tokens": list({*range(257)} - {*ids("ab")})}
    edit_json(with_tokenizer / "generation_config.json", max_new_tokens=200, **settings)
    (output,) = outputs(LLM(with_tokenizer, seed=0, max_num_seqs=1), "x")
    assert (output.stop_reason, output.token_ids[-2:]) == ("ab", ids("ab"))


@pytest.mark.usefixtures("argmax_sampler")
def test_without_settings_a_chat_runs_to_its_end_and_a_prompt_gets_16_tokens(with_tokenizer):
    edit_json(with_tokenizer / "generation_config.json", do_sample=False)
    messages = [{"role": "user", "content": "hi"}]
    for cache_bytes, length in ((None, 256), (TINY_PAGE_BYTES, 65)):
        llm = LLM(with_tokenizer, max_num_seqs=1, kv_cache_bytes=cache_bytes)
        (result,) = llm.chat(messages)
        assert len(result.prompt_token_ids + result.outputs[0].token_ids) == length
        assert "".join(llm.stream(messages)) == result.outputs[0].text
    list(stream := llm.stream("hi"))
    for result in (stream.result, *llm.generate("hi"), *llm.chat(messages, SamplingParams())):
        assert len(result.outputs[0].token_ids) == 16


@pytest.mark.usefixtures("argmax_sampler")
def test_output_ends_at_max_model_len():
    llm = LLM(TINY_LLAMA, max_model_len=len(PROMPT) + 3)
    for max_tokens in (None, 100):
        (output,) = outputs(llm, [PROMPT], SamplingParams(temperature=0, max_tokens=max_tokens))
        assert (output.token_ids, output.finish_reason) == (TOKENS[:3], "length")


def test_seeds(tiny):
    seeded, free = SamplingParams(seed=7), SamplingParams()
    together = tokens(tiny, [[1], [1], PROMPT], [free, free, seeded])
    assert together[0] != together[1]
    assert tokens(tiny, [PROMPT], seeded) == together[2:]

    first, second = LLM(TINY_LLAMA, seed=2**40), LLM(TINY_LLAMA, seed=2**40)
    once = tokens(first, [[1]])
    assert tokens(second, [[1]]) == once != tokens(first, [[1]])


def test_prompts_in_every_form(tiny):
    for prompts in (
        PROMPT,
        [tuple(PROMPT)],
        np.array(PROMPT),
        np.array([PROMPT]),
        list(np.array(PROMPT)),
    ):
        (result,) = tiny.generate(prompts, GREEDY)
        assert (result.prompt, result.prompt_token_ids) == (None, PROMPT)
        assert result.outputs[0].token_ids == TOKENS
    assert tiny.generate([]) == []


def test_only_the_buckets_in_use_are_compiled_and_each_once(compilations):
    llm = LLM(TINY_LLAMA, max_num_seqs=4)
    compilations.clear()
    llm.generate([[1, 2]] * 3, GREEDY)
    # Two steps, a draw, an insert, and with the kernels a loop of steps.
    assert 3 <= llm.stats.compilations == len(compilations) <= 4 + ON_HOPPER
    compilations.clear()
    llm.generate(
        [[1, 2, 3]] * 4, SamplingParams(temperature=2, top_k=3, logprobs=0, seed=1, ignore_eos=True)
    )
    assert not compilations


@pytest.mark.usefixtures("argmax_sampler")
@pytest.mark.slow
def test_nan_ends_a_request_and_harms_no_other():
    model = wide_headed("float32")
    params = SamplingParams(temperature=0, max_tokens=3)
    expected = tokens(LLM(model), [[1, 2]], params)
    model.embed_tokens.embedding[9] = np.nan
    llm = LLM(model, max_num_seqs=2)
    bad, *good = outputs(llm, [[9] * 40, *[[1, 2]] * 3], params)
    assert (bad.token_ids, bad.finish_reason) == ([], "error")
    assert [output.token_ids for output in good] == expected * 3


@pytest.mark.usefixtures("argmax_sampler")
def test_the_caches_go_with_the_llm():
    gc.disable()
    try:
        llm = LLM(TINY_LLAMA)
        llm.generate([[1]], SamplingParams(max_tokens=1))
        assert_idle(llm)
        cache = weakref.ref(jax.tree.leaves(core_of(llm)._runner._batch.caches)[0])
        del llm
        assert cache() is None
    finally:
        gc.enable()


def test_the_programs_go_with_the_llm():
    def programs_after_another():
        llm = LLM(TINY_LLAMA, max_num_seqs=1)
        llm.generate([1, 2], SamplingParams(prompt_logprobs=0))
        assert_idle(llm)
        del llm
        gc.collect()
        return len(jax.extend.backend.get_backend().live_executables())

    assert programs_after_another() >= programs_after_another()


def test_traced_values_and_plain_arrays_are_told_what_to_do(tiny):
    ids, create = np.array([[1, 2]]), functools.partial(BatchState.create, vocab_size=4, max_len=4)
    for call in (
        lambda x: create(x, GREEDY),
        lambda x: create([[x[0, 0], 2]], GREEDY),
        lambda x: create([[1]], GREEDY, eos_token_ids=x[0]),
        lambda x: create([[1]], GREEDY).insert(0, x[0], GREEDY),
        tiny.generate,
    ):
        with pytest.raises(ValueError, match=r"is traced, .* outside jit"):
            jax.jit(call)(ids)
    with pytest.raises(ValueError, match=r"got ndarray: .*Batch\.pack\(token_ids, lengths\)"):
        wide_headed("float32")(ids)


@pytest.mark.slow
def test_with_64_bit_types_enabled():
    with jax.enable_x64():
        assert tokens(LLM(TINY_LLAMA), [PROMPT], SamplingParams(top_k=1)) == [TOKENS]


@pytest.mark.parametrize(
    ("limits", "prompt", "message"),
    [
        ({}, [], "prompt 1 is empty"),
        ({}, [257], "each of prompt 1 must be from 0 to 256, got 257"),
        ({}, None, "prompt 1 must be a text or a list of token ids"),
        ({}, "text", "no tokenizer.json"),
        ({}, [1] * 256, "prompt 1 is too long: its 256 tokens leave no room"),
        ({"kv_cache_bytes": 50_000}, [1] * 60, "need 75 tokens of KV cache, which holds 64"),
    ],
)
def test_a_bad_prompt_is_refused_before_any_work(limits, prompt, message):
    llm = LLM(TINY_LLAMA, **limits)
    with pytest.raises(ValueError, match=re.escape(message)):
        llm.generate([[1], prompt])
    assert llm.stats.compilations == 0


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("dtype", "int8"),
        ("max_model_len", 257),
        ("max_num_seqs", 0),
        ("max_num_batched_tokens", 0),
        ("kv_cache_bytes", 100),
        ("seed", -1),
        ("tokenizer", 3),
        ("limits", 3),
        ("implementation", "fast"),
        ("compilation_cache", True),
    ],
)
def test_a_bad_option_is_refused_by_name(name, value):
    with pytest.raises(ValueError, match=f"{name} must be"):
        LLM(TINY_LLAMA, **{name: value})


def test_a_models_dtype_is_not_silently_overridden():
    with pytest.raises(ValueError, match="the model's own, float32"):
        LLM(wide_headed("float32"), dtype="bfloat16")
