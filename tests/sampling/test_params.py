import copy
import dataclasses
import json
import pickle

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
        ("stop_token_ids", np.array(2)),
        ("n", 0),
        ("n", None),
        ("n", 16_385),
        ("min_tokens", -1),
        ("min_tokens", 17),
        ("stop", ""),
        ("stop", ["a", ""]),
        ("stop", [1]),
        ("stop", b"END"),
        ("stop", "\udcff"),
        ("logprobs", -1),
        ("logprobs_mode", "raw_logits"),
        ("logprobs_mode", np.array(["raw", "raw"])),
        ("prompt_logprobs", 1.0),
        ("logit_bias", [(1, 2.0)]),
        ("logit_bias", {"1": 2.0}),
        ("logit_bias", {-1: 2.0}),
        ("logit_bias", {1: float("nan")}),
        ("logit_bias", {1: -1e39}),
        ("logit_bias", {1: "2"}),
        ("allowed_token_ids", []),
        ("allowed_token_ids", np.array([True, False])),
        ("allowed_token_ids", {1: 2.0}),
        ("bad_words", "word"),
        ("bad_words", [1, 2]),
        ("bad_words", [""]),
        ("bad_words", [[]]),
        ("bad_words", [{1, 2}]),
        ("bad_words", [["word"]]),
    ],
)
def test_a_bad_value_is_refused_by_name(name, value):
    with pytest.raises(ValueError, match=rf"{name}(\[1\])? must be"):
        SamplingParams(**{name: value})


def test_is_frozen_and_keeps_its_own_stop_ids():
    stops = [3, 4, 3]
    params = SamplingParams(stop_token_ids=stops, top_k=np.int64(2), top_p=np.float32(0.5))
    stops.append(5)
    assert params.stop_token_ids == (3, 4)
    assert hash(SamplingParams(stop=[], logit_bias={})) == hash(SamplingParams())
    with pytest.raises(dataclasses.FrozenInstanceError):
        params.seed = 1


def test_collections_are_copied_and_survive_hashing_and_pickling():
    bias, words = {np.int64(1): np.float32(2)}, [np.array([1, 1]), "a", [1, 1]]
    params = SamplingParams(logit_bias=bias, bad_words=words, stop="END", allowed_token_ids={2})
    bias[3], words[0][0] = 1, 5
    assert (params.logit_bias, params.bad_words) == ({1: 2.0}, ((1, 1), "a"))
    assert (params.stop, params.allowed_token_ids) == (("END",), (2,))
    copies = pickle.loads(pickle.dumps(params)), copy.deepcopy(params), dataclasses.replace(params)
    assert {*copies} == {params}
    assert json.loads(json.dumps(dataclasses.asdict(params)))["logit_bias"] == {"1": 2}
    with pytest.raises(TypeError):
        params.logit_bias[1] = 0
