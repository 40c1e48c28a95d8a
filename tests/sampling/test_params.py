import dataclasses

import numpy as np
import pytest

from jax_infer import SamplingParams


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("temperature", -0.1),
        ("temperature", float("inf")),
        ("temperature", "1"),
        ("temperature", True),
        ("temperature", [1.0]),
        ("top_k", -2),
        ("top_k", 1.5),
        ("top_p", 0),
        ("top_p", 1.01),
        ("min_p", float("nan")),
        ("repetition_penalty", 0),
        ("frequency_penalty", 2.5),
        ("presence_penalty", -2.5),
        ("seed", -1),
        ("seed", 2**64),
        ("max_tokens", 0),
        ("logprobs", True),
        ("ignore_eos", "no"),
        ("stop_token_ids", 2),
        ("stop_token_ids", "2"),
        ("stop_token_ids", [-1]),
    ],
)
def test_a_bad_value_is_refused_by_name(name, value):
    with pytest.raises(ValueError, match=f"{name} must be"):
        SamplingParams(**{name: value})


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("n", 2),
        ("min_tokens", 1),
        ("stop", "END"),
        ("logprobs", 1),
        ("logprobs_mode", "processed"),
        ("prompt_logprobs", 0),
        ("logit_bias", {1: 2.0}),
        ("allowed_token_ids", []),
        ("allowed_token_ids", np.arange(3)),
        ("bad_words", [[1]]),
    ],
)
def test_a_setting_that_is_not_built_is_refused_by_name(name, value):
    with pytest.raises(ValueError, match=f"{name} must be .* supported yet"):
        SamplingParams(**{name: value})


def test_is_frozen_and_keeps_its_own_stop_ids():
    stops = [3, 4, 3]
    params = SamplingParams(stop_token_ids=stops, top_k=np.int64(2), top_p=np.float32(0.5))
    stops.append(5)
    assert params.stop_token_ids == (3, 4)
    assert hash(SamplingParams(stop=[], logit_bias={})) == hash(SamplingParams())
    with pytest.raises(dataclasses.FrozenInstanceError):
        params.seed = 1
