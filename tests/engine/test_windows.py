"""Which pages the layers with a sliding window hold, over a fake runner that reads them back."""

import dataclasses

import pytest

from tests.engine.fakes import fake_llm, stepped_by_hand
from tests.engine.test_prefix_cache import SEEDED, assert_cold, prompt_of, reused
from tests.support import core_of, edited

LAYER_PAGE_BYTES = 2**15  # of the tiny gpt-oss, which has a layer with a window and one without


@pytest.fixture
def engine(tmp_path):
    folder = edited("gpt_oss", tmp_path, sliding_window=128, max_position_embeddings=4096)

    def build(layer_pages, **options):
        limits = {"max_num_seqs": 2, "max_num_batched_tokens": 128, "dtype": "float32"}
        return fake_llm(folder, kv_cache_bytes=layer_pages * LAYER_PAGE_BYTES, **limits | options)

    return build


def test_a_sequence_holds_only_its_window_and_so_can_be_longer(engine):
    llm, params, held = engine(40), dataclasses.replace(SEEDED, max_tokens=200), []
    with stepped_by_hand(llm) as step:
        handle = llm.submit(prompt_of(1800), params)
        while not handle.done():
            step()
            pool = core_of(llm)._stepper.scheduler.cache._windows.pool
            held.append(pool.size - pool.num_free)
    assert_cold(handle.result(), params)
    assert (max(held), max(held[20:])) == (2 + 2 + 2, 2 + 2)


def test_pages_that_a_window_has_left_are_evicted_before_those_of_a_prefix(engine):
    llm = engine(150)
    assert core_of(llm)._capacity.windows.pages == 30
    assert reused(llm, prompt_of(1000)) == reused(llm, prompt_of(3000, 1)) == [0]
    assert reused(llm, prompt_of(1010)) == [960]
    branches = [reused(llm, prompt_of(3000, story, shared=2000)) for story in (0, 2, 3, 4)]
    assert branches[1] < branches[2] == branches[3] == [1984]


@pytest.mark.parametrize("max_tokens", [1, 2])
def test_the_window_of_each_prompt_that_the_other_pages_hold_is_kept(engine, max_tokens):
    llm, params = (
        engine(600, max_num_seqs=8, max_num_batched_tokens=1024),
        dataclasses.replace(SEEDED, max_tokens=max_tokens),
    )
    prompts = [prompt_of(1000, story) for story in range(25)]
    reused(llm, prompts, params)
    assert reused(llm, prompts, params) == [960] * 25


def test_a_long_limit_costs_short_requests_nothing_and_stats_show_the_scarcer_pages(tmp_path):
    folder = edited("gpt_oss", tmp_path, sliding_window=128, max_position_embeddings=2**15)
    options = {"kv_cache_bytes": 1000 * LAYER_PAGE_BYTES, "dtype": "float32"}
    usual, llm = (fake_llm(folder, max_model_len=n, **options) for n in (None, 2**15))
    windows = core_of(llm)._capacity.windows
    assert windows == core_of(usual)._capacity.windows
    with stepped_by_hand(llm) as step, llm.submit(prompt_of(100), SEEDED):
        step()
        assert (llm.stats.used_pages, llm.stats.total_pages) == (2, windows.pages)


@pytest.mark.parametrize("options", [{"layer_pages": 8}, {"layer_pages": 99, "max_model_len": 128}])
def test_every_layer_keeps_all_its_pages_where_no_window_could_move(engine, options):
    assert core_of(llm := engine(**options))._capacity.windows is None
    assert reused(llm, prompt_of(100)) == [0]
