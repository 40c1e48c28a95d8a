"""Each family's markup on the byte tokenizer, with a small template that writes a call in it."""

import contextlib
import re
from collections.abc import Callable
from typing import NamedTuple
from unittest import mock

from tests import byte_tokenizer
from tests.engine import fakes
from tests.support import edit_json, read_json
from tests.text.test_replies import gemma, harmony, hermes, mistral, mistral_list, nemotron, xml

FIRST_MARKER = 4 + 0x0E  # they take the places of control characters, to fit the tiny model


class Family(NamedTuple):
    write: Callable[[str, str], str]  # a call, from its name and its arguments in JSON
    special: str = ""
    added: str = ""  # the tokens that are not special
    reasoning: str = "{}"
    answer: str = "{}"
    prompt_end: str = ""

    @property
    def markers(self):
        return f"{self.special} {self.added}".split()

    def ids(self, text):
        """A marker is its token, unless a backslash follows its first character."""
        parts = re.split(f"({'|'.join(map(re.escape, self.markers)) or '(?!)'})", text)
        return [
            token
            for part in parts
            for token in (
                [FIRST_MARKER + self.markers.index(part)]
                if part in self.markers
                else byte_tokenizer.ids(re.sub(r"(?<=[<\[])\\", "", part))
            )
        ]

    def write_tokenizer(self, folder, template=None):
        template = template or (
            "{{ tools|length if tools }}{% for m in messages %}{{ m.role[0] }}{{ m.content }}"
            "{% if m.tool_calls %}" + self.write("add", '{"a": 1}') + "{% endif %}</s>{% endfor %}"
            "{% if add_generation_prompt %}a" + self.prompt_end + "{% endif %}"
        )
        byte_tokenizer.write(folder, eos_token="</s>", chat_template=template)
        spec = read_json(folder / "tokenizer.json")
        added, vocab = spec["added_tokens"], spec["model"]["vocab"]
        for token, text in enumerate(self.markers, FIRST_MARKER):
            vocab |= {f"<0x{token - 4:02X}>": len(vocab), text: token}
            added.append(added[0] | {"id": token, "content": text, "special": text in self.special})
        edit_json(folder / "tokenizer.json", **spec)
        return folder

    @contextlib.contextmanager
    def wanting(self, text):
        """The fake model writes this as far as it may. Otherwise it takes a token at random."""
        tokens, starts, at_random = [*self.ids(text), byte_tokenizer.EOS], [], fakes.fake_tokens

        def next_token(history, seed, count, allowed):
            starts.append(len(history))
            wanted = tokens[min(len(history) - starts[0], len(tokens) - 1)]
            is_allowed = allowed is fakes.LETTERS or wanted in allowed
            return [wanted] if is_allowed else at_random(history, seed, count, allowed)

        with mock.patch.object(fakes, "fake_tokens", next_token):
            yield


_MISTRAL, _HERMES = "[TOOL_CALLS] [ARGS] [CALL_ID] [THINK] [/THINK]", "<tool_call> </tool_call>"
FAMILIES = {
    "mistral": Family(mistral, _MISTRAL, reasoning="[THINK]{}[/THINK]"),
    "mistral_nemo": Family(mistral_list, "[TOOL_CALLS]"),
    "granite4": Family(hermes, f"{_HERMES} <think> </think>", reasoning="<think>{}</think>"),
    "qwen3_5": Family(xml, "", f"{_HERMES} <think> </think>", "{}</think>", prompt_end="<think>"),
    "nemotron_2": Family(nemotron, reasoning="{}</think>", prompt_end="<think>"),
    "gemma4": Family(
        gemma,
        '<|tool_call> <tool_call|> <|"|> <|tool_response> <|channel> <channel|>',
        reasoning="<|channel>thought\n{}<channel|>",
    ),
    "gpt_oss": Family(
        harmony,
        "<|start|> <|channel|> <|message|> <|end|> <|constrain|> <|call|> <|return|>",
        reasoning="<|channel|>analysis<|message|>{}<|end|><|start|>assistant",
        answer="<|channel|>final<|message|>{}",
    ),
}
