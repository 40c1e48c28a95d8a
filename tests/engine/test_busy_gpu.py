"""On a GPU that has other work, each seeded call gives what it gives on an idle one.

An idle GPU keeps up with the host, which hides any buffer that is freed too soon. So run these with
`make test-busy` after every change to the step or to its buffers.
"""

import concurrent.futures
import contextlib
import dataclasses
import itertools
import os
import subprocess
import sys
import threading
import uuid
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

from benchmarks.formats import write_adapter
from benchmarks.support.llama_1b import CONFIG as LLAMA_1B
from jax_infer import LLM, LoRARequest, SamplingParams
from jax_infer.engine.runner.device_batch import DeviceBatch
from jax_infer.engine.runner.model_runner import ModelRunner
from jax_infer.models import Batch, Llama
from tests import byte_tokenizer

pytestmark = [
    pytest.mark.busy_gpu,
    pytest.mark.slow,
    pytest.mark.skipif(jax.default_backend() != "gpu", reason="needs a GPU"),
]

SOAK_CALLS = int(os.environ.get("JAX_INFER_SOAK_CALLS", "100"))
DISTINCT_CALLS = 41
HUNG_AFTER_SECONDS = 20
LETTERS = SamplingParams(seed=1, max_tokens=48, allowed_token_ids=byte_tokenizer.ids("abc"))

BUSY_PROCESS = """
import select, sys
import jax, jax.numpy as jnp

work = jax.jit(lambda a: jnp.tanh(a @ a), donate_argnums=0)
a = work(jnp.ones((4096, 4096), jnp.bfloat16)).block_until_ready()
print(flush=True)
while not select.select([sys.stdin], [], [], 0)[0]:  # until the test's end of the pipe closes
    for _ in range(8):
        a = work(a)
    a.block_until_ready()
"""


def seeded_call(seed):
    """A few outputs or 16, which end apart, by their length, a stop token or a grammar.

    In some calls they share a prefix and fork. Each call has a salt of its own, since a hit from an
    earlier call would change the rounding.
    """
    rng = np.random.default_rng(seed)
    rows, longest = (1, 16)[seed % 2], rng.integers(4, 49)
    n, salt = 1 + seed // 2 % 2, uuid.uuid4().hex
    prefix = rng.integers(0, 128_000, 64 * (n - 1)).tolist()
    ends = [rng.integers(0, 128_000, rng.integers(1, 17)).tolist() for _ in range(-(-rows // n))]
    prompts = [{"prompt_token_ids": prefix + end, "cache_salt": salt} for end in ends]
    stopping = {"allowed_token_ids": range(40), "stop_token_ids": [0]}
    if seed % 3 == 0:  # whose masks are further inputs in pinned memory
        stopping = {"structured_outputs": {"regex": "([a-m][n-z]){3,}"}}
    params = [
        SamplingParams(
            seed=int(rng.integers(2**32)),
            max_tokens=int(rng.integers(longest // 2, longest + 1)),
            logprobs=0,
            n=n,
            **(stopping if rng.random() < 0.3 else {}),
        )
        for _ in prompts
    ]
    return prompts, params


@dataclasses.dataclass
class Engine:
    """An `LLM`, and what each of the seeded calls gave while the GPU was idle."""

    model: Llama
    llm: LLM
    adapters: list
    expected: list

    def generate(self, seed):
        prompts, params = seeded_call(seed)
        each = [self.adapters[(seed + i) % len(self.adapters)] for i in range(len(prompts))]
        return self.llm.generate(prompts, params, progress=False, lora_request=each)

    def cancel(self):
        with self.llm.stream([1, 2, 3], LETTERS) as stream:
            next(stream)

    def update_weights(self):
        with self.llm.stream([1, 2, 3], LETTERS) as stream:
            next(stream)
            self.llm.update_weights(self.model)
            next(stream)

    def release_cache(self):
        with self.llm.stream([1, 2, 3], LETTERS) as stream:
            next(stream)
            self.llm.release_cache()

    def fail(self):
        """While a step is in flight, and the next one's input has been handed over."""
        call, calls = DeviceBatch._call, itertools.count()

        def failing(*arguments, **options):
            if next(calls) != 3:
                return call(*arguments, **options)
            call(*arguments, **options)  # in a variable, the traceback would keep the caches
            raise MemoryError

        with mock.patch.object(DeviceBatch, "_call", failing), pytest.raises(MemoryError):
            self.llm.generate([1, 2, 3], LETTERS)

    def assert_as_when_idle(self, calls):
        """Most calls follow a step that was launched and then discarded."""
        rare = [self.update_weights, self.release_cache, self.fail]
        discards = itertools.cycle([self.cancel, lambda: None] * 3 + rare)

        def differs(seed):
            next(discards)()
            return self.generate(seed) != self.expected[seed]

        wrong = [n for n in range(calls) if unless_it_hangs(differs, n % DISTINCT_CALLS)]
        assert not wrong, f"{len(wrong)} of {calls} calls differ from those on an idle GPU"


def unless_it_hangs(function, *arguments):
    future = concurrent.futures.Future()

    def run():
        try:
            future.set_result(function(*arguments))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    if concurrent.futures.wait([future], HUNG_AFTER_SECONDS).not_done:
        pytest.fail("a call hangs")
    return future.result()


@pytest.fixture(scope="module", params=["plain", "speculative", "fp8_and_adapters"])
def engine(request, tmp_path_factory):
    byte_tokenizer.write(folder := tmp_path_factory.mktemp("tokenizer"), eos_token="</s>")
    has_adapters = request.param == "fp8_and_adapters"
    config, adapters = LLAMA_1B | ({"num_hidden_layers": 4} if has_adapters else {}), [None]
    model = Llama(config, rngs=nnx.Rngs(0), dtype=jnp.bfloat16, max_positions=256)
    options = {"tokenizer": folder, "max_num_seqs": 16, "max_num_batched_tokens": 256}
    if request.param == "speculative":
        draft = nnx.clone(model)
        draft.layers = nnx.List(draft.layers[:2])
        options["speculative_config"] = {"model": draft, "adaptive": False}
    if has_adapters:  # which take turns in one slot
        options |= {"quantization": "fp8", "kv_cache_dtype": "fp8"}
        options |= {"enable_lora": True, "max_loras": 1, "max_lora_rank": 64}  # as the kernel needs
        adapters += [LoRARequest("a", i, write_adapter(config, folder / str(i), i)) for i in (1, 2)]
    own = Engine(model, LLM(model, **options), adapters, [])
    own.llm.warmup(progress=False)
    own.expected += map(own.generate, range(DISTINCT_CALLS))
    return own


def test_with_other_work_queued_ahead_of_each_step(engine, monkeypatch):
    work, launch = jax.jit(lambda a: jnp.tanh(a @ a), donate_argnums=0), ModelRunner.launch
    matrix = [work(jnp.ones((8192, 8192), jnp.bfloat16))]

    def delayed(runner, step, **options):
        matrix.append(work(matrix.pop()))
        return launch(runner, step, **options)

    monkeypatch.setattr(ModelRunner, "launch", delayed)
    engine.assert_as_when_idle(DISTINCT_CALLS)


def test_beside_other_processes(engine):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with contextlib.ExitStack() as running:
        others = [
            running.enter_context(subprocess.Popen([sys.executable, "-c", BUSY_PROCESS], **pipes))
            for _ in range(2)
        ]
        assert all(other.stdout.readline() for other in others)
        engine.assert_as_when_idle(SOAK_CALLS)
        assert all(other.poll() is None for other in others)


def test_beside_a_trainer_in_the_same_process(engine):
    """The trainer's batches reach the GPU through pinned memory too, so it checks each one."""
    config = LLAMA_1B | {"num_hidden_layers": 1, "vocab_size": 4096, "eos_token_id": None}
    graph, weights = nnx.split(Llama(config, rngs=nnx.Rngs(1), dtype=jnp.bfloat16))
    finished, training, rng = threading.Event(), threading.Event(), np.random.default_rng(0)

    @jax.jit
    def step(weights, token_ids):
        def loss(model):
            logits = model.logits(model(Batch.pack(token_ids, [len(token_ids)]))[0])[:-1]
            return optax.softmax_cross_entropy_with_integer_labels(logits, token_ids[1:]).mean()

        model = nnx.merge(graph, weights, copy=True)
        gradients = nnx.grad(loss)(model)
        updated = jax.tree.map(lambda w, g: w - 1e-3 * g, nnx.state(model, nnx.Param), gradients)
        nnx.update(model, updated)
        return nnx.state(model), token_ids + 1

    def train(weights):
        steps = 0
        try:
            while not finished.is_set():
                token_ids = rng.integers(0, 4096, 1024, np.int32)
                weights, seen = step(weights, token_ids)
                np.testing.assert_array_equal(seen, token_ids + 1)
                training.set()
                steps += 1
        finally:
            training.set()
        return steps

    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        trainer = pool.submit(train, weights)
        try:
            training.wait()
            engine.assert_as_when_idle(SOAK_CALLS)
        finally:
            finished.set()
        assert trainer.result() > SOAK_CALLS
