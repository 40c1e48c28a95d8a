"""Programs compile while others run, and later processes load them."""

import dataclasses
import functools
import threading
from unittest import mock

import jax
import jax.numpy as jnp
import pytest
from flax import nnx

from jax_infer import LLM, SamplingParams
from jax_infer.engine.cache.step_time import StepTime
from jax_infer.engine.compilation import fingerprint
from jax_infer.engine.compilation.compiler import Compiler
from jax_infer.engine.compilation.store import ProgramStore
from jax_infer.engine.runner.buckets import ProgramBuckets
from jax_infer.engine.runner.programs import ProgramKey
from jax_infer.models import Llama, from_pretrained
from tests.engine.fakes import stepped_by_hand
from tests.support import TINY, TINY_LLAMA, as_in, assert_reference, core_of, read_json, tiny_cases

CONFIG = read_json(TINY_LLAMA / "config.json")


@pytest.mark.usefixtures("argmax_sampler")
def test_a_running_request_goes_on_while_a_new_one_waits_for_its_programs(monkeypatch):
    llm, case = LLM(TINY_LLAMA, max_num_seqs=2, max_num_batched_tokens=64), tiny_cases()[1]
    may_compile, compile_now = threading.Event(), Compiler._compile
    with stepped_by_hand(llm) as step:
        running = llm.submit([1], SamplingParams(max_tokens=200, ignore_eos=True))
        step(2)
        monkeypatch.setattr(
            Compiler, "_compile", lambda *x: may_compile.wait(60) and compile_now(*x)
        )
        arrival, before = llm.submit(case["prompt_token_ids"], as_in(case)), llm.stats
        step(20)
        assert llm.stats.generated_tokens >= before.generated_tokens + 20
        assert llm.stats.waiting == 1
        assert llm.stats.compile_seconds == before.compile_seconds
        may_compile.set()
    assert_reference(arrival.result(), case)
    assert len(running.result().outputs[0].token_ids) == 200


def test_a_program_that_failed_to_compile_is_tried_again(tiny, monkeypatch):
    with jax.default_matmul_precision("high"):  # for which nothing is compiled yet
        monkeypatch.setattr(Compiler, "_compile", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            tiny.generate([1])
        monkeypatch.setattr(Compiler, "_compile", lambda *_: {}["again"])
        with pytest.raises(KeyError, match="again"):
            tiny.generate([1])


def test_programs_compile_even_if_no_thread_can_be_started(tiny, monkeypatch):
    compiler, key = Compiler(core_of(tiny)._runner._programs, None), ProgramKey("resize", 8, 4)
    monkeypatch.setattr(threading.Thread, "start", mock.Mock(side_effect=RuntimeError))
    assert list(compiler.as_ready([key], lambda: False)) == [key]
    assert compiler.get(key)


def test_the_number_of_a_gpus_programs_for_steps(fake):
    """Each takes seconds, so a feature that multiplies them has to change this on purpose."""
    capacity = dataclasses.replace(
        core_of(fake)._capacity,
        on_cpu=False,
        max_num_seqs=256,
        max_num_batched_tokens=8192,
        step_time=StepTime(16, 2_500_000_000, 2**21, 0),
    )
    names = [
        key.name
        for key in ProgramBuckets(capacity, [64, 128, 256], draws_by_kernel=True).every_step(256)
    ]
    assert names == ["forward"] * 14 + ["draw"] * 2 + ["decode_loop"] * 8


@pytest.fixture
def load(tmp_path):
    """Gets a program from a store. Returns what it computes, and whether it had to be compiled."""

    def load(name="engine", description="double"):
        made, x = [], jnp.ones(3)

        def make(options):
            made.append(True)
            return jax.jit(lambda x: 2 * x).lower(x).compile(options)

        program = ProgramStore(tmp_path, name, list(x.devices())).load_or_make(description, make)
        assert program(x).tolist() == [2, 2, 2]
        return "compiled" if made else "loaded"

    return load


def test_a_stored_program_is_used_only_under_the_same_name_and_settings(load):
    assert [load(), load(), load("other"), load(description=3)] == ["compiled", "loaded"] + [
        "compiled"
    ] * 2
    with jax.default_matmul_precision("bfloat16"):
        assert [load(), load()] == ["compiled", "loaded"]


@pytest.mark.parametrize(
    "damage", [lambda x: b"", lambda x: x[:-1], lambda x: x[:500] + bytes([x[500] ^ 1]) + x[501:]]
)
def test_a_damaged_entry_is_replaced(load, tmp_path, damage):
    load()
    (entry,) = tmp_path.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert [load(), load()] == ["compiled", "loaded"]


def test_an_entry_under_another_ones_name_is_not_used(load, tmp_path):
    load(), load("other")
    first, second = tmp_path.iterdir()
    contents = first.read_bytes(), second.read_bytes()
    second.write_bytes(contents[0]), first.write_bytes(contents[1])
    assert [load(), load("other")] == ["compiled"] * 2


def llama(seed=0, **changes):
    return nnx.eval_shape(lambda: Llama(CONFIG | changes, rngs=nnx.Rngs(seed)))


def name_of(model):
    return fingerprint.of_engine(model, jax.devices()[:1])


def test_the_fingerprint_follows_all_that_a_step_computes_but_the_weights_values(monkeypatch):
    edited, wrapped = llama(), llama()
    edited.layers[0].self_attn.attention.spec = edited.layers[0].self_attn.attention.spec._replace(
        scale=1.0
    )
    mlp = wrapped.layers[1].mlp
    mlp.down_proj = nnx.LoRA(80, 2, 64, base_module=mlp.down_proj, rngs=nnx.Rngs(0))
    shared, swapped = llama(), llama()
    shared.layers[1].input_layernorm = shared.layers[0].input_layernorm
    swapped.layers[1].input_layernorm = swapped.layers[0].post_attention_layernorm
    models = [llama(), llama(rms_norm_eps=0.5), edited, wrapped, shared, swapped]
    names = list(map(name_of, models))
    assert name_of(llama(seed=1)) == names[0]
    monkeypatch.setenv("XLA_FLAGS", "--xla_cpu_enable_fast_math=true")
    assert len({None, *names, name_of(llama())}) == len(models) + 2


@pytest.mark.parametrize("name", ["qwen2", "qwen3", "mamba2", "bamba"])
def test_each_family_has_a_fingerprint(name):
    assert name_of(from_pretrained(TINY / name))


@functools.wraps(jax.lax.dot_general)
def disguised(*arrays, **options):
    return 2 * jax.lax.dot_general(*arrays, **options)


def test_there_is_none_once_a_method_or_the_source_has_changed(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(nnx.RMSNorm, "__call__", lambda _, x: x)
        assert name_of(llama()) is None
    monkeypatch.setattr(fingerprint, "IMPORT_TIME", 0)
    assert name_of(llama()) is None


def test_a_model_with_code_of_the_users_has_none():
    class Norm(nnx.RMSNorm):
        pass

    subclassed, patched, hooked = llama(), llama(), llama()
    subclassed.norm = Norm(64, rngs=nnx.Rngs(0))
    patched.layers[0].mlp.down_proj.dot_general = disguised
    hooked.norm.scale.set_metadata(on_get_value=lambda _, x: 2 * x)
    assert list(map(name_of, (subclassed, patched, hooked))) == [None] * 3
