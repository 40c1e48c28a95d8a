"""Conversations to token ids, by the checkpoint's chat template."""

import datetime
import json
import re
import uuid
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn, TypeAlias

import jinja2
from jinja2.sandbox import ImmutableSandboxedEnvironment

from jax_infer.engine.added_tokens import named_tokens
from jax_infer.engine.tokenizer import Tokenizer
from jax_infer.models.checkpoint import Checkpoint
from jax_infer.ops.checks import refuse

Conversation: TypeAlias = Sequence[Mapping[str, Any]]
Variables: TypeAlias = Mapping[str, Any] | None

_DEFAULTS = {"add_generation_prompt": True, "tools": None, "documents": None}


class ChatTemplate:
    def __init__(self, tokenizer: Tokenizer) -> None:
        checkpoint = tokenizer.checkpoint
        config = checkpoint.json("tokenizer_config.json")
        source = checkpoint.text("chat_template.jinja") or config.get("chat_template")
        named = source if isinstance(source, list) else [{"name": "default", "template": source}]
        sources = {str(t.get("name")): t.get("template") for t in named if isinstance(t, dict)}
        self._template = self._for_tools = _compile(sources.get("default"), checkpoint)
        if "tool_use" in sources:
            self._for_tools = _compile(sources["tool_use"], checkpoint)
        self._tokenizer = tokenizer
        longest_first = sorted(tokenizer.aliases, key=len, reverse=True)
        self._special = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")

    def encode(self, messages: Conversation, variables: Variables = None) -> tuple[str, list[int]]:
        """The prompt's text and ids. A special token in a message or a variable stays text."""
        _check(messages, variables := {} if variables is None else variables)
        # Such tokens sit out the rendering as markers, so those that remain are the template's.
        marker, hidden = uuid.uuid4().hex, []

        def hide(match: re.Match[str]) -> str:
            hidden.append(match[0])
            return f"{marker}{len(hidden) - 1}_"

        def reveal(text: str) -> str:
            return re.sub(rf"{marker}(\d+)_", lambda match: hidden[int(match[1])], text)

        context = {**_DEFAULTS, **variables, "messages": messages}
        text = self._render(_map_strings(context, lambda s: self._special.sub(hide, s)))
        if not hidden:
            return text, self._tokenizer.encode(text, add_special=False)
        aliased = self._special.sub(lambda match: self._tokenizer.aliases[match[0]], text)
        return reveal(text), self._tokenizer.encode_aliased(reveal(aliased))

    def _render(self, context: dict[str, Any]) -> str:
        template = self._template if context["tools"] is None else self._for_tools
        try:
            return template.render(context)
        except Exception as error:  # a template is a program, and can fail in any way
            raise ValueError(f"the chat template refused the messages: {error}") from None


def _compile(source: Any, checkpoint: Checkpoint) -> jinja2.Template:
    if not isinstance(source, str):
        raise ValueError(f"{checkpoint.name} has no chat template: give it plain prompts")
    # This tag only marks the assistant's turns for training.
    source = re.sub(r"({%[-+]?\s*)generation\b", r"\1if true", source)
    source = re.sub(r"({%[-+]?\s*)endgeneration\b", r"\1endif", source)
    try:
        return _environment().from_string(source, globals=named_tokens(checkpoint))
    except (jinja2.TemplateError, SyntaxError, RecursionError) as error:
        raise ValueError(f"{checkpoint.name} has a faulty chat template: {error}") from None


def _check(messages: Conversation, variables: Any) -> None:
    if not isinstance(variables, Mapping) or not all(isinstance(name, str) for name in variables):
        raise refuse("chat_template_kwargs", "a mapping from names to values", variables)
    if "messages" in variables:
        raise ValueError("chat_template_kwargs cannot set 'messages'")
    if variables.get("continue_final_message"):  # an option of transformers, not of templates
        raise ValueError("continue_final_message in chat_template_kwargs is not supported")
    if isinstance(messages, str) or not isinstance(messages, Sequence) or not messages:
        raise refuse("messages", "a list of at least one message", messages)
    for message in messages:
        fields = message if isinstance(message, Mapping) else {}
        only_calls = fields.get("tool_calls") and fields.get("content") is None
        required = ("role",) if only_calls else ("role", "content")
        if not all(isinstance(fields.get(key), str) for key in required):
            raise refuse("each message", "a mapping with the strings 'role' and 'content'", message)


def _map_strings(value: Any, function: Callable[[str], str]) -> Any:
    if isinstance(value, str):
        return function(value)
    if isinstance(value, Mapping):
        return {_map_strings(k, function): _map_strings(v, function) for k, v in value.items()}
    if isinstance(value, Sequence):
        return [_map_strings(item, function) for item in value]
    return value


def _environment() -> jinja2.Environment:
    """A sandbox with what transformers offers its templates."""

    def raise_exception(message: str) -> NoReturn:
        raise jinja2.TemplateError(message)

    def to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
        return json.dumps(value, ensure_ascii=ensure_ascii, **options)

    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = to_json
    environment.globals["raise_exception"] = raise_exception
    environment.globals["strftime_now"] = lambda pattern: datetime.datetime.now().strftime(pattern)
    return environment
