"""Everything that a batch holds for each request, as both the kernels and XLA read it."""

import dataclasses
from collections.abc import Iterable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels.sampling.apply_penalties import History
from pallas_kernels.sampling.draw import DrawSettings

RUNNING, STOP, LENGTH, ERROR = range(4)  # as a `finish_reason`
PROCESSED, RAW, UNREPORTED = 0, 1, -1  # which logprobs a row has `reported`

_COLUMNS: dict[str, list[str]] = {"integers": [], "floats": []}


class _Column:
    def __init__(self, table: str) -> None:
        self._table = table

    def __set_name__(self, _: type, name: str) -> None:
        self._index = len(_COLUMNS[self._table])
        _COLUMNS[self._table].append(name)

    def __get__(self, rows: "Rows", _: type) -> Any:
        return getattr(rows, self._table)[..., self._index]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Rows:
    """Arrays or refs, with a leading batch axis or of one row. Lists of ids are padded with -1.

    A row's scalar settings are columns of two arrays, one of integers and one of floats. With an
    array for each setting, all would be copied on every step: JAX pairs donated buffers with
    results of the same shape in order, so the sampled tokens would take the first one's buffer, the
    first would take the second's, and so on.
    """

    token_ids: Any
    integers: Any
    floats: Any
    allowed: Any  # a bitmask
    bias_ids: Any
    bias: Any
    stop_ids: Any
    bad_words: Any  # one after another, each starting with `~id` in place of `id`

    prompt_len = _Column("integers")
    seq_len = _Column("integers")
    min_len = _Column("integers")  # below this length, the stop tokens are banned
    end_len = _Column("integers")  # at this length, the row is finished
    finish_reason = _Column("integers")
    top_k = _Column("integers")
    masked = _Column("integers")  # 0 if every token is allowed
    bias_entries = _Column("integers")
    bad_word_entries = _Column("integers")
    reported = _Column("integers")
    alternatives = _Column("integers")
    seeded = _Column("integers")
    key_a = _Column("integers")  # the two words of the key that all of a row's draws derive from
    key_b = _Column("integers")
    temperature = _Column("floats")
    top_p = _Column("floats")
    min_p = _Column("floats")
    repetition = _Column("floats")
    frequency = _Column("floats")
    presence = _Column("floats")

    @classmethod
    def pack(cls, **arrays: np.ndarray) -> Self:
        """Rows on the host, from an array for each column and for each other field."""

        def stack(names: Iterable[str], dtype: type) -> np.ndarray:
            return np.stack([arrays.pop(name).astype(dtype) for name in names], axis=1)

        tables = stack(_COLUMNS["integers"], np.int32), stack(_COLUMNS["floats"], np.float32)
        return cls(integers=tables[0], floats=tables[1], **arrays)

    @staticmethod
    def index_of(integer: str) -> int:
        return _COLUMNS["integers"].index(integer)

    def with_integers(self, **columns: jax.Array) -> Self:
        table = self.integers
        for name, column in columns.items():
            is_here = np.arange(table.shape[1])[None, :] == self.index_of(name)
            table = jnp.where(is_here, column[:, None], table)
        return dataclasses.replace(self, integers=table)

    @property
    def live(self) -> jax.Array:
        return self.finish_reason == RUNNING

    def after(
        self, token: jax.Array, is_stop: jax.Array, is_drawing: jax.Array
    ) -> dict[str, jax.Array]:
        """The integers that change once a row has its token, which is -1 if it has drawn none."""
        seq_len, reason = jnp.where(token >= 0, self.seq_len + 1, self.seq_len), self.finish_reason
        # A later reason overrides an earlier one.
        for ends, why in (seq_len >= self.end_len, LENGTH), (is_stop, STOP), (token < 0, ERROR):
            reason = jnp.where(is_drawing & ends, why, reason)
        return {"seq_len": seq_len, "finish_reason": reason}

    def history(self) -> History:
        penalties = self.repetition, self.frequency, self.presence
        return History(self.token_ids, self.prompt_len, self.seq_len, *penalties)

    def draw(self) -> DrawSettings:
        key = self.key_a.astype(jnp.uint32), self.key_b.astype(jnp.uint32)
        filters = self.temperature, self.top_k, self.top_p, self.min_p
        return DrawSettings(key, self.seq_len - self.prompt_len, *filters)


class SampleInputs(NamedTuple):
    """What `sample` is given, for a batch or one row. The logits may cover only the first rows."""

    logits: Any
    rows: Rows
    active: Any  # None, or 0 for the rows that pause
    allowed: Any  # None, or a bitmask that stands in for that of the rows

    @property
    def is_drawing(self) -> jax.Array:
        return self.rows.live if self.active is None else self.rows.live & (self.active != 0)

    @property
    def mask(self) -> "Mask":
        if self.allowed is None:
            return Mask(self.rows.allowed, self.rows.masked != 0)
        return Mask(self.allowed, jnp.bool_(True))


class Mask(NamedTuple):
    allowed: Any
    applies: jax.Array
