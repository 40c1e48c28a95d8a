"""gpt-oss-20b's shape, as a checkpoint in MXFP4 with random weights."""

import json
import math
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
from safetensors.numpy import save_file

from benchmarks.support.engines import EMBEDDING_STD
from benchmarks.support.families import FAMILIES, FULL, SLIDING

CONFIG = FAMILIES["gpt-oss-20b"].config | {
    "architectures": ["GptOssForCausalLM"],
    "dtype": "bfloat16",
    "num_hidden_layers": 24,
    "layer_types": [SLIDING, FULL] * 12,
    "num_experts_per_tok": 4,
    "swiglu_limit": 7.0,
    "quantization_config": {"quant_method": "mxfp4"},
}
_PERIOD = 2**22 + 15  # a prime. A large tensor repeats so many values, which is quick to make.
_BLOCK, _SCALE = 32, 120  # so that an expert's weights are about as large as the others


def write_checkpoint(folder: Path, config: dict[str, Any] = CONFIG) -> None:
    """A file for each layer, and one for the rest."""
    rng, hidden = np.random.default_rng(0), config["hidden_size"]

    def normal(*shape: int, std: float = 0.02) -> np.ndarray:
        values = rng.normal(0, std, min(math.prod(shape), _PERIOD))
        return np.resize(values.astype(ml_dtypes.bfloat16), shape)

    def layer() -> dict[str, np.ndarray]:
        experts, width = config["num_local_experts"], config["intermediate_size"]
        q, kv = (config[f"num_{n}_heads"] * config["head_dim"] for n in ("attention", "key_value"))
        own = {f"{name}_layernorm.weight": ones for name in ("input", "post_attention")}
        own["self_attn.sinks"] = normal(config["num_attention_heads"])
        dense = {"q": (q, hidden), "k": (kv, hidden), "v": (kv, hidden), "o": (hidden, q)}
        dense = {f"self_attn.{name}_proj": shape for name, shape in dense.items()}
        for name, shape in (dense | {"mlp.router": (experts, hidden)}).items():
            own |= {f"{name}.weight": normal(*shape), f"{name}.bias": normal(shape[0])}
        for name, outputs, inputs in (("gate_up", 2 * width, hidden), ("down", hidden, width)):
            name, blocks = f"mlp.experts.{name}_proj", (experts, outputs, inputs // _BLOCK)
            codes = rng.integers(0, 256, _PERIOD, np.uint8)
            own[f"{name}_blocks"] = np.resize(codes, (*blocks, _BLOCK // 2))
            own[f"{name}_scales"] = np.full(blocks, _SCALE, np.uint8)
            own[f"{name}_bias"] = normal(experts, outputs)
        return own

    def save(part: str, tensors: dict[str, np.ndarray]) -> None:
        save_file(tensors, folder / (file := f"model-{part}.safetensors"))
        files.update(dict.fromkeys(tensors, file))

    folder.mkdir()
    files: dict[str, str] = {}
    ones, vocabulary = np.ones(hidden, ml_dtypes.bfloat16), (config["vocab_size"], hidden)
    for index in range(config["num_hidden_layers"]):
        save(str(index), {f"model.layers.{index}.{name}": x for name, x in layer().items()})
    rest = {"model.embed_tokens.weight": normal(*vocabulary, std=EMBEDDING_STD)}
    save("rest", rest | {"model.norm.weight": ones, "lm_head.weight": normal(*vocabulary)})
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    (folder / "config.json").write_text(json.dumps(config))
