"""On the device: shared prefixes, forks, scores and replicas give what an uncached pass gives."""

import functools
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from jax_infer import LLM, SamplingParams
from jax_infer.engine.cache import memory
from jax_infer.engine.runner.caches import copy_blocks
from jax_infer.models import Batch, DecodeCache, Llama, from_pretrained, next_logits
from jax_infer.ops import KVCache
from tests.engine.fakes import assert_idle, fake_llm
from tests.support import TINY, TINY_PAGE_BYTES, chosen_logprobs, core_of

pytestmark = pytest.mark.usefixtures("argmax_sampler")

STORY = np.random.default_rng(0).integers(0, 256, 256).tolist()
GREEDY = functools.partial(SamplingParams, temperature=0, max_tokens=3, logprobs=0, ignore_eos=True)
LIMITS = {"max_num_seqs": 4, "max_num_batched_tokens": 64}
pretrained = functools.cache(functools.partial(from_pretrained, dtype="float32"))


@nnx.jit
def _every_logprob(model, batch):
    return jax.nn.log_softmax(model.logits(model(batch)[0]))


def uncached(model, tokens):
    """Row i has the logprobs of the token that follows token i."""
    batch = Batch.pack(np.pad(tokens, (0, 256 - len(tokens))), [len(tokens)])
    return np.asarray(_every_logprob(model, batch))[: len(tokens)]


def assert_uncached(model, results):
    for result in results:
        for output in result.outputs:
            expected = uncached(model, result.prompt_token_ids + output.token_ids)[-4:-1]
            assert output.token_ids == expected.argmax(axis=1).tolist()
            np.testing.assert_allclose(chosen_logprobs(output), expected.max(axis=1), atol=2e-4)
    return [result.num_cached_tokens for result in results]


@pytest.mark.parametrize("name", ["llama", pytest.param("mamba2", marks=pytest.mark.slow), "bamba"])
def test_prefixes_forks_and_scores(name):
    model = pretrained(TINY / name)
    llm = LLM(model, **LIMITS)
    turns = STORY[:130], STORY[:130], STORY[:150], [*STORY[:100], 1], [*STORY[:100], 2]
    cached = [assert_uncached(model, llm.generate(turn, GREEDY()))[0] for turn in turns]
    assert cached == [0, 128, 128, 64 if name == "llama" else 0, 64]
    assert_uncached(model, llm.generate([STORY[5:75], STORY[9:137]], GREEDY(n=3)))

    (result,) = llm.generate(STORY[:130], GREEDY(prompt_logprobs=0))
    own = [
        entry[t].logprob for entry, t in zip(result.prompt_logprobs[1:], STORY[1:130], strict=True)
    ]
    expected = uncached(model, STORY)[np.arange(255), STORY[1:]]
    np.testing.assert_allclose(own, expected[:129], atol=2e-4)

    llm.reset_prefix_cache()
    likeliest, before = result.outputs[0].token_ids, llm.stats.cached_tokens
    greedy, window = llm.score(STORY[:130], [likeliest, STORY[130:]])
    assert llm.stats.cached_tokens - before == 129
    assert (greedy.is_greedy, window.is_greedy, window.token_ids) == (True, False, STORY[130:])
    assert greedy.logprob == pytest.approx(result.outputs[0].cumulative_logprob, abs=1e-3)
    np.testing.assert_allclose(window.token_logprobs, expected[129:], atol=2e-4)
    assert_idle(llm)


@pytest.mark.parametrize(
    ("name", "replicas", "each"),
    [("llama", 4, 1), ("bamba", 2, 2)],
)
@pytest.mark.slow
def test_replicas_give_the_same_and_all_get_new_weights(name, replicas, each):
    model, prompts = nnx.clone(pretrained(TINY / name)), [STORY[i : i + 9] for i in range(4)]
    sizes = {"data_parallel_size": replicas, "tensor_parallel_size": each}
    with jax.default_device(jax.devices("cpu")[0]):
        llm = LLM(TINY / name, dtype="float32", max_num_seqs=1, max_num_batched_tokens=9, **sizes)
    assert_uncached(model, llm.generate(prompts, GREEDY(n=2)))
    model.norm.scale.set_value(-model.norm.scale[...])
    llm.update_weights({"norm": {"scale": model.norm.scale[...]}})
    assert_uncached(model, llm.generate(prompts, GREEDY(n=2)))
    held = [core._runner.weights.arrays[0].devices() for core in llm._replicas.cores]
    assert (len(set().union(*held)), len(held[0])) == (4, each)
    assert all(core.stats().steps for core in llm._replicas.cores)


def test_pages_are_copied_in_each_layer_of_a_stacked_cache():
    pages = jnp.arange(2 * 3.0).reshape(2, 3, 1, 1, 1, 1)
    copied = copy_blocks(KVCache, KVCache(pages), jnp.array([[0, 2], [1, -1]]))
    assert copied._pages.ravel().tolist() == [0, 1, 0, 3, 4, 3]


@pytest.mark.parametrize(("cache_pages", "longest"), [(None, 40_000), (200, 12_800), (9, 8192)])
def test_max_model_len_is_the_models_as_far_as_the_cache_holds_it(cache_pages, longest):
    config = pretrained(TINY / "llama").config.stored | {"max_position_embeddings": 40_000}
    size = cache_pages and cache_pages * TINY_PAGE_BYTES
    llm = LLM(Llama(config, rngs=nnx.Rngs(0)), kv_cache_bytes=size, max_num_seqs=1)
    assert core_of(llm)._capacity.max_model_len == longest
    assert core_of(llm)._runner._batch.state.token_ids.shape == (1, 8192)


@pytest.mark.parametrize(("utilization", "pages"), [(None, 40), (0.5, 50 - 10), (1.0, 80 - 10)])
def test_the_caches_share_of_a_gpu(utilization, pages):
    """JAX has 100 pages' worth of memory. The weights take 10, and something else takes 10."""
    weights = nnx.Module()
    weights.all = nnx.Param(np.zeros(10 * TINY_PAGE_BYTES, np.uint8))
    stats = {"bytes_limit": 100 * TINY_PAGE_BYTES, "bytes_in_use": 20 * TINY_PAGE_BYTES}
    devices = mock.Mock(**{"local.memory_stats.return_value": stats, "tp.size": 1})
    assert memory._budget(weights, devices, utilization) == pages * TINY_PAGE_BYTES
    with pytest.raises(ValueError, match=r"gpu_memory_utilization must be above 0\.10"):
        memory._budget(weights, devices, 0.05)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([[1], [2]], [[1]]), "contexts must be one, or one for each of 1 continuations, got 2"),
        (([1], [[1], []]), "pair 1: the continuation is empty"),
        (([[]], [1]), "pair 0: the context has no token"),
        (([1], [999]), "each of the continuation must be an integer from 0 to"),
        (([1] * 200, [1] * 57), "257 tokens are more than max_model_len=256"),
    ],
)
def test_pairs_to_score_are_checked(arguments, message):
    with pytest.raises(ValueError, match=message):
        fake_llm().score(*arguments)


@pytest.mark.parametrize("name", ["qwen3", "bamba"])
def test_next_logits_skips_padding_and_gives_nan_past_the_end(name):
    model, step = pretrained(TINY / name), nnx.jit(next_logits)
    cache, rows = DecodeCache.create(model, batch_size=2, max_len=66), [[], []]
    padded = np.array([STORY[:64], [-1, 7, -1, 8] + [-1] * 60])
    for new in (padded, np.array([5, -1]), np.array([6, 9]), np.array([7, 3])):
        logits, cache = step(model, new, cache)
        for row, own, given in zip(rows, logits, new.reshape(2, -1), strict=True):
            row += given[given >= 0].tolist()
            expected = uncached(model, row)[-1] if given.max() >= 0 and len(row) <= 66 else np.nan
            np.testing.assert_allclose(jax.nn.log_softmax(own), expected, atol=2e-4)
    assert cache.lengths.tolist() == [67, 4]
