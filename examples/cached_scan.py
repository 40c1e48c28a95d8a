"""A built-in model with its KV cache, in a `lax.scan` of your own: one program, and no engine."""

from typing import Any

import jax
from flax import nnx

from jax_infer import BatchState, SamplingParams, sample
from jax_infer.models import DecodeCache, Llama, next_logits

VOCAB, NEW_TOKENS, MAX_LEN = 100, 8, 12
CONFIG = {
    "vocab_size": VOCAB,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "initializer_range": 0.3,
}


@nnx.jit
def generate(model: Llama, state: BatchState) -> BatchState:
    def step(carry: Any, _: None) -> tuple[Any, None]:
        tokens, state, cache = carry
        logits, cache = next_logits(model, tokens, cache)  # a finished row's -1 is skipped
        out, state = sample(logits, state)
        return (out.token_ids, state, cache), None

    cache = DecodeCache.create(model, batch_size=len(state.token_ids), max_len=MAX_LEN)
    carry, _ = step((state.token_ids, state, cache), None)  # the prefill, of the padded prompts
    (_, state, _), _ = jax.lax.scan(step, carry, length=NEW_TOKENS - 1)
    return state


model = Llama(CONFIG, rngs=nnx.Rngs(0))  # or from_pretrained(name)
prompts = [[1, 2, 3], [4]]
params = [
    SamplingParams(temperature=0, max_tokens=NEW_TOKENS),
    SamplingParams(seed=1, max_tokens=3),
]
state = generate(model, BatchState.create(prompts, params, vocab_size=VOCAB, max_len=MAX_LEN))
for row in state.token_ids.tolist():
    print([token for token in row if token >= 0])
