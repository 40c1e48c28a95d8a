"""Conversations to token ids, by the checkpoint's chat template."""

import contextlib
import datetime
import functools
import json
import re
import threading
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NoReturn, TypeAlias

import jinja2
from jinja2 import nodes
from jinja2.sandbox import ImmutableSandboxedEnvironment

from jax_infer.checkpoint.files import TEMPLATE, TOOL_TEMPLATE, Checkpoint
from jax_infer.ops.checks import refuse
from jax_infer.text.added_tokens import named_tokens
from jax_infer.text.histories import adapted
from jax_infer.text.messages import Conversation, ToolArguments, called_functions, normalised
from jax_infer.text.tokenizer import AliasingEncoder, Tokenizer, any_of

Variables: TypeAlias = Mapping[str, Any] | None

_DEFAULTS = {"add_generation_prompt": True, "tools": None, "documents": None}
_SAMPLE_ROLES = ("user",), ("system", "user"), ("user", "assistant", "tool")


class ChatEncoder:
    """The checkpoint's template or a caller's, for any thread. Each is compiled on first use."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._template = functools.lru_cache(8)(functools.partial(ChatTemplate, tokenizer))
        self._lock = threading.Lock()  # encoding a chat changes its tokenizer's settings

    def encode(
        self, messages: Conversation, variables: Variables, template: str | None
    ) -> tuple[str, list[int]]:
        if not (template is None or (isinstance(template, str) and re.search("{[{%]", template))):
            raise refuse("chat_template", "the text of a Jinja template, not a path", template)
        with self._lock:
            return self._template(template).encode(messages, variables)


class ChatTemplate:
    """Turns conversations into prompts, in which what people and tools wrote stays text."""

    def __init__(self, tokenizer: Tokenizer, source: str | None = None) -> None:
        self._tokenizer, checkpoint = tokenizer, tokenizer.checkpoint
        sources = _sources(checkpoint) if source is None else {"default": source}
        self._default = self._for_tools = _Template(sources.get("default"), checkpoint)
        if "tool_use" in sources:
            self._for_tools = _Template(sources["tool_use"], checkpoint)
        # Markup is the special tokens, and any other added token that the template writes, such as
        # Qwen3's <tool_response>. Some vocabularies also add runs of white space, which are text.
        written = "\0".join([*self._default.own_texts(), *self._for_tools.own_texts()])
        special = set(tokenizer.special_tokens.values())
        self._markup = special | {t for t in tokenizer.added_tokens if t.strip() and t in written}
        self._any_special, self._any_markup = any_of(special), any_of(self._markup)

    def encode(self, messages: Conversation, variables: Variables = None) -> tuple[str, list[int]]:
        """The prompt's text and ids. Markup in a message or a variable is encoded as text.

        The assistant's own turns keep the tokens that are not special, such as <think>.
        """
        variables = _checked(variables)
        continues = variables.pop("continue_final_message", False)
        variables = _DEFAULTS | {"add_generation_prompt": not continues} | variables
        template = self._default if variables["tools"] is None else self._for_tools
        for name in ("tools", "documents"):
            if variables[name] and name not in template.variables:
                raise ValueError(
                    f"the chat template of {self._tokenizer.checkpoint.name} never reads {name}, "
                    "so the model would not see them: describe them in a message instead, or give "
                    "a chat_template that reads them"
                )
        # Typed markup is swapped for markers while the template renders. Any markup in the result
        # is then the template's own.
        marker, hidden = uuid.uuid4().hex, dict[str, int]()

        def marker_for(text: str) -> str:
            return f"{marker}{hidden.setdefault(text, len(hidden))}_"

        def hide(value: Any, pattern: re.Pattern[str]) -> Any:
            return _map_strings(value, functools.partial(pattern.sub, lambda m: marker_for(m[0])))

        def fence(pattern: re.Pattern[str], text: str) -> str:
            """A template may write a tool's names between < and >, which could complete markup."""
            if text in template.keys or not pattern.search(f"<{text}>"):
                return text
            return re.sub(r"(?=>)|\Z", marker_for(""), text)

        def reveal(text: str) -> str:
            texts = list(hidden)
            return re.sub(rf"{marker}(\d+)_", lambda match: texts[int(match[1])], text)

        try:
            messages = normalised(messages)
            # Templates may shorten the assistant's earlier turns, so those count one at a time.
            own = [m["content"] for m in messages if m["role"] == "assistant"]
            others = "".join(m["content"] for m in messages if m["role"] != "assistant")
            for content in (others, *own):
                self._tokenizer.check_length(content)
            context = hide(variables, self._any_markup)
            context["messages"] = [
                hide(m, self._any_special if m["role"] == "assistant" else self._any_markup)
                for m in messages
            ]
            in_tools = functools.partial(fence, self._any_markup)
            in_calls = functools.partial(fence, self._any_special)
            context["tools"] = _map_strings(context["tools"], in_tools)
            for message in context["messages"]:
                if "tool_calls" in message:
                    message["tool_calls"] = _map_strings(message["tool_calls"], in_calls)
        except RecursionError:
            raise ValueError("the messages or variables are nested too deeply") from None
        context = adapted(context, template.source)
        text = (
            _render_open(template, context) if continues else _render_with_calls(template, context)
        )
        if not hidden:
            return text, self._tokenizer.encode(text, add_special=False)
        self._tokenizer.check_length(shown := reveal(text))
        return shown, self._aliasing.encode(reveal(self._aliasing.with_aliases(text)))

    @functools.cached_property
    def _aliasing(self) -> AliasingEncoder:
        return AliasingEncoder(self._tokenizer, self._markup)


class _Template:
    def __init__(self, source: Any, checkpoint: Checkpoint) -> None:
        if not isinstance(source, str):
            raise ValueError(f"{checkpoint.name} has no chat template: give it plain prompts")
        # This tag only marks the assistant's turns for training.
        source = re.sub(r"({%[-+]?\s*)generation\b", r"\1if true", source)
        source = re.sub(r"({%[-+]?\s*)endgeneration\b", r"\1endif", source)
        self.source, environment = source, _environment()
        try:
            self._tree = environment.parse(source)
            self._compiled = environment.from_string(source, globals=named_tokens(checkpoint))
        except (jinja2.TemplateError, SyntaxError, RecursionError) as error:
            raise ValueError(f"{checkpoint.name} has a faulty chat template: {error}") from None
        self.variables = {n.name for n in self._tree.find_all(nodes.Name) if n.ctx == "load"}
        # The texts that it looks up or compares with, which have to reach it unchanged
        self.keys = {n.attr for n in self._tree.find_all(nodes.Getattr)}
        self.keys |= {str(n.value) for n in self._tree.find_all(nodes.Const)}

    def render(self, context: dict[str, Any]) -> str:
        try:
            return self._compiled.render(context)
        except Exception as error:  # a template is a program, and can fail in any way
            raise ValueError(f"the chat template refused the messages: {error}") from None

    def own_texts(self) -> Iterator[str]:
        """Its literals, and what it writes around each role, which it may put together."""
        yield from (node.data for node in self._tree.find_all(nodes.TemplateData))
        yield from (str(node.value) for node in self._tree.find_all(nodes.Const))
        for roles in _SAMPLE_ROLES:
            messages = [{"role": role, "content": "\0"} for role in roles]
            with contextlib.suppress(ValueError):  # not every template takes every role
                yield self.render(_DEFAULTS | {"messages": messages})


def _render_open(template: _Template, context: dict[str, Any]) -> str:
    """The prompt up to the end of the last message's content, for the model to go on from there."""
    (*earlier, last), marker = context["messages"], uuid.uuid4().hex
    marked = last | {"content": f"{last['content']}{marker} "}
    text = _render_with_calls(template, context | {"messages": [*earlier, marked]})
    before, found, after = text.rpartition(marker)
    if not found:
        raise ValueError("continue_final_message needs a template that writes the last message")
    return before if after.startswith(" ") else before.rstrip()  # as the template would trim it


def _render_with_calls(template: _Template, context: dict[str, Any]) -> str:
    """Most templates need a text as content, but DeepSeek's write tool calls only beside None."""
    text, messages = template.render(context), context["messages"]
    only_calls = [m for m in messages if "tool_calls" in m and not m["content"]]
    if not (names := set(called_functions(only_calls))):
        return text
    with_none = [m | {"content": None} if m in only_calls else m for m in messages]
    with contextlib.suppress(ValueError):
        other = template.render(context | {"messages": with_none})
        if any(other.count(name) > text.count(name) for name in names if name not in "None"):
            return other
    return text


def _sources(checkpoint: Checkpoint) -> dict[str, Any]:
    """The templates by name. Files of their own come before those in tokenizer_config.json."""
    source = checkpoint.text(TEMPLATE)
    source = source or checkpoint.json("tokenizer_config.json").get("chat_template")
    named = source if isinstance(source, list) else [{"name": "default", "template": source}]
    sources = {str(t.get("name")): t.get("template") for t in named if isinstance(t, dict)}
    if for_tools := checkpoint.text(TOOL_TEMPLATE):
        sources["tool_use"] = for_tools
    return sources


def with_variables(variables: Variables, **others: Any) -> dict[str, Any]:
    """`chat_template_kwargs`, and those of the others that are not None."""
    variables, given = _checked(variables), {k: v for k, v in others.items() if v is not None}
    if twice := [name for name, value in given.items() if variables.get(name, value) != value]:
        raise ValueError(f"{twice[0]} differs between its keyword and chat_template_kwargs")
    return variables | given


def _checked(variables: Any) -> dict[str, Any]:
    variables = {} if variables is None else variables
    if not isinstance(variables, Mapping) or not all(isinstance(name, str) for name in variables):
        raise refuse("chat_template_kwargs", "a mapping from names to values", variables)
    if "messages" in variables:
        raise ValueError("chat_template_kwargs cannot set 'messages'")
    if variables.get("continue_final_message") and variables.get("add_generation_prompt"):
        raise ValueError("continue_final_message and add_generation_prompt cannot both be true")
    return dict(variables)


def _map_strings(value: Any, function: Callable[[str], str]) -> Any:
    if isinstance(value, str):
        return function(value)
    if isinstance(value, Mapping):
        items = ((_map_strings(k, function), _map_strings(v, function)) for k, v in value.items())
        return ToolArguments(items) if isinstance(value, ToolArguments) else dict(items)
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
