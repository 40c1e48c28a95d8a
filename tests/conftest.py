import os

import hypothesis
import jax
import pytest
from jax.experimental.pallas import mosaic_gpu as plgpu

from jax_infer.checkpoint.files import Checkpoint
from jax_infer.ops import implementation as dispatch
from tests.support import KERNEL, SMOLLM2

hypothesis.settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=30, database=None
)
hypothesis.settings.load_profile("seeded")


def pytest_report_header():
    device = jax.devices()[0].device_kind
    return f"JAX {jax.__version__} on {device}; kernels run with implementation={KERNEL!r}"


def pytest_runtest_setup(item):
    if not item.get_closest_marker("kernel"):
        return
    if obstacle := dispatch.version_obstacle():
        pytest.skip(obstacle)
    slow = KERNEL == "interpret" and item.get_closest_marker("slow_to_interpret")
    if slow and not os.environ.get("JAX_INFER_INTERPRET_ALL"):
        pytest.skip("slow to interpret: set JAX_INFER_INTERPRET_ALL to run it")


@pytest.fixture(params=["xla", pytest.param(KERNEL, marks=pytest.mark.kernel)])
def implementation(request):
    return request.param


@pytest.fixture
def strict_dtypes():
    with jax.numpy_dtype_promotion("strict"):
        yield


@pytest.fixture
def kernels_run(monkeypatch):
    """The names of the kernels that have run, which is more than having been traced."""
    names, kernel = set(), plgpu.kernel

    def watched(*args, kernel_name, **options):
        def call(*arrays):
            jax.debug.callback(lambda: names.add(kernel_name))
            return kernel(*args, kernel_name=kernel_name, **options)(*arrays)

        return call

    def read():
        jax.effects_barrier()
        return names

    monkeypatch.setattr(plgpu, "kernel", watched)
    jax.clear_caches()
    yield read
    jax.clear_caches()


@pytest.fixture
def as_if_on_hopper(monkeypatch):
    monkeypatch.setattr(dispatch, "device_obstacle", lambda: None)


@pytest.fixture
def compilations():
    """A list that grows with every program that the back end compiles."""
    events = []

    def listen(event, duration, **_):
        if event.endswith("backend_compile_duration"):
            events.append(event)

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield events
    jax.monitoring.unregister_event_duration_listener(listen)


def downloaded(name):
    """The model's name, once it is in the hub's cache."""
    try:
        Checkpoint(name).weight_files()
    except OSError as error:
        if os.environ.get("JAX_INFER_REQUIRE_HUB"):
            raise
        pytest.skip(f"the model hub is out of reach: {error}")
    return name


@pytest.fixture(scope="session")
def smollm2():
    return downloaded(SMOLLM2)


@pytest.fixture(scope="session")
def gpt2():
    return downloaded("openai-community/gpt2")
