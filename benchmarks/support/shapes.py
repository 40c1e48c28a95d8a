"""The models' shapes on which engines are compared, and their sizes."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from benchmarks.support import bamba_9b, llama_1b, qwen3_8b
from benchmarks.support.families import FAMILIES, FULL, LINEAR, SLIDING

BYTES = 2  # of a bfloat16


class Shape(NamedTuple):
    """A model that gets random bfloat16 weights."""

    name: str
    config: dict[str, Any]
    kv_cache_bytes: int  # enough for every workload without preemption

    @property
    def attention_layers(self) -> Sequence[int]:
        """The other layers are recurrent."""
        kinds = self.config.get("layer_types", [FULL] * self.config["num_hidden_layers"])
        attending = [index for index, kind in enumerate(kinds) if kind != LINEAR]
        return list(self.config.get("attn_layer_indices", attending))

    @property
    def state_bytes(self) -> int:
        """Of one request's recurrent states, in float32."""
        heads, head_dim, _, state_size = self._mixer
        return 4 * self._recurrent_layers * heads * head_dim * state_size

    @property
    def layer_parameters(self) -> int:
        """In the matrices that a token goes through, in all the layers."""
        c, (heads, head_dim, groups, state_size) = self.config, self._mixer
        gates = (
            c["model_type"] == "qwen3_5_text"
        )  # one for each query, and two for a delta net head
        attention = (2 + gates) * c["num_attention_heads"] + 2 * c["num_key_value_heads"]
        mixer = heads * (3 * head_dim + 1 + gates) + 2 * groups * state_size
        mlp = 3 * c["intermediate_size"]
        if "num_experts" in c:
            mlp = 3 * c["moe_intermediate_size"] * c["num_experts_per_tok"] + c["num_experts"]
        widths = len(self.attention_layers) * attention * c["head_dim"]
        widths += self._recurrent_layers * mixer + c["num_hidden_layers"] * mlp
        return int(c["hidden_size"] * widths)

    @property
    def head_parameters(self) -> int:
        return int(self.config["vocab_size"] * self.config["hidden_size"])

    @property
    def weight_bytes(self) -> int:
        embeddings = self.head_parameters * (1 if self.config["tie_word_embeddings"] else 2)
        return BYTES * int(self.layer_parameters + self.other_experts(np.inf) + embeddings)

    def other_experts(self, tokens: float) -> float:
        """The parameters that so many evenly routed tokens reach beyond one token's."""
        if "num_experts" not in (c := self.config):
            return 0
        experts, top_k = c["num_experts"], c["num_experts_per_tok"]
        reached = experts * (1 - (1 - top_k / experts) ** max(tokens, 1))
        each = 3 * c["hidden_size"] * c["moe_intermediate_size"]
        return float(c["num_hidden_layers"] * (reached - top_k) * each)

    def keys_seen(self, lengths: np.ndarray) -> float:
        """By all the tokens of sequences of these lengths, summed over the layers."""

        def triangles(sides: np.ndarray) -> float:
            return float((sides * (sides + 1) / 2).sum())

        sliding = self.config.get("layer_types", []).count(SLIDING)
        unseen = triangles(np.maximum(lengths - self.config.get("sliding_window", 0), 0))
        return len(self.attention_layers) * triangles(lengths) - sliding * unseen

    @property
    def _recurrent_layers(self) -> int:
        return int(self.config["num_hidden_layers"] - len(self.attention_layers))

    @property
    def _mixer(self) -> list[int]:
        """Mamba2's heads, their size, its groups and its state's size, or those of a delta net."""
        mamba = "mamba_n_heads", "mamba_d_head", "mamba_n_groups", "mamba_d_state"
        delta = "num_value_heads", "value_head_dim", "num_key_heads", "key_head_dim"
        keys = mamba if mamba[0] in self.config else [f"linear_{key}" for key in delta]
        return [self.config.get(key, 0) for key in keys]


def _whole(name: str, kinds: list[str], kv_cache_gib: int, **changes: Any) -> Shape:
    layers = {"num_hidden_layers": len(kinds), "layer_types": kinds}
    return Shape(name, FAMILIES[name].config | layers | changes, kv_cache_gib * 2**30)


SHAPES = {
    "1b": Shape("Llama-3.2-1B", llama_1b.CONFIG, 6 * 2**30),
    "8b": Shape("Qwen3-8B", qwen3_8b.CONFIG, 23 * 2**30),
    "bamba": Shape("Bamba-9B", bamba_9b.CONFIG, 34 * 2**30),
    "experts": _whole("Qwen3-30B-A3B", [FULL] * 48, 13),
    "delta": _whole("Qwen3.5-9B", [LINEAR, LINEAR, LINEAR, FULL] * 8, 24),
    "gemma": _whole("Gemma 3 12B", ([SLIDING] * 5 + [FULL]) * 8, 56, tie_word_embeddings=True),
}
