"""The engine's latency under mixed traffic and on long prompts, on Llama-3.2-1B's shape."""

import concurrent.futures
import multiprocessing
import tempfile
import time
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from benchmarks.support import llama_1b, record
from benchmarks.support.workloads import LIMITS
from jax_infer import LLM, SamplingParams
from jax_infer.engine import CompletionOutput
from jax_infer.models import Llama

MIXED_REQUESTS = 1000
MIXED_SETTINGS: list[dict[str, Any]] = [
    {"temperature": 0},
    {"temperature": 0.8, "top_k": 50, "top_p": 0.9, "repetition_penalty": 1.1},
    {"top_p": 0.9, "seed": 1, "logprobs": 0},
    {"min_p": 0.05, "frequency_penalty": 0.5, "presence_penalty": 0.5},
    {"top_k": 20, "logprobs": 5, "logit_bias": {5: 2}, "bad_words": [[7, 8]], "min_tokens": 1},
]
LONG_PROMPTS = 3277, 32_768


def load(cache: str, **limits: Any) -> LLM:
    model = Llama(llama_1b.CONFIG, rngs=nnx.Rngs(0), dtype=jnp.bfloat16)
    return LLM(model, seed=0, enable_prefix_caching=False, compilation_cache=cache, **limits)


def asking(tokens: int, **settings: Any) -> SamplingParams:
    return SamplingParams(max_tokens=tokens, ignore_eos=True, **settings)


def timed(
    llm: LLM, prompts: list[list[int]], params: Sequence[SamplingParams]
) -> tuple[float, list[CompletionOutput]]:
    start = time.perf_counter()
    outputs = [result.outputs[0] for result in llm.generate(prompts, params, progress=False)]
    seconds = time.perf_counter() - start
    if [len(output.token_ids) for output in outputs] != [p.max_tokens for p in params]:
        raise AssertionError("a request did not get its max_tokens")
    return seconds, outputs


def mixed(llm: LLM) -> dict[str, Any]:
    lengths = np.random.default_rng(0).lognormal(np.log([[256], [128]]), 1, (2, MIXED_REQUESTS))
    ins, outs = np.clip(lengths, 1, [[3072], [1024]]).astype(int).tolist()
    params = [asking(n, **MIXED_SETTINGS[i % len(MIXED_SETTINGS)]) for i, n in enumerate(outs)]
    return under_load(llm, ins, params)


def under_load(llm: LLM, ins: Sequence[int], params: Sequence[SamplingParams]) -> dict[str, Any]:
    """All the requests arrive at once. Latencies are the median and the 99th percentile."""
    before = llm.stats.compilations
    seconds, outputs = timed(llm, llama_1b.prompts(ins), params)
    outs = [len(output.token_ids) for output in outputs]

    def milliseconds(times: Any) -> list[float]:
        return np.round(1e3 * np.percentile(times, [50, 99]), 1).tolist()

    return {
        "tokens_in": sum(ins),
        "tokens_out": sum(outs),
        "seconds": round(seconds, 2),
        "tokens_per_second": round(sum(outs) / seconds),
        "first_token_ms": milliseconds([output.token_seconds[0] for output in outputs]),
        "between_tokens_ms": milliseconds(
            np.concatenate([np.diff(output.token_seconds) for output in outputs])
        ),
        "compilations": llm.stats.compilations - before,
    }


def mixed_traffic(cache: str) -> dict[str, Any]:
    llm = load(cache, **LIMITS)
    llm.warmup(progress=False)
    return {"mixed": mixed(llm)}


def long_prompts(cache: str) -> dict[str, Any]:
    """The peak only ever rises, so the shorter prompt goes first."""
    llm = load(cache, max_model_len=LONG_PROMPTS[-1] + 64, kv_cache_bytes=2**33)
    memory, rows = jax.devices()[0].memory_stats, []
    resting = memory()["bytes_in_use"]
    for length in LONG_PROMPTS:
        _, (_, (output,)) = (timed(llm, llama_1b.prompts([length]), [asking(64)]) for _ in range(2))
        rows.append(
            {
                "tokens": length,
                "first_token_ms": round(1e3 * output.token_seconds[0], 1),
                # The mean, since a dispatch brings several tokens at once.
                "per_token_ms": round(1e3 * np.diff(output.token_seconds).mean(), 2),
                "resting_bytes": resting,
                "peak_bytes": memory()["peak_bytes_in_use"],
            }
        )
    return {"long": rows}


def in_new_process(work: Callable[[str], dict[str, Any]], cache: str) -> dict[str, Any]:
    context = multiprocessing.get_context("spawn")
    with concurrent.futures.ProcessPoolExecutor(1, context) as pool:
        results = pool.submit(work, cache).result()
    print(results, flush=True)
    return results


def measure() -> dict[str, Any]:
    results: dict[str, Any] = {}
    with tempfile.TemporaryDirectory() as cache:
        for work in (mixed_traffic, long_prompts):
            results |= in_new_process(work, cache)
    return results


if __name__ == "__main__":
    record.run("serving", measure)
