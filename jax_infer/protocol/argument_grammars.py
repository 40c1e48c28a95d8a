"""Grammars that hold a call's arguments to the tool's schema: as JSON, as XML, or as Gemma 4's.

A strict tool is refused if its schema cannot be enforced. For any other tool, what cannot be
enforced is left out: a keyword, or else the whole schema.
"""

import abc
import json
import re
from collections.abc import Callable, Iterable
from typing import Any

from jax_infer.protocol.bodies import Function
from jax_infer.protocol.errors import Json
from jax_infer.sampling.structured import check_size
from jax_infer.text.compiling import fault_of
from jax_infer.text.grammars import FIXED_SPACES, Markup, literal, matching, nested
from jax_infer.text.replies import gemma_calls, xml_calls
from jax_infer.text.replies.gemma_calls import QUOTE
from jax_infer.text.schemas import Option, Schema

_ANY_OBJECT, _NO_PARAMETERS = {"type": "object"}, {"additionalProperties": False}
_AS_IN_PYTHON = {"boolean": ' | "True" | "False"', "null": ' | "None"'}  # as templates print them


def as_json(function: Function) -> str:
    """The arguments are a schema of their own, so that their `$ref`s keep their meaning."""
    return _enforcing(function, lambda schema: matching(schema, lenient=not function.strict))


def as_xml(function: Function) -> str:
    return _enforcing(function, lambda schema: _Xml(function, schema).expression())


def as_gemma(function: Function, markup: Markup) -> str:
    return _enforcing(function, lambda schema: _Gemma(function, schema, markup).expression())


def _enforcing(function: Function, write: Callable[[Json], str]) -> str:
    schema = (function.parameters or _NO_PARAMETERS) | _ANY_OBJECT
    try:
        _check(matching(schema, lenient=not function.strict))  # so it is well-formed
        return write(schema)
    except (ValueError, RecursionError) as error:
        if function.strict:
            raise ValueError(f"the tool {function.name!r} cannot be strict: {error}") from None
    return write(_ANY_OBJECT)


def _check(expression: str) -> None:
    if fault := fault_of(expression):
        raise ValueError(fault)


class _Grammar(abc.ABC):
    """The rules for one tool. An object gets only the keys that its schema names, if it has any."""

    def __init__(self, function: Function, schema: Json) -> None:
        self._is_strict, self._root = function.strict, schema
        self._rules, self._size = list[str](), 0

    def expression(self) -> str:
        start = self._either(map(self._arguments, Schema.of(self._root).options))
        return nested(f"start: {start}", *self._rules)

    @abc.abstractmethod
    def _arguments(self, option: Option) -> str: ...

    def _rule(self, expression: str, name: str | None = None) -> str:
        """Its name. One in capitals is a terminal."""
        name = name or f"rule{len(self._rules)}"
        self._rules.append(f"{name}: {expression}")
        self._size += len(self._rules[-1])
        check_size(self._size)
        return name

    def _either(self, expressions: Iterable[str]) -> str:
        if not (distinct := dict.fromkeys(expressions)):
            raise ValueError("a part of its schema allows no value")
        return f"({' | '.join(distinct)})"

    def _leave_out(self, option: Option, *enforced: str) -> None:
        if self._is_strict and (others := option.keys() - {"type", *enforced}):
            raise ValueError(f"this model's format of calls cannot be held to {min(others)!r}")

    def _members(self, option: Option) -> tuple[list[tuple[str, Schema, bool]], Schema | None]:
        """Each key with its schema and whether it is required. Or the schema for any key."""
        self._leave_out(option, "properties", "required", "additionalProperties")
        others = option.get("additionalProperties", {})
        required = dict.fromkeys(option.get("required", ()), others)
        named = option.get("properties", {})
        named = named | {key: node for key, node in required.items() if key not in named}
        members = [
            (key, Schema(node, self._root), key in required)
            for key, node in named.items()
            if node is not False
        ]
        return members, None if named or others is False else Schema(others, self._root)

    def _json(self, schema: Json) -> str:
        written = json.dumps(schema)
        if '"$ref": "#"' in written:
            raise ValueError("this model's format of calls cannot be held to a $ref to the root")
        if '"$ref"' in written:
            schema = schema | {
                k: self._root[k] for k in ("$defs", "definitions") if k in self._root
            }
        _check(expression := matching(schema, lenient=not self._is_strict, **FIXED_SPACES))
        is_plain = len(schema) == 1
        return self._rule(expression + (_AS_IN_PYTHON.get(schema["type"], "") if is_plain else ""))

    def _text_before(self, end: str, option: Option, then: str) -> str:
        """A terminal for a string without `end` in it, and `then`."""
        text = f"({self._characters(option)} & ~(/(?s:.*)/ {literal(end)} /(?s:.*)/))"
        return self._rule(f"{text} {literal(then)}", f"TEXT{len(self._rules)}")

    def _characters(self, option: Option) -> str:
        self._leave_out(option, "minLength", "maxLength")
        return f"/(?s:.){_times(*_bounds(option, 'minLength', 'maxLength'))}/"


class _Xml(_Grammar):
    """A string is plain text, and any other value is JSON."""

    _END = "\n</parameter>"

    def _arguments(self, option: Option) -> str:
        members, others = self._members(option)
        if others:
            key = r'"<parameter=" /[^<>\n]+>\n/'
            return rf'({key} {self._value(others)} "\n")*'
        return " ".join(self._member(*member) for member in members) or '""'

    def _member(self, key: str, schema: Schema, is_required: bool) -> str:
        if not re.fullmatch(xml_calls.KEY, key):
            raise ValueError(f"this model's format of calls cannot have the key {key!r}")
        start = literal(f"<parameter={key}>\n")
        return rf'({start} {self._value(schema)} "\n")' + ("" if is_required else "?")

    def _value(self, schema: Schema) -> str:
        texts = [o for o in schema.options if o["type"] == "string" and "const" not in o]
        if not texts:
            return self._either(map(self._option, schema.options))
        # Free text can spell the other options too, and is then read as one of them.
        for option in schema.options:
            if option["type"] != "string":
                self._leave_out(option)
        return self._either(self._text_before("</parameter>", o, self._END) for o in texts)

    def _option(self, option: Option) -> str:
        if option["type"] == "string":
            self._leave_out(option, "const")
            return literal(option["const"] + self._END)
        return f"{self._json(option)} {literal(self._END)}"


class _Gemma(_Grammar):
    """Keys are in alphabetical order, as the chat template writes them."""

    def __init__(self, function: Function, schema: Json, markup: Markup) -> None:
        super().__init__(function, schema)
        self._markup, self._names = markup, dict[str, str]()

    def _arguments(self, option: Option) -> str:
        members, others = self._members(option)
        if others:
            member = rf'/\w+/ ":" {self._value(others)}'
            return f'"{{" ({member} ("," {member})*)? "}}"'
        # From the last key back: the members from here on, as the first ones and after others
        first = later = '""'
        for key, schema, is_required in sorted(members, key=lambda m: m[0].lower(), reverse=True):
            member = f'{self._key(key)} ":" {self._value(schema)}'
            first = self._rule(f"{member} {later}" + ("" if is_required else f" | {first}"))
            later = self._rule(f'("," {member}){"" if is_required else "?"} {later}')
        return f'"{{" {first} "}}"'

    def _value(self, schema: Schema) -> str:
        """Equal schemas share a rule, so one may contain itself."""
        if (key := json.dumps(schema.node)) not in self._names:
            name = self._names[key] = f"value{len(self._names)}"
            self._rule(self._either(map(self._option, schema.options)), name)
        return self._names[key]

    def _option(self, option: Option) -> str:
        if "const" in option:
            self._leave_out(option, "const")
            return self._constant(option["const"])
        if option["type"] == "object":
            return self._arguments(option)
        if option["type"] == "array":
            return self._array(option)
        if option["type"] != "string":
            return self._json(option)
        quote = self._markup.exactly(QUOTE)
        if self._markup.is_special(QUOTE):
            return f"{quote} {self._characters(option)} {quote}"
        return f"{quote} {self._text_before(QUOTE, option, QUOTE)}"

    def _array(self, option: Option) -> str:
        self._leave_out(option, "items", "minItems", "maxItems")
        least, most = _bounds(option, "minItems", "maxItems")
        items = Schema({} if "prefixItems" in option else option.get("items", {}), self._root)
        if most == 0 or not items.options:
            return '"[" "]"'
        item, more = self._value(items), _times(max(least - 1, 0), most and most - 1)
        listed = item if most == 1 else f'{item} ("," {item}){more}'
        return f'"[" ({listed}){"" if least else "?"} "]"'

    def _constant(self, value: Any) -> str:
        if isinstance(value, dict):
            parts = (f'{self._key(k)} ":" {self._constant(v)}' for k, v in value.items())
            return '"{" ' + ' "," '.join(parts) + ' "}"'
        if isinstance(value, list):
            return '"[" ' + ' "," '.join(map(self._constant, value)) + ' "]"'
        if isinstance(value, str):
            quote = self._markup.exactly(QUOTE)
            return f"{quote} {literal(value)} {quote}"
        return literal(json.dumps(value))

    def _key(self, key: str) -> str:
        return literal(key) if re.fullmatch(gemma_calls.KEY, key) else self._constant(key)


def _bounds(option: Option, low: str, high: str) -> tuple[int, int | None]:
    least, most = option.get(low, 0), option.get(high)
    if most is not None and most < least:
        raise ValueError(f"{low} is greater than {high}")
    return least, most


def _times(least: int, most: int | None) -> str:
    return f"{{{least},{'' if most is None else most}}}"
