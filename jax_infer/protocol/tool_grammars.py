"""Grammars that hold a reply's calls to the tools, in the formats that `text.replies` reads."""

import dataclasses
import json
import re
from collections.abc import Callable, Sequence

from jax_infer.protocol.argument_grammars import as_gemma, as_json, as_xml
from jax_infer.protocol.bodies import Function
from jax_infer.text.grammars import ANY_TEXT, Markup, literal, nested
from jax_infer.text.replies.gemma_calls import Gemma4Parser
from jax_infer.text.replies.harmony import CHANNEL, CONSTRAIN, END, FINAL_HEADER, MESSAGE, START
from jax_infer.text.replies.json_calls import (
    PYTHON_TAG,
    HermesParser,
    Llama3Parser,
    MistralParser,
    NemotronParser,
)
from jax_infer.text.replies.parts import NAME, ToolParser
from jax_infer.text.replies.xml_calls import XmlParser

_CALL_ID = "/[a-zA-Z0-9]{9}/"  # as Mistral's models write one


@dataclasses.dataclass(frozen=True)
class Calls:
    """A reply is calls of the `functions`, or matches the expression `otherwise`, if given."""

    functions: Sequence[Function]
    parallel: bool
    otherwise: str | None
    markup: Markup

    @property
    def is_free(self) -> bool:
        """Whether the model may write any text in place of calls, or before them."""
        return self.otherwise == ANY_TEXT

    def any_function(self, write: Callable[[Function], str]) -> str:
        return f"({' | '.join(map(write, self.functions))})"

    def several(self, between: str) -> str:
        return f"call ({self.markup.exactly(between)} call)*" if self.parallel else "call"

    def tagged(self, start: str, call: str, *, between: str, end: str = "") -> str:
        return nested(
            f"start: opening {self.several(between)} {self.markup.exactly(end)}"
            + (f" | {self.otherwise}" if self.otherwise else ""),
            self.markup.rule("opening", start, after=ANY_TEXT if self.is_free else ""),
            f"call: {call}",
        )


def _hermes(calls: Calls) -> str:
    start, end = HermesParser.START, calls.markup.exactly(f"\n{HermesParser.END}")
    call = calls.any_function(lambda function: f'{_json_call(function)} "}}"')
    return calls.tagged(start, rf'"\n" {call} {end}', between=f"\n{start}")


def _xml(calls: Calls) -> str:
    def call(function: Function) -> str:
        start = literal(f"\n<function={_name(function)}>\n")
        return f"{start} {as_xml(function)}"

    start, end = XmlParser.START, calls.markup.exactly(f"</function>\n{XmlParser.END}")
    return calls.tagged(start, f"{calls.any_function(call)} {end}", between=f"\n{start}")


def _gemma4(calls: Calls) -> str:
    def call(function: Function) -> str:
        return f"{literal(f'call:{_name(function)}')} {as_gemma(function, calls.markup)}"

    start, end = Gemma4Parser.START, calls.markup.exactly(Gemma4Parser.END)
    return calls.tagged(start, f"{calls.any_function(call)} {end}", between=start)


def _nemotron(calls: Calls) -> str:
    call = calls.any_function(lambda function: f'{_json_call(function)} "}}"')
    start, end = NemotronParser.START, NemotronParser.END
    return calls.tagged(f"{start}[", call, between=", ", end=f"]{end}")


def _mistral(calls: Calls) -> str:
    """The vocabulary tells which generation of the format a model writes."""
    start, markup = MistralParser.START, calls.markup
    if not markup.has_token(MistralParser.ARGS):
        own_id = rf'(", \"id\": \"" {_CALL_ID} "\"")?'
        call = f'{calls.any_function(_json_call)} {own_id} "}}"'
        more = '(", " one)*' if calls.parallel else ""
        listed = nested(f'start: " "? "[" one {more} "]"', f"one: {call}")
        return dataclasses.replace(calls, parallel=False).tagged(start, listed, between="")
    middle = markup.exactly(MistralParser.ARGS)
    if markup.has_token(MistralParser.CALL_ID):
        middle = f"({markup.exactly(MistralParser.CALL_ID)} {_CALL_ID})? {middle}"
    call = calls.any_function(lambda f: f"{literal(_name(f))} {middle} {as_json(f)}")
    return calls.tagged(start, call, between=start)


def _llama3(calls: Calls) -> str:
    """Whatever starts with a brace is a call."""
    if calls.otherwise not in (None, ANY_TEXT):
        raise ValueError(
            "this model's tool calls look like answers, so tools can go with response_format or "
            'structured_outputs only if tool_choice is not "auto"'
        )
    tag = f"{calls.markup.exactly(PYTHON_TAG)}? " if calls.markup.has_token(PYTHON_TAG) else ""
    call = calls.any_function(lambda function: _json_call(function, "parameters"))
    no_call = r" | /\s*([^{\s](?s:.*))?/" if calls.is_free else ""
    return nested(f"start: {tag}{calls.several('; ')}{no_call}", f'call: {call} "}}"')


def with_channels(calls: Calls) -> str:
    """gpt-oss's whole reply: perhaps reasoning, and then one call or the answer."""
    exactly, turn = calls.markup.exactly, f"{START}assistant"

    def message(channel: str) -> str:
        return f"({exactly(CHANNEL + channel + MESSAGE)} text {exactly(turn)})?"

    def call(function: Function) -> str:
        to, channel = f" to=functions.{_name(function)}", f"{CHANNEL}commentary"
        return f"({exactly(channel + to)} | {exactly(to + channel)}) typed {as_json(function)}"

    endings = [calls.any_function(call)] if calls.functions else []
    endings += [f"{exactly(FINAL_HEADER)} {calls.otherwise}"] if calls.otherwise else []
    preamble = message("commentary") if calls.is_free else ""
    return nested(
        f"start: ({exactly(turn)})? {message('analysis')} {preamble} ({' | '.join(endings)})",
        calls.markup.rule("text", END, after=ANY_TEXT),
        f'typed: (" json" | {exactly(f" {CONSTRAIN}json")})? {exactly(MESSAGE)}',
    )


GRAMMARS: dict[type[ToolParser], Callable[[Calls], str]] = {
    HermesParser: _hermes,
    Llama3Parser: _llama3,
    MistralParser: _mistral,
    XmlParser: _xml,
    Gemma4Parser: _gemma4,
    NemotronParser: _nemotron,
}


def _json_call(function: Function, key: str = "arguments") -> str:
    """Without its last brace."""
    start = f'{{"name": {json.dumps(function.name, ensure_ascii=False)}, "{key}": '
    return f"{literal(start)} {as_json(function)}"


def _name(function: Function) -> str:
    if not re.fullmatch(NAME, function.name):
        raise ValueError(f"this model's format of calls cannot have the name {function.name!r}")
    return function.name
