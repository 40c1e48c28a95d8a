"""The engine's limits on rows, tokens and pages, from the user's options and the free memory."""

import dataclasses
import logging
from typing import NamedTuple, Self

import jax
import numpy as np

from jax_infer.buckets import Buckets
from jax_infer.engine.options import EngineOptions
from jax_infer.engine.runner.model_info import layers_of
from jax_infer.layers.base import CacheSize
from jax_infer.models.interface import Model
from jax_infer.ops import KVCache
from jax_infer.ops.attention.kv_cache import PAGE_SIZE
from jax_infer.ops.checks import integer, refuse
from jax_infer.ops.rope.scalings import Lengths
from jax_infer.parallel.devices import Devices

_MODEL_LEN = 8192
_CPU_TOKENS, _ACCELERATOR_TOKENS = 2048, 8192
CPU_SEQS, ACCELERATOR_SEQS = 16, 256


def model_len(max_model_len: int | None, lengths: Lengths) -> int:
    """The longest that a prompt and its output may be together."""
    if max_model_len is None:
        return min(lengths.usual, _MODEL_LEN)
    return integer("max_model_len", max_model_len, low=2, high=lengths.longest)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Capacity:
    max_model_len: int
    max_num_seqs: int
    max_num_batched_tokens: int
    num_pages: int
    has_kv_cache: bool
    state_dtype: np.dtype
    on_cpu: bool

    @classmethod
    def plan(
        cls, model: Model, devices: Devices, max_model_len: int, options: EngineOptions
    ) -> Self:
        on_cpu, state_dtype = devices.local.platform == "cpu", options.state_dtype
        step_tokens = options.max_num_batched_tokens or (
            _CPU_TOKENS if on_cpu else _ACCELERATOR_TOKENS
        )
        rows = min(options.max_num_seqs or (CPU_SEQS if on_cpu else ACCELERATOR_SEQS), step_tokens)

        held_as = np.dtype(np.float32 if state_dtype is None else state_dtype)
        memory = Memory.of(model, devices, held_as, options.kv_cache_bytes)
        if state_dtype is not None and not memory.states:
            raise refuse("state_dtype", "None for a model without Mamba2 layers", held_as.name)
        wanted, rows = rows, memory.rows(rows, pages_for(max_model_len))
        if rows < wanted:
            logging.getLogger("jax_infer").log(
                logging.WARNING if options.max_num_seqs else logging.INFO,
                f"running {rows} of up to {wanted} requests at once, since each has "
                f"{memory.states} bytes of state: raise kv_cache_bytes from {memory.total}",
            )
        if memory.page:
            pages = memory.pages(rows, pages_for(max_model_len))
            most_tokens = pages * PAGE_SIZE
        else:  # without a KV cache, pages take no memory. The scheduler keeps some in reserve.
            pages, most_tokens = 2 * rows, rows * max_model_len
        return cls(
            max_model_len=max_model_len,
            max_num_seqs=rows,
            max_num_batched_tokens=min(step_tokens, most_tokens),
            num_pages=pages,
            has_kv_cache=memory.page > 0,
            state_dtype=held_as,
            on_cpu=on_cpu,
        )

    @property
    def page_size(self) -> int:
        """Without a KV cache, a page costs nothing and one is enough for any request."""
        return PAGE_SIZE if self.has_kv_cache else self.max_model_len

    @property
    def pages_per_row(self) -> int:
        return -(-self.max_model_len // self.page_size)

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
        room_in_cache = self.num_pages * self.page_size - prompt_len + 1
        max_tokens = min(max_tokens or max(room_in_cache, min_tokens, 1), room)
        if max_tokens > room_in_cache:
            raise ValueError(
                f"{name} and its output need {prompt_len + max_tokens - 1} tokens of KV cache, "
                f"which holds {self.num_pages * PAGE_SIZE}: lower max_tokens or raise "
                "kv_cache_bytes"
            )
        return max_tokens

    # Every size is a program to compile. On a GPU, a step of up to about 64 rows or 256 tokens
    # spends its time reading the weights, and XLA multiplies 4 rows faster than it does 1.
    def row_buckets(self) -> Buckets:
        return _sizes((1, 4, 16) if self.on_cpu else (4, 16), 64, self.max_num_seqs)

    def token_buckets(self) -> Buckets:
        return _sizes((64,) if self.on_cpu else (), 256, self.max_num_batched_tokens)


def _sizes(small: tuple[int, ...], doubling_from: int, most: int) -> Buckets:
    doubling = Buckets.powers_of_two(min(doubling_from, most), most).sizes
    return Buckets(min(size, most) for size in (*small, *doubling))


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_SIZE)


_CPU_BYTES = 2**30
_LEAST_SHARE_FOR_PAGES = 8  # Mamba2's states leave at least 1/8 of the memory to the KV cache


class Memory(NamedTuple):
    """Bytes on each device, over all the layers. A model may have no pages, or no states."""

    total: int
    page: int
    states: int  # of one request

    @classmethod
    def of(
        cls, model: Model, devices: Devices, state_dtype: np.dtype, kv_cache_bytes: int | None
    ) -> Self:
        page = states = 0
        one = CacheSize(1, 1, state_dtype, devices.tp.size)
        for cache in layers_of(jax.eval_shape(lambda: model.create_caches(one))):
            size = sum(array.size * array.dtype.itemsize for array in jax.tree.leaves(cache))
            if isinstance(cache, KVCache):
                page += size // devices.tp.size
            else:
                states += size // devices.tp.size
        if kv_cache_bytes is None:
            # Half of what is free leaves room for the step's own arrays, and for a trainer.
            stats = devices.local.memory_stats() or {}
            free = stats.get("bytes_limit", 2 * _CPU_BYTES) - stats.get("bytes_in_use", 0)
            kv_cache_bytes = min(devices.all_gather(max(free // 2, page + states)))
        return cls(integer("kv_cache_bytes", kv_cache_bytes, low=page + states), page, states)

    def rows(self, wanted: int, pages_each: int) -> int:
        """How many requests can have states at once, and leave pages for the longest one."""
        if not self.states:
            return wanted
        kept = max(
            min(self.total // _LEAST_SHARE_FOR_PAGES, wanted * pages_each * self.page),
            pages_each * self.page,
        )
        return min(max((self.total - kept) // self.states, 1), wanted)

    def pages(self, rows: int, pages_each: int) -> int:
        return min((self.total - rows * self.states) // self.page, rows * pages_each)
