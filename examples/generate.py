"""Answer two questions at once, each with its own settings."""

import sys

from jax_infer import LLM, SamplingParams

model = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
questions = {
    "What is the capital of France?": SamplingParams(temperature=0, max_tokens=40),
    "Write a line about the sea.": SamplingParams(top_p=0.9, seed=1, max_tokens=40),
}

llm = LLM(model)
conversations = [[{"role": "user", "content": question}] for question in questions]
results = llm.chat(conversations, list(questions.values()))
for question, result in zip(questions, results, strict=True):
    print(f"{question}\n  {result.outputs[0].text}")
