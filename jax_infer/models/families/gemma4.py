"""Gemma 4's text models, dense and with experts."""

from typing import Annotated, Any, ClassVar

import jax
import jax.numpy as jnp
from flax import nnx

from jax_infer.layers.base import Buffer, CacheSize
from jax_infer.layers.batch import Batch, check_batch
from jax_infer.layers.experts import route
from jax_infer.layers.factory import LayerFactory
from jax_infer.layers.mlp import checked_top_k
from jax_infer.layers.norms import rms_norm
from jax_infer.layers.projection import Module, project
from jax_infer.layers.rotary import Rotary
from jax_infer.layers.self_attention import HeadSizes, SelfAttention
from jax_infer.models.config import FULL, SLIDING, Count, Flag, Size, checked_by
from jax_infer.models.families.gemma3 import GELU, Gemma, GemmaConfig, GemmaLayer
from jax_infer.ops.checks import integer, refuse
from jax_infer.parallel.layout import ShardedAxes
from jax_infer.parallel.tensor_parallel import Units

_ROPES = {
    SLIDING: {"rope_theta": 1e4},
    FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
}
_HEAD_SIZES = {"head_dim": "head_dim", "num_key_value_heads": "num_kv_heads"}


def _by_layer(name: str, given: Any) -> dict[int, dict[str, int]]:
    """How transformers 5 saves the layers whose heads differ, as changes to `HeadSizes`."""
    try:
        return {
            int(index): {_HEAD_SIZES[key]: integer(key, size, low=1) for key, size in own.items()}
            for index, own in given.items()
        }
    except (AttributeError, KeyError, ValueError):
        raise refuse(name, f"the {' and '.join(_HEAD_SIZES)} of some layers", given) from None


class Gemma4Config(GemmaConfig, frozen=True):
    MODEL_TYPE, ARCHITECTURE = "gemma4_text", "Gemma4ForCausalLM"

    vocab_size: Size = 262_144
    sliding_window: Size | None = 512
    global_head_dim: Size = 512
    num_global_key_value_heads: Size | None = None
    per_layer_config: Annotated[Any, checked_by(_by_layer)] | None = None
    attention_k_eq_v: Flag = False
    num_kv_shared_layers: Count = 0
    use_double_wide_mlp: Flag = False
    hidden_size_per_layer_input: Count = 256
    vocab_size_per_layer_input: Size = 262_144
    enable_moe_block: Flag = False
    num_experts: Size | None = None
    top_k_experts: Size | None = None
    moe_intermediate_size: Size | None = None

    @property
    def mapping(self) -> dict[str, Any]:
        return {"rope_parameters": _ROPES} | super().mapping

    def layer_type(self, index: int) -> str:
        """As in transformers, the last layer never slides."""
        return FULL if index == self.num_hidden_layers - 1 else super().layer_type(index)

    def heads_of(self, index: int) -> HeadSizes:
        if self.per_layer_config is not None:
            return self.heads._replace(**self.per_layer_config.get(index, {}))
        if self.layer_type(index) == SLIDING:
            return self.heads
        kv_heads = self.num_global_key_value_heads if self.attention_k_eq_v else None
        heads = self.heads._replace(head_dim=self.global_head_dim)
        return heads._replace(num_kv_heads=kv_heads or heads.num_kv_heads)

    def shares_kv(self, index: int) -> bool:
        return index >= self.num_hidden_layers - self.num_kv_shared_layers

    def _check_layers(self) -> None:
        super()._check_layers()
        layers = range(self.num_hidden_layers)
        if self.head_dims.keys() - {self.layer_type(i) for i in layers if not self.shares_kv(i)}:
            expected = "few enough to leave a layer of each type with keys and values"
            raise refuse("num_kv_shared_layers", expected, self.num_kv_shared_layers)
        if self.hidden_size_per_layer_input and self.vocab_size_per_layer_input != self.vocab_size:
            raise refuse(
                "vocab_size_per_layer_input", "vocab_size", self.vocab_size_per_layer_input
            )
        if self.enable_moe_block:
            for key in ("num_experts", "top_k_experts", "moe_intermediate_size"):
                integer(key, getattr(self, key), low=1)


class Gemma4Attention(SelfAttention):
    """The values are normalised too, and may be the keys before their norm.

    A layer may instead share the keys and values of the last of its type that has its own.
    """

    def __init__(self, make: LayerFactory, config: Gemma4Config, index: int) -> None:
        self.layer_type, self.shares_kv = config.layer_type(index), config.shares_kv(index)
        self.has_v_proj = not (config.attention_k_eq_v and self.layer_type == FULL)
        heads, bias, window = config.heads_of(index), config.attention_bias, config.window(index)
        super().__init__(
            make, heads, qkv_bias=bias, output_bias=bias, scale=1, sliding_window=window
        )
        self.q_norm = make.norm(heads.head_dim)
        self.k_norm = None if self.shares_kv else make.norm(heads.head_dim)

    def create_cache(self, size: CacheSize) -> Any:
        return None if self.shares_kv else super().create_cache(size)

    def __call__(  # type: ignore[override]
        self, x: jax.Array, batch: Batch, rope: Rotary, cache: Any, *, norm: Module, last_kv: Any
    ) -> tuple[jax.Array, Any]:
        """`last_kv` has the latest keys, values and cache by the type of layer, and is updated."""
        q, *own = self._split(project(self.qkv_proj, x, batch, norm=norm), batch)
        if self.k_norm is None:
            k, v, shared = last_kv[self.layer_type]
            q, _ = rope(self.q_norm(q), k, batch)
            out, _ = self.attention(q, k, v, batch, shared, is_cached=True)
        else:
            q, k = rope(self.q_norm(q), self.k_norm(own[0]), batch)
            out, cache = self.attention(
                q, k, v := rms_norm(own[-1], self.k_norm.epsilon), batch, cache
            )
            last_kv[self.layer_type] = k, v, cache
        return project(self.o_proj, out.reshape(len(x), -1), batch), cache

    def _projections(self, q: Units, kv: Units) -> dict[str, Units]:
        own = () if self.shares_kv else ("k_proj", "v_proj") if self.has_v_proj else ("k_proj",)
        return {"q_proj": q} | dict.fromkeys(own, kv)


class Gemma4Router(nnx.Module):
    def __init__(self, make: LayerFactory, num_experts: int, top_k: int) -> None:
        self.proj, self.top_k, self.eps = (
            make.router(num_experts),
            checked_top_k(top_k, num_experts),
            make.norm_eps,
        )
        self.scale = nnx.Param(jnp.ones(make.hidden_size, make.dtype))
        self.per_expert_scale = nnx.Param(jnp.ones(num_experts, make.dtype))

    def __call__(self, x: jax.Array, batch: Batch) -> tuple[jax.Array, jax.Array]:
        x = rms_norm(x, self.eps) * self.scale[None] * x.shape[1] ** -0.5
        weights, ids = route(self.proj(x), self.top_k, batch)
        return weights * self.per_expert_scale[ids].astype(jnp.float32), ids


class Gemma4Layer(GemmaLayer):
    """It may have experts beside its MLP, and an embedding of its own for each token."""

    def __init__(self, make: LayerFactory, config: Any, index: int) -> None:
        is_wide = config.use_double_wide_mlp and config.shares_kv(index)
        attention, width = Gemma4Attention(make, config, index), config.intermediate_size
        super().__init__(make, config.layer_type(index), attention, 2 * width if is_wide else width)
        self.layer_scalar, self.has_experts = (
            Buffer(jnp.ones(1, make.dtype)),
            config.enable_moe_block,
        )
        if self.has_experts:
            self.router = Gemma4Router(make, config.num_experts, config.top_k_experts)
            self.experts = make.experts(
                config.num_experts, config.moe_intermediate_size, activation=GELU
            )
            self.post_feedforward_layernorm_1 = make.norm()
            self.pre_feedforward_layernorm_2 = make.norm()
            self.post_feedforward_layernorm_2 = make.norm()
        if width := config.hidden_size_per_layer_input:
            self.per_layer_input_gate = make.linear(make.hidden_size, width)
            self.per_layer_projection = make.linear(width, make.hidden_size)
            self.post_per_layer_input_norm = make.norm()

    def finish(self, x: jax.Array, own_input: jax.Array | None) -> jax.Array:
        """What follows the call of the layer."""
        if own_input is not None:
            gated = nnx.gelu(self.per_layer_input_gate(x), approximate=True) * own_input
            x = x + self.post_per_layer_input_norm(self.per_layer_projection(gated))
        return x * self.layer_scalar[None]

    def _feed_forward(self, x: jax.Array, batch: Batch) -> jax.Array:
        dense = super()._feed_forward(x, batch)
        if not self.has_experts:
            return dense
        sparse = self.experts(self.pre_feedforward_layernorm_2(x), *self.router(x, batch), batch)
        return self.post_feedforward_layernorm_1(dense) + self.post_feedforward_layernorm_2(sparse)


class Gemma4(Gemma):
    """`Gemma4ForCausalLM`, or the text model of `Gemma4ForConditionalGeneration`."""

    _config_class = Gemma4Config
    _may_be_unused: ClassVar = "k_proj.weight", "v_proj.weight", "k_norm.weight"
    config: Gemma4Config

    def hidden_states(self, batch: Batch, caches: list[Any] | None = None) -> Any:
        check_batch(batch)
        states, updated = [self._embed(batch.token_ids)], []
        own_inputs, last_kv = self._per_layer_inputs(batch.token_ids, states[0]), dict[str, Any]()
        for index, layer in enumerate(self.layers):
            x, cache = layer(
                states[-1], batch, self.rope, caches and caches[index], last_kv=last_kv
            )
            states.append(layer.finish(x, None if own_inputs is None else own_inputs[:, index]))
            updated.append(cache)
        return states, caches and updated

    def _per_layer_inputs(self, token_ids: jax.Array, x: jax.Array) -> jax.Array | None:
        """`[tokens, layers, width]`, from a second embedding and a projection of the first."""
        if not (width := self.config.hidden_size_per_layer_input):
            return None
        embedded = self.embed_tokens_per_layer(token_ids) * width**0.5
        projected = self.per_layer_model_projection(x) * x.shape[1] ** -0.5
        normalised = self.per_layer_projection_norm(projected.reshape(len(x), -1, width))
        return (normalised + embedded.reshape(normalised.shape)) * 2**-0.5

    def _make_layer(self, index: int, make: LayerFactory) -> Gemma4Layer:
        return Gemma4Layer(make, self.config, index)

    def _make_other_modules(self, make: LayerFactory) -> None:
        if width := self.config.hidden_size_per_layer_input:
            every = width * self.config.num_hidden_layers
            self.embed_tokens_per_layer = make.embedding(self.config.vocab_size, every)
            self.per_layer_model_projection = make.linear(make.hidden_size, every)
            self.per_layer_projection_norm = make.norm(width)

    def _sharded_axes(self) -> ShardedAxes:
        axes = super()._sharded_axes()
        if self.config.hidden_size_per_layer_input:
            axes["embed_tokens_per_layer"] = axes["embed_tokens"]
        return axes
