"""`causal_conv` and `mamba2_scan`, against a recurrence that takes one token at a time."""

import functools
import re

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st

from jax_infer.ops import causal_conv, mamba2_scan
from tests import oracle
from tests.support import (
    BF16,
    F16,
    F32,
    KERNEL,
    ON_HOPPER,
    assert_rounded,
    lowered_kernels,
    normal,
    shaped,
)

TOKENS, SLOTS, CHUNK = 24, 6, 4
SMALLEST = 16, 32  # a head's state, as the kernel takes it

with_fixtures = settings(suppress_health_check=[HealthCheck.function_scoped_fixture])


@st.composite
def packings(draw):
    """Lengths, slots and resume flags of four sequences."""
    lengths = []
    for _ in range(4):
        length = draw(
            st.sampled_from([0, 1, 2, CHUNK - 1, CHUNK, CHUNK + 1, 2 * CHUNK, 11, TOKENS])
        )
        lengths.append(min(length, TOKENS - sum(lengths)))
    slots = draw(st.permutations([-1, *range(SLOTS)]))[:4]
    return lengths, slots, draw(st.lists(st.booleans(), min_size=4, max_size=4))


def scan_inputs(tokens=TOKENS, slots=SLOTS, heads=4, groups=2, size=SMALLEST, dtypes=(F32, F32)):
    return {
        "x": normal(0, (tokens, heads, size[0]), dtypes[0]),
        "dt": np.exp(normal(1, (tokens, heads)) - 2),
        "a": -np.exp(normal(2, (heads,))),
        "b": normal(3, (tokens, groups, size[1]), dtypes[0]),
        "c": normal(4, (tokens, groups, size[1]), dtypes[0], scale=size[1] ** -0.5),
        "d": normal(5, (heads,)),
        "states": normal(6, (slots, heads, *size), dtypes[1]),
    }


def conv_inputs(width=4, dtypes=(F32, F32), tokens=TOKENS, channels=4):
    return {
        "x": normal(0, (tokens, channels), dtypes[0]),
        "weight": normal(1, (width, channels), dtypes[0]),
        "bias": normal(2, (channels,), dtypes[0]),
        "states": normal(3, (SLOTS, width - 1, channels), dtypes[1]),
    }


def packed(lengths, slots, resume):
    return {"lengths": lengths, "slots": slots, "resume": resume}


def assert_right(actual, exact, dtypes=(F32, F32)):
    for result, expected, dtype in zip(actual, exact, dtypes, strict=True):
        assert_rounded(result, expected, dtype, atol=2e-5)


def halving(x, states, lengths, implementation, a=-0.6931472, **options):
    """`h = h / 2 + x` in every entry of a state, and `y = h`."""
    x = np.broadcast_to(np.float32(x)[:, None, None], (len(x), 1, SMALLEST[0]))
    states = np.broadcast_to(np.float32(states)[:, None, None, None], (len(states), 1, *SMALLEST))
    b = np.ones((len(x), 1, SMALLEST[1]))
    options |= {"chunk_size": 4, "implementation": implementation}
    y, states = mamba2_scan(x, b[..., 0], [a], b, b / b.shape[2], states, lengths, **options)
    return np.asarray(y)[:, 0, -1].tolist(), np.asarray(states)[:, 0, -1, -1].tolist()


@pytest.mark.parametrize(
    ("x", "states", "lengths", "options", "y", "final"),
    [
        ([1, 2, 3, 4, 5, 6], [0, 8], [3, 3], {}, [1, 2.5, 4.25, 8, 9, 10.5], [4.25, 10.5]),
        ([1, 2, 3, 4, 5, 6], [0, 8], [3, 3], {"a": -100.0}, [1, 2, 3, 4, 5, 6], [3, 6]),
        ([3], [8], [1], {"resume": False}, [3], [3]),
        ([3], [8], None, {"resume": False}, [3], [3]),
        ([1, 2, 7, 7], [0], [2], {}, [1, 2.5, 0, 0], [2.5]),
        ([1, 2], [4, 6, 8], None, {"slots": [1, -1]}, [4, 0], [4, 4, 8]),
        ([], [8], [0], {"resume": False}, [], [8]),
    ],
)
def test_known_scans(implementation, x, states, lengths, options, y, final):
    actual = halving(x, states, lengths, implementation, **options)
    assert actual == (pytest.approx(y), pytest.approx(final))


def test_neighbouring_heads_share_a_group(implementation):
    x, c = np.ones((2, 4, SMALLEST[0])), np.full((2, 2, SMALLEST[1]), 1 / SMALLEST[1])
    b, states = np.ones_like(c) * [[1], [10]], np.zeros((1, 4, *SMALLEST))
    y, _ = mamba2_scan(x, x[..., 0], np.zeros(4), b, c, states, [2], implementation=implementation)
    assert y[0, :, 0].tolist() == [1, 1, 10, 10]


def test_a_slow_decay_after_a_fast_one_keeps_its_digits(implementation):
    inputs = scan_inputs(slots=1, heads=1, groups=1)
    inputs["dt"][0], inputs["x"][0] = 1e6, 0
    actual = mamba2_scan(**inputs, lengths=[TOKENS], implementation=implementation)
    assert_right(actual, oracle.mamba2_scan(**inputs, **packed([TOKENS], [0], [True])))


def test_a_convolution_goes_on_from_its_state():
    states, ones = np.float32([[[1], [2], [3]]]), np.ones((4, 1))
    first, states = causal_conv([[4.0]], ones, states, [1])
    second, states = causal_conv([[5.0]], ones, states, None)
    assert (first.item(), second.item(), states.ravel().tolist()) == (10, 14, [3, 4, 5])


@pytest.mark.parametrize("width", [1, 2, 4])
@given(packings())
def test_the_convolution_is_the_recurrence(width, packing):
    arguments = conv_inputs(width, channels=3) | packed(*packing)
    assert_right(causal_conv(**arguments), oracle.causal_conv(**arguments))


@pytest.mark.kernel
@pytest.mark.parametrize(
    ("width", "channels", "dtype"), [(4, 132, BF16), *[(1, 4, F32), (8, 8448, F16)] * ON_HOPPER]
)
def test_the_convolutions_kernel_at_real_sizes(width, channels, dtype):
    packing = packed(
        [2, 140, 0, 3, 1, 20], [5, 0, 1, -1, 3, 2], [True, True, True, True, False, True]
    )
    arguments = conv_inputs(width, (dtype, F32), 170, channels) | packing
    actual = causal_conv(**arguments, implementation=KERNEL)
    assert_right(actual, oracle.causal_conv(**arguments), (dtype, F32))


@settings(with_fixtures, max_examples=30 if ON_HOPPER else 8)
@given(packings())
@example(([CHUNK, 1, 0, 2 * CHUNK + 1], [5, 0, 2, 1], [True, False, False, True]))
@example(([2, 3, 1, CHUNK], [3, -1, 2, 1], [False, True, True, False]))
def test_the_scan_is_the_recurrence(implementation, packing):
    arguments = scan_inputs(heads=2) | packed(*packing)
    actual = mamba2_scan(**arguments, chunk_size=CHUNK, implementation=implementation)
    assert_right(actual, oracle.mamba2_scan(**arguments))


@pytest.mark.parametrize("chunk_size", [1, CHUNK, 64])
@given(packings())
def test_chunks_of_any_size_and_odd_shapes(chunk_size, packing):
    arguments = scan_inputs(heads=6, size=(3, 5)) | packed(*packing)
    assert_right(mamba2_scan(**arguments, chunk_size=chunk_size), oracle.mamba2_scan(**arguments))


@pytest.mark.parametrize("dtypes", [(BF16, F32), (F16, BF16)])
def test_results_are_rounded_once(implementation, strict_dtypes, dtypes):
    packing = packed([9, 1], [4, 2], [True, True])
    arguments = scan_inputs(heads=2, dtypes=dtypes) | packing
    actual = mamba2_scan(**arguments, chunk_size=CHUNK, implementation=implementation)
    assert_right(actual, oracle.mamba2_scan(**arguments), dtypes)

    arguments = conv_inputs(dtypes=dtypes) | packing
    y, states = oracle.causal_conv(**arguments)
    actual = causal_conv(**arguments, silu=True, implementation=implementation)
    assert_right(actual, (y / (1 + np.exp(-y)), states), dtypes)


@pytest.mark.parametrize(("groups", "size"), [(1, (64, 128)), (2, (80, 256))])
@pytest.mark.parametrize("lengths", [None, [1, 0, 300, 64] if ON_HOPPER else [1, 0, 3]])
def test_real_sizes(implementation, groups, size, lengths):
    heads, rows = (128, 33) if ON_HOPPER else (2, 2)
    each = lengths or [1] * rows
    inputs = scan_inputs(sum(each), len(each), heads, groups, size, (BF16, F32))
    packing = packed(each, np.arange(len(each))[::-1], [True] * len(each))
    actual = mamba2_scan(**inputs, **packing | {"lengths": lengths}, implementation=implementation)
    assert_right(actual, oracle.mamba2_scan(**inputs, **packing), (BF16, F32))


@pytest.mark.kernel
@pytest.mark.hopper
@pytest.mark.parametrize(
    ("heads", "groups", "size", "state_dtype"),
    [(1, 1, (64, 128), F32), *[(6, 2, (128, 64), BF16), (24, 1, (64, 128), F32)] * ON_HOPPER],
)
def test_prompts_go_in_chunks_and_keep_apart(kernels_run, heads, groups, size, state_dtype):
    """Chunks start inside other sequences, of which some are short, padding or NaN."""
    lengths, slots = [3, 20, 17, 1, 130, 16], [0, 5, -1, 2, 1, 4]
    inputs = scan_inputs(sum(lengths) + 2, SLOTS, heads, groups, size, (BF16, state_dtype))
    inputs["dt"][50], inputs["x"][50] = 1e6, 0  # after which slow decays must keep their digits
    packing = packed(lengths, slots, [True, True, True, True, True, False])
    exact = oracle.mamba2_scan(**inputs, **packing)
    for name in ("x", "dt", "b", "c"):
        inputs[name][23:40] = inputs[name][-2:] = np.nan
    inputs["states"][4] = np.nan
    actual = mamba2_scan(**inputs, **packing, implementation=KERNEL)
    assert_right(actual, exact, (BF16, state_dtype))
    assert kernels_run() == {"mamba2_scan", "chunked_scan"}


@pytest.mark.parametrize("kind", ["conv", "scan"])
def test_nan_stays_in_its_sequence(implementation, kind):
    op, clean = functools.partial(causal_conv, implementation=implementation), conv_inputs()
    if kind == "scan":
        op = functools.partial(mamba2_scan, chunk_size=CHUNK, implementation=implementation)
        clean = scan_inputs(heads=2)
    packing = packed([3, 6, 1, 2], [0, 1, 2, 3], [True, True, False, False])
    spoilt = {name: array.copy() for name, array in clean.items()}
    for name in spoilt.keys() & {"x", "dt", "b", "c"}:
        spoilt[name][3:9] = spoilt[name][12:] = np.nan
    spoilt["states"][1:] = np.nan

    (y, states), expected = (jax.device_get(op(**v, **packing)) for v in (spoilt, clean))
    others = np.r_[:3, 9:TOKENS]
    assert np.isnan(y[3:9]).all()
    np.testing.assert_array_equal(y[others], expected[0][others])
    np.testing.assert_array_equal(states[[0, 2, 3]], expected[1][[0, 2, 3]])


def test_values_on_the_device_are_clamped(implementation):
    wild = packed(*map(jnp.array, ([-3, 2, 20, 2**31 - 1], [0, -7, SLOTS, 1], [True] * 4)))
    tame = packed([0, 2, 20, 2], [0, -1, -1, 1], [True] * 4)
    inputs = scan_inputs(heads=2)
    actual = mamba2_scan(**inputs, **wild, chunk_size=CHUNK, implementation=implementation)
    assert_right(actual, oracle.mamba2_scan(**inputs, **tame))
    assert_right(causal_conv(**conv_inputs(), **wild), oracle.causal_conv(**conv_inputs(), **tame))


def test_a_decode_loop_under_scan_and_vmap(implementation):
    inputs = scan_inputs(tokens=3, slots=1, heads=1, groups=1)
    a, d, given_states = inputs["a"], inputs["d"], jnp.array([inputs["states"], -inputs["states"]])

    def step(states, token):
        x, dt, b, c = (part[None] for part in token)
        y, states = mamba2_scan(x, dt, a, b, c, states, None, d=d, implementation=implementation)
        return states, y[0]

    tokens = [inputs[name] for name in ("x", "dt", "b", "c")]
    states, y = jax.vmap(lambda states: jax.lax.scan(step, states, tokens))(given_states)
    for i, start in enumerate(given_states):  # which is also still there
        arguments = inputs | {"states": start} | packed([3], [0], [True])
        assert_right((y[i], states[i]), oracle.mamba2_scan(**arguments))


@pytest.mark.parametrize("kind", ["conv", "scan"])
def test_gradients_are_the_recurrences(implementation, kind):
    op, exact, inputs = causal_conv, oracle.causal_conv, conv_inputs()
    if kind == "scan":
        op = functools.partial(mamba2_scan, chunk_size=CHUNK, implementation=implementation)
        exact, inputs = oracle.mamba2_scan, scan_inputs(heads=2)
    # These take more chunks than the tokens would fill.
    packing = packed([5, 1, 0, 9, 2, 2], [2, 0, 1, 4, 3, 5], [True, True, True, False, True, True])

    def loss(function, inputs):
        return sum((result**2).sum() for result in function(**inputs, **packing))

    for name, gradient in jax.jit(jax.grad(functools.partial(loss, op)))(inputs).items():
        direction = np.float64(normal(9, gradient.shape))
        ends = (loss(exact, inputs | {name: inputs[name] + h * direction}) for h in (1e-6, -1e-6))
        slope = np.subtract(*ends) / 2e-6
        chex.assert_trees_all_close((np.asarray(gradient) * direction).sum(), slope, rtol=1e-3)


@pytest.mark.parametrize("lengths", [[3, 5, 1], None])
def test_nan_in_padding_and_unused_slots_reaches_no_gradient(lengths):
    slots = [1, 2, -1] + [-1] * (0 if lengths else TOKENS - 3)
    for op, inputs in ((causal_conv, conv_inputs()), (mamba2_scan, scan_inputs(heads=2))):
        inputs["states"][0] = inputs["x"][8:] = np.nan
        bound = functools.partial(op, **packed(lengths, slots, True))
        gradient = jax.grad(lambda inputs, bound=bound: bound(**inputs)[0].sum())
        chex.assert_tree_all_finite(jax.jit(gradient)(inputs))


def test_scratch_memory_follows_neither_the_pool_nor_the_square_of_the_tokens():
    def scratch(function, tokens, slots, donated=()):
        inputs = scan_inputs(tokens, slots, heads=2)
        jitted = jax.jit(function, donate_argnums=donated).lower(inputs.pop("states"), inputs)
        return jitted.compile().memory_analysis().temp_size_in_bytes

    def scan(states, inputs):
        return mamba2_scan(**inputs, states=states, lengths=jnp.array([9]), slots=[0], chunk_size=4)

    assert scratch(scan, 16, 512, 0) < 2 * scratch(scan, 16, 2, 0)
    gradient = jax.grad(lambda *arrays: scan(*arrays)[0].sum(), argnums=1)
    assert scratch(gradient, 8192, 1) < 10 * scratch(gradient, 1024, 1)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"lengths": [20, 5]}, "lengths must sum to at most tokens=24, got 25"),
        ({"slots": [1, 1]}, "slots must be distinct, but for -1, got [1, 1]"),
        ({"slots": [1, 6]}, "each of slots must be from -1 to 5, got 6"),
        ({"slots": None}, "states must have a row for each of 2 sequences, got 6"),
        ({"lengths": None}, "slots must have shape [sequences=24], got [2]"),
        ({"resume": [1, 0]}, "resume must have dtype bool, got int"),
        ({"states": np.zeros((6, 2, 3))}, "states must have shape [slots, "),
    ],
)
def test_bad_arguments(changes, message):
    for op, inputs in ((causal_conv, conv_inputs()), (mamba2_scan, scan_inputs())):
        with pytest.raises(ValueError, match=re.escape(message)):
            op(**inputs | packed([2, 3], [0, 1], True) | changes)


def test_groups_have_to_divide_the_heads():
    with pytest.raises(ValueError, match="must divide the 4 heads, got 3"):
        mamba2_scan(**scan_inputs(slots=1, groups=3), lengths=[1])


@pytest.mark.kernel
def test_the_kernel_runs_when_asked_for(kernels_run):
    halving([1], [0], None, KERNEL)
    assert kernels_run() == {"mamba2_scan"}
    with pytest.raises(ValueError, match=r"cannot run mamba2_scan: .* not 12 and 16"):
        mamba2_scan(**scan_inputs(slots=1, size=(12, 16)), lengths=[1], implementation=KERNEL)


@pytest.mark.kernel
@pytest.mark.parametrize(
    ("size", "dtypes"), [((64, 128), (BF16, F32)), ((80, 256), (F16, BF16)), (SMALLEST, (F32, F32))]
)
def test_lowers_as_one_kernel(as_if_on_hopper, size, dtypes):
    inputs = {
        k: shaped(v.shape, v.dtype) for k, v in scan_inputs(6, size=size, dtypes=dtypes).items()
    }
    for lengths in (None, [0, 4, 1, 0, 0, 0]):

        def scan(inputs, lengths=lengths, **options):
            return mamba2_scan(**inputs, lengths=lengths, **options)

        assert lowered_kernels(scan, inputs) == 1
