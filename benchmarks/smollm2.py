"""Published weights through the kernels: SmolLM2-135M-Instruct's logprobs against transformers'."""

import json
from pathlib import Path
from typing import Any

from benchmarks import agreement
from benchmarks.support import random_model, record
from jax_infer.checkpoint.files import Checkpoint

REFERENCE = Path(__file__).parent.parent / "tests" / "reference" / "smollm2.json"


def measure() -> list[dict[str, Any]]:
    reference = json.loads(REFERENCE.read_text("utf-8"))
    checkpoint = Checkpoint(reference["model"])
    checkpoint.weight_files()
    prompts = [case["prompt_token_ids"] for case in reference["cases"]]
    folder = checkpoint.folder
    references = {d: random_model.in_transformers(folder, d) for d in ("float32", "bfloat16")}
    rows = [
        agreement.compare(folder, d, references, prompts, agreement.KERNELS) for d in references
    ]
    print(rows, flush=True)
    if not all(row["agrees"] for row in rows):
        raise AssertionError(f"not as expected: {rows}")
    return [{"rope_base": "right"} | row for row in rows]


if __name__ == "__main__":
    record.run("smollm2", measure)
