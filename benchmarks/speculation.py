"""What speculation gains or loses on real weights: SmolLM2-360M, one request at a time.

It runs on a CPU too. The 135M model drafts answers to questions, and n-grams draft edited texts.
"""

import argparse
import time
from collections.abc import Iterator
from typing import Any

from benchmarks.support import record
from jax_infer import LLM, SamplingParams
from jax_infer.models import from_pretrained

TARGET, DRAFT = (f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("360M", "135M"))
TEMPERATURES, MAX_TOKENS, MAX_MODEL_LEN, RUNS = (0.0, 0.8), 128, 1024, 3

QUESTIONS = [
    "Why is the sky blue?",
    "Write a Python function that tells whether a number is prime.",
    "Give me a simple recipe for pancakes.",
    "Explain what a hash table is, and when to use one.",
]
EDITS = [
    "Fix the spelling in this text, and change nothing else:\n\nThe libary opens at nine on "
    "weekdays and at ten on Saturdays. Members may borrow up to eight books for three weeks, and "
    "can renew them twice unless someone else has asked for them. Childern under twelve must come "
    "with an adult. The reading room on the second floor is for quiet study, and food is not "
    "alowed there.",
    "Rename the variable `t` to `total` in this code:\n\n```python\ndef mean_of_positive(values):\n"
    "    t = 0\n    count = 0\n    for value in values:\n        if value > 0:\n            t += "
    'value\n            count += 1\n    if count == 0:\n        raise ValueError("no positive '
    'values")\n    return t / count\n```',
    "Rewrite this message with Thursday in place of Monday:\n\nDear all, the planning meeting will "
    "be on Monday at two o'clock in the small conference room. Please bring the figures for the "
    "last quarter and a list of the open questions from your team. If you cannot come on Monday, "
    "send your notes the day before, so that we can read them out.",
    'Change the port to 9090 in this JSON, and give all of it back:\n\n{\n  "name": "inventory",\n'
    '  "port": 8080,\n  "workers": 4,\n  "timeout_seconds": 30,\n  "log_level": "info",\n  '
    '"features": ["search", "export", "reports"]\n}',
]
TASKS: dict[str, tuple[list[str], dict[str, Any]]] = {
    "questions": (QUESTIONS, {"method": "draft_model", "model": DRAFT}),
    "edits": (EDITS, {"method": "ngram"}),
}


def answer(llm: LLM, prompts: list[str], temperature: float) -> dict[str, Any]:
    """The outputs, and what they took, with their prefills."""
    llm.reset_prefix_cache()
    before, began, outputs = llm.stats, time.perf_counter(), []
    for seed, prompt in enumerate(prompts):
        params = SamplingParams(temperature=temperature, seed=seed, max_tokens=MAX_TOKENS)
        (result,) = llm.chat([{"role": "user", "content": prompt}], params, progress=False)
        outputs.append(result.outputs[0].token_ids)
    seconds, after = round(time.perf_counter() - began, 3), llm.stats
    if after.compilations != before.compilations:
        raise AssertionError("a program was compiled after the warm-up")
    names = "generated_tokens", "draft_rounds", "draft_tokens", "accepted_tokens"
    counts = {name: getattr(after, name) - getattr(before, name) for name in names}
    return counts | {"seconds": seconds, "outputs": outputs}


def compare(engines: dict[str, LLM], prompts: list[str], temperature: float) -> dict[str, Any]:
    """The engines take turns, so that drift touches all alike. The counts are those of one run."""
    turns = [
        {n: answer(llm, prompts, temperature) for n, llm in engines.items()} for _ in range(RUNS)
    ]
    figures = {}
    for name in engines:
        same = [turn[name]["outputs"] == turn["plain"]["outputs"] for turn in turns]
        counts = {key: value for key, value in turns[0][name].items() if key != "outputs"}
        seconds = [turn[name]["seconds"] for turn in turns]
        figures[name] = counts | {"seconds": seconds, "same_tokens": all(same)}
    return figures


def measure() -> Iterator[dict[str, Any]]:
    target = from_pretrained(TARGET, max_positions=MAX_MODEL_LEN)

    def start(config: dict[str, Any] | None) -> LLM:
        limits: dict[str, Any] = {"max_num_seqs": 1, "max_num_batched_tokens": 256}
        llm = LLM(target, tokenizer=TARGET, speculative_config=config, **limits)
        llm.warmup(progress=False)
        return llm

    plain = start(None)
    for task, (prompts, config) in TASKS.items():
        fixed, adaptive = start(config | {"adaptive": False}), start(config)
        engines = {"plain": plain, "fixed": fixed, "adaptive": adaptive}
        for temperature in TEMPERATURES:
            row = {"task": task, "method": config["method"], "temperature": temperature}
            row |= compare(engines, prompts, temperature)
            print(row, flush=True)
            yield row


if __name__ == "__main__":
    args = record.parse(
        "speculation", argparse.ArgumentParser(description=__doc__), needs_gpu=False
    )
    record.write("speculation", args, list(measure()))
