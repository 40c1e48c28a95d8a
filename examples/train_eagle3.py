"""Train a tiny EAGLE-3 head in optax, on a CPU, and let it draft for its target.

The target is a small Llama that first learns a toy language: each token is the sum of the ones
three and four places before it. So a head has to attend by position, and its RoPE base, which is
not the target's, is part of what it has learned.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

from jax_infer import LLM, SamplingParams
from jax_infer.models import Batch, Eagle3, Llama, Rotary

VOCAB, LENGTH, TEXTS, PROMPT, DRAFTS = 5, 16, 16, 5, 3
LAYERS = {
    "vocab_size": VOCAB,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_attention_heads": 2,
    "num_hidden_layers": 1,
    "max_position_embeddings": LENGTH,
    "initializer_range": 0.1,
}
TARGET = LAYERS | {"rope_theta": 10_000}
HEAD = LAYERS | {"rope_theta": 10, "eagle_aux_hidden_state_layer_ids": [0, 1]}
rng = np.random.default_rng(0)


def texts() -> np.ndarray:
    tokens = rng.integers(0, VOCAB, (TEXTS, LENGTH))
    for i in range(4, LENGTH):
        tokens[:, i] = (tokens[:, i - 3] + tokens[:, i - 4]) % VOCAB
    return tokens


def packed(tokens: jax.Array) -> Batch:
    return Batch.pack(tokens.ravel(), np.full(TEXTS, LENGTH))


def train(model: nnx.Module, loss: Callable[[Any, jax.Array], jax.Array], steps: int) -> None:
    graph, weights, *fixed = nnx.split(model, nnx.Param, ...)
    optimiser = optax.adam(optax.cosine_decay_schedule(0.01, steps))

    @jax.jit
    def step(weights: Any, moments: Any, tokens: jax.Array) -> Any:
        gradients = jax.grad(lambda w: loss(nnx.merge(graph, w, *fixed), tokens))(weights)
        updates, moments = optimiser.update(gradients, moments)
        return optax.apply_updates(weights, updates), moments

    moments = optimiser.init(weights)
    for _ in range(steps):
        weights, moments = step(weights, moments, texts())
    nnx.update(model, weights)


def target_loss(model: Llama, tokens: jax.Array) -> jax.Array:
    logits = model.logits(model(packed(tokens))[0]).reshape(TEXTS, LENGTH, VOCAB)
    return optax.softmax_cross_entropy_with_integer_labels(logits[:, :-1], tokens[:, 1:]).mean()


def head_loss(target: Llama, head: Eagle3, tokens: jax.Array) -> jax.Array:
    """At position i, the head has the token at i + 1, and should predict as the target does there.

    In later passes it gets its own output for features, as it does when it guesses further ahead.
    """

    def by_text(x: jax.Array) -> jax.Array:
        return x.reshape(TEXTS, LENGTH, -1)

    states, _ = target.hidden_states(batch := packed(tokens))
    wanted = jax.nn.softmax(by_text(target.logits(states[-1])))[:, 1:]
    features, following = head.features(states, batch), packed(jnp.roll(tokens, -1, axis=1))
    losses = []
    for _ in range(2):
        hidden, _ = head(following, features)
        losses.append(optax.softmax_cross_entropy(by_text(head.logits(hidden))[:, :-1], wanted))
        features = jnp.roll(by_text(hidden), 1, axis=1).at[:, 0].set(0).reshape(hidden.shape)
    return jnp.mean(jnp.array(losses))


def acceptance(target: Llama, head: Eagle3, prompts: np.ndarray) -> float:
    config = {"model": head, "num_speculative_tokens": DRAFTS, "adaptive": False}
    llm = LLM(target, speculative_config=config, max_num_seqs=1)
    llm.generate(prompts.tolist(), SamplingParams(temperature=0, max_tokens=LENGTH - PROMPT))
    return llm.stats.accepted_tokens / llm.stats.draft_tokens


target, head = Llama(TARGET, rngs=nnx.Rngs(0)), Eagle3(HEAD, rngs=nnx.Rngs(1))
train(target, target_loss, steps=300)
prompts = texts()[:, :PROMPT]
accepted = {"untrained": acceptance(target, head, prompts)}
train(head, functools.partial(head_loss, target), steps=400)
accepted["trained"] = acceptance(target, head, prompts)
head.rope = Rotary(head.rope.head_dim, LENGTH, config=TARGET)
accepted["with the target's RoPE table"] = acceptance(target, head, prompts)
for name, share in accepted.items():
    print(f"{name}: {share:.0%} of the draft's tokens are accepted")
