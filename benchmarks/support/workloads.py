"""The workloads on which engines are compared, and the least time that each could take."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from benchmarks.support.shapes import BYTES, Shape

LIMITS: dict[str, Any] = {
    "max_model_len": 4096,
    "max_num_seqs": 256,
    "max_num_batched_tokens": 8192,
}
_WARM_UP_REQUESTS, _WARM_UP_TOKENS = 300, 32  # which fill the batch, and then let it run empty


@dataclasses.dataclass(frozen=True)
class Workload:
    """Requests that arrive together. Each ignores end-of-sequence, so it gets all its tokens.

    With several `turns`, each is one call, whose prompts are the last turn's prompts, its outputs,
    and `prompt_lengths` new tokens.
    """

    prompt_lengths: Sequence[int]
    output_lengths: Sequence[int]
    settings: dict[str, Any] = dataclasses.field(default_factory=dict)  # as both engines name them
    turns: int = 1

    @property
    def samples(self) -> int:
        return int(self.settings.get("n", 1))

    def prompts(self, vocab_size: int, seed: Sequence[int]) -> list[list[int]]:
        rng = np.random.default_rng(seed)
        return [rng.integers(0, vocab_size, length).tolist() for length in self.prompt_lengths]

    def warm_up(self) -> "Workload":
        """What runs first, untimed: the workload itself, or the start of a long queue."""
        if len(self.prompt_lengths) <= _WARM_UP_REQUESTS:
            return self
        outputs = [min(n, _WARM_UP_TOKENS) for n in self.output_lengths[:_WARM_UP_REQUESTS]]
        prompts = self.prompt_lengths[:_WARM_UP_REQUESTS]
        return dataclasses.replace(self, prompt_lengths=prompts, output_lengths=outputs)


class Ceilings(NamedTuple):
    """The most that a GPU was seen to do in a second."""

    bytes: float
    flops: float


def lognormal_lengths(tokens_in: int, tokens_out: int) -> tuple[list[int], list[int]]:
    """Of 1,000 prompts and of their outputs, with a sigma of 1, and scaled to these totals."""
    ins, outs = np.random.default_rng(0).lognormal(0, 1, (2, 1000))
    return _scaled(ins, tokens_in, most=tokens_in), _scaled(outs, tokens_out, most=1024)


def _scaled(draws: np.ndarray, total: int, most: int) -> list[int]:
    lengths = draws
    while abs(lengths.sum() - total) > 1:
        draws = draws * total / lengths.sum()
        lengths = np.clip(draws, 1, most)
    return lengths.round().astype(int).tolist()


_PENALTY = {"repetition_penalty": 1.05}
_FILTERS = {"temperature": 0.8, "top_k": 50, "top_p": 0.9}
_FILTERS |= {"frequency_penalty": 0.1, "presence_penalty": 0.1}
WORKLOADS = {
    "single": Workload([256], [256]),
    "sixteen": Workload([256] * 16, [256] * 16),
    "batch": Workload([256] * 256, [256] * 256, _PENALTY),
    "filters": Workload([256] * 256, [256] * 256, _PENALTY | _FILTERS),
    "rollouts": Workload([1024] * 16, [256] * 16, {"n": 8, "logprobs": 0}),
    "conversations": Workload([256] * 64, [64] * 64, turns=8),
    "prefill": Workload([4000] * 16, [1] * 16),
    "mixed": Workload(*lognormal_lengths(198_000, 196_000)),
}

_FIELDS = {
    "name": {"type": "string", "maxLength": 40},
    "age": {"type": "integer", "minimum": 0, "maximum": 120},
    "role": {"enum": ["author", "editor", "reader"]},
    "is_active": {"type": "boolean"},
}
_RECORD = {"properties": _FIELDS, "required": list(_FIELDS), "additionalProperties": False}
# No output can reach its end. Its strings are bounded, or a random model would never leave one.
_SCHEMA = {"type": "array", "items": _RECORD | {"type": "object"}, "minItems": 100}
_WITH_SCHEMA = _PENALTY | {"structured_outputs": {"json": _SCHEMA}, "ignore_eos": False}
WITH_A_TOKENIZER = {"schema": dataclasses.replace(WORKLOADS["batch"], settings=_WITH_SCHEMA)}


def floor_seconds(shape: Shape, workload: Workload, ceilings: Ceilings) -> float:
    """Prefill is arithmetic. A decode step reads the KV cache, reads and writes any states, and
    either reads the weights or multiplies by them, whichever takes longer. Samples of one prompt
    share its cache, and no turn reads an earlier one again."""
    each = np.array(workload.prompt_lengths) + workload.output_lengths
    return sum(_floor_of_turn(shape, workload, t * each, ceilings) for t in range(workload.turns))


def _floor_of_turn(
    shape: Shape, workload: Workload, before: np.ndarray, ceilings: Ceilings
) -> float:
    config, samples = shape.config, workload.samples
    new, decodes = np.array(workload.prompt_lengths), np.array(workload.output_lengths) - 1
    prompts = before + new
    pairs = shape.keys_seen(prompts) - shape.keys_seen(before)
    attention = 4 * config["head_dim"] * config["num_attention_heads"] * pairs
    prefill = (2 * shape.layer_parameters * new.sum() + attention) / ceilings.flops

    parameters, tokens = shape.layer_parameters + shape.head_parameters, samples * decodes.sum()
    steps = max(decodes.max(), tokens / LIMITS["max_num_seqs"])
    read = steps * (parameters + shape.other_experts(tokens / max(steps, 1))) * BYTES
    weights = max(read / ceilings.bytes, parameters * tokens * 2 / ceilings.flops)
    keys = shape.keys_seen(prompts + decodes) - shape.keys_seen(prompts)
    keys += (samples - 1) * shape.keys_seen(decodes)
    cache = keys * 2 * config["head_dim"] * config["num_key_value_heads"] * BYTES / ceilings.bytes
    states = tokens * 2 * shape.state_bytes / ceilings.bytes
    return float(prefill + weights + cache + states)
