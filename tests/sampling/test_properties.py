"""The kept set, logprobs, ranks and batch invariance, against the float64 oracle."""

import math

import hypothesis
import pytest
import torch
from hypothesis import HealthCheck, Phase, example, given
from hypothesis import strategies as st

from compile_tests.compare import assert_matches
from hotloop import ops
from tests.sampling.oracle import (
    GREEDY_TEMPERATURE_LIMIT,
    Settings,
    compute_logprobs,
    get_kept_count_range,
    make_row,
    make_setting_tensors,
    sort_token_ids,
)

DISTRIBUTIONS = [
    "flat",
    "peaked",
    "tied",
    "equal",
    "ascending",
    "clustered",
    "masked",
    "masked_finite",
]
SETTINGS = st.builds(
    Settings,
    st.sampled_from([0.7, 1.0, 0.0, 0.01, 2.5]),
    st.sampled_from([0, 0, -1, 1, 2, 50, 100, 101, 129, 900, 20_000]),
    st.sampled_from([1.0, 0.9, 0.5, 0.999, 0.03, 0.0]),
    st.sampled_from([0.0, 0.0, 0.0, 0.1, 1e-3, 1.0, 2.0]),
)
ROW_SPECS = st.lists(st.tuples(st.sampled_from(DISTRIBUTIONS), SETTINGS), min_size=2, max_size=3)
SEEDS = st.integers(0, 2**40)
default_examples = hypothesis.settings(
    max_examples=60 if torch.cuda.is_available() else 20,
    derandomize=True,
    phases=[Phase.explicit, Phase.generate],  # shrinking takes minutes in the interpreter
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
few_examples = hypothesis.settings(
    default_examples, max_examples=default_examples.max_examples // 3
)


def make_batch(row_specs, vocab_size, dtype, seed):
    """Return logits, temperature, top_k, top_p and min_p for (distribution, settings) pairs."""
    distributions, row_settings = zip(*row_specs, strict=True)
    logits = torch.stack([make_row(name, vocab_size, dtype, seed) for name in distributions])
    return logits, *make_setting_tensors(row_settings)


def assert_row_matches_oracle(row, settings, mode, token_ids, logprobs, rank, entropy):
    order = sort_token_ids(row)
    assert token_ids[1:].tolist() == order[: len(token_ids) - 1].tolist()
    assert rank == (row > row[token_ids[0]]).sum()
    min_count, max_count = get_kept_count_range(row, settings)
    is_greedy = settings.temperature < GREEDY_TEMPERATURE_LIMIT
    assert token_ids[0] in order[: 1 if is_greedy else max_count]
    assert logprobs[0].isfinite()
    if mode == "raw":
        settings = Settings()
        min_count = max_count = len(row)
    narrow_logprobs = compute_logprobs(row, settings.temperature, min_count)
    wide_logprobs = compute_logprobs(row, settings.temperature, max_count)
    # The kept prefix has `min_count` to `max_count` tokens. A token's logprob is greatest for the
    # shortest such prefix that contains it.
    prefix_masses = wide_logprobs[order].exp().cumsum(0)[order.argsort().clamp(min=min_count - 1)]
    max_logprobs = wide_logprobs - prefix_masses.log()
    for token_id, actual in zip(token_ids.tolist(), logprobs.tolist(), strict=True):
        narrow = narrow_logprobs[token_id].float().item()
        lower_bound = wide_logprobs[token_id].float().item()
        upper_bound = max_logprobs[token_id].float().item()
        assert lower_bound <= actual <= upper_bound or any(
            math.isclose(actual, expected, rel_tol=1e-5, abs_tol=5e-5)
            for expected in (narrow, lower_bound, upper_bound)
        )
    entropies = [
        torch.special.entr(expected.exp()).sum().item()
        for expected in (narrow_logprobs, wide_logprobs)
    ]
    assert min(entropies) - 5e-5 <= entropy <= max(entropies) + 5e-5


def assert_batch_matches_oracle(run_op, row_specs, vocab_size, dtype, num_logprobs, mode, seed):
    logits, temperature, *filters = make_batch(row_specs, vocab_size, dtype, seed)
    num_logprobs = min(num_logprobs, vocab_size)
    seeds = seed - torch.arange(len(logits))
    positions = torch.arange(len(logits)) << 31
    args = logits, temperature, seeds, positions, *filters
    outputs = run_op("sample_with_logprobs", *args, num_logprobs, mode)
    for index, (_, settings) in enumerate(row_specs):
        row_outputs = [output[index] for output in outputs]
        assert_row_matches_oracle(logits[index], settings, mode, *row_outputs)
    tokens = ops.Logprobs(*outputs).token_ids[:, 0].clone()
    assert torch.equal(run_op("sample", *args), tokens)
    assert torch.equal(ops.sample(*args), tokens)
    recomputed = run_op("token_logprobs", logits, tokens, temperature, *filters, num_logprobs, mode)
    assert_matches(recomputed, outputs, exact=True)


@default_examples
@given(ROW_SPECS, st.sampled_from([1, 3, 129, 1025, 5001]), st.sampled_from([0, 5, 100]), SEEDS)
def test_processed_logprobs(run_op, row_specs, vocab_size, num_logprobs, seed):
    assert_batch_matches_oracle(
        run_op, row_specs, vocab_size, torch.bfloat16, num_logprobs, "processed", seed
    )


@few_examples
@given(ROW_SPECS, st.sampled_from([101, 300, 1025]), SEEDS)
def test_raw_logprobs_with_large_num_logprobs(run_op, row_specs, num_logprobs, seed):
    assert_batch_matches_oracle(run_op, row_specs, 1025, torch.float32, num_logprobs, "raw", seed)


def test_multiple_programs_per_row(run_op):
    """The interpreter runs the programs sequentially, so there they take the timeout path."""
    row_specs = [("flat", Settings(1.0, 900, 0.5)), ("tied", Settings(1.0, 0, 0.3))]
    assert_batch_matches_oracle(run_op, row_specs, 17_000, torch.bfloat16, 2, "processed", seed=1)


def test_scans_of_compacted_chunk_lists(run_op):
    row_specs = [("peaked", Settings(0.7, 0, 0.9)), ("clustered", Settings(1.0, 129))] * 3
    assert_batch_matches_oracle(run_op, row_specs[:5], 30_000, torch.float32, 0, "processed", 1)


@pytest.mark.gpu
@hypothesis.settings(default_examples, max_examples=20)
@given(ROW_SPECS, SEEDS)
@example([("ascending", Settings(0.7, 100, 0.03, 1.0)), ("flat", Settings(0.7, 900, 0.9))], 27)
def test_large_vocabulary(run_op, row_specs, seed):
    assert_batch_matches_oracle(run_op, row_specs, 151936, torch.bfloat16, 20, "processed", seed)


@default_examples
@given(ROW_SPECS, st.sampled_from([3, 1025, 5001]), SEEDS)
def test_top_k_top_p_keeps_the_expected_prefix(run_op, row_specs, vocab_size, seed):
    logits, _, top_k, top_p, _ = make_batch(row_specs, vocab_size, torch.float32, seed)
    filtered_logits = run_op("apply_top_k_top_p", logits, top_k, top_p)
    for row, actual, (_, settings) in zip(logits, filtered_logits, row_specs, strict=True):
        kept_count = int(actual.isfinite().sum())
        kept_ids = sort_token_ids(row)[:kept_count]
        assert torch.equal(actual[kept_ids], row[kept_ids])
        min_count, max_count = get_kept_count_range(
            row, Settings(1, settings.top_k, settings.top_p)
        )
        finite_count = int(row.isfinite().sum())
        assert min(min_count, finite_count) <= kept_count <= min(max_count, finite_count)


@few_examples
@given(ROW_SPECS, SEEDS)
def test_row_is_batch_invariant(run_op, row_specs, seed):
    logits, temperature, *filters = make_batch(row_specs, 1025, torch.bfloat16, seed)
    positions = torch.arange(len(logits))
    args = logits, temperature, seed + positions, positions, *filters
    batch_outputs = run_op("sample_with_logprobs", *args, 3)
    row_outputs = run_op("sample_with_logprobs", *(arg[1:2].clone() for arg in args), 3)
    assert_matches(row_outputs, [output[1:2] for output in batch_outputs], exact=True)


def test_row_is_invariant_in_large_misaligned_batch(native_device):
    row_count = 700 if native_device == "cuda" else 70
    padded_logits = (2 * torch.randn(row_count, 32001, device=native_device)).bfloat16()
    row_settings = [
        Settings(0.7),
        Settings(1, 50, 0.9),
        Settings(1, 0, 0.9),
        Settings(1, 999, 0.8),
        Settings(0),
    ] * (row_count // 5)
    temperature, *filters = make_setting_tensors(row_settings, native_device)
    seeds = torch.arange(row_count, device=native_device)
    args = padded_logits[:, 1:], temperature, seeds, seeds, *filters
    batch_outputs = ops.sample_with_logprobs(*args, 5)
    for index in range(row_count - 10, row_count):
        row_slice = slice(index, index + 1)
        row_outputs = ops.sample_with_logprobs(*(arg[row_slice].clone() for arg in args), 5)
        assert_matches(row_outputs, [output[row_slice] for output in batch_outputs], exact=True)


def test_disabled_filter_equals_none(run_op):
    logits = torch.randn(3, 1025).bfloat16()
    seeds = torch.arange(3)
    row_settings = [Settings(0.9), Settings(0.9, 1025, 1.5, -1), Settings(0.9, -3)]
    temperature, *disabled_filters = make_setting_tensors(row_settings)
    args = logits, temperature, seeds, seeds
    expected = run_op("sample_with_logprobs", *args, None, None, None, 2)
    actual = run_op("sample_with_logprobs", *args, *disabled_filters, 2)
    assert_matches(actual, expected, exact=True)


@pytest.mark.gpu
def test_multiple_programs_per_row_match_a_single_program():
    """Only small batches split their rows. Repeated calls would expose a data race."""
    logits = (2 * torch.randn(160, 151936, device="cuda")).bfloat16()
    row_settings = [Settings(1, 999, 0.8), Settings(1, 0, 0.9)] * 80
    temperature, *filters = make_setting_tensors(row_settings, "cuda")
    seeds = torch.arange(160, device="cuda")
    args = logits, temperature, seeds, seeds, *filters
    expected = list(ops.sample_with_logprobs(*args, 5))
    for _ in range(10):
        small_batches = zip(*(arg.split(4) for arg in args), strict=True)
        results = [ops.sample_with_logprobs(*batch_args, 5) for batch_args in small_batches]
        actual = [torch.cat(outputs) for outputs in zip(*results, strict=True)]
        assert_matches(actual, expected, exact=True)
