import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_infer.ops import apply_repetition_penalties
from pallas_kernels.sampling.apply_repetition_penalties import apply_repetition_penalties as kernel
from tests import oracle
from tests.support import (
    FEWER_SHAPES,
    LOGITS_SHAPES,
    affordable,
    assert_rounded,
    lowered_kernels,
    normal,
    shaped,
)


def inputs(batch, vocab, dtype="float32", mask_dtype=np.int8):
    rng = np.random.default_rng(vocab)
    masks = (rng.integers(0, 4, (2, batch, vocab), np.int8) == 0).astype(mask_dtype)
    masks[0, :, -1] = masks[1, :, 0] = 1
    return normal(0, (batch, vocab), dtype, 3), *masks, rng.uniform(0.5, 2, batch).astype("f")


def expected(logits, prompt_mask, output_mask, penalties):
    return oracle.repetition_penalties(logits, (prompt_mask | output_mask) != 0, penalties)


@pytest.mark.parametrize(("batch", "vocab", "dtype"), FEWER_SHAPES)
@pytest.mark.slow
def test_matches_the_oracle(implementation, batch, vocab, dtype):
    args = inputs(affordable(batch, vocab, implementation), vocab, dtype)
    op = functools.partial(apply_repetition_penalties, implementation=implementation)
    exact = expected(*args)
    assert_rounded(op(*args), exact, dtype)
    assert_rounded(
        jax.jit(op, donate_argnums=0)(jnp.array(args[0].copy()), *args[1:]), exact, dtype
    )


@pytest.mark.kernel
@pytest.mark.parametrize(("batch", "vocab", "dtype"), LOGITS_SHAPES)
def test_lowers_for_cuda(as_if_on_hopper, batch, vocab, dtype):
    op = functools.partial(apply_repetition_penalties, implementation="pallas")
    mask, logits = shaped((batch, vocab), "int8"), shaped((batch, vocab), dtype)
    args = logits, mask, mask, shaped((batch,), "float32")
    assert lowered_kernels(op, *args) == 1
    out_of_place = functools.partial(kernel, in_place=False, interpret=False)
    assert lowered_kernels(out_of_place, *args) == 1


def test_bool_masks(implementation):
    args = inputs(3, 1500, mask_dtype=bool)
    actual = apply_repetition_penalties(*args, implementation=implementation)
    assert_rounded(actual, expected(*args), "float32")


def test_a_token_in_both_masks_is_penalised_once(implementation):
    logits = [[2.0, -2.0, 0.0, 1.0, -np.inf, 4.0]]
    prompt, output = np.int8([[[1, 1, 1, 0, 1, -128]], [[1, 0, 0, 0, 0, 2]]])
    actual = apply_repetition_penalties(logits, prompt, output, 2, implementation=implementation)
    chex.assert_trees_all_equal(actual, np.float32([[1, -4, 0, 1, -np.inf, 2]]))


def test_leaves_its_input_as_it_was(implementation):
    args = inputs(2, 2048)
    logits = jnp.asarray(args[0].copy())
    op = functools.partial(apply_repetition_penalties, implementation=implementation)
    jax.block_until_ready([op(logits, *args[1:]), jax.jit(op)(logits, *args[1:])])
    chex.assert_trees_all_equal(logits, args[0])


def test_under_vmap_and_scan(implementation):
    logits, *rest = inputs(2, 300)
    op = functools.partial(apply_repetition_penalties, implementation=implementation)
    stack = np.stack([logits, -logits, 2 * logits])
    exact = np.stack([expected(x, *rest) for x in stack])
    assert_rounded(jax.vmap(lambda x: op(x, *rest))(stack), exact, "float32")
    assert_rounded(jax.lax.map(lambda x: op(x, *rest), stack), exact, "float32")


def test_no_rows(implementation):
    actual = apply_repetition_penalties(*inputs(0, 17), implementation=implementation)
    chex.assert_shape(actual, (0, 17))


def test_gradient(implementation):
    mask = np.int8([[1, 1, 0]])
    op = functools.partial(apply_repetition_penalties, implementation=implementation)
    gradient = jax.grad(lambda x: op(x, mask, mask, 2).sum())(jnp.array([[1.0, -1.0, 1.0]]))
    assert gradient.tolist() == [[0.5, 2, 1]]
