from hypothesis import given, settings
from hypothesis import strategies as st

from jax_infer.engine.scheduler import Request, Scheduler

SIZES, PAGES, PAGE, STEP_TOKENS = (1, 2, 4, 8), 9, 4, 10


def scheduler_of(*shapes):
    scheduler = Scheduler(sizes=SIZES, step_tokens=STEP_TOKENS, pages=PAGES, page_size=PAGE)
    requests = [Request(prompt, prompt + output) for prompt, output in shapes]
    for request in requests:
        scheduler.add(request)
    return scheduler, requests


def spans(step):
    return [(chunk.start, chunk.stop, chunk.draws) for chunk in step.chunks]


def test_a_long_prompt_is_read_in_chunks_beside_a_decode():
    scheduler, _ = scheduler_of((2, 9), (20, 1))
    assert [spans(scheduler.schedule()) for _ in range(4)] == [
        [(0, 2, True), (0, 8, False)],
        [(2, 3, True), (8, 17, False)],
        [(3, 4, True), (17, 20, True)],
        [(4, 5, True)],
    ]


def test_pages_come_as_they_are_needed():
    scheduler, (request,) = scheduler_of((3, 30))
    assert [len(request.pages) for _ in range(7) if scheduler.schedule()] == [1, 1, 2, 2, 2, 2, 3]


def test_the_last_request_moves_to_a_smaller_bucket():
    scheduler, _ = scheduler_of((1, 1), (1, 1), (1, 5))
    assert scheduler.schedule().size == 4
    step = scheduler.schedule()
    assert (step.size, step.moves) == (1, {2: 0})
    assert (step.chunks[0].row, step.chunks[0].source) == (0, 2)


@settings(max_examples=300)
@given(st.lists(st.tuples(st.integers(1, 20), st.integers(1, 17)), max_size=14))
def test_a_device_that_follows_the_steps_sees_each_request_whole(shapes):
    scheduler, requests = scheduler_of(*shapes)
    rows, table, cache, drew, started = {}, {}, {}, {}, []
    drawn = dict.fromkeys(requests, 0)
    while step := scheduler.schedule():
        rows |= {new: rows[old] for old, new in step.moves.items()}
        rows |= {request.row: request for request in step.started}
        table |= {request.row: list(request.pages) for request in step.repaged}
        started += step.started
        assert not set(step.started) & set(drew.values())  # the host does not have that token yet
        assert step.size == min(size for size in SIZES if size >= len(step.chunks))
        assert sum(chunk.stop - chunk.start for chunk in step.chunks) <= STEP_TOKENS
        for request, row, start, stop, source, draws in step.chunks:
            assert start < stop
            assert rows[row] is request
            assert row < step.size
            assert drew[source] is request if source >= 0 else request not in drew.values()
            slots = {(table[row][i // PAGE], i % PAGE): (request, i) for i in range(stop)}
            cache |= dict(list(slots.items())[start:])
            assert slots.items() <= cache.items()
            drawn[request] += draws
        drew = {chunk.row: chunk.request for chunk in step.chunks if chunk.draws}
    assert list(dict.fromkeys(started)) == requests
    assert list(drawn.values()) == [output for _, output in shapes]
    assert sorted(scheduler.free_pages) == list(range(PAGES))
