"""From a request's body to its response, through running requests of the `LLM`."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

from fastapi import Response

from jax_infer.engine import LLM, LoRARequest, RequestHandle, RequestOutput
from jax_infer.engine.handle import cancel_all
from jax_infer.protocol.bodies import Body, ChatBody, CompletionBody
from jax_infer.protocol.calls import Call
from jax_infer.protocol.errors import ApiError, Json, blaming_the_client
from jax_infer.protocol.model import ServedModel
from jax_infer.sampling import SamplingParams
from jax_infer.server.metrics import Metrics
from jax_infer.server.options import ServerOptions
from jax_infer.server.responses import event_stream, json_response

_THREADS = 32  # for tokenising and for compiling grammars, so that a few slow ones hold up nobody
_STREAMS_WITHOUT_PAUSE, _PAUSE_PER_STREAM = 32, 0.0005  # the latter in seconds


class _Started(NamedTuple):
    call: Call
    handles: list[RequestHandle]  # one for each prompt


class Service:
    """Only the event loop calls it."""

    def __init__(self, llm: LLM, options: ServerOptions) -> None:
        self.metrics, self._llm, self._options, self._queued = Metrics(llm), llm, options, 0
        name, parser = options.served_model_name, options.tool_call_parser
        self._model = ServedModel(llm, name, llm.default_params, parser)
        modules = enumerate(options.lora_modules.items(), 1)
        self._adapters = {name: LoRARequest(name, index, path) for index, (name, path) in modules}
        for adapter in self._adapters.values():  # a faulty one keeps the server from starting
            self._check_adapter(adapter)
        self.model_names = [options.served_model_name, *self._adapters]
        self._threads = ThreadPoolExecutor(_THREADS, "jax_infer submit")
        self._num_paused = 0  # streams that sleep in `_pause`

    def check_model(self, body: Body) -> None:
        if body.model not in (None, *self.model_names):
            names = ", ".join(map(repr, self.model_names))
            message = f"this server has only the model{'s' * bool(self._adapters)} {names}"
            raise ApiError(404, message, param="model", code="model_not_found")

    async def answer(
        self, body: ChatBody | CompletionBody, cleanup: contextlib.ExitStack
    ) -> Response:
        """`cleanup` frees the requests, even those that a thread has yet to submit."""
        self._reserve(body.num_outputs, cleanup)
        starting = self._threads.submit(self._start, body)
        cleanup.callback(starting.add_done_callback, _cancel)
        call, handles = await asyncio.wrap_future(starting)
        if body.stream:
            return event_stream(self._chunks(call, handles))
        results = await self._results(handles)
        # With many logprobs, writing takes seconds.
        return await asyncio.to_thread(lambda: json_response(call.whole(results)))

    def _check_adapter(self, adapter: LoRARequest) -> None:
        self._llm.check([0], SamplingParams(max_tokens=1), lora_request=adapter)

    def _start(self, body: ChatBody | CompletionBody) -> _Started:
        if adapter := self._adapters.get(body.model or ""):
            self._check_adapter(adapter)  # whose files may have changed, by no fault of a client's
        with blaming_the_client():
            call = self._model.call(body, adapter.lora_name if adapter else None)
            handles = self._llm.submit_all(call.prompts, call.params, lora_request=adapter)
            return _Started(call, handles)

    async def _chunks(self, call: Call, handles: list[RequestHandle]) -> AsyncIterator[Json]:
        """A prompt at a time, though they all run at once."""
        for prompt, handle in enumerate(handles):
            async for update in handle.merged():
                for chunk in call.chunks(prompt, update):
                    yield chunk
                # Once no token is to come, it only lets the other clients have their turn.
                await self._pause(0 if handle.done() else 1 / call.params.n)
        for chunk in call.last_chunks(await self._results(handles)):
            yield chunk

    async def _pause(self, share: float) -> None:
        """Once many streams are asleep, sleep longer for each, so that chunks get fewer.

        Sending a chunk takes the GIL from the engine. A stream's choices each sleep a `share`.
        """
        seconds = share * max(self._num_paused - _STREAMS_WITHOUT_PAUSE, 0) * _PAUSE_PER_STREAM
        self._num_paused += 1
        try:
            await asyncio.sleep(seconds)
        finally:
            self._num_paused -= 1

    async def _results(self, handles: list[RequestHandle]) -> list[RequestOutput]:
        results = []
        for handle in handles:
            results.append(result := await handle)  # which makes its text
            for output in result.outputs:
                self.metrics.record(output)
            await asyncio.sleep(0)
        return results

    def _reserve(self, outputs: int, cleanup: contextlib.ExitStack) -> None:
        if outputs > (most := self._options.max_queued):
            raise ApiError(400, f"a request may ask for {most} outputs, and this one for {outputs}")
        if self._queued + outputs > most:
            raise ApiError(429, f"the queue of {most} outputs is full: try again soon")
        self._queued += outputs
        cleanup.callback(self._release, outputs)

    def _release(self, outputs: int) -> None:
        self._queued -= outputs


def _cancel(starting: Future[_Started]) -> None:
    if not (starting.cancelled() or starting.exception()):
        cancel_all(starting.result().handles)
