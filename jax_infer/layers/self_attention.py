"""The attention block of the built-in models: projections around `Rotary` and `Attention`."""

from collections.abc import Iterable
from typing import Any, cast

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from jax_infer import ops
from jax_infer.layers.attention import Attention, attend_to_cache
from jax_infer.layers.batch import Batch
from jax_infer.layers.rotary import Rotary
from jax_infer.models.attention_config import AttentionConfig
from jax_infer.models.config import ModelConfig
from jax_infer.models.interface import Kernel, Layer, ShardedAxes
from jax_infer.models.layers import Projections, apart, linear_options, rms_norm
from jax_infer.ops.implementation import choose
from jax_infer.ops.rope.split_qkv_rmsnorm_rope import QkvSpec, kernel_limit, split_into_cache
from jax_infer.parallel.tensor_parallel import ShardedAxis

FUSED = "split_qkv_rmsnorm_rope"


class SelfAttention(Layer):
    def __init__(
        self, config: ModelConfig, sizes: AttentionConfig, dtype: jnp.dtype, rngs: nnx.Rngs
    ) -> None:
        self.attention = Attention(
            sizes.num_heads, sizes.head_dim, num_kv_heads=sizes.num_kv_heads, dtype=dtype
        )
        q, kv = self.attention._units()
        options = linear_options(config, sizes.qkv_bias, dtype, rngs)
        parts = {"q_proj": q, "k_proj": kv, "v_proj": kv}
        self.qkv_proj = Projections(config.hidden_size, parts, **options)
        self.cut = self.qkv_proj.cut
        options = linear_options(config, sizes.output_bias, dtype, rngs)
        self.o_proj = nnx.Linear(q.number * q.width, config.hidden_size, **options)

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
        parts = apart(qkv, self.cut, batch._execution.tp)
        q, k, v = (part.reshape(len(qkv), -1, rope.head_dim) for part in parts)
        return self.attention(*rope(q, k, batch), v, batch, cache)

    def _sharded_axes(self) -> ShardedAxes:
        return {
            "qkv_proj": {"kernel": self.cut, "bias": self.cut},
            "o_proj": {"kernel": ShardedAxis(-2, self.cut.runs[:1])},
        }


class NormedSelfAttention(SelfAttention):
    """Each head of q and k is normalised before it is rotated."""

    def __init__(
        self, config: ModelConfig, sizes: AttentionConfig, dtype: jnp.dtype, rngs: nnx.Rngs
    ) -> None:
        super().__init__(config, sizes, dtype, rngs)
        self.q_norm = rms_norm(config, dtype, rngs, sizes.head_dim)
        self.k_norm = rms_norm(config, dtype, rngs, sizes.head_dim)

    def attend(
        self, qkv: jax.Array, batch: Batch, rope: Rotary, cache: ops.KVCache | None
    ) -> tuple[jax.Array, ops.KVCache | None]:
        tp, using, eps = batch._execution.tp, batch._execution.using(FUSED), self.q_norm.epsilon
        heads, kv_heads = (units.on_each(tp.size) for units in self.attention._units())
        weights = (cast(nnx.Param, norm.scale)[...] for norm in (self.q_norm, self.k_norm))
        shared = batch.positions, rope.table[...], *weights
        if batch._cache_indices_for(cache, ops.KVCache) is None:
            q, k, v = ops.split_qkv_rmsnorm_rope(
                qkv, *shared, num_heads=heads, num_kv_heads=kv_heads, eps=eps, implementation=using
            )
            return self.attention(q, k, v, batch, None)

        choice = choose(FUSED, using, limit=kernel_limit(rope.head_dim, rope.table.shape[-1]))
        spec = QkvSpec(heads, kv_heads, eps)

        def on_one_device(qkv: jax.Array, cache: ops.KVCache, batch: Any, shared: Any) -> Any:
            q, cache = split_into_cache(
                (qkv, *shared), batch._cache_indices.slots, cache, spec, choice
            )
            return attend_to_cache(q, batch, cache, self.attention.scale), cache

        on_each = tp.shard_map(on_one_device, (1, 1, None, None), 1)
        return on_each(qkv.astype(self.attention.dtype), cache, batch, shared)


class FusedRotary(Rotary):
    """One whose table only `NormedSelfAttention` reads."""

    def _kernels(self) -> Iterable[Kernel]:
        yield Kernel(FUSED, kernel_limit(self.head_dim, self.table.shape[-1]))
