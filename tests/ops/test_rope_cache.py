import math
import re

import chex
import numpy as np
import pytest

from jax_infer.ops import rope_cache
from tests.support import REFERENCE, read_json

CASES = {case["name"]: case for case in read_json(REFERENCE / "rope.json")["cases"]}
ORIGINAL = "original_max_position_embeddings"
YARN = {"rope_type": "yarn", "factor": 4, ORIGINAL: 64}
LONGROPE = {"rope_type": "longrope", "short_factor": [1, 2], "long_factor": [4, 8], ORIGINAL: 16}


def waves(config, positions=2, **options):
    """The frequencies and the attention factor, from the rows of positions 0 and 1."""
    first, second = np.asarray(rope_cache(config, positions, **options)[:2], np.float64)
    cos, sin = np.split(second, 2)
    return np.arctan2(sin, cos), first[0]


def scaled(block, **others):
    return {"head_dim": 4, "max_position_embeddings": 256, "rope_scaling": block} | others


def assert_same(config, other, **options):
    chex.assert_trees_all_equal(rope_cache(config, 99, **options), rope_cache(other, 99))


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("spelling", ["old", "new"])
def test_tables_match_transformers(name, spelling):
    case, config = CASES[name], CASES[name]["config"]
    if spelling == "new":
        old = {"rope_theta", "rope_scaling", "partial_rotary_factor", ORIGINAL}
        config = {key: value for key, value in config.items() if key not in old}
        config["rope_parameters"] = case["rope_parameters_v5"]
    for expected in (case, *case["by_seq_len"]):
        length, positions = expected.get("seq_len", 2048), expected["positions"]
        frequencies, factor = waves(config, length)
        chex.assert_trees_all_close(frequencies, np.array(expected["inv_freq"]), rtol=1e-6)
        assert factor == pytest.approx(expected["attention_scaling"], rel=1e-7)
        rows = np.asarray(rope_cache(config, length))[positions]
        # transformers takes its angles in float32.
        error = np.abs(rows - np.hstack([expected["cos"], expected["sin"]])).max(axis=1)
        assert (error <= 2e-7 * (1 + np.array(positions))).all()


def test_yarn_without_extrapolation_stretches_every_wave():
    frequencies, _ = waves(scaled(YARN | {"extrapolation_factor": 0}))
    chex.assert_trees_all_close(frequencies, np.array([1, 0.01]) / 4, rtol=1e-6)


def test_yarn_without_truncation():
    frequencies, _ = waves(CASES["gpt_oss_yarn"]["config"])
    assert frequencies[12] == pytest.approx(6.794959e-3, rel=1e-6)


@pytest.mark.parametrize(
    ("changes", "factor"),
    [
        ({}, 1 + 0.1 * math.log(4)),
        ({"attention_factor": 0.75}, 0.75),
        ({"attn_factor": 0.8782488562869419}, 1),  # as DeepSeek-R1-0528-Qwen3-8B has it
        ({"attn_factor": 2, "attention_factor": 0.75}, 0.75),
        ({"attention_factor": None, "mscale": 2}, 1 + 0.1 * math.log(4)),
        ({"mscale": 2, "mscale_all_dim": 1}, (1 + 0.2 * math.log(4)) / (1 + 0.1 * math.log(4))),
        ({"factor": None}, 1 + 0.1 * math.log(256 / 64)),
        ({"factor": 0.5}, 1),
        (LONGROPE, math.sqrt(1.5)),
        (LONGROPE | {"factor": None}, math.sqrt(2)),
        (LONGROPE | {"attention_factor": 1.25}, 1.25),
    ],
)
def test_the_attention_factor(changes, factor):
    assert waves(scaled(YARN | changes))[1] == pytest.approx(factor, rel=1e-7)


@pytest.mark.parametrize(
    ("block", "frequencies", "factor"),
    [
        (None, [1, 1 / 100], 1),
        ({"type": "linear", "factor": 3}, [1 / 3, 1 / 300], 1),
        ({"type": "dynamic", "factor": 2}, [1, 1 / 100 / (2 * 1_000_001 / 256 - 1)], 1),
        (YARN, [1, 1 / 400], 1 + 0.1 * math.log(4)),
        (LONGROPE, [1 / 4, 1 / 800], math.sqrt(2)),
        (
            {"type": "llama3", "factor": 8, "low_freq_factor": 1, "high_freq_factor": 4},
            [1, 1 / 800],
            1,
        ),
    ],
)
def test_position_one_million_is_within_a_millionth_of_float64(block, frequencies, factor):
    exact = [factor * f(1e6 * frequency) for f in (math.cos, math.sin) for frequency in frequencies]
    row = rope_cache(scaled(block), 1_000_001)[-1]
    chex.assert_trees_all_close(np.asarray(row, np.float64), np.array(exact), rtol=0, atol=1e-6)


def test_long_positions_keep_their_angles():
    cache = rope_cache({"head_dim": 4}, 131_073)
    chex.assert_trees_all_close(cache[40_950, 1], 0.459863, atol=1e-6)
    chex.assert_trees_all_close(cache[131_072, 1], np.cos(1310.72), atol=1e-7)


def test_the_configs_original_length_overrides_the_blocks():
    config = CASES["llama3.1"]["config"]
    inside = config | {"rope_scaling": config["rope_scaling"] | {ORIGINAL: 16}}
    assert_same(config | {ORIGINAL: 16}, inside)
    assert (rope_cache(inside, 99) != rope_cache(config, 99)).any()


def test_an_added_scaling_keeps_the_base_that_was_saved():
    saved = {"rope_type": "default", "rope_theta": 1e6}
    assert_same(
        scaled(YARN, model_type="qwen3", rope_parameters=saved), scaled(YARN, rope_theta=1e6)
    )


def test_phi3s_original_length_is_implied():
    config = scaled(LONGROPE | {ORIGINAL: None}, model_type="phi3", max_position_embeddings=8192)
    assert waves(config)[1] == pytest.approx(math.sqrt(13 / 12), rel=1e-7)


def test_two_bases_side_by_side():
    bases = {"local": {"rope_theta": 1e4}, "global": {"rope_theta": 1e6}}
    config = {"head_dim": 4, "rope_parameters": bases}
    rows = [rope_cache(config, 101, layer_type=name)[100, :2] for name in bases]
    expected = [[0.862319, 0.540302], [0.862319, 0.995004]]
    chex.assert_trees_all_close(np.stack(rows), np.array(expected), atol=1e-6)
    with pytest.raises(ValueError, match="layer_type must be 'local' or 'global'"):
        rope_cache(config, 101)


def test_the_old_spellings_of_a_base_for_each_type_of_layer():
    linear = {"rope_type": "linear", "factor": 8}
    gemma = scaled(linear, rope_theta=1e6, rope_local_base_freq=50)
    assert_same(gemma, scaled(linear, rope_theta=1e6), layer_type="full_attention")
    assert_same(gemma, scaled(None, rope_theta=50), layer_type="sliding_attention")
    bert = scaled(None, global_rope_theta=1e6, local_rope_theta=50)
    assert_same(bert, scaled(None, rope_theta=1e6), layer_type="full_attention")
    assert_same(bert, scaled(None, rope_theta=50), layer_type="sliding_attention")


def test_layers_that_share_their_parameters():
    config = scaled(YARN, layer_types=["sliding_attention", "full_attention"])
    assert_same(config, scaled(YARN), layer_type="sliding_attention")
    with pytest.raises(ValueError, match=r"layer_type must be .* got 'full'"):
        rope_cache(config, 9, layer_type="full")


@pytest.mark.parametrize("name", ["su", "yarn"])
def test_phi3s_old_names_for_longrope(name):
    assert_same(scaled(LONGROPE | {"rope_type": name}, model_type="phi3"), scaled(LONGROPE))


@pytest.mark.parametrize(
    ("changes", "width"),
    [
        ({}, 64),
        ({"head_dim": 96}, 96),
        ({"head_dim": None, "partial_rotary_factor": 0.5}, 32),
        ({"rope_parameters": {"partial_rotary_factor": 0.75}}, 48),
        ({"head_dim": 80, "rotary_pct": 0.25}, 20),
        ({"rotary_dim": 16}, 16),
        ({"rope_pct": 0.25}, 16),
        ({"kv_channels": 128}, 128),
        ({"head_dim": 512, "qk_rope_head_dim": 64, "partial_rotary_factor": 0.125}, 64),
        ({"model_type": "bamba"}, 32),
        ({"model_type": "qwen3"}, 128),
    ],
)
def test_the_rotary_width(changes, width):
    config = {"hidden_size": 256, "num_attention_heads": 4} | changes
    chex.assert_shape(rope_cache(config, 3), (3, width))


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (scaled({"type": "mrope"}), "'proportional', got 'mrope'"),
        (scaled({"short_factor": [1, 1]}), "rope_type must be one of"),
        ({"text_config": scaled(None)}, "pass its 'text_config'"),
        (scaled({"factor": 2}), "rope_type must be one of"),
        (scaled({"mrope_section": [1, 1]}), "'mrope_section' is not supported"),
        (scaled(LONGROPE | {"long_mscale": 1.2}), "'long_mscale' is not supported"),
        (scaled({"type": "linear"}), "factor must be a finite number above 0, got None"),
        (scaled(YARN | {"truncate": "no"}), "truncate must be True or False"),
        (scaled(YARN | {"beta_fast": 0.5}), "beta_fast must be at least beta_slow"),
        (scaled(LONGROPE | {"long_factor": [1]}), "long_factor must be a list of 2 numbers"),
        (scaled("yarn"), "rope_scaling must be a mapping"),
        (scaled(None, rope_theta=-1), "rope_theta must be a finite number above 0"),
        (scaled(None, model_type="mixtral"), "rope_theta must be"),
        (scaled(None, rotary_dim=3), "the rotary width must be even"),
        (scaled(None, partial_rotary_factor=2), "partial_rotary_factor must be at most 1"),
        (scaled(None, head_dim=10**9), "the rotary width must be an integer from 2 to 4096"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(config, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        rope_cache(config, 16)


def test_proportional_pairs_the_whole_head_and_turns_a_share_of_the_pairs():
    block = {"rope_type": "proportional", "partial_rotary_factor": 0.5, "factor": 2}
    frequencies, _ = waves(scaled(block, head_dim=8, rope_theta=16))
    np.testing.assert_allclose(frequencies, [1 / 2, 1 / 4, 0, 0], atol=1e-6)
