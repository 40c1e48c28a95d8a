"""`LLM(mesh=)`, on virtual CPU devices."""

import functools
import socket
import subprocess
import sys

import chex
import jax
import numpy as np
import pytest
from flax import nnx
from jax.sharding import Mesh

from jax_infer import LLM, SamplingParams
from jax_infer.checkpoint import tensors
from jax_infer.engine.runner.programs import ProgramKey
from jax_infer.models import Bamba, Llama, Mamba2, from_pretrained
from jax_infer.ops import implementation
from tests.support import (
    ROOT,
    TINY,
    as_in,
    assert_reference,
    collectives,
    core_of,
    mesh_of,
    read_json,
    tiny_cases,
)

pytestmark = pytest.mark.usefixtures("argmax_sampler")

NAMES = ["llama", "qwen3", "bamba"]
# One program for prompts, and one for decoding.
LIMITS = {"max_num_seqs": 1, "max_num_batched_tokens": 64}


@functools.cache
def on_mesh(name, size):
    mesh = mesh_of(size)
    if size == 4:  # the axes of a mesh and their types do not matter
        mesh = Mesh(mesh.devices.reshape(2, 2), ("data", "model"))
    return LLM(TINY / name, mesh=mesh, **LIMITS | {"max_num_seqs": 2 if size == 2 else 1})


def assert_generates(llm, name):
    cases = tiny_cases(name)
    results = llm.generate([c["prompt_token_ids"] for c in cases], [as_in(c) for c in cases])
    for result, case in zip(results, cases, strict=True):
        assert_reference(result, case)


def on_each_device(arrays):
    (size,) = {sum(x.addressable_shards[i].data.nbytes for x in arrays) for i in range(2)}
    return size


@pytest.mark.parametrize(("name", "size"), [*((name, 4) for name in NAMES), ("bamba", 2)])
@pytest.mark.slow
def test_the_reference_tokens_from_a_share_on_each_device(name, size):
    assert_generates(llm := on_mesh(name, size), name)
    runner = core_of(llm)._runner
    whole = sum(x.nbytes for x in jax.tree.leaves(nnx.state(from_pretrained(TINY / name))))
    whole_on_each = [x for x in runner.weights.arrays if x.is_fully_replicated]
    assert all(x.ndim == 1 or x.shape[0] == 256 for x in whole_on_each)  # norms, and RoPE's table
    rest = sum(x.nbytes for x in whole_on_each)
    # On four devices, the two KV heads are each held twice, and Bamba's one group four times.
    assert on_each_device(runner.weights.arrays) - rest < 1.2 * (whole - rest) / size
    caches = jax.tree.leaves(runner._batch.caches)
    assert on_each_device(caches) == sum(x.nbytes for x in caches) // size
    assert {x.addressable_shards[0].data.shape[1] for x in caches if x.ndim == 5} == {1}


@pytest.mark.parametrize("name", ["qwen2", "mamba2_groups"])
@pytest.mark.slow
def test_biases_and_groups_that_span_devices(name):
    llm, case = (
        LLM(TINY / name, mesh=mesh_of(2 if name == "qwen2" else 4), **LIMITS),
        tiny_cases(name)[2],
    )
    assert_reference(*llm.generate(case["prompt_token_ids"], as_in(case)), case)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.slow
def test_a_step_only_adds_up_hidden_states_and_gathers_logits(name):
    runner = core_of(on_mesh(name, 4))._runner
    buckets, length = runner._buckets, runner._batch.length

    def transfers(keys):
        with runner.devices.scope():
            return list(collectives(runner.compiler.get(keys[0])))

    hidden = runner._batch._carry.hidden.shape[1]
    for keys, tokens in ((buckets.mixed(64, length), 64), (buckets.decode(1, length), 1)):
        assert {kind for kind, _ in transfers(keys)} == {"all-reduce"}
        assert max(size for _, size in transfers(keys)) == tokens * hidden
    assert transfers(buckets.draw(1, length)) == [("all-gather", 260)]


@pytest.mark.slow
def test_padding_of_the_vocabulary_is_never_drawn_or_scored(monkeypatch):
    monkeypatch.undo()  # the real sampler
    params = SamplingParams(temperature=1e9, seed=0, max_tokens=1, logprobs=0, prompt_logprobs=0)
    case, llm = tiny_cases()[1], LLM(TINY / "llama", mesh=mesh_of(4), **LIMITS)
    (result,) = llm.generate(case["prompt_token_ids"] + case["token_ids"][:1], params)
    (scored,) = result.prompt_logprobs[-1].values()
    assert scored.logprob == pytest.approx(case["logprobs"][0], abs=1e-5)
    (result,) = llm.generate(
        [1], SamplingParams(temperature=1e9, max_tokens=1, logprobs=0, logprobs_mode="processed")
    )
    (chosen,) = result.outputs[0].logprobs[0].values()
    assert chosen.logprob == pytest.approx(-np.log(257), abs=1e-5)


SMALL = {
    "vocab_size": 3,
    "hidden_size": 8,
    "intermediate_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}


def test_a_subclass_with_logits_of_its_own_draws_no_padding():
    class Flat(Llama):
        def logits(self, hidden):
            return 0 * self.lm_head.attend(hidden)

    llm = LLM(Flat(SMALL, rngs=nnx.Rngs(0)), mesh=mesh_of(2), max_num_batched_tokens=4)
    (result,) = llm.generate([1], SamplingParams(max_tokens=1, logprobs=0))
    (chosen,) = result.outputs[0].logprobs[0].values()
    assert chosen.logprob == pytest.approx(-np.log(3))


def test_a_built_in_model_that_has_outgrown_its_config_is_refused():
    model = Llama(SMALL, rngs=nnx.Rngs(0), max_positions=8)
    model.max_positions = 9
    with pytest.raises(ValueError, match="max_positions is 9, but a Rotary has only 8"):
        LLM(model)
    model.lm_head = nnx.Embed(5, 8, rngs=nnx.Rngs(0))
    for use in (lambda: LLM(model, mesh=mesh_of(2)), lambda: model.logits(np.ones((1, 8)))):
        with pytest.raises(ValueError, match="lm_head has 5 tokens, but vocab_size is 3"):
            use()


def test_a_checkpoint_is_read_a_shard_at_a_time(monkeypatch):
    read, shares = tensors.Tensors.read, {}

    def watched(self, name, *index):
        part = read(self, name, *index)
        shares[name] = max(shares.get(name, 0), part.size / read(self, name).size)
        return part

    monkeypatch.setattr(tensors.Tensors, "read", watched)
    LLM(TINY / "llama", mesh=mesh_of(2))
    assert {share for name, share in shares.items() if "norm" not in name} == {0.5, 129 / 257}


@pytest.mark.parametrize(("name", "sharded"), [("qwen3", False), ("bamba", True)])
def test_a_trainers_weights_are_laid_out_as_a_checkpoints(name, sharded, monkeypatch, compilations):
    state, mesh = nnx.state(from_pretrained(TINY / name), nnx.Param), mesh_of(2)
    state = jax.device_put(state, mesh.devices[0])
    if sharded:  # as for FSDP, on other devices than the engine's
        state = jax.tree.map(
            lambda x: jax.device_put(
                x, jax.NamedSharding(mesh, jax.P(*["devices"][: 1 - len(x) % 2]))
            ),
            state,
        )
    llm = LLM(TINY / name, mesh=mesh_of(4), **LIMITS)
    expected, weights = (
        jax.device_get(core_of(llm)._runner.weights.arrays),
        core_of(llm)._runner.weights,
    )
    shardings = [x.sharding for x in weights.arrays]
    llm.update_weights(jax.tree.map(lambda x: 0 * x, state))
    assert not np.asarray(weights.arrays[0]).any()
    compilations.clear()
    with monkeypatch.context() as patch:
        patch.setattr(type(weights.arrays[0]), "_value", None)  # how JAX reads an array to the host
        llm.update_weights(state)
    assert not compilations
    chex.assert_trees_all_equal(jax.device_get(weights.arrays), expected)
    assert all(
        x.sharding.is_equivalent_to(s, x.ndim)
        for x, s in zip(weights.arrays, shardings, strict=True)
    )


def test_a_built_model_with_fewer_tokens_than_devices():
    config = {"vocab_size": 2, "hidden_size": 8, "num_hidden_layers": 1, "num_heads": 4}
    model = Mamba2(config | {"head_dim": 4, "n_groups": 1, "state_size": 2}, rngs=nnx.Rngs(0))
    params = SamplingParams(seed=0, logprobs=2, max_tokens=2)
    with jax.set_mesh(mesh_of(2)):  # a trainer's, which is not the engine's
        results = [
            LLM(model, mesh=mesh, **LIMITS).generate([1], params) for mesh in (mesh_of(4), None)
        ]
    logprobs = [[step[0].logprob for step in r.outputs[0].logprobs] for (r,) in results]
    np.testing.assert_allclose(*logprobs, atol=1e-5)


@pytest.mark.kernel
@pytest.mark.slow
def test_the_sharded_step_lowers_for_cuda_with_its_kernels(monkeypatch):
    monkeypatch.undo()  # the real sampler
    monkeypatch.setattr(implementation, "device_obstacle", lambda: None)
    config = read_json(TINY / "bamba" / "config.json") | {"head_dim": 64, "mamba_d_state": 32}
    model = Bamba(config | {"num_hidden_layers": 2}, rngs=nnx.Rngs(0), dtype="bfloat16")
    runner = core_of(LLM(model, mesh=mesh_of(4), implementation="pallas", **LIMITS))._runner
    keys = [
        *runner._buckets.every_step(runner._batch.length),
        ProgramKey("permute", None, runner._batch.length),
    ]
    with runner.devices.scope():
        traced = map(runner._programs.trace, keys)
        text = "".join(each.lower(lowering_platforms=("cuda",)).as_text() for each in traced)
    kernels = ["segment_ids", "split_qkv_into_cache", "ragged_paged_attention", "paged_attention"]
    kernels += ["mamba2_scan", "sample_tokens", "move_rows"]
    assert [name for name in kernels if rf"\00{name}_mosaic_gpu" not in text] == []


@pytest.mark.parametrize(
    ("name", "message"),
    [
        (
            "llama",
            "3 devices does not divide this model's .*4 heads.*: the sizes that would are 1, 2, 4$",
        ),
        ("mamba2", "this model's 8 Mamba heads: the sizes that would are 1, 2, 4, 8$"),
    ],
)
def test_a_mesh_that_does_not_divide_the_model(name, message):
    for model in (TINY / name, from_pretrained(TINY / name)):
        with pytest.raises(ValueError, match=message):
            LLM(model, mesh=mesh_of(3))


def adapted(layer, name):
    """With LoRA, which starts as no change."""
    base = getattr(layer, name)
    lora = nnx.LoRA(base.in_features, 2, base.out_features, base_module=base, rngs=nnx.Rngs(0))
    setattr(layer, name, lora)


@pytest.mark.slow
def test_a_model_that_a_user_has_changed():
    class WithBias(Bamba):
        def logits(self, hidden):
            return super().logits(hidden) + np.zeros((1, 257), np.float32)

    model, case = from_pretrained(TINY / "bamba", dtype="float32"), tiny_cases("bamba")[1]
    model.__class__, mamba, attention = WithBias, model.layers[0].mamba, model.layers[1].self_attn
    model.a_second_name = mamba.in_proj
    adapted(mamba, "out_proj")
    llm = LLM(model, mesh=mesh_of(2), **LIMITS)
    assert_reference(*llm.generate(case["prompt_token_ids"], as_in(case)), case)

    for layer, name in ((attention, "qkv_proj"), (mamba, "in_proj")):
        adapted(layer, name)
        with pytest.raises(
            ValueError, match=f"a mesh cannot divide layers.*{name}, which is a LoRA"
        ):
            LLM(model, mesh=mesh_of(2))
    (result,) = LLM(model, **LIMITS).generate(case["prompt_token_ids"], as_in(case, max_tokens=1))
    assert result.outputs[0].token_ids == case["token_ids"][:1]


def test_a_mesh_is_checked():
    with pytest.raises(ValueError, match=r"mesh must be a jax\.sharding\.Mesh"):
        LLM(TINY / "llama", mesh=2)
    model = Llama(read_json(TINY / "llama" / "config.json"), rngs=nnx.Rngs(0))
    nnx.update(model, jax.device_put(nnx.state(model), jax.NamedSharding(mesh_of(2), jax.P())))
    with pytest.raises(ValueError, match="arrays lie on 2 devices: pass their mesh="):
        LLM(model)


@pytest.mark.slow
def test_two_processes_on_loopback(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [sys.executable, "-m", "tests.one_of_two_processes", str(port)]
    processes = [subprocess.Popen([*command, i, tmp_path / i], cwd=ROOT) for i in "01"]
    try:
        assert [process.wait(timeout=600) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
    first, second = (read_json(tmp_path / i) for i in "01")
    assert first == second
    assert first["bamba"] == [case["token_ids"] for case in tiny_cases("bamba")[1:4]]
    assert first["streamed"] == first["bamba"][0]
    assert "differ in their prompts" in first["with other prompts"]
    assert first["updated"] == first["bamba"] != first["with zeros"]
    assert first["share"] < 0.6
