"""GRPO with a tool turn, in one process: `LLM` makes the rollouts, and optax trains the same model.

A tiny Llama is asked for the value of a key. The values change with every question, so it has to
call a tool that looks the key up, and then answer with the result. An episode is four tokens:

    question (the key), the model's call (a key), the tool's result, the model's answer
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

from jax_infer import LLM, SamplingParams, as_completed
from jax_infer.models import Batch, Llama

KEYS, GROUP, STEPS, CLIP = 6, 16, 80, 0.2
MODEL_TURNS = np.array([1, 3])  # the positions of the tokens that the model draws
CONFIG = {
    "vocab_size": KEYS,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}
# Processed logprobs are those of the distribution that each token was drawn from.
turn = functools.partial(SamplingParams, max_tokens=1, logprobs=0, logprobs_mode="processed")

model = Llama(CONFIG, rngs=nnx.Rngs(0), max_positions=4)
llm = LLM(model, seed=0, max_num_seqs=GROUP)
llm.warmup(progress=False)
graph, weights, *tables = nnx.split(model, nnx.Param, ...)
optimiser, rng = optax.adam(0.003), np.random.default_rng(0)


def rollouts() -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each question, a group of episodes: their tokens, logprobs and rewards."""
    values = rng.integers(0, KEYS, (KEYS, KEYS)).tolist()  # a table for each question
    seeds = rng.integers(0, 2**32, (KEYS, 1 + GROUP)).tolist()
    calls = {llm.submit([key], turn(n=GROUP, seed=seeds[key][-1])): key for key in range(KEYS)}
    answers = {}
    for handle in as_completed(calls):  # a group's second turn starts while others still run
        key = calls[handle]
        for call in handle.result().outputs:
            # The next prompt is made of the sampled ids, so nothing is tokenised twice.
            prompt = [key, *call.token_ids, values[key][call.token_ids[0]]]
            answers[key, call.index] = call, llm.submit(prompt, turn(seed=seeds[key][call.index]))

    tokens, drawn = np.zeros((KEYS, GROUP, 4), int), np.zeros((KEYS, GROUP, 2))
    for place, (call, handle) in answers.items():
        result = handle.result()
        answer = result.outputs[0]
        tokens[place] = result.prompt_token_ids + answer.token_ids
        drawn[place] = call.cumulative_logprob, answer.cumulative_logprob
    has_right_call = tokens[..., 1] == tokens[..., 0]
    has_right_answer = tokens[..., 3] == np.diagonal(values)[:, None]
    return tokens, drawn, np.mean([has_right_call, has_right_answer], axis=0)


def logprobs(weights: Any, tokens: jax.Array) -> jax.Array:
    """Of the model's own tokens, from the forward pass that trains. It needs no cache."""
    policy, lengths = nnx.merge(graph, weights, *tables), jnp.full(KEYS * GROUP, 4)
    hidden, _ = policy(Batch.pack(tokens.ravel(), lengths))
    every = jax.nn.log_softmax(policy.logits(hidden)).reshape(*tokens.shape, KEYS)
    chosen = tokens[..., MODEL_TURNS, None]
    return jnp.take_along_axis(every[:, :, MODEL_TURNS - 1], chosen, axis=-1)[..., 0]


@functools.partial(jax.jit, donate_argnums=(0, 1))
def train(weights: Any, moments: Any, tokens: Any, drawn: jax.Array, rewards: jax.Array) -> Any:
    # GRPO: an episode's advantage is how much better it did than the rest of its group.
    advantages = jax.nn.standardize(rewards, axis=1)[..., None]

    def loss(weights: Any) -> tuple[jax.Array, jax.Array]:
        ratios = jnp.exp(gaps := logprobs(weights, tokens) - drawn)
        clipped = jnp.clip(ratios, 1 - CLIP, 1 + CLIP)
        return -jnp.minimum(ratios * advantages, clipped * advantages).mean(), gaps

    gradients, gaps = jax.grad(loss, has_aux=True)(weights)
    updates, moments = optimiser.update(gradients, moments)
    return optax.apply_updates(weights, updates), moments, jnp.abs(gaps).max()


moments, history = optimiser.init(weights), []
for step in range(STEPS):
    tokens, drawn, rewards = rollouts()
    llm.release_cache()  # a large model's trainer would need the memory
    weights, moments, gap = train(weights, moments, tokens, drawn, rewards)
    llm.update_weights(weights)

    history.append((rewards.mean(), float(gap), llm.stats.compilations))
    if step % 10 == 0 or step == STEPS - 1:
        line = "step {:2}: reward {:.2f}, logprob gap {:.0e}, {} compilations"
        print(line.format(step, *history[-1]))
