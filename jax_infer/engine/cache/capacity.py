"""The engine's limits on rows, tokens and pages, from the user's options and the free memory."""

import dataclasses
import functools
import logging
from collections.abc import Sequence
from typing import Self

import numpy as np

from jax_infer.buckets import Buckets
from jax_infer.engine.cache.memory import (
    Memory,
    WindowLimits,
    pages_in_window,
    share_out,
    step_time_of,
)
from jax_infer.engine.cache.step_time import StepTime
from jax_infer.engine.options import EngineOptions
from jax_infer.engine.speculative.drafters import Drafter
from jax_infer.engine.speculative.limits import DraftLimits
from jax_infer.layers.base import CacheSize
from jax_infer.models.interface import Model
from jax_infer.ops.attention.kv_cache import PAGE_SIZE, pages_for
from jax_infer.ops.checks import integer, refuse
from jax_infer.ops.implementation import choose, is_tested
from jax_infer.ops.matmul.quantized import FP8
from jax_infer.ops.rope.scalings import Lengths
from jax_infer.parallel.devices import Devices

_CPU_TOKENS, _ACCELERATOR_TOKENS = 2048, 8192
CPU_SEQS, ACCELERATOR_SEQS, FEWEST_ACCELERATOR_SEQS = 16, 256, 8
# By default the batch's arrays have room for this many tokens a row, and grow only when a sequence
# needs it. So a model's long limit costs the usual steps nothing.
_USUAL_LEN, _GROWTH = 8192, 4
_LONGEST_WITHOUT_ATTENTION = 2**17  # by default, so that an output that never ends is still cut


def model_len(max_model_len: int | None, lengths: Lengths) -> int:
    """The longest that a prompt and its output may be together, whatever the cache holds."""
    if max_model_len is None:
        return lengths.usual
    return integer("max_model_len", max_model_len, low=2, high=lengths.longest)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Capacity:
    """Of one replica."""

    max_model_len: int
    usual_len: int  # the first of the length buckets
    max_num_seqs: int
    max_num_batched_tokens: int
    num_pages: int  # 0 for a model without attention
    num_state_slots: int  # one for each row, and more for snapshots. 0 without recurrent layers.
    state_dtype: np.dtype
    on_cpu: bool
    step_time: StepTime | None = None  # if several decode steps may share a dispatch
    draft_limits: DraftLimits | None = None
    windows: WindowLimits | None = None  # if layers with a sliding window have pages of their own
    kv_dtype: np.dtype | None = None  # if it is not the model's
    adapter_slots: int = 0

    @classmethod
    def plan(
        cls, model: Model, replicas: Sequence[Devices], longest: int, options: EngineOptions
    ) -> Self:
        """`longest` is the user's `max_model_len`, or the model's own limit.

        With speculation, `model` is the `Drafter`.
        """
        on_cpu, state_dtype = replicas[0].local.platform == "cpu", options.state_dtype
        step_tokens = options.max_num_batched_tokens or (
            _CPU_TOKENS if on_cpu else _ACCELERATOR_TOKENS
        )
        rows = min(options.max_num_seqs or (CPU_SEQS if on_cpu else ACCELERATOR_SEQS), step_tokens)
        held_as = np.dtype(np.float32 if state_dtype is None else state_dtype)
        kv_dtype = None if options.kv_cache_dtype == "auto" else FP8
        one = CacheSize(1, 1, held_as, replicas[0].tp.size, _kv_dtype=kv_dtype)
        # A window that is as long as any sequence never moves, and so counts as none.
        one = one._with_windows(longest - 1, pages=1)
        time_of = functools.partial(step_time_of, devices=replicas[0], one=one)
        whole = time_of(model)  # a draft's caches take memory too, but no time in a plain step
        step_time = time_of(model.target) if isinstance(model, Drafter) else whole
        if not (step_time.page_bytes or options.max_model_len):
            longest = min(longest, _LONGEST_WITHOUT_ATTENTION)
        usual_len = longest if options.max_model_len else min(longest, _USUAL_LEN)

        memory = min(Memory.of(model, whole, devices, options) for devices in replicas)
        if state_dtype is not None and not memory.states:
            raise refuse("state_dtype", "None for a model without recurrent layers", held_as.name)
        if kv_dtype is not None and not memory.page:
            raise refuse("kv_cache_dtype", "'auto' for a model without attention", "fp8")
        slots = memory.state_slots(rows, pages_for(usual_len))
        if memory.states and slots < rows:
            logging.getLogger("jax_infer").log(
                logging.WARNING if options.max_num_seqs else logging.INFO,
                f"running {slots} of up to {rows} requests at once, since each has "
                f"{memory.states} bytes of state: raise kv_cache_bytes from {memory.total}",
            )
            rows = slots
        slots = slots if options.enable_prefix_caching else min(slots, rows)

        most_pages = rows * pages_for(longest)
        if options.kv_cache_bytes is None and options.gpu_memory_utilization is None:
            most_pages = max(rows * pages_for(usual_len), pages_for(longest))
        pages = min(memory.pages(slots), most_pages)
        step_tokens, windows = min(step_tokens, pages * PAGE_SIZE or rows * usual_len), None
        if whole.window and pages > pages_in_window(whole.window):
            pages, windows = share_out(
                memory.for_pages(slots),
                whole,
                most_pages=most_pages,
                usual_len=min(usual_len, _USUAL_LEN),
                longest=longest,
                step_tokens=step_tokens,
            )
        draft_limits = None
        if options.speculation and isinstance(model, Drafter):
            times = step_time, None if model.draft is None else time_of(model.draft)
            draft_limits = DraftLimits.plan(options.speculation, model, times, rows, step_tokens)
        return cls(
            max_model_len=min(longest, max(pages * PAGE_SIZE or longest, usual_len)),
            usual_len=usual_len,
            max_num_seqs=rows,
            max_num_batched_tokens=step_tokens,
            num_pages=pages,
            num_state_slots=slots,
            state_dtype=held_as,
            on_cpu=on_cpu,
            step_time=step_time if _can_loop(replicas[0], options) else None,
            draft_limits=draft_limits,
            windows=windows,
            kv_dtype=kv_dtype,
            adapter_slots=options.max_loras if options.enable_lora else 0,
        )

    def max_tokens(
        self, name: str, prompt_len: int, max_tokens: int | None, min_tokens: int
    ) -> int:
        """How many tokens a request may generate, or an error if it could never run."""
        room = self.max_model_len - prompt_len
        if not prompt_len:
            raise ValueError(f"{name} is empty: it needs at least one token")
        if room < 1:
            raise ValueError(
                f"{name} is too long: its {prompt_len} tokens leave no room for output within "
                f"max_model_len={self.max_model_len}"
            )
        # The last token is never fed back, so it needs no slot.
        room_in_cache = self.num_pages * PAGE_SIZE - prompt_len + 1 if self.num_pages else room
        max_tokens = min(max_tokens or max(room_in_cache, min_tokens, 1), room)
        if max_tokens > room_in_cache:
            raise ValueError(
                f"{name} and its output need {prompt_len + max_tokens - 1} tokens of KV cache, "
                f"which holds {self.num_pages * PAGE_SIZE}: lower max_tokens or raise "
                "kv_cache_bytes"
            )
        return max_tokens

    def table_width(self, length: int) -> int:
        """Of the page table, for rows of so many tokens. With windows, it is two in one."""
        return pages_for(length) * (2 if self.windows else 1) if self.num_pages else 1

    def decode_steps(self, rows: int, pages: int = 0) -> int:
        """How many steps to launch at once for a bucket of rows that hold so many pages."""
        return self.step_time.steps_per_dispatch(rows, pages) if self.step_time else 1

    # Every size is a program to compile. On a GPU, a step of up to about 64 rows or 256 tokens
    # spends its time reading the weights, and the tensor cores take no fewer than 8 rows.
    def row_buckets(self) -> Buckets:
        return _sizes(
            (1, 4, 16) if self.on_cpu else (FEWEST_ACCELERATOR_SEQS, 16), 64, self.max_num_seqs
        )

    def token_buckets(self) -> Buckets:
        return _sizes((64,) if self.on_cpu else (), 256, self.max_num_batched_tokens)

    def length_buckets(self) -> Buckets:
        sizes = [self.usual_len]
        while sizes[-1] < self.max_model_len:
            sizes.append(min(sizes[-1] * _GROWTH, self.max_model_len))
        return Buckets(sizes)


def _can_loop(devices: Devices, options: EngineOptions) -> bool:
    """`StepTime` knows only one Hopper GPU with the kernels."""
    is_fast = choose("LLM", options.implementation) in ("pallas", "pallas_on_gpu")
    return is_fast and is_tested() and devices.local.platform == "gpu" and devices.tp.mesh is None


def _sizes(small: tuple[int, ...], doubling_from: int, most: int) -> Buckets:
    doubling = Buckets.powers_of_two(min(doubling_from, most), most).sizes
    return Buckets(min(size, most) for size in (*small, *doubling))
