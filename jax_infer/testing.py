"""Checks for a model of your own, before you trust what `LLM` generates with it."""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import Mesh

from jax_infer.engine import LLM, RequestOutput
from jax_infer.engine.loading import load
from jax_infer.models import Batch, Model
from jax_infer.ops.checks import POSITIVE, refuse
from jax_infer.parallel.layout import resharded
from jax_infer.sampling import Limits, SamplingParams

__all__ = ["check_model"]

_LENGTHS = 5, 1, 70  # the last goes past the end of a page
_NEW_TOKENS, _CHUNK, _ALTERNATIVES = 4, 16, 5
_TOLERANCE, _16_BIT_TOLERANCE = 2e-3, 0.25
_MASKED = -1000.0  # a token with a logprob below this is ruled out, by however much


class _Comparison(NamedTuple):
    """Logprobs of one sequence, from two ways of computing them: `[positions, some tokens]`."""

    what: str
    advice: str
    actual: np.ndarray
    expected: np.ndarray


def check_model(model: Model, *, mesh: Mesh | None = None, tolerance: float | None = None) -> None:
    """Run a model in each way that `LLM` may, and raise `AssertionError` where it first differs.

    A sequence alone and without caches is the reference. The model has to match that with later
    tokens changed, packed with other sequences and padding, and in the engine, on `mesh` if there
    is one: in chunks, a token at a time, and in caches that others have used. Members that are
    missing or misshapen raise `ValueError`.

    `tolerance` is the largest error in a logprob, as a share of the logits' standard deviation:
    0.002 by default, and 0.25 if the model uses 16-bit floats. That can hide real faults, and so
    can weights that are small and random. So check in float32, with trained weights if you can.
    Tokens that the model masks, with a logprob below -1,000, have no part in that deviation.
    """
    if not isinstance(model, nnx.Module):
        raise refuse("model", "an nnx.Module", model)
    tolerance = None if tolerance is None else POSITIVE.scalar("tolerance", tolerance)
    loaded = load(model, "auto", None, mesh=mesh)
    info, devices = loaded.info, loaded.devices
    new, rng = min(_NEW_TOKENS, info.max_positions - 1), np.random.default_rng(0)
    prompts = [
        rng.integers(0, info.vocab_size, min(length, info.max_positions - new)).tolist()
        for length in _LENGTHS
    ]
    with devices.scope(), jax.default_matmul_precision("highest"):
        graph, state = nnx.split(loaded.model)
        state = jax.tree.map(lambda x: resharded(x, devices.sharding_for(x)), state)
        model = nnx.merge(graph, state, copy=True)
        longest = _reference(model, prompts[-1], info.max_positions)
        allowed = (tolerance or _default_tolerance(model)) * _spread(longest)
        for what, advice, actual, expected in itertools.chain(
            _without_caches(model, prompts, longest), _in_the_engine(model, prompts, new, mesh)
        ):
            errors = np.abs(actual.clip(_MASKED) - expected.clip(_MASKED)).max(axis=1)
            if not (is_close := errors <= allowed).all():
                position = is_close.argmin()
                raise AssertionError(
                    f"{what}: a logprob after position {position} is off by "
                    f"{errors[position]:.2g}, where {allowed:.2g} is allowed. {advice}"
                )


def _reference(model: Any, prompt: list[int], max_positions: int) -> np.ndarray:
    batch = Batch.pack(np.array(prompt), np.array([len(prompt)]))
    logprobs = np.asarray(_logprobs(model, batch))
    if np.isnan(logprobs).any() or not _spread(logprobs):
        raise AssertionError(
            "the model's logits are all equal, or hold NaN or +inf, so nothing can be compared"
        )
    last = dataclasses.replace(batch, positions=batch.positions + max_positions - len(prompt))
    if np.isnan(np.asarray(_logprobs(model, last))).any():
        raise AssertionError(
            f"the model gives NaN at the last of its max_positions={max_positions}: is a table of "
            "positions shorter than that?"
        )
    return logprobs


def _spread(logprobs: np.ndarray) -> float:
    return float(logprobs.astype(np.float64).clip(_MASKED).std(1, where=logprobs > _MASKED).mean())


def _default_tolerance(model: Any) -> float:
    program = _logprobs.lower(model, Batch.pack(np.array([0]), np.array([1]))).as_text()
    return _16_BIT_TOLERANCE if "f16>" in program else _TOLERANCE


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
        "Something in the model is random even after model.eval(): keep each nnx.Dropout as an "
        "attribute, and do not pass it deterministic=False.",
        _uncached(model, prompts[-1:])[0],
        longest,
    )
    yield _Comparison(
        "with later tokens changed",
        "A token sees those after it: let tokens meet only in jax_infer's layers.",
        _uncached(model, [changed])[0][:half],
        longest[:half],
    )
    yield _Comparison(
        "packed against alone",
        "A sequence depends on where it lies in the run: take positions from batch.positions, and "
        "let tokens meet only in jax_infer's layers.",
        _uncached(model, prompts, padding=3)[-1],
        longest,
    )


def _in_the_engine(
    model: Any, prompts: list[list[int]], new: int, mesh: Mesh | None
) -> Iterator[_Comparison]:
    llm = LLM(
        model,
        max_model_len=len(prompts[-1]) + new,
        max_num_seqs=2,
        mesh=mesh,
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
