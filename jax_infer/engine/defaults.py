"""The sampling settings that a checkpoint recommends."""

from typing import Any

from jax_infer.models.checkpoint import GENERATION, Checkpoint
from jax_infer.sampling import SamplingParams

_ALWAYS = {"repetition_penalty": "repetition_penalty", "max_new_tokens": "max_tokens"}
_WHEN_SAMPLING = {name: name for name in ("temperature", "top_k", "top_p", "min_p")}
# Keys that change what transformers generates, with the value at which they do not.
_UNSUPPORTED = {
    "bad_words_ids": [],
    "begin_suppress_tokens": [],
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
    "exponential_decay_length_penalty": None,
    "forced_bos_token_id": None,
    "forced_eos_token_id": None,
    "min_length": 0,
    "min_new_tokens": 0,
    "no_repeat_ngram_size": 0,
    "num_beams": 1,
    "num_return_sequences": 1,
    "sequence_bias": [],
    "stop_strings": [],
    "suppress_tokens": [],
    "typical_p": 1,
}


def default_params(checkpoint: Checkpoint, generation: dict[str, Any]) -> SamplingParams:
    given = {key: value for key, value in generation.items() if value is not None}
    if skipped := [key for key, off in _UNSUPPORTED.items() if given.get(key, off) != off]:
        checkpoint.warn(f"jax_infer does not apply {', '.join(skipped)} from {GENERATION}")
    greedy = given.get("do_sample") is False
    names = _ALWAYS if greedy else _ALWAYS | _WHEN_SAMPLING
    settings = {name: given[key] for key, name in names.items() if key in given}
    with checkpoint.reading(GENERATION):
        return SamplingParams(temperature=0.0, **settings) if greedy else SamplingParams(**settings)
