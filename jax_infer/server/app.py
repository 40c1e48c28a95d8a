"""The paths that the server answers."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from typing import TypeVar

import jax
from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException

from jax_infer.engine import LLM
from jax_infer.protocol.bodies import Body, ChatBody, CompletionBody, DetokenizeBody, TokenizeBody
from jax_infer.protocol.errors import ApiError, Json, blaming_the_client
from jax_infer.server.guard import Guard
from jax_infer.server.options import ServerOptions
from jax_infer.server.responses import error_response, json_response
from jax_infer.server.service import Service

Parsed = TypeVar("Parsed", bound=Body)

_BYTES_TO_PARSE_AT_ONCE = 2**15  # which takes less time than going to a thread
# A client's variables become keywords of `apply_chat_template`, where these mean something else.
_TOKENIZERS_KEYWORDS = {"self", "conversation", "chat_template", "tokenize", "return_dict"}
_TOKENIZERS_KEYWORDS |= {"return_tensors", "padding", "truncation", "max_length"}


def create_app(llm: LLM, options: ServerOptions | None = None) -> FastAPI:
    """An ASGI app. Its requests share the batch with your own calls, and get new weights too."""
    if jax.process_count() > 1:
        raise ValueError("a server needs an LLM in a single process")
    options = options or ServerOptions()
    service, started = Service(llm, options), int(time.time())

    app = FastAPI(openapi_url=None, redirect_slashes=False)
    app.add_middleware(Guard, options=options)

    def post(
        path: str, kind: type[Parsed], answer: Callable[[Parsed, Request], Awaitable[Response]]
    ) -> None:
        async def endpoint(request: Request) -> Response:
            try:
                is_quick = len(data := await request.body()) <= _BYTES_TO_PARSE_AT_ONCE
                body = kind.parse(data) if is_quick else await asyncio.to_thread(kind.parse, data)
                service.check_model(body)
                return await answer(body, request)
            except Exception as error:
                return error_response(ApiError.of(error))

        app.add_route(path, endpoint, ["POST"])  # without FastAPI's search for its arguments

    post("/v1/completions", CompletionBody, lambda b, r: service.answer(b, r.state.cleanup))
    post("/v1/chat/completions", ChatBody, lambda b, r: service.answer(b, r.state.cleanup))
    post("/tokenize", TokenizeBody, lambda b, _: asyncio.to_thread(_tokenize, llm, b))
    post("/detokenize", DetokenizeBody, lambda b, _: asyncio.to_thread(_detokenize, llm, b))

    model = {"object": "model", "created": started}
    model |= {"owned_by": "jax_infer", "max_model_len": llm.max_model_len}
    by_name = {name: {"id": name} | model for name in service.model_names}

    @app.get("/v1/models")
    async def models() -> Response:
        return json_response({"object": "list", "data": [*by_name.values()]})

    @app.get("/v1/models/{name:path}")
    async def one_model(name: str) -> Response:
        if name not in by_name:
            raise HTTPException(404)
        return json_response(by_name[name])

    @app.get("/health")
    async def health() -> Response:
        return Response()

    @app.get("/metrics")
    async def metrics() -> Response:
        return service.metrics.response()

    @app.exception_handler(HTTPException)
    async def unknown_path(_: Request, error: HTTPException) -> Response:
        return error_response(ApiError(error.status_code, error.detail))

    return app


def _tokenize(llm: LLM, body: TokenizeBody) -> Response:
    if (body.prompt is None) == (not body.messages):
        raise ApiError(400, "give either prompt or messages")
    if body.messages and body.add_special_tokens and "add_special_tokens" in body.model_fields_set:
        raise ApiError(400, "add_special_tokens needs prompt: a chat template writes its own")
    tokenizer = llm.get_tokenizer()
    with blaming_the_client():
        if body.prompt is not None:
            if variables := body.variables():
                raise ValueError(f"{min(variables)} needs messages")
            ids = tokenizer.encode(body.prompt, body.add_special_tokens)
        else:
            ids = tokenizer.apply_chat_template(body.conversation(), **_as_for_a_chat(body))
    response: Json = {"tokens": ids, "count": len(ids), "max_model_len": llm.max_model_len}
    if body.return_token_strs:
        response["token_strs"] = tokenizer.convert_ids_to_tokens(ids)
    return json_response(response)


def _as_for_a_chat(body: TokenizeBody) -> Json:
    variables = body.variables()
    if own := variables.keys() & _TOKENIZERS_KEYWORDS:
        raise ValueError(f"chat_template_kwargs cannot set {min(own)!r}")
    return {"add_generation_prompt": not variables.get("continue_final_message")} | variables


def _detokenize(llm: LLM, body: DetokenizeBody) -> Response:
    tokenizer = llm.get_tokenizer()
    with blaming_the_client():
        if None in (spelled := tokenizer.convert_ids_to_tokens(body.tokens)):
            raise ValueError(f"the tokenizer has no token {body.tokens[spelled.index(None)]}")
        return json_response({"prompt": tokenizer.decode(body.tokens)})
