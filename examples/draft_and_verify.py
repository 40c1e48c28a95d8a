"""Greedy speculative decoding in one jitted loop, with a RoPE table for each of the two models.

The draft guesses a few tokens, and the target checks them all in one pass. The output is the
target's own, whatever the draft says. Both are small Qwen3-like models with random weights.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jax_infer import ops

VOCAB, HEADS, KV_HEADS, HEAD_DIM = 64, 2, 1, 64
WIDTH = HEADS * HEAD_DIM
PROMPT, LENGTH, GUESSES = [3, 1, 4, 1, 5], 80, 3
ROOM = LENGTH + GUESSES  # the last round may run past the end
PAGES = -(-ROOM // ops.KVCache.create(1, 1, 1, dtype=jnp.float32).page_size)

YARN = {"rope_type": "yarn", "factor": 4, "original_max_position_embeddings": 32}
TARGET = {"head_dim": HEAD_DIM, "rope_theta": 1e6, "rope_scaling": YARN}
DRAFT = {"head_dim": HEAD_DIM, "rope_theta": 1e4}


class Model(NamedTuple):
    rope: jax.Array  # an argument like the weights, so no model can get another's
    embedding: jax.Array
    head: jax.Array
    layers: list[tuple[jax.Array, jax.Array]]  # the projections into attention and out of it


def random_model(config: dict[str, Any], num_layers: int) -> Model:
    """Each model has the same first layers, so that a shallow one often guesses right."""

    def matrix(seed: int, rows: int, columns: int, gain: float = 1) -> jax.Array:
        return jax.random.normal(jax.random.key(seed), (rows, columns)) * gain / rows**0.5

    qkv_width = (HEADS + 2 * KV_HEADS) * HEAD_DIM
    layers = [
        (matrix(2 * i + 2, WIDTH, qkv_width), matrix(2 * i + 3, WIDTH, WIDTH))
        for i in range(num_layers)
    ]
    embedding, head = matrix(0, VOCAB, WIDTH), matrix(1, WIDTH, VOCAB)
    return Model(ops.rope_cache(config, ROOM), embedding, head, layers)


def predict(
    model: Model, caches: list[ops.KVCache], tokens: jax.Array, start: jax.Array | int, count: int
) -> tuple[jax.Array, list[ops.KVCache]]:
    """Read `count` tokens from `start` on, and give the likeliest token after each."""
    positions, scale = start + jnp.arange(count), jnp.ones(HEAD_DIM)
    page_table, counts = jnp.arange(PAGES)[None], jnp.array([count])
    x, written = model.embedding[tokens[positions]], []
    for (into, out_of), cache in zip(model.layers, caches, strict=True):
        q, k, v = ops.split_qkv_rmsnorm_rope(
            x @ into, positions, model.rope, scale, scale, num_heads=HEADS, num_kv_heads=KV_HEADS
        )
        # One sequence owns all the pages, so a token's slot is its position. The entries of a
        # rejected guess lie past the sequence's length until they are overwritten.
        written.append(cache := cache.write(k, v, positions))
        out = ops.ragged_paged_attention(q, cache, page_table, start + counts, counts)
        x += out.reshape(count, WIDTH) @ out_of
    return jnp.argmax(x @ model.head, axis=1), written


def prefill(model: Model, prompt: jax.Array) -> list[ops.KVCache]:
    empty = ops.KVCache.create(PAGES, KV_HEADS, HEAD_DIM, dtype=jnp.float32)
    return predict(model, [empty] * len(model.layers), prompt, 0, len(prompt))[1]


def extend(model: Model, last: jax.Array, carry: tuple[jax.Array, Any]) -> tuple[jax.Array, Any]:
    """Write the model's choice of the token after position `last`."""
    tokens, caches = carry
    (token,), caches = predict(model, caches, tokens, last, 1)
    return tokens.at[last + 1].set(token, mode="drop"), caches


@jax.jit
def decode_alone(model: Model, prompt: jax.Array) -> jax.Array:
    carry = jnp.pad(prompt, (0, LENGTH - len(prompt))), prefill(model, prompt)
    return lax.fori_loop(len(prompt) - 1, LENGTH - 1, functools.partial(extend, model), carry)[0]


class Progress(NamedTuple):
    tokens: jax.Array
    last: Any  # the position of the last token that is certain
    rounds: Any
    draft_caches: list[ops.KVCache]
    target_caches: list[ops.KVCache]


@jax.jit
def draft_and_verify(draft: Model, target: Model, prompt: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The tokens, and how many passes of the target they took after the prompt's."""

    def one_round(now: Progress) -> Progress:
        # The draft also reads its last guess, so that its cache is whole if all are accepted.
        guess = functools.partial(extend, draft)
        tokens, draft_caches = lax.fori_loop(
            0, GUESSES + 1, lambda i, c: guess(now.last + i, c), (now.tokens, now.draft_caches)
        )
        choices, target_caches = predict(target, now.target_caches, tokens, now.last, GUESSES + 1)
        guesses = lax.dynamic_slice_in_dim(tokens, now.last + 1, GUESSES)
        accepted = jnp.cumprod(guesses == choices[:-1]).sum()
        last = now.last + accepted + 1
        tokens = tokens.at[last].set(choices[accepted])
        return Progress(tokens, last, now.rounds + 1, draft_caches, target_caches)

    tokens = jnp.pad(prompt, (0, ROOM - len(prompt)))
    start = Progress(tokens, len(prompt) - 1, 0, prefill(draft, prompt), prefill(target, prompt))
    end = lax.while_loop(lambda now: now.last < LENGTH - 1, one_round, start)
    return end.tokens[:LENGTH], end.rounds


if __name__ == "__main__":
    draft, target, prompt = random_model(DRAFT, 1), random_model(TARGET, 2), jnp.array(PROMPT)
    tokens, rounds = draft_and_verify(draft, target, prompt)
    print("tokens:", *tokens.tolist())
    print(f"passes of the target: {rounds} for {LENGTH - len(PROMPT)} new tokens")
    for name, model in {
        "the target alone": target,
        "the target with the draft's table": target._replace(rope=draft.rope),
    }.items():
        print(f"the same as {name}: {bool((tokens == decode_alone(model, prompt)).all())}")
