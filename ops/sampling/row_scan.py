"""A scan reloads a row and sums, per chunk, the weights of the tokens that meet a threshold.

In a small batch, `programs_per_row` programs process each row. They compute identical values, so
they run the same sequence of scans, numbered by `scan_epoch` from 1. Each scans a subset of the
tiles, stores `(scan_epoch << 32) | partial_result` as one int64 in the shared exchange buffer
`scan_epoch % 2`, and polls until every entry that it needs has the current epoch. After
`max_poll_count` polls it scans the whole row into its private buffer, so the programs need not be
co-resident.

Safety: an entry's value is determined by its epoch and index, whichever program stores it and
whenever. A program that lags or leads by two or more scans may overwrite an entry, but then the
epoch differs and the reader rejects it. The first kernel clears the shared buffers to epoch 0. A
buffer with a single writer needs no clearing, as every entry is stored before it is polled.

Termination: no other program stores to a private buffer, so a scan takes at most two passes.

Every polling load has at least one element per thread. Triton replicates a smaller tensor across
warps, and warps that loaded different values would diverge at a barrier.
"""

import triton
import triton.language as tl

from hotloop.ops.sampling.compaction import compact_chunk_ids, load_selected_chunk_ids
from hotloop.ops.sampling.logits_loads import QUARTER_SIZE, load_logits, load_quarters
from hotloop.ops.sampling.row_state import compute_token_weights, load_chunk_max
from hotloop.ops.sampling.sort_keys import (
    float_to_ordered_int,
    meets_threshold,
    ordered_int_to_float,
    unpack_key,
)
from hotloop.ops.sampling.workspace import (
    CHUNK_SIZE,
    LOG2_CHUNK_SIZE,
    MAX_PROGRAMS_PER_ROW,
    SHARED_BUFFER_COUNT,
    get_exchange_buffer,
)

THREADS_PER_TILE_CHUNK = tl.constexpr(4)  # the row kernel has one warp per 8 chunks of a tile


@triton.jit
def reset_scan_epoch(program_workspace, chunk_count):
    """A barrier must separate this call from the first scan."""
    tl.store(program_workspace + chunk_count, 0)


@triton.jit
def _store_entries(pointers, scan_epoch, values, mask):
    tl.store(pointers, (scan_epoch.to(tl.int64) << 32) | values.to(tl.uint32, bitcast=True), mask)


@triton.jit
def _poll_entries(pointers, scan_epoch, mask):
    """Return the entries' values, with 0 outside `mask`, and whether all have `scan_epoch`."""
    entries = tl.load(pointers, mask, other=scan_epoch.to(tl.int64) << 32, volatile=True)
    return entries.to(tl.uint32), tl.max((entries >> 32).to(tl.uint32) ^ scan_epoch) == 0


@triton.jit
def scan_row(
    row,
    chunk_mask,
    threshold_value,
    threshold_id,
    WEIGHT_KIND: tl.constexpr,
    FIND_NEIGHBORS: tl.constexpr,
):
    """Return `(chunk_sums, min_kept, max_dropped)` over the chunks in `chunk_mask`.

    A token is kept if its logit exceeds `threshold_value`, or equals it in a chunk before that of
    `threshold_id`. `min_kept` and `max_dropped` are the logits adjacent to the threshold, and are
    valid only with `FIND_NEIGHBORS`.
    """
    TILE_CHUNKS: tl.constexpr = row.tile_offsets.shape[0]
    NEIGHBOR_ENTRY_COUNT: tl.constexpr = 2 * MAX_PROGRAMS_PER_ROW
    scan_epoch = (tl.load(row.program_workspace + row.chunk_count) + 1).to(tl.uint32)
    chunk_starts = row.chunk_ids * CHUNK_SIZE
    is_selected = chunk_mask & meets_threshold(
        row.chunk_max, chunk_starts, threshold_value, threshold_id
    )
    is_selected &= row.chunk_max > -float("inf")
    scanned_count = row.chunk_count
    is_compacted = False
    # With up to three tiles per program, compaction takes longer than loading every chunk.
    if 3 * TILE_CHUNKS * row.programs_per_row < row.chunk_count:
        is_compacted = 2 * tl.sum(is_selected.to(tl.int32)) < row.chunk_count
        if is_compacted:
            scanned_count = compact_chunk_ids(row, is_selected)
    buffer_index = (scan_epoch & 1).to(tl.int32)
    # The entries after the chunks' hold each program's `min_kept`, then each one's `max_dropped`.
    thread_ids = tl.arange(0, THREADS_PER_TILE_CHUNK * TILE_CHUNKS)
    is_min_entry = thread_ids < MAX_PROGRAMS_PER_ROW
    next_value = ordered_int_to_float(float_to_ordered_int(threshold_value) + 1)

    chunk_sums = tl.zeros(is_selected.shape, tl.uint32)
    neighbor_bits = tl.zeros(thread_ids.shape, tl.uint32)
    split_index = row.program_rank
    split_count = row.programs_per_row
    is_complete = tl.zeros((), tl.int1)
    while ~is_complete:
        exchange_buffer = get_exchange_buffer(row.workspace, row.chunk_count, buffer_index)
        neighbor_entries = exchange_buffer + row.chunk_count + thread_ids
        local_min = tl.full((TILE_CHUNKS, QUARTER_SIZE), float("inf"), tl.float32)
        local_max = -local_min
        for start in tl.range(
            split_index * TILE_CHUNKS, scanned_count, split_count * TILE_CHUNKS, num_stages=3
        ):
            # The count is 0 without compaction, which masks the load.
            listed_ids = load_selected_chunk_ids(row, start, scanned_count * is_compacted)
            chunk_ids = tl.where(is_compacted, listed_ids, start + row.tile_offsets)
            is_valid_chunk = chunk_ids < row.chunk_count
            token_ids, quarters = load_quarters(row.logits, chunk_ids, row.vocab_size, None, "")
            chunk_max = load_chunk_max(row, tl.where(is_valid_chunk, chunk_ids, 0))[:, None]
            keeps_ties = chunk_ids < threshold_id >> LOG2_CHUNK_SIZE
            chunk_threshold = tl.where(keeps_ties, threshold_value, next_value)[:, None]
            partial_sums = tl.zeros(token_ids.shape, tl.uint32)
            for quarter in tl.static_range(4):
                values = quarters[quarter].to(tl.float32)
                in_bounds = token_ids + QUARTER_SIZE * quarter < row.vocab_size
                is_kept = values >= chunk_threshold
                is_dropped = ~is_kept & in_bounds
                is_kept &= in_bounds
                weights = compute_token_weights(row, values, chunk_max, WEIGHT_KIND)
                partial_sums += tl.where(is_kept, weights, 0)
                if FIND_NEIGHBORS:
                    local_min = tl.minimum(local_min, tl.where(is_kept, values, float("inf")))
                    local_max = tl.maximum(local_max, tl.where(is_dropped, values, -float("inf")))
            sum_entries = exchange_buffer + chunk_ids
            _store_entries(sum_entries, scan_epoch, tl.sum(partial_sums, 1), is_valid_chunk)
        if FIND_NEIGHBORS:
            # The splits fill all entries round-robin, so a reader's mask is independent of them.
            is_local_entry = (thread_ids < NEIGHBOR_ENTRY_COUNT) & (
                thread_ids % MAX_PROGRAMS_PER_ROW % split_count == split_index
            )
            local_neighbors = tl.where(is_min_entry, tl.min(local_min), tl.max(local_max))
            _store_entries(neighbor_entries, scan_epoch, local_neighbors, is_local_entry)
        tl.debug_barrier()
        poll_count = 0
        while ~is_complete & (poll_count < row.max_poll_count):
            chunk_sums, is_complete = _poll_entries(
                exchange_buffer + row.chunk_ids, scan_epoch, is_selected
            )
            if FIND_NEIGHBORS:
                neighbor_bits, has_neighbors = _poll_entries(
                    neighbor_entries, scan_epoch, thread_ids < NEIGHBOR_ENTRY_COUNT
                )
                is_complete &= has_neighbors
            poll_count += 1
        # After a timeout, the second pass scans the whole row into the private buffer.
        split_index = tl.zeros_like(split_index)
        split_count = tl.zeros_like(split_count) + 1
        buffer_index = SHARED_BUFFER_COUNT + row.program_rank
    tl.store(row.program_workspace + row.chunk_count, scan_epoch)
    tl.debug_barrier()

    neighbors = neighbor_bits.to(tl.float32, bitcast=True)
    min_kept = tl.min(tl.where(is_min_entry, neighbors, float("inf")))
    is_max_entry = ~is_min_entry & (thread_ids < NEIGHBOR_ENTRY_COUNT)
    max_dropped = tl.max(tl.where(is_max_entry, neighbors, -float("inf")))
    max_skipped = tl.max(tl.where(chunk_mask & ~is_selected, row.chunk_max, -float("inf")))
    return chunk_sums, min_kept, tl.maximum(max_dropped, max_skipped)


@triton.jit
def sum_kept_weights(row, threshold_key, WEIGHT_KIND: tl.constexpr):
    """Return each chunk's sum over the tokens that meet `threshold_key`."""
    threshold_value, threshold_id = unpack_key(threshold_key)
    # `scan_row` omits the ties in the chunk of `threshold_id`, so they are added here.
    boundary_chunk = tl.minimum(tl.maximum(threshold_id >> LOG2_CHUNK_SIZE, 0), row.chunk_count - 1)
    token_ids = boundary_chunk * CHUNK_SIZE + tl.arange(0, CHUNK_SIZE)
    values = load_logits(row.logits, token_ids, row.vocab_size)
    chunk_max = load_chunk_max(row, boundary_chunk)
    all_chunks = row.chunk_ids >= 0
    chunk_sums, _, _ = scan_row(row, all_chunks, threshold_value, threshold_id, WEIGHT_KIND, False)
    is_kept_tie = (
        (values == threshold_value)
        & (token_ids <= threshold_id)
        & (boundary_chunk == threshold_id >> LOG2_CHUNK_SIZE)
        & (values > -float("inf"))
    )
    weights = compute_token_weights(row, values, chunk_max, WEIGHT_KIND)
    tie_sum = tl.sum(tl.where(is_kept_tie, weights, 0))
    return chunk_sums + tl.where(row.chunk_ids == boundary_chunk, tie_sum, 0)
