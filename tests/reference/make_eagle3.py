"""Write tiny EAGLE-3 heads for tiny/llama, and what vLLM drafts with them (CPU, float32).

    pip install vllm==0.26.0 transformers==5.17.0
    python make_eagle3.py [--out DIR]

In each expected.json:

* ``aux_layers`` is in the order in which the states are joined. Number i is the input of the
  target's layer i, so 0 is the embedding and 3 is what goes into the final norm.
* ``token_ids`` is a prompt and then the target's greedy next token.
* ``drafts`` are the head's greedy guesses at what follows, as ids of the target's vocabulary.
* ``logprobs[i]`` is log_softmax of the head's logits at ``drafts[i]``.
"""

import argparse
import json
import math
import tempfile
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import vllm.platforms
import vllm.utils.torch_utils
from safetensors.torch import save_file
from vllm.platforms.cpu import CpuPlatform

# The wheel is built for CUDA. The modules below read these two as they are imported.
vllm.platforms.current_platform = CpuPlatform()
vllm.utils.torch_utils.PIN_MEMORY = False

from vllm import distributed  # noqa: E402
from vllm.config import VllmConfig, set_current_vllm_config  # noqa: E402
from vllm.engine.arg_utils import EngineArgs  # noqa: E402
from vllm.model_executor.layers.attention import Attention  # noqa: E402
from vllm.v1.spec_decode import llm_base_proposer  # noqa: E402
from vllm.v1.worker.cpu_model_runner import CPUModelRunner  # noqa: E402

Json = dict[str, Any]
Weights = dict[str, torch.Tensor]

TARGET = Path(__file__).parent / "tiny" / "llama"
TARGET_WIDTH = 64
VOCAB = 257
PROMPT_LENGTHS = (2, 17, 63, 64, 65, 130)
DRAFTS = 4
MIN_MARGIN = 0.05  # prompts are redrawn until no greedy choice is closer to a tie than this

# ------------------------------------------------------------------ the heads

LAYER = {
    "model_type": "llama",
    "vocab_size": VOCAB,
    "hidden_size": TARGET_WIDTH,
    "intermediate_size": 96,
    "hidden_act": "silu",
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "rms_norm_eps": 0.01,  # neither a default nor the target's, so that a mix-up shows
}


def speculators_config(layer: Json, **options: Any) -> Json:
    return {
        "architectures": ["Eagle3Speculator"],
        "speculators_model_type": "eagle3",
        "speculators_config": {
            "algorithm": "eagle3",
            "default_proposal_method": "greedy",
            "proposal_methods": [{"proposal_type": "greedy", "speculative_tokens": 3}],
            "verifier": {"architectures": ["LlamaForCausalLM"], "name_or_path": "tiny/llama"},
        },
        "torch_dtype": "bfloat16",
        "transformer_layer_config": {**LAYER, "attention_bias": False, "rope_scaling": None}
        | layer,
        **options,
    }


HEADS = {
    "original": {
        "architectures": ["LlamaForCausalLM"],
        **LAYER,
        "draft_vocab_size": 96,
        "rope_theta": 300.0,
        "tie_word_embeddings": False,
        "torch_dtype": "float16",
    },
    "speculators": speculators_config(
        {"head_dim": 16, "rope_theta": 5000.0},
        draft_vocab_size=120,
        target_hidden_size=None,
        norm_before_residual=True,
        eagle_aux_hidden_state_layer_ids=[1, 2, 3],
    ),
    "options": speculators_config(
        {
            "model_type": "qwen3",
            "num_hidden_layers": 2,
            "hidden_size": 48,
            "head_dim": 32,
            "rope_theta": 2000.0,
        },
        draft_vocab_size=VOCAB,
        target_hidden_size=TARGET_WIDTH,
        norm_before_residual=False,
        norm_before_fc=True,
        fc_norm=True,
        norm_output=True,
        eagle_aux_hidden_state_layer_ids=[3, 0, 2],
    ),
}


def weight_shapes(config: Json) -> dict[str, tuple[int, ...]]:
    original = "transformer_layer_config" not in config
    layer = config.get("transformer_layer_config", config)
    width, inner = layer["hidden_size"], layer["intermediate_size"]
    head_dim = layer.get("head_dim", width // layer["num_attention_heads"])
    queries, keys = head_dim * layer["num_attention_heads"], head_dim * layer["num_key_value_heads"]
    shapes = {
        "fc": (width, 3 * TARGET_WIDTH),
        "norm": (width,),
        "lm_head": (config["draft_vocab_size"], width),
    }
    if not original:
        shapes["embed_tokens"] = (VOCAB, width)
    if config.get("norm_before_fc"):
        shapes["input_norm"] = (3 * TARGET_WIDTH,)
    if config.get("fc_norm"):
        shapes |= {f"fc_norm.{i}": (TARGET_WIDTH,) for i in range(3)}
    for i in range(layer["num_hidden_layers"]):
        inputs = 2 * width if i == 0 else width
        parts = {
            "input_layernorm": (width,),
            "hidden_norm": (width,),  # every layer has one, but only the first uses it
            "post_attention_layernorm": (width,),
            "self_attn.q_proj": (queries, inputs),
            "self_attn.k_proj": (keys, inputs),
            "self_attn.v_proj": (keys, inputs),
            "self_attn.o_proj": (width, queries),
            "mlp.gate_proj": (inner, width),
            "mlp.up_proj": (inner, width),
            "mlp.down_proj": (width, inner),
        }
        if layer["model_type"] == "qwen3":
            parts |= {"self_attn.q_norm": (head_dim,), "self_attn.k_norm": (head_dim,)}
        prefix = "midlayer" if original else f"layers.{i}"
        shapes |= {f"{prefix}.{name}": shape for name, shape in parts.items()}
    return {f"{name}.weight": shape for name, shape in shapes.items()}


def random_weight(name: str, shape: tuple[int, ...], rng: torch.Generator) -> torch.Tensor:
    normal = torch.randn(shape, generator=rng)
    if "norm" in name:
        return 1.0 + 0.3 * normal
    if "embed" in name or "lm_head" in name:
        return 0.3 * normal
    gain = 1.5 if "q_proj" in name or "k_proj" in name else 1.0
    return gain * normal / math.sqrt(shape[-1])


def save_head(config: Json, path: Path, rng: torch.Generator) -> None:
    dtype = getattr(torch, config["torch_dtype"])
    weights: Weights = {
        name: random_weight(name, shape, rng).to(dtype)
        for name, shape in weight_shapes(config).items()
    }
    if (size := config["draft_vocab_size"]) < VOCAB:
        kept = torch.randperm(VOCAB, generator=rng)[:size].sort().values
        weights["d2t"] = kept - torch.arange(size)  # offsets, not ids
        weights["t2d"] = torch.isin(torch.arange(VOCAB), kept)
    path.mkdir(parents=True, exist_ok=True)
    (path / "config.json").write_text(json.dumps(config, indent=2) + "\n")
    if "transformer_layer_config" in config:
        save_file(weights, path / "model.safetensors", metadata={"format": "pt"})
    else:
        torch.save(weights, path / "pytorch_model.bin")


# ------------------------------------------- stand-ins for two compiled kernels

KV: dict[str, list[torch.Tensor]] = {}  # by layer, for the one sequence in progress


def attend(layer: Attention, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
    """Causal attention, for a whole prompt or for one more token."""

    def by_head(x: torch.Tensor) -> torch.Tensor:
        return x.unflatten(-1, (-1, layer.head_size)).transpose(-2, -3)

    seen = KV.setdefault(layer.layer_name, [])
    seen.append(torch.stack([k, v]))
    keys, values = by_head(torch.cat(seen, dim=1))
    out = torch.nn.functional.scaled_dot_product_attention(
        by_head(q), keys, values, is_causal=len(seen) == 1, scale=layer.impl.scale, enable_gqa=True
    )
    return out.transpose(0, 1).flatten(1)


def advance(positions_1d: torch.Tensor, out_clamped_positions: torch.Tensor, **_: Any) -> None:
    """Move to the next position. There are no pages to keep track of."""
    out_clamped_positions.copy_(positions_1d + 1)


# ------------------------------------------------------------------ running vLLM


def vllm_config(head: Path) -> VllmConfig:
    return EngineArgs(
        model=str(TARGET),
        dtype="float32",
        skip_tokenizer_init=True,
        enforce_eager=True,
        compilation_config={"custom_ops": ["none"]},  # each op's plain PyTorch form
        speculative_config={
            "method": "eagle3",
            "model": str(head),
            "num_speculative_tokens": DRAFTS,
        },
    ).create_engine_config()


def run_case(runner: CPUModelRunner, prompt: torch.Tensor) -> tuple[Json, float]:
    """One case, and how near its closest greedy choice is to a tie."""
    KV.clear()
    positions = torch.arange(len(prompt))
    hidden, aux = runner.model(prompt, positions)
    rows = [runner.model.compute_logits(hidden[-1:])[0]]
    next_token = rows[0].argmax()[None]
    batch = mock.MagicMock(  # one sequence, with no pages
        batch_size=lambda: 1,
        query_start_loc=torch.tensor([0, len(prompt)]),
        max_seq_len=len(prompt),
        slot_mapping=positions,
    )
    with runner.drafter.model.logits_processor.register_forward_hook(
        lambda _module, _inputs, logits: rows.append(logits[0])
    ):
        drafts = runner.drafter.propose(
            num_speculative_tokens=DRAFTS,
            target_token_ids=prompt,
            target_positions=positions,
            target_hidden_states=torch.cat(aux, dim=-1),
            next_token_ids=next_token.int(),
            token_indices_to_sample=None,
            common_attn_metadata=batch,
            sampling_metadata=None,
        )
    case = {
        "token_ids": prompt.tolist() + next_token.tolist(),
        "drafts": drafts[0].tolist(),
        "logprobs": [float(f"{row.log_softmax(-1).max():.9g}") for row in rows[1:]],
    }
    return case, min(float(-row.topk(2).values.diff()) for row in rows)


def draw_case(runner: CPUModelRunner, length: int, rng: torch.Generator) -> Json:
    for _ in range(200):
        case, margin = run_case(runner, torch.randint(VOCAB, (length,), generator=rng))
        if margin >= MIN_MARGIN and len(set(case["drafts"])) == DRAFTS:
            return case
    raise RuntimeError(f"no varied, tie-free drafts at prompt length {length}")


def expected(head: Path, rng: torch.Generator) -> Json:
    config = vllm_config(head)
    with set_current_vllm_config(config), tempfile.TemporaryDirectory() as scratch:
        distributed.init_distributed_environment(1, 0, f"file://{scratch}/store", 0, "gloo")
        distributed.initialize_model_parallel()
        runner = CPUModelRunner(config, torch.device("cpu"))
        runner.load_model()
        runner.drafter.block_size = config.cache_config.block_size
        cases = [draw_case(runner, length, rng) for length in PROMPT_LENGTHS]
        distributed.destroy_model_parallel()
        distributed.destroy_distributed_environment()
    # The target collects states as it goes, whatever the order in which they were asked for.
    layers = sorted(runner.model.model.aux_hidden_state_layers)
    return {"vllm": vllm.__version__, "aux_layers": layers, "cases": cases}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--out", type=Path, default=Path(__file__).parent / "eagle3")
    args = parser.parse_args()
    torch.set_num_threads(1)  # a fixed order of summation, so reruns are identical
    torch.ops._C.silu_and_mul = None  # a compiled op that is looked up but never called
    with (
        torch.no_grad(),
        mock.patch.object(Attention, "forward", attend),
        mock.patch.object(
            llm_base_proposer, "eagle_step_update_slot_mapping_and_metadata", advance
        ),
    ):
        for seed, (name, config) in enumerate(HEADS.items()):
            path, rng = args.out / name, torch.Generator().manual_seed(seed)
            save_head(config, path, rng)
            (path / "expected.json").write_text(json.dumps(expected(path, rng)) + "\n")


if __name__ == "__main__":
    main()
