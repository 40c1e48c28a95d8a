"""Write reference data for jax_infer, computed by transformers (CPU, float32).

    pip install torch==2.13.0 transformers==5.17.0 safetensors
    python make_reference.py [--out DIR] [--only smollm2 gpt2 tiny rope]

Conventions in every file:

* ``logprobs[i]`` is log_softmax of the raw logits (no penalty) at ``token_ids[i]``.
* ``margins[i]`` is best minus second-best score at step i, after any penalty.
  A token mismatch at a margin below your numerical error is a tie, not a bug.
* ``prompt_logprobs[i]`` is the logprob of prompt token i + 1 given those before.
* EOS never stops a continuation: compare with ``ignore_eos=True``.
"""

import argparse
import copy
import importlib
import json
import math
from pathlib import Path

import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

VERSIONS = {"torch": str(torch.__version__), "transformers": transformers.__version__}


def write_json(path, payload):
    path.parent.mkdir(parents=True, exist_ok=True)
    text = json.dumps({"versions": VERSIONS, **payload}, ensure_ascii=False)
    path.write_text(text + "\n", encoding="utf-8")


def floats(tensor):
    """Nine significant digits: enough to recover each float32 exactly."""
    return [float(f"{x:.9g}") for x in tensor.tolist()]


def logprobs_of(logits, tokens):
    index = torch.tensor(tokens, dtype=torch.long)[:, None]
    return logits.log_softmax(-1).gather(-1, index)[:, 0]


def margins_of(scores):
    top = scores.topk(2).values
    return top[:, 0] - top[:, 1]


def forward(model, tokens):
    """Logits [len(tokens), vocab] of one unpadded sequence, with no cache."""
    return model(torch.tensor([tokens]), use_cache=False).logits[0]


def teacher_forced(model, prompt, tokens):
    """The logits that predict each of ``tokens``, from a single forward pass."""
    return forward(model, prompt + tokens[:-1])[len(prompt) - 1 :]


def greedy_uncached(model, prompt, steps):
    tokens, rows = [], []
    for _ in range(steps):
        rows.append(forward(model, prompt + tokens)[-1])
        tokens.append(int(rows[-1].argmax()))
    return tokens, torch.stack(rows)


def greedy_cached(model, prompt, steps, repetition_penalty=1.0):
    """transformers' own generate(): tokens, raw logits, penalised scores."""
    ids = torch.tensor([prompt])
    out = model.generate(
        ids,
        attention_mask=torch.ones_like(ids),
        do_sample=False,
        use_cache=True,
        max_new_tokens=steps,
        repetition_penalty=repetition_penalty,
        return_dict_in_generate=True,
        output_logits=True,
        output_scores=True,
    )
    tokens = out.sequences[0, len(prompt) :].tolist()
    return tokens, torch.cat(out.logits), torch.cat(out.scores)


# ---------------------------------------------------------------- a. SmolLM2

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOLLM2_STEPS = 32
LONG_PROMPT = (
    "The lighthouse on Karsk Island was built in 1871 by an engineer named Ingrid "
    "Halvorsen, who had never before seen the sea. She arrived in April with twelve "
    "masons, two horses and a crate of French lenses packed in straw. The first "
    "summer was spent cutting a road from the harbour to the northern cliff, and the "
    "second raising a tower of grey granite, thirty-four metres tall. In the autumn "
    "of that year a storm carried away the workshop, the stable and most of the "
    "winter's flour, and the crew lived for nine weeks on salted cod and turnips. "
    "Nobody died, although the cook lost two fingers and, by his own account, his "
    "faith in architecture. The lamp was lit for the first time on a clear night in "
    "February, and fishermen reported seeing it from twenty miles away. For the next "
    "century the light was tended by a single family, who kept a daily log of the "
    "weather, passing ships and migrating birds. Those notebooks, all 212 of them, "
    "are now held by the national archive, where scientists use them to study how "
    "the climate of the northern coast has changed. The station was automated in "
    "1984, and the last keeper moved to the mainland, where he opened a bakery and "
    "complained that the nights were too dark. Today the island receives about four "
    "thousand visitors a year, most of whom come for the puffins.\n\n"
    "Question: Who built the lighthouse, and in what year?\nAnswer:"
)
TEXT_PROMPTS = {
    "one_token": "The",
    "short": "The capital of France is",
    "long": LONG_PROMPT,
    "repetitive": "one two three one two three one two three one two",
    "german": "Die größte Stadt Österreichs ist Wien. Sie liegt an der",
    "chinese": "北京是中国的首都，也是一座",
    "emoji": "My favourite emojis: 🎉🚀👩‍👩‍👧‍👦🇯🇵 🍕🍕 ❤️ 😀😃",
    "code": 'def fibonacci(n: int) -> int:\n    """Return the nth term."""\n',
    "json": '{"name": "Ada Lovelace", "born": 1815, "fields": [',
    "whitespace": "  Q: What is 17 + 25?\r\n\r\n\tA: 17 + 25 = ",
}
CHAT_PROMPTS = {
    "chat": [{"role": "user", "content": "What is the capital of Japan?"}],
    "chat_multi_turn": [
        {"role": "system", "content": "You are a terse pirate."},
        {"role": "user", "content": "My parrot is called Biscuit."},
        {"role": "assistant", "content": "Arr, a fine name."},
        {"role": "user", "content": "Write a short poem about my parrot."},
    ],
}


def smollm2_run(model, tokenizer, prompt, penalty):
    tokens, logits, scores = greedy_cached(model, prompt, SMOLLM2_STEPS, penalty)
    logprobs = logprobs_of(logits, tokens)
    uncached = logprobs_of(teacher_forced(model, prompt, tokens), tokens)
    eos = tokenizer.eos_token_id
    eos_index = tokens.index(eos) if eos in tokens else None
    return {
        "repetition_penalty": penalty,
        "token_ids": tokens,
        "text": tokenizer.decode(tokens),
        "first_eos_index": eos_index,
        "text_until_eos": tokenizer.decode(tokens[:eos_index], skip_special_tokens=True),
        "logprobs": floats(logprobs),
        "margins": floats(margins_of(scores)),
        "uncached_max_logprob_diff": float((logprobs - uncached).abs().max()),
    }


def make_smollm2(out):
    tokenizer = AutoTokenizer.from_pretrained(SMOLLM2)
    model = AutoModelForCausalLM.from_pretrained(
        SMOLLM2, dtype=torch.float32, attn_implementation="eager"
    ).eval()
    model.generation_config.eos_token_id = None
    cases = [{"name": name, "prompt": text} for name, text in TEXT_PROMPTS.items()]
    for name, messages in CHAT_PROMPTS.items():
        text = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
        cases.append({"name": name, "prompt": text, "messages": messages})
    for case in cases:
        prompt = tokenizer(case["prompt"]).input_ids
        case["prompt_token_ids"] = prompt
        case["prompt_logprobs"] = floats(logprobs_of(forward(model, prompt)[:-1], prompt[1:]))
        case["runs"] = [smollm2_run(model, tokenizer, prompt, p) for p in (1.0, 1.3)]
        print(f"smollm2/{case['name']}: {len(prompt)} prompt tokens")
    write_json(
        out / "smollm2.json",
        {
            "model": SMOLLM2,
            "revision": model.config._commit_hash,
            "dtype": "float32",
            "eos_token_id": tokenizer.eos_token_id,
            "cases": cases,
        },
    )


# ------------------------------------------------------- b. tiny checkpoints

VOCAB = 257
PROMPT_LENGTHS = (1, 3, 17, 70, 150)
TINY_STEPS = 16
MIN_MARGIN = 0.02  # prompts are redrawn until no step is closer to a tie than this
MIN_DISTINCT = 10  # ... and the continuation has this many different tokens
MIN_EFFECT = 0.02  # each deliberate bug must move some logprob by this much
MAX_CHECKPOINT_BYTES = 600_000
EPS = 1e-3  # no model's default, so that a hard-coded epsilon shows

COMMON = {
    "vocab_size": VOCAB,
    "bos_token_id": None,
    "eos_token_id": None,
    "pad_token_id": None,
    "tie_word_embeddings": False,
}
ATTENTION = {
    "hidden_size": 64,
    "intermediate_size": 80,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "rms_norm_eps": EPS,
}
MAMBA2 = {
    "model_type": "mamba2",
    "hidden_size": 48,
    "num_hidden_layers": 3,
    "num_heads": 8,
    "head_dim": 12,
    "state_size": 16,
    "n_groups": 1,
    "chunk_size": 16,
    "layer_norm_epsilon": EPS,
}
TINY = {
    "llama": {
        **ATTENTION,
        "model_type": "llama",
        # Has frequencies in all three llama3 bands: kept, blended and divided.
        "rope_parameters": {
            "rope_type": "llama3",
            "rope_theta": 1000.0,
            "factor": 8.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 64,
        },
    },
    "qwen2": {
        **ATTENTION,
        "model_type": "qwen2",
        "hidden_size": 72,
        "num_attention_heads": 6,
        "tie_word_embeddings": True,
        "rope_parameters": {"rope_type": "default", "rope_theta": 5000.0},
    },
    "qwen3": {
        **ATTENTION,
        "model_type": "qwen3",
        "hidden_size": 48,
        "head_dim": 32,
        "rope_parameters": {
            "rope_type": "yarn",
            "rope_theta": 1000.0,
            "factor": 4.0,
            "original_max_position_embeddings": 64,
        },
    },
    "mamba2": MAMBA2,
    # With n_groups > 1 transformers and vLLM disagree: see use_grouped_norm.
    "mamba2_groups": {
        **MAMBA2,
        "num_hidden_layers": 2,
        "n_groups": 2,
        "use_bias": True,
    },
    "bamba": {
        **ATTENTION,
        "model_type": "bamba",
        "intermediate_size": 48,
        "attn_layer_indices": [1],
        "mamba_n_heads": 8,
        "mamba_d_head": 16,
        "mamba_d_state": 12,
        "mamba_n_groups": 1,
        "mamba_chunk_size": 16,
        "rope_parameters": {
            "rope_type": "default",
            "rope_theta": 1000.0,
            "partial_rotary_factor": 0.5,
        },
    },
}


def random_parameter(name, shape, rng):
    """Values at which every parameter matters and attention is peaked."""
    normal = torch.randn(shape, generator=rng)

    def log_spaced(low, high):
        values = torch.logspace(math.log10(low), math.log10(high), shape[0])
        return values[torch.randperm(shape[0], generator=rng)]

    if name.endswith("A_log"):  # heads remember from a few to thousands of tokens
        return log_spaced(0.002, 2.0).log()
    if name.endswith("dt_bias"):
        return log_spaced(0.05, 0.5).expm1().log()
    if name.endswith(".D"):
        return 1.0 + 0.3 * normal
    if name.endswith(".bias"):
        return 0.2 * normal
    if "q_norm" in name or "k_norm" in name:
        return 1.3 + 0.3 * normal
    if "norm" in name:
        return 1.0 + 0.3 * normal
    if "embed" in name or "lm_head" in name:
        return 0.3 * normal
    gain = 1.5 if "q_proj" in name or "k_proj" in name else 1.0
    return gain * normal / math.sqrt(shape[-1])


def save_tiny(spec, path, rng):
    config = AutoConfig.for_model(**copy.deepcopy({**COMMON, **spec}))
    model = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    for name, parameter in model.named_parameters():
        parameter.copy_(random_parameter(name, parameter.shape, rng))
    model.save_pretrained(path)
    size = (path / "model.safetensors").stat().st_size
    if size >= MAX_CHECKPOINT_BYTES:
        raise RuntimeError(f"{path}: {size} bytes is over the limit")


def load_tiny(path):
    return AutoModelForCausalLM.from_pretrained(
        path, dtype=torch.float32, attn_implementation="eager"
    ).eval()


def draw_prompt(model, length, rng):
    for _ in range(200):
        prompt = torch.randint(VOCAB, (length,), generator=rng).tolist()
        tokens, logits = greedy_uncached(model, prompt, TINY_STEPS)
        if margins_of(logits).min() >= MIN_MARGIN and len(set(tokens)) >= MIN_DISTINCT:
            return prompt
    raise RuntimeError(f"no varied, tie-free continuation at prompt length {length}")


def tiny_case(model, prompt):
    tokens, logits = greedy_uncached(model, prompt, TINY_STEPS)
    cached_tokens, cached_logits, _ = greedy_cached(model, prompt, TINY_STEPS)
    difference = cached_logits.log_softmax(-1) - logits.log_softmax(-1)
    return {
        "prompt_token_ids": prompt,
        "prompt_logprobs": floats(logprobs_of(forward(model, prompt)[:-1], prompt[1:])),
        "token_ids": tokens,
        "logprobs": floats(logprobs_of(logits, tokens)),
        "margins": floats(margins_of(logits)),
        "cached_tokens_agree": cached_tokens == tokens,
        "cached_max_logprob_diff": float(difference.abs().max()),
    }


def use_grouped_norm(model):
    """Normalise each Mamba group apart, as vLLM's Mixer2RMSNormGated does.

    transformers' torch path normalises over the whole width whatever n_groups is.
    This patch is ours, so results that use it are not independent references.
    """
    for layer in model.backbone.layers:

        def grouped(x, gate, norm=layer.mixer.norm):
            x = x * torch.nn.functional.silu(gate)
            x = x.unflatten(-1, (model.config.n_groups, -1))
            x = x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + norm.variance_epsilon)
            return norm.weight * x.flatten(-2)

        layer.mixer.norm.forward = grouped
    return model


def broken_models(model):
    """Yield (name, copy of the model with one deliberate bug)."""
    fills = {
        "norm_weights_ignored": ("norm", 1.0),
        "qk_norm_weights_ignored": ("q_norm", 1.0),
        "biases_ignored": (".bias", 0.0),
        "skip_D_ignored": (".D", 0.0),
    }
    for bug, (pattern, value) in fills.items():
        broken = copy.deepcopy(model)
        matches = [p for name, p in broken.named_parameters() if pattern in name]
        for parameter in matches:
            parameter.fill_(value)
        if matches:
            yield bug, broken

    rotary = getattr(model.base_model, "rotary_emb", None)
    if rotary is None:
        return
    broken = copy.deepcopy(model)
    broken.base_model.rotary_emb.inv_freq.zero_()
    yield "positions_ignored", broken
    if rotary.rope_type != "default":
        broken = copy.deepcopy(model)
        plain, _ = rotary.compute_default_rope_parameters(model.config)
        broken.base_model.rotary_emb.inv_freq.copy_(plain)
        yield "rope_scaling_ignored", broken
    if rotary.attention_scaling != 1.0:
        broken = copy.deepcopy(model)
        broken.base_model.rotary_emb.attention_scaling = 1.0
        yield "attention_scaling_ignored", broken


def effect(model, cases):
    """How far ``model`` is from the expected values, teacher-forced."""
    flipped, worst = 0, 0.0
    for case in cases:
        tokens = case["token_ids"]
        logits = teacher_forced(model, case["prompt_token_ids"], tokens)
        flipped += int((logits.argmax(-1) != torch.tensor(tokens)).sum())
        difference = logprobs_of(logits, tokens) - torch.tensor(case["logprobs"])
        worst = max(worst, float(difference.abs().max()))
    return {
        "tokens_flipped": flipped,
        "of": TINY_STEPS * len(cases),
        "max_logprob_diff": round(worst, 4),
    }


def sensitivity(model, cases):
    """Show that the cases catch common bugs, and fail if they do not."""
    effects = {bug: effect(broken, cases) for bug, broken in broken_models(model)}
    longest = cases[-1]
    prompt = longest["prompt_token_ids"]
    edits = {
        "first_of_150_changed": [(prompt[0] + 1) % VOCAB, *prompt[1:]],
        "only_last_64_seen": prompt[-64:],
    }
    for bug, edited in edits.items():
        effects[bug] = effect(model, [{**longest, "prompt_token_ids": edited}])
    weak = {bug: e for bug, e in effects.items() if e["max_logprob_diff"] < MIN_EFFECT}
    if weak:
        raise RuntimeError(f"{model.config.model_type} is insensitive to {weak}")
    return effects


def make_tiny(out):
    for seed, (name, spec) in enumerate(TINY.items()):
        path = out / "tiny" / name
        rng = torch.Generator().manual_seed(seed)
        save_tiny(spec, path, rng)
        model = load_tiny(path)  # expectations come from what is on disk
        prompts = [draw_prompt(model, length, rng) for length in PROMPT_LENGTHS]
        cases = [tiny_case(model, prompt) for prompt in prompts]
        payload = {"cases": cases, "sensitivity": sensitivity(model, cases)}
        if spec.get("n_groups", 1) > 1:
            grouped = use_grouped_norm(load_tiny(path))
            payload["cases_grouped_norm"] = [tiny_case(grouped, p) for p in prompts]
            payload["sensitivity"]["grouped_norm"] = effect(grouped, cases)
        write_json(path / "expected.json", payload)
        agree = all(case["cached_tokens_agree"] for case in cases)
        worst = max(case["cached_max_logprob_diff"] for case in cases)
        print(f"tiny/{name}: cached agrees: {agree}, max logprob diff {worst:.1e}")


# ------------------------------------------------------------------- c. RoPE

ROPE_POSITIONS = (1, 1000, 2047)
DEEPSEEK_YARN = {
    "beta_fast": 32,
    "beta_slow": 1,
    "factor": 40,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
    "original_max_position_embeddings": 4096,
    "type": "yarn",
}
DEEPSEEK = {
    "model_type": "deepseek_v3",
    "hidden_size": 7168,
    "num_attention_heads": 128,
    "qk_rope_head_dim": 64,
    "max_position_embeddings": 163840,
    "rope_theta": 10000,
    "rope_scaling": DEEPSEEK_YARN,
}
LLAMA = {"model_type": "llama", "hidden_size": 4096, "num_attention_heads": 32}
# The keys that bear on RoPE, in the pre-v5 spelling of published config.json files.
ROPE_CONFIGS = {
    "llama3.1": {
        **LLAMA,
        "max_position_embeddings": 131072,
        "rope_theta": 500000.0,
        "rope_scaling": {
            "factor": 8.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 8192,
            "rope_type": "llama3",
        },
    },
    "qwen2.5_yarn": {
        "model_type": "qwen2",
        "hidden_size": 3584,
        "num_attention_heads": 28,
        "max_position_embeddings": 32768,
        "rope_theta": 1000000.0,
        "rope_scaling": {
            "factor": 4.0,
            "original_max_position_embeddings": 32768,
            "type": "yarn",
        },
    },
    "deepseek_v3_yarn": DEEPSEEK,
    # Invented: in the real config the two mscales are equal and cancel out.
    "deepseek_yarn_unequal_mscale": {
        **DEEPSEEK,
        "rope_scaling": {**DEEPSEEK_YARN, "mscale_all_dim": 0.707},
    },
    "gpt_oss_yarn": {
        "model_type": "gpt_oss",
        "hidden_size": 2880,
        "num_attention_heads": 64,
        "head_dim": 64,
        "max_position_embeddings": 131072,
        "rope_theta": 150000,
        "rope_scaling": {
            "beta_fast": 32.0,
            "beta_slow": 1.0,
            "factor": 32.0,
            "original_max_position_embeddings": 4096,
            "rope_type": "yarn",
            "truncate": False,
        },
    },
    # Phi-3's layout (original length at top level, no factor); invented factors.
    "phi3_longrope": {
        "model_type": "phi3",
        "hidden_size": 3072,
        "num_attention_heads": 32,
        "max_position_embeddings": 131072,
        "original_max_position_embeddings": 4096,
        "rope_theta": 10000.0,
        "rope_scaling": {
            "long_factor": [round(1.03 * 1.092**i, 2) for i in range(48)],
            "short_factor": [round(1.05 + 0.04 * i, 2) for i in range(48)],
            "type": "longrope",
        },
    },
    "linear": {  # no rope_theta: the default of 10000 applies
        **LLAMA,
        "max_position_embeddings": 4096,
        "rope_scaling": {"factor": 4.0, "type": "linear"},
    },
    "dynamic": {
        **LLAMA,
        "max_position_embeddings": 4096,
        "rope_theta": 10000.0,
        "rope_scaling": {"factor": 2.0, "type": "dynamic"},
    },
    "phi_partial_rotary": {
        "model_type": "phi",
        "hidden_size": 2048,
        "num_attention_heads": 32,
        "max_position_embeddings": 2048,
        "partial_rotary_factor": 0.5,
        "rope_theta": 10000.0,
        "rope_scaling": None,
    },
    "bamba_implicit_partial_rotary": {  # transformers supplies the factor of 0.5
        "model_type": "bamba",
        "hidden_size": 4096,
        "num_attention_heads": 32,
        "max_position_embeddings": 4096,
        "rope_theta": 10000.0,
    },
}
# These frequencies depend on the length of the sequence so far.
ROPE_SEQ_LENS = {"phi3_longrope": (4096, 4097), "dynamic": (4096, 4097, 16384)}


def rotary_embedding(config):
    """The architecture's own rotary module, so that its quirks are included."""
    kind = config.model_type
    module = importlib.import_module(f"transformers.models.{kind}.modeling_{kind}")
    prefix = type(config).__name__.removesuffix("Config")
    return getattr(module, f"{prefix}RotaryEmbedding")(config)


def rope_values(config, seq_len):
    rotary = rotary_embedding(config)
    positions = [*ROPE_POSITIONS, seq_len - 1] if seq_len else ROPE_POSITIONS
    cos, sin = rotary(torch.zeros(1), torch.tensor([positions]))
    half = len(rotary.inv_freq)
    return {
        "rotary_dim": 2 * half,
        "inv_freq": floats(rotary.inv_freq),
        "attention_scaling": float(rotary.attention_scaling),
        "positions": list(positions),
        "cos": [floats(row[:half]) for row in cos[0]],  # attention_scaling included
        "sin": [floats(row[:half]) for row in sin[0]],
    }


def make_rope(out):
    cases = []
    for name, spelled in ROPE_CONFIGS.items():
        config = AutoConfig.for_model(**copy.deepcopy(spelled))
        case = {
            "name": name,
            "config": spelled,
            "rope_parameters_v5": config.rope_parameters,
            **rope_values(config, None),
            "by_seq_len": [
                {"seq_len": n, **rope_values(config, n)} for n in ROPE_SEQ_LENS.get(name, ())
            ],
        }
        cases.append(case)
        print(f"rope/{name}: dim {case['rotary_dim']}, x{case['attention_scaling']}")
    write_json(out / "rope.json", {"cases": cases})


def make_gpt2(out):
    name, cases = "openai-community/gpt2", []
    tokenizer = AutoTokenizer.from_pretrained(name)
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()
    for text in ("Hello", "The best thing about the sea is", "One, two, three, " * 12):
        prompt = tokenizer(text).input_ids
        tokens, logits = greedy_uncached(model, prompt, 12)
        case = {"prompt": text, "token_ids": tokens, "text": tokenizer.decode(tokens)}
        scores = {"logprobs": logprobs_of(logits, tokens), "margins": margins_of(logits)}
        cases.append(case | {key: floats(values) for key, values in scores.items()})
    write_json(out / "gpt2.json", {"model": name, "cases": cases})


def main():
    parts = {"rope": make_rope, "tiny": make_tiny, "smollm2": make_smollm2, "gpt2": make_gpt2}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--out", type=Path, default=Path(__file__).parent)
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    args = parser.parse_args()
    torch.set_num_threads(1)  # a fixed order of summation, so reruns are identical
    transformers.logging.disable_progress_bar()
    with torch.no_grad():
        for part in args.only:
            parts[part](args.out)


if __name__ == "__main__":
    main()
