"""A caller's view of a request. Tokens become text here, on the caller's thread."""

import asyncio
import contextlib
import functools
import queue
import weakref
from collections.abc import AsyncIterator, Callable, Generator, Iterable, Iterator
from concurrent.futures import CancelledError
from typing import Any, Self

from jax_infer.engine.batching.sequence import Sequence, StopCheck
from jax_infer.engine.core import EngineCore
from jax_infer.engine.events import Events, Listener, Listeners, wait, wait_async
from jax_infer.engine.outputs import CompletionOutput, CompletionUpdate, RequestOutput
from jax_infer.engine.replicas import Replicas
from jax_infer.engine.request import Request
from jax_infer.ops.checks import NOT_NEGATIVE, refuse
from jax_infer.sampling import FinishReason
from jax_infer.text.detokenizer import Detokenizer, whole_text
from jax_infer.text.tokenizer import Tokenizer

_REASONS: dict[int, Any] = {reason: reason.name.lower() for reason in FinishReason}


class RequestHandle:
    """What `LLM.submit` returns. The request runs whether or not anyone is waiting for it.

    Wait for it with `result()` or `await`, or follow it with `for` or `async for`, which give a
    `CompletionUpdate` for each token from the first on. The request is cancelled by `cancel()`, by
    leaving a `with` block over the handle, and by cancelling a task that is waiting for it or
    looping over it. Just leaving a loop does not cancel it. Any thread may use a handle.
    """

    def __init__(self, request: Request, core: EngineCore, tokenizer: Tokenizer | None) -> None:
        tokenizer = tokenizer if request.params.detokenize else None
        self._request, self._tokenizer = request, tokenizer
        self._events, token_text = (
            Events(request.params.n),
            tokenizer.token_text if tokenizer else None,
        )
        self._sequences = [
            Sequence(request, index, self._events, _stop_check(request, tokenizer), token_text)
            for index in range(request.params.n)
        ]
        # A handle keeps the engine, and so its weights and caches, only until its request ends.
        self._core: EngineCore | None = core
        release = functools.partial(_release_core, weakref.ref(self))
        self._events.end_listeners.append(Listener(release, is_waiting=lambda: False))

    def done(self) -> bool:
        """Whether the request has finished, failed or been cancelled."""
        self._resume(lambda: True)  # or a loop that polls a paused engine would never end
        return self._events.has_ended

    def cancel(self) -> None:
        """Free the request's row and pages. If it is done already, nothing happens."""
        cancel_all([self])

    def result(self, timeout: float | None = None) -> RequestOutput:
        """Wait for the request, for at most `timeout` seconds.

        Raises `TimeoutError`, which leaves it running; `concurrent.futures.CancelledError` if it
        was cancelled; or the error that ended it.
        """
        if timeout is not None:
            timeout = NOT_NEGATIVE.scalar("timeout", timeout)
            if (core := self._core) and core.is_lockstep:
                raise refuse("timeout", "None on several processes, whose clocks differ", timeout)
        if not self._has_ended():
            wait(self._events.end_listeners, self._has_ended, timeout, self._resume)
        self._events.raise_if_failed()
        return self._result

    def __await__(self) -> Generator[Any, None, RequestOutput]:
        yield from self._wait_async(self._events.end_listeners, self._has_ended).__await__()
        return self.result()

    def __iter__(self) -> Iterator[CompletionUpdate]:
        reader = _UpdateReader(self._sequences, self._tokenizer)
        while not reader.is_exhausted:
            wait(self._events.token_listeners, reader.has_news, None, self._resume)
            yield from reader.read()
        self._events.raise_if_failed()

    def __aiter__(self) -> AsyncIterator[CompletionUpdate]:
        return self._updates(merge=False)

    def merged(self) -> AsyncIterator[CompletionUpdate]:
        """For `async for`. An update has all of an output's new tokens, which is less work."""
        return self._updates(merge=True)

    async def _updates(self, *, merge: bool) -> AsyncIterator[CompletionUpdate]:
        reader, task = _UpdateReader(self._sequences, self._tokenizer), asyncio.current_task()
        try:
            while not reader.is_exhausted:
                await self._wait_async(self._events.token_listeners, reader.has_news)
                for update in reader.read(merge=merge):
                    yield update
        finally:
            if task and task.cancelling():  # while it was awaiting something in the loop's body
                self.cancel()
        self._events.raise_if_failed()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.cancel()

    def _has_ended(self) -> bool:
        return self._events.has_ended

    def _resume(self, is_ready: Callable[[], bool]) -> None:
        if core := self._core:
            core.resume(is_ready)

    async def _wait_async(self, listeners: Listeners, is_ready: Callable[[], bool]) -> None:
        try:
            await wait_async(listeners, is_ready, self._resume)
        except asyncio.CancelledError:
            self.cancel()
            raise

    @functools.cached_property
    def _result(self) -> RequestOutput:
        return RequestOutput(
            prompt=self._request.text,
            prompt_token_ids=self._request.prompt.tolist(),
            outputs=[_output(s, index, self._tokenizer) for index, s in enumerate(self._sequences)],
            prompt_logprobs=self._sequences[0].prompt_logprobs,
            request_id=str(self._request.id),
            num_cached_tokens=self._sequences[0].num_cached or 0,
        )


def _release_core(handle: "weakref.ref[RequestHandle]") -> None:
    if alive := handle():
        alive._core = None


def submit(
    requests: list[Request], replicas: Replicas, tokenizer: Tokenizer | None
) -> list[RequestHandle]:
    routed = zip(requests, replicas.route(requests), strict=True)
    handles = [RequestHandle(request, core, tokenizer) for request, core in routed]
    replicas.give_seeds(sequence for handle in handles for sequence in handle._sequences)
    try:
        for core, sequences in _by_core(handles).items():
            core.add(sequences)
    except BaseException:  # as by Ctrl-C, which leaves the caller no handle to cancel
        cancel_all(handles)
        raise
    return handles


def cancel_all(handles: Iterable[RequestHandle]) -> None:
    """Cancel the requests with one message to each of their engines."""
    for core, sequences in _by_core(handles).items():
        core.cancel(sequences)


def _by_core(handles: Iterable[RequestHandle]) -> dict[EngineCore, list[Sequence]]:
    by_core: dict[EngineCore, list[Sequence]] = {}
    for handle in handles:
        if core := handle._core:
            by_core.setdefault(core, []).extend(handle._sequences)
    return by_core


def as_completed(handles: Iterable[RequestHandle]) -> Iterator[RequestHandle]:
    """Yield each handle once, as soon as it is done. They may come from several `LLM`s."""
    ended = queue.SimpleQueue[RequestHandle]()
    listeners: dict[RequestHandle, Listener] = {}
    cores: dict[EngineCore, None] = {}
    is_waiting = False  # not while the caller's loop body runs
    try:
        for handle in handles:
            if not isinstance(handle, RequestHandle):
                raise refuse("each of handles", "what LLM.submit returns", handle)
            if handle not in listeners:
                wake = functools.partial(ended.put, handle)
                listeners[handle] = Listener(wake, lambda: is_waiting)
                handle._events.end_listeners.append(listeners[handle])
                if core := handle._core:
                    cores[core] = None
                if handle._has_ended():
                    wake()
        del handles  # so that a result can be freed once the caller has used it
        while listeners:
            is_waiting = True
            for core in cores:
                if ended.empty():
                    core.resume(lambda: not ended.empty())
            handle = ended.get()
            is_waiting = False
            if listener := listeners.pop(handle, None):  # it may be in the queue twice
                handle._events.end_listeners.remove(listener)
                yield handle
    finally:
        for handle, listener in listeners.items():
            with contextlib.suppress(ValueError):  # Ctrl-C came before it was added
                handle._events.end_listeners.remove(listener)


class Stream:
    """What `LLM.stream` returns: an iterator over pieces of text, each of whole characters.

    Its request is cancelled by leaving a `for` loop or a `with` block over the stream, by `close`
    in any thread, and when the stream is dropped.
    """

    def __init__(self, handle: RequestHandle) -> None:
        self._handle, self._updates = handle, iter(handle)
        self._result: RequestOutput | None = None
        self._cancel = weakref.finalize(self, handle.cancel)  # which runs at most once
        self._cancel.atexit = False

    @property
    def result(self) -> RequestOutput | None:
        """What `generate` would have returned, once the stream has run to its end."""
        return self._result

    def close(self) -> None:
        self._cancel()

    def __iter__(self) -> Iterator[str]:
        # Leaving a loop drops this generator, which closes the stream.
        try:
            piece = next(self, None)  # which raises if the stream was closed before this loop
            while piece is not None:
                yield piece
                piece = self._next_piece()
        finally:
            self.close()

    def __next__(self) -> str:
        if (piece := self._next_piece()) is not None:
            return piece
        if self._result:
            raise StopIteration
        raise ValueError(
            "this stream was cancelled, by close() or by leaving a loop over it: to stop and go on "
            "later, take pieces with next()"
        )

    def _next_piece(self) -> str | None:
        """None once the request has finished or been cancelled."""
        try:
            while self._cancel.alive:
                if (update := next(self._updates, None)) is None:
                    self._result = self._handle.result()
                    self._cancel.detach()
                elif update.text:
                    return update.text
        except BaseException as error:
            self.close()
            if not isinstance(error, CancelledError):
                raise
        return None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class _UpdateReader:
    """Follows a request's sequences while the engine's thread appends to them."""

    def __init__(self, sequences: list[Sequence], tokenizer: Tokenizer | None) -> None:
        self.is_exhausted = False
        self._sequences, self._events = sequences, sequences[0].events
        self._detokenizers = [_detokenizer(sequence.request, tokenizer) for sequence in sequences]
        self._tokens_read = dict.fromkeys(range(len(sequences)), 0)  # of each unfinished output

    def has_news(self) -> bool:
        return self._events.has_ended or any(
            self._sequences[index].progress() != (count, False)
            for index, count in self._tokens_read.items()
        )

    def read(self, *, merge: bool = False) -> Iterator[CompletionUpdate]:
        has_ended = self._events.has_ended  # asked first, so that no last token is missed
        for index, start in list(self._tokens_read.items()):
            count, is_complete = self._sequences[index].progress()
            self._tokens_read[index] = count
            if is_complete:
                del self._tokens_read[index]
                count = max(count, start + 1)  # an output that ends in an error has no new token
            size = max(count - start, 1) if merge else 1
            for first in range(start, count, size):
                is_last = is_complete and first + size == count
                yield self._update(index, slice(first, first + size), is_last=is_last)
        self.is_exhausted = has_ended

    def _update(self, index: int, span: slice, *, is_last: bool) -> CompletionUpdate:
        sequence = self._sequences[index]
        tokens, text = sequence.token_ids[span], ""
        if detokenizer := self._detokenizers[index]:
            text = detokenizer.add_all(tokens, is_last and sequence.ends_in_stop_token)
            text += detokenizer.finish() if is_last else ""
        return CompletionUpdate(
            index=index,
            text=text,
            token_ids=tokens,
            logprobs=None if sequence.logprobs is None else sequence.logprobs[span],
            finish_reason=_REASONS[sequence.finish_reason] if is_last else None,
        )


def _detokenizer(request: Request, tokenizer: Tokenizer | None) -> Detokenizer | None:
    if tokenizer is None:
        return None
    params = request.params
    return Detokenizer(
        tokenizer,
        request.prompt.tolist(),
        params.stop or (),
        params.min_tokens,
        skip_special=params.skip_special_tokens,
        include_stop=params.include_stop_str_in_output,
    )


def _stop_check(request: Request, tokenizer: Tokenizer | None) -> StopCheck | None:
    """The engine runs this itself, so that when an output ends does not depend on its caller."""
    detokenizer = _detokenizer(request, tokenizer) if request.params.stop else None
    return detokenizer.reaches_stop if detokenizer else None


def _output(sequence: Sequence, index: int, tokenizer: Tokenizer | None) -> CompletionOutput:
    request, tokens = sequence.request, sequence.token_ids
    text, stop_reason = "", None
    if request.params.stop and (detokenizer := _detokenizer(request, tokenizer)):
        text = detokenizer.add_all(tokens, sequence.ends_in_stop_token) + detokenizer.finish()
        stop_reason = detokenizer.stopped_by
    elif tokenizer:
        drops_last = sequence.ends_in_stop_token and not request.params.include_stop_str_in_output
        shown, skip_special = (
            tokens[:-1] if drops_last else tokens,
            request.params.skip_special_tokens,
        )
        text = whole_text(tokenizer, request.prompt.tolist(), shown, skip_special=skip_special)
    by_token = sequence.ends_in_stop_token and tokens[-1] in (request.params.stop_token_ids or ())
    return CompletionOutput(
        text=text,
        token_ids=tokens,
        finish_reason=_REASONS[sequence.finish_reason],
        logprobs=sequence.logprobs,
        stop_reason=tokens[-1] if by_token else sequence.grammar_error or stop_reason,
        token_seconds=sequence.token_seconds,
        weight_versions=sequence.weight_versions,
        index=index,
    )
