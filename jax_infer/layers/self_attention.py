"""The attention block of the built-in models: projections around `Rotary` and `Attention`."""

from collections.abc import Iterable
from typing import Any, NamedTuple, cast

import jax
from flax import nnx
from jaxtyping import Array, Float

from jax_infer import ops
from jax_infer.layers.attention import HEADS, Attention, attend_to_cache
from jax_infer.layers.base import CacheSize, Kernel, Layer
from jax_infer.layers.batch import Batch
from jax_infer.layers.factory import LayerFactory
from jax_infer.layers.linear import split_fused
from jax_infer.layers.rotary import Rotary
from jax_infer.ops.implementation import choose
from jax_infer.ops.rope.split_qkv_rmsnorm_rope import QkvSpec, kernel_limit, split_into_cache
from jax_infer.parallel.tensor_parallel import REPLICATED

_FUSED_OP = "split_qkv_rmsnorm_rope"


class HeadSizes(NamedTuple):
    num_heads: int
    num_kv_heads: int
    head_dim: int


class SelfAttention(Layer):
    """q, k and v come from one product."""

    _fused_projections = ("qkv_proj",)

    def __init__(
        self, make: LayerFactory, heads: HeadSizes, *, qkv_bias: bool, output_bias: bool
    ) -> None:
        self.attention = Attention(
            heads.num_heads, heads.head_dim, num_kv_heads=heads.num_kv_heads, dtype=make.dtype
        )
        q, kv = self.attention._units()
        outputs = {"q_proj": q, "k_proj": kv, "v_proj": kv}
        self.qkv_proj = make.column_parallel(outputs, bias=qkv_bias)
        self.o_proj = make.row_parallel(q, bias=output_bias)
        self.qkv_axis = self.qkv_proj.sharded_axis

    def create_cache(self, size: CacheSize) -> ops.KVCache:
        return self.attention.create_cache(size)

    def __call__(
        self,
        x: Float[Array, "tokens hidden"],
        batch: Batch,
        rope: Rotary,
        cache: ops.KVCache | None,
    ) -> tuple[Float[Array, "tokens hidden"], ops.KVCache | None]:
        out, cache = self.attend(self.qkv_proj(x), batch, rope, cache)
        return self.o_proj(out.reshape(len(x), -1)), cache

    def attend(
        self, qkv: jax.Array, batch: Batch, rope: Rotary, cache: ops.KVCache | None
    ) -> tuple[jax.Array, ops.KVCache | None]:
        parts = split_fused(qkv, self.qkv_axis, batch._execution.tp)
        q, k, v = (part.reshape(len(qkv), -1, rope.head_dim) for part in parts)
        return self.attention(*rope(q, k, batch), v, batch, cache)


class QkNormSelfAttention(SelfAttention):
    """Each head of q and k is normalised before RoPE. One op does both, and writes the KV cache."""

    def __init__(
        self, make: LayerFactory, heads: HeadSizes, *, qkv_bias: bool, output_bias: bool
    ) -> None:
        super().__init__(make, heads, qkv_bias=qkv_bias, output_bias=output_bias)
        self.q_norm, self.k_norm = make.norm(heads.head_dim), make.norm(heads.head_dim)

    def attend(
        self, qkv: jax.Array, batch: Batch, rope: Rotary, cache: ops.KVCache | None
    ) -> tuple[jax.Array, ops.KVCache | None]:
        tp, eps = batch._execution.tp, self.q_norm.epsilon
        using = batch._execution.using(_FUSED_OP)
        heads, kv_heads = (units.per_device(tp.size) for units in self.attention._units())
        weights = (cast(nnx.Param, norm.scale)[...] for norm in (self.q_norm, self.k_norm))
        shared = batch.positions, rope.table[...], *weights
        if batch._cache_indices_for(cache, ops.KVCache) is None:
            q, k, v = ops.split_qkv_rmsnorm_rope(
                qkv, *shared, num_heads=heads, num_kv_heads=kv_heads, eps=eps, implementation=using
            )
            return self.attention(q, k, v, batch, None)

        choice = choose(_FUSED_OP, using, limit=kernel_limit(rope.head_dim, rope.table.shape[-1]))
        spec = QkvSpec(heads, kv_heads, eps)

        def on_one_device(qkv: jax.Array, cache: ops.KVCache, batch: Any, shared: Any) -> Any:
            slots = batch._cache_indices.slots
            q, cache = split_into_cache((qkv, *shared), slots, cache, spec, choice)
            return attend_to_cache(q, batch, cache, self.attention.spec), cache

        in_axes = HEADS, HEADS, REPLICATED, REPLICATED
        sharded = tp.shard_map(on_one_device, in_axes=in_axes, out_axes=HEADS)
        return sharded(qkv.astype(self.attention.dtype), cache, batch, shared)


class QkNormRotary(Rotary):
    """The table for `QkNormSelfAttention`, whose fused op takes the place of `apply_rope`."""

    def _kernels(self) -> Iterable[Kernel]:
        yield Kernel(_FUSED_OP, kernel_limit(self.head_dim, self.table.shape[-1]))
