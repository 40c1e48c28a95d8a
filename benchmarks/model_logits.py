"""A real model's logits: SmolLM2's at each token of its own answers.

`python -m benchmarks.model_logits` saves them ahead, for a machine that cannot reach the model hub.
"""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

from jax_infer import LLM, SamplingParams
from jax_infer.engine.capacity import pages_for
from jax_infer.engine.loading import load as load_model
from jax_infer.models.batch import Batch

FILE = Path(__file__).parent.parent / "build" / "smollm2_logits.npz"
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOKENS = 64
QUESTIONS = (
    "Write a story about a lighthouse.",
    "Why is the sky blue?",
    "Write a Python function that merges two sorted lists.",
    "Suggest names for a bakery, and explain each.",
)


def load() -> np.ndarray:
    if not FILE.exists():
        FILE.parent.mkdir(exist_ok=True)
        np.savez_compressed(FILE, logits=_compute().astype(np.float16))
    with np.load(FILE) as saved:
        return saved["logits"]


def _compute() -> np.ndarray:
    llm, model = LLM(MODEL, seed=0), load_model(MODEL, "float32", None).model
    params = SamplingParams(temperature=0.8, min_tokens=TOKENS, max_tokens=TOKENS)
    logits = []
    for result in llm.chat([[{"role": "user", "content": text}] for text in QUESTIONS], params):
        ids = jnp.array(result.prompt_token_ids + result.outputs[0].token_ids[:-1])
        positions, pages, lengths = jnp.arange(len(ids)), pages_for(len(ids)), jnp.array([len(ids)])
        batch = Batch(
            token_ids=ids,
            positions=positions,
            slots=positions,
            page_table=jnp.arange(pages)[None],
            seq_lens=lengths,
            query_lens=lengths,
            state_slots=jnp.arange(1),
            implementations=dict.fromkeys(llm.implementations, "xla"),
        )
        hidden, _ = model(batch, model.create_caches(pages))
        logits.append(jax.device_get(model.logits(hidden[-TOKENS:])))
    return np.concatenate(logits)


if __name__ == "__main__":
    load()
