"""A model that a user wrote: it runs in `LLM`, and `check_model` finds what is wrong with one."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from jax_infer import LLM, SamplingParams
from jax_infer.engine.runner.model_info import model_info_of
from jax_infer.models import Attention, Batch, CacheSize, Mamba2Mixer, Rotary
from jax_infer.testing import check_model
from tests.support import core_of, mesh_of

pytestmark = pytest.mark.usefixtures("argmax_sampler")

WIDTH, VOCAB = 16, 21


class Plain(nnx.Module):
    """One layer of attention with a single KV head, and a dict of caches."""

    max_positions = 80

    def __init__(self):
        self.rngs = rngs = nnx.Rngs(0)
        self.embed = nnx.Embed(VOCAB, WIDTH, embedding_init=nnx.initializers.normal(1), rngs=rngs)
        self.qkv = nnx.Linear(WIDTH, WIDTH + 16, rngs=rngs)
        self.rotary = Rotary(8, 80, interleaved=True)
        self.attention = Attention(2, 8, num_kv_heads=1, scale=0.5)

    def inputs(self, batch):
        return self.embed(batch.token_ids)

    def __call__(self, batch, caches=None):
        x = self.inputs(batch)
        q, k, v = jnp.split(self.qkv(x).reshape(len(x), 4, 8), [2, 3], axis=1)
        q, k = self.rotary(q, k, batch)
        out, cache = self.attention(q, k, v, batch, caches and caches["kv"])
        return x + out.reshape(x.shape), {"kv": cache}

    def logits(self, hidden):
        return self.embed.attend(hidden) / 4

    def create_caches(self, size):
        return {"kv": self.attention.create_cache(size)}


class Hybrid(Plain):
    """Then two Mamba2 layers, stacked for `nnx.scan`."""

    def __init__(self):
        super().__init__()
        mixer = nnx.vmap(lambda key: Mamba2Mixer(WIDTH, 2, 4, 3, rngs=nnx.Rngs(key)))
        self.mixers = mixer(jax.random.split(jax.random.key(0)))

    def __call__(self, batch, caches=None):
        def layer(x, mixer, states):
            out, states = mixer(x, batch, states)
            return x + out, states

        x, updated = super().__call__(batch, caches)
        scanned = nnx.scan(layer, in_axes=(nnx.Carry, 0, 0), out_axes=(nnx.Carry, 0))
        x, states = scanned(x, self.mixers, caches and caches["states"])
        return x, updated | {"states": states}

    def create_caches(self, size):
        stacked = jax.tree.map(lambda x: jnp.stack([x, x]), self.mixers.create_cache(size))
        return super().create_caches(size) | {"states": stacked}


def broken(**members):
    return type("Broken", (Plain,), members)()


@pytest.mark.slow
def test_a_sound_model_passes_on_a_mesh_in_its_own_sharding():
    model, mesh = Hybrid(), mesh_of(2)
    columns = jax.NamedSharding(mesh, jax.P(None, "devices"))
    model.qkv.kernel.set_value(jax.device_put(model.qkv.kernel[...], columns))
    check_model(model, mesh=mesh)
    arrays = core_of(LLM(model, mesh=mesh))._runner.weights.arrays
    held = {x.addressable_shards[0].data.shape for x in arrays}
    assert {(WIDTH, 16), (2, 4, WIDTH), (VOCAB, WIDTH)} <= held  # qkv, out_proj, the embedding


@pytest.mark.slow
def test_rounding_within_a_float32_model_is_no_fault():
    model = Plain()
    model.attention = Attention(2, 8, num_kv_heads=1, scale=0.5, dtype="bfloat16")
    check_model(model)


def test_its_end_of_sequence_tokens_stop_it():
    llm = LLM(broken(eos_token_ids=range(VOCAB)), max_num_seqs=1, max_num_batched_tokens=8)
    (result,) = llm.generate([1])
    assert (len(result.outputs[0].token_ids), result.outputs[0].finish_reason) == (1, "stop")


@pytest.mark.slow
def test_it_generates_in_evaluation_mode_and_is_left_as_it_was():
    model = broken(inputs=lambda self, batch: self.dropout(self.embed(batch.token_ids)))
    model.dropout = nnx.Dropout(0.5, rngs=nnx.Rngs(0))
    params = SamplingParams(temperature=0, max_tokens=3, logprobs=0)
    actual, expected = (LLM(m, max_num_seqs=1).generate([1, 2], params) for m in (model, Plain()))
    assert actual == expected
    check_model(model)
    assert not model.dropout.deterministic


def test_it_can_call_back_to_the_host_in_order():
    def inputs(self, batch):
        jax.debug.callback(lambda at: seen.append(int(at.max())), batch.positions, ordered=True)
        return self.embed(batch.token_ids)

    seen, model = [], broken(inputs=inputs)
    assert (model_info_of(model).has_callbacks, model_info_of(Plain()).has_callbacks) == (
        True,
        False,
    )
    LLM(model, max_num_seqs=1, max_num_batched_tokens=8).generate(
        [1, 2], SamplingParams(max_tokens=3)
    )
    jax.effects_barrier()
    assert seen == [1, 2, 3]


def looking_ahead(self, batch):
    return self.embed(batch.token_ids) + self.embed(jnp.roll(batch.token_ids, -1))


def counting_for_itself(self, batch):
    return self.embed(batch.token_ids) + jnp.sin(jnp.arange(len(batch.token_ids)))[:, None]


def remembering_without_a_cache(self, batch):
    is_same = (batch.segment_ids == jnp.roll(batch.segment_ids, 1)) & (batch.positions > 0)
    x = self.embed(batch.token_ids)
    return x + jnp.where(is_same[:, None], jnp.roll(x, 1, axis=0), 0)


def with_a_short_table(self, batch):
    return self.embed(batch.token_ids) * jnp.take(jnp.ones((75, 1)), batch.positions, axis=0)


def with_dropout(self, batch):
    return nnx.Dropout(0.5)(self.embed(batch.token_ids), rngs=self.rngs)


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        (looking_ahead, "with later tokens changed: a logprob after position 34 "),
        (counting_for_itself, "packed against alone: a logprob after position 0 "),
        (remembering_without_a_cache, "70 tokens read 16 at a time: a logprob after position 16 "),
        (with_a_short_table, "NaN at the last of its max_positions=80"),
        (with_dropout, "random even after model.eval()"),
        (lambda self, batch: jnp.nan * self.embed(batch.token_ids), "hold NaN or +inf"),
    ],
)
def test_a_fault_is_located(inputs, message):
    with pytest.raises(AssertionError, match=re.escape(message)):
        check_model(broken(inputs=inputs))


@pytest.mark.parametrize("mask", [-1e4, -np.inf])
@pytest.mark.slow
def test_masked_tokens_hide_no_fault_and_are_none(mask):
    def logits(self, hidden):
        return Plain.logits(self, hidden).at[:, -3:].set(mask)

    with pytest.raises(AssertionError, match="packed against alone"):
        check_model(broken(inputs=counting_for_itself, logits=logits))
    if mask == -np.inf:
        check_model(broken(logits=logits))


def returning(change):
    return {"__call__": lambda self, b, caches: change(*Plain.__call__(self, b, caches), caches)}


@pytest.mark.parametrize(
    ("members", "message"),
    [
        (returning(lambda x, new, old: x), "must return (hidden, caches), got float32[7, 16]"),
        (returning(lambda x, new, old: (x, old)), "returned cache 0 as it got it"),
        (returning(lambda x, new, old: (x, [new])), "must return caches like those it gets"),
        (
            returning(lambda x, new, old: (x[None], new)),
            "[tokens=7, hidden], got float32[1, 7, 16]",
        ),
        ({"__call__": lambda self, b, _: Plain.__call__(self, b)}, "cache must be its own"),
        ({"logits": lambda self, hidden: hidden[0]}, "logits must give floats of shape [rows=3"),
        ({"create_caches": lambda self, size: jnp.zeros(3)}, "an array or a number of its own"),
        ({"eos_token_ids": [VOCAB]}, "eos_token_ids must"),
        ({"max_positions": 81}, "max_positions is 81, but a Rotary has only 80"),
    ],
)
def test_the_interface_is_checked_by_both(members, message):
    for check in (LLM, check_model):
        with pytest.raises(ValueError, match=re.escape(message)):
            check(broken(**members))


def test_what_is_not_a_model():
    with pytest.raises(ValueError, match="Linear has no max_positions or logits or create_caches"):
        LLM(nnx.Linear(2, 2, rngs=nnx.Rngs(0)))
    with pytest.raises(ValueError, match=r"embed\.embedding has a shape but no values"):
        LLM(nnx.eval_shape(Plain))
    with pytest.raises(ValueError, match=r"model must be an nnx\.Module"):
        check_model("gpt2")


HEADS, BATCH = np.ones((3, 2, 8)), ([1, 2, 3], [3])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Attention(4, 8, num_kv_heads=3), "num_kv_heads must be a divisor of the 4 heads"),
        (lambda: Attention(2, 4)(HEADS, HEADS, HEADS, Batch.pack(*BATCH), None), "head_dim=4]"),
        (lambda: Rotary(4, 8)(HEADS, HEADS, Batch.pack(*BATCH)), "head_dim=4]"),
        (lambda: Mamba2Mixer(8, 4, 2, 2, num_groups=3, rngs=nnx.Rngs(0)), "num_groups must be"),
        (lambda: Mamba2Mixer(8, 4, 2, 0, rngs=nnx.Rngs(0)), "state_size must be an integer"),
        (lambda: Batch.pack([1, 2], [3]), "lengths must sum to at most tokens=2, got 3"),
        (lambda: Batch.pack([[1, 2]], [2]), "token_ids must have shape [tokens], got [1, 2]"),
        (
            lambda: (m := Plain())(Batch.pack(*BATCH), m.create_caches(CacheSize(1, 1))),
            "cache must be None, for Batch.pack",
        ),
    ],
)
def test_the_layers_check_their_arguments(call, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        call()
