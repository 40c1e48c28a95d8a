"""Engines for the workloads, each in a process of its own, with the same limits and KV cache."""

import contextlib
import gc
import importlib.util
import inspect
import json
import multiprocessing
import os
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from benchmarks.support.shapes import Shape
from benchmarks.support.workloads import LIMITS, WITH_A_TOKENIZER, WORKLOADS

# From prompts and each one's settings to results in vLLM's form.
Generate: TypeAlias = Callable[[list[list[int]], list[dict[str, Any]]], Sequence[Any]]

_ARCHITECTURES = {"llama": "Llama", "qwen3": "Qwen3", "bamba": "Bamba", "qwen3_moe": "Qwen3Moe"}
_ARCHITECTURES |= {"qwen3_5_text": "Qwen3_5", "gemma3_text": "Gemma3"}
_VLLM_WORKER = "benchmarks.support.vllm_worker.Extension"
# A random model's hidden states grow alike, and would all choose the same few experts. Embeddings
# that are this large swamp the layers' outputs, so a token's experts are a random function of it.
EMBEDDING_STD, ROUTED_TOKENS = 2e4, 8192
_MOST_IMBALANCE = 1.4
_SCRATCH_BYTES, _HYBRID_SCRATCH_BYTES = 5 * 2**30, 7 * 2**30
_HEAD_BYTES = 5 * 2**30  # for a head with its embedding, and the engine's copy of it
_ADAPTER_BYTES = 2 * 2**30
_HUNG_AFTER_SECONDS = 90  # well above the longest workload


def gpu_bytes() -> int:
    query = "nvidia-smi", "--id=0", "--query-gpu=memory.total", "--format=csv,noheader,nounits"
    return int(subprocess.check_output(query)) * 2**20


def needed_bytes(shape: Shape) -> int:
    scratch = _HYBRID_SCRATCH_BYTES if shape.state_bytes else _SCRATCH_BYTES
    return shape.weight_bytes + shape.kv_cache_bytes + scratch


def head_config(shape: Shape) -> dict[str, Any]:
    """Of an EAGLE-3 head, as they are published: a Llama's layer, and 32,000 tokens."""
    vocabulary = min(32_000, shape.config["vocab_size"])
    own = {"model_type": "llama", "architectures": ["LlamaForCausalLMEagle3"], "dtype": "bfloat16"}
    return shape.config | own | {"num_hidden_layers": 1, "draft_vocab_size": vocabulary}


def start_jax_infer(
    shape: Shape,
    gpu_bytes: int,
    cache: str,
    checkout: Path | None,
    speculation: dict[str, Any] | None = None,
) -> Generate:
    """`checkout` holds another version of the library. `cache` is for compiled programs.

    With `speculation`, a random EAGLE-3 head drafts.
    """
    if checkout:
        sys.path.insert(0, str(checkout))
    llm = jax_infer_llm(shape, gpu_bytes, cache, speculation)
    if checkout and not Path(inspect.getfile(type(llm))).is_relative_to(checkout):
        raise ValueError(f"{checkout} holds no jax_infer")
    generate = generating(llm)

    def checked(prompts: list[list[int]], settings: list[dict[str, Any]]) -> Sequence[Any]:
        results = generate(prompts, settings)
        if speculation and llm.stats.accepted_tokens > llm.stats.generated_tokens / 100:
            raise AssertionError("a random head's drafts were accepted, which is no real gain")
        return results

    return checked


def reserve(share: float) -> None:
    """So much of the GPU's memory, once JAX starts."""
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "true"
    os.environ["XLA_PYTHON_CLIENT_MEM_FRACTION"] = f"{share:.3f}"


def jax_infer_llm(
    shape: Shape,
    gpu_bytes: int,
    cache: str,
    speculation: dict[str, Any] | None = None,
    **options: Any,
) -> Any:
    """Warmed up, and with no more of the GPU than it needs. JAX must not have started yet."""
    needed = needed_bytes(shape) + (_HEAD_BYTES if speculation else 0)
    needed += shape.layer_parameters if options.get("quantization") else 0  # beside the model's own
    needed += _ADAPTER_BYTES if options.get("enable_lora") else 0
    reserve(needed / gpu_bytes)
    from flax import nnx

    import jax_infer
    from jax_infer import models

    kind = getattr(models, _ARCHITECTURES[shape.config["model_type"]])
    longest = LIMITS["max_model_len"]
    model = kind(shape.config, rngs=nnx.Rngs(0), dtype="bfloat16", max_positions=longest)
    if "num_experts" in shape.config:
        _check_routing(_spread_routing(model))
    options |= {"kv_cache_bytes": shape.kv_cache_bytes, "compilation_cache": cache}
    if speculation:
        # Two flat distributions would often agree, by their shared noise. So the head is greedy.
        config = head_config(shape) | {"logit_scale": 1e4}
        head = models.Eagle3(config, rngs=nnx.Rngs(1), dtype="bfloat16", max_positions=longest)
        options["speculative_config"] = speculation | {"model": head}
    llm = jax_infer.LLM(model, seed=0, **options, **LIMITS)
    llm.warmup(progress=False)
    return llm


def _spread_routing(model: Any) -> list[list[int]]:
    """Returns, for each layer, how many of some tokens each expert gets."""
    from jax_infer import ops

    model.embed_tokens.embedding[...] *= EMBEDDING_STD / model.config.initializer_range
    x, top_k = model.embed_tokens.embedding[:ROUTED_TOKENS], model.config.num_experts_per_tok
    logits = (layer.mlp.gate(layer.post_attention_layernorm(x)) for layer in model.layers)
    return [np.bincount(np.ravel(ops.select_experts(own, top_k)[1])).tolist() for own in logits]


def _check_routing(loads: list[list[int]]) -> None:
    print(f"experts get {np.min(loads)} to {np.max(loads)} of {ROUTED_TOKENS} tokens", flush=True)
    if np.max(loads) > _MOST_IMBALANCE * np.mean(loads):
        raise AssertionError("the routing is not even")


def generating(llm: Any, **always: Any) -> Generate:
    from jax_infer import SamplingParams

    def generate(prompts: list[list[int]], settings: list[dict[str, Any]]) -> Sequence[Any]:
        params = [SamplingParams(**own, **always) for own in settings]
        return list(llm.generate(prompts, params, progress=False))

    return generate


def start_vllm(shape: Shape, folder: str, drafts: int | None = None, **more: Any) -> Generate:
    set_vllm_environment()
    import vllm

    def saved(name: str, config: dict[str, Any]) -> str:
        (own := Path(folder, name)).mkdir(exist_ok=True)
        (own / "config.json").write_text(json.dumps(config))
        return str(own)

    if drafts:
        head = {"method": "eagle3", "model": saved("eagle3", head_config(shape))}
        more["speculative_config"] = head | {"num_speculative_tokens": drafts}
    if drafts or "num_experts" in shape.config:
        more["worker_extension_cls"] = _VLLM_WORKER
    if shape.config["model_type"] == "qwen3_5_text":
        has_flashinfer = importlib.util.find_spec("flashinfer") is not None
        more["gdn_prefill_backend"] = "flashinfer" if has_flashinfer else "triton"
        more["language_model_only"] = True
    llm = vllm.LLM(
        saved("target" if drafts else "model", vllm_config(shape)),
        skip_tokenizer_init=True,
        **more,
        **vllm_options(shape),
    )
    if "num_experts" in shape.config:
        _check_routing(llm.collective_rpc("spread_routing", args=(EMBEDDING_STD, ROUTED_TOKENS))[0])
    return vllm_generating(llm)


def vllm_generating(llm: Any) -> Generate:
    import vllm

    def generate(prompts: list[list[int]], settings: list[dict[str, Any]]) -> Sequence[Any]:
        params = [vllm.SamplingParams(detokenize=False, **own) for own in settings]
        inputs = [{"prompt_token_ids": prompt} for prompt in prompts]
        return list(llm.generate(inputs, params, use_tqdm=False))

    return generate


def set_vllm_environment() -> None:
    os.environ |= {"HF_HUB_OFFLINE": "1", "VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1"}
    if not vllm_samples_with_flashinfer():
        os.environ["VLLM_USE_FLASHINFER_SAMPLER"] = "0"


def vllm_options(shape: Shape) -> dict[str, Any]:
    """It keeps its defaults: CUDA graphs, compilation, asynchronous scheduling, prefix caching."""
    return LIMITS | {
        "load_format": "dummy",
        "kv_cache_memory_bytes": shape.kv_cache_bytes,
        "mamba_ssm_cache_dtype": "float32" if shape.state_bytes else "auto",
        "gpu_memory_utilization": 0.05,  # only how much has to be free, given the cache's size
    }


def vllm_config(shape: Shape) -> dict[str, Any]:
    """vLLM has no Bamba. Granite's hybrid has the same layers, if it has no experts."""
    config: dict[str, Any] = shape.config | {"dtype": "bfloat16"}
    if config["model_type"] == "qwen3_5_text":  # which it has only with a vision tower, left out
        rope = {"rope_type": "default", "mrope_section": [11, 11, 10], "mrope_interleaved": True}
        text = config | {"rope_parameters": rope | {"partial_rotary_factor": 0.25}}
        architectures = ["Qwen3_5ForConditionalGeneration"]
        return {"model_type": "qwen3_5", "architectures": architectures, "text_config": text}
    if config["model_type"] != "bamba":
        return config | {"architectures": [f"{_ARCHITECTURES[config['model_type']]}ForCausalLM"]}
    return config | {
        "model_type": "granitemoehybrid",
        "architectures": ["GraniteMoeHybridForCausalLM"],
        "layer_types": [
            "full_attention" if layer in shape.attention_layers else "linear_attention"
            for layer in range(config["num_hidden_layers"])
        ],
        "num_local_experts": 0,
        "shared_intermediate_size": config["intermediate_size"],
        "position_embedding_type": "rope",
        "max_position_embeddings": LIMITS["max_model_len"],
        "attention_multiplier": config["head_dim"] ** -0.5,
    }


def vllm_samples_with_flashinfer() -> bool:
    is_installed = importlib.util.find_spec("flashinfer") is not None
    return is_installed and os.environ.get("VLLM_USE_FLASHINFER_SAMPLER") != "0"


class Engine(contextlib.AbstractContextManager["Engine"]):
    """Starts at once, in the background, and then waits without using the GPU until it is timed."""

    def __init__(self, start: Callable[..., Generate], shape: Shape, *options: Any) -> None:
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs, start, shape, options))
        self._process.start()
        theirs.close()
        self._start_seconds: float | None = None

    def wait_until_started(self) -> float:
        """How many seconds the start took."""
        if self._start_seconds is None:
            self._start_seconds = self._answer()
        return self._start_seconds

    def time(self, workload: str, run: int) -> float:
        """Run 0 is the warm-up. Each run has prompts of its own, so that no prefix is cached."""
        self._pipe.send((workload, run))
        if not self._pipe.poll(_HUNG_AFTER_SECONDS):
            raise TimeoutError(f"{workload} has not ended after {_HUNG_AFTER_SECONDS} s")
        return self._answer()

    def __exit__(self, *_: object) -> None:
        self._pipe.close()
        self._process.join(20)
        self._process.terminate()

    def _answer(self) -> float:
        try:
            return float(self._pipe.recv())
        except EOFError:
            raise RuntimeError("an engine has failed: its error is above") from None


def _serve(
    pipe: Connection, start: Callable[..., Generate], shape: Shape, options: Sequence[Any]
) -> None:
    began = time.perf_counter()
    generate = start(shape, *options)
    pipe.send(time.perf_counter() - began)
    while True:
        try:
            name, run = pipe.recv()
        except EOFError:
            return
        pipe.send(_time(generate, shape, name, run))


def _time(generate: Generate, shape: Shape, name: str, run: int) -> float:
    workload, seconds = (WORKLOADS | WITH_A_TOKENIZER)[name], 0.0
    workload = workload if run else workload.warm_up()
    lengths = workload.output_lengths
    settings = [{"max_tokens": n, "ignore_eos": True} | workload.settings for n in lengths]
    histories: list[list[int]] = [[] for _ in lengths]
    for turn in range(workload.turns):
        new = workload.prompts(shape.config["vocab_size"], [run, turn, *name.encode()])
        prompts = [history + own for history, own in zip(histories, new, strict=True)]
        if not turn:
            gc.collect()  # so that no run pays for the garbage of those before it
        began = time.perf_counter()
        results = generate(prompts, settings)
        seconds += time.perf_counter() - began
        got = [[len(output.token_ids) for output in result.outputs] for result in results]
        if got != [[n] * workload.samples for n in lengths]:
            raise AssertionError(f"a request of {name} did not get its max_tokens")
        histories = [[*p, *r.outputs[0].token_ids] for p, r in zip(prompts, results, strict=True)]
        del results  # or freeing them would count towards the next turn
    return seconds
