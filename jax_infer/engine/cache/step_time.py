"""An estimate of how long a step takes: for steps to share a dispatch, and to choose a draft."""

from typing import NamedTuple

from jax_infer.ops.attention.kv_cache import pages_for


class _Rates(NamedTuple):
    bytes_a_second: float
    flops: float
    layer_seconds: float  # for a layer's launches
    round_seconds: float  # that a round of speculation takes beside its models


_H100, _CPU = _Rates(3e12, 6e14, 25e-6, 2e-4), _Rates(2.5e10, 1e11, 1e-4, 1e-3)
# How much longer than one step a dispatch should take with empty caches, and how much it may take
# at most. A new request can wait for two: the one that is running, and the one queued behind it.
_AIM_SECONDS, _MOST_SECONDS = 0.004, 0.005
_MOST_STEPS = 8  # by which the host's share of a step is too small to matter
_SHARE_OF_EXPERTS = 1 / 16  # that a token goes through. Published models have 1/8 to 1/32.


class StepTime(NamedTuple):
    """A rough time on an H100 or a few CPU cores. No clock is read, so that a schedule repeats."""

    layers: int
    weight_bytes: int
    page_bytes: int
    state_bytes: int  # of one request
    on_cpu: bool = False
    expert_bytes: int = 0  # the part of `weight_bytes` that lies in experts
    window_page_bytes: int = 0  # the part of `page_bytes` in layers with a sliding window
    window: int = 0  # the longest of those

    @property
    def rates(self) -> _Rates:
        return _CPU if self.on_cpu else _H100

    def estimate(self, rows: int, pages: int) -> float:
        """Of a decode step."""
        idle_experts = self.expert_bytes * (1 - _SHARE_OF_EXPERTS) ** rows
        before_windows = max(pages - rows * pages_for(self.window), 0) * self.window_page_bytes
        moved = self.weight_bytes + pages * self.page_bytes + 2 * rows * self.state_bytes
        moved -= int(idle_experts) + before_windows
        # There are two for each weight of two bytes that a token goes through.
        operations = rows * (self.weight_bytes - self.expert_bytes * (1 - _SHARE_OF_EXPERTS))
        launches = max(self.layers, 1) * self.rates.layer_seconds
        return launches + moved / self.rates.bytes_a_second + operations / self.rates.flops

    def prefill(self, tokens: int) -> float:
        return self._replace(state_bytes=0).estimate(tokens, 0)

    def steps_per_dispatch(self, rows: int, pages: int) -> int:
        """Each number is a program to compile, so it is 1 or depends on `rows` alone."""
        steps = min(1 + int(_AIM_SECONDS / self.estimate(rows, 0)), _MOST_STEPS)
        return steps if (steps - 1) * self.estimate(rows, pages) <= _MOST_SECONDS else 1
