"""The Gated DeltaNet layer: a short convolution and the delta rule, between two projections."""

import functools
from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jax.typing import DTypeLike

from jax_infer import ops
from jax_infer.layers.base import Kernel
from jax_infer.layers.batch import Batch
from jax_infer.layers.linear import Linear
from jax_infer.layers.recurrent.mixer import (
    MAX_CONV_WIDTH,
    RecurrentMixer,
    RecurrentStates,
    StateUpdates,
    before_the_scan,
    convolve,
    sequences_of,
)
from jax_infer.ops.checks import POSITIVE, float_dtype, integer, refuse
from jax_infer.ops.recurrent import causal_conv as conv
from jax_infer.ops.recurrent.gated_delta_rule import kernel_limit
from jax_infer.parallel.layout import ShardedAxes
from jax_infer.parallel.tensor_parallel import ShardedAxis, Units

_STORED_AS = "in_proj_z", *["in_proj_qkv"] * 3, "in_proj_b", "in_proj_a"
_L2_EPS = 1e-6


class _Sizes(NamedTuple):
    num_heads: int
    num_key_heads: int
    key_dim: int
    value_dim: int
    conv_width: int

    @property
    def projected(self) -> ShardedAxis:
        """The output's gate, q, k and v, and what becomes beta and g."""
        heads = Units("delta net heads", self.num_heads)
        values = heads._replace(width=self.value_dim)
        keys = Units("delta net key heads", self.num_key_heads, self.key_dim, "repeat")
        return ShardedAxis(-1, (values, keys, keys, values, heads, heads))

    @property
    def convolved(self) -> ShardedAxis:
        return ShardedAxis(-1, self.projected.parts[1:4])

    @property
    def state_shape(self) -> tuple[int, int, int]:
        return self.num_heads, self.value_dim, self.key_dim


class DeltaStates(RecurrentStates):
    @staticmethod
    def run_scan(
        scan: jax.Array, updates: StateUpdates, batch: Batch, **sequences: Any
    ) -> jax.Array:
        (_, heads, value_dim, key_dim), (_, qkv, beta, g) = scan.shape, updates
        q, k = jnp.split(qkv[:, : -heads * value_dim].reshape(len(g), -1, key_dim), 2, axis=1)
        v = qkv[:, -heads * value_dim :].reshape(len(g), heads, value_dim)
        using = batch._execution.using("gated_delta_rule")
        return ops.gated_delta_rule(q, k, v, g, beta, scan, **sequences, implementation=using)[1]


class GatedDeltaNet(RecurrentMixer):
    """Qwen3.5's linear attention with random weights, without the norm and the residual around it.

    Its parameters are `in_proj`, `conv1d`, `dt_bias`, `A_log`, `norm` and `out_proj`. `num_heads`
    counts those of the values, and `eps` is the gated norm's.
    """

    _states_class = DeltaStates

    def __init__(
        self,
        hidden_size: int,
        num_heads: int,
        key_dim: int,
        value_dim: int,
        *,
        rngs: nnx.Rngs,
        num_key_heads: int | None = None,
        conv_width: int = 4,
        eps: float = 1e-6,
        dtype: DTypeLike = jnp.float32,
        kernel_init: nnx.Initializer | None = None,
    ) -> None:
        key_heads = num_heads if num_key_heads is None else num_key_heads
        self.sizes = sizes = _Sizes(
            num_heads=integer("num_heads", num_heads, low=1),
            num_key_heads=integer("num_key_heads", key_heads, low=1),
            key_dim=integer("key_dim", key_dim, low=1),
            value_dim=integer("value_dim", value_dim, low=1),
            conv_width=integer("conv_width", conv_width, low=1, high=MAX_CONV_WIDTH),
        )
        if num_heads % key_heads:
            raise refuse("num_key_heads", f"a divisor of the {num_heads} heads", key_heads)
        self.hidden_size = hidden = integer("hidden_size", hidden_size, low=1)
        dtype = float_dtype("dtype", dtype)
        own: dict[str, Any] = {"param_dtype": dtype, "rngs": rngs}
        init = kernel_init or nnx.initializers.lecun_normal()
        linear: dict[str, Any] = dict(own, use_bias=False, kernel_init=init, dtype=dtype)
        self.in_proj = Linear(hidden, sizes.projected.parts, stored_as=_STORED_AS, **linear)
        self.out_proj = Linear(sizes.projected.parts[0], hidden, **linear)
        channels = sizes.convolved.length
        # Used only for its weights. Calling it would convolve across sequence boundaries.
        self.conv1d = nnx.Conv(
            channels, channels, conv_width, feature_group_count=channels, use_bias=False, **own
        )
        # The rest stay float32 in any model: the norm as checkpoints store it, and the others since
        # an error in a decay compounds with each token.
        self.norm = nnx.RMSNorm(value_dim, epsilon=POSITIVE.scalar("eps", eps), rngs=rngs)
        self.dt_bias = nnx.Param(jnp.ones(num_heads, jnp.float32))
        rates = jax.random.uniform(rngs.params(), (num_heads,), jnp.float32, 0.01, 16)
        self.A_log = nnx.Param(jnp.log(rates))

    def _between_projections(self, projected: jax.Array, batch: Batch, cache: Any) -> Any:
        mix, vectors = functools.partial(_mix, self.sizes), (self.dt_bias[...], self.A_log[...])
        out, cache = self._run(mix, projected, vectors, batch, cache)
        y, gate = (part.reshape(len(projected), self.sizes.num_heads, -1) for part in out)
        return self.norm(y) * nnx.silu(gate.astype(jnp.float32)), cache

    def _kernels(self, has_fp8_cache: bool) -> Iterable[Kernel]:
        sizes = self.sizes
        widths = sizes.projected.widths(1)
        yield Kernel("causal_conv", conv.kernel_limit(1, sizes.conv_width, *widths))
        yield Kernel("gated_delta_rule", kernel_limit(sizes.value_dim, sizes.key_dim))

    def _sharded_axes(self) -> ShardedAxes:
        heads = ShardedAxis(-1, self.sizes.projected.parts[-1:])
        return {"conv1d": {"kernel": self.sizes.convolved}, "dt_bias": heads, "A_log": heads}


def _mix(
    sizes: _Sizes,
    projected: jax.Array,
    taps: jax.Array,
    vectors: tuple[Any, ...],
    batch: Batch,
    states: DeltaStates,
) -> tuple[Any, DeltaStates, StateUpdates]:
    """Gives the output and its gate apart, since the norm has to come between the two."""
    (dt_bias, a_log), tokens = vectors, len(projected)
    inner, *convolved, heads, _ = widths = sizes.projected.widths(batch._execution.tp.size)
    gate, conv_inputs, beta, dt = lax.split(projected, (inner, sum(convolved), heads, heads), 1)
    (q, k, v), conv_states = convolve(projected, widths, taps, None, batch, states.conv)
    q, k = (_of_unit_length(part.reshape(tokens, -1, sizes.key_dim)) for part in (q, k))
    q, k = (q * sizes.key_dim**-0.5).astype(v.dtype), k.astype(v.dtype)
    beta = nnx.sigmoid(beta.astype(jnp.float32))
    g = -jnp.exp(a_log)[None] * nnx.softplus(dt.astype(jnp.float32) + dt_bias[None])
    g, conv_states = before_the_scan(g, conv_states, batch)
    y, scan_states = ops.gated_delta_rule(
        q,
        k,
        v.reshape(tokens, heads, -1),
        g,
        beta,
        states.scan,
        implementation=batch._execution.using("gated_delta_rule"),
        **sequences_of(batch),
    )
    qkv = jnp.concatenate([part.reshape(tokens, -1).astype(jnp.float32) for part in (q, k, v)], 1)
    updates = StateUpdates(conv_inputs.astype(jnp.float32), qkv, beta, g)
    return (y.reshape(tokens, -1), gate), DeltaStates(conv_states, scan_states), updates


def _of_unit_length(x: jax.Array) -> jax.Array:
    x = x.astype(jnp.float32)
    return x * lax.rsqrt((x * x).sum(axis=-1, keepdims=True) + _L2_EPS)
