"""The bodies of requests: OpenAI's fields, and vLLM's further ones. Any other is refused."""

import functools
import json
from typing import Annotated, Any, Literal, Self, cast

import pydantic
from pydantic import Field

from jax_infer.protocol.errors import ApiError, Json
from jax_infer.text.chat import with_variables
from jax_infer.text.messages import normalised

MOST_SAMPLES, MOST_STOPS, LONGEST_STOP = 256, 64, 1024
MOST_BYTES_TO_TOKENIZE = 4 * 2**20

_Stop = Annotated[str, Field(max_length=LONGEST_STOP)]
# These change no result.
_IGNORED = {"metadata", "prompt_cache_key", "request_id", "safety_identifier", "service_tier"}
_IGNORED |= {"store", "user"}
# Where these are not supported, the value that asks for nothing is still accepted.
_WHEN_OFF = {
    "add_special_tokens": False,
    "best_of": 1,
    "continuous_usage_stats": False,
    "echo": False,
    "include_obfuscation": False,
    "modalities": ["text"],
    "priority": 0,
    "suffix": "",
    "use_beam_search": False,
}
# pydantic would name only the first of the forms that these may take.
_FORMS = {
    "prompt": "Input should be a text, a list of token ids, or a list of either",
    "tool_choice": 'Input should be "auto", "none", "required", or a function with a name',
    "stop": f"Input should be a text, or up to {MOST_STOPS}, of up to {LONGEST_STOP} characters",
}


class _Fields(pydantic.BaseModel, strict=True, extra="forbid"):
    @pydantic.model_validator(mode="before")
    @classmethod
    def _without_unset(cls, given: Any) -> Any:
        def is_set(key: str, value: Any) -> bool:
            if value is None or key in _IGNORED:  # clients send null for what they have not set
                return False
            return value != _WHEN_OFF.get(key) or key in cls.model_fields

        if not isinstance(given, dict):
            return given
        return {key: value for key, value in given.items() if is_set(key, value)}


class Body(_Fields):
    model: str | None = None

    @classmethod
    def parse(cls, body: bytes) -> Self:
        try:
            return cls.model_validate_json(body.decode(json.detect_encoding(body)))
        except UnicodeDecodeError:
            raise ApiError(400, "the body is not text in UTF-8") from None
        except pydantic.ValidationError as invalid:
            first = invalid.errors(include_input=False, include_url=False)[0]
            param = str(first["loc"][0]) if first["loc"] else None
            place = ".".join(str(part) for part in first["loc"] if "[" not in str(part))
            fault = "not supported" if first["type"] == "extra_forbidden" else first["msg"]
            if param in _FORMS and len(first["loc"]) > 1:
                place, fault = param, _FORMS[param]
            raise ApiError(400, f"{place or 'the body'}: {fault}", param=param) from None


class StreamOptions(_Fields):
    include_usage: bool = False


class JsonSchema(_Fields):
    """It is enforced whether or not it is `strict`. The model sees none of it."""

    schema_: Json = Field(alias="schema")
    name: str = ""
    description: str = ""
    strict: bool = False


class ResponseFormat(_Fields):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None

    def structured_outputs(self) -> Json | None:
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise ValueError("response_format: the type json_schema goes with that field")
        if self.json_schema:
            return {"json": self.json_schema.schema_}
        return {"json_object": True} if self.type == "json_object" else None


class Function(pydantic.BaseModel, strict=True):
    """Other fields, such as the description, are only for the chat template."""

    name: str
    parameters: Json | None = None
    strict: bool | None = None


class Tool(pydantic.BaseModel, strict=True):
    type: Literal["function"] = "function"
    function: Function


class Settings(_Fields):
    """Those that `SamplingParams` has under the same name. It checks their values."""

    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    frequency_penalty: float | None = None
    presence_penalty: float | None = None
    min_tokens: int | None = None
    stop: _Stop | Annotated[list[_Stop], Field(max_length=MOST_STOPS)] | None = None
    stop_token_ids: list[int] | None = None
    ignore_eos: bool | None = None
    prompt_logprobs: int | None = None
    allowed_token_ids: list[int] | None = None
    bad_words: Annotated[list[_Stop], Field(max_length=1024)] | None = None
    skip_special_tokens: bool | None = None
    include_stop_str_in_output: bool | None = None
    structured_outputs: Json | None = None


class GenerationBody(Body, Settings):
    n: Annotated[int, Field(ge=1, le=MOST_SAMPLES)] = 1
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)] | None = None
    logit_bias: dict[Annotated[str, Field(pattern="^[0-9]{1,10}$")], float] | None = None
    max_tokens: int | None = None
    response_format: ResponseFormat | None = None
    stream: bool = False
    stream_options: StreamOptions | None = None
    cache_salt: str | None = None
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False

    @property
    def num_outputs(self) -> int:
        return self.n

    def settings(self) -> Json:
        """The fields of `SamplingParams` that the client has set."""
        if self.stream and self.prompt_logprobs is not None:
            raise ApiError(400, "prompt_logprobs cannot be streamed", param="prompt_logprobs")
        given = {name: getattr(self, name) for name in (*Settings.model_fields, "n", "max_tokens")}
        if form := self.response_format and self.response_format.structured_outputs():
            if self.structured_outputs is not None:
                raise ValueError("give either response_format or structured_outputs")
            given["structured_outputs"] = form
        given["seed"] = None if self.seed is None else self.seed % 2**64
        given["logit_bias"] = self.logit_bias and {int(t): b for t, b in self.logit_bias.items()}
        return {name: value for name, value in given.items() if value is not None}


class CompletionBody(GenerationBody):
    prompt: str | list[int] | list[str] | list[list[int]]
    echo: bool = False
    logprobs: int | None = None
    add_special_tokens: bool = True

    @property
    def prompts(self) -> list[Any]:
        is_one = isinstance(self.prompt, str) or not self.prompt or isinstance(self.prompt[0], int)
        return [self.prompt] if is_one else cast("list[Any]", self.prompt)

    @property
    def num_outputs(self) -> int:
        return self.n * len(self.prompts)

    @property
    def only_echoes(self) -> bool:
        return self.echo and self.max_tokens == 0

    def settings(self) -> Json:
        given = super().settings() | {"logprobs": self.logprobs}
        if self.echo and self.logprobs is not None:
            if self.stream:
                raise ApiError(400, "echo with logprobs cannot be streamed", param="echo")
            given["prompt_logprobs"] = max(self.logprobs, self.prompt_logprobs or 0)
        return given | {"max_tokens": 1} if self.only_echoes else given  # which is then dropped


class Message(pydantic.BaseModel, strict=True, extra="allow"):
    """`LLM` checks the rest. Templates silently skip a role that they do not know."""

    role: Literal["system", "developer", "user", "assistant", "tool"]

    def for_the_template(self) -> Json:
        given = {key: value for key, value in (self.model_extra or {}).items() if value is not None}
        if self.role == "assistant":
            given.setdefault("content", "")
            if "reasoning" in given:
                given.setdefault("reasoning_content", given["reasoning"])
        return {"role": "system" if self.role == "developer" else self.role} | given


ReasoningEffort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]


class Conversation(_Fields):
    messages: list[Message] = []
    tools: list[Json] = []
    chat_template_kwargs: Json = {}
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    reasoning_effort: ReasoningEffort | None = None

    def conversation(self) -> list[Json]:
        if not self.messages:
            raise ApiError(400, "messages must hold at least one message", param="messages")
        return [message.for_the_template() for message in self.messages]

    def variables(self) -> Json:
        # Most templates only turn reasoning on or off.
        switch = {"enable_thinking": effort != "none"} if (effort := self.reasoning_effort) else {}
        return with_variables(
            switch | self.chat_template_kwargs,
            reasoning_effort=effort,
            tools=self.tools or None,
            add_generation_prompt=self.add_generation_prompt,
            continue_final_message=self.continue_final_message,
        )


class ChatBody(GenerationBody, Conversation):
    max_completion_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: int = 0
    tool_choice: Literal["auto", "none", "required"] | Tool = "auto"
    parallel_tool_calls: bool = True

    @property
    def must_call(self) -> bool:
        return self.tool_choice not in ("auto", "none")

    @functools.cached_property
    def callable_functions(self) -> list[Function]:
        try:
            functions = [Tool.model_validate(tool).function for tool in self.tools]
        except pydantic.ValidationError:
            message = "each of tools must be a function with a name, and perhaps a schema"
            raise ApiError(400, message, param="tools") from None
        if isinstance(self.tool_choice, Tool):
            functions = [f for f in functions if f.name == self.tool_choice.function.name]
        if self.must_call and not functions:
            message = "tool_choice asks for a function that tools does not have"
            raise ApiError(400, message, param="tool_choice")
        return [] if self.tool_choice == "none" else functions

    def continued_text(self) -> str:
        """The start of the answer, if the client has written one."""
        if not self.variables().get("continue_final_message"):
            return ""
        return str(normalised(self.conversation())[-1]["content"])

    def settings(self) -> Json:
        if self.top_logprobs and not self.logprobs:
            raise ApiError(400, "top_logprobs needs logprobs to be true", param="top_logprobs")
        given = super().settings() | {"logprobs": self.top_logprobs if self.logprobs else None}
        if self.max_completion_tokens is not None:
            given["max_tokens"] = self.max_completion_tokens
        return given


class TokenizeBody(Body, Conversation):
    prompt: str | None = None
    add_special_tokens: bool = True
    return_token_strs: bool = False

    @classmethod
    def parse(cls, body: bytes) -> Self:
        """No model's length bounds this text, and encoding it takes much memory."""
        if len(body) > MOST_BYTES_TO_TOKENIZE:
            raise ApiError(413, f"a body for /tokenize may have {MOST_BYTES_TO_TOKENIZE} bytes")
        return super().parse(body)


class DetokenizeBody(Body):
    tokens: list[int]
