"""`LLM.warmup` on Llama-3.2-1B's shape, with an empty cache and then in a later process."""

import tempfile
import time
from typing import Any

from benchmarks import decode, serving
from benchmarks.support import llama_1b, record
from jax_infer.models import Llama


def warm_up(cache: str) -> dict[str, Any]:
    llm, start = decode.load(Llama, llama_1b.CONFIG, cache), time.perf_counter()
    llm.warmup(progress=False)
    return {"seconds": round(time.perf_counter() - start, 1), "programs": llm.stats.compilations}


def measure() -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as cache:
        return {state: serving.in_new_process(warm_up, cache) for state in ("empty", "filled")}


if __name__ == "__main__":
    record.run("warmup", measure)
