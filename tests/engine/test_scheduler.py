import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from jax_infer import SamplingParams
from jax_infer.engine.adapters import Adapter
from jax_infer.engine.batching.scheduler import Scheduler
from jax_infer.engine.batching.sequence import Sequence
from jax_infer.engine.cache.manager import CacheManager
from jax_infer.engine.events import Events
from jax_infer.engine.request import Request

SIZES, PAGES, PAGE, STEP_TOKENS = (1, 2, 4, 8), 9, 4, 10
PARAMS = SamplingParams()


def scheduler_of(*shapes):
    cache = CacheManager(pages=PAGES, state_slots=0, page_size=PAGE)
    scheduler = Scheduler(cache, row_buckets=SIZES, token_buckets=(2, 4, STEP_TOKENS))
    requests = [
        Sequence(Request(None, np.ones(prompt), PARAMS, [PARAMS], output), 0, Events())
        for prompt, output in shapes
    ]
    for request in requests:
        scheduler.add(request)
    return scheduler, requests


def spans(step):
    """For each request, its row, the tokens that it reads, and whether it draws."""
    drawing = zip(step.drawing, step.rows, step.lengths, strict=True)
    own = {request: (row, length - 1, length, True) for request, row, length in drawing}
    for request, start, stop in step.chunks:
        row = request.row
        assert request not in own or own[request] == (row, stop - 1, stop, True)
        own[request] = row, start, stop, request in own
    return own


def test_a_long_prompt_is_read_in_chunks_beside_a_decode():
    scheduler, _ = scheduler_of((2, 9), (20, 1))
    assert [[span[1:] for span in spans(scheduler.schedule()).values()] for _ in range(4)] == [
        [(0, 2, True), (0, 8, False)],
        [(2, 3, True), (8, 17, False)],
        [(3, 4, True), (17, 20, True)],
        [(4, 5, True)],
    ]


def test_after_many_prompts_a_step_fills_a_smaller_bucket_rather_than_pad_a_large_one():
    def tokens_of_steps(*prompts):
        for length in prompts:
            scheduler.add(
                Sequence(Request(None, np.ones(length), PARAMS, [PARAMS], 1), 0, Events())
            )
        return [step.num_tokens for step in iter(scheduler.schedule, None)]

    cache = CacheManager(pages=300, state_slots=0, page_size=64)
    buckets = 256, 512, 1024, 2048, 4096, 8192
    scheduler = Scheduler(cache, row_buckets=(256,), token_buckets=buckets)
    assert tokens_of_steps(*[4000] * 16) == [8192] * 7 + [4096, 2048, 512]
    assert tokens_of_steps(4000, 2656) == [6656]
    assert tokens_of_steps(*[4000] * 12) == [8192] * 5 + [4096, 2048, 896]
    assert tokens_of_steps(*[4000] * 10) == [8192] * 4 + [7232]


def test_a_request_that_waits_for_an_adapters_slot_is_passed_by_a_batch_and_no_more():
    cache = CacheManager(pages=PAGES, state_slots=0, page_size=PAGE, adapter_slots=1)
    scheduler = Scheduler(cache, row_buckets=(4,), token_buckets=(1, 4))
    names = []

    def add(name):
        request = Request(None, np.ones(1), PARAMS, [PARAMS], 2).with_adapter(Adapter(name, {}))
        scheduler.add(Sequence(request, 0, Events()))

    add(b"a")
    add(b"b")
    for _ in range(7):  # some request for the first adapter is always running or waiting
        add(b"a")
        names += [s.request.adapter.key for s in scheduler.schedule().started]
    assert names[:6] == [b"a"] * 5 + [b"b"]


def test_pages_come_as_they_are_needed():
    scheduler, (request,) = scheduler_of((3, 30))
    assert [len(request.pages) for _ in range(7) if scheduler.schedule()] == [1, 1, 2, 2, 2, 2, 3]


def test_the_last_request_moves_to_a_smaller_bucket():
    scheduler, _ = scheduler_of((1, 1), (1, 1), (1, 5))
    assert scheduler.schedule().size == 4
    step = scheduler.schedule()
    assert (step.size, step.moves) == (1, {2: 0})
    assert (step.rows, step.chunks) == ([0], [])


@settings(max_examples=300)
@given(st.lists(st.tuples(st.integers(1, 20), st.integers(1, 17)), max_size=14))
def test_a_device_that_follows_the_steps_sees_each_request_whole(shapes):
    scheduler, requests = scheduler_of(*shapes)
    rows, table, cache, drew, started = {}, {}, {}, {}, []
    drawn = dict.fromkeys(requests, 0)
    while step := scheduler.schedule():
        rows |= {new: rows[old] for old, new in step.moves.items()}
        rows |= {request.row: request for request in step.started}
        table |= {request.row: list(request.pages) for request in step.changed}
        started += step.started
        assert not set(step.started) & set(drew.values())  # the host does not have that token yet
        assert step.size == min(size for size in SIZES if size >= len(spans(step)))
        assert sum(stop - start for _, start, stop, _ in spans(step).values()) <= STEP_TOKENS
        sent, sources = {c.sequence for c in step.chunks}, {n: o for o, n in step.moves.items()}
        for request, (row, start, stop, draws) in spans(step).items():
            assert start < stop
            assert rows[row] is request
            assert row < step.size
            if request in sent:
                assert request not in drew.values()
            else:
                assert drew[sources.get(row, row)] is request
            slots = {(table[row][i // PAGE], i % PAGE): (request, i) for i in range(stop)}
            cache |= dict(list(slots.items())[start:])
            assert slots.items() <= cache.items()
            drawn[request] += draws
        drew = dict(zip(step.rows, step.drawing, strict=True))
    assert list(dict.fromkeys(started)) == requests
    assert list(drawn.values()) == [output for _, output in shapes]
    scheduler.cache.check([])
