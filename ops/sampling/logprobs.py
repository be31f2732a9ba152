"""Logprobs, ranks and entropy, from the mass and the moment of the kept tokens."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from hotloop.ops.sampling.compaction import compact_token_ids
from hotloop.ops.sampling.logits_loads import load_logits
from hotloop.ops.sampling.row_scan import sum_kept_weights
from hotloop.ops.sampling.row_state import (
    CHUNK_TO_ROW_SCALE,
    ROW_FIXED_POINT_ONE,
    reduce_chunk_sums,
)
from hotloop.ops.sampling.settings import LN_2, MAX_SMALL_TOP_K
from hotloop.ops.sampling.sort_keys import pack_key, unpack_key
from hotloop.ops.sampling.threshold_search import search_top_k_threshold_key
from hotloop.ops.sampling.weights import (
    COUNT,
    MASS,
    compute_negative_log2_weights,
    compute_weights,
)
from hotloop.ops.sampling.workspace import SORTED_KEY_COUNT

_BLOCK = tl.constexpr(1024)


class LogprobPointers(NamedTuple):
    """Pointers to one row of each output."""

    token_ids: Any
    logprobs: Any
    rank: Any
    entropy: Any


@triton.jit
def reduce_mass_and_moment(row, chunk_masses, chunk_moments):
    """Return the row's mass and moment from sums that are relative to each chunk's maximum."""
    # Rescaling a chunk adds the same offset to -log2(weight) of all its tokens.
    moments = chunk_moments.to(tl.float32)
    masses = chunk_masses.to(tl.float32)
    moments += masses * compute_negative_log2_weights(row.chunk_max, row.row_max, row.logit_scale)
    factors = compute_weights(row.chunk_max, row.row_max, row.logit_scale, False)
    factors *= CHUNK_TO_ROW_SCALE
    return reduce_chunk_sums(row, chunk_masses, MASS), tl.sum((moments * factors).to(tl.int64))


@triton.jit
def _compute_logprobs(row, values, token_ids, threshold_key, log_mass):
    logprobs = (values - row.row_max) * (row.logit_scale * LN_2) - log_mass
    return tl.where(pack_key(values, token_ids) >= threshold_key, logprobs, -float("inf"))


@triton.jit
def store_logprobs(
    row,
    out,
    token_id,
    threshold_key,
    total_mass,
    total_moment,
    sorted_keys,
    sorted_count,
    num_logprobs,
    MANY_LOGPROBS: tl.constexpr,
):
    """Store one row of each output. The first `sorted_count` of `sorted_keys` are valid."""
    log_mass = tl.log(total_mass.to(tl.float32) * (1 / ROW_FIXED_POINT_ONE))
    mean_moment = tl.div_rn(total_moment.to(tl.float32), total_mass.to(tl.float32))
    tl.store(out.entropy, log_mass + LN_2 * mean_moment)
    top_values, top_ids = unpack_key(sorted_keys)
    offsets = tl.arange(0, SORTED_KEY_COUNT)

    logprob = tl.full((), float("nan"), tl.float32)
    rank = tl.full((), -1, tl.int64)
    if (token_id >= 0) & (token_id < row.vocab_size):
        value = load_logits(row.logits, token_id, row.vocab_size)
        logprob = _compute_logprobs(row, value, token_id.to(tl.int32), threshold_key, log_mass)
        rank = tl.sum(((top_values > value) & (offsets < sorted_count)).to(tl.int64))
        if (rank == sorted_count) & (value < row.row_max):  # below all candidates: count by a scan
            rank = reduce_chunk_sums(row, sum_kept_weights(row, pack_key(value, -1), COUNT), COUNT)
    tl.store(out.token_ids, token_id)
    tl.store(out.logprobs, logprob)
    tl.store(out.rank, rank)

    if MANY_LOGPROBS:
        _store_unsorted_top_logprobs(
            row, threshold_key, log_mass, out.token_ids + 1, out.logprobs + 1, num_logprobs
        )
    else:
        tl.static_assert(MAX_SMALL_TOP_K < SORTED_KEY_COUNT)
        mask = offsets < num_logprobs
        tl.store(out.token_ids + 1 + offsets, top_ids, mask)
        tl.store(
            out.logprobs + 1 + offsets,
            _compute_logprobs(row, top_values, top_ids, threshold_key, log_mass),
            mask,
        )


@triton.jit
def _store_unsorted_top_logprobs(row, threshold_key, log_mass, out_ids, out_logprobs, num_logprobs):
    """Store the top `num_logprobs` tokens with ties in ascending id. The launcher sorts them."""
    top_n_key = search_top_k_threshold_key(row, num_logprobs)
    top_n_value, _ = unpack_key(top_n_key)
    if top_n_value == -float("inf"):  # all finite tokens first, then the lowest ids at -inf
        top_n_key = pack_key(top_n_value, -1)
    stored_count = compact_token_ids(row, top_n_key, out_ids, num_logprobs)
    first_id = 0
    while stored_count < num_logprobs:
        token_ids = first_id + tl.arange(0, _BLOCK)
        is_masked = (load_logits(row.logits, token_ids, row.vocab_size) == top_n_value).to(tl.int32)
        out_offsets = stored_count + tl.cumsum(is_masked, 0) - 1
        tl.store(out_ids + out_offsets, token_ids, (is_masked > 0) & (out_offsets < num_logprobs))
        stored_count += tl.sum(is_masked)
        first_id += _BLOCK
    tl.debug_barrier()
    for start in range(0, num_logprobs, _BLOCK):
        offsets = start + tl.arange(0, _BLOCK)
        top_ids = tl.load(out_ids + offsets, offsets < num_logprobs, other=0).to(tl.int32)
        values = load_logits(row.logits, top_ids, row.vocab_size)
        tl.store(
            out_logprobs + offsets,
            _compute_logprobs(row, values, top_ids, threshold_key, log_mass),
            offsets < num_logprobs,
        )


@triton.jit
def store_invalid_row(out, num_logprobs):
    tl.store(out.rank, -1)
    tl.store(out.entropy, float("nan"))
    for start in range(0, num_logprobs + 1, SORTED_KEY_COUNT):
        offsets = start + tl.arange(0, SORTED_KEY_COUNT)
        tl.store(out.token_ids + offsets, -1, offsets <= num_logprobs)
        tl.store(out.logprobs + offsets, float("nan"), offsets <= num_logprobs)
