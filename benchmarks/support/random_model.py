"""A checkpoint with random weights, for both engines to load."""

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


@contextlib.contextmanager
def checkpoint(config: dict[str, Any]) -> Iterator[Path]:
    """A temporary folder with bfloat16 weights, as transformers initialises them."""
    transformers.utils.logging.disable_progress_bar()
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as folder:
        with torch.device(DEVICE):
            parsed = transformers.AutoConfig.for_model(**config)
            model = transformers.AutoModelForCausalLM.from_config(parsed)
        model.to(torch.bfloat16).save_pretrained(folder)
        del model
        yield Path(folder)


def in_transformers(folder: Path, dtype: str) -> Any:
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype).to(DEVICE).eval()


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
