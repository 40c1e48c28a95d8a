"""Reasoning and tool calls, however the text is cut."""

import itertools
import json
from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jax_infer.text import exact_json
from jax_infer.text.replies import TOOL_PARSERS
from jax_infer.text.replies.reader import ReplyParser
from jax_infer.text.replies.reasoning import REASONING_TAGS, THINK, ReasoningParser
from jax_infer.text.schemas import Schema

F, G = ("f", '{"n": 42}'), ("g", "{}")
TOOLS = {"f": {"properties": {"n": {"type": "integer"}, "s": {"type": "string"}}}}
AWKWARD = json.dumps({"s": " 1\n</parameter> </tool_call>\n", "n": True, "other": [1.5]})
NESTED = json.dumps({"s": "{a:1},", "o": {"k": [1.5, "]", None, False, {}, []]}})
TAGS = {"mistral": REASONING_TAGS[1], "gemma4": REASONING_TAGS[2], "openai": None}


def hermes(name, arguments):
    return f'<tool_call>\n{{"name": {json.dumps(name)}, "arguments": {arguments}}}\n</tool_call>'


def llama(name, arguments):
    return f'{{"name": {json.dumps(name)}, "parameters": {arguments}}}'


def mistral(name, arguments):
    return f"[TOOL_CALLS]{name}[ARGS]{arguments}"


def mistral_list(name, arguments):
    return f'[TOOL_CALLS][{{"name": "{name}", "arguments": {arguments}, "id": "abcdefghi"}}]'


def nemotron(name, arguments):
    return f'<TOOLCALL>[{{"name": "{name}", "arguments": {arguments}}}]</TOOLCALL>'


def xml(name, arguments):
    values = (f"<parameter={k}>\n{v}\n</parameter>\n" for k, v in json.loads(arguments).items())
    return f"<tool_call>\n<function={name}>\n{''.join(values)}</function>\n</tool_call>"


def gemma(name, arguments):
    values = (
        f"{k}:{json.dumps(v)}".replace('"', '<|"|>') for k, v in json.loads(arguments).items()
    )
    return f"<|tool_call>call:{name}{{{','.join(values)}}}<tool_call|>"


def harmony(name, arguments):
    header = f"<|channel|>commentary to=functions.{name} <|constrain|>json"
    return f"{header}<|message|>{arguments}<|call|>"


def message(channel, text):
    return f"<|start|>assistant<|channel|>{channel}<|message|>{text}<|end|>"


WRITERS = {"hermes": hermes, "llama3_json": llama, "mistral": mistral, "qwen3_coder": xml}
WRITERS |= {"gemma4": gemma, "nemotron_json": nemotron, "openai": harmony}


def parser_for(kind, prompt=""):
    tools, tags = TOOL_PARSERS[kind](TOOLS, is_lenient=True), TAGS.get(kind, THINK)
    return ReplyParser(tags and ReasoningParser(tags, prompt, "", tools.ENDS_REASONING), tools)


def parsed(pieces, kind, prompt=""):
    parser = parser_for(kind, prompt)
    replies = [parser.add(piece, i == len(pieces)) for i, piece in enumerate(pieces, 1)]
    reasoning, content, calls = zip(*replies, strict=True)
    return "".join(reasoning), "".join(content), list(itertools.chain(*calls))


@pytest.mark.parametrize(
    ("kind", "text", "expected"),
    [
        ("hermes", f"{hermes(*F)}\n{hermes(*G)}\n", ("", "", [F, G])),
        (
            "hermes",
            f"<think>\nHm.\n</think>\n\nWait.\n{hermes(*F)} Done.",
            ("Hm.", "Wait. Done.", [F]),
        ),
        ("hermes", f"<think>{hermes(*F)}</think>a < b ", (hermes(*F), "a < b ", [])),
        (
            "hermes",
            hermes("f", '{"s": "</tool_call>"}'),
            ("", "", [("f", '{"s": "</tool_call>"}')]),
        ),
        ("hermes", '<tool_call>{"name": "g"}', ("", "", [G])),
        ("hermes", "<think>cut off </thi", ("cut off </thi", "", [])),
        ("llama3_json", f"<|python_tag|>{llama(*F)}; {llama(*G)}", ("", "", [F, G])),
        ("llama3_json", llama("é", '{"s": "é"}'), ("", "", [("é", '{"s": "é"}')])),
        ("granite4", hermes("f", json.dumps(F[1])), ("", "", [F])),
        ("mistral", f"[THINK]Hm.[/THINK]So{mistral(*F)}{mistral(*G)}", ("Hm.", "So", [F, G])),
        ("mistral", "[TOOL_CALLS]g[CALL_ID]abcdefghi[ARGS]{}[TOOL_CALLS]g{}", ("", "", [G, G])),
        ("mistral", mistral_list(*F).replace("[{", ' [{"name": "g"}, {'), ("", "", [G, F])),
        ("nemotron_json", f"<think>Hm.</think>\n{nemotron(*F)}\n", ("Hm.", "", [F])),
        ("qwen3_coder", f"So\n\n{xml(*F)}\n{xml(*G)}", ("", "So", [F, G])),
        ("qwen3_coder", xml(*F).removeprefix("<tool_call>"), ("", "", [F])),
        ("qwen3_coder", f"<think>Hm.\n{xml(*F)}", ("Hm.", "", [F])),
        ("qwen3_xml", xml("f", AWKWARD), ("", "", [("f", AWKWARD)])),
        (
            "gemma4",
            f"<|channel>thought\nHm.\n<channel|>{gemma(*F)}{gemma(*G)}",
            ("Hm.", "", [F, G]),
        ),
        ("gemma4", gemma("f", NESTED), ("", "", [("f", NESTED)])),
        (
            "gemma4",
            '<|tool_call>call:f{ n: <|"|>42<|"|>, s:7, <|"|>a:b<|"|>:None, "c":"d"}',
            ("", "", [("f", '{"n": 42, "s": "7", "a:b": null, "c": "d"}')]),
        ),
        (
            "openai",
            message("analysis", "A") + message("commentary", "B") + message("analysis", "C"),
            ("A\nC", "B", []),
        ),
        (
            "openai",
            f"{message('analysis', 'Hm.')}<|start|>assistant{harmony(*F)}",
            ("Hm.", "", [F]),
        ),
        ("openai", " to=functions.g<|channel|>commentary json<|message|>{}", ("", "", [G])),
        ("openai", "<|channel|>final <|constrain|>json<|message|> {}<|return|>", ("", " {}", [])),
        ("openai", message("analysis", "Cut off") + "<|start|>assistant", ("Cut off", "", [])),
    ],
)
def test_a_reply_is_taken_apart_alike_wherever_it_is_cut(kind, text, expected):
    for pieces in ([text], list(text), *([text[:i], text[i:]] for i in range(len(text) + 1))):
        assert parsed(pieces, kind) == expected


@pytest.mark.parametrize("kind", WRITERS)
@pytest.mark.parametrize(
    "text",
    [
        " Say <think> or </think>. ",
        '{"name": "Ada", "age": 36}',
        f"{llama(*F)} is a call",
        f"Well {hermes(*F)[:-20]}",
        hermes("f", "[1]"),
        hermes("f", '{"n": NaN}'),
        '<tool_call>{"name": "f", "args": {"n": 1}}</tool_call>',
        mistral("f", "[1]"),
        "[TOOL_CALLS][]",
        nemotron(*F).replace("]", ", 1]"),
        xml(*F).replace("</parameter>", ""),
        gemma(*F).replace("42", '<|"|>42'),
        gemma(*F).replace("}", "}}"),
        harmony("f", "{")[:-8],
        "<|channel|>analysis to=python code<|message|>{}",
        "<|channel|>other<|message|>a",
        "to be",
        pytest.param("<tool_call>" + "[" * 50_000, id="deep"),
        pytest.param("<|tool_call>call:f{a:" + "[" * 5_000, id="deep_gemma"),
    ],
)
def test_what_is_no_call_stays_content(kind, text):
    assert parsed([text], kind) == parsed([*text[:99], text[99:]], kind) == ("", text, [])


@pytest.mark.parametrize("kind", WRITERS)
@pytest.mark.parametrize("number", ["1e999", "0.12345678901234567890", "9" * 5000], ids=len)
def test_a_number_keeps_its_spelling(kind, number):
    text = WRITERS[kind]("f", '{"s": "NaN", "n": 77}').replace("77", number)
    assert parsed([text], kind) == ("", "", [("f", f'{{"s": "NaN", "n": {number}}}')])


@pytest.mark.parametrize("kind", WRITERS)
def test_a_long_reply_is_scanned_a_bounded_number_of_times(kind):
    arguments = json.dumps({"o": [[1]] * 20_000})
    text, parser = WRITERS[kind]("f", arguments), TOOL_PARSERS[kind]
    add, scanned = parser.add, []

    def counting(self, piece, is_last):
        scanned.append(len(self._pending) + len(piece))
        return add(self, piece, is_last)

    for pieces in ([text], [text[i : i + 8] for i in range(0, len(text), 8)]):
        with mock.patch.object(parser, "add", counting):
            assert parsed(pieces, kind) == ("", "", [("f", arguments)])
    assert sum(scanned) < 30 * len(text)


def test_a_prompt_may_open_the_reasoning():
    assert parsed(list("\nHm.</think>Yes"), "hermes", "assistant\n<think>\n") == ("Hm.", "Yes", [])
    assert parsed(["Yes"], "hermes", "<think>\n\n</think>\n\n") == ("", "Yes", [])


def test_text_is_held_back_only_while_it_may_be_markup():
    parser = parser_for("hermes")
    pieces = ["<th", "is", " <tool", "s>", hermes(*F)[:-1], ">"]
    replies = [parser.add(piece, False) for piece in pieces]
    assert [reply.content for reply in replies] == ["", "<this", "", " <tools>", "", ""]
    assert replies[-1].calls == (F,)


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": "string"}, "5", "5"),
        ({"type": "string"}, "null", "null"),
        ({"type": "integer"}, "5", 5),
        ({"type": "integer"}, "five", "five"),
        ({"type": "number"}, "NaN", "NaN"),
        ({"type": "boolean"}, "True", True),
        ({"type": "array"}, '["a"]', ["a"]),
        ({"type": ["string", "null"]}, "None", None),
        ({"anyOf": [{"type": "string"}, {"type": "integer"}]}, "5.5", "5.5"),
        ({"enum": ["1", 2]}, "1", "1"),
        ({"$ref": "#/$defs/s", "$defs": {"s": {"type": "string"}}}, "5", "5"),
        ({"$ref": "#"}, "5", 5),
        ({"type": {}, "enum": 3, "properties": []}, "5", 5),
        (None, '"a"', '"a"'),
    ],
)
def test_a_bare_value_gets_its_type_from_the_schema(schema, text, value):
    assert exact_json.dumps(Schema.of(schema).typed(text)) == json.dumps(value)


def texts_in(kind):
    """Whole calls, their halves and the format's markers, among other things."""
    call, tags = WRITERS[kind]("g", '{"s": "@"}'), TAGS.get(kind, THINK)
    parts = [
        call,
        call,
        call[: len(call) // 2],
        call[len(call) // 2 :],
        *TOOL_PARSERS[kind].MARKERS,
    ]
    parts += [tags.opening, tags.end] if tags else [message(c, "@") for c in ("analysis", "final")]
    parts += ["<|python_tag|>", "<function=", '{"name": "g"}', "</", *'<>[]{}";\n @']
    return st.lists(st.sampled_from(parts), max_size=8).map("".join)


@pytest.mark.parametrize("kind", WRITERS)
@settings(max_examples=120)
@given(data=st.data(), cuts=st.lists(st.integers(0, 250)), is_open=st.booleans())
def test_any_text_is_parsed_alike_and_loses_only_markup(kind, data, cuts, is_open):
    text, tags = data.draw(texts_in(kind)), TAGS.get(kind, THINK)
    prompt = tags.opening if tags and is_open else ""
    pieces = [text[a:b] for a, b in itertools.pairwise([0, *sorted(cuts), None])]
    whole = parsed([text], kind, prompt)
    assert parsed(pieces, kind, prompt) == parsed([*text, ""], kind, prompt) == whole
    assert repr(whole).count("@") == text.count("@")
    if kind in ("hermes", "llama3_json"):
        assert (whole[0] + whole[1]).count('"name"') + len(whole[2]) == text.count('"name"')
