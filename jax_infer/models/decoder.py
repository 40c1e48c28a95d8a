"""What the built-in families share: an embedding, a stack of layers, a norm and a head."""

from collections.abc import Mapping
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Float32

from jax_infer.layers.base import CacheSize, Layer
from jax_infer.layers.batch import Batch, check_batch
from jax_infer.layers.factory import LayerFactory
from jax_infer.layers.mlp import GatedMLP, SparseMLP
from jax_infer.layers.recurrent.gated_delta_net import GatedDeltaNet
from jax_infer.layers.recurrent.mamba2 import Mamba2Mixer
from jax_infer.layers.rotary import Rotary
from jax_infer.layers.self_attention import SelfAttention
from jax_infer.models.config import DecoderConfig, MambaConfig, eos_token_ids
from jax_infer.ops.checks import float_dtype, integer, refuse
from jax_infer.parallel.layout import ShardedAxes
from jax_infer.parallel.tensor_parallel import ShardedAxis, Units, all_gather_logits


class DecoderLayer(nnx.Module):
    """Attention or a recurrent layer, and perhaps an MLP. Each has a norm and a residual.

    A family with another arrangement writes its own layer, with these two methods.
    """

    def __init__(
        self,
        input_layernorm: nnx.RMSNorm,
        mixer: SelfAttention | Mamba2Mixer | GatedDeltaNet,
        post_attention_layernorm: nnx.RMSNorm | None = None,
        mlp: GatedMLP | SparseMLP | None = None,
    ) -> None:
        self.input_layernorm, self.has_attention = input_layernorm, isinstance(mixer, SelfAttention)
        if isinstance(mixer, SelfAttention):
            self.self_attn = mixer
        elif isinstance(mixer, Mamba2Mixer):
            self.mamba = mixer
        else:
            self.linear_attn = mixer
        self.post_attention_layernorm, self.mlp = post_attention_layernorm, mlp

    def create_cache(self, size: CacheSize) -> Any:
        return self._mixer.create_cache(size)

    def __call__(
        self, x: Float[Array, "tokens hidden"], batch: Batch, rope: Any, cache: Any
    ) -> tuple[Float[Array, "tokens hidden"], Any]:
        # Each block is handed its norm and residual, so that they can be fused with its products.
        x, cache = self._mix(x, batch, rope, cache, norm=self.input_layernorm, residual=x)
        if self.mlp is not None and self.post_attention_layernorm is not None:
            x = self.mlp(x, batch, norm=self.post_attention_layernorm, residual=x)
        return x, cache

    @property
    def _mixer(self) -> Any:
        return next(
            getattr(self, n) for n in ("self_attn", "mamba", "linear_attn") if hasattr(self, n)
        )

    def _mix(self, x: jax.Array, batch: Batch, rope: Any, cache: Any, **around: Any) -> Any:
        if self.has_attention:
            return self._mixer(x, batch, rope, cache, **around)
        return self._mixer(x, batch, cache, **around)


def checked_positions(config: DecoderConfig, max_positions: int | None) -> int:
    positions = config.lengths.usual if max_positions is None else max_positions
    return integer("max_positions", positions, low=1, high=config.lengths.longest)


def layer_factory(config: Any, dtype: jnp.dtype, rngs: nnx.Rngs) -> LayerFactory:
    return LayerFactory(
        hidden_size=config.hidden_size,
        norm_eps=config.rms_norm_eps,
        initializer=nnx.initializers.normal(config.initializer_range),
        norms_add_one=config.NORMS_ADD_ONE,
        dtype=dtype,
        rngs=rngs,
    )


def mamba_mixer(config: MambaConfig, make: LayerFactory) -> Mamba2Mixer:
    return Mamba2Mixer(
        config.hidden_size,
        **config.mixer_options,
        eps=make.norm_eps,
        dtype=make.dtype,
        kernel_init=make.initializer,
        rngs=make.rngs,
    )


class Decoder(Layer):
    """A `Model` with random weights. Its constructor and that interface are what is public.

    A family is a subclass that sets `_config_class` and defines `_make_layer`.

    Args:
        config: The mapping in a config.json.
        rngs: The source of the weights.
        dtype: Of the weights, the activations and the KV cache.
        max_positions: The longest context, and the length of the RoPE table. By default, the
            config's limit, or for dynamic and longrope scaling, the longest that is not stretched.
    """

    _config_class: ClassVar[type[DecoderConfig]]
    # What the checkpoint calls a part of a path, where that is not the same. "model" is the
    # prefix of all but the head, and "final_norm" is `self.norm`.
    _stored_names: ClassVar[Mapping[str, str]] = {}
    _stores_experts_apart: ClassVar[bool] = False  # when it is saved. Either layout loads.
    _may_be_unused: ClassVar[tuple[str, ...]] = ()  # how the names of such stored tensors end

    def __init__(
        self,
        config: Mapping[str, Any],
        *,
        rngs: nnx.Rngs,
        dtype: DTypeLike = jnp.float32,
        max_positions: int | None = None,
    ) -> None:
        self.config: Any = self._config_class.parse(config)
        self.dtype = float_dtype("dtype", dtype)
        if self.dtype == jnp.float16 and self.config.OVERFLOWS_FLOAT16:
            raise refuse("dtype", "bfloat16 or float32, since this family overflows", "float16")
        self.eos_token_ids = eos_token_ids(self.config.stored, self.config.vocab_size)
        self.max_positions = checked_positions(self.config, max_positions)
        make = layer_factory(self.config, self.dtype, rngs)
        self.rope = self._make_rope()
        self.embed_tokens = make.embedding(self.config.vocab_size)
        indices = range(self.config.num_hidden_layers)
        self.layers = nnx.List([self._make_layer(index, make) for index in indices])
        self.norm = make.norm()
        is_tied = self.config.tie_word_embeddings
        self.lm_head = None if is_tied else make.embedding(self.config.vocab_size)
        self._make_other_modules(make)

    def __call__(
        self, batch: Batch, caches: list[Any] | None = None
    ) -> tuple[Float[Array, "tokens hidden"], list[Any] | None]:
        states, caches = self.hidden_states(batch, caches)
        return states[-1], caches

    def hidden_states(
        self, batch: Batch, caches: list[Any] | None = None
    ) -> tuple[list[Float[Array, "tokens hidden"]], list[Any] | None]:
        """The input of each layer, and then what calling the model gives. EAGLE-3 reads these."""
        check_batch(batch)
        x, inputs, updated = self._embed(batch.token_ids), [], []
        for layer, cache in zip(self.layers, caches or [None] * len(self.layers), strict=True):
            inputs.append(x)
            x, cache = layer(x, batch, self.rope, cache)
            updated.append(cache)
        return [*inputs, x.astype(self.dtype)], caches and updated

    def logits(self, hidden: Float[Array, "rows hidden"]) -> Float32[Array, "rows vocab"]:
        if jax.sharding.get_abstract_mesh().empty:
            check_vocabulary(self)
        head = (self.lm_head or self.embed_tokens).embedding[...]
        logits = jnp.einsum(
            "rh,vh->rv", self.norm(hidden), head, preferred_element_type=jnp.float32
        )
        if len(head) > self.config.vocab_size:  # the engine has padded it for its mesh
            logits = all_gather_logits(logits)[:, : self.config.vocab_size]
        return logits

    def create_caches(self, size: CacheSize) -> list[Any]:
        return [layer.create_cache(size) for layer in self.layers]

    def _make_layer(self, index: int, make: LayerFactory) -> Any:
        raise NotImplementedError

    def _make_rope(self) -> Any:
        """What the layers are given: usually one `Rotary` for them all."""
        if not self.config.has_one_rope:
            return None
        head_dim = self.config.heads.head_dim
        return Rotary(head_dim, self.max_positions, config=self.config.mapping)

    def _make_other_modules(self, make: LayerFactory) -> None:
        """Add any other modules that lie outside the layers."""

    def _embed(self, token_ids: jax.Array) -> jax.Array:
        return self.embed_tokens(token_ids)

    def _sharded_axes(self) -> ShardedAxes:
        vocabulary = ShardedAxis(-2, (Units("tokens", self.config.vocab_size, if_uneven="pad"),))
        return {"embed_tokens": {"embedding": vocabulary}, "lm_head": {"embedding": vocabulary}}


def check_vocabulary(model: Decoder) -> None:
    for name in ("embed_tokens", "lm_head"):
        layer, tokens = getattr(model, name), model.config.vocab_size
        if isinstance(layer, nnx.Embed) and (rows := layer.embedding.shape[0]) != tokens:
            raise ValueError(
                f"{name} has {rows} tokens, but vocab_size is {tokens}: build the model from a "
                "config with the new size, and copy the weights into it"
            )
