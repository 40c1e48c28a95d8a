"""Inputs and comparisons that several test files use."""

import json
import math
import os
import re
import shutil
from pathlib import Path

import chex
import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from scipy import stats

from jax_infer import SamplingParams
from jax_infer.engine.loading import load
from jax_infer.ops import implementation as dispatch
from pallas_kernels.common import chip

ROOT = Path(__file__).parent.parent
REFERENCE = ROOT / "tests" / "reference"
TINY = REFERENCE / "tiny"
TINY_LLAMA = TINY / "llama"
HEADS = REFERENCE / "eagle3"  # for the tiny Llama
TINY_PAGE_BYTES = 49_152  # in float32
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"

if pretended := os.environ.get("JAX_INFER_TEST_CAPABILITY"):  # another GPU's kernels, on this one
    chip.capability = lambda: tuple(map(int, pretended.split(".")))
ON_HOPPER = chip.capability() == chip.HOPPER
KERNEL = "interpret" if dispatch.device_obstacle() else "pallas"

F32, BF16, F16 = DTYPES = ("float32", "bfloat16", "float16")
# Every vocabulary in every dtype, and each batch size at least once.
LOGITS_SHAPES = [
    (1, 17, F32),
    (1025, 17, BF16),
    (3, 17, F16),
    (1024, 256, F32),
    (2, 256, BF16),
    (33, 256, F16),
    (7, 1019, F32),
    (255, 1019, BF16),
    (8, 1019, F16),
    (32, 49152, F32),
    (1025, 49152, BF16),
    (129, 49152, F16),
    (256, 151936, F32),
    (1, 151936, BF16),
    (9, 151936, F16),
    (3, 202048, F32),
    (130, 202048, BF16),
    (64, 202048, F16),
    (4, 50257, BF16),
    (4, 4099, F32),
]
# For what compiles slowly on a CPU: each dtype, and vocabularies that are tiny, odd and large.
FEWER_SHAPES = LOGITS_SHAPES if ON_HOPPER else [LOGITS_SHAPES[i] for i in (1, 6, 11, 13)]


def affordable(batch, vocab, implementation):
    """As much of the batch as runs quickly. An H100 runs all of it."""
    if ON_HOPPER:
        return batch
    if implementation == "interpret":
        return min(batch, max(2, 40 // -(-vocab // 1024)))
    return min(batch, 2**22 // vocab)


def normal(seed, shape, dtype=F32, scale=1.0):
    values = np.random.default_rng(seed).standard_normal(shape, np.float32) * np.float32(scale)
    return values.astype(jnp.dtype(dtype))


def assert_rounded(actual, exact, dtype, atol=0.0):
    """`actual` is `exact` (float64) rounded once to `dtype`, give or take float32 arithmetic."""
    chex.assert_type(actual, jnp.dtype(dtype))
    chex.assert_shape(actual, exact.shape)
    rtol = float(jnp.finfo(dtype).eps) / 2 + 1e-6
    atol += float(jnp.finfo(dtype).smallest_subnormal)
    chex.assert_trees_all_close(np.asarray(actual).astype(np.float64), exact, rtol=rtol, atol=atol)


def assert_drawn_from(observed, probabilities):
    possible = probabilities > 0
    assert not observed[~possible].any()
    if possible.sum() > 1:
        assert (
            stats.chisquare(observed[possible], probabilities[possible] * observed.sum())[1] > 1e-4
        )


def lowered_kernels(function, *args):
    """How many Mosaic GPU kernels `function` holds, once lowered for CUDA."""
    text = jax.jit(function).trace(*args).lower(lowering_platforms=("cuda",)).as_text()
    return text.count("custom_call @mosaic_gpu")


def mesh_of(size, auto=False):
    """Of CPU devices, which every machine has."""
    kind = jax.sharding.AxisType.Auto if auto else jax.sharding.AxisType.Explicit
    return jax.sharding.Mesh(jax.devices("cpu")[:size], ("devices",), axis_types=(kind,))


def collectives(compiled):
    """The kind of each transfer between devices, and the entries in the largest of its arrays."""
    kinds = "all-gather|all-reduce|all-to-all|collective-permute|reduce-scatter"
    for arrays, kind in re.findall(rf"= (.*) ({kinds})(?:-start)?\(", compiled.as_text()):
        shapes = (re.findall(r"\d+", shape) for shape in re.findall(r"\[(.*?)\]", arrays))
        yield kind, max(math.prod(map(int, shape)) for shape in shapes)


def core_of(llm):
    (core,) = llm._replicas.cores
    return core


def target_of(llm):
    model = core_of(llm)._runner.weights.model()
    return getattr(model, "target", model)


def shaped(shape, dtype):
    return jax.ShapeDtypeStruct(shape, jnp.dtype(dtype))


def read_json(path):
    return json.loads(Path(path).read_text(encoding="utf-8"))


def edit_json(path, **changes):
    Path(path).write_text(json.dumps(read_json(path) | changes))


def edited(name, tmp_path, **changes):
    """A copy of a tiny checkpoint, with changes to its config."""
    folder = shutil.copytree(TINY / name, tmp_path / name)
    edit_json(folder / "config.json", **changes)
    return folder


def assert_is_tiny(name, folder):
    models = (load(source, "float32", None).model for source in (folder, TINY / name))
    chex.assert_trees_all_equal(*map(nnx.state, models))


def tiny_cases(name="llama"):
    """Where Mamba2's norm can be taken two ways, the cases that take it by group."""
    expected = read_json(TINY / name / "expected.json")
    return expected.get("cases_grouped_norm", expected["cases"])


def as_in(run, **changes):
    """The settings of a reference run."""
    settings = {
        "temperature": 0,
        "max_tokens": len(run["token_ids"]),
        "repetition_penalty": run.get("repetition_penalty", 1),
        "ignore_eos": True,
        "logprobs": 0,
    }
    return SamplingParams(**settings | changes)


def chosen_logprobs(output):
    return np.array([s[t].logprob for s, t in zip(output.logprobs, output.token_ids, strict=True)])


def assert_reference(result, expected):
    """The tokens that transformers gave, with logprobs within 1e-3."""
    (output,) = result.outputs
    assert output.token_ids == expected["token_ids"]
    chex.assert_trees_all_close(
        chosen_logprobs(output), np.array(expected["logprobs"]), rtol=0, atol=1e-3
    )
