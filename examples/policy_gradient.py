"""Reinforcement learning in one process: `LLM` makes the rollouts, and optax trains the same model.

A tiny Llama learns to count on from its prompt. It is rewarded for each token that is one more than
the token before.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

from jax_infer import LLM, SamplingParams
from jax_infer.models import Batch, Llama

VOCAB, NEW_TOKENS, SAMPLES, STEPS = 10, 4, 16, 40
CONFIG = {
    "vocab_size": VOCAB,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}
PROMPTS = [[token] for token in range(VOCAB)]
# Processed logprobs are those of the distribution that each token was drawn from.
PARAMS = SamplingParams(n=SAMPLES, max_tokens=NEW_TOKENS, logprobs=0, logprobs_mode="processed")

model = Llama(CONFIG, rngs=nnx.Rngs(0), max_positions=1 + NEW_TOKENS)
llm = LLM(model, seed=0, max_num_seqs=len(PROMPTS) * SAMPLES)
graph, weights, *tables = nnx.split(model, nnx.Param, ...)
optimiser = optax.adam(0.01)


def rollouts() -> tuple[np.ndarray, np.ndarray]:
    """Each sequence with its prompt, and the logprobs of its new tokens."""
    pairs = [(r, output) for r in llm.generate(PROMPTS, PARAMS) for output in r.outputs]
    sequences = [result.prompt_token_ids + output.token_ids for result, output in pairs]
    drawn = [[c.logprob for step in out.logprobs or () for c in step.values()] for _, out in pairs]
    return np.array(sequences), np.array(drawn)


def logprobs(weights: Any, sequences: jax.Array) -> jax.Array:
    """The same, from the forward pass that trains. It needs no cache."""
    policy, (count, length) = nnx.merge(graph, weights, *tables), sequences.shape
    hidden, _ = policy(Batch.pack(sequences.ravel(), jnp.full(count, length)))
    every = jax.nn.log_softmax(policy.logits(hidden)).reshape(count, length, VOCAB)
    return jnp.take_along_axis(every[:, :-1], sequences[:, 1:, None], axis=2)[..., 0]


@functools.partial(jax.jit, donate_argnums=(0, 1))
def train(weights: Any, moments: Any, sequences: jax.Array, advantages: jax.Array) -> Any:
    def loss(weights: Any) -> tuple[jax.Array, jax.Array]:
        own = logprobs(weights, sequences)
        return -(advantages * own).mean(), own

    gradients, own = jax.grad(loss, has_aux=True)(weights)
    updates, moments = optimiser.update(gradients, moments)
    return optax.apply_updates(weights, updates), moments, own


moments, history = optimiser.init(weights), []
for step in range(STEPS):
    sequences, drawn = rollouts()
    llm.release_cache()  # a large model's trainer would need the memory
    rewards = np.diff(sequences) % VOCAB == 1
    weights, moments, own = train(weights, moments, sequences, rewards - rewards.mean())
    llm.update_weights(weights)

    gap = float(np.abs(own - drawn).max())
    history.append((rewards.mean(), gap, llm.stats.compilations))
    if step % 5 == 0 or step == STEPS - 1:
        print(
            "step {:2}: reward {:.2f}, logprob gap {:.0e}, {} compilations".format(
                step, *history[-1]
            )
        )
