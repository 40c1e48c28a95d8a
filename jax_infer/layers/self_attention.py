"""The attention block of the built-in models: projections around `Rotary` and `Attention`."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from jax_infer import ops
from jax_infer.layers.attention import Attention, attend_from_qkv, can_fuse, sinks_keyword
from jax_infer.layers.base import CacheSize, Kernel, Layer
from jax_infer.layers.batch import Batch
from jax_infer.layers.factory import LayerFactory
from jax_infer.layers.linear import split_fused
from jax_infer.layers.norms import whole_scale
from jax_infer.layers.projection import Module, is_plain_norm, project
from jax_infer.layers.rotary import Rotary
from jax_infer.ops.rope.split_qkv_rmsnorm_rope import kernel_limit
from jax_infer.parallel.layout import ShardedAxes
from jax_infer.parallel.tensor_parallel import ShardedAxis, Units


class HeadSizes(NamedTuple):
    num_heads: int
    num_kv_heads: int
    head_dim: int


class SelfAttention(Layer):
    """q, k and v come from one product. `options` are `Attention`'s."""

    _fused_projections = ("qkv_proj",)

    def __init__(
        self,
        make: LayerFactory,
        heads: HeadSizes,
        *,
        qkv_bias: bool,
        output_bias: bool,
        has_sinks: bool = False,
        **options: Any,
    ) -> None:
        self.attention = Attention(
            heads.num_heads,
            heads.head_dim,
            num_kv_heads=heads.num_kv_heads,
            dtype=make.dtype,
            **options,
        )
        q, kv = self.attention._units()
        self.qkv_proj = make.column_parallel(self._projections(q, kv), bias=qkv_bias)
        self.o_proj = make.row_parallel(q, bias=output_bias)
        self.qkv_axis = self.qkv_proj.sharded_axis
        self.sinks = nnx.Param(jnp.zeros(heads.num_heads, make.dtype)) if has_sinks else None

    def create_cache(self, size: CacheSize) -> ops.KVCache:
        return self.attention.create_cache(size)

    def __call__(
        self,
        x: Float[Array, "tokens hidden"],
        batch: Batch,
        rope: Any,
        cache: ops.KVCache | None,
        *,
        norm: Module | None = None,
        residual: Float[Array, "tokens hidden"] | None = None,
    ) -> tuple[Float[Array, "tokens hidden"], ops.KVCache | None]:
        """`rope` is a `Rotary`, or None for a model without positions."""
        qkv = project(self.qkv_proj, x, batch, norm=norm)
        norms, sinks = self._fused_norms(qkv), None if self.sinks is None else self.sinks[...]
        if norms is not None and can_fuse(self.attention, rope, batch, cache):
            out, cache = attend_from_qkv(self.attention, qkv, batch, rope, cache, sinks, **norms)
        else:
            q, k, v = self._split(qkv, batch) if rope is None else self._rotated(qkv, batch, rope)
            out, cache = self.attention(q, k, v, batch, cache, **sinks_keyword(sinks))
        return project(self.o_proj, out.reshape(len(x), -1), batch, residual=residual), cache

    def _projections(self, q: Units, kv: Units) -> dict[str, Units]:
        """What the first product gives, by the names of a checkpoint's tensors."""
        return {"q_proj": q, "k_proj": kv, "v_proj": kv}

    def _rotated(
        self, qkv: jax.Array, batch: Batch, rope: Rotary
    ) -> tuple[jax.Array, jax.Array, jax.Array]:
        """q, k and v, ready for attention."""
        q, k, v = self._split(qkv, batch)
        return *rope(q, k, batch), v

    def _split(self, qkv: jax.Array, batch: Batch) -> list[jax.Array]:
        parts = split_fused(qkv, self.qkv_axis, batch._execution.tp)
        return [part.reshape(len(qkv), -1, self.attention.head_dim) for part in parts]

    def _fused_norms(self, qkv: jax.Array) -> dict[str, Any] | None:
        """The keywords for the fused ops' norm of q and k, or None if they cannot do it."""
        return {}

    def _sharded_axes(self) -> ShardedAxes:
        return {"sinks": ShardedAxis(-1, (Units("heads", self.attention.num_heads),))}


class QkNormSelfAttention(SelfAttention):
    """Each head of q and k is normalised before RoPE."""

    def __init__(self, make: LayerFactory, heads: HeadSizes, **options: Any) -> None:
        super().__init__(make, heads, **options)
        self.q_norm, self.k_norm = make.norm(heads.head_dim), make.norm(heads.head_dim)

    def _rotated(
        self, qkv: jax.Array, batch: Batch, rope: Rotary
    ) -> tuple[jax.Array, jax.Array, jax.Array]:
        norms = self._fused_norms(qkv)
        if norms is None or type(rope) is not Rotary or batch._execution.tp.mesh is not None:
            q, k, v = self._split(qkv, batch)
            return *rope(self.q_norm(q), self.k_norm(k), batch), v
        heads = {"num_heads": self.attention.num_heads, "num_kv_heads": self.attention.num_kv_heads}
        options: dict[str, Any] = heads | norms
        options["implementation"] = batch._execution.using("split_qkv_rmsnorm_rope")
        return ops.split_qkv_rmsnorm_rope(qkv, batch.positions, rope.table[...], **options)

    def _fused_norms(self, qkv: jax.Array) -> dict[str, Any] | None:
        norms = self.q_norm, self.k_norm
        are_plain = all(is_plain_norm(norm, qkv) for norm in norms)
        if not are_plain or self.q_norm.epsilon != self.k_norm.epsilon:
            return None
        q, k = map(whole_scale, norms)
        return {"q_weight": q, "k_weight": k, "eps": self.q_norm.epsilon}

    def _kernels(self, has_fp8_cache: bool) -> Iterable[Kernel]:
        head_dim = self.attention.head_dim
        yield Kernel("split_qkv_rmsnorm_rope", kernel_limit(head_dim, head_dim))
