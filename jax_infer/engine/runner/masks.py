"""The grammars' masks as the inputs of programs, each packed so that it takes one transfer."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jax_infer.engine.speculative.inputs import RoundShape
from jax_infer.text.matcher import Matcher, along, fill_masks


class MaskInputs(NamedTuple):
    """For a plain step. With 256 rows they are megabytes, so the masks are written in place."""

    rows: Any  # of the batch
    masks: Any  # [rows, words]

    @classmethod
    def pack(
        cls, matchers: Mapping[int, Matcher | None], size: int, words: int, *, unused: int
    ) -> np.ndarray:
        """`matchers` is by row. The padding up to `size` gets the row `unused`."""
        rows, masks = cls.unpack(packed := np.empty(size * (1 + words), np.int32), size)
        rows[:] = [*matchers, *[unused] * (size - len(matchers))]
        fill_masks(list(matchers.values()), masks[: len(matchers)])
        return packed

    @classmethod
    def unpack(cls, packed: Any, size: int) -> "MaskInputs":
        return cls(packed[:size], packed[size:].reshape(size, -1))


class VerifyInputs(NamedTuple):
    """For the second half of a round."""

    table: Any  # of `DraftInputs`
    drafts: Any  # [rows, positions - 1]
    masks: Any  # [rows, positions, words]

    @staticmethod
    def more_columns(shape: RoundShape, words: int) -> int:
        """How many columns the drafts and the masks add to the table."""
        return shape.num_drafts + shape.positions * words

    @staticmethod
    def pack(
        table: np.ndarray, drafts: np.ndarray, matchers: Sequence[Matcher | None], words: int
    ) -> np.ndarray:
        """`matchers` are of the first rows."""
        padded = [*matchers, *[None] * (len(table) - len(matchers))]
        every = [m for row in zip(padded, drafts.tolist(), strict=True) for m in along(*row)]
        fill_masks(every, masks := np.empty((len(every), words), np.int32))
        return np.column_stack([table, drafts, masks.reshape(len(table), -1)])

    @classmethod
    def unpack(cls, packed: Any, shape: RoundShape, words: int) -> "VerifyInputs":
        first_draft, first_mask = -cls.more_columns(shape, words), -shape.positions * words
        masks = packed[:, first_mask:].reshape(shape.rows, shape.positions, words)
        return cls(packed[:, :first_draft], packed[:, first_draft:first_mask], masks)
