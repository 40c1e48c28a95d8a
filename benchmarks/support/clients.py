"""Streaming clients of /v1/completions on loopback, and what they measure."""

import asyncio
import concurrent.futures
import itertools
import json
import multiprocessing
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

_START_SECONDS = 1  # for each process to get its requests
_HUNG_AFTER_SECONDS = 120


class Request(NamedTuple):
    arrival: float  # in seconds from the start
    prompt: list[int]
    max_tokens: int


class Answer(NamedTuple):
    """Times are of a clock that all processes share."""

    due: float
    tokens: int
    chunk_times: list[float]


class Clients(concurrent.futures.ProcessPoolExecutor):
    """Several processes, so that reading the streams is not what limits a server."""

    def __init__(self, processes: int) -> None:
        super().__init__(processes, multiprocessing.get_context("spawn"))
        self._count = processes
        list(self.map(time.sleep, [0.1] * processes))  # which starts them

    def send(self, port: int, requests: Sequence[Request]) -> dict[str, Any]:
        start = time.monotonic() + _START_SECONDS
        shares = (requests[i :: self._count] for i in range(self._count))
        futures = [self.submit(_send_all, port, share, start) for share in shares]
        answers = [answer for future in futures for answer in future.result()]
        return summary(answers)


def summary(answers: Sequence[Answer]) -> dict[str, Any]:
    """Latencies are the median and the 99th percentile. A chunk may have several tokens."""

    def milliseconds(seconds: Sequence[float]) -> list[float]:
        return list(np.round(1e3 * np.percentile(seconds, [50, 99]), 2).tolist())

    tokens = sum(answer.tokens for answer in answers)
    per_token = [(t[-1] - t[0]) / (count - 1) for _, count, t in answers if count > 1]
    seconds = max(a.chunk_times[-1] for a in answers) - min(a.due for a in answers)
    gaps = [b - a for answer in answers for a, b in itertools.pairwise(answer.chunk_times)]
    return {
        "tokens_per_second": round(tokens / seconds),
        "first_token_ms": milliseconds([a.chunk_times[0] - a.due for a in answers]),
        "per_token_ms": milliseconds(per_token),
        "between_chunks_ms": milliseconds(gaps),
        "tokens_per_chunk": round(tokens / (len(gaps) + len(answers)), 2),
    }


def _send_all(port: int, requests: Sequence[Request], start: float) -> list[Answer]:
    async def together() -> list[Answer]:
        async with asyncio.timeout(_HUNG_AFTER_SECONDS):
            return await asyncio.gather(*(_send(port, request, start) for request in requests))

    return asyncio.run(together())


async def _send(port: int, request: Request, start: float) -> Answer:
    fields = {"prompt": request.prompt, "max_tokens": request.max_tokens, "ignore_eos": True}
    body = json.dumps(fields | {"stream": True, "stream_options": {"include_usage": True}})
    head = "POST /v1/completions HTTP/1.1", "Host: localhost", "Content-Type: application/json"
    lines = *head, f"Content-Length: {len(body)}", "Connection: close", "", body
    await asyncio.sleep((due := start + request.arrival) - time.monotonic())
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    writer.write("\r\n".join(lines).encode())
    if b" 200 " not in (status := await reader.readline()):
        raise RuntimeError(f"a request has failed: {status + await reader.read()!r}")
    times, last = [], b"{}"
    async for line in reader:  # both servers put an event whole into one chunk of HTTP
        if line.startswith(b"data: {"):
            times.append(time.monotonic())
            last = line.removeprefix(b"data: ")
    writer.close()
    if (json.loads(last).get("usage") or {}).get("completion_tokens") != request.max_tokens:
        raise AssertionError(f"a request did not get its max_tokens: its last event is {last!r}")
    return Answer(due, request.max_tokens, times[:-1])
