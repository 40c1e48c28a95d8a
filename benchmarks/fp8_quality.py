"""What FP8 weights and the FP8 cache do to SmolLM2's logprobs. It needs no GPU.

The text is the start of the longest topics of Python's language reference, as `help` shows them.
"""

import argparse
from pydoc_data.topics import topics
from typing import Any

import numpy as np

from benchmarks.support import record
from jax_infer import LLM, SamplingParams

MODELS = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct"
PASSAGES, TOKENS = 8, 1024
FORMS: dict[str, dict[str, Any]] = {
    "float32": {},
    "bfloat16": {"dtype": "bfloat16"},
    "FP8 weights": {"quantization": "fp8"},
    "FP8 cache": {"kv_cache_dtype": "fp8"},
    "both": {"quantization": "fp8", "kv_cache_dtype": "fp8"},
}


def read(model: str, **options: Any) -> tuple[np.ndarray, np.ndarray]:
    """For each token of the text but a passage's first, its logprob and the likeliest token."""
    limits: Any = {"max_num_seqs": 1, "max_model_len": TOKENS + 1}
    llm = LLM(model, **{"dtype": "float32"} | limits | options)
    texts = sorted(set(topics.values()), key=len)[-PASSAGES:]
    prompts = [llm.get_tokenizer().encode(text)[:TOKENS] for text in texts]
    logprobs, likeliest = [], []
    for result in llm.generate(prompts, SamplingParams(max_tokens=1, prompt_logprobs=1)):
        for token, entry in zip(result.prompt_token_ids, result.prompt_logprobs or (), strict=True):
            if entry:
                logprobs.append(entry[token].logprob)
                likeliest.append(next(t for t, own in entry.items() if own.rank == 1))
    return np.array(logprobs), np.array(likeliest)


def measure(model: str) -> list[dict[str, Any]]:
    results = {name: read(model, **options) for name, options in FORMS.items()}
    exact, expected = results["float32"]
    return [
        {
            "model": model.partition("/")[2],
            "form": name,
            "perplexity": round(float(np.exp(-logprobs.mean())), 3),
            "mean_error": round(float(np.abs(logprobs - exact).mean()), 4),
            "p99_error": round(float(np.quantile(np.abs(logprobs - exact), 0.99)), 3),
            "same_likeliest": round(float((likeliest == expected).mean()), 4),
        }
        for name, (logprobs, likeliest) in results.items()
    ]


if __name__ == "__main__":
    args = record.parse("fp8_quality", argparse.ArgumentParser(), needs_gpu=False)
    record.write("fp8_quality", args, [row for model in MODELS for row in measure(model)])
