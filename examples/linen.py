"""`sample` after a Flax Linen model: a small recurrent one, with other settings in each row."""

from typing import Any, cast

import flax.linen as nn
import jax
import jax.numpy as jnp

from jax_infer import BatchState, SamplingParams, sample

VOCAB, WIDTH, STEPS = 50, 32, 8


class Recurrent(nn.Module):
    @nn.compact
    def __call__(self, memory: jax.Array, tokens: jax.Array) -> tuple[jax.Array, jax.Array]:
        memory, hidden = nn.GRUCell(WIDTH)(memory, nn.Embed(VOCAB, WIDTH)(tokens))
        return memory, nn.Dense(VOCAB)(hidden)


rows = {
    "greedy": SamplingParams(temperature=0),
    "no repeats": SamplingParams(temperature=0, presence_penalty=2),
    "even": SamplingParams(seed=0, top_p=0.9, allowed_token_ids=range(0, VOCAB, 2)),
}
model, first, blank = Recurrent(), jnp.ones(len(rows), int), jnp.zeros((len(rows), WIDTH))
variables = model.init(jax.random.key(0), blank, first)


@jax.jit
def generate(variables: Any, state: BatchState) -> jax.Array:
    def step(carry: Any, _: None) -> tuple[Any, jax.Array]:
        memory, tokens, state = carry
        memory, logits = cast(Any, model.apply(variables, memory, tokens))
        out, state = sample(logits, state)
        return (memory, out.token_ids, state), out.token_ids

    return jax.lax.scan(step, (blank, first, state), length=STEPS)[1].T


state = BatchState.create(
    [[1]] * len(rows), list(rows.values()), vocab_size=VOCAB, max_len=1 + STEPS
)
for name, tokens in zip(rows, generate(variables, state).tolist(), strict=True):
    print(f"{name}: {tokens}")
