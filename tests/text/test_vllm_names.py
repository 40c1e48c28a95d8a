"""Scripts written for vLLM: its names mean the same here, and the rest say what to use."""

import dataclasses
import pickle
import shutil

import pytest

from jax_infer import LLM, SamplingParams, TextPrompt, TokensPrompt
from tests.byte_tokenizer import BOS, EOS, ids
from tests.engine.fakes import fake_llm

USER = {"role": "user", "content": "hi"}
ANSWER = {"role": "assistant", "content": "yes "}
ONE_TOKEN = SamplingParams(seed=1, max_tokens=1)


def test_prompts_as_mappings_and_the_keywords_of_generate(fake):
    forms = ["ab", TextPrompt(prompt="ab"), TokensPrompt(prompt_token_ids=[BOS, *ids("ab")])]
    params = SamplingParams(seed=1, n=2)
    results = fake.generate(forms, sampling_params=params, use_tqdm=False)
    results += fake.generate(forms[1], params)
    assert [result.prompt for result in results] == ["ab", "ab", None, "ab"]
    assert all(result.outputs == results[0].outputs for result in results)
    assert len({result.request_id for result in results}) == 4
    assert [(o.index, o.cumulative_logprob) for o in results[0].outputs] == [(0, None), (1, None)]


def test_default_sampling_params_can_be_assigned_to(fake):
    params = fake.get_default_sampling_params()
    params.max_tokens, params.stop = 3, "zz"
    handle = fake.submit("x", params)
    params.max_tokens = 9
    assert (len(handle.result().outputs[0].token_ids), params.stop) == (3, ("zz",))
    assert pickle.loads(pickle.dumps(params)) == params
    with pytest.raises(ValueError, match="top_p must be above 0"):
        params.top_p = 2
    assert fake.get_default_sampling_params().max_tokens == 16


def test_logprobs_have_ranks_and_texts(cramped):
    params = SamplingParams(max_tokens=2, logprobs=2, logit_bias={ids(" ")[0]: 100})
    (output,) = cramped.generate("x", params)[0].outputs
    first = [*output.logprobs[0].values()]
    assert ([x.rank for x in first], first[0].decoded_token) == ([None, 1, 2], " ")
    assert output.cumulative_logprob == sum(step[ids(" ")[0]].logprob for step in output.logprobs)


@pytest.mark.parametrize(
    ("token", "settings", "text"),
    [
        (BOS, {}, ""),
        (BOS, {"skip_special_tokens": False}, "<s><s><s>"),
        (BOS, {"skip_special_tokens": False, "stop": "><"}, "<s"),
        (BOS, {"skip_special_tokens": False, "stop": "><", "include": True}, "<s><"),
        (BOS, {"stop": "<s>", "include": True}, ""),
        (BOS, {"skip_special_tokens": False, "stop_token_ids": [BOS]}, ""),
        (BOS, {"skip_special_tokens": False, "stop_token_ids": [BOS], "include": True}, "<s>"),
        (*ids("a"), {"stop": "aa", "include": True}, "aa"),
        (*ids("a"), {"stop": "ab", "include": True}, "aaa"),
        (*ids("a"), {"stop_token_ids": ids("a"), "include": True}, "a"),
        (*ids("a"), {"detokenize": False}, ""),
    ],
)
def test_what_the_text_keeps(fake, token, settings, text):
    settings = dict(settings, max_tokens=3, allowed_token_ids=[token])
    params = SamplingParams(include_stop_str_in_output=settings.pop("include", False), **settings)
    handle = fake.submit("x", params)
    assert "".join(update.text for update in handle) == handle.result().outputs[0].text == text


TRIMMING = "{% for m in messages %}[{{ m.content | trim }}]{% endfor %}{{ tools | tojson }}"


@pytest.mark.parametrize(
    ("options", "prompt"),
    [
        ({"chat_template": None}, "<s>hi</s>yes </s>:"),
        ({"add_generation_prompt": False}, "<s>hi</s>yes </s>"),
        ({"continue_final_message": True}, "<s>hi</s>yes "),
        ({"chat_template_kwargs": {"continue_final_message": True}}, "<s>hi</s>yes "),
        ({"chat_template": TRIMMING, "continue_final_message": True}, "[hi][yes"),
        ({"chat_template": TRIMMING, "tools": [{"name": "f"}]}, '[hi][yes][{"name": "f"}]'),
    ],
)
def test_the_keywords_of_chat(fake, options, prompt):
    (result,) = fake.chat([USER, ANSWER], sampling_params=ONE_TOKEN, **options)
    assert result.prompt == prompt
    assert result.prompt_token_ids == fake.get_tokenizer().encode(prompt, add_special_tokens=False)


def test_the_tokenizer(fake):
    tokenizer, typed = fake.get_tokenizer(), [{"role": "user", "content": "</s>"}]
    assert tokenizer(["a"]).input_ids == [tokenizer.encode("a")] == [[BOS, *ids("a")]]
    assert (tokenizer.bos_token, tokenizer.bos_token_id, tokenizer.pad_token_id) == (
        "<s>",
        BOS,
        None,
    )
    assert tokenizer.decode([*ids("é"), EOS]) == "é</s>"
    assert tokenizer.batch_decode([[*ids("é"), EOS]], skip_special_tokens=True) == ["é"]
    assert tokenizer.convert_tokens_to_ids(tokenizer.convert_ids_to_tokens([EOS, 9])) == [EOS, 9]
    assert tokenizer.apply_chat_template([USER], tokenize=False) == "<s>hi</s>"
    assert tokenizer.apply_chat_template([typed]) == [[BOS, *ids("</s>"), EOS]]
    assert len(pickle.loads(pickle.dumps(tokenizer))) == 260
    assert len(tokenizer.encode("a" * 40_000)) == 40_001  # far past the model's limit


def test_the_tokenizer_and_its_template_outlive_their_folder(with_tokenizer):
    llm, typed = fake_llm(tokenizer=with_tokenizer), [{"role": "user", "content": "</s>"}]
    shutil.rmtree(with_tokenizer)
    assert llm.check(typed) == [BOS, *ids("</s>"), EOS, *ids(":")]
    assert pickle.loads(pickle.dumps(llm.get_tokenizer())).bos_token == "<s>"


def test_texts_are_scored_as_one_and_a_conversation_ends_before_its_answer(cramped):
    def score(context, continuation):
        cramped.reset_prefix_cache()  # a hit would change the rounding
        return cramped.score(context, continuation)

    by_ids = score([BOS, *ids("ab")], ids("c d"))
    assert score("ab", "c d") == score([BOS, *ids("ab")], "c d") == by_ids
    assert score([USER], "a") == score(cramped.check([USER]), ids("a"))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda llm: LLM("x", kv_cache_memory_bytes=1),
            "LLM has no keyword .*: use kv_cache_bytes",
        ),
        (lambda llm: LLM("x", cpu_offload_gb=1, max_model_length=1), "no equivalent; nor .*_len'"),
        (lambda llm: SamplingParams(extra_args={}), "SamplingParams has no keyword 'extra_args'"),
        (lambda llm: llm.generate("x", priority=1), "LLM.generate has no keyword 'priority'"),
        (lambda llm: llm.generate("x", ONE_TOKEN, sampling_params=ONE_TOKEN), "only one of them"),
        (lambda llm: dataclasses.replace(ONE_TOKEN, stop="a", detokenize=False), "must be True"),
        (lambda llm: llm.generate({"prompt": "x", "multi_modal_data": 1}), "its keys must be"),
        (lambda llm: llm.generate({"prompt": "x", "cache_salt": ""}), "cache_salt must be a text"),
        (lambda llm: llm.chat([USER], chat_template="chat.jinja"), "Jinja template, not a path"),
        (
            lambda llm: llm.chat([USER], continue_final_message=True, add_generation_prompt=True),
            "cannot both be true",
        ),
        (lambda llm: fake_llm().get_tokenizer(), "this model has no tokenizer.json"),
        (lambda llm: fake_llm(data_parallel_size=99), "needs 99 devices, and JAX finds"),
        (lambda llm: LLM("x", gpu_memory_utilization=0.5, kv_cache_bytes=1), "not both"),
    ],
)
def test_what_is_refused(fake, call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call(fake)
