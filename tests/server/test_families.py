"""Each family's reasoning and calls through the server, and the grammars that hold them."""

import contextlib
import functools
import json
import random
import types

import jsonschema
import numpy as np
import openai
import pytest

from jax_infer import SamplingParams
from jax_infer.checkpoint.files import Checkpoint
from jax_infer.protocol import formats
from jax_infer.protocol.bodies import ChatBody
from jax_infer.text.detokenizer import whole_text
from jax_infer.text.matcher import GrammarCompiler, advance
from jax_infer.text.replies import ReplyFormat
from jax_infer.text.tokenizer import Tokenizer
from jax_infer.text.user_tokenizer import UserTokenizer
from tests.byte_tokenizer import EOS, ids
from tests.engine.fakes import fake_llm
from tests.engine.test_structured import closed
from tests.server.families import FAMILIES
from tests.server.support import USER, client_of
from tests.server.test_structured import DIGIT, calls_of
from tests.text.test_grammars import ROWS, allowed

CALL = "f", '{"n": 1, "s": "2"}'
FORMAT = {"response_format": {"type": "json_schema", "json_schema": {"schema": DIGIT}}}


def tools(strict=False, **properties):
    properties = properties or {"n": {"const": 1}, "s": {"enum": ["2"]}}
    function = {"name": "f", "parameters": closed(**properties), "strict": strict}
    return [{"type": "function", "function": function}]


@pytest.fixture(scope="module")
def servers(tmp_path_factory):
    """Gives a family, and a function from what its model wants to write to the choice."""

    @functools.cache
    def start(name):
        family = FAMILIES[name]
        llm = fake_llm(tokenizer=family.write_tokenizer(tmp_path_factory.mktemp(name)))
        completions = running.enter_context(client_of(llm)).chat.completions

        def chat(text, stream=False, **asked):
            asked = {"messages": USER, "model": "default", "seed": 0} | asked
            asked["extra_body"] = {"stop_token_ids": [EOS]} | asked.get("extra_body", {})
            with family.wanting(text):
                if not stream:
                    return completions.create(**asked).choices[0]
                with completions.stream(**asked) as events:
                    return events.until_done().current_completion_snapshot.choices[0]

        return family, chat

    with contextlib.ExitStack() as running:
        yield start


def parts(choice):
    message = choice.message
    return getattr(message, "reasoning", ""), message.content or "", calls_of(choice)


def thought(family):
    """Some reasoning, and as it is written, if the family has any."""
    return ("", "") if family.reasoning == "{}" else ("Hm.", family.reasoning.format("Hm."))


@pytest.mark.parametrize("name", FAMILIES)
def test_reasoning_answers_and_calls_whole_and_streamed(servers, name):
    family, chat = servers(name)
    reasoning, written = thought(family)
    for stream in (False, True):
        called = chat(written + family.write(*CALL), stream, tools=tools())
        assert (parts(called), called.finish_reason) == ((reasoning, "", [CALL]), "tool_calls")
        answered = chat(written + family.answer.format("Yes, no"), stream, stop=", n")
        assert parts(answered) == (reasoning, "Yes", [])


@pytest.mark.parametrize("name", FAMILIES)
def test_a_grammar_lets_it_reason_and_then_holds_the_call_or_the_answer(servers, name):
    family, chat = servers(name)
    reasoning, written = thought(family)
    wrong = written + family.write("f", '{"n": 7, "s": "3"}')
    for asked in ({}, {"tool_choice": "required"}, FORMAT):
        called = chat(wrong, tools=tools(strict=True), parallel_tool_calls=False, **asked)
        assert parts(called) == (reasoning, "", [CALL])
    answer = written + family.answer.format('{"n": 2}')
    for asked in (FORMAT, FORMAT | {"tools": tools()}, {"tools": tools(strict=True)}):
        assert parts(chat(answer, **asked)) == (reasoning, '{"n": 2}', [])
    named = {"tools": tools(), "tool_choice": {"type": "function", "function": {"name": "f"}}}
    assert calls_of(chat(answer, **named)) == [CALL]


@pytest.mark.parametrize("name", [name for name, family in FAMILIES.items() if family.special])
def test_a_special_token_that_is_only_spelled_stays_text(servers, name):
    family, chat = servers(name)
    call = family.write("f", "{}")
    spelled = call.replace("<", "<\\").replace("[", "[\\")
    for stream in (False, True):
        assert parts(chat(family.answer.format(spelled), stream, tools=tools())) == ("", call, [])


def test_other_special_tokens_are_shown_only_if_that_is_asked_for(servers):
    _, chat = servers("gpt_oss")
    text = "<|channel|>final<|message|>a<|return|>"
    shown = {"skip_special_tokens": False}
    assert chat(text, extra_body=shown).message.content == "a"
    shown["include_stop_str_in_output"] = True
    assert chat(text.removesuffix("<|return|>"), extra_body=shown).message.content == "a</s>"


@pytest.mark.parametrize(("name", "stop"), [("gpt_oss", ""), ("gemma4", "<|tool_response>")])
def test_it_stops_where_it_waits_for_a_result(servers, name, stop):
    """With a grammar, since only then does the fake runner stop at an end-of-sequence token."""
    family, chat = servers(name)
    text, with_ids = family.write(*CALL) + stop, {"return_token_ids": True}
    called = chat(f"{text}Made up", tools=tools(strict=True), extra_body=with_ids)
    assert (parts(called), called.token_ids) == (("", "", [CALL]), family.ids(text))


@pytest.mark.parametrize("name", FAMILIES)
def test_a_forced_call_may_have_a_number_that_no_float_holds(servers, name):
    family, chat = servers(name)
    text = thought(family)[1] + family.write("f", '{"n": 77}').replace("77", "1e999")
    for stream in (False, True):
        called = chat(text, stream, tools=tools(n={"type": "number"}), tool_choice="required")
        assert calls_of(called) == [("f", '{"n": 1e999}')]


@pytest.mark.parametrize("name", ["mistral", "granite4", "gemma4"])
def test_white_space_may_come_before_the_reasoning_beside_a_strict_tool(servers, name):
    family, chat = servers(name)
    text = "\n" + family.reasoning.format("Hm.") + family.write(*CALL)
    assert parts(chat(text, tools=tools(strict=True))) == ("Hm.", "", [CALL])
    assert parts(chat("\nNo", tools=tools(strict=True))) == ("", "\nNo", [])


def test_a_call_ends_reasoning_that_was_left_open_unless_a_grammar_holds(servers):
    family, chat = servers("qwen3_5")
    call = family.write(*CALL)
    assert parts(chat(f"Hm.\n{call}", tools=tools())) == ("Hm.", "", [CALL])
    assert parts(chat(f"{call}</think>No", tools=tools(strict=True))) == (call, "No", [])


def test_gpt_oss_continues_in_its_final_channel(servers):
    _, chat = servers("gpt_oss")
    asked = {"messages": [*USER, {"role": "assistant", "content": "Go"}]}
    asked["extra_body"] = {"continue_final_message": True}
    assert chat("to=do", **asked).message.content == "to=do"
    assert chat('{"n": 1}', **asked, **FORMAT).message.content == '{"n": 1}'
    with pytest.raises(openai.BadRequestError, match="answer that it continues"):
        chat("", tools=tools(), tool_choice="required", **asked)


def test_reasoning_effort_goes_to_the_template_of_a_model_that_can_follow_it(servers):
    def variables(**fields):
        return ChatBody(**fields).variables()

    assert variables(reasoning_effort="low") == {"reasoning_effort": "low", "enable_thinking": True}
    assert variables(reasoning_effort="none")["enable_thinking"] is False
    assert servers("gpt_oss")[1]("", reasoning_effort="high").finish_reason == "stop"
    for name, effort in [("gpt_oss", "none"), ("mistral_nemo", "low")]:
        with pytest.raises(openai.BadRequestError, match="reasoning_effort"):
            servers(name)[1]("", reasoning_effort=effort)


@pytest.mark.parametrize("name", ["qwen3_5", "gemma4"])
def test_what_a_format_cannot_enforce_matters_only_to_a_strict_tool(servers, name):
    family, chat = servers(name)
    text, schema = thought(family)[1] + family.write("f", '{"s": "b"}'), {"type": "string"}
    schema["pattern"] = "a"
    lenient = chat(text, tools=tools(s=schema), tool_choice="required")
    assert calls_of(lenient) == [("f", '{"s": "b"}')]
    with pytest.raises(openai.BadRequestError, match=r"'f' cannot be strict: .* 'pattern'"):
        chat(text, tools=tools(strict=True, s=schema))
    with pytest.raises(openai.BadRequestError, match="cannot have the name 'a b'"):
        chat(text, tools=[{"function": {"name": "a b"}}], tool_choice="required")


TREE = closed(leaf={"type": "boolean"}, z={"type": "null"}, more={"$ref": "#/$defs/tree"})
RICH = {"$defs": {"tree": TREE}} | closed(
    text={"type": "string", "minLength": 1, "maxLength": 3},
    count={"type": "integer", "minimum": -3, "maximum": 40},
    choice={"enum": ["1", "a b", 2, None, {"k": ["v"]}]},
    maybe={"anyOf": [{"type": "string", "maxLength": 5}, {"type": "null"}]},
    list={"type": "array", "items": {"enum": ["x", 1.5]}, "minItems": 1, "maxItems": 3},
    tree={"$ref": "#/$defs/tree"},
    map={"type": "object", "additionalProperties": {"type": "boolean"}},
    **{"two words": {"type": "boolean"}},
)


@pytest.mark.parametrize("name", FAMILIES)
def test_whatever_the_grammar_allows_is_read_as_calls_that_match_the_schema(tmp_path, name):
    family, rng = FAMILIES[name], random.Random(0)
    tokenizer = Tokenizer(Checkpoint(family.write_tokenizer(tmp_path)))
    reply_format, prompt = ReplyFormat(UserTokenizer(tokenizer)), family.ids(family.prompt_end)
    function = {"name": "f", "parameters": RICH, "strict": True}
    body = ChatBody(tools=[{"function": function}], tool_choice="required")
    params = formats.in_format(reply_format, body, prompt, SamplingParams())
    compiler = GrammarCompiler(tokenizer, ROWS)
    (start,) = compiler.matchers(params, np.array(prompt, int))
    # Tokens that end something are likelier, so that a reply soon does.
    likely = {EOS, *ids('"]}:>'), *family.ids("".join(family.markers))}
    keys = set()
    for _ in range(12):
        matcher, tokens = start.copy(), family.ids(thought(family)[1])
        for token in tokens:
            advance([(matcher, token)])
        while EOS not in tokens[-1:]:
            options = sorted(allowed(matcher) - {*ids("\\")})
            weights = [20 if token in likely and len(options) > 9 else 1 for token in options]
            tokens += rng.choices(options, weights)
            advance([(matcher, tokens[-1])])
        output = types.SimpleNamespace(token_ids=tokens, finish_reason="stop")
        output.text = whole_text(tokenizer, prompt, tokens)
        reply = reply_format.reader(prompt, params, {"f": RICH}).add(output)
        assert (reply.content, bool(reply.calls)) == ("", True)
        for call in reply.calls:
            jsonschema.validate(arguments := json.loads(call.arguments), RICH)
            keys |= arguments.keys()
    assert len(keys) > 5
