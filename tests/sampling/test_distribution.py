"""Samples follow the filtered distribution, and RNG streams are independent."""

import math

import pytest
import torch

from hotloop import ops
from tests.sampling.oracle import (
    Settings,
    compute_logprobs,
    compute_p_value,
    count_kept_tokens,
    get_kept_count_range,
    make_row,
    sort_token_ids,
)

NO_FILTER = Settings(0.7)
LARGE_TOP_P = Settings(0.8, top_p=0.9)
SMALL_TOP_P = Settings(2.0, top_p=0.2)
SMALL_TOP_K_WITH_TOP_P = Settings(0.7, top_k=50, top_p=0.9)
LARGE_TOP_K_WITH_TOP_P = Settings(1.2, top_k=700, top_p=0.7)
ALL_SETTINGS = [
    NO_FILTER,
    LARGE_TOP_P,
    SMALL_TOP_P,
    SMALL_TOP_K_WITH_TOP_P,
    LARGE_TOP_K_WITH_TOP_P,
    Settings(1.0, top_k=5),
    Settings(1.5, top_k=300),
    Settings(1.0, min_p=0.05),
    Settings(1.5, top_k=100, min_p=0.2),
    Settings(1.5, top_p=0.95, min_p=0.01),
    Settings(1.5, top_k=200, top_p=0.8, min_p=0.02),
]
SIGNIFICANCE_LEVEL = 1e-6  # for about 2,000 tests with fixed seeds


def assert_matches_distribution(tokens, row, settings):
    tokens = tokens.cpu()
    _, max_kept_count = get_kept_count_range(row, settings)
    assert torch.isin(tokens, sort_token_ids(row)[:max_kept_count]).all(), settings
    probs = compute_logprobs(row, settings.temperature, count_kept_tokens(row, settings)).exp()
    assert compute_p_value(tokens, probs) > SIGNIFICANCE_LEVEL, settings


def sample_tokens(row, settings, sample_count, device):
    logits = row.to(device).expand(sample_count, -1)
    indices = torch.arange(sample_count, device=device)
    return ops.sample(logits, seeds=indices % 7, positions=indices // 7, **settings._asdict())


@pytest.mark.parametrize("distribution", ["peaked", "flat", "tied"])
@pytest.mark.parametrize("vocab_size", [1, 7, 1025])
def test_small_vocabularies(native_device, distribution, vocab_size):
    row = make_row(distribution, vocab_size)
    sample_count = 200_000 if native_device == "cuda" else 3000
    for settings in ALL_SETTINGS:
        tokens = sample_tokens(row, settings, sample_count, native_device)
        assert_matches_distribution(tokens, row, settings)


@pytest.mark.parametrize("distribution", ["peaked", "flat", "tied"])
@pytest.mark.parametrize("vocab_size", [50257, 262144])
def test_large_vocabularies(native_device, distribution, vocab_size):
    row = make_row(distribution, vocab_size)
    sample_count = 10_000
    tested_settings = ALL_SETTINGS
    if native_device == "cpu":  # to limit the run time: fewer samples, and one case per code path
        sample_count = 200
        tested_settings = [NO_FILTER, SMALL_TOP_P, LARGE_TOP_K_WITH_TOP_P]
    for settings in tested_settings:
        tokens = sample_tokens(row, settings, sample_count, native_device)
        assert_matches_distribution(tokens, row, settings)


def test_chi_square_test_detects_a_wrong_temperature():
    row = make_row("flat", 1025)
    tokens = sample_tokens(row, Settings(0.8), 3000, "cpu")
    with pytest.raises(AssertionError):
        assert_matches_distribution(tokens, row, Settings(0.7))


@pytest.mark.parametrize("settings", [NO_FILTER, LARGE_TOP_P, SMALL_TOP_K_WITH_TOP_P])
def test_unfused_stages_match_in_distribution(native_device, settings):
    row = make_row("flat", 1025)
    logits = ops.apply_temperature(row.to(native_device).expand(5000, -1), settings.temperature)
    probs = ops.apply_top_k_top_p(logits, settings.top_k, settings.top_p).softmax(1)
    tokens = ops.gumbel_sample(3 * probs, 1.0, torch.arange(5000, device=native_device), 0)
    assert_matches_distribution(tokens, row, settings)


@pytest.mark.gpu
def test_long_tail_is_unbiased():
    row = torch.full((151936,), -20.0, device="cuda")
    row[77] = 0
    logits = row.expand(10_000, -1)
    seeds = torch.arange(10_000, device="cuda")
    tail_count = sum(
        (ops.sample(logits, 1.0, seeds, position) != 77).sum() for position in range(100)
    )
    expected_count = 313.1
    assert abs(tail_count.item() - expected_count) < 4 * math.sqrt(expected_count)


@pytest.mark.parametrize(
    ("first_stream", "second_stream"),  # each is (seed, first position)
    [
        ((1, 0), (1 + 2**32, 0)),
        ((1, 0), (1 + 2**63, 0)),
        ((0, 1), (0x9E3779B9, 0)),
        ((5, 0), (5, 2**32)),
    ],
)
def test_rng_streams_are_independent(native_device, first_stream, second_stream):
    logits = torch.zeros(4000, 8, device=native_device)
    offsets = 2 * torch.arange(4000, device=native_device)
    first_tokens, second_tokens = (
        ops.sample(logits, 1.0, seed, first_position + offsets)
        for seed, first_position in (first_stream, second_stream)
    )
    pair_ids = (8 * first_tokens + second_tokens).cpu()
    uniform_probs = torch.full((64,), 1 / 64, dtype=torch.float64)
    assert compute_p_value(pair_ids, uniform_probs) > SIGNIFICANCE_LEVEL
