"""What the sampler is compared with: FlashInfer's kernels, and the usual sort in JAX."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import torch
from flashinfer import sampling as flashinfer

from benchmarks.support.cases import Call, in_torch

Settings = dict[str, jax.Array]  # each setting of `sample_tokens`, with a value for each row


def _tempered(logits: jax.Array, settings: Settings) -> jax.Array:
    temperature = settings["temperature"][:, None]
    return logits / jnp.where(temperature > 0, temperature, 1).astype(logits.dtype)


def _top_k(logits: jax.Array, settings: Settings) -> jax.Array:
    top_k = jnp.where(settings["top_k"] > 0, settings["top_k"], logits.shape[1])
    return jnp.where(settings["temperature"] > 0, top_k, 1)


def _least_kept(x: jax.Array, top_k: jax.Array, top_p: jax.Array) -> jax.Array:
    ranked = jnp.sort(x, axis=1, stable=False)[:, ::-1]
    ranked = jnp.where(jnp.arange(x.shape[1]) < top_k[:, None], ranked, -jnp.inf)
    p = jax.nn.softmax(ranked)
    kept = (jnp.cumsum(p, axis=1) - p < top_p[:, None]) & (ranked > -jnp.inf)
    return jnp.where(kept, ranked, jnp.inf).min(axis=1)


@jax.jit
def by_sorting(key: jax.Array, logits: jax.Array, settings: Settings) -> jax.Array:
    x = _tempered(logits.astype(jnp.float32), settings)
    least = _least_kept(x, _top_k(x, settings), settings["top_p"])
    return jax.random.categorical(key, jnp.where(x >= least[:, None], x, -jnp.inf))


@jax.jit
def could_be_drawn(tokens: jax.Array, logits: jax.Array, settings: Settings) -> jax.Array:
    """Whether each filter keeps the tokens, whatever the filters' order, rounding and ties."""
    x = _tempered(logits.astype(jnp.float32), settings)
    own, slack = jnp.take_along_axis(x, tokens[:, None], axis=1), 2**-7
    ahead = x > own + slack * jnp.abs(own) * (logits.dtype != x.dtype)
    p = jax.nn.softmax(x)
    return (
        (tokens >= 0)
        & (ahead.sum(axis=1) < _top_k(x, settings))
        & (jnp.where(ahead, p, 0).sum(axis=1) < settings["top_p"] + slack)
        & (jnp.exp(own[:, 0] - x.max(axis=1)) >= settings["min_p"] * (1 - slack))
    ).all()


def in_flashinfer(logits: jax.Array, settings: Settings) -> dict[str, Call]:
    """FlashInfer's ways to do this. It gets logits that are already divided by the temperature."""

    def argument(column: jax.Array) -> Any:
        return column[0].item() if (column == column[0]).all() else torch.from_dlpack(column)

    x = torch.from_dlpack(_tempered(logits, settings).block_until_ready())
    top_k, top_p = argument(_top_k(logits, settings)), argument(settings["top_p"])
    if not settings["temperature"].any():
        return {"PyTorch, argmax": in_torch(functools.partial(torch.argmax, dim=1), x)}
    if settings["top_k"].any():
        both = functools.partial(flashinfer.top_k_top_p_sampling_from_logits, x, top_k, top_p)
        return {
            f"FlashInfer, {order}": in_torch(functools.partial(both, filter_apply_order=order))
            for order in ("top_k_first", "joint")
        }
    if settings["min_p"].any():
        draw, value = flashinfer.min_p_sampling_from_probs, argument(settings["min_p"])
    elif (settings["top_p"] < 1).any():
        draw, value = flashinfer.top_p_sampling_from_probs, top_p
    else:
        return {"FlashInfer": in_torch(flashinfer.sampling_from_logits, x)}
    return {"FlashInfer": in_torch(lambda: draw(flashinfer.softmax(x), value))}
