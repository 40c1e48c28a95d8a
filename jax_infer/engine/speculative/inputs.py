"""What the host tells a round: its sizes when it is compiled, and its rows when it is launched."""

import math
from typing import Any, NamedTuple


class RoundShape(NamedTuple):
    rows: int
    num_drafts: int  # tokens, for each row
    # Each pass is padded to a multiple of so many tokens. A GPU would otherwise pad in every layer,
    # and for a single row XLA would copy the weights into float32.
    tile: int = 1

    @property
    def positions(self) -> int:
        """That a row draws at: one for each draft token, and one more."""
        return self.num_drafts + 1

    @property
    def width(self) -> int:
        """A row's positions and its padding."""
        return self.positions + -self.positions % (self.tile // math.gcd(self.rows, self.tile))


class DraftInputs(NamedTuple):
    """For each row of a round, or of the program that lets the draft catch up."""

    rows: Any  # where it lies in the `BatchState`, or -1 for padding
    starts: Any  # how many of its positions the draft's caches hold
    stops: Any  # only to catch up: how many they will hold afterwards
    state_slots: Any
    adapter_slots: Any  # for the target
    page_table: Any

    @classmethod
    def num_columns(cls, pages: int) -> int:
        return len(cls._fields) - 1 + pages

    @classmethod
    def unpack(cls, table: Any) -> "DraftInputs":
        """They travel as one table. For a NumPy array, these are views."""
        first_page = cls.num_columns(0)
        return cls._make([*table[:, :first_page].T, table[:, first_page:]])
