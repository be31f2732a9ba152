"""The second kernel: filter a row, sample a token and compute logprobs, from chunk statistics.

All ops that sample, filter or compute logprobs run this kernel, so they agree on a row's threshold
and on every bit of a logprob.
"""

import triton
import triton.language as tl

from hotloop.ops.overlap import await_inputs, prefetch
from hotloop.ops.sampling.logits_loads import load_logits
from hotloop.ops.sampling.logprobs import (
    LogprobPointers,
    reduce_mass_and_moment,
    store_invalid_row,
    store_logprobs,
)
from hotloop.ops.sampling.noise import NOISE_WIDTH, Noise, generate_noise
from hotloop.ops.sampling.rejection_sampling import sample_with_rejection
from hotloop.ops.sampling.row_scan import THREADS_PER_TILE_CHUNK, reset_scan_epoch, sum_kept_weights
from hotloop.ops.sampling.row_state import (
    RowState,
    load_chunk_sums,
    reduce_chunk_sums,
    reset_temperature,
)
from hotloop.ops.sampling.settings import (
    INT64_MAX,
    compute_logit_scale,
    compute_min_p_threshold_key,
    compute_top_p_target,
    is_small_top_k,
    load_noise_inputs,
    load_top_k,
    load_top_p_and_min_p,
)
from hotloop.ops.sampling.sort_keys import KEEP_ALL_KEY, MAX_TOKEN_ID, pack_key, unpack_key
from hotloop.ops.sampling.threshold_search import search_threshold_key, search_top_k_threshold_key
from hotloop.ops.sampling.top_k_candidates import sample_from_candidates, select_top_k_candidates
from hotloop.ops.sampling.weights import MASS, MOMENT
from hotloop.ops.sampling.workspace import (
    CHUNK_MASS,
    CHUNK_MAX,
    CHUNK_MOMENT,
    CHUNK_RAW_MASS,
    CHUNK_SIZE,
    SORTED_KEY_COUNT,
    get_program_workspace,
)

_NEGATIVE_INFINITY_BITS = tl.constexpr(-0x800000)


@triton.jit(do_not_specialize=["num_logprobs", "programs_per_row"])
def process_rows_kernel(
    logits,
    logits_stride,
    vocab_size,
    workspace,
    workspace_stride,
    chunk_count,
    programs_per_row,
    temperature,
    top_k,
    top_p,
    min_p,
    seeds,
    positions,
    tokens,
    temperature_stride,
    top_k_stride,
    top_p_stride,
    min_p_stride,
    seeds_stride,
    positions_stride,
    tokens_stride,
    out,  # token ids; threshold keys if the kernel neither samples nor returns logprobs
    out_logprobs,
    out_ranks,
    out_entropy,
    num_logprobs,
    INPUT_IS_PROBS: tl.constexpr,
    RETURN_LOGPROBS: tl.constexpr,
    RAW_LOGPROBS: tl.constexpr,
    MANY_LOGPROBS: tl.constexpr,  # num_logprobs > MAX_SMALL_TOP_K
    BLOCK_CHUNKS: tl.constexpr,  # chunk_count, padded to a power of two
    TILE_CHUNKS: tl.constexpr,
    MAX_POLL_COUNT: tl.constexpr,
    PDL: tl.constexpr,
):
    SAMPLE: tl.constexpr = seeds is not None
    NEEDS_THRESHOLD: tl.constexpr = not RAW_LOGPROBS if RETURN_LOGPROBS else not SAMPLE
    CHUNKS_PER_GROUP: tl.constexpr = BLOCK_CHUNKS // NOISE_WIDTH
    THREAD_COUNT: tl.constexpr = THREADS_PER_TILE_CHUNK * TILE_CHUNKS
    row_index = (tl.program_id(0) // programs_per_row).to(tl.int64)
    program_rank = tl.program_id(0) % programs_per_row
    logits += row_index * logits_stride
    workspace += row_index * workspace_stride
    program_workspace = get_program_workspace(
        workspace, chunk_count, programs_per_row, program_rank
    )
    chunk_ids = tl.arange(0, BLOCK_CHUNKS)

    # The noise is computed from a speculative load, while the first kernel still runs. Only loads
    # after the PDL wait are guaranteed to be current: if they differ, the loop runs a second time.
    temperature_bits, seed, position = load_noise_inputs(
        temperature,
        temperature_stride,
        seeds,
        seeds_stride,
        positions,
        positions_stride,
        row_index,
        SPECULATIVE=PDL and temperature is not None,
        THREAD_COUNT=THREAD_COUNT,
    )
    if top_p is not None:  # the first kernel brings top_k and min_p into L2
        prefetch(top_p + row_index * top_p_stride, PDL)
    noise = Noise(
        group=tl.zeros((NOISE_WIDTH,), tl.float32),
        chunk=tl.zeros((CHUNKS_PER_GROUP,), tl.float32),
        token=tl.zeros((NOISE_WIDTH,), tl.float32),
    )
    logit_scale, is_greedy = compute_logit_scale(tl.full((), 1.0, tl.float32))
    chunk_max = tl.zeros((BLOCK_CHUNKS,), tl.float32)
    chunk_masses = tl.zeros((BLOCK_CHUNKS,), tl.uint32)
    is_verified = False
    while ~is_verified:
        if temperature is not None:
            temperature_value = temperature_bits.to(tl.float32, bitcast=True)
            logit_scale, is_greedy = compute_logit_scale(temperature_value)
        if SAMPLE and ~is_greedy:
            noise = generate_noise(seed, position, 0, CHUNKS_PER_GROUP)
        await_inputs(PDL)
        # These loads precede the branch on `is_verified`, so that their latencies overlap.
        chunk_max = tl.load(
            workspace + CHUNK_MAX * chunk_count + chunk_ids,
            chunk_ids < chunk_count,
            other=_NEGATIVE_INFINITY_BITS,
        ).to(tl.float32, bitcast=True)
        chunk_masses = tl.load(
            workspace + CHUNK_MASS * chunk_count + chunk_ids, chunk_ids < chunk_count, other=0
        ).to(tl.uint32)
        current_temperature_bits, current_seed, current_position = load_noise_inputs(
            temperature,
            temperature_stride,
            seeds,
            seeds_stride,
            positions,
            positions_stride,
            row_index,
            SPECULATIVE=False,
            THREAD_COUNT=THREAD_COUNT,
        )
        is_verified = (
            (current_temperature_bits == temperature_bits)
            & (current_seed == seed)
            & (current_position == position)
        )
        temperature_bits = current_temperature_bits
        seed = current_seed
        position = current_position

    k = load_top_k(top_k, top_k_stride, min_p, min_p_stride, row_index, vocab_size, is_greedy)
    top_p_value, min_p_value = load_top_p_and_min_p(
        top_p, top_p_stride, min_p, min_p_stride, row_index, is_greedy
    )
    reset_scan_epoch(program_workspace, chunk_count)
    row_max, argmax_chunk = unpack_key(tl.max(pack_key(chunk_max, chunk_ids)))
    tile_offsets = tl.arange(0, TILE_CHUNKS)
    tl.debug_barrier()
    has_small_top_k = is_small_top_k(k)
    if not RETURN_LOGPROBS and (program_rank > 0) & (has_small_top_k | is_greedy):
        return  # the row needs no scan, so rank 0 processes it alone
    row = RowState(
        logits=logits,
        vocab_size=vocab_size,
        workspace=workspace,
        chunk_count=chunk_count,
        programs_per_row=programs_per_row,
        program_rank=program_rank,
        program_workspace=program_workspace,
        chunk_ids=chunk_ids,
        chunk_max=chunk_max,
        row_max=row_max,
        logit_scale=logit_scale,
        input_is_probs=INPUT_IS_PROBS,
        tile_offsets=tile_offsets,
        max_poll_count=MAX_POLL_COUNT,
    )
    if RETURN_LOGPROBS:
        out_offset = row_index * (num_logprobs + 1)
        outputs = LogprobPointers(
            token_ids=out + out_offset,
            logprobs=out_logprobs + out_offset,
            rank=out_ranks + row_index,
            entropy=out_entropy + row_index,
        )

    if (row_max == float("inf")) | (row_max <= (0.0 if INPUT_IS_PROBS else -float("inf"))):
        if RETURN_LOGPROBS:
            store_invalid_row(outputs, num_logprobs)
        else:
            tl.store(out + row_index, -1 if SAMPLE else KEEP_ALL_KEY)
    else:
        sorted_count = tl.where(has_small_top_k, k, 0)
        if RETURN_LOGPROBS and not MANY_LOGPROBS:
            sorted_count = tl.maximum(sorted_count, num_logprobs)
        sorted_keys = tl.full((SORTED_KEY_COUNT,), KEEP_ALL_KEY, tl.int64)
        if sorted_count > 0:
            sorted_keys = select_top_k_candidates(row, sorted_count)

        min_p_threshold_key = compute_min_p_threshold_key(min_p_value, row_max, logit_scale)
        token_id = -1
        threshold_key = tl.full((), KEEP_ALL_KEY, tl.int64)
        total_mass = tl.zeros((), tl.int64)
        total_moment = tl.zeros((), tl.int64)
        if has_small_top_k:
            token_id, threshold_key, total_mass, total_moment = sample_from_candidates(
                row, sorted_keys, k, top_p_value, min_p_threshold_key, noise.token
            )
        elif is_greedy:
            token_ids = argmax_chunk * CHUNK_SIZE + tl.arange(0, CHUNK_SIZE)
            is_max = load_logits(logits, token_ids, vocab_size) == row_max
            token_id = tl.min(tl.where(is_max, token_ids, MAX_TOKEN_ID))
        elif SAMPLE or NEEDS_THRESHOLD:
            if k > 0:
                threshold_key = search_top_k_threshold_key(row, k)
                chunk_masses = sum_kept_weights(row, threshold_key, MASS)
            top_p_target = tl.full((), INT64_MAX, tl.int64)
            if top_p_value < 1:
                top_k_mass = reduce_chunk_sums(row, chunk_masses, MASS)
                top_p_target = compute_top_p_target(top_p_value, top_k_mass)
            if SAMPLE:
                token_id = sample_with_rejection(
                    row,
                    threshold_key,
                    chunk_masses,
                    top_p_target,
                    min_p_threshold_key,
                    seed,
                    position,
                    noise,
                )
            if NEEDS_THRESHOLD:
                if top_p_value < 1:
                    threshold_key = search_threshold_key(
                        row, threshold_key, chunk_masses, top_p_target, MASS
                    )
                threshold_key = tl.maximum(threshold_key, min_p_threshold_key)

        if RETURN_LOGPROBS:
            chunk_moments = load_chunk_sums(row, CHUNK_MOMENT)
            if RAW_LOGPROBS:
                row = reset_temperature(row)
                threshold_key = tl.full((), KEEP_ALL_KEY, tl.int64)
                raw_masses = load_chunk_sums(row, CHUNK_RAW_MASS)
                total_mass, total_moment = reduce_mass_and_moment(row, raw_masses, chunk_moments)
            elif ~has_small_top_k:
                if threshold_key != KEEP_ALL_KEY:
                    chunk_masses = sum_kept_weights(row, threshold_key, MASS)
                    chunk_moments = sum_kept_weights(row, threshold_key, MOMENT)
                total_mass, total_moment = reduce_mass_and_moment(row, chunk_masses, chunk_moments)
            selected_id = token_id if SAMPLE else tl.load(tokens + row_index * tokens_stride)
            store_logprobs(
                row,
                outputs,
                selected_id,
                threshold_key,
                total_mass,
                total_moment,
                sorted_keys,
                sorted_count,
                num_logprobs,
                MANY_LOGPROBS,
            )
        else:
            tl.store(out + row_index, token_id if SAMPLE else threshold_key)
