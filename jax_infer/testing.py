"""Checks for a model of your own, before you trust what `LLM` generates with it."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jax_infer.engine import LLM, RequestOutput
from jax_infer.engine.traits import traits_of
from jax_infer.models import Batch, Model
from jax_infer.ops.checks import POSITIVE, refuse
from jax_infer.sampling import Limits, SamplingParams

__all__ = ["check_model"]

_LENGTHS = 5, 1, 70  # the last goes past the end of a page
_NEW_TOKENS, _CHUNK, _ALTERNATIVES = 4, 16, 5
_TOLERANCE = {4: 2e-3, 2: 0.25}  # by the bytes of the model's narrowest floats


class _Comparison(NamedTuple):
    """Logprobs of one sequence, from two ways of computing them: `[positions, some tokens]`."""

    what: str
    advice: str
    actual: np.ndarray
    expected: np.ndarray


def check_model(model: Model, *, tolerance: float | None = None) -> None:
    """Run a model in each way that `LLM` may, and raise `AssertionError` where it first differs.

    A sequence alone and without caches is the reference. The model has to match that on a prefix,
    packed with other sequences and padding, and in the engine: in chunks, a token at a time, and
    in caches that others have used. Members that are missing or misshapen raise `ValueError`.

    `tolerance` is the largest error in a logprob, as a share of the logits' standard deviation:
    0.002 by default, and 0.25 for a model with 16-bit floats. So check in float32 if you can, with
    weights that are not zero.
    """
    if not isinstance(model, nnx.Module):
        raise refuse("model", "an nnx.Module", model)
    traits = traits_of(model)
    if tolerance is None:
        dtypes = [traits.dtype, *(jax.typeof(x).dtype for x in jax.tree.leaves(nnx.state(model)))]
        narrowest = min(d.itemsize for d in dtypes if jnp.issubdtype(d, jnp.floating))
        tolerance = _TOLERANCE[4 if narrowest >= 4 else 2]
    tolerance = POSITIVE.scalar("tolerance", tolerance)
    new = min(_NEW_TOKENS, traits.max_positions - 1)
    rng = np.random.default_rng(0)
    prompts = [
        rng.integers(0, traits.vocab_size, min(length, traits.max_positions - new)).tolist()
        for length in _LENGTHS
    ]
    with jax.default_matmul_precision("highest"):
        (longest,) = _uncached(model, prompts[-1:])
        if not np.isfinite(spread := longest.std(axis=1).mean()) or spread == 0:
            raise AssertionError(
                "the model's logits are all equal, or not all finite, so nothing can be compared"
            )
        comparisons = itertools.chain(
            _without_caches(model, prompts, longest), _in_the_engine(model, prompts, new)
        )
        for what, advice, actual, expected in comparisons:
            errors = np.abs(actual - expected).max(axis=1)
            for position in np.flatnonzero(~(errors <= tolerance * spread))[:1]:
                raise AssertionError(
                    f"{what}: a logprob after position {position} is off by "
                    f"{errors[position]:.2g}, where {tolerance * spread:.2g} is allowed. {advice}"
                )


@nnx.jit
def _logprobs(model: Any, batch: Batch) -> jax.Array:
    hidden, _ = model(batch, None)
    return jax.nn.log_softmax(model.logits(hidden).astype(jnp.float32))


def _uncached(model: Any, sequences: Sequence[list[int]], padding: int = 0) -> list[np.ndarray]:
    lengths = np.array([len(sequence) for sequence in sequences])
    batch = Batch.pack(np.pad(np.concatenate(sequences), (0, padding)), lengths)
    return np.split(np.asarray(_logprobs(model, batch)), lengths.cumsum())[:-1]


def _without_caches(
    model: Any, prompts: list[list[int]], longest: np.ndarray
) -> Iterator[_Comparison]:
    half = (len(longest) + 1) // 2
    changed = prompts[-1][:half] + [(t + 1) % longest.shape[1] for t in prompts[-1][half:]]
    yield _Comparison(
        "run twice",
        "Something in the model is random: turn dropout off with model.eval().",
        _uncached(model, prompts[-1:])[0],
        longest,
    )
    yield _Comparison(
        "with later tokens changed",
        "A token sees those after it: let tokens meet only in Attention and Mamba2Mixer.",
        _uncached(model, [changed])[0][:half],
        longest[:half],
    )
    yield _Comparison(
        "packed against alone",
        "A sequence depends on where it lies in the run: take positions from batch.positions, and "
        "let tokens meet only in Attention and Mamba2Mixer.",
        _uncached(model, prompts, padding=3)[-1],
        longest,
    )


def _in_the_engine(model: Any, prompts: list[list[int]], new: int) -> Iterator[_Comparison]:
    llm = LLM(
        model,
        max_model_len=len(prompts[-1]) + new,
        max_num_seqs=2,
        max_num_batched_tokens=_CHUNK,
        limits=Limits(logprobs=_ALTERNATIVES),
    )
    scored: dict[str, Any] = dict.fromkeys(("logprobs", "prompt_logprobs"), _ALTERNATIVES)
    params = SamplingParams(seed=0, max_tokens=new, ignore_eos=True, **scored)
    results = llm.generate(prompts[::-1], params, progress=False)
    sequences = [r.prompt_token_ids + r.outputs[0].token_ids for r in results]
    for result, expected in zip(results, _uncached(model, sequences), strict=True):
        what = f"cached against uncached, for a prompt of {len(result.prompt_token_ids)} tokens"
        if result.outputs[0].finish_reason == "error":
            raise AssertionError(f"{what}: the model gave NaN with caches")
        yield _Comparison(
            f"{what} read {_CHUNK} at a time",
            "Give each layer a cache of its own, return the new ones in the same places, take "
            "positions from batch.positions, and keep no other state from call to call.",
            *_reported(result, expected),
        )


def _reported(result: RequestOutput, expected: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The logprobs that the engine gave, and those of the same tokens in `expected`."""
    entries: list[Any] = [*(result.prompt_logprobs or ())[1:], *(result.outputs[0].logprobs or ())]
    tokens = np.array([np.resize(list(entry), _ALTERNATIVES + 1) for entry in entries])
    actual = [[entry[t].logprob for t in own] for entry, own in zip(entries, tokens, strict=True)]
    return np.array(actual), np.take_along_axis(expected[:-1], tokens, axis=1)
