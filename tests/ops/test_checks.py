"""Bad arguments are named, with what was expected and what came."""

import re

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_infer import ops

KEY, LOGITS, MASK = jax.random.key(0), np.zeros((2, 5), "f"), np.zeros((2, 5), bool)
HEADS, TABLE, IDS = np.zeros((2, 3, 4), "f"), np.zeros((6, 4), "f"), [[0, 1], [2, -1]]


def cache():
    return ops.KVCache.create(2, 3, 4, dtype="float32")


BAD_CALLS = {
    "page_table[1, 1] must be a page": lambda: ops.paged_attention(
        HEADS, cache(), [[0, -1], [1, -1]], [64, 65]
    ),
    "interleaved must be True or False": lambda: ops.apply_rope(
        HEADS, HEADS, [0, 1], TABLE, interleaved="no"
    ),
    "'longrope', 'proportional', got None": lambda: ops.rope_cache(
        {"head_dim": 4, "rope_scaling": {"factor": 4}}, 1
    ),
    "logits must have shape [batch, vocab], got [5]": lambda: ops.sample_tokens(KEY, LOGITS[0]),
    "logits must have dtype float32 or bfloat16 or float16, got int32": lambda: ops.sample_tokens(
        KEY, LOGITS.astype("i")
    ),
    "logits must have a vocab axis": lambda: ops.sample_tokens(KEY, LOGITS[:, :0]),
    "logits must be a rectangular array": lambda: ops.sample_tokens(KEY, [[1.0], [1.0, 2.0]]),
    "key must be a key from jax.random.key, got 0": lambda: ops.sample_tokens(0, LOGITS),
    "key must be one key or have shape [batch=2], got [3]": lambda: ops.sample_tokens(
        jax.random.split(KEY, 3), LOGITS
    ),
    "temperature must be a finite number of at least 0, got -1": lambda: ops.sample_tokens(
        KEY, LOGITS, temperature=[1, -1]
    ),
    "temperature must be a finite number of at least 0, got nan": lambda: ops.sample_tokens(
        KEY, LOGITS, temperature=np.nan
    ),
    "top_k must be an integer of at least -1, got 2.5": lambda: ops.sample_tokens(
        KEY, LOGITS, top_k=2.5
    ),
    "top_k must be an integer of at least -1, got dtype float32": lambda: ops.sample_tokens(
        KEY, LOGITS, top_k=jnp.ones(2)
    ),
    "top_p must be above 0 and at most 1, got 0": lambda: ops.sample_tokens(KEY, LOGITS, top_p=0),
    "min_p must be from 0 to 1, got None": lambda: ops.sample_tokens(KEY, LOGITS, min_p=None),
    "min_p must be a scalar or have shape [batch=2], got [1]": lambda: ops.sample_tokens(
        KEY, LOGITS, min_p=[0.5]
    ),
    "implementation must be None, 'xla', 'pallas' or 'interpret', got 'triton'": lambda: (
        ops.sample_tokens(KEY, LOGITS, implementation="triton")
    ),
    "output_mask must have shape [batch=2, vocab=5], got [2, 4]": lambda: (
        ops.apply_repetition_penalties(LOGITS, MASK, MASK[:, :4], 1)
    ),
    "prompt_mask must have dtype bool or int8, got float32": lambda: ops.apply_repetition_penalties(
        LOGITS, LOGITS, MASK, 1
    ),
    "penalties must be a finite number above 0, got 1e-40": lambda: ops.apply_repetition_penalties(
        LOGITS, MASK, MASK, 1e-40
    ),
    "each of token_ids must be from -1 to 4, got 5": lambda: ops.apply_penalties(
        LOGITS, [[0], [5]], [0, 0], [1, 1]
    ),
    "each of seq_lens must be from 0 to 2, got 3": lambda: ops.apply_penalties(
        LOGITS, IDS, [0, 0], [1, 3]
    ),
    "prompt_lens must be at most seq_lens, got 2 and 1": lambda: ops.apply_penalties(
        LOGITS, IDS, [2, 0], [1, 1]
    ),
    "each of positions must be from -1 to 5, got 6": lambda: ops.apply_rope(
        HEADS, HEADS, [0, 6], TABLE
    ),
    "positions must hold integers, got dtype float64": lambda: ops.apply_rope(
        HEADS, HEADS, [0.0, 1.0], TABLE
    ),
    "cos_sin_cache must have an even width of at most head_dim=4, got 6": lambda: ops.apply_rope(
        HEADS, HEADS, [0, 1], TABLE.T
    ),
    "max_positions must be an integer from 1 to 16777216, got 0": lambda: ops.rope_cache(
        {"head_dim": 8}, 0
    ),
    "hidden_size must be an integer of at least 1, got None": lambda: ops.rope_cache({}, 1),
    "factor must be a finite number above 0, got None": lambda: ops.rope_cache(
        {"head_dim": 4, "rope_scaling": {"type": "llama3"}}, 1
    ),
    "lengths must sum to at most total=6, got 9": lambda: ops.segment_ids([2, 3, 4], 6),
    "each of lengths must be from 0": lambda: ops.segment_ids([-1], 6),
    "dtype must be float32, bfloat16 or float16, got 'int4 '": lambda: ops.KVCache.create(
        1, 1, 1, dtype="int4 "
    ),
    "each of slots must be from -1 to 127, got 128": lambda: cache().write(HEADS, HEADS, [0, 128]),
    "q must have a multiple of kv_heads=3 heads, got 2": lambda: ops.paged_attention(
        HEADS[:, :2], cache(), [[0], [1]], [1, 1]
    ),
    "each of seq_lens must be from 0 to 64, got 65": lambda: ops.paged_attention(
        HEADS, cache(), [[0], [1]], [1, 65]
    ),
    "v must have dtype float32, got float16": lambda: ops.prefill_attention(
        HEADS, HEADS, HEADS.astype("e"), [0, 0]
    ),
}


@pytest.mark.parametrize("message", BAD_CALLS)
def test_is_refused(message):
    with pytest.raises(ValueError, match=re.escape(message)):
        BAD_CALLS[message]()


def test_a_numpy_buffer_may_be_rewritten_after_the_call():
    logits, ids = np.ones((64, 2**16), np.float32), np.zeros((64, 1), np.int32)
    results = [ops.apply_penalties(logits, ids, [0] * 64, [1] * 64, presence=1) for _ in range(3)]
    logits[:], ids[:] = 7, 1
    for result in results:
        chex.assert_trees_all_equal(result[:, :2], np.tile(np.float32([0, 1]), (64, 1)))
