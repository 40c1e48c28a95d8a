"""The Mamba2 layer: a short convolution and a scan, between two projections."""

import functools
import math
from collections.abc import Iterable, Mapping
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
from jax_infer.ops.checks import (
    NOT_NEGATIVE,
    POSITIVE,
    flag,
    float_dtype,
    integer,
    refuse,
)
from jax_infer.ops.recurrent import causal_conv as conv
from jax_infer.ops.recurrent.mamba2_scan import kernel_limit
from jax_infer.parallel.layout import ShardedAxes
from jax_infer.parallel.tensor_parallel import ShardedAxis, Units

_INITIAL_DT = 0.001, 0.1  # the range that a new layer's step sizes are drawn from


class _Sizes(NamedTuple):
    num_heads: int
    head_dim: int
    state_size: int
    num_groups: int
    conv_width: int
    dt_limits: tuple[float, float]

    @property
    def projected(self) -> ShardedAxis:
        """The gate, x, b, c and dt."""
        heads = Units("Mamba heads", self.num_heads)
        inner = heads._replace(width=self.head_dim)
        groups = Units("Mamba groups", self.num_groups, self.state_size, "repeat")
        return ShardedAxis(-1, (inner, inner, groups, groups, heads))

    @property
    def convolved(self) -> ShardedAxis:
        return ShardedAxis(-1, self.projected.parts[1:4])

    @property
    def state_shape(self) -> tuple[int, int, int]:
        return self.num_heads, self.head_dim, self.state_size


class MambaStates(RecurrentStates):
    @staticmethod
    def run_scan(
        scan: jax.Array, updates: StateUpdates, batch: Batch, **sequences: Any
    ) -> jax.Array:
        (_, heads, head_dim, state_size), (_, outputs, dt, a) = scan.shape, updates
        x = outputs[:, : heads * head_dim].reshape(len(dt), heads, head_dim)
        b, c = jnp.split(outputs[:, heads * head_dim :].reshape(len(dt), -1, state_size), 2, axis=1)
        using = batch._execution.using("mamba2_scan")
        return ops.mamba2_scan(x, dt, a[0], b, c, scan, **sequences, implementation=using)[1]


class Mamba2Mixer(RecurrentMixer):
    """A Mamba2 layer with random weights, without the norm and the residual around it.

    Its parameters are named as in Hugging Face checkpoints: `in_proj`, `conv1d`, `dt_bias`,
    `A_log`, `D`, `norm` and `out_proj`. `dt_limits` bounds the step, and `eps` is the gated norm's.
    """

    _states_class = MambaStates

    def __init__(
        self,
        hidden_size: int,
        num_heads: int,
        head_dim: int,
        state_size: int,
        *,
        rngs: nnx.Rngs,
        num_groups: int = 1,
        conv_width: int = 4,
        conv_bias: bool = True,
        projection_bias: bool = False,
        dt_limits: tuple[float, float] = (0, math.inf),
        eps: float = 1e-5,
        dtype: DTypeLike = jnp.float32,
        kernel_init: nnx.Initializer | None = None,
    ) -> None:
        self.sizes = sizes = _Sizes(
            num_heads=integer("num_heads", num_heads, low=1),
            head_dim=integer("head_dim", head_dim, low=1),
            state_size=integer("state_size", state_size, low=1),
            num_groups=integer("num_groups", num_groups, low=1),
            conv_width=integer("conv_width", conv_width, low=1, high=MAX_CONV_WIDTH),
            dt_limits=checked_dt_limits("dt_limits", dt_limits),
        )
        if num_heads % num_groups:
            raise refuse("num_groups", f"a divisor of the {num_heads} heads", num_groups)
        conv_bias, bias = flag("conv_bias", conv_bias), flag("projection_bias", projection_bias)
        self.hidden_size = hidden = integer("hidden_size", hidden_size, low=1)
        dtype = float_dtype("dtype", dtype)
        own: dict[str, Any] = {"param_dtype": dtype, "rngs": rngs}
        init = kernel_init or nnx.initializers.lecun_normal()
        linear: dict[str, Any] = dict(own, use_bias=bias, kernel_init=init, dtype=dtype)
        self.in_proj = Linear(hidden, sizes.projected.parts, **linear)
        self.out_proj = Linear(sizes.projected.parts[0], hidden, **linear)
        channels = sizes.convolved.length
        # Used only for its weights. Calling it would convolve across sequence boundaries.
        self.conv1d = nnx.Conv(
            channels, channels, conv_width, feature_group_count=channels, use_bias=conv_bias, **own
        )
        # Each group of heads is normalised alone, as in the code that these models train with.
        eps = POSITIVE.scalar("eps", eps)
        self.norm = nnx.RMSNorm(
            num_heads * head_dim,
            epsilon=eps,
            reduction_axes=(2, 3),
            feature_axes=(1, 2, 3),
            dtype=jnp.float32,
            **own,
        )
        # These stay float32 in any model, since an error in a decay compounds with each token.
        low, high = map(math.log, _INITIAL_DT)
        steps = jnp.exp(jax.random.uniform(rngs.params(), (num_heads,), jnp.float32, low, high))
        self.dt_bias = nnx.Param(jnp.log(jnp.expm1(steps)))
        self.A_log = nnx.Param(jnp.log(jnp.arange(1, num_heads + 1, dtype=jnp.float32)))
        self.D = nnx.Param(jnp.ones(num_heads, jnp.float32))

    def _between_projections(self, projected: jax.Array, batch: Batch, cache: Any) -> Any:
        sizes, bias = self.sizes, None if self.conv1d.bias is None else self.conv1d.bias[...]
        vectors = bias, self.dt_bias[...], self.A_log[...], self.D[...]
        gated, cache = self._run(functools.partial(_mix, sizes), projected, vectors, batch, cache)
        return self.norm(gated.reshape(len(gated), sizes.num_groups, -1, sizes.head_dim)), cache

    def _kernels(self, has_fp8_cache: bool) -> Iterable[Kernel]:
        widths = self.sizes.projected.widths(1)
        yield Kernel("causal_conv", conv.kernel_limit(1, self.sizes.conv_width, *widths))
        yield Kernel("mamba2_scan", kernel_limit(self.sizes.head_dim, self.sizes.state_size))

    def _sharded_axes(self) -> ShardedAxes:
        (inner, *_, heads), convolved = self.sizes.projected.parts, self.sizes.convolved
        return {
            "conv1d": {"kernel": convolved, "bias": convolved},
            "norm": {"scale": ShardedAxis(-1, (inner,))},
            **dict.fromkeys(("dt_bias", "A_log", "D"), ShardedAxis(-1, (heads,))),
        }


def checked_dt_limits(name: str, pair: Any) -> tuple[float, float]:
    if not isinstance(pair, list | tuple) or len(pair) != 2:
        raise refuse(name, "a lowest and a highest step", pair)
    low, high = pair
    # JSON has no infinity, so each tool that writes one has a spelling of its own.
    high = high.get("__float__", high) if isinstance(high, Mapping) else high
    unbounded = high in (None, "Infinity", "inf") or (isinstance(high, float) and high > 1e38)
    low = NOT_NEGATIVE.scalar(f"the low end of {name}", low)
    high = math.inf if unbounded else POSITIVE.scalar(f"the high end of {name}", high)
    if high < low:
        raise refuse(name, "a lowest and a highest step", pair)
    return low, high


def _mix(
    sizes: _Sizes,
    projected: jax.Array,
    taps: jax.Array,
    vectors: tuple[Any, ...],
    batch: Batch,
    states: MambaStates,
) -> tuple[jax.Array, MambaStates, StateUpdates]:
    (conv_bias, dt_bias, a_log, d), tokens = vectors, len(projected)
    widths = sizes.projected.widths(batch._execution.tp.size)
    inner, *convolved, heads = widths
    gate, conv_inputs, dt = lax.split(projected, (inner, sum(convolved), heads), axis=1)
    (x, b, c), conv_states = convolve(projected, widths, taps, conv_bias, batch, states.conv)
    dt = jnp.clip(nnx.softplus(dt.astype(jnp.float32) + dt_bias[None]), *sizes.dt_limits)
    dt, conv_states = before_the_scan(dt, conv_states, batch)
    y, scan_states = ops.mamba2_scan(
        x.reshape(tokens, heads, -1),
        dt,
        a := -jnp.exp(a_log),
        b.reshape(tokens, -1, sizes.state_size),
        c.reshape(tokens, -1, sizes.state_size),
        states.scan,
        d=d,
        implementation=batch._execution.using("mamba2_scan"),
        **sequences_of(batch),
    )
    gated = y.reshape(gate.shape).astype(jnp.float32) * nnx.silu(gate.astype(jnp.float32))
    parts = conv_inputs, jnp.concatenate([x, b, c], axis=1), dt, jnp.broadcast_to(a, dt.shape)
    updates = StateUpdates(*(part.astype(jnp.float32) for part in parts))
    return gated, MambaStates(conv_states, scan_states), updates
