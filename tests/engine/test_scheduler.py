from hypothesis import given
from hypothesis import strategies as st

from jax_infer.engine.scheduler import Request, Scheduler

ROWS, PAGES, STEP_TOKENS = 3, 6, 10
sizes = st.tuples(st.integers(1, STEP_TOKENS), st.integers(1, 4), st.integers(1, PAGES))


@given(st.lists(sizes, max_size=12))
def test_every_request_runs_in_order_within_the_limits(shapes):
    requests = [Request(index, *shape) for index, shape in enumerate(shapes)]
    scheduler = Scheduler(requests, rows=ROWS, pages=PAGES, step_tokens=STEP_TOKENS)
    started, running = [], []
    while not scheduler.done:
        step = scheduler.schedule()
        if step.prefill:
            assert sum(request.prompt_len for request in step.requests) <= STEP_TOKENS
            started += step.requests
            running += step.requests
        rows, pages = [r.row for r in running], [page for r in running for page in r.pages]
        assert len(set(rows) & set(range(ROWS))) == len(running)
        assert len(set(pages) & set(range(PAGES))) == sum(r.num_pages for r in running)
        for request in step.requests:
            if request.steps == request.max_tokens:
                scheduler.finish(request)
                running.remove(request)
    assert started == requests
    assert all(request.steps == request.max_tokens for request in requests)
