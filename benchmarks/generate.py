"""`LLM.generate` beside transformers' `generate`, on the same weights and prompts."""

import collections
import dataclasses
import re
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchmarks.support import llama_1b, random_model, record
from benchmarks.support.timer import trace
from jax_infer import LLM, SamplingParams
from jax_infer.ops.implementation import Implementation

PROMPTS, PROMPT_TOKENS, NEW_TOKENS = 256, 256, 256
REPETITION_PENALTY = 1.05
LOGPROB_TOLERANCE = 0.05  # on average, between two bfloat16 models


def wall_seconds(generate: Callable[[], int], runs: int) -> list[float]:
    seconds = []
    for _ in range(runs):
        start = time.perf_counter()
        tokens = generate()
        seconds.append(round(time.perf_counter() - start, 3))
        if tokens != PROMPTS * NEW_TOKENS:
            raise AssertionError(f"generated {tokens} tokens, not {PROMPTS * NEW_TOKENS}")
    return seconds


def time_jax_infer(
    folder: Path, reference: Any, prompts: list[list[int]], implementation: Implementation | None
) -> dict[str, Any]:
    llm = LLM(folder, seed=0, enable_prefix_caching=False, implementation=implementation)
    params = SamplingParams(
        repetition_penalty=REPETITION_PENALTY, max_tokens=NEW_TOKENS, ignore_eos=True
    )
    checked = llm.generate(prompts, dataclasses.replace(params, logprobs=0))[:: PROMPTS // 4]
    expected = random_model.forced_logprobs(reference, checked)
    error = np.abs(random_model.reported_logprobs(checked) - expected).mean()
    if not error <= LOGPROB_TOLERANCE:
        raise AssertionError(f"logprobs are {error} from transformers' on average")

    def generate() -> int:
        return sum(len(result.outputs[0].token_ids) for result in llm.generate(prompts, params))

    seconds = wall_seconds(generate, runs=3)
    launches = trace(generate)
    by_kernel: dict[str, float] = collections.defaultdict(float)
    for launch in launches:
        by_kernel[re.sub(r"[_.]\d+$", "", launch.name)] += launch.microseconds / 1e6
    slowest = sorted(by_kernel.items(), key=lambda item: -item[1])[:20]
    return {
        "engine": f"jax_infer, {implementation or 'default'}",
        "implementations": llm.implementations,
        "seconds": seconds,
        "device_seconds": round(sum(by_kernel.values()), 3),
        "launches": len(launches),
        "slowest_kernels": {name: round(total, 4) for name, total in slowest},
    }


def time_transformers(model: Any, prompts: list[list[int]]) -> dict[str, Any]:
    ids = torch.tensor(prompts, device=random_model.DEVICE)

    def generate() -> int:
        out = model.generate(
            ids,
            attention_mask=torch.ones_like(ids),
            do_sample=True,
            top_k=0,
            repetition_penalty=REPETITION_PENALTY,
            max_new_tokens=NEW_TOKENS,
            eos_token_id=None,
        )
        return out[:, PROMPT_TOKENS:].cpu().numel()

    generate()
    return {"engine": "transformers", "seconds": wall_seconds(generate, runs=1)}


def measure() -> list[dict[str, Any]]:
    prompts, rows = llama_1b.prompts([PROMPT_TOKENS] * PROMPTS), []
    with random_model.checkpoint(llama_1b.CONFIG) as folder:
        model = random_model.in_transformers(folder, "bfloat16")
        for implementation in (None, "xla"):
            rows.append(time_jax_infer(folder, model, prompts, implementation))
            print(rows[-1], flush=True)
        rows.append(time_transformers(model, prompts))
        print(rows[-1], flush=True)
    for row in rows:
        row["tokens_per_second"] = round(PROMPTS * NEW_TOKENS / statistics.median(row["seconds"]))
    return rows


if __name__ == "__main__":
    record.run("generate", measure)
