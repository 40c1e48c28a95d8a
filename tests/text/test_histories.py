"""Earlier turns, for the templates that need them in a form of their own."""

import re

import pytest

from jax_infer.checkpoint.files import Checkpoint
from jax_infer.text.chat import ChatTemplate
from jax_infer.text.tokenizer import Tokenizer
from tests.byte_tokenizer import ids as bytes_of
from tests.server.families import FAMILIES

CALLS = [{"id": f"call_{name}", "function": {"name": name, "arguments": "{}"}} for name in "fg"]
HISTORY = [
    {"role": "user", "content": "[THINK]"},
    {"role": "assistant", "content": "Wait.", "reasoning_content": "Hm.", "tool_calls": CALLS},
    {"role": "tool", "content": "G", "tool_call_id": "call_g"},
    {"role": "tool", "content": "F", "tool_call_id": "call_f"},
]


def encoded(folder, family, template, **variables):
    tokenizer = Tokenizer(Checkpoint(FAMILIES[family].write_tokenizer(folder, template)))
    return ChatTemplate(tokenizer).encode(HISTORY, variables)


def test_mistral_gets_ids_of_nine_characters_and_its_reasoning_in_tags(tmp_path):
    template = (
        "{# [/THINK] #}{% for m in messages %}{{ m.content }}{{ m.tool_call_id }}"
        "{% for c in m.tool_calls %}[TOOL_CALLS]{{ c.id }}{% endfor %}{% endfor %}"
    )
    text, ids = encoded(tmp_path, "mistral", template)
    calls = r"\[TOOL_CALLS\](\w{9})\[TOOL_CALLS\](\w{9})"
    match = re.fullmatch(rf"\[THINK\]\[THINK\]Hm.\[/THINK\]Wait.{calls}G\2F\1", text)
    assert match[1] != match[2]
    assert ids.count(*FAMILIES["mistral"].ids("[THINK]")) == 1  # the user's stays text


@pytest.mark.parametrize("key", ["a></s", "/s", "s", "s>a"])
def test_a_templates_brackets_make_no_special_token_of_a_name(tmp_path, key):
    template = (
        "{{ '</s>' if false }}{% for k in tools[0] %}<{{ k }}>{% endfor %}"
        "{% for k in messages[0].tool_calls[0].arguments %}<{{ k }}>{% endfor %}"
    )
    tokenizer = Tokenizer(Checkpoint(FAMILIES["qwen3_5"].write_tokenizer(tmp_path, template)))
    turn = {"role": "assistant", "tool_calls": [{"arguments": {key: 1}}]}
    text = f"<{key}>" * 2
    assert ChatTemplate(tokenizer).encode([turn], {"tools": [{key: 1}]}) == (text, bytes_of(text))


def test_gpt_oss_gets_one_call_a_turn_with_its_thinking_and_descriptions(tmp_path):
    template = (
        "{{ tools[0].function.description + '<|channel|>' }}{% for m in messages[1:] %}"
        "{{ m.thinking }}|{{ m.tool_calls[0].function.name if m.tool_calls }}{{ m.content }}"
        "{% endfor %}"
    )
    text, _ = encoded(tmp_path, "gpt_oss", template, tools=[{"function": {"name": "f"}}])
    assert text == "<|channel|>Hm.\nWait.|f|F|g|G"
