"""How many decode steps share a dispatch, from an estimate of how long one takes."""

from typing import NamedTuple

_BYTES_A_SECOND, _FLOPS, _LAYER_SECONDS = 3e12, 6e14, 25e-6  # the last is for a layer's launches
# How much longer than one step a dispatch should take with empty caches, and how much it may take
# at most. A new request can wait for two: the one that is running, and the one queued behind it.
_AIM_SECONDS, _MOST_SECONDS = 0.004, 0.005
_MOST_STEPS = 8  # by which the host's share of a step is too small to matter


class StepTime(NamedTuple):
    """A rough time for a decode step on an H100. No clock is read, so that a schedule repeats."""

    layers: int
    weight_bytes: int
    page_bytes: int
    state_bytes: int  # of one request

    def estimate(self, rows: int, pages: int) -> float:
        moved = self.weight_bytes + pages * self.page_bytes + 2 * rows * self.state_bytes
        operations = rows * self.weight_bytes  # two for each weight of two bytes
        return max(self.layers, 1) * _LAYER_SECONDS + moved / _BYTES_A_SECOND + operations / _FLOPS

    def steps_per_dispatch(self, rows: int, pages: int) -> int:
        """Each number is a program to compile, so it is 1 or depends on `rows` alone."""
        steps = min(1 + int(_AIM_SECONDS / self.estimate(rows, 0)), _MOST_STEPS)
        return steps if (steps - 1) * self.estimate(rows, pages) <= _MOST_SECONDS else 1
