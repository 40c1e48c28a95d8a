"""Where a decode step's time goes, on two small shapes."""

from typing import Any

import jax.numpy as jnp
from flax import nnx

from benchmarks import serving
from benchmarks.support import llama_1b, qwen3_06b, record, steps
from benchmarks.support.shapes import SHAPES
from benchmarks.support.timer import trace
from benchmarks.support.workloads import LIMITS
from jax_infer import LLM
from jax_infer.models import Llama, Qwen3

KV_CACHE_BYTES = SHAPES["1b"].kv_cache_bytes


def load(family: Any, config: dict[str, Any], cache: str | None = None) -> LLM:
    model = family(
        config, rngs=nnx.Rngs(0), dtype=jnp.bfloat16, max_positions=LIMITS["max_model_len"]
    )
    memory: dict[str, Any] = {"kv_cache_bytes": KV_CACHE_BYTES, "enable_prefix_caching": False}
    return LLM(model, seed=0, compilation_cache=cache, **memory, **LIMITS)


def uniform(llm: LLM, batch: int, tokens: int) -> dict[str, Any]:
    """As many tokens out as in: the wall time, and a decode step's profile."""
    work = llm, llama_1b.prompts([tokens] * batch), [serving.asking(tokens)] * batch
    seconds, outputs = sorted((serving.timed(*work) for _ in range(3)), key=lambda run: run[0])[1]
    _, decodes = steps.prompt_and_decode_steps(trace(lambda: serving.timed(*work)[0]))
    # The profiler slows the host, so the time from step to step comes from a run without it.
    heard = outputs[-1].token_seconds
    return {
        "seconds": round(seconds, 3),
        "tokens_per_second": round(batch * tokens / seconds),
        "step_us": round(1e6 * (heard[-1] - heard[-1 - len(decodes)]) / len(decodes), 1),
        "profile": steps.profile(decodes),
    }


def measure() -> dict[str, Any]:
    """The slowest of a workload's three calls is the one that compiles."""
    llama, qwen3 = load(Llama, llama_1b.CONFIG), load(Qwen3, qwen3_06b.CONFIG)
    return {
        "single": uniform(llama, 1, 256),
        "batch": uniform(llama, 256, 128),
        "qwen3_single": uniform(qwen3, 1, 256),
    }


if __name__ == "__main__":
    record.run("decode", measure)
