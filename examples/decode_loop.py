"""A decode loop of your own: one `lax.scan`, different settings in each row, and no engine."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np

from jax_infer import BatchState, SamplingParams, sample

TEXT = "the cat sat on the mat . the cat sat on the cat . the cat saw the dog sat on the mat ."
STEPS = 9

# The model is a table of which word follows which. Yours would also carry its KV cache.
words = sorted(set(TEXT.split()))
ids = {word: index for index, word in enumerate(words)}
counts = np.full((len(words), len(words)), 0.01, np.float32)
for word, following in itertools.pairwise(TEXT.split()):
    counts[ids[word], ids[following]] += 1
weights = jnp.log(counts)

rows = {
    "greedy": SamplingParams(temperature=0),
    "penalised": SamplingParams(temperature=0, frequency_penalty=2),
    "top-p": SamplingParams(top_p=0.9, seed=1),
    "no cats": SamplingParams(temperature=0, bad_words=[[ids["cat"]]]),
    "at least 6 words": SamplingParams(min_tokens=6, logit_bias={ids["."]: 100}),
    "few words": SamplingParams(allowed_token_ids=[ids[w] for w in ("the", "dog", "sat", "on")]),
}


@jax.jit
def decode(weights: jax.Array, state: BatchState) -> BatchState:
    def step(state: BatchState, _: None) -> tuple[BatchState, None]:
        last = jnp.take_along_axis(state.token_ids, state.seq_lens[:, None] - 1, axis=1)[:, 0]
        _out, state = sample(weights[last], state)  # finished rows stay as they are
        return state, None

    return jax.lax.scan(step, state, length=STEPS)[0]


state = BatchState.create(
    [[ids["the"]]] * len(rows),
    list(rows.values()),
    vocab_size=len(words),
    max_len=1 + STEPS,
    eos_token_ids=[ids["."]],
    key=jax.random.key(0),
)
for name, tokens in zip(rows, decode(weights, state).token_ids.tolist(), strict=True):
    print(f"{name}: {' '.join(words[token] for token in tokens if token >= 0)}")
