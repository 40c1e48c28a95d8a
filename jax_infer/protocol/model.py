"""An `LLM` as the protocol's clients see it."""

from jax_infer.engine import LLM
from jax_infer.engine.defaults import for_plain_prompts
from jax_infer.protocol.bodies import ChatBody, CompletionBody
from jax_infer.protocol.calls import Call
from jax_infer.protocol.chat import ChatCall
from jax_infer.protocol.completions import CompletionCall
from jax_infer.sampling import SamplingParams
from jax_infer.text.replies import ReplyFormat


class ServedModel:
    def __init__(
        self, llm: LLM, name: str, defaults: SamplingParams, tool_call_parser: str | None
    ) -> None:
        self._llm, self._name, self._defaults = llm, name, defaults
        self._plain_defaults = for_plain_prompts(defaults)
        self._reply_format = ReplyFormat(llm.get_tokenizer(), tool_call_parser)

    def call(self, body: ChatBody | CompletionBody, name: str | None = None) -> Call:
        """Any thread may ask. A fault in the body is a `ValueError`. `name` is an adapter's."""
        name = name or self._name
        if isinstance(body, ChatBody):
            return ChatCall(self._llm, name, self._defaults, body, self._reply_format)
        return CompletionCall(self._llm, name, self._plain_defaults, body)
