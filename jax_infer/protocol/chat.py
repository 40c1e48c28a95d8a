"""/v1/chat/completions"""

import uuid
from collections.abc import Iterator
from typing import Any

from jax_infer.engine import LLM, CompletionOutput, CompletionUpdate, RequestOutput, UserTokenizer
from jax_infer.engine.defaults import with_settings
from jax_infer.protocol import formats
from jax_infer.protocol.bodies import ChatBody
from jax_infer.protocol.calls import Call, header
from jax_infer.protocol.errors import Json
from jax_infer.protocol.logprobs import LogprobWriter, of_prompt
from jax_infer.sampling import SamplingParams
from jax_infer.text.replies import ReplyFormat, ReplyReader


class ChatCall(Call):
    def __init__(
        self,
        llm: LLM,
        model: str,
        defaults: SamplingParams,
        body: ChatBody,
        reply_format: ReplyFormat,
    ) -> None:
        asked, variables = with_settings(defaults, body.settings()), body.variables()
        # The form is compiled later, as a part of the whole reply's.
        plain = with_settings(asked, {"structured_outputs": None})
        prompt = llm.check(body.conversation(), plain, chat_template_kwargs=variables)
        formats.check(reply_format, body)
        params = formats.in_format(reply_format, body, prompt, asked)
        tools = {function.name: function.parameters for function in body.callable_functions}
        continued = body.continued_text()
        readers = (reply_format.reader(prompt, params, tools, continued) for _ in range(body.n))
        self._choices = [_Choice(body, reader, llm.get_tokenizer()) for reader in readers]
        kind = "chat.completion.chunk" if body.stream else "chat.completion"
        params = reply_format.for_the_engine(params)
        super().__init__(body, [prompt], params, header("chatcmpl", kind, model))
        self._prompt_ids = {"prompt_token_ids": prompt} if body.return_token_ids else {}
        self._started: set[int] = set()

    def _whole(self, results: list[RequestOutput]) -> Json:
        (result,) = results
        response: Json = {"choices": [self._choices[o.index].whole(o) for o in result.outputs]}
        if result.prompt_logprobs is not None:
            response["prompt_logprobs"] = of_prompt(result.prompt_logprobs)
        return self._prompt_ids | response

    def _chunks(self, prompt: int, update: CompletionUpdate) -> Iterator[Json]:
        if update.index not in self._started:  # only now, since clients time the first token by it
            role = {"index": update.index, "delta": {"role": "assistant", "content": ""}}
            first = {} if self._started else self._prompt_ids
            self._started.add(update.index)
            yield first | {"choices": [role | {"finish_reason": None, "logprobs": None}]}
        if piece := self._choices[update.index].piece(update):
            yield {"choices": [piece]}


class _Choice:
    """Writes one output, whole or an update at a time."""

    def __init__(self, body: ChatBody, reader: ReplyReader, tokenizer: UserTokenizer) -> None:
        self._body, self._reader, self._num_calls = body, reader, 0
        as_ids = body.return_tokens_as_token_ids
        self._logprobs = LogprobWriter(tokenizer, body.top_logprobs, as_ids=as_ids)

    def whole(self, output: CompletionOutput) -> Json:
        message = self._message(output)
        message = {"role": "assistant", "content": None if self._num_calls else ""} | message
        for call in message.get("tool_calls", ()):
            del call["index"]
        return self._around(output) | {"message": message, "stop_reason": output.stop_reason}

    def piece(self, update: CompletionUpdate) -> Json | None:
        """None while the parser holds the text back, if there is nothing else to send."""
        delta = self._message(update)
        has_news = delta or update.finish_reason or update.logprobs or self._body.return_token_ids
        return self._around(update) | {"delta": delta} if has_news else None

    def _message(self, part: CompletionOutput | CompletionUpdate) -> Json:
        reply = self._reader.add(part)
        calls, first = reply.calls, self._num_calls
        if not self._body.parallel_tool_calls:
            calls = () if first else calls[:1]
        self._num_calls += len(calls)
        fields: dict[str, Any] = {
            "content": reply.content,
            "reasoning": reply.reasoning,  # as vLLM names it
            "reasoning_content": reply.reasoning,  # as DeepSeek and SGLang do
            "tool_calls": [
                {"index": index, "id": f"call_{uuid.uuid4().hex[:24]}", "type": "function"}
                | {"function": call._asdict()}
                for index, call in enumerate(calls, first)
            ],
        }
        return {name: value for name, value in fields.items() if value}

    def _around(self, part: CompletionOutput | CompletionUpdate) -> Json:
        has_called = self._num_calls and part.finish_reason == "stop"
        choice = {
            "index": part.index,
            "finish_reason": "tool_calls" if has_called else part.finish_reason,
            "logprobs": part.logprobs and self._logprobs.for_chat(part.token_ids, part.logprobs),
        }
        return choice | {"token_ids": part.token_ids} if self._body.return_token_ids else choice
