"""The calls of Qwen3.5, Qwen3-Coder and Nemotron 3:

    <tool_call>
    <function=name>
    <parameter=key>
    value
    </parameter>
    </function>
    </tool_call>

A string has no quotes and no escapes, so only the tool's schema tells "5" from 5.
"""

import re

from jax_infer.text.replies.parts import NAME, TaggedParser, ToolCall, after, call_of

KEY = r"[^<>\n]+"

_FUNCTION, _PARAMETER = re.compile(f"<function=({NAME})>"), re.compile(rf"\s*<parameter=({KEY})>")
# An end tag that is followed by anything else belongs to the value.
_END = r"</parameter>(?=\s*(?:<parameter=|</function>))"
_TEXT = re.compile(f"(.*?){_END}", re.DOTALL)
_JSON = re.compile(rf'((?:"(?:[^"\\]|\\.)*+"|[^"])*?){_END}', re.DOTALL)  # skips over its strings


class XmlParser(TaggedParser):
    START, END = "<tool_call>", "</tool_call>"
    MARKERS, ENDINGS = (START, END), (END,)
    # These models sometimes leave out the tag that ends their reasoning, or that starts a call.
    ENDS_REASONING, LENIENT_STARTS = START, ("<function=",)

    def _read(self, text: str, is_last: bool) -> tuple[list[ToolCall], str]:
        if not (function := _FUNCTION.match(text)):
            raise ValueError("no function is named")
        parameters, arguments, position = self._schema(function[1]), {}, function.end()
        while key := _PARAMETER.match(text, position):
            schema = parameters.member(key[1])
            if not (value := (_TEXT if "string" in schema.types else _JSON).match(text, key.end())):
                raise ValueError("a value has no end")
            arguments[key[1]] = schema.typed(value[1].removeprefix("\n").removesuffix("\n"))
            position = value.end()
        rest = after(self.END, after("</function>", text[position:]), may_be_missing=is_last)
        return [call_of(function[1], arguments)], rest
