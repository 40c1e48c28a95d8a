"""Rotary positions, as a layer with its own table."""

import functools
from collections.abc import Iterable, Mapping
from typing import Any

import jax
from flax import nnx
from jaxtyping import Array, Float

from jax_infer import ops
from jax_infer.layers.base import Kernel, Layer
from jax_infer.layers.batch import Batch, check_batch
from jax_infer.ops.checks import Arguments, flag, integer
from jax_infer.ops.rope.apply_rope import kernel_limit
from jax_infer.ops.rope.split_qkv_into_cache import kernel_limit as fused_limit
from jax_infer.parallel.tensor_parallel import REPLICATED


class RotaryTable(nnx.Variable):
    """A `rope_cache`. It is not a parameter, so that no optimiser touches it."""


class Rotary(Layer):
    """`apply_rope` by a batch's positions. One can serve all of a model's layers.

    Args:
        head_dim: The size of the heads that it will rotate.
        max_positions: The length of its table.
        config: As for `rope_cache`, such as `{"rope_theta": 500_000}` or a whole config.json.
        interleaved: Whether neighbours are paired, rather than the two halves.
        layer_type: As for `rope_cache`.
    """

    def __init__(
        self,
        head_dim: int,
        max_positions: int,
        *,
        config: Mapping[str, Any] | None = None,
        interleaved: bool = False,
        layer_type: str | None = None,
    ) -> None:
        self.head_dim = integer("head_dim", head_dim, low=2)
        self.interleaved = flag("interleaved", interleaved)
        if config is None or isinstance(config, Mapping):
            config = {**(config or {}), "head_dim": head_dim}
        # The table is real even where the weights are only shapes, waiting for a checkpoint.
        with jax.ensure_compile_time_eval():
            self.table = RotaryTable(ops.rope_cache(config, max_positions, layer_type=layer_type))

    def __call__(
        self,
        q: Float[Array, "tokens heads head_dim"],
        k: Float[Array, "tokens kv_heads head_dim"],
        batch: Batch,
    ) -> tuple[Float[Array, "tokens heads head_dim"], Float[Array, "tokens kv_heads head_dim"]]:
        check_batch(batch)
        check = Arguments(tokens=len(batch.positions), head_dim=self.head_dim)
        check.array("q", q, "tokens heads head_dim")
        check.array("k", k, "tokens kv_heads head_dim")
        tp, using = batch._execution.tp, batch._execution.using("apply_rope")
        rotate = functools.partial(
            ops.apply_rope, interleaved=self.interleaved, implementation=using
        )
        axes = tuple(REPLICATED if x.shape[1] % tp.size else 1 for x in (q, k))
        return tp.shard_map(rotate, in_axes=(*axes, REPLICATED, REPLICATED), out_axes=axes)(
            q, k, batch.positions, self.table[...]
        )

    def _kernels(self, has_fp8_cache: bool) -> Iterable[Kernel]:
        sizes = self.head_dim, self.table.shape[-1]
        yield Kernel("apply_rope", kernel_limit(*sizes))
        yield Kernel("split_qkv_into_cache", fused_limit(*sizes))
