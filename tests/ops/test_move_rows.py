import functools
import re

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jax_infer.ops import KVCache, merge_new_tokens, permute_rows, swap_rows
from tests.support import KERNEL, ON_HOPPER, lowered_kernels, shaped


def filled(lengths, max_len, dtype="int32", fill=-1):
    values = np.random.default_rng(0).integers(1, 100, (len(lengths), max_len))
    live = np.arange(max_len)[None] < np.array(lengths)[:, None]
    return np.where(live, values, fill).astype(jnp.dtype(dtype))


def assert_moved(actual, rows, lengths, order, fill=-1):
    """Row -1, appended here, is an empty one."""

    def moved(x):
        return np.vstack([x, np.full_like(x[:1], x.dtype != bool and fill)])[order]

    expected = jax.tree.map(moved, rows), np.array([*lengths, 0], np.int32)[order]
    chex.assert_trees_all_equal(actual, expected, strict=True)


def test_a_swap_leaves_nothing_stale(implementation):
    rows = np.array([[1, 2, 3], [9, -1, -1]], np.int32)
    swapped, lengths = swap_rows(rows, [3, 1], 0, 1, implementation=implementation)
    assert (swapped.tolist(), lengths.tolist()) == ([[9, -1, -1], [1, 2, 3]], [1, 3])


BATCH, MAX_LEN = 5, 1100
row_lengths = st.lists(st.integers(0, MAX_LEN), min_size=BATCH, max_size=BATCH)
indices = st.integers(-1, BATCH - 1)


def test_any_swap(implementation):
    @given(row_lengths, indices, indices)
    def check(lengths, i, j):
        rows, order = filled(lengths, MAX_LEN), np.arange(BATCH)
        if min(i, j) >= 0:
            order[[i, j]] = j, i
        actual = swap_rows(rows, lengths, i, j, implementation=implementation)
        assert_moved(actual, rows, lengths, order)

    check()


def test_any_order(implementation):
    @given(row_lengths, st.lists(indices, min_size=BATCH, max_size=BATCH))
    def check(lengths, order):
        rows = filled(lengths, MAX_LEN)
        actual = permute_rows(rows, lengths, order, implementation=implementation)
        assert_moved(actual, rows, lengths, order)

    check()


@pytest.mark.parametrize(
    ("batch", "max_len"),
    [(130, 19), *[(1, 1), (256, 4099), (1025, 700), (4096, 33), (3, 300_001)] * ON_HOPPER],
)
def test_large_arrays_in_place(implementation, batch, max_len):
    rng = np.random.default_rng(1)
    lengths, order = rng.integers(0, max_len + 1, batch), rng.permutation(batch)
    rows, pair = filled(lengths, max_len), np.arange(batch)
    pair[[0, -1]] = batch - 1, 0
    for op, arguments, expected in (permute_rows, [order], order), (swap_rows, pair[[0, -1]], pair):
        donating = jax.jit(functools.partial(op, implementation=implementation), donate_argnums=0)
        assert_moved(donating(jnp.array(rows), lengths, *arguments), rows, lengths, expected)


def test_a_pytree_of_several_dtypes(implementation):
    lengths, order = [3, 0, 5], [2, -1, 0]
    dtypes = ["uint8", "bfloat16", "float32", *["int16", "uint32", "float16"] * ON_HOPPER]
    rows = {name: filled(lengths, 7, name, fill=7) for name in dtypes}
    rows["mask"] = filled(lengths, 7, bool, fill=0)
    inputs = jax.tree.map(jnp.array, rows)
    actual = permute_rows(inputs, lengths, order, fill=7, implementation=implementation)
    assert_moved(actual, rows, lengths, order, fill=7)
    chex.assert_trees_all_equal(inputs, rows)


def test_what_cannot_be_checked_stays_inside_the_array(implementation):
    rows, lengths = filled([4, 0, 2], 4), jnp.array([2**31 - 1, -5, 2])
    order = jnp.array([2**30, 0, -7])
    actual = permute_rows(rows, lengths, order, implementation=implementation)
    assert_moved(actual, rows, lengths.tolist(), [-1, 0, -1])
    for j in 3, -(2**31):
        actual = swap_rows(rows, lengths, 0, jnp.int32(j), implementation=implementation)
        assert_moved(actual, rows, lengths.tolist(), [0, 1, 2])


@pytest.mark.kernel
def test_the_kernel_touches_only_the_live_prefixes():
    rows = np.array([[1, 2, 77], [3, -1, 88], [4, 55, 66]], np.int32)
    moved, _ = permute_rows(rows, [2, 1, 1], [1, 0, 2], implementation=KERNEL)
    assert moved.tolist() == [[3, -1, 77], [1, 2, 88], [4, 55, 66]]


def test_on_a_slice_of_a_larger_array(implementation):
    rows, lengths = filled([3, 2, 1], 3), np.array([3, 2, 1], np.int32)

    def swap_the_last_two(rows, lengths):
        moved = swap_rows(rows[1:], lengths[1:], 0, 1, implementation=implementation)
        return rows.at[1:].set(moved[0]), lengths.at[1:].set(moved[1])

    actual = jax.jit(swap_the_last_two, donate_argnums=(0, 1))(jnp.array(rows), jnp.array(lengths))
    assert_moved(actual, rows, lengths, [0, 2, 1])


def test_under_vmap(implementation):
    rows, lengths = filled([2, 1], 3), [2, 1]
    op = functools.partial(permute_rows, rows, lengths, implementation=implementation)
    moved, new_lengths = jax.vmap(op)(jnp.array(orders := [[1, 0], [-1, 1]]))
    for *actual, order in zip(moved, new_lengths, orders, strict=True):
        assert_moved(tuple(actual), rows, lengths, order)


@pytest.mark.kernel
@pytest.mark.parametrize(("batch", "dtype"), [(256, "int32"), (3, "int8"), (1025, "bfloat16")])
def test_lowers_for_cuda(as_if_on_hopper, batch, dtype):
    rows, column = shaped((batch, 131_072), dtype), shaped((batch,), "int32")
    assert lowered_kernels(permute_rows, rows, column, column) == 1
    assert lowered_kernels(swap_rows, rows, column, *[shaped((), "int32")] * 2) == 1


@pytest.mark.kernel
def test_the_kernel_refuses_entries_of_less_than_a_byte():
    with pytest.raises(ValueError, match="not int4"):
        swap_rows(jnp.zeros((2, 2), jnp.int4), [0, 0], 0, 1, implementation=KERNEL)


def test_a_fill_may_be_a_scalar_of_the_rows_own_dtype():
    lowest = jnp.finfo(jnp.bfloat16).min
    assert permute_rows(jnp.ones((1, 1), jnp.bfloat16), [1], [-1], fill=lowest)[0] == lowest


ROWS = filled([1, 2], 3)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: swap_rows(ROWS, [1, 2], 0, 2), "each of j must be from -1 to 1, got 2"),
        (lambda: swap_rows(ROWS, [1, 4], 0, 1), "each of lengths must be from 0 to 3, got 4"),
        (lambda: swap_rows(ROWS.tolist(), [1, 2], 0, 1), "rows must be an array or a pytree"),
        (lambda: swap_rows({"a": ROWS, "b": ROWS[:1]}, [1, 2], 0, 1), "rows['b'] must have shape"),
        (lambda: swap_rows(ROWS.astype("uint8"), [1, 2], 0, 1), "a value that uint8 can hold"),
        (lambda: swap_rows(ROWS, [1, 2], 0, 1, fill=10**400), "fill must be a Python or NumPy"),
        (lambda: swap_rows(np.full((2, 3), 2**40), [3, 3], 0, 1), "rows must fit in int32"),
        (lambda: permute_rows(ROWS, [1, 2], [0]), "order must have shape [batch=2], got [1]"),
        (lambda: permute_rows(ROWS, [1, 2], [0, 1], fill=None), "fill must be a Python or NumPy"),
        (lambda: merge_new_tokens([1], [2], [1]), "each of source_rows must be from -1 to 0"),
        (lambda: merge_new_tokens([1], [2], [0, 0]), "source_rows must have shape [tokens=1]"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        call()


def test_minus_one_never_wraps():
    assert merge_new_tokens([10, 20, 30], [11, 99], [0, -1, -1]).tolist() == [11, 20, 30]
    assert merge_new_tokens([10, 20], [11], jnp.array([1, -2])).tolist() == [10, 20]
    assert merge_new_tokens([10], [], [-1]).tolist() == [10]

    cache, ones = KVCache.create(1, 1, 1, dtype="float32"), np.ones((2, 1, 1))
    expected = cache.write(11 * ones[:1], ones[:1], [0])
    chex.assert_trees_all_equal(cache.write(ones * [[[11]], [[99]]], ones, [0, -1]), expected)


def test_a_numpy_buffer_may_be_rewritten_after_the_call():
    """JAX shares a buffer that is aligned, and reads it only once the other inputs are ready."""
    memory = np.zeros(4096 + 16, np.int32)
    ids = memory[-memory.ctypes.data % 64 // 4 :][:4096]
    slow_zero = jax.jit(lambda x: jnp.linalg.matrix_power(x, 32)[0, 1:2].astype(jnp.int32))
    identity, sources = jnp.eye(600), np.full(4096, -1)
    for _ in range(3):  # the first round waits for the compiler
        ids[:] = 7
        merged = merge_new_tokens(ids, slow_zero(identity), sources)
        kept, _ = permute_rows(ids[None], [4096], slow_zero(identity))
        ids[:] = 0
        assert (np.unique(merged).tolist(), np.unique(kept).tolist()) == ([7], [7])
