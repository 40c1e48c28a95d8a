"""Each kind of structured output as an expression in llguidance's dialect of Lark.

A grammar that is nested in another is an expression too, and keeps its rules' names to itself.
"""

import json
import math
import re
from collections.abc import Mapping
from typing import Any

import llguidance
from llguidance.gbnf_to_lark import gbnf_to_lark

from jax_infer.sampling import StructuredOutputsParams
from jax_infer.text.replies.reasoning import END_OF_THINKING, Tags
from jax_infer.text.tokenizer import Tokenizer, any_of

ANY_TEXT = "/(?s:.*)/"

# With no bound, a model that has nothing to say writes white space until `max_tokens`.
_SOME_WHITE_SPACE = {"whitespace_pattern": r"[ \t\n\r]{1,32}"}
FIXED_SPACES = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_GBNF_ROOT = re.compile(r"(?m)^[ \t]*root[ \t]*::=")
_LONGEST_GBNF = 2**15  # its converter is in Python, and takes quadratic time
# By each bound's keyword, the side that it allows
_BOUNDS = {"minimum": math.inf, "exclusiveMinimum": math.inf}
_BOUNDS |= {"maximum": -math.inf, "exclusiveMaximum": -math.inf}
_LITERALS, _ANNOTATIONS = {"const", "enum", "multipleOf"}, {"default", "examples"}
# Keywords whose own keys are names that a user chose
_BY_NAME = {"properties", "patternProperties", "$defs", "definitions", "dependentSchemas"}
_INEXACT = "the schema has an integer beyond 2**53 that cannot be enforced exactly"


def expression(form: StructuredOutputsParams) -> str:
    if form.regex:  # \d and \w are ASCII, as in a schema's patterns
        return f"/{llguidance.regex_to_lark(form.regex, 'dw')}/"
    if form.choice:  # as one terminal, which may have any number of alternatives
        return nested("start: CHOICE", f"CHOICE: {' | '.join(map(literal, form.choice))}")
    if form.grammar:
        return nested(_from_gbnf(form.grammar) if _GBNF_ROOT.search(form.grammar) else form.grammar)
    spacing = FIXED_SPACES if form.disable_any_whitespace else {}
    if form.whitespace_pattern:
        spacing = {"whitespace_pattern": form.whitespace_pattern}
    return matching(json.loads(str(form.json)) if form.json else {"type": "object"}, **spacing)


def matching(schema: Mapping[str, Any], **options: Any) -> str:
    """JSON. The options are llguidance's, which a schema may also have under "x-guidance"."""
    if not isinstance(own := schema.get("x-guidance", {}), dict):
        raise ValueError("a schema's x-guidance must be an object")
    options = own | options
    if not options.keys() & {"whitespace_pattern", "whitespace_flexible"}:
        options |= _SOME_WHITE_SPACE
    whole = _for_floats(dict(schema)) | {"x-guidance": options}
    return f"%json {json.dumps(whole, ensure_ascii=False)}"


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


def nested(*rules: str) -> str:
    return "%lark { " + "\n".join(rules) + "\n}"


def after_reasoning(answer: str, special_end: int | None = None, end: str = END_OF_THINKING) -> str:
    """Any text up to the tag `end` comes first. That tag may be the token `special_end`."""
    by_text = f"reasoning[lazy]: {ANY_TEXT} {literal(end)}"
    return nested(
        f"answer: {answer}",
        r"start: reasoning /\n{0,2}/ answer",
        by_text if special_end is None else f"reasoning: {ANY_TEXT} <[{special_end}]>",
    )


class Markup:
    """Expressions for a format's own texts. A special token in one matches only that token."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._special = {text: token for token, text in tokenizer.special_tokens.items()}
        self._any_special = re.compile(f"({any_of(self._special).pattern})")

    def has_token(self, text: str) -> bool:
        return self._tokenizer.token_id(text) is not None

    def is_special(self, text: str) -> bool:
        return text in self._special

    def exactly(self, text: str) -> str:
        parts = filter(None, self._any_special.split(text))
        return " ".join(
            f"<[{self._special[p]}]>" if self.is_special(p) else literal(p) for p in parts
        )

    def rule(self, name: str, tag: str, *, after: str = "") -> str:
        """For a tag `after` an expression. A plain tag's rule is lazy, so it wins over any text."""
        lazy = "" if self._any_special.search(tag) else "[lazy]"
        return f"{name}{lazy}: {after} {self.exactly(tag)}"

    def after_reasoning(self, tags: Tags, answer: str) -> str:
        return after_reasoning(answer, self._special.get(tags.end), tags.end)

    def after_optional_reasoning(self, tags: Tags, answer: str, *, is_free: bool) -> str:
        """White space may come before the first tag if the answer `is_free` to start with any.

        Before any other answer, white space would leave the model no choice but to reason.
        """
        return nested(
            f"answer: {answer}",
            f"start: (opening {self.after_reasoning(tags, literal(''))})? answer",
            self.rule("opening", tags.opening, after=r"/\s*/" if is_free else ""),
        )


def _from_gbnf(grammar: str) -> str:
    if len(grammar) > _LONGEST_GBNF:
        raise ValueError(f"a grammar in GBNF may have {_LONGEST_GBNF} characters: write it in Lark")
    try:
        return gbnf_to_lark(grammar)
    except Exception as error:  # it raises nothing narrower
        raise ValueError(f"the grammar is not valid GBNF: {error}") from None


def _for_floats(value: Any, keyword: str = "") -> Any:
    """llguidance rounds numbers to float64. So tighten a huge bound, and refuse a huge value."""
    if keyword in _LITERALS and _has_beyond(2**53, value):
        raise ValueError(_INEXACT)
    if keyword in _LITERALS | _ANNOTATIONS:
        return value
    if isinstance(value, dict):
        return {k: _for_floats(v, "" if keyword in _BY_NAME else k) for k, v in value.items()}
    if isinstance(value, list):
        return list(map(_for_floats, value))
    if keyword not in _BOUNDS or not _has_beyond(2**53, value):
        return value
    if _has_beyond(2**64, value):
        raise ValueError(_INEXACT)
    return int(math.nextafter(value, _BOUNDS[keyword]))


def _has_beyond(limit: int, value: Any) -> bool:
    """Whether there is a larger integer anywhere in it."""
    if isinstance(value, dict | list):
        items = value.values() if isinstance(value, dict) else value
        return any(_has_beyond(limit, item) for item in items)
    return isinstance(value, int) and abs(value) > limit
