"""How many bytes a model's weights and caches take, and how the caches divide their memory."""

from typing import Any, NamedTuple, Self

import jax
from flax import nnx

from jax_infer.engine.cache.step_time import StepTime
from jax_infer.engine.options import EngineOptions
from jax_infer.engine.runner.model_info import layers_of
from jax_infer.layers.base import Buffer, CacheSize
from jax_infer.layers.batch import WindowKVCache
from jax_infer.layers.experts import Experts
from jax_infer.layers.recurrent.mixer import RecurrentStates
from jax_infer.models.interface import Model
from jax_infer.ops import KVCache
from jax_infer.ops.attention.kv_cache import pages_for
from jax_infer.ops.checks import integer, refuse
from jax_infer.parallel.devices import Devices

_CPU_BYTES = 2**30
_LEAST_SHARE_FOR_PAGES = 8  # recurrent states leave at least 1/8 of the memory to the KV cache
_SHARE_FOR_SCRATCH = 10  # gpu_memory_utilization leaves 1/10 of JAX's memory to a step's own arrays


class Memory(NamedTuple):
    """Bytes on each device, over all the layers. A model may have no pages, or no states."""

    total: int
    page: int
    states: int  # of one request

    @classmethod
    def of(cls, model: Model, step: StepTime, devices: Devices, options: EngineOptions) -> Self:
        page, states = step.page_bytes, step.state_bytes
        if (total := options.kv_cache_bytes) is None:
            budget = _budget(model, devices, options.gpu_memory_utilization)
            total = min(devices.all_gather(max(budget, page + states)))
        return cls(integer("kv_cache_bytes", total, low=page + states), page, states)

    def state_slots(self, rows: int, pages_each: int) -> int:
        """One for each row, as far as that leaves pages for the longest request.

        Half of any memory after that goes to slots for snapshots, up to as many again.
        """
        if not self.states:
            return 0
        kept = max(
            min(self.total // _LEAST_SHARE_FOR_PAGES, rows * pages_each * self.page),
            pages_each * self.page,
        )
        most = max((self.total - kept) // self.states, 1)
        return min(most, (most + rows) // 2, 2 * rows)

    def pages(self, state_slots: int) -> int:
        """If every layer has as many."""
        return self.for_pages(state_slots) // self.page if self.page else 0

    def for_pages(self, state_slots: int) -> int:
        return self.total - state_slots * self.states


class WindowLimits(NamedTuple):
    window: int  # the longest of any layer, in tokens
    pages: int  # in the pool
    most_held: int  # by one sequence, in its prefill


def pages_in_window(window: int) -> int:
    """The most that a sequence needs to decode: a window, its own page, and room to grow."""
    return pages_for(window) + 2


def share_out(
    room: int, step: StepTime, *, most_pages: int, usual_len: int, longest: int, step_tokens: int
) -> tuple[int, WindowLimits]:
    """Divide `room` bytes into pages for the layers without a window, and for those with one.

    Short sequences need as many of each, and one of `usual_len` many more of the first. So their
    ratio is the geometric mean of those two cases'.
    """
    window_bytes, full_bytes = step.window_page_bytes, step.page_bytes - step.window_page_bytes
    in_window = pages_in_window(step.window)
    ratio = max(pages_for(usual_len) / in_window, 1) ** 0.5
    fair = int(room / (window_bytes + ratio * full_bytes))
    # The longest request's other pages come first, unless that would cost the windows over half.
    beside_longest = max((room - pages_for(longest) * full_bytes) // window_bytes, fair // 2)
    for_a_prefill = min(in_window + pages_for(step_tokens), room // step.page_bytes, most_pages)
    window_pages = max(min(fair, beside_longest, most_pages), for_a_prefill)
    left = room - window_pages * window_bytes
    # If every layer has a window, the other pages take no memory, and only name prefixes.
    full_pages = min(left // full_bytes, most_pages) if full_bytes else most_pages
    return full_pages, WindowLimits(step.window, window_pages, most_held=for_a_prefill)


def step_time_of(model: Any, devices: Devices, one: CacheSize) -> StepTime:
    """With each device's bytes of the weights, of a page and of a request's states."""

    def bytes_in(kind: type) -> int:
        arrays = jax.tree.leaves([cache for cache in layers if isinstance(cache, kind)])
        return int(sum(array.size * array.dtype.itemsize for array in arrays) // devices.tp.size)

    layers = layers_of(jax.eval_shape(lambda: model.create_caches(one)))
    weights = _weight_bytes(model)
    if all(isinstance(getattr(model, n, None), nnx.Module) for n in ("embed_tokens", "lm_head")):
        weights -= _weight_bytes(model.embed_tokens)  # untied, so a step reads only a few rows
    experts = [module for _, module in nnx.iter_modules(model) if isinstance(module, Experts)]
    return StepTime(
        layers=len(layers),
        weight_bytes=weights // devices.tp.size,
        page_bytes=bytes_in(KVCache),
        state_bytes=bytes_in(RecurrentStates),
        on_cpu=devices.local.platform == "cpu",
        expert_bytes=sum(map(_weight_bytes, experts)) // devices.tp.size,
        window_page_bytes=bytes_in(WindowKVCache),
        window=max((c.window for c in layers if isinstance(c, WindowKVCache)), default=0),
    )


def _weight_bytes(model: Any) -> int:
    return sum(x.nbytes for x in jax.tree.leaves(nnx.state(model, (nnx.Param, Buffer))))


def _budget(model: Any, devices: Devices, utilization: float | None) -> int:
    """The bytes for the caches on each device, which has the weights already."""
    if "bytes_limit" not in (stats := devices.local.memory_stats() or {}):
        return _CPU_BYTES
    limit = stats["bytes_limit"]
    free = limit - stats["bytes_in_use"]
    if utilization is None:
        return int(free // 2)  # which leaves room for the step's own arrays, and for a trainer
    weights = _weight_bytes(model) // devices.tp.size
    if (budget := int(utilization * limit) - weights) <= 0:
        raise refuse(
            "gpu_memory_utilization", f"above {weights / limit:.2f}, for the weights", utilization
        )
    return int(min(budget, free - limit // _SHARE_FOR_SCRATCH))
