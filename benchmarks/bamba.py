"""Bamba-9B's shape: a few layers against transformers, and 1,000 requests through all of them."""

import functools
import tempfile
from typing import Any

import jax.numpy as jnp
from flax import nnx

from benchmarks import agreement, bamba_9b, record, serving
from jax_infer import LLM
from jax_infer.models import Bamba
from jax_infer.ops.implementation import Implementation

CACHE_BYTES = 36 * 10**9  # the states of 256 requests take 32 GB
MAX_MODEL_LEN = 4096
KERNELS = "apply_rope", "segment_ids", "mamba2_scan"


def agree(_: str) -> dict[str, Any]:
    return {"agreement": agreement.measure(bamba_9b.FEW_LAYERS, KERNELS, "pallas")}


def serve(implementation: Implementation | None, cache: str) -> dict[str, Any]:
    model = Bamba(
        bamba_9b.CONFIG, rngs=nnx.Rngs(0), dtype=jnp.bfloat16, max_positions=MAX_MODEL_LEN
    )
    llm = LLM(
        model,
        seed=0,
        max_num_seqs=256,
        kv_cache_bytes=CACHE_BYTES,
        implementation=implementation,
        compilation_cache=cache,
    )
    llm.warmup(progress=False)
    ins, outs = bamba_9b.lengths()
    row = serving.under_load(llm, ins, [serving.asking(n) for n in outs])
    row |= {"preemptions": llm.stats.preemptions, "implementations": llm.implementations}
    return {implementation or "default": row}


def measure() -> dict[str, Any]:
    results: dict[str, Any] = {}
    with tempfile.TemporaryDirectory() as cache:
        results |= serving.in_new_process(agree, cache)
        for implementation in ("pallas", None):
            results |= serving.in_new_process(functools.partial(serve, implementation), cache)
    return results


if __name__ == "__main__":
    record.run("bamba", measure)
