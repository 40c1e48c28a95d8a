"""JSON whose numbers keep their spelling. As floats, 1e999 would overflow and long ones round."""

import dataclasses
import json
import math
import re
from typing import Any, NoReturn

_STRING_OR_NAN = re.compile(r'"(?:[^"\\]++|\\.)*+"|NaN')


@dataclasses.dataclass(frozen=True)
class Number:
    text: str


def _refuse(constant: str) -> NoReturn:
    raise ValueError(f"{constant} is not JSON")


_DECODER = json.JSONDecoder(parse_float=Number, parse_int=Number, parse_constant=_refuse)


def loads(text: str) -> Any:
    return _DECODER.decode(text)


def read_at(text: str, start: int) -> tuple[Any, int]:
    """The value that begins at `start`, and where it ends."""
    return _DECODER.raw_decode(text, start)


def dumps(value: Any) -> str:
    """`json` cannot write raw text, so it writes NaN for each `Number`, which is then replaced."""
    numbers: list[str] = []

    def placeholder(number: Number) -> float:
        numbers.append(number.text)
        return math.nan

    text, spellings = json.dumps(value, ensure_ascii=False, default=placeholder), iter(numbers)
    return _STRING_OR_NAN.sub(
        lambda match: next(spellings) if match[0] == "NaN" else match[0], text
    )
