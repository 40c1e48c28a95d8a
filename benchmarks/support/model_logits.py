"""A real model's logits: SmolLM2's at each token of its own answers.

`python -m benchmarks.support.model_logits` saves them ahead, for a machine without the model hub.
"""

from pathlib import Path

import jax
import numpy as np

from jax_infer import LLM, SamplingParams
from jax_infer.models import Batch, from_pretrained

FILE = Path(__file__).parents[2] / "build" / "smollm2_logits.npz"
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
    llm, model = LLM(MODEL, seed=0), from_pretrained(MODEL, dtype="float32")
    params = SamplingParams(temperature=0.8, min_tokens=TOKENS, max_tokens=TOKENS)
    logits = []
    for result in llm.chat([[{"role": "user", "content": text}] for text in QUESTIONS], params):
        ids = result.prompt_token_ids + result.outputs[0].token_ids[:-1]
        hidden, _ = model(Batch.pack(np.array(ids), np.array([len(ids)])))
        logits.append(jax.device_get(model.logits(hidden[-TOKENS:])))
    return np.concatenate(logits)


if __name__ == "__main__":
    load()
