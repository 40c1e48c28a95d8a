"""Do the engine's logprobs agree with transformers', at a real model's size?

The engine samples through its paged decode path. transformers then scores the same tokens in
float32, which is the reference, and in bfloat16, which sets the bar for that dtype. As a control,
the engine runs again with a wrong RoPE base, and has to fail.
"""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from benchmarks.support import llama_1b, random_model, record
from benchmarks.support.timer import trace
from jax_infer import LLM, SamplingParams

PROMPT_LENGTHS = (1, 63, 64, 200, 256, 379, 700, 1500)
NEW_TOKENS = 96
FLOAT32_TOLERANCE = 1e-3
BASE_TOO_SMALL_BY = 50
KERNELS = (
    "split_qkv_into_cache",
    "paged_attention",
    "summarise_logits",
    "sample_tokens",
)


def with_wrong_base(folder: Path) -> Path:
    config, wrong = json.loads((folder / "config.json").read_text()), folder / "wrong_base"
    config["rope_parameters"]["rope_theta"] /= BASE_TOO_SMALL_BY
    wrong.mkdir()
    (wrong / "config.json").write_text(json.dumps(config))
    for file in folder.glob("model*"):
        (wrong / file.name).symlink_to(file)
    return wrong


def compare(
    folder: Path,
    dtype: str,
    references: dict[str, Any],
    prompts: list[list[int]],
    kernels: Sequence[str],
) -> dict[str, Any]:
    limits: dict[str, Any] = {"max_num_seqs": len(prompts), "max_num_batched_tokens": 1024}
    llm = LLM(folder, dtype=dtype, max_model_len=2048, seed=0, **limits)
    params = SamplingParams(max_tokens=NEW_TOKENS, ignore_eos=True, logprobs=0)
    with jax.default_matmul_precision("highest" if dtype == "float32" else None):
        results = llm.generate(prompts, params)
        launches = trace(lambda: llm.generate(prompts, SamplingParams(max_tokens=3)))

    exact = random_model.forced_logprobs(references["float32"], results)
    ours = np.abs(random_model.reported_logprobs(results) - exact)
    row = {"dtype": dtype, "max_error": ours.max(), "mean_error": ours.mean()}
    if dtype == "float32":
        agrees = ours.max() <= FLOAT32_TOLERANCE
    else:
        theirs = np.abs(random_model.forced_logprobs(references[dtype], results) - exact)
        row |= {"transformers_max_error": theirs.max(), "transformers_mean_error": theirs.mean()}
        agrees = ours.max() < 2 * theirs.max() and ours.mean() < 2 * theirs.mean()
    wanted = [*kernels, *["fused_linear"] * (dtype == "bfloat16")]
    if missing := [kernel for kernel in wanted if not any(kernel in x.name for x in launches)]:
        raise AssertionError(f"the default path did not reach {missing} in {dtype}")
    return row | {"agrees": bool(agrees), "kernels_seen": wanted}


def measure(
    config: dict[str, Any] = llama_1b.CONFIG, own_kernels: Sequence[str] = ()
) -> list[dict[str, Any]]:
    rows, prompts = [], llama_1b.prompts(PROMPT_LENGTHS)
    with random_model.checkpoint(config) as folder:
        references = {d: random_model.in_transformers(folder, d) for d in ("float32", "bfloat16")}
        for base, source in (("right", folder), ("wrong", with_wrong_base(folder))):
            for dtype in references:
                row = compare(source, dtype, references, prompts, [*own_kernels, *KERNELS])
                rows.append({"rope_base": base} | row)
                print(rows[-1], flush=True)
    for row in rows:
        if row["agrees"] != (row["rope_base"] == "right"):
            raise AssertionError(f"not as expected: {row}")
    return rows


if __name__ == "__main__":
    record.run("agreement", measure)
