"""Qwen3-8B's shape in bfloat16, in FP8 and with LoRA adapters, and gpt-oss-20b's in MXFP4.

The engines run one after the other. With adapters, each request has one of eight in turn, and
each of those has rank 16 on every projection.
"""

import itertools
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import save_file

from benchmarks.support import engines, gpt_oss_20b
from benchmarks.support.shapes import SHAPES, Shape
from benchmarks.support.workloads import LIMITS
from benchmarks.versus_vllm import compare

WORKLOADS = "single", "batch", "prefill"
ADAPTERS, RANK = 8, 16
_SECONDS = 2.5  # for each workload
_GPT_OSS = Shape("gpt-oss-20b", gpt_oss_20b.CONFIG, 8 * 2**30)
_GPT_OSS_BYTES = 28 * 2**30  # with its cache and scratch memory
_WEIGHT_BYTES = "weight_bytes"  # the file in which the engine's process leaves that figure


def write_adapter(config: dict[str, Any], folder: Path, seed: int) -> Path:
    hidden, mlp, rng = (
        config["hidden_size"],
        config["intermediate_size"],
        np.random.default_rng(seed),
    )
    q, kv = (config[f"num_{n}_heads"] * config["head_dim"] for n in ("attention", "key_value"))
    sizes = {"self_attn.q": (hidden, q), "self_attn.k": (hidden, kv), "self_attn.v": (hidden, kv)}
    sizes |= {"self_attn.o": (q, hidden), "mlp.down": (mlp, hidden)}
    sizes |= {"mlp.gate": (hidden, mlp), "mlp.up": (hidden, mlp)}
    tensors = {
        f"model.layers.{layer}.{name}_proj.lora_{factor}.weight": rng.standard_normal(shape, "f")
        / 50
        for layer in range(config["num_hidden_layers"])
        for name, (inputs, outputs) in sizes.items()
        for factor, shape in (("A", (RANK, inputs)), ("B", (outputs, RANK)))
    }
    folder.mkdir()
    save_file(tensors, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(f'{{"r": {RANK}}}')
    return folder


def in_bfloat16(shape: Shape, folder: str, **options: Any) -> engines.Generate:
    return engines.generating(engines.jax_infer_llm(shape, engines.gpu_bytes(), folder, **options))


def in_fp8(shape: Shape, folder: str) -> engines.Generate:
    return in_bfloat16(shape, folder, quantization="fp8")


def vllm_in_fp8(shape: Shape, folder: str) -> engines.Generate:
    return engines.start_vllm(shape, folder, quantization="fp8")


def with_adapters(shape: Shape, folder: str) -> engines.Generate:
    options: Any = {"enable_lora": True, "max_loras": ADAPTERS, "max_lora_rank": RANK}
    llm = engines.jax_infer_llm(shape, engines.gpu_bytes(), folder, **options)
    from jax_infer import LoRARequest, SamplingParams

    paths = (write_adapter(shape.config, Path(folder, str(i)), i) for i in range(ADAPTERS))
    adapters = [LoRARequest(path.name, 1, path) for path in paths]

    def generate(prompts: list[list[int]], settings: list[dict[str, Any]]) -> Sequence[Any]:
        params = [SamplingParams(**own) for own in settings]
        each = list(itertools.islice(itertools.cycle(adapters), len(prompts)))
        return list(llm.generate(prompts, params, progress=False, lora_request=each))

    return generate


def in_mxfp4(shape: Shape, folder: str) -> engines.Generate:
    engines.reserve(_GPT_OSS_BYTES / engines.gpu_bytes())
    import jax

    from jax_infer import LLM
    from jax_infer.models import from_pretrained

    model = from_pretrained(
        Path(folder, shape.name), dtype="bfloat16", max_positions=LIMITS["max_model_len"]
    )
    Path(folder, _WEIGHT_BYTES).write_text(str(sum(x.nbytes for x in jax.live_arrays())))
    llm = LLM(model, kv_cache_bytes=shape.kv_cache_bytes, compilation_cache=folder, **LIMITS)
    llm.warmup(progress=False)
    return engines.generating(llm)


def vllm_in_mxfp4(shape: Shape, folder: str) -> engines.Generate:
    engines.set_vllm_environment()
    import vllm

    options = engines.vllm_options(shape) | {"load_format": "auto", "skip_tokenizer_init": True}
    return engines.vllm_generating(vllm.LLM(str(Path(folder, shape.name)), **options))


ENGINES: dict[str, tuple[Callable[..., engines.Generate], Shape]] = {
    "bfloat16": (in_bfloat16, SHAPES["8b"]),
    "FP8": (in_fp8, SHAPES["8b"]),
    "vLLM in FP8": (vllm_in_fp8, SHAPES["8b"]),
    "bfloat16 with adapters": (with_adapters, SHAPES["8b"]),
    "MXFP4": (in_mxfp4, _GPT_OSS),
    "vLLM in MXFP4": (vllm_in_mxfp4, _GPT_OSS),
}


def measure() -> dict[str, Any]:
    seconds = {}
    with tempfile.TemporaryDirectory() as folder:
        gpt_oss_20b.write_checkpoint(Path(folder, _GPT_OSS.name))
        for name, (start, shape) in ENGINES.items():
            with engines.Engine(start, shape, folder) as engine:
                engine.wait_until_started()
                seconds[name] = {w: compare({name: engine}, w, _SECONDS)[name] for w in WORKLOADS}
            print(name, seconds[name], flush=True)
        return {"seconds": seconds, "mxfp4_bytes": int(Path(folder, _WEIGHT_BYTES).read_text())}


if __name__ == "__main__":
    from benchmarks.support import record

    record.run("formats", measure, "vllm")
