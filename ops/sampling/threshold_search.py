"""The exact top-k or top-p threshold of a row, by interpolation search over the logit values."""

import triton
import triton.language as tl

from hotloop.ops.sampling.logits_loads import load_logits
from hotloop.ops.sampling.row_scan import scan_row
from hotloop.ops.sampling.row_state import (
    compute_token_weights,
    load_chunk_max,
    reduce_chunk_sums,
    rescale_chunk_sums,
)
from hotloop.ops.sampling.settings import LOG2_E
from hotloop.ops.sampling.sort_keys import (
    KEEP_ALL_KEY,
    MAX_TOKEN_ID,
    float_to_ordered_int,
    ordered_int_to_float,
    pack_key,
    unpack_key,
)
from hotloop.ops.sampling.weights import COUNT
from hotloop.ops.sampling.workspace import CHUNK_SIZE

# Later iterations bisect the fp32 bit patterns, which terminates within 32 more.
_MAX_INTERPOLATION_COUNT = tl.constexpr(16)
_KEEP_ALL_TIES = tl.constexpr(0x7FFFFFFF)  # as `threshold_id`


@triton.jit
def _compute_log_odds(weight, total_weight):
    return tl.log((weight.to(tl.float32) + 0.5) / ((total_weight - weight).to(tl.float32) + 0.5))


@triton.jit
def search_threshold_key(row, initial_key, chunk_sums, target_weight, WEIGHT_KIND: tl.constexpr):
    """Return the threshold key of the shortest prefix whose weight reaches `target_weight`.

    `chunk_sums` are the weights of the tokens that meet `initial_key`. The logit of the prefix's
    last token stays in [low, high]. Each scan moves one end to a logit that occurs in the row, and
    loads only chunks with weight between the ends. Pivots affect the run time, not the result.
    """
    low, _ = unpack_key(initial_key)
    high = row.row_max
    total_weight = reduce_chunk_sums(row, chunk_sums, WEIGHT_KIND)
    low_sums = chunk_sums  # of logits >= low
    high_sums = tl.zeros_like(chunk_sums)  # of logits > high
    low_weight = total_weight
    high_weight = tl.zeros_like(total_weight)
    # The model for pivots: a prefix's log-odds grow by 1 as the threshold falls by `step_size`.
    target_log_odds = _compute_log_odds(target_weight, total_weight)
    if WEIGHT_KIND == COUNT:
        is_unmasked = row.chunk_max > -1e30
        unmasked_count = tl.sum(is_unmasked.to(tl.float32))
        mean_max = tl.sum(tl.where(is_unmasked, row.chunk_max, 0.0)) / unmasked_count
        deviations = tl.where(is_unmasked, tl.abs(row.chunk_max - mean_max), 0.0)
        step_size = tl.sum(deviations) / unmasked_count
        # About 0.7 tokens per chunk exceed the mean of the chunk maxima.
        mean_log_odds = _compute_log_odds((0.7 * unmasked_count).to(tl.int64), total_weight)
        estimate = mean_max - step_size * (target_log_odds - mean_log_odds)
    else:
        step_size = LOG2_E / row.logit_scale  # the temperature
        estimate = high - 3 * step_size
    iteration = 0
    while low < high:
        min_pivot = float_to_ordered_int(low) + 1
        max_pivot = float_to_ordered_int(high)
        ordered_pivot = tl.where(
            iteration < _MAX_INTERPOLATION_COUNT,
            float_to_ordered_int(estimate),
            (min_pivot >> 1) + (max_pivot >> 1),
        )
        pivot = ordered_int_to_float(tl.minimum(tl.maximum(ordered_pivot, min_pivot), max_pivot))
        is_undecided = low_sums != high_sums
        pivot_sums, min_kept, max_dropped = scan_row(
            row, is_undecided, pivot, _KEEP_ALL_TIES, WEIGHT_KIND, FIND_NEIGHBORS=True
        )
        pivot_sums = tl.where(is_undecided, pivot_sums, high_sums)
        pivot_weight = reduce_chunk_sums(row, pivot_sums, WEIGHT_KIND)
        if pivot_weight >= target_weight:
            low = min_kept
            low_sums = pivot_sums
            low_weight = pivot_weight
        else:
            high = max_dropped
            high_sums = pivot_sums
            high_weight = pivot_weight
        high_error = target_log_odds - _compute_log_odds(high_weight, total_weight)
        low_error = _compute_log_odds(low_weight, total_weight) - target_log_odds
        # While one end has no informative weight, extrapolate from the other, at most halfway.
        if low_weight == total_weight:
            estimate = high - step_size * (1.3 * high_error + 0.2)
            estimate = tl.maximum(estimate, 0.5 * high + 0.5 * low)
        elif high_weight == 0:
            estimate = low + step_size * (1.3 * low_error + 0.2)
            estimate = tl.minimum(estimate, 0.5 * high + 0.5 * low)
        else:
            interval = low - high
            fraction = high_error / (high_error + low_error)
            estimate = high + interval * tl.minimum(tl.maximum(fraction, 1 / 16), 15 / 16)
        step_size *= 2
        iteration += 1

    threshold_key = tl.full((), KEEP_ALL_KEY, tl.int64)
    if low > -float("inf"):
        threshold_id = _find_last_tie(
            row, low, low_sums, high_sums, high_weight, target_weight, WEIGHT_KIND
        )
        threshold_key = pack_key(low, threshold_id)
    return threshold_key


@triton.jit
def _find_last_tie(
    row,
    tied_value,
    inclusive_sums,
    exclusive_sums,
    exclusive_weight,
    target_weight,
    WEIGHT_KIND: tl.constexpr,
):
    """Return the id of the token at `tied_value` with which the prefix reaches `target_weight`.

    `inclusive_sums` count the ties and `exclusive_sums` do not. A prefix sum over the chunks finds
    the token's chunk, and one over that chunk's tokens finds the token.
    """
    inclusive_weights = rescale_chunk_sums(row, inclusive_sums, row.chunk_max, WEIGHT_KIND)
    exclusive_weights = rescale_chunk_sums(row, exclusive_sums, row.chunk_max, WEIGHT_KIND)
    cumulative_weights = exclusive_weight + tl.cumsum(inclusive_weights - exclusive_weights, 0)
    chunk_id = tl.min(tl.where(cumulative_weights >= target_weight, row.chunk_ids, MAX_TOKEN_ID))
    is_last_chunk = row.chunk_ids == chunk_id
    other_chunks_weight = tl.sum(tl.where(is_last_chunk, cumulative_weights - inclusive_weights, 0))
    token_ids = chunk_id * CHUNK_SIZE + tl.arange(0, CHUNK_SIZE)
    values = load_logits(row.logits, token_ids, row.vocab_size)
    chunk_max = load_chunk_max(row, chunk_id)
    weights = compute_token_weights(row, values, chunk_max, WEIGHT_KIND)
    partial_sums = tl.sum(tl.where(values > tied_value, weights, 0))
    partial_sums += tl.cumsum(tl.where(values == tied_value, weights, 0), 0)
    partial_weights = rescale_chunk_sums(row, partial_sums, chunk_max, WEIGHT_KIND)
    reaches_target = other_chunks_weight + partial_weights >= target_weight
    return tl.min(tl.where(reaches_target, token_ids, MAX_TOKEN_ID))


@triton.jit
def search_top_k_threshold_key(row, k):
    """Return the threshold key of the top `k` tokens, or `KEEP_ALL_KEY` if fewer are finite."""
    remaining_counts = tl.maximum(row.vocab_size - row.chunk_ids * CHUNK_SIZE, 0)
    chunk_sizes = tl.minimum(remaining_counts, CHUNK_SIZE).to(tl.uint32)
    initial_key = tl.full((), KEEP_ALL_KEY, tl.int64)
    return search_threshold_key(row, initial_key, chunk_sizes, k.to(tl.int64), COUNT)
