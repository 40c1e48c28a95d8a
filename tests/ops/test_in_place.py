"""Kernels that write over an argument, when that is a slice of a larger array.

XLA likes to hand a kernel pointers into such arrays, which only a GPU shows.
"""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_infer import ops
from tests.support import ON_HOPPER, normal

pytestmark = pytest.mark.skipif(not ON_HOPPER, reason="only XLA's GPU compiler passes pointers")

IDS, LENGTHS = np.array([[1, 2], [3, 3]]), np.array([2, 2])
MASK = (normal(1, (2, 256)) > 0).astype(np.int8)


def penalties(x, using):
    return ops.apply_penalties(x, IDS, LENGTHS // 2, LENGTHS, frequency=1.0, implementation=using)


def repetition(x, using):
    return ops.apply_repetition_penalties(x, MASK, MASK, 2.0, implementation=using)


def swap(x, using):
    return ops.swap_rows(x, LENGTHS * 128, 0, 1, implementation=using)[0]


def scan(states, using):
    x, b = normal(2, (2, 1, 16)), normal(3, (2, 1, 32))
    dt = np.ones((2, 1), np.float32)
    return ops.mamba2_scan(x, dt, -dt[0], b, b, states, None, implementation=using)[1]


def rope(q, using):
    table = ops.rope_cache({"head_dim": 64}, 4)
    return ops.apply_rope(q, q[:, :1], LENGTHS, table, in_place=True, implementation=using)[0]


def cache_write(pages, using):
    arrays = normal(2, (2, 192)), LENGTHS, ops.rope_cache({"head_dim": 64}, 4), ops.KVCache(pages)
    return ops.split_qkv_into_cache(*arrays, IDS[0], implementation=using)[1]._pages


CASES = {
    penalties: (2, 256),
    repetition: (2, 256),
    swap: (2, 256),
    scan: (2, 1, 16, 32),
    rope: (2, 6, 64),
    cache_write: (1, 1, 2, 64, 64),
}


def on_slices(op, using):
    def run(layers):
        layers = 2 * layers
        mapped = jax.lax.map(lambda x: op(x, using), layers)
        return mapped, jnp.zeros_like(layers).at[2].set(op(layers[1], using)), layers

    return jax.jit(run)


@pytest.mark.parametrize("op", CASES)
def test_a_slice_gives_what_it_does_through_xla(op):
    layers = normal(0, (3, *CASES[op]))
    actual, expected = (on_slices(op, using)(layers) for using in ("pallas", "xla"))
    chex.assert_trees_all_close(actual, expected, rtol=1e-5, atol=1e-5)
