"""Causal attention within each sequence of a batch, over a paged cache or without one."""

import functools
import math
from collections.abc import Iterable
from typing import Any, cast

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from jax_infer import ops
from jax_infer.layers.base import CacheSize, Kernel, Layer
from jax_infer.layers.batch import Batch, CacheIndices, WindowKVCache, check_batch
from jax_infer.layers.rotary import Rotary
from jax_infer.ops.attention.paged_attention import kernel_limit as decode_limit
from jax_infer.ops.attention.ragged_paged_attention import kernel_limit as ragged_limit
from jax_infer.ops.attention.softmax import AttentionSpec, attention_spec
from jax_infer.ops.checks import Arguments, flag, float_dtype, integer, refuse
from jax_infer.parallel.tensor_parallel import REPLICATED, Units

HEADS = 1  # the axis of q, k, v and a KV cache that a mesh shards


class Attention(Layer):
    """`softmax(scale * q . k) @ v`. It has no parameters: the projections are the model's own.

    Args:
        num_heads: Of q.
        head_dim: Of q, k and v.
        num_kv_heads: Of k and v, a divisor of `num_heads`. By default, as many.
        dtype: Of the cache and the result. q, k and v are rounded to it.
        scale: By default, `head_dim ** -0.5`.
        sliding_window: How many keys a query sees, its own included. By default, all.
        logits_soft_cap: Scaled scores become `cap * tanh(score / cap)`.
    """

    def __init__(
        self,
        num_heads: int,
        head_dim: int,
        *,
        num_kv_heads: int | None = None,
        dtype: DTypeLike = jnp.float32,
        scale: float | None = None,
        sliding_window: int | None = None,
        logits_soft_cap: float | None = None,
    ) -> None:
        self.num_heads = integer("num_heads", num_heads, low=1)
        self.head_dim = integer("head_dim", head_dim, low=1)
        kv_heads = num_heads if num_kv_heads is None else num_kv_heads
        self.num_kv_heads = integer("num_kv_heads", kv_heads, low=1)
        if num_heads % kv_heads:
            raise refuse("num_kv_heads", f"a divisor of the {num_heads} heads", kv_heads)
        self.dtype, self.spec = (
            float_dtype("dtype", dtype),
            attention_spec(head_dim, scale, sliding_window, logits_soft_cap),
        )

    def create_cache(self, size: CacheSize) -> ops.KVCache:
        kv_heads = max(self.num_kv_heads, size._devices)
        dtype = self.dtype if size._kv_dtype is None else size._kv_dtype
        if (window := self.spec.sliding_window) and window <= size._longest_window:
            own = ops.KVCache.create(size._window_pages, kv_heads, self.head_dim, dtype=dtype)
            return WindowKVCache(own._pages, own._scales, window=window)
        return ops.KVCache.create(size._pages, kv_heads, self.head_dim, dtype=dtype)

    def __call__(
        self,
        q: Float[Array, "tokens heads head_dim"],
        k: Float[Array, "tokens kv_heads head_dim"],
        v: Float[Array, "tokens kv_heads head_dim"],
        batch: Batch,
        cache: ops.KVCache | None,
        *,
        sinks: Float[Array, "heads"] | None = None,
        is_cached: bool = False,
    ) -> tuple[Float[Array, "tokens heads head_dim"], ops.KVCache | None]:
        """The result, and the cache with these keys and values in it.

        `sinks` are as for `ops.paged_attention`. A layer that shares an earlier one's keys and
        values takes those and the cache that the earlier one returned, and sets `is_cached`.
        """
        check_batch(batch)
        tp, kv_heads = batch._execution.tp, self.num_kv_heads
        if kv_heads < tp.size:  # then KV heads are repeated, unless the projection has done that
            repeats = tp.size // kv_heads
            k, v = (jnp.repeat(x, repeats, 1) if x.shape[1] == kv_heads else x for x in (k, v))
        check = Arguments(
            tokens=len(batch.positions),
            heads=self.num_heads,
            kv_heads=max(kv_heads, tp.size),
            head_dim=self.head_dim,
        )
        check.array("q", q, "tokens heads head_dim")
        check.array("k", k, "tokens kv_heads head_dim")
        check.array("v", v, "tokens kv_heads head_dim")
        if sinks is not None:
            check.array("sinks", sinks, "heads")
        attend = tp.shard_map(
            functools.partial(_attend, spec=self.spec, is_cached=flag("is_cached", is_cached)),
            in_axes=(HEADS, HEADS, HEADS, REPLICATED, HEADS, 0),
            out_axes=HEADS,
        )
        return attend(*(x.astype(self.dtype) for x in (q, k, v)), batch, cache, sinks)

    def from_qkv(
        self,
        qkv: Float[Array, "tokens width"],
        batch: Batch,
        rope: Rotary,
        cache: ops.KVCache | None,
        *,
        sinks: Float[Array, "heads"] | None = None,
    ) -> tuple[Float[Array, "tokens heads head_dim"], ops.KVCache | None]:
        """As calling `rope` and then this layer, on the heads of q, k and v side by side in a row.

        It is faster, since the split, the rotation and the write to the cache are one kernel.
        """
        check_batch(batch)
        counts = self.num_heads, self.num_kv_heads, self.num_kv_heads
        check = Arguments(tokens=len(batch.positions), width=sum(counts) * self.head_dim)
        qkv = jnp.asarray(check.array("qkv", qkv, "tokens width"))
        if not isinstance(rope, Rotary) or rope.head_dim != self.head_dim:
            raise refuse("rope", f"a Rotary for heads of {self.head_dim}", type(rope).__name__)
        if can_fuse(self, rope, batch, cache) and batch._execution.tp.mesh is None:
            return attend_from_qkv(self, qkv, batch, rope, cache, sinks)
        q, k, v = jax.lax.split(qkv.reshape(len(qkv), -1, self.head_dim), counts, axis=1)
        return self(*rope(q, k, batch), v, batch, cache, **sinks_keyword(sinks))

    def _kernels(self, has_fp8_cache: bool) -> Iterable[Kernel]:
        group = self.num_heads // self.num_kv_heads
        for op, limit in _limits(self.head_dim, group, self.dtype, has_fp8_cache).items():
            yield Kernel(op, limit, is_per_layer=True)

    def _units(self) -> tuple[Units, Units]:
        heads = Units("heads", self.num_heads, self.head_dim)
        return heads, Units("KV heads", self.num_kv_heads, self.head_dim, "repeat")


def sinks_keyword(sinks: jax.Array | None) -> dict[str, Any]:
    """As keywords. A subclass of `Attention` need take none unless its model has sinks."""
    return {} if sinks is None else {"sinks": sinks}


def _limits(head_dim: int, group: int, dtype: jnp.dtype, is_fp8: bool) -> dict[str, str | None]:
    return {
        "paged_attention": decode_limit(head_dim, group, dtype, is_fp8),
        "ragged_paged_attention": ragged_limit(head_dim, group, dtype, is_fp8),
    }


def _attend(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    batch: Batch,
    cache: ops.KVCache,
    sinks: jax.Array | None,
    *,
    spec: AttentionSpec,
    is_cached: bool,
) -> tuple[jax.Array, ops.KVCache | None]:
    if (indices := batch._cache_indices_for(cache, ops.KVCache)) is None:
        return ops.prefill_attention(
            q, k, v, batch.segment_ids, sinks=sinks, **spec._asdict()
        ), None
    cache = cache if is_cached else cache.write(k, v, indices.slots)
    return _attend_to_cache(q, batch, cache, sinks, spec), cache


def can_fuse(layer: Any, rope: Any, batch: Batch, cache: Any) -> bool:
    """Only these very classes, since `attend_from_qkv` calls neither, and only with a cache."""
    is_plain = type(layer) is Attention and type(rope) is Rotary
    return batch._cache_indices_for(cache, ops.KVCache) is not None and is_plain


def attend_from_qkv(
    layer: Attention,
    qkv: jax.Array,
    batch: Batch,
    rope: Rotary,
    cache: Any,
    sinks: jax.Array | None,
    **norms: Any,
) -> tuple[jax.Array, ops.KVCache]:
    """On a mesh, each device's columns of `qkv` are its own q, k and v."""
    split = functools.partial(
        ops.split_qkv_into_cache,
        eps=norms.pop("eps", 0.0),
        interleaved=rope.interleaved,
        implementation=batch._execution.using("split_qkv_into_cache"),
    )

    def on_one_device(
        qkv: jax.Array, cache: Any, sinks: Any, batch: Any, table: Any, weights: Any
    ) -> Any:
        slots = batch._cache_indices_for(cache, ops.KVCache).slots
        q, cache = split(qkv, batch.positions, table, cache, slots, **weights)
        return _attend_to_cache(q, batch, cache, sinks, layer.spec), cache

    in_axes = HEADS, HEADS, 0, REPLICATED, REPLICATED, REPLICATED
    sharded = batch._execution.tp.shard_map(on_one_device, in_axes=in_axes, out_axes=HEADS)
    return sharded(qkv.astype(layer.dtype), cache, sinks, batch, rope.table[...], norms)


def _attend_to_cache(
    q: jax.Array, batch: Batch, cache: ops.KVCache, sinks: jax.Array | None, spec: AttentionSpec
) -> jax.Array:
    """Attention on one device's heads. The batch's keys and values are already in the cache."""
    if isinstance(cache, WindowKVCache) and (spec.sliding_window or math.inf) > cache.window:
        raise ValueError(
            f"a layer with sliding_window={spec.sliding_window} reads a cache that keeps only "
            f"{cache.window} tokens: create a shared cache from the layer with the longest window"
        )
    indices = cast(CacheIndices, batch._cache_indices_for(cache, ops.KVCache))
    execution = batch._execution
    group, is_fp8 = q.shape[1] // cache._pages.shape[1], cache._scales is not None
    limits = _limits(q.shape[2], group, q.dtype, is_fp8)
    using = {op: execution.using(op, limit) for op, limit in limits.items()}
    paged, options = (q, cache, indices.page_table, indices.seq_lens), spec._asdict()
    options["sinks"] = sinks
    if batch._lengths is None or execution.attends_by_token:
        options["shared_prefixes"] = execution.shared_prefixes
        return ops.paged_attention(*paged, **options, implementation=using["paged_attention"])
    return ops.ragged_paged_attention(
        *paged, batch._lengths, **options, implementation=using["ragged_paged_attention"]
    )
