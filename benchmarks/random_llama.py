"""A checkpoint of Llama-3.2-1B's shape with random weights, for both engines to load."""

import contextlib
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from jax_infer.engine import RequestOutput

DEVICE = "cuda"
CONFIG: dict[str, Any] = {
    "vocab_size": 128_256,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "max_position_embeddings": 131_072,
    "rms_norm_eps": 1e-5,
    "tie_word_embeddings": True,
    "bos_token_id": 128_000,
    "eos_token_id": 128_001,
    "rope_parameters": {
        "rope_type": "llama3",
        "rope_theta": 500_000.0,
        "factor": 32.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 8192,
    },
}


@contextlib.contextmanager
def checkpoint() -> Iterator[Path]:
    """A temporary folder with bfloat16 weights, as transformers initialises them."""
    transformers.utils.logging.disable_progress_bar()
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as folder:
        with torch.device(DEVICE):
            config = transformers.LlamaConfig(**CONFIG)
            transformers.LlamaForCausalLM(config).to(torch.bfloat16).save_pretrained(folder)
        yield Path(folder)


def in_transformers(folder: Path, dtype: str) -> Any:
    return transformers.LlamaForCausalLM.from_pretrained(folder, dtype=dtype).to(DEVICE).eval()


def prompts(lengths: Sequence[int]) -> list[list[int]]:
    rng = np.random.default_rng(0)
    return [rng.integers(0, CONFIG["vocab_size"], length).tolist() for length in lengths]


def reported_logprobs(results: Sequence[RequestOutput]) -> np.ndarray:
    steps = [step for result in results for step in result.outputs[0].logprobs or ()]
    return np.array([chosen.logprob for step in steps for chosen in step.values()])


def forced_logprobs(model: Any, results: Sequence[RequestOutput]) -> np.ndarray:
    """What a transformers model gives to the tokens that jax_infer chose."""
    logprobs = []
    for result in results:
        output = result.outputs[0].token_ids
        ids = torch.tensor([result.prompt_token_ids + output], device=DEVICE)
        with torch.no_grad():
            logits = model(ids[:, :-1], logits_to_keep=len(output)).logits[0]
        logprobs += logits.float().log_softmax(-1)[range(len(output)), output].tolist()
    return np.array(logprobs)
