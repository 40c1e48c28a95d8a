"""The batch that `sample` advances."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int32, PRNGKeyArray

from jax_infer.ops.checks import INT32_MAX, integer, length, random_keys, refuse, token_id_set
from jax_infer.sampling.limits import Limits, checked_limits
from jax_infer.sampling.params import SamplingParams, one_each
from jax_infer.sampling.row_format import RowFormat
from pallas_kernels.rows import Rows


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, repr=False)
class BatchState:
    """A pytree with each row's history, settings and random stream. Methods return a new state.

    Its shapes depend on `batch_size`, `max_len`, `vocab_size` and `limits`, never on the settings.
    """

    _rows: Rows
    _key: jax.Array | None  # gives each unseeded row its stream
    _format: RowFormat = dataclasses.field(metadata={"static": True})

    @classmethod
    def create(
        cls,
        prompts: Sequence[Sequence[int]],
        params: SamplingParams | Sequence[SamplingParams],
        *,
        vocab_size: int,
        max_len: int,
        key: PRNGKeyArray | None = None,
        batch_size: int | None = None,
        eos_token_ids: Sequence[int] = (),
        limits: Limits = Limits(),  # noqa: B008 (it is frozen)
    ) -> Self:
        """A row for each prompt, then empty rows up to `batch_size`.

        `max_len` counts prompt and output together. `key` may be left out only if every row,
        now and later, is seeded or greedy.
        """
        length("prompts", prompts, "a list of lists of token ids")
        vocab_size = integer("vocab_size", vocab_size, low=1, high=INT32_MAX)
        row_format = RowFormat(
            vocab_size,
            integer("max_len", max_len, low=1, high=INT32_MAX),
            checked_limits(limits),
            token_id_set("eos_token_ids", eos_token_ids, vocab_size),
        )
        size = len(prompts) if batch_size is None else batch_size
        size = integer("batch_size", size, low=max(len(prompts), 1))
        if key is not None and (key := random_keys("key", key)).ndim:
            raise ValueError(f"key must be one key, got shape {list(key.shape)}")
        each = one_each(params, len(prompts))
        ids = [
            row_format.check(f"prompts[{i}]", *row)
            for i, row in enumerate(zip(prompts, each, strict=True))
        ]
        return cls._of(row_format, ids, each, size=size, key=key)

    @classmethod
    def _of(
        cls,
        row_format: RowFormat,
        prompts: Sequence[np.ndarray],
        params: Sequence[SamplingParams],
        *,
        size: int,
        key: jax.Array | None,
    ) -> Self:
        """`create`, of checked arguments."""
        rows, key = _with_streams(_keyed(row_format.build(prompts, params, size), key), key)
        return cls(rows, key, row_format)

    @property
    def token_ids(self) -> Int32[Array, "batch max_len"]:
        """Each row's prompt, then its output, then -1."""
        return self._rows.token_ids

    @property
    def prompt_lens(self) -> Int32[Array, "batch"]:
        return self._rows.prompt_len

    @property
    def seq_lens(self) -> Int32[Array, "batch"]:
        """The length of each row's prompt and output together."""
        return self._rows.seq_len

    def insert(self, row: int, prompt: Sequence[int], params: SamplingParams) -> Self:
        """Put a request in `row`. Nothing remains of the one that was there."""
        if not isinstance(params, SamplingParams):
            raise refuse("params", "a SamplingParams", params)
        ids = self._format.check("prompt", prompt, params)
        return self._overwrite([self._index(row)], [ids], [params], size=1)

    def remove(self, row: int) -> Self:
        """Empty `row`."""
        return self._overwrite([self._index(row)], [], [], size=1)

    def resize(self, batch_size: int) -> Self:
        """Add empty rows at the end, or drop the rows past `batch_size` with what they hold."""
        batch_size = integer("batch_size", batch_size, low=1)
        empty = self._format.build([], [], max(batch_size - len(self.token_ids), 0))
        rows = jax.tree.map(lambda x, y: jnp.concatenate([x[:batch_size], y]), self._rows, empty)
        key = jax.tree.map(jnp.copy, self._key)  # or donating one state would invalidate the other
        return dataclasses.replace(self, _rows=rows, _key=key)

    def __repr__(self) -> str:
        return (
            f"BatchState(token_ids={list(np.shape(self.token_ids))}, "
            f"vocab_size={self._format.vocab_size}, eos_token_ids={self._format.eos_token_ids}, "
            f"limits={self._format.limits})"
        )

    def _index(self, row: int) -> int:
        return integer("row", row, low=0, high=len(self.token_ids) - 1)

    def _overwrite(
        self,
        rows: Sequence[int],
        prompts: Sequence[np.ndarray],
        params: Sequence[SamplingParams],
        *,
        size: int,
    ) -> Self:
        """Write checked requests to `rows`, in a program compiled for `size` of them."""
        index = np.full(size, len(self.token_ids), np.int32)
        index[: len(rows)] = rows
        new = _keyed(self._format.build(prompts, params, size), self._key)
        written, key = _write_rows(self._rows, self._key, index, new)
        return dataclasses.replace(self, _rows=written, _key=key)


def _keyed(rows: Rows, key: Any) -> Rows:
    if key is None and not rows.seeded.all():
        raise ValueError(
            "a request that is neither seeded nor greedy needs key= in BatchState.create, got None"
        )
    return rows


@jax.jit
def _with_streams(rows: Rows, key: jax.Array | None) -> tuple[Rows, jax.Array | None]:
    """The rows with a fresh stream for each that has no seed, and the key for the next ones."""
    if key is None:
        return rows, None
    key, fresh = jax.random.split(key)
    streams = jax.random.bits(fresh, (len(rows.token_ids), 2), jnp.uint32).astype(jnp.int32)
    key_a = jnp.where(rows.seeded != 0, rows.key_a, streams[:, 0])
    key_b = jnp.where(rows.seeded != 0, rows.key_b, streams[:, 1])
    return rows.with_integers(key_a=key_a, key_b=key_b), key


@jax.jit
def _write_rows(
    rows: Rows, key: jax.Array | None, index: jax.Array, new: Rows
) -> tuple[Rows, jax.Array | None]:
    new, key = _with_streams(new, key)
    return jax.tree.map(lambda old, x: old.at[index].set(x, mode="drop"), rows, new), key
