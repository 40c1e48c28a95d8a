"""Which texts each kind of structured output lets through, a token at a time."""

import json
import pickle
import random
import re
import threading
from importlib import metadata

import llguidance
import numpy as np
import pytest

from jax_infer import Limits, SamplingParams, StructuredOutputsParams
from jax_infer.checkpoint.files import Checkpoint
from jax_infer.sampling.row_format import RowFormat
from jax_infer.text import compiling
from jax_infer.text.matcher import GrammarCompiler, advance, along, fill_masks
from jax_infer.text.tokenizer import Tokenizer
from tests import byte_tokenizer
from tests.byte_tokenizer import BOS, EOS, ids
from tests.support import edit_json, read_json

WORDS = ["ab", "aba", "ba", "<think>", "</think>"]  # tokens 260 to 264
# With a multiple of 32 tokens, some of llguidance's masks have a word more than the sampler's.
ROWS = RowFormat(320, 256, Limits(), (EOS,))


def compiler_for(folder, special=(), words=WORDS):
    byte_tokenizer.write(folder)
    added = read_json(folder / "tokenizer.json")["added_tokens"]
    for token, word in enumerate(words, 260):
        added.append(added[0] | {"id": token, "content": word, "special": word in special})
    edit_json(folder / "tokenizer.json", added_tokens=added)
    return GrammarCompiler(Tokenizer(Checkpoint(folder)), ROWS)


@pytest.fixture(scope="module")
def start(tmp_path_factory):
    compiler = compiler_for(tmp_path_factory.mktemp("words"))

    def start(form, prompt="", compiler=compiler, **settings):
        params = SamplingParams(structured_outputs=form, **settings)
        tokens = ids(prompt) if isinstance(prompt, str) else prompt
        return compiler.matchers(params, np.array([BOS, *tokens]))[0].copy()

    return start


def allowed(matcher):
    fill_masks([matcher], mask := np.empty((1, ROWS.mask_words), np.int32))
    return set(np.flatnonzero(np.unpackbits(mask.view(np.uint8), bitorder="little")).tolist())


def lets_through(matcher, text):
    for token in [*(ids(text) if isinstance(text, str) else text), EOS]:
        if token not in allowed(matcher):
            return False
        advance([(matcher, token)])
    return True


def test_every_token_that_keeps_the_text_possible_is_allowed(start):
    texts, rng = ["ab", "abab", "ababa b", "bab", "<think>ab"], random.Random(0)
    spelled = {4 + ord(c): c for c in set("".join(texts))} | {3: " "} | dict(enumerate(WORDS, 260))
    for _ in range(40):
        matcher, text, token = start({"choice": texts}), "", None
        while token != EOS:
            fitting = {t for t, s in spelled.items() if any(x.startswith(text + s) for x in texts)}
            assert allowed(matcher) == fitting | ({EOS} if text in texts else set())
            advance([(matcher, token := rng.choice(sorted(allowed(matcher))))])
            text += spelled.get(token, "")


def test_near_its_longest_a_string_allows_the_tokens_that_still_fit(start, tmp_path):
    words = ["x" * length for length in range(2, 33)]
    compiler = compiler_for(tmp_path, words=words)
    matcher = start({"json": {"type": "string", "maxLength": 33}}, compiler=compiler)
    advance([(matcher, *ids('"'))])
    for room in range(33, 0, -1):
        fitting = {token for token, word in enumerate(words, 260) if len(word) <= room}
        assert {token for token in allowed(matcher) if token >= 260} == fitting
        advance([(matcher, *ids("a"))])


@pytest.mark.parametrize("count", [2, 100])
def test_many_matchers_advance_together(start, count):
    first = start({"regex": "ax|by"})
    matchers = [first.copy() for _ in range(count)]
    advance(list(zip(matchers, ids("ab" * (count // 2)), strict=True)))
    assert list(map(allowed, matchers)) == [{*ids("x")}, {*ids("y")}] * (count // 2)


def test_past_the_limits_on_its_work_a_grammar_allows_nothing(start, tmp_path, monkeypatch):
    limits = llguidance.LLParserLimits(max_lexer_states=20, verbose_errors=False)
    monkeypatch.setattr(compiling, "_LIMITS", limits)
    matcher = start({"regex": "x{99}"}, compiler=compiler_for(tmp_path))
    assert not lets_through(matcher, "x" * 99)
    assert (allowed(matcher), "too many states" in matcher.error()) == (set(), True)


INT64 = {"type": "integer", "maximum": 2**63 - 1}
PAIR = {"properties": {"b": {"type": "integer"}, "a": {"$ref": "#/properties/b"}}}
ODD = ["", '"', "\\", "a/b", "\n", "\0\x7f", "é😀", "</s>", "%json {}"]


@pytest.mark.parametrize(
    ("form", "good", "bad"),
    [
        ({"json": PAIR}, ['{"b":1,\n  "a": 2}', "{}"], ['{"a": 1, "b": 2}', '{"a": "x"}', " {}"]),
        ({"json": json.dumps({"type": "boolean"})}, ["true"], ["true ", "tru", "1"]),
        ({"json": {}}, ["1", '[null, "x"]'], ["", "[1,]"]),
        ({"json": INT64}, [str(2**62 + 1)], [str(2**63)]),
        ({"json": {"type": "integer", "minimum": 2**53 + 1}}, [str(2**60)], [str(2**53)]),
        ({"json": {"properties": {"enum": INT64}}}, ['{"enum": 1}'], [f'{{"enum": {2**63}}}']),
        ({"json": {"type": "null", "default": {"const": 2**70}}}, ["null"], ["1"]),
        ({"json": {"const": "é😀"}}, ['"é😀"'], ['"é"']),
        ({"grammar": "\n" * 10**5 + '?start: "a"'}, ["a"], ["b"]),
        ({"json_object": True}, ["{" + " " * 32 + "}"], ["[]"]),
        ({"json": {}, "disable_any_whitespace": True}, ['{"a": [1, 2]}'], ["[1,2]", "[ ]"]),
        ({"json": {}, "whitespace_pattern": "\t"}, ["[\t1]"], ["[ 1]"]),
        ({"regex": r"^\d/\w\/ #$"}, ["1/a/ #"], ["٣/a/ #", "1/é/ #", "1/a/ #\n"]),
        ({"regex": "a\nb|c"}, ["a\nb", "c"], ["a\nc", "cc"]),
        ({"choice": ODD}, ODD, ["a", '""']),
        ({"choice": list(map(str, range(5000)))}, ["4999"], ["5000"]),
        ({"grammar": 'start: "(" start* ")" // nests'}, ["(()())"], ["(()"]),
        ({"grammar": 'root ::= "a" [0-9]+'}, ["a12"], ["a"]),
    ],
    ids=lambda value: next(iter(value)) if isinstance(value, dict) else "",
)
def test_each_kind(start, form, good, bad):
    assert [text for text in good + bad if lets_through(start(form), text)] == good


@pytest.mark.skipif(metadata.version("llguidance").startswith("1.7."), reason="it has no bound")
def test_white_space_is_bounded(start):
    assert not lets_through(start({"json_object": True}), "{" + " " * 33 + "}")


def test_reasoning_that_the_prompt_has_opened_comes_first(start, tmp_path):
    def passes(text, prompt="a<think>\n", **options):
        return lets_through(start({"json": {"type": "boolean"}}, prompt, **options), text)

    assert passes("Maybe {\n1</think>\n\ntrue")
    assert passes([260, 264, *ids("false")])
    assert not any(map(passes, ["true", "a</think>", "</think>a</think>true"]))
    special = compiler_for(tmp_path, WORDS[3:])
    assert passes([260, 264, *ids("false")], [*ids("a"), 263, *ids("\n")], compiler=special)
    # Beside a special token, the same characters are only a user's text.
    assert passes("true", compiler=special)
    assert not passes([260, 264, *ids("false")], compiler=special)


def test_stop_tokens_may_end_it_and_allowed_token_ids_still_hold(start):
    matcher = start({"regex": "[ab]+"}, stop_token_ids=[31], allowed_token_ids=[EOS, 31, 101, 103])
    assert allowed(matcher) == {101}
    advance([(matcher, 101)])
    assert allowed(matcher) == {101, 31, EOS}


def test_drafts_get_masks_as_far_as_the_grammar_agrees(start):
    first, second, *rest = along(matcher := start({"regex": "xy"}), ids("xxy"))
    assert (allowed(first), allowed(second), rest) == ({124}, {125}, [None, None])
    assert lets_through(matcher, "xy")
    assert along(None, [5, -1]) == [None] * 3


@pytest.mark.parametrize(
    ("form", "fault"),
    [
        *(
            ({"json": {"properties": {"a": {keyword: value}}}}, keyword)
            for keyword, value in [
                ("uniqueItems", True),
                ("not", {}),
                ("dependentRequired", {}),
                ("oneOf", [{"type": "integer"}, {"minimum": 3}]),
                ("format", "colour"),
            ]
        ),
        ({"json": {"$ref": "other.json"}}, "does not fetch"),
        ({"json": {"type": "integer", "minimum": 3, "maximum": 2}}, "Unsatisfiable"),
        ({"json": "{"}, "json must be a schema in JSON"),
        ({"json": {"maximum": float("inf")}}, "json must be a schema in JSON"),
        ({"json": dict}, "model_json_schema"),
        ({"json": {"x-guidance": 1}}, "x-guidance"),
        ({"regex": "(a"}, "unclosed group"),
        ({"regex": "(?=a)"}, "look-around"),
        ({"regex": "a" * 2**18}, "may have 262144 characters"),
        ({"regex": "\ud800"}, "valid Unicode"),
        ({"grammar": '\n\nstart: "a" b'}, "at 3("),
        ({"grammar": 'begin: "a"'}, "no start"),
        ({"grammar": "root ::= ("}, "not valid GBNF"),
        ({"grammar": "\n" * 2**15 + 'root ::= "a"'}, "in GBNF may have 32768"),
        ({"json": {"enum": [[2**53 + 1]]}}, "beyond 2**53"),
        ({"json": {"properties": {"default": {"minimum": 2**70}}}}, "an integer beyond"),
        ({"json": {}, "disable_any_whitespace": True, "whitespace_pattern": " "}, "give either"),
        ({"choice": "ab"}, "a list of one or more texts"),
        ({"choice": []}, "a list of one or more texts"),
        ({"json_object": False}, "got none"),
        ({"regex": "a", "choice": ["a"]}, "got regex and choice"),
        ({"regex": "a", "disable_any_whitespace": True}, "need JSON"),
        ({"json": {}, "disable_additional_properties": True}, "additionalProperties"),
        ("a", "a StructuredOutputsParams"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_fault_is_named(start, form, fault):
    with pytest.raises(ValueError, match=re.escape(fault)) as raised:
        start(form)
    assert "%" not in str(raised.value)  # nothing of the grammar that is written around it


def test_a_long_chain_of_references_overflows_no_stack(start):
    chain = {str(i): {"$ref": f"#/$defs/{i + 1}"} for i in range(7000)} | {"7000": {"const": 1}}
    assert lets_through(start({"json": {"$ref": "#/$defs/0", "$defs": chain}}), "1")
    assert threading.stack_size() == 0


def test_the_settings_are_a_value():
    schema = {"enum": [1]}
    params = SamplingParams(structured_outputs=StructuredOutputsParams(json=schema))
    schema["enum"].append(2)
    same = SamplingParams(structured_outputs={"json": '{"enum":[1]}'})
    assert {params, same, pickle.loads(pickle.dumps(params))} == {params}
