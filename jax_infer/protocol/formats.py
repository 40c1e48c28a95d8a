"""What a chat asks of the model's format: the checks, and a grammar for the whole reply."""

from jax_infer.engine.defaults import with_settings
from jax_infer.protocol import tool_grammars
from jax_infer.protocol.bodies import ChatBody
from jax_infer.protocol.errors import ApiError
from jax_infer.sampling import SamplingParams, StructuredOutputsParams
from jax_infer.text import grammars
from jax_infer.text.replies import ReplyFormat, opens_reasoning


def check(reply_format: ReplyFormat, body: ChatBody) -> None:
    """Refuse what this model has no format for."""
    if body.callable_functions and reply_format.calls is None:
        message = "this model's format of tool calls is unknown: give a tool_call_parser"
        raise ApiError(400, message, param="tools")
    if reply_format.has_channels:
        if body.reasoning_effort not in (None, "low", "medium", "high"):
            message = 'this model\'s reasoning_effort may be "low", "medium" or "high"'
            raise ApiError(400, message, param="reasoning_effort")
    elif reply_format.tags is None and body.reasoning_effort not in (None, "none"):
        message = "reasoning_effort needs a model that reasons"
        raise ApiError(400, message, param="reasoning_effort")


def in_format(
    reply_format: ReplyFormat, body: ChatBody, prompt: list[int], params: SamplingParams
) -> SamplingParams:
    """The client's settings, with `structured_outputs` for the whole reply."""
    form = _form(reply_format, body, prompt, params.structured_outputs)
    if form is params.structured_outputs:
        return params
    # A grammar overrides a default `min_tokens`, but the client's own is refused.
    return with_settings(params, {"structured_outputs": form, "min_tokens": body.min_tokens or 0})


def _form(
    reply_format: ReplyFormat,
    body: ChatBody,
    prompt: list[int],
    answer: StructuredOutputsParams | None,
) -> StructuredOutputsParams | None:
    """Perhaps reasoning, and then calls or the answer."""
    functions = body.callable_functions
    if not (answer or body.must_call or any(function.strict for function in functions)):
        return None
    reply = alone = grammars.expression(answer) if answer else grammars.ANY_TEXT
    markup = grammars.Markup(reply_format.tokenizer)
    parallel = body.parallel_tool_calls and isinstance(body.tool_choice, str)
    calls = tool_grammars.Calls(functions, parallel, None if body.must_call else reply, markup)
    if not reply_format.has_channels:
        if functions and reply_format.calls:
            reply = tool_grammars.GRAMMARS[reply_format.calls](calls)
        reply = _after_reasoning(reply_format, body, prompt, reply, calls)
    elif not reply_format.is_answering(prompt, body.continued_text()):
        reply = tool_grammars.with_channels(calls)
    elif body.must_call:
        raise ValueError("this model cannot call a tool in an answer that it continues")
    return answer if reply == alone else StructuredOutputsParams(grammar=f"start: {reply}")


def _after_reasoning(
    reply_format: ReplyFormat,
    body: ChatBody,
    prompt: list[int],
    reply: str,
    calls: tool_grammars.Calls,
) -> str:
    tags, end = reply_format.tags, reply_format.end_of(prompt).rstrip()
    if not (tags and (reasoning := reply_format.reasoning(prompt, body.continued_text()))):
        return reply
    # The engine sees for itself that a prompt ends in `<think>`.
    if reasoning.is_thinking and not opens_reasoning(end):
        return calls.markup.after_reasoning(tags, reply)
    if reasoning.may_start and not end.endswith(tags.end):
        return calls.markup.after_optional_reasoning(tags, reply, is_free=calls.is_free)
    return reply
