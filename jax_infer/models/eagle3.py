"""The draft head of Li et al., "EAGLE-3" (2025), in the formats that are published for vLLM."""

import contextlib
import dataclasses
import functools
import os
import re
from collections.abc import Mapping, Sequence
from typing import Annotated, Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Float32

from jax_infer.checkpoint.files import Checkpoint
from jax_infer.checkpoint.loading import fill
from jax_infer.checkpoint.tensors import HEAD, Tensors
from jax_infer.layers.base import CacheSize, Layer
from jax_infer.layers.batch import Batch, check_batch
from jax_infer.layers.factory import LayerFactory
from jax_infer.layers.mlp import GatedMLP
from jax_infer.layers.projection import project
from jax_infer.layers.rotary import Rotary
from jax_infer.layers.self_attention import QkNormSelfAttention, SelfAttention
from jax_infer.models.config import DecoderConfig, Flag, Positive, Size, checked_by, identify
from jax_infer.models.decoder import DecoderLayer, checked_positions, layer_factory
from jax_infer.models.families.llama import LlamaConfig
from jax_infer.models.families.qwen3 import Qwen3Config
from jax_infer.models.pretrained import native_dtype, wanted_dtype, without_weights
from jax_infer.ops.checks import Arguments, float_dtype, integer, prefixed, refuse, token_ids
from jax_infer.parallel.layout import ShardedAxes, check_divides
from jax_infer.parallel.tensor_parallel import (
    ShardedAxis,
    TensorParallel,
    Units,
    all_gather_logits,
)

_USUAL_STATES = 3  # of the target's hidden states, that a head reads
# Tensors that are no sign of a wrong config. Every layer has a hidden_norm, and only one uses it.
_MAY_BE_UNUSED = re.compile(r"\b(d2t|t2d|hidden_norm|lm_head|rotary_emb)\b")


def _layer_ids(name: str, listed: Any) -> tuple[int, ...]:
    if not isinstance(listed, list | tuple):
        raise refuse(name, "a list of layers", listed)
    # vLLM joins the states in the target's order, whatever the order of the list.
    return tuple(sorted({integer(f"each of {name}", index, low=0) for index in listed}))


class _HeadKeys(DecoderConfig, frozen=True):
    """What a head's config has beside the keys of its layers."""

    draft_vocab_size: Size | None = None  # None is vocab_size
    target_hidden_size: Size | None = None  # None is hidden_size
    eagle_aux_hidden_state_layer_ids: Annotated[tuple[int, ...], checked_by(_layer_ids)] = ()
    norm_before_residual: Flag = False
    norm_before_fc: Flag = False
    fc_norm: Flag = False
    norm_output: Flag = False
    logit_scale: Positive = 1.0


class _LlamaHeadConfig(_HeadKeys, LlamaConfig, frozen=True):
    pass


class _Qwen3HeadConfig(_HeadKeys, Qwen3Config, frozen=True):
    pass


def is_head(config: Mapping[str, Any]) -> bool:
    """Whether a config.json is that of an EAGLE head, or of another kind that is no whole model."""
    keys = {"draft_vocab_size", "eagle_config", "speculators_config"}
    return bool(keys & config.keys()) or "eagle" in str(config.get("architectures")).lower()


def _parse(config: Mapping[str, Any]) -> Any:
    """The original format is a Llama's config with more keys. That of speculators nests one."""
    if not isinstance(config, Mapping):
        raise refuse("config", "the mapping in config.json", config)
    if (kind := config.get("speculators_model_type", "eagle3")) != "eagle3":
        raise refuse("speculators_model_type", "'eagle3'", kind)
    flat = {"norm_before_residual": "transformer_layer_config" in config, **config}
    for key in ("eagle_config", "transformer_layer_config"):
        if not isinstance(nested := config.get(key) or {}, Mapping):
            raise refuse(key, "a mapping", nested)
        flat |= nested
    if flat.get("use_aux_hidden_state") is False or flat.get("parallel_drafting"):
        raise ValueError(
            "heads with use_aux_hidden_state off or parallel_drafting are not supported"
        )
    # Each tool has a name of its own for a head. In the original format, vLLM goes by that name.
    if (names := flat.pop("architectures", None)) and "transformer_layer_config" not in config:
        flat["model_type"] = "qwen3" if "Qwen3ForCausalLM" in str(names) else "llama"
    return identify(flat, among=[_LlamaHeadConfig, _Qwen3HeadConfig]).parse(flat)


class Columns(nnx.Variable):
    """For each of the target's tokens, its row of the head's `lm_head`, or -1."""


class _FirstLayer(nnx.Module):
    """Its attention reads a token's embedding and the features side by side."""

    def __init__(self, config: Any, make: LayerFactory) -> None:
        self.input_layernorm, self.hidden_norm = make.norm(), make.norm()
        self.self_attn = _attention(
            config, dataclasses.replace(make, input_size=2 * make.hidden_size)
        )
        self.post_attention_layernorm, self.mlp = make.norm(), _mlp(config, make)
        self.norm_before_residual = config.norm_before_residual

    def create_cache(self, size: CacheSize) -> Any:
        return self.self_attn.create_cache(size)

    def __call__(
        self, embeddings: jax.Array, features: jax.Array, batch: Batch, rope: Rotary, cache: Any
    ) -> tuple[jax.Array, Any]:
        normed = self.hidden_norm(features)
        both = jnp.concatenate([self.input_layernorm(embeddings), normed], axis=1)
        residual = normed if self.norm_before_residual else features
        x, cache = self.self_attn(both, batch, rope, cache, residual=residual)
        return self.mlp(x, batch, norm=self.post_attention_layernorm, residual=x), cache


def _attention(config: Any, make: LayerFactory) -> SelfAttention:
    kind = QkNormSelfAttention if isinstance(config, Qwen3Config) else SelfAttention
    bias = config.attention_bias
    return kind(make, config.heads, qkv_bias=bias, output_bias=bias)


def _mlp(config: Any, make: LayerFactory) -> GatedMLP:
    return GatedMLP(make, config.intermediate_size)


class Eagle3(Layer):
    """A head with random weights, which drafts for a target model from its hidden states.

    At position `i` it takes the target's `features` there and the token at `i + 1`, and predicts
    the token at `i + 2`. To guess further, it takes its own output in place of the features.

    Args:
        config: The mapping in a head's config.json. Its RoPE parameters are the head's own.
        rngs: The source of the weights.
        dtype: Of the weights, the activations and the KV cache.
        max_positions: The longest context that it drafts for. By default, the config's limit.
        vocabulary: The target's ids of the `draft_vocab_size` tokens that it can predict. By
            default, the first ones.
    """

    def __init__(
        self,
        config: Mapping[str, Any],
        *,
        rngs: nnx.Rngs,
        dtype: DTypeLike = jnp.float32,
        max_positions: int | None = None,
        vocabulary: Sequence[int] | None = None,
    ) -> None:
        self.config = parsed = _parse(config)
        self.dtype = float_dtype("dtype", dtype)
        self.max_positions = checked_positions(parsed, max_positions)
        self.target_hidden_size = width = parsed.target_hidden_size or parsed.hidden_size
        self.draft_vocab_size = parsed.draft_vocab_size or parsed.vocab_size
        make = layer_factory(parsed, self.dtype, rngs)
        states = len(parsed.eagle_aux_hidden_state_layer_ids) or _USUAL_STATES
        self.input_norm = make.norm(states * width) if parsed.norm_before_fc else None
        self.fc_norm = nnx.List([make.norm(width) for _ in range(states * parsed.fc_norm)])
        self.fc = nnx.Linear(
            states * width,
            parsed.hidden_size,
            use_bias=False,
            kernel_init=make.initializer,
            param_dtype=self.dtype,
            rngs=rngs,
        )
        self.rope = Rotary(parsed.heads.head_dim, self.max_positions, config=parsed.mapping)
        self.embed_tokens: nnx.Embed | None = make.embedding(parsed.vocab_size)
        later = (
            DecoderLayer(make.norm(), _attention(parsed, make), make.norm(), _mlp(parsed, make))
            for _ in range(parsed.num_hidden_layers - 1)
        )
        self.layers: nnx.List[Any] = nnx.List([_FirstLayer(parsed, make), *later])
        self.norm, self.lm_head = make.norm(), make.embedding(self.draft_vocab_size)
        self.columns = Columns(self._columns("vocabulary", vocabulary))

    @staticmethod
    def from_pretrained(
        model: str | os.PathLike[str], *, revision: str | None = None, dtype: DTypeLike = "auto"
    ) -> "Eagle3":
        """Load a Hugging Face name or a folder. If it has no embedding, `embed_tokens` is None."""
        if not isinstance(model, str | os.PathLike):
            raise refuse("model", "a hub name or a folder", model)
        with jax.set_mesh(None):
            return read_head(Checkpoint(model, revision), wanted_dtype(dtype), TensorParallel())

    def features(
        self, hidden_states: Sequence[Float[Array, "tokens target_hidden"]], batch: Batch
    ) -> Float[Array, "tokens hidden"]:
        """From the list that the target's `hidden_states` gives."""
        layers = len(hidden_states) - 1
        ids = self.config.eagle_aux_hidden_state_layer_ids or sorted((2, layers // 2, layers - 3))
        if ids[0] < 0 or ids[-1] > layers:
            raise ValueError(
                f"the head reads the hidden states {list(ids)}, but its target has {layers} "
                "layers: see eagle_aux_hidden_state_layer_ids, or its default of 2, n / 2 and n - 3"
            )
        if widths := {hidden_states[i].shape[-1] for i in ids} - {self.target_hidden_size}:
            raise ValueError(
                f"the head is for a target with hidden_size {self.target_hidden_size}, and this "
                f"one has {min(widths)}"
            )
        x = jnp.concatenate([hidden_states[i].astype(self.dtype) for i in ids], axis=1)
        x = x if self.input_norm is None else self.input_norm(x)
        if self.fc_norm:
            parts = zip(self.fc_norm, jnp.split(x, len(ids), axis=1), strict=True)
            x = jnp.concatenate([norm(part) for norm, part in parts], axis=1)
        return project(self.fc, x, batch)

    def __call__(
        self,
        batch: Batch,
        features: Float[Array, "tokens hidden"],
        caches: list[Any] | None = None,
        *,
        embeddings: Float[Array, "tokens hidden"] | None = None,
    ) -> tuple[Float[Array, "tokens hidden"], list[Any] | None]:
        """Each entry of `batch` has the token that follows its features.

        `embeddings` are the target's of those tokens, for a head that has none of its own.
        """
        check_batch(batch)
        if embeddings is None:
            if self.embed_tokens is None:
                raise ValueError("this head has no embedding: pass its target's as embeddings=")
            embeddings = self.embed_tokens(batch.token_ids)
        check = Arguments(tokens=len(batch.positions), hidden=self.config.hidden_size)
        inputs = (
            jnp.asarray(check.array(name, x, "tokens hidden"), self.dtype)
            for name, x in (("embeddings", embeddings), ("features", features))
        )
        own = list(caches or [None] * len(self.layers))
        x, own[0] = self.layers[0](*inputs, batch, self.rope, own[0])
        for index in range(1, len(self.layers)):
            x, own[index] = self.layers[index](x, batch, self.rope, own[index])
        return self.norm(x) if self.config.norm_output else x, caches and own

    def logits(self, hidden: Float[Array, "rows hidden"]) -> Float32[Array, "rows vocab"]:
        """Over the target's vocabulary, with -inf for the tokens that the head cannot predict."""
        x = hidden if self.config.norm_output else self.norm(hidden)
        head, columns = self.lm_head.embedding[...], self.columns[...]
        logits = jnp.einsum("rh,vh->rv", x, head, preferred_element_type=jnp.float32)
        if not jax.sharding.get_abstract_mesh().empty:
            logits = all_gather_logits(logits)
        return jnp.where(columns[None] < 0, -jnp.inf, logits[:, columns] * self.config.logit_scale)

    def create_caches(self, size: CacheSize) -> list[Any]:
        return [layer.create_cache(size) for layer in self.layers]

    def _columns(self, name: str, vocabulary: Any) -> jax.Array:
        size, vocab_size = self.draft_vocab_size, self.config.vocab_size
        integer("draft_vocab_size", size, low=1, high=vocab_size)
        ids = range(size) if vocabulary is None else token_ids(name, vocabulary, vocab_size)
        if not len(set(ids)) == len(ids) == size:
            raise refuse(name, f"{size} different token ids, by draft_vocab_size", ids)
        columns = np.full(vocab_size, -1, np.int32)
        columns[list(ids)] = np.arange(size)
        return jnp.asarray(columns)

    def _sharded_axes(self) -> ShardedAxes:
        sizes = {"embed_tokens": self.config.vocab_size, "lm_head": self.draft_vocab_size}
        return {
            name: {"embedding": ShardedAxis(-2, (Units("tokens", size, if_uneven="pad"),))}
            for name, size in sizes.items()
        }


def read_head(checkpoint: Checkpoint, dtype: np.dtype | None, tp: TensorParallel) -> Eagle3:
    config = checkpoint.json("config.json", required=True)
    with checkpoint.reading("config.json"):
        build = functools.partial(Eagle3, dtype=native_dtype(config) if dtype is None else dtype)
        head = without_weights(build, config)
    check_divides(head, tp)
    with contextlib.ExitStack() as closing:
        tensors = Tensors(checkpoint, closing, or_pickled=True)
        root = "model." if "model.fc.weight" in tensors else ""
        if f"{root}fc.weight" not in tensors:
            raise ValueError(f"{checkpoint.name} is not an EAGLE-3 head: it has no fc.weight")
        first = "midlayer" if f"{root}midlayer.hidden_norm.weight" in tensors else "layers.0"
        if f"{root}embed_tokens.weight" not in tensors:
            head.embed_tokens = None

        def stored_name(path: str) -> str:
            return path if path == HEAD else root + path.replace("layers.0", first)

        fill(head, tensors, stored_name, tp, lambda name: not _MAY_BE_UNUSED.search(name))
        vocabulary = _stored_vocabulary(tensors, head, root)
    with prefixed(checkpoint.name):
        head.columns.set_value(head._columns("the tokens that d2t maps to", vocabulary))
    return head


def _stored_vocabulary(tensors: Tensors, head: Eagle3, root: str) -> list[int] | None:
    """The tensor `d2t` has what to add to a row of `lm_head` to get the target's id."""
    for name in filter(tensors.__contains__, ("d2t", f"{root}d2t")):
        return [row + offset for row, offset in enumerate(tensors.read(name).ravel().tolist())]
    if head.draft_vocab_size < head.config.vocab_size:
        raise ValueError(f"{tensors.checkpoint.name} has a reduced vocabulary, but no tensor d2t")
    return None
