"""A non-finite key or value reaches exactly the queries that attend to it."""

from math import inf, nan

import pytest
import torch

from compile_tests.compare import assert_matches, view_bits
from tests.attention.cases import E4M3, create_case

SEQ_LEN, QUERY_COUNT = 90, 70
PROMPT = dict(seq_lens=(SEQ_LEN,), query_counts=(QUERY_COUNT,), heads=(3, 1), head_size=16)


def set_cache_element(case, cache, token_index, value):
    """Set column 3 of one token of the first sequence."""
    page_size = cache.shape[1]
    page = int(case.block_table[0, token_index // page_size])
    element = torch.tensor(value).to(cache.dtype)
    view_bits(cache)[page, token_index % page_size, 0, 3] = view_bits(element).item()


@pytest.mark.parametrize(
    ("options", "cache_names", "token_indices", "value"),
    [
        ({}, "v", [60], nan),
        (dict(dtype=torch.float16), "v", [80, 85], inf),
        ({}, "k", [60], nan),
        ({}, "kv", range(45, SEQ_LEN), nan),
        (dict(window=9), "v", [15, 50], -inf),
        (dict(window=9), "kv", [63], nan),
        (dict(cache_dtypes=(E4M3, E4M3), scale_shape=()), "v", [85], nan),
        (dict(head_size=48, value_size=32), "k", [60], inf),
    ],
    ids=["v", "v_fp16", "k", "suffix", "v_window", "kv_window", "v_fp8", "latent"],
)
def test_result_depends_only_on_visible_tokens(
    run_op, device, options, cache_names, token_indices, value
):
    case = create_case(device, **PROMPT | options)
    expected = case.compute_expected().to(case.q.dtype)
    for name in cache_names:
        for token_index in token_indices:
            set_cache_element(case, getattr(case, f"{name}_cache"), token_index, value)
    distances = torch.arange(SEQ_LEN - QUERY_COUNT, SEQ_LEN)[:, None] - torch.tensor(token_indices)
    is_affected = ((distances >= 0) & (distances < (case.window or SEQ_LEN))).any(1).to(device)

    actual = run_op(*case.get_call())

    assert_matches(actual[~is_affected], expected[~is_affected])
    assert not actual[is_affected].isfinite().all(2).any()


def test_padding_rows_of_a_non_finite_sequence_are_zero(run_op, device):
    case = create_case(device, seq_lens=(5,), query_counts=(9,), heads=(2, 1))
    set_cache_element(case, case.v_cache, 0, nan)
    actual = run_op(*case.get_call())
    assert not actual[:4].any()
    assert actual[4:, :, 3].isnan().all()


@pytest.mark.parametrize("query_counts", [None, (20, 1)], ids=["decode", "mixed"])
@pytest.mark.parametrize("value", [inf, -inf, nan])
def test_query_without_a_finite_score_gives_nan(run_op, device, query_counts, value):
    case = create_case(device, seq_lens=(20, 7), query_counts=query_counts, heads=(2, 1))
    case.k_cache.abs_()
    case.q[:, 0, 3] = value
    actual = run_op(*case.get_call())
    assert actual[:, 0].isnan().all()
    assert actual[:, 1].isfinite().all()


@pytest.mark.parametrize("query_counts", [None, (20,)], ids=["decode", "prefill"])
def test_nan_key_scale_gives_nan(run_op, device, query_counts):
    case = create_case(device, seq_lens=(20,), query_counts=query_counts, scale_shape=())
    case.k_scale.fill_(nan)
    assert run_op(*case.get_call()).isnan().all()
