"""The Mamba2 layer: a short convolution and a scan, between two projections."""

import math
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from jax_infer import ops
from jax_infer.models.batch import Batch
from jax_infer.models.config import ModelConfig
from jax_infer.models.layers import linear_options
from jax_infer.models.mamba_config import MambaConfig

_RANDOM_STEPS = 0.001, 0.1  # the range that a new layer's steps are drawn from


class MambaStates(NamedTuple):
    """All that one layer remembers of the sequence in each slot."""

    conv: Float[Array, "slots memory channels"]
    scan: Float[Array, "slots heads head_dim state_size"]

    @classmethod
    def create(cls, sizes: MambaConfig, slots: int, dtype: DTypeLike) -> Self:
        return cls(
            jnp.zeros((slots, sizes.conv_width - 1, sizes.conv_channels), dtype),
            jnp.zeros((slots, sizes.num_heads, sizes.head_dim, sizes.state_size), dtype),
        )


class Mamba(nnx.Module):
    def __init__(
        self, config: ModelConfig, sizes: MambaConfig, dtype: jnp.dtype, rngs: nnx.Rngs
    ) -> None:
        self.sizes = sizes
        inner, channels, heads = sizes.inner_size, sizes.conv_channels, sizes.num_heads
        options = linear_options(config, sizes.projection_bias, dtype, rngs)
        self.in_proj = nnx.Linear(config.hidden_size, inner + channels + heads, **options)
        self.out_proj = nnx.Linear(inner, config.hidden_size, **options)
        # This only holds the weights: it would convolve across the ends of sequences.
        self.conv1d = nnx.Conv(
            channels,
            channels,
            sizes.conv_width,
            feature_group_count=channels,
            use_bias=sizes.conv_bias,
            param_dtype=dtype,
            rngs=rngs,
        )
        # Each group of heads is normalised alone, as in the code that these models train with.
        self.norm = nnx.RMSNorm(
            inner,
            epsilon=config.rms_norm_eps,
            feature_axes=(-2, -1),
            dtype=jnp.float32,
            param_dtype=dtype,
            rngs=rngs,
        )
        # These stay float32 in any model, since an error in a decay compounds with each token.
        low, high = map(math.log, _RANDOM_STEPS)
        steps = jnp.exp(jax.random.uniform(rngs.params(), (heads,), jnp.float32, low, high))
        self.dt_bias = nnx.Param(jnp.log(jnp.expm1(steps)))
        self.A_log = nnx.Param(jnp.log(jnp.arange(1, heads + 1, dtype=jnp.float32)))
        self.D = nnx.Param(jnp.ones(heads, jnp.float32))

    def __call__(
        self, hidden: Float[Array, "tokens hidden"], batch: Batch, states: MambaStates
    ) -> tuple[Float[Array, "tokens hidden"], MambaStates]:
        sizes, tokens = self.sizes, len(hidden)
        widths = sizes.inner_size, sizes.conv_channels, sizes.num_heads
        gate, xbc, dt = lax.split(self.in_proj(hidden), widths, axis=1)
        xbc, conv_states = ops.causal_conv(
            xbc,
            self.conv1d.kernel[:, 0],
            states.conv,
            batch.query_lens,
            bias=None if self.conv1d.bias is None else self.conv1d.bias[...],
            silu=True,
            slots=batch.state_slots,
            resume=batch.resumes,
        )
        shared = sizes.num_groups * sizes.state_size
        x, b, c = lax.split(xbc, (sizes.inner_size, shared, shared), axis=1)
        y, scan_states = ops.mamba2_scan(
            x.reshape(tokens, sizes.num_heads, -1),
            jnp.clip(nnx.softplus(dt.astype(jnp.float32) + self.dt_bias[None]), *sizes.dt_limits),
            -jnp.exp(self.A_log[...]),
            b.reshape(tokens, sizes.num_groups, -1),
            c.reshape(tokens, sizes.num_groups, -1),
            states.scan,
            batch.query_lens,
            d=self.D[...],
            slots=batch.state_slots,
            resume=batch.resumes,
            implementation=batch.implementations["mamba2_scan"],
        )
        gated = y.reshape(gate.shape).astype(jnp.float32) * nnx.silu(gate.astype(jnp.float32))
        y = self.norm(gated.reshape(tokens, sizes.num_groups, -1))
        y = y.reshape(gate.shape).astype(hidden.dtype)
        return self.out_proj(y), MambaStates(conv_states, scan_states)
