"""An architecture that is not built in: GPT-2, in `LLM`, from Flax's layers and `Attention`."""

import json
from pathlib import Path
from typing import Any

import huggingface_hub
import jax
import jax.numpy as jnp
from flax import nnx
from safetensors.numpy import load_file

from jax_infer import LLM, SamplingParams
from jax_infer.models import Attention, Batch, CacheSize
from jax_infer.testing import check_model

NAME = "openai-community/gpt2"


class Block(nnx.Module):
    def __init__(self, width: int, heads: int, eps: float, rngs: nnx.Rngs) -> None:
        self.ln_1 = nnx.LayerNorm(width, epsilon=eps, rngs=rngs)
        self.ln_2 = nnx.LayerNorm(width, epsilon=eps, rngs=rngs)
        self.attn = nnx.Dict(
            c_attn=nnx.Linear(width, 3 * width, rngs=rngs),
            c_proj=nnx.Linear(width, width, rngs=rngs),
        )
        self.mlp = nnx.Dict(
            c_fc=nnx.Linear(width, 4 * width, rngs=rngs),
            c_proj=nnx.Linear(4 * width, width, rngs=rngs),
        )
        self.attention = Attention(heads, width // heads)

    def __call__(self, x: jax.Array, batch: Batch, cache: Any) -> tuple[jax.Array, Any]:
        qkv = self.attn["c_attn"](self.ln_1(x)).reshape(len(x), 3, self.attention.num_heads, -1)
        q, k, v = jnp.unstack(qkv, axis=1)
        attended, cache = self.attention(q, k, v, batch, cache)
        x += self.attn["c_proj"](attended.reshape(x.shape))
        return x + self.mlp["c_proj"](nnx.gelu(self.mlp["c_fc"](self.ln_2(x)))), cache


class GPT2(nnx.Module):
    def __init__(self, config: dict[str, Any], rngs: nnx.Rngs) -> None:
        width, eps = config["n_embd"], config["layer_norm_epsilon"]
        self.max_positions, self.eos_token_ids = config["n_positions"], (config["eos_token_id"],)
        self.wte = nnx.Embed(config["vocab_size"], width, rngs=rngs)
        self.wpe = nnx.Embed(self.max_positions, width, rngs=rngs)
        self.h = nnx.List(
            Block(width, config["n_head"], eps, rngs) for _ in range(config["n_layer"])
        )
        self.ln_f = nnx.LayerNorm(width, epsilon=eps, rngs=rngs)

    def __call__(self, batch: Batch, caches: Any = None) -> tuple[jax.Array, Any]:
        x, updated = self.wte(batch.token_ids) + self.wpe(batch.positions), []
        for block, cache in zip(self.h, caches or [None] * len(self.h), strict=True):
            x, cache = block(x, batch, cache)
            updated.append(cache)
        return x, updated

    def logits(self, hidden: jax.Array) -> jax.Array:
        return self.wte.attend(self.ln_f(hidden))

    def create_caches(self, size: CacheSize) -> list[Any]:
        return [block.attention.create_cache(size) for block in self.h]


def pretrained() -> GPT2:
    """Its modules are named as the checkpoint's, and its matrices are stored as Flax has them."""
    config_file, weights_file = (
        huggingface_hub.hf_hub_download(NAME, file) for file in ("config.json", "model.safetensors")
    )
    config, tensors = json.loads(Path(config_file).read_bytes()), load_file(weights_file)
    model = nnx.eval_shape(lambda: GPT2(config, nnx.Rngs(0)))
    for (*path, name), parameter in nnx.to_flat_state(state := nnx.state(model)):
        stored = ".".join([*map(str, path), "bias" if name == "bias" else "weight"])
        parameter.set_value(jnp.asarray(tensors[stored]))
    nnx.update(model, state)
    return model


if __name__ == "__main__":
    check_model(model := pretrained())
    llm = LLM(model, tokenizer=NAME)
    prompt = "The best thing about the sea is"
    (result,) = llm.generate(prompt, SamplingParams(top_p=0.9, seed=0, max_tokens=32))
    print(prompt + result.outputs[0].text)
