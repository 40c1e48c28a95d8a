"""How many tokens to guess, if any: as many as promise the least time for each token.

No clock is read, so that a schedule repeats, and is the same in every process of a mesh.
"""

from typing import NamedTuple

from jax_infer.engine.speculative.inputs import RoundShape
from jax_infer.engine.speculative.limits import DraftLimits

_PRIOR_ACCEPTED, _PRIOR_CHECKED = 3, 4  # it starts as if it had seen these guesses
_KEPT = 1 - 1 / 32  # of the counts, at each guess that is checked
_SHARE_FOR_PROBES = 0.01  # of the time in plain steps, to spend on finding out if that has changed
_HORIZON = 256  # the most tokens that a row is expected to go on for, to repay catching up


class Workload(NamedTuple):
    """The rows that are decoding."""

    rows: int
    pages: int  # that they read
    remaining: float  # the most tokens that one may yet get, on average
    unread: int  # tokens that the draft would have to catch up on


class DraftPolicy:
    """It takes each guess to be right with one probability, given that those before it were."""

    def __init__(self, limits: DraftLimits) -> None:
        self._limits = limits
        self.reset()

    def reset(self) -> None:
        self._accepted, self._checked = float(_PRIOR_ACCEPTED), float(_PRIOR_CHECKED)
        self._seconds_for_probes = 0.0

    def record(self, accepted: int, checked: int) -> None:
        """Of the guesses at one position of a round. A row without a guess there has missed."""
        self._accepted = self._accepted * _KEPT**checked + accepted
        self._checked = self._checked * _KEPT**checked + checked

    def choose(self, work: Workload, plain_steps: int) -> RoundShape | None:
        """None is a plain step. `plain_steps` is how many of those have run since the last call."""
        limits, chance = self._limits, self._accepted / self._checked
        shapes = limits.shapes_for(work.rows)
        if not limits.is_adaptive:
            return shapes[0]
        plain = limits.target_time.estimate(shapes[0].rows, work.pages)
        catch_up = limits.draft_time.arithmetic(work.unread) if limits.draft_time else 0

        def seconds_a_token(shape: RoundShape) -> float:
            tokens = min(sum(chance**i for i in range(shape.positions)), work.remaining)
            return self._round(shape, work) / tokens + catch_up / min(work.remaining, _HORIZON)

        if seconds_a_token(best := min(shapes, key=seconds_a_token)) < plain:
            return best
        self._seconds_for_probes += _SHARE_FOR_PROBES * plain * plain_steps
        if self._seconds_for_probes < self._round(shapes[-1], work) + catch_up - plain:
            return None
        # What the probe finds has to outweigh the old misses.
        self._accepted, self._checked, self._seconds_for_probes = chance, 1.0, 0.0
        return shapes[-1]

    def _round(self, shape: RoundShape, work: Workload) -> float:
        target, draft, width = self._limits.target_time, self._limits.draft_time, shape.positions
        seconds = (
            target.estimate(shape.rows * width, work.pages * width) + target.rates.round_seconds
        )
        if draft:
            seconds += draft.estimate(shape.rows * width, work.pages * width)
            seconds += draft.estimate(shape.rows, work.pages) * (shape.drafts - 1)
        return seconds
