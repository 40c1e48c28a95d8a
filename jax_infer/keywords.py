"""Errors for keywords that vLLM has and jax_infer does not, with what to use in their place."""

import difflib
import functools
import inspect
from collections.abc import Callable
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")

# By what takes their place.
_VLLM_KEYWORDS = {
    "use kv_cache_bytes": "kv_cache_memory_bytes num_gpu_blocks_override",
    "use state_dtype": "mamba_cache_dtype mamba_ssm_cache_dtype",
    "use revision": "tokenizer_revision",
    "use limits=Limits(logprobs=...)": "max_logprobs",
    "use implementation": "attention_backend attention_config",
    "use mesh": "device_ids device",
    "use progress, where there is a progress bar": "use_tqdm",
    "use params": "sampling_params",
    "put it in chat_template_kwargs, with a conversation": "tools add_generation_prompt "
    "continue_final_message",
    'give the prompt as {"prompt_token_ids": ..., "cache_salt": ...}': "cache_salt",
    "give it to SamplingParams": "logprobs_mode",
    "give it to LLM.chat": "chat_template",
    "use SamplingParams(detokenize=False)": "skip_tokenizer_init",
    "give the call a SamplingParams": "generation_config override_generation_config",
    'give the prompt as {"prompt_token_ids": ...}': "prompt_token_ids tokenization_kwargs",
    "cut the prompt's token ids yourself": "truncate_prompt_tokens",
    'give the prompt a "cache_salt" of its own': "skip_reading_prefix_cache",
    "use logit_bias, allowed_token_ids, bad_words or structured_outputs": "logits_processors",
    "use structured_outputs": "guided_decoding",
    "use a grammar": "structural_tag",
    'give the schema "additionalProperties": false': "disable_additional_properties",
    "leave it out, since grammars always go through llguidance": "structured_outputs_config",
    "loop over the handle of LLM.submit": "output_kind",
    "use release_cache(), which needs no option": "enable_sleep_mode",
    "use update_weights(), which needs no option": "weight_transfer_config worker_extension_cls",
    "leave it out, since the host keeps four adapters for each of max_loras": "max_cpu_loras",
    "leave it out, since each key and value gets its scale as it comes": "calculate_kv_scales",
    "give a checkpoint, or build a class of jax_infer.models": "load_format hf_overrides",
    "run `hf auth login`, or set HF_TOKEN": "hf_token",
    "set HF_HOME": "download_dir",
    "leave it out, since no code from a checkpoint is ever run": "trust_remote_code code_revision",
    "leave it out, since this is always on": "enable_chunked_prefill async_scheduling",
    "leave it out, since steps are always compiled": "enforce_eager compilation_config",
    "leave it out, since the tokenizer is always tokenizer.json": "tokenizer_mode",
    "leave it out, since nothing is logged: see LLM.stats": "disable_log_stats",
    "leave it out, since a page always holds 64 tokens": "block_size",
}
_ADVICE = {name: advice for advice, names in _VLLM_KEYWORDS.items() for name in names.split()}


def explaining_keywords(function: Callable[P, T]) -> Callable[P, T]:
    """The function, with a `TypeError` for an unknown keyword that says what to do instead."""
    known = inspect.signature(function).parameters.keys() - {"self"}
    called = function.__qualname__.removesuffix(".__init__")

    @functools.wraps(function)
    def checked(*args: P.args, **keywords: P.kwargs) -> T:
        if unknown := [name for name in keywords if name not in known]:
            faults = (f"{name!r}: {_advice(name, list(known))}" for name in unknown)
            raise TypeError(f"{called} has no keyword {'; nor '.join(faults)}")
        return function(*args, **keywords)

    return checked


def _advice(name: str, known: list[str]) -> str:
    if name in _ADVICE:
        return _ADVICE[name]
    near = difflib.get_close_matches(name, known, 1, cutoff=0.85)
    return f"did you mean {near[0]!r}?" if near else "jax_infer has no equivalent"
