"""The first kernel: one pass over the logits that stores each chunk's maximum and softmax sums.

As in split-KV attention, a chunk's sums are relative to its own maximum, and the row kernel
rescales them to the row's. A sum that the row's settings make unnecessary is not computed.
"""

import triton
import triton.language as tl

from hotloop.ops.overlap import await_inputs
from hotloop.ops.sampling.logits_loads import load_tile
from hotloop.ops.sampling.settings import (
    LOG2_E,
    compute_logit_scale,
    is_small_top_k,
    load_float_setting,
    load_top_k,
)
from hotloop.ops.sampling.weights import MASS, MOMENT, compute_fixed_point_weights
from hotloop.ops.sampling.workspace import (
    CHUNK_MASS,
    CHUNK_MAX,
    CHUNK_MOMENT,
    CHUNK_RAW_MASS,
    MAX_PROGRAMS_PER_ROW,
    SHARED_BUFFER_COUNT,
    get_exchange_buffer,
)


@triton.jit
def _sum_chunk_weights(values, chunk_max, logit_scale, input_is_probs, WEIGHT_KIND: tl.constexpr):
    weights = compute_fixed_point_weights(
        values, chunk_max, logit_scale, input_is_probs, WEIGHT_KIND
    )
    return tl.sum(tl.sum(weights, 1), 1)


@triton.jit(do_not_specialize=["programs_per_row"])
def compute_chunk_statistics_kernel(
    logits,
    logits_stride,
    vocab_size,
    workspace,
    workspace_stride,
    chunk_count,
    programs_per_row,  # of the row kernel
    temperature,
    top_k,
    min_p,
    temperature_stride,
    top_k_stride,
    min_p_stride,
    INPUT_IS_PROBS: tl.constexpr,
    RETURN_LOGPROBS: tl.constexpr,
    RAW_LOGPROBS: tl.constexpr,
    TILE_CHUNKS: tl.constexpr,
    EVICTION_POLICY: tl.constexpr,
    PDL: tl.constexpr,
):
    tile_count = tl.cdiv(chunk_count, TILE_CHUNKS)
    row_index = (tl.program_id(0) // tile_count).to(tl.int64)
    first_chunk = tl.program_id(0) % tile_count * TILE_CHUNKS
    chunk_ids = first_chunk + tl.arange(0, TILE_CHUNKS)
    logits += row_index * logits_stride
    await_inputs(PDL)
    if programs_per_row > 1:
        # Clear the shared exchange buffers: an earlier call's entries carry valid scan epochs.
        entry_count = SHARED_BUFFER_COUNT * (chunk_count + 2 * MAX_PROGRAMS_PER_ROW)
        for start in range(2 * first_chunk, entry_count, 2 * tile_count * TILE_CHUNKS):
            offsets = start + tl.arange(0, 2 * TILE_CHUNKS)
            buffers = get_exchange_buffer(workspace + row_index * workspace_stride, chunk_count, 0)
            tl.store(buffers + offsets, 0, offsets < entry_count)
    values = load_tile(logits, chunk_ids, vocab_size, EVICTION_POLICY)
    temperature_value = load_float_setting(temperature, temperature_stride, row_index, 1.0)
    logit_scale, is_greedy = compute_logit_scale(temperature_value)
    k = load_top_k(top_k, top_k_stride, min_p, min_p_stride, row_index, vocab_size, is_greedy)
    has_small_top_k = is_small_top_k(k)

    # A chunk with a NaN gets the maximum +inf: either value makes the row invalid. A sum propagates
    # NaN where `tl.max` does not, and the factor keeps the sum of four values from overflowing.
    nan_probe = tl.sum(values * 0.25, 1)
    chunk_max = tl.max(tl.where(nan_probe == nan_probe, tl.max(values, 1), float("inf")), 1)
    statistics = workspace + row_index * workspace_stride + chunk_ids
    in_bounds = chunk_ids < chunk_count
    tl.store(statistics + CHUNK_MAX * chunk_count, chunk_max.to(tl.int32, bitcast=True), in_bounds)

    has_no_mass = chunk_max <= (0.0 if INPUT_IS_PROBS else -float("inf"))
    safe_max = tl.where(has_no_mass, 1.0, chunk_max)[:, None][:, None, :]
    PROCESSED_LOGPROBS: tl.constexpr = RETURN_LOGPROBS and not RAW_LOGPROBS
    if ~has_small_top_k & (~is_greedy | PROCESSED_LOGPROBS):
        tl.store(
            statistics + CHUNK_MASS * chunk_count,
            _sum_chunk_weights(values, safe_max, logit_scale, INPUT_IS_PROBS, MASS),
            in_bounds,
        )
        if PROCESSED_LOGPROBS:
            moments = _sum_chunk_weights(values, safe_max, logit_scale, False, MOMENT)
            tl.store(statistics + CHUNK_MOMENT * chunk_count, moments, in_bounds)
    if RAW_LOGPROBS:
        raw_masses = _sum_chunk_weights(values, safe_max, LOG2_E, False, MASS)
        tl.store(statistics + CHUNK_RAW_MASS * chunk_count, raw_masses, in_bounds)
        tl.store(
            statistics + CHUNK_MOMENT * chunk_count,
            _sum_chunk_weights(values, safe_max, LOG2_E, False, MOMENT),
            in_bounds,
        )
