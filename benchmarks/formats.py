"""Qwen3-8B's shape in bfloat16, in FP8 beside vLLM's FP8, and with LoRA adapters.

The engines run one after the other. With adapters, each request has one of eight in turn, and
each of those has rank 16 on every projection.
"""

import argparse
import itertools
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import save_file

from benchmarks.support import engines
from benchmarks.support.shapes import SHAPES, Shape
from benchmarks.versus_vllm import compare

WORKLOADS = "single", "batch", "prefill"
ADAPTERS, RANK = 8, 16
_SECONDS = 2.5  # for each workload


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


ENGINES: dict[str, Callable[..., engines.Generate]] = {
    "bfloat16": in_bfloat16,
    "FP8": in_fp8,
    "vLLM in FP8": vllm_in_fp8,
    "bfloat16 with adapters": with_adapters,
}


def measure(name: str) -> dict[str, list[float]]:
    with (
        tempfile.TemporaryDirectory() as folder,
        engines.Engine(ENGINES[name], SHAPES["8b"], folder) as engine,
    ):
        engine.wait_until_started()
        return {own: compare({name: engine}, own, _SECONDS)[name] for own in WORKLOADS}


if __name__ == "__main__":
    from benchmarks.support import record

    args = record.parse("formats", argparse.ArgumentParser(description=__doc__))
    record.write("formats", args, {name: measure(name) for name in ENGINES}, "vllm")
