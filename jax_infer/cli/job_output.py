"""The output of a batch job: a line of JSON for each result, which a later run can add to."""

import contextlib
import json
import math
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO

from jax_infer.cli.job_input import Line, at_line
from jax_infer.engine import RequestOutput
from jax_infer.engine.results import Logprobs

_ADVICE = "delete this line of the output, or choose another --output"
_START = b'{"line": '  # of every result


class Output:
    def __init__(self, file: BinaryIO, fingerprints: Mapping[int, str]) -> None:
        self._file, self._fingerprints = file, fingerprints
        self.done: set[int] = set()
        self.failed: list[int] = []  # the lines with an output that ended in "error"

    def add(self, line: Line, result: RequestOutput) -> None:
        record = {"line": line.number, **line.copied, **_fields(result)}
        record["request"] = self._fingerprints[line.number]
        # An id may hold half a surrogate pair, which this writes as JSON's own escape.
        text = json.dumps(record, ensure_ascii=False)
        for separator in "\x85\u2028\u2029":  # at which some readers would cut the line
            text = text.replace(separator, f"\\u{ord(separator):04x}")
        self._file.write(f"{text}\n".encode(errors="backslashreplace"))
        self._file.flush()
        self._count(record)

    def resume(self, name: str) -> None:
        """Take in the results that are there, and change the file only if all of them are ours."""
        self._file.seek(0)
        end, text = 0, b"\n"
        for number, text in enumerate(self._file, 1):
            with at_line(name, number):
                if self._take_in(text):
                    end += len(text)
        if end < self._file.tell():
            self._file.truncate(end)
        elif not text.endswith(b"\n"):
            self._file.write(b"\n")

    def _take_in(self, text: bytes) -> bool:
        """Whether the line is whole. The last one is not, if a run was killed as it wrote."""
        if not text.strip():
            return True
        try:
            record = json.loads(text)
            request = record["request"]
            expected = self._fingerprints.get(record["line"])
            self._count(record)
        except (ValueError, KeyError, TypeError) as error:
            is_torn = isinstance(error, ValueError) and not text.endswith(b"\n")
            if is_torn and _START.startswith(text[: len(_START)]):
                return False
            raise ValueError(f"this is not a result of jax-infer: {_ADVICE}") from None
        if request != expected:
            raise ValueError(
                f"this result is for another prompt, settings or model than the input has now, at "
                f"line {record['line']}: {_ADVICE}"
            )
        return True

    def _count(self, record: Mapping[str, Any]) -> None:
        self.done.add(record["line"])
        if any(output["finish_reason"] == "error" for output in record["outputs"]):
            self.failed.append(record["line"])


@contextlib.contextmanager
def opened(name: str, fingerprints: Mapping[int, str]) -> Iterator[Output]:
    if name == "-":
        yield Output(sys.stdout.buffer, fingerprints)
        return
    path = Path(name)
    is_new = not path.exists()
    can_resume = is_new or path.is_file()  # and is not a pipe or the like
    with path.open("a+b") if can_resume else path.open("ab") as file:
        output = Output(file, fingerprints)
        if can_resume:
            _lock(file, name)
            output.resume(name)
        try:
            yield output
        finally:
            if is_new and not output.done:
                path.unlink(missing_ok=True)


def _lock(file: BinaryIO, name: str) -> None:
    if sys.platform != "win32":
        import fcntl

        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise OSError(f"another job is writing to {name}") from None
        except OSError:  # some network file systems have no locks
            return


def _fields(result: RequestOutput) -> dict[str, Any]:
    outputs = [
        {
            "text": output.text,
            "token_ids": output.token_ids,
            "finish_reason": output.finish_reason,
            "stop_reason": output.stop_reason,
            **_logprobs("logprobs", output.logprobs),
        }
        for output in result.outputs
    ]
    return {"outputs": outputs, **_logprobs("prompt_logprobs", result.prompt_logprobs)}


def _logprobs(key: str, steps: list[Logprobs] | list[Logprobs | None] | None) -> dict[str, Any]:
    def plain(step: Logprobs) -> dict[int, float | None]:
        return {t: x.logprob if math.isfinite(x.logprob) else None for t, x in step.items()}

    return {} if steps is None else {key: [step and plain(step) for step in steps]}
