"""A tool's JSON schema, for the formats whose arguments are not JSON. It may be malformed."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any, TypeAlias

from jax_infer.text import exact_json

Option: TypeAlias = dict[str, Any]  # a schema with exactly one "type"

TYPES = "null", "boolean", "integer", "number", "string", "array", "object"
_OF_NUMBERS = {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"}
# The keywords that restrict a value of each type, and under "" those that restrict any value
_KEYWORDS = {
    "": {"$ref", "allOf", "anyOf", "oneOf", "not", "if", "const", "enum"},
    "integer": _OF_NUMBERS,
    "number": _OF_NUMBERS,
    "string": {"minLength", "maxLength", "pattern", "format"},
    "array": {"items", "prefixItems", "minItems", "maxItems", "uniqueItems", "contains"},
    "object": {"properties", "required", "additionalProperties", "patternProperties"}
    | {"propertyNames", "minProperties", "maxProperties", "dependentRequired", "dependentSchemas"},
}
_ALL_KEYWORDS = set[str]().union(*_KEYWORDS.values())
_FROM_PYTHON = {"True": "true", "False": "false", "None": "null"}  # as templates print them


@dataclasses.dataclass(frozen=True)
class Schema:
    node: Any
    root: Any  # which `$ref`s point into

    @staticmethod
    def of(root: Any) -> "Schema":
        return Schema(root, root)

    @functools.cached_property
    def options(self) -> list[Option]:
        """A value has to match one of these. Each has only the keywords that restrict it.

        `$ref`, `anyOf` and `oneOf` are followed, unless other restrictions stand beside them.
        """
        options, waiting, seen = list[Option](), [self.node], set()
        for node in waiting:  # which grows
            if node is False or id(node) in seen:
                continue
            seen.add(id(node))
            node = node if isinstance(node, dict) else {}
            if (branches := self._branches(node)) is None:
                options += _by_type(node)
            else:
                waiting += branches
        return options

    @functools.cached_property
    def types(self) -> set[str]:
        """If it allows no value, it tells nothing about the type of one that is there anyway."""
        return {option["type"] for option in self.options} or set(TYPES)

    def member(self, key: str) -> "Schema":
        """That of an object's value under this key."""
        objects = [option for option in self.options if option["type"] == "object"]
        listed = [o["properties"] for o in objects if isinstance(o.get("properties"), dict)]
        named = [properties[key] for properties in listed if key in properties]
        return self._any_of(named or [o.get("additionalProperties", {}) for o in objects])

    def item(self) -> "Schema":
        return self._any_of([o.get("items", {}) for o in self.options if o["type"] == "array"])

    def typed(self, text: str) -> Any:
        """The value that a text without quotes stands for. A string only if no other fits."""
        if any(option.get("const") == text for option in self.options):
            return text
        try:
            value = exact_json.loads(_FROM_PYTHON.get(text.strip(), text))
        except (ValueError, RecursionError):
            return text
        fits = "string" not in self.types or _types_of(value) & (self.types - {"string"})
        return value if fits else text

    def _any_of(self, nodes: list[Any]) -> "Schema":
        return Schema({"anyOf": nodes}, self.root)

    def _branches(self, node: dict[str, Any]) -> list[Any] | None:
        if len(keywords := node.keys() & _ALL_KEYWORDS) != 1:
            return None
        value = node[keyword := keywords.pop()]
        if keyword == "$ref" and (target := self._target(value)) is not None:
            branches = [target]
        elif isinstance(value, list) and (
            keyword in ("anyOf", "oneOf") or (keyword == "allOf" and len(value) == 1)
        ):
            branches = value
        else:
            return None
        agree = (isinstance(b, dict) and b.get("type") == node.get("type") for b in branches)
        return branches if "type" not in node or all(agree) else None

    def _target(self, reference: Any) -> Any:
        first, *path = str(reference).split("/")
        node = self.root if first == "#" else None
        for step in path:
            key = step.replace("~1", "/").replace("~0", "~")
            node = node.get(key) if isinstance(node, dict) else None
        return node


def _by_type(node: dict[str, Any]) -> Iterator[Option]:
    """An option for each of its types, or a "const" for each value that it lists."""
    named = node.get("type")
    named = named if isinstance(named, list) else [named]
    listing = "const" if "const" in node else "enum" if isinstance(node.get("enum"), list) else None
    values = [node["const"]] if listing == "const" else node.get("enum", [])
    for name in [name for name in TYPES if name in named] or TYPES:
        keywords = (_KEYWORDS[""] | _KEYWORDS.get(name, set())) - {listing}
        option = {"type": name} | {key: node[key] for key in sorted(keywords & node.keys())}
        if listing:
            yield from (option | {"const": value} for value in values if name in _types_of(value))
        else:
            yield option


def _types_of(value: Any) -> set[str]:
    if isinstance(value, exact_json.Number):
        value = float(value.text)
    if type(value) in (int, float):
        return {"number", "integer"} if value % 1 == 0 else {"number"}
    names = {type(None): "null", bool: "boolean", str: "string", list: "array", dict: "object"}
    return {names[type(value)]}
