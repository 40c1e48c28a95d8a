"""response_format, strict tools and tool_choice, with a model that writes whatever it may."""

import contextlib
import json
from unittest import mock

import openai
import pydantic
import pytest

from jax_infer.text.grammars import Markup
from tests.byte_tokenizer import EOS, ids
from tests.engine import fakes
from tests.engine.test_structured import closed
from tests.server.support import USER, client_of
from tests.server.test_protocol import MODEL, with_tools
from tests.text.test_replies import hermes, llama

CHAT = {"messages": USER, "seed": 0} | MODEL
DIGIT = {"$defs": {"digit": {"enum": [1, 2]}}} | closed(n={"$ref": "#/$defs/digit"})
TOOLS = [
    {"type": "function", "function": {"name": "f", "parameters": DIGIT, "strict": True}},
    {"type": "function", "function": {"name": "g"}},
]
ALL_CALLS = {("f", '{"n": 1}'), ("f", '{"n": 2}'), ("g", "{}")}


@contextlib.contextmanager
def wanting(text):
    """The fake model writes this as far as it may. Otherwise it takes the last allowed token."""
    tokens, starts = [*ids(text), EOS], []

    def next_token(history, seed, count, allowed):
        starts.append(len(history))
        wanted = tokens[min(len(history) - starts[0], len(tokens) - 1)]
        return [wanted if wanted in allowed else allowed[-1]]

    with mock.patch.object(fakes, "fake_tokens", next_token):
        yield


def calls_of(choice):
    return [(c.function.name, c.function.arguments) for c in choice.message.tool_calls or ()]


def test_the_client_parses_a_pydantic_model_whole_and_streamed(client):
    class Light(pydantic.BaseModel):
        on: bool
        level: int = pydantic.Field(ge=0, le=9)

    whole = client.chat.completions.parse(response_format=Light, n=4, **CHAT)
    with client.chat.completions.stream(response_format=Light, n=4, **CHAT) as stream:
        streamed = stream.get_final_completion()
    lights = [[choice.message.parsed for choice in each.choices] for each in (whole, streamed)]
    assert lights[0] == lights[1]
    assert len({light.level for light in lights[0]}) > 1
    choice = {"structured_outputs": {"choice": ["yes"]}}
    assert (
        client.completions.create(prompt="a", extra_body=choice, **MODEL).choices[0].text == "yes"
    )


@pytest.fixture(scope="module", params=[hermes, llama])
def caller(request, tmp_path_factory):
    llm = with_tools(tmp_path_factory.mktemp("tools"), request.param("NAME", "ARGS "))
    with client_of(llm) as client:
        yield request.param, lambda **asked: client.chat.completions.create(**CHAT, **asked).choices


@pytest.fixture
def without_reasoning():
    """Which a model that writes at random would never end."""
    with mock.patch.object(Markup, "after_optional_reasoning", lambda _, tags, reply, **__: reply):
        yield


@pytest.mark.usefixtures("without_reasoning")
def test_required_and_named_calls_follow_their_schemas(caller):
    _, chat = caller
    asked = {"tools": TOOLS, "n": 30}
    required = [c for c in chat(tool_choice="required", **asked) if c.finish_reason != "length"]
    assert {call for choice in required for call in calls_of(choice)} == ALL_CALLS
    assert {min(len(calls_of(choice)), 2) for choice in required} == {1, 2}
    assert {(c.finish_reason, c.message.content) for c in required} == {("tool_calls", None)}
    single = chat(tool_choice="required", parallel_tool_calls=False, **asked)
    assert {(len(calls_of(choice)), choice.finish_reason) for choice in single} == {
        (1, "tool_calls")
    }
    named = chat(tool_choice={"type": "function", "function": {"name": "g"}}, **asked)
    assert {tuple(calls_of(choice)) for choice in named} == {(("g", "{}"),)}


def test_with_a_strict_tool_it_may_reason_and_answer_but_calls_are_held_to_it(caller):
    write, chat = caller
    with wanting(f"<think>{write('h', '1')}</think>\n\n{write('f', json.dumps({'n': 7}))}"):
        (called,) = chat(tools=TOOLS)
    assert (called.message.reasoning, calls_of(called)) == (write("h", "1"), [("f", '{"n": 2}')])
    with wanting("No {call} <tool"):
        (answered,) = chat(tools=TOOLS)
    assert (answered.message.content, answered.finish_reason) == ("No {call} <tool", "stop")


@pytest.mark.usefixtures("without_reasoning")
def test_a_keyword_that_cannot_be_enforced_matters_only_to_a_strict_tool(caller):
    write, chat = caller
    function = {"name": "f", "parameters": closed(n={"const": 1, "not": {"const": 2}})}
    asked = {"tool_choice": "required", "parallel_tool_calls": False}
    assert calls_of(chat(tools=[{"function": function}], **asked)[0]) == [("f", '{"n": 1}')]
    with pytest.raises(openai.BadRequestError, match=r"tool 'f' cannot be strict: .* keys"):
        chat(tools=[{"function": function | {"strict": True}}], **asked)
    function["parameters"] = closed(n={"pattern": "(?!x)"})
    with wanting(write("f", '{"m": 3}')):
        assert calls_of(chat(tools=[{"function": function}], **asked)[0]) == [("f", '{"m": 3}')]


def test_min_tokens_is_refused_beside_the_grammar_of_a_call(caller):
    with pytest.raises(openai.BadRequestError, match="min_tokens"):
        caller[1](tools=TOOLS, tool_choice="required", extra_body={"min_tokens": 3})


def test_llama_and_hermes_may_write_white_space_before_their_reasoning(caller):
    write, chat = caller
    with wanting(f"\n<think>{write('h', '1')}</think>{write('f', json.dumps({'n': 7}))}"):
        (called,) = chat(tools=TOOLS)
    assert (called.message.reasoning, calls_of(called)) == (write("h", "1"), [("f", '{"n": 2}')])


def test_bad_tools_are_refused(caller):
    _, chat = caller
    with pytest.raises(openai.BadRequestError, match="tool_choice asks for"):
        chat(tools=TOOLS, tool_choice={"function": {"name": "h"}})
    with pytest.raises(openai.BadRequestError, match="function with a name"):
        chat(tools=[{"function": {"name": 1}}], tool_choice="none")


def test_a_response_format_holds_after_the_reasoning_and_beside_tools(caller):
    write, chat = caller
    asked = {"response_format": {"type": "json_schema", "json_schema": {"schema": DIGIT}}}
    with wanting('<think>Hm.</think>{"n": 7}'):
        (choice,) = chat(**asked)
    assert (choice.message.reasoning, choice.message.content) == ("Hm.", '{"n": 2}')
    if write is llama:
        with pytest.raises(openai.BadRequestError, match="look like answers"):
            chat(tools=TOOLS, **asked)
        return
    with wanting('{"n": 1}'):
        assert chat(tools=TOOLS, **asked)[0].message.content == '{"n": 1}'
    with wanting(write("g", "{}")):
        assert calls_of(chat(tools=TOOLS, **asked)[0]) == [("g", "{}")]
