"""A few layers of each family's real shape: agreement with transformers in bfloat16."""

from typing import Any

from benchmarks import agreement
from benchmarks.support import llama_1b, random_model, record
from benchmarks.support.families import FAMILIES

KERNELS = "paged_attention", "ragged_paged_attention", "sample_tokens"


def agree(name: str) -> dict[str, Any]:
    config, kernels = FAMILIES[name]
    lengths, last = agreement.PROMPT_LENGTHS, config["vocab_size"] - 1
    prompts = [[token % last for token in prompt] for prompt in llama_1b.prompts(lengths)]
    with random_model.checkpoint(config) as folder:
        references = {d: random_model.in_transformers(folder, d) for d in ("float32", "bfloat16")}
        row = agreement.compare(folder, "bfloat16", references, prompts, [*KERNELS, *kernels])
    print(name, row, flush=True)
    if not row["agrees"]:
        raise AssertionError(f"{name} does not agree with transformers")
    return {"shape": name} | row


if __name__ == "__main__":
    record.run("families", lambda: list(map(agree, FAMILIES)))
