"""Small top-k: select and sort up to `SORTED_KEY_COUNT` candidates, and sample among them."""

import triton
import triton.language as tl

from hotloop.ops.sampling.compaction import compact_token_ids
from hotloop.ops.sampling.logits_loads import load_logits
from hotloop.ops.sampling.rejection_sampling import sample_argmax
from hotloop.ops.sampling.row_state import CHUNK_TO_ROW_SHIFT
from hotloop.ops.sampling.settings import INT64_MAX, compute_top_p_target
from hotloop.ops.sampling.sort_keys import (
    MAX_TOKEN_ID,
    float_to_ordered_int,
    ordered_int_to_float,
    pack_key,
    unpack_key,
)
from hotloop.ops.sampling.weights import MASS, MOMENT, compute_fixed_point_weights, compute_weights
from hotloop.ops.sampling.workspace import CANDIDATE_CAPACITY, CANDIDATES_OFFSET, SORTED_KEY_COUNT


@triton.jit
def _compute_bucket_max(values):
    """Distribute `values` round-robin over `SORTED_KEY_COUNT` buckets, and return their maxima."""
    return tl.max(tl.reshape(values, (values.shape[0] // SORTED_KEY_COUNT, SORTED_KEY_COUNT)), 0)


@triton.jit
def _compute_ranks(keys):
    """Return the index of each of the distinct `keys` in descending order."""
    return tl.sum((keys[:, None] > keys[None, :]).to(tl.int32), 0)


@triton.jit
def _compute_initial_threshold_key(row, k):
    # The bucket index replaces the low bits of its maximum, which gives distinct 32-bit keys.
    HIGH_BITS: tl.constexpr = -SORTED_KEY_COUNT
    bucket_max = float_to_ordered_int(_compute_bucket_max(row.chunk_max))
    keys = bucket_max & HIGH_BITS | tl.arange(0, SORTED_KEY_COUNT)
    kth_key = tl.sum(tl.where(_compute_ranks(keys) == k - 1, keys, 0))
    threshold_value = ordered_int_to_float(kth_key & HIGH_BITS)
    return pack_key(threshold_value, tl.where(threshold_value == -float("inf"), k, MAX_TOKEN_ID))


@triton.jit
def select_top_k_candidates(row, k):
    """Return descending sort keys that start with the top `k` tokens, padded with keys of -inf.

    For any partition of the tokens into buckets, the `k`-th largest bucket maximum is a threshold
    that keeps at least `k` tokens. The chunk maxima give the first threshold, and the tokens that
    it keeps give the next, until each bucket holds at most one token. `k < SORTED_KEY_COUNT`, so
    every iteration drops some tokens; one or two iterations are typical.
    """
    candidate_ids = row.program_workspace + row.chunk_count + CANDIDATES_OFFSET
    threshold_key = _compute_initial_threshold_key(row, k)
    bucket_keys = tl.zeros((SORTED_KEY_COUNT,), tl.int64)
    ranks = tl.zeros((SORTED_KEY_COUNT,), tl.int32)
    candidate_count = tl.full((), SORTED_KEY_COUNT + 1, tl.int32)
    while candidate_count > SORTED_KEY_COUNT:
        candidate_count = compact_token_ids(row, threshold_key, candidate_ids, CANDIDATE_CAPACITY)
        offsets = tl.arange(0, CANDIDATE_CAPACITY)
        is_valid = offsets < candidate_count
        # Distinct padding ids past the vocabulary keep the keys distinct.
        token_ids = tl.where(is_valid, tl.load(candidate_ids + offsets), row.vocab_size + offsets)
        values = load_logits(row.logits, token_ids, row.vocab_size)
        bucket_keys = _compute_bucket_max(pack_key(values, token_ids))
        ranks = _compute_ranks(bucket_keys)
        if candidate_count > SORTED_KEY_COUNT:
            threshold_key = tl.sum(tl.where(ranks == k - 1, bucket_keys, 0))
    sorted_keys = (candidate_ids + CANDIDATE_CAPACITY).to(tl.pointer_type(tl.int64))
    tl.store(sorted_keys + ranks, bucket_keys)
    tl.debug_barrier()
    return tl.load(sorted_keys + tl.arange(0, SORTED_KEY_COUNT))


@triton.jit
def _convert_to_row_fixed_point(sums):
    return sums.to(tl.int64) << CHUNK_TO_ROW_SHIFT


@triton.jit
def sample_from_candidates(row, sorted_keys, top_k, top_p, min_p_threshold_key, token_noise):
    """Filter and sample. Return the token id, and the kept tokens' threshold, mass and moment."""
    values, token_ids = unpack_key(sorted_keys)
    is_kept = tl.arange(0, SORTED_KEY_COUNT) < top_k
    masses = compute_fixed_point_weights(values, row.row_max, row.logit_scale, False, MASS)
    masses = tl.where(is_kept, masses, 0).to(tl.int32)
    exclusive_masses = _convert_to_row_fixed_point(tl.cumsum(masses, 0) - masses)
    top_p_target = compute_top_p_target(top_p, _convert_to_row_fixed_point(tl.sum(masses)))
    is_kept &= (exclusive_masses < top_p_target) & (sorted_keys >= min_p_threshold_key)
    weights = compute_weights(values, row.row_max, row.logit_scale, False)
    token_id = sample_argmax(tl.where(is_kept, weights, 0.0), token_noise, token_ids)
    moments = compute_fixed_point_weights(values, row.row_max, row.logit_scale, False, MOMENT)
    total_mass = _convert_to_row_fixed_point(tl.sum(tl.where(is_kept, masses, 0)))
    total_moment = _convert_to_row_fixed_point(tl.sum(tl.where(is_kept, moments, 0)))
    threshold_key = tl.min(tl.where(is_kept, sorted_keys, INT64_MAX))
    return token_id, threshold_key, total_mass, total_moment
