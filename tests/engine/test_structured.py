"""Structured output in the engine. The fake model writes any token that its mask allows."""

import json
import threading
from unittest import mock

import jsonschema
import llguidance
import pytest

from jax_infer import BatchState, SamplingParams
from jax_infer.text import compiling
from jax_infer.text.matcher import Matcher
from tests.byte_tokenizer import EOS, ids
from tests.engine.fakes import assert_idle, fake_llm, fake_tokens
from tests.support import core_of

SHORT = {"type": "string", "maxLength": 4}


def closed(**properties):
    fields = {"properties": properties, "required": list(properties)[:2]}
    return {"type": "object", "additionalProperties": False} | fields


SCHEMAS = [
    SHORT,
    {"type": "integer", "minimum": -17, "exclusiveMaximum": 900, "multipleOf": 7},
    {"type": "number", "minimum": 0.5, "maximum": 2.25},
    {"enum": [None, 1.5, 'é"\n', {"a": [1]}]},
    {"type": "string", "pattern": r"^[A-Z]\d{2}(-\w{1,3})?$"},
    {"type": "string", "format": "ipv4"},
    {"type": "array", "prefixItems": [{"const": 1}], "items": SHORT, "minItems": 2, "maxItems": 3},
    closed(name=SHORT, ok={"type": ["boolean", "null"]}, tags={"enum": [[], ["a"]]}),
    {"allOf": [{"type": "integer", "minimum": 3}, {"maximum": 5}]},
    {
        "$defs": {"list": {"anyOf": [{"type": "null"}, closed(next={"$ref": "#/$defs/list"})]}},
        "$ref": "#/$defs/list",
    },
]


def constrained(form, **settings):
    return SamplingParams(structured_outputs=form, **{"max_tokens": None} | settings)


def test_500_outputs_over_varied_schemas_validate(fake):
    forms = [{"json": schema, "whitespace_pattern": " "} for schema in SCHEMAS]
    results = fake.generate(["a"] * 10, [constrained(form, n=50, seed=0) for form in forms])
    for schema, result in zip(SCHEMAS, results, strict=True):
        validator = jsonschema.Draft202012Validator(
            schema, format_checker=jsonschema.FormatChecker()
        )
        assert len({output.text for output in result.outputs}) > 2
        for output in result.outputs:
            validator.validate(json.loads(output.text))
            assert (output.finish_reason, output.token_ids[-1]) == ("stop", EOS)
    assert_idle(fake)


@pytest.mark.parametrize(
    "options",
    [
        {"loops": True},
        {"name": "bamba", "speculative_config": {"method": "ngram", "adaptive": False}},
    ],
    ids=["loops", "rounds"],
)
def test_other_ways_to_step_change_no_output(fake, tokenizer_folder, options):
    llm = fake_llm(tokenizer=tokenizer_folder, max_num_seqs=4, **options)
    forms = [{"regex": "[a-z]{30,}"}, None, {"json": SCHEMAS[7]}, {"choice": ["a"]}, None]
    params = [constrained(f, seed=i, max_tokens=20 + 9 * i) for i, f in enumerate(forms * 2)]
    actual, expected = (
        [result.outputs[0].token_ids for result in engine.generate(["a"] * 10, params)]
        for engine in (llm, fake)
    )
    assert actual == expected
    assert llm.stats.accepted_tokens > 100 or "loops" in options
    assert_idle(llm)


def test_a_regex_outweighs_a_bias_and_leaves_its_neighbour_alone(cramped):
    bias = {"logit_bias": {ids("a")[0]: 100}, "seed": 0}
    free = SamplingParams(seed=1, max_tokens=30)
    (alone,) = cramped.generate("b", free)
    held, other = cramped.generate(["a", "b"], [constrained({"regex": "(ab){8}"}, **bias), free])
    assert (held.outputs[0].text, held.outputs[0].finish_reason) == ("ab" * 8, "stop")
    assert other.outputs[0].token_ids == alone.outputs[0].token_ids
    assert cramped.generate("b", free)[0].outputs[0].token_ids == alone.outputs[0].token_ids


def test_masks_are_filled_while_the_forward_pass_runs(cramped, monkeypatch):
    batch, events = core_of(cramped)._runner._batch, []

    def watch(name):
        method = getattr(batch, name)
        monkeypatch.setattr(batch, name, lambda *args: events.append(name) or method(*args))

    for name in ("forward", "read", "mask", "draw"):
        watch(name)
    cramped.generate("a", constrained({"regex": "a+"}, max_tokens=2, logit_bias={EOS: -100}))
    assert events == ["forward", "mask", "draw", "forward", "read", "mask", "draw", "read"]


def test_after_an_open_think_tag_the_schema_holds_from_its_end(fake):
    wanted = iter([*ids("Hm, {\n1</think>\n"), *[None] * 9])

    def following(history, seed, count, allowed):
        return [token if (token := next(wanted)) in allowed else allowed[-1]]

    with mock.patch("tests.engine.fakes.fake_tokens", following):
        (result,) = fake.generate("a<think>", constrained({"json": {"type": "boolean"}}))
    assert result.outputs[0].text == "Hm, {\n1</think>\ntrue"


def test_a_grammar_that_fails_on_the_way_is_an_error_and_no_stop(fake, monkeypatch):
    limits = llguidance.LLParserLimits(max_lexer_states=20, verbose_errors=False)
    monkeypatch.setattr(compiling, "_LIMITS", limits)
    params = [constrained({"regex": "a{99}"}), SamplingParams(seed=1, max_tokens=99)]
    failed, other = (result.outputs[0] for result in fake.generate([[1], [1]], params))
    assert (failed.finish_reason, 0 < len(failed.text) < 99) == ("error", True)
    assert "too many states" in failed.stop_reason
    assert other.token_ids == fake_tokens([1], 1, 99)


def test_callers_never_use_a_matcher_that_the_engine_may_be_using(fake, monkeypatch):
    threads = []
    monkeypatch.setattr(Matcher, "error", lambda _: threads.append(threading.current_thread().name))
    (result,) = fake.generate([1], constrained({"regex": "a"}, allowed_token_ids=ids("b")))
    assert (result.outputs[0].finish_reason, threads) == ("error", ["jax_infer engine"])


@pytest.mark.parametrize("speculation", [None, {"method": "ngram", "adaptive": False}])
def test_outputs_that_fill_a_shared_lexer_harm_no_other(tokenizer_folder, speculation, monkeypatch):
    params = constrained({"regex": "a{20}|b{20}|c{20}|d{20}"}, n=16, seed=0)
    llm = fake_llm(tokenizer=tokenizer_folder, speculative_config=speculation)
    expected = llm.generate([1], params)
    limits = llguidance.LLParserLimits(max_lexer_states=60, verbose_errors=False)
    monkeypatch.setattr(compiling, "_LIMITS", limits)
    with mock.patch.object(llguidance, "LLMatcher", wraps=llguidance.LLMatcher) as compiled:
        assert llm.generate([1], params) == expected
    assert compiled.call_count > 4


def test_a_slow_compilation_holds_up_no_other_request(fake):
    started, may_end, compile_ = threading.Event(), threading.Event(), llguidance.LLMatcher

    def slow_for_x(vocabulary, text, **options):
        if "/x/" in text:
            started.set()
            may_end.wait(60)
        return compile_(vocabulary, text, **options)

    with mock.patch.object(llguidance, "LLMatcher", slow_for_x):
        slow = threading.Thread(target=fake.generate, args=("a", constrained({"regex": "x"})))
        slow.start()
        started.wait(60)
        assert fake.generate("a", constrained({"regex": "y"}))[0].outputs[0].text == "y"
        assert slow.is_alive()
        may_end.set()
        slow.join()


def test_what_cannot_work_is_refused_before_any_step(fake):
    boolean, steps = {"json": {"type": "boolean"}}, fake.stats.steps
    for name, value in (("min_tokens", 20), ("ignore_eos", True)):
        with pytest.raises(ValueError, match=f"{name} cannot go with structured_outputs"):
            constrained(boolean, **{name: value})
    with pytest.raises(ValueError, match=r"prompt 1: structured_outputs .*uniqueItems"):
        fake.generate(["a", "b"], [constrained(f) for f in (boolean, {"json": {"uniqueItems": 1}})])
    with pytest.raises(ValueError, match="needs a tokenizer"):
        fake_llm().generate([1], constrained(boolean))
    with pytest.raises(ValueError, match="structured_outputs needs LLM"):
        BatchState.create([[1]], constrained(boolean), vocab_size=9, max_len=9)
    assert fake.stats.steps == steps
