"""Stream compaction of the chunk ids or token ids that meet a threshold.

A barrier orders a program's stores before its loads, so the program's workspace passes the
compacted lists between its threads.
"""

import triton
import triton.language as tl

from hotloop.ops.sampling.logits_loads import QUARTER_SIZE, get_tile_token_ids, load_tile
from hotloop.ops.sampling.sort_keys import meets_threshold, unpack_key
from hotloop.ops.sampling.workspace import CHUNK_SIZE


@triton.jit
def _append_set_bits(bitmasks, bit_counts, first_ids, out, length, capacity):
    """For each set bit `b` of `bitmasks[i]`, append `first_ids[i] + b` to `out[:length]`.

    Return the new length, which counts ids past `capacity` too. A scatter of one flag per id would
    move every flag through shared memory.
    """
    offsets = length + tl.cumsum(bit_counts, 0) - bit_counts
    for _ in range(tl.max(bit_counts)):
        lowest_bit = bitmasks & (0 - bitmasks)
        bit_index = (lowest_bit.to(tl.float32).to(tl.int32, bitcast=True) >> 23) - 127  # exponent
        tl.store(out + offsets, first_ids + bit_index, (bitmasks != 0) & (offsets < capacity))
        bitmasks -= lowest_bit
        offsets += 1
    return length + tl.sum(bit_counts)


@triton.jit
def compact_chunk_ids(row, is_selected):
    """Store the ids of the selected chunks in the program's workspace, and return their count."""
    flags = tl.reshape(is_selected, (is_selected.shape[0] // 8, 8))
    # One reduction gives the bitmask of 8 flags in the low byte, and their count above it.
    packed = tl.sum(tl.where(flags, 256 + (1 << tl.arange(0, 8))[None, :], 0), 1)
    first_ids = 8 * tl.arange(0, packed.shape[0])
    tl.debug_barrier()
    bitmasks = (packed & 255).to(tl.uint32)
    bit_counts = packed >> 8
    selected_count = _append_set_bits(
        bitmasks, bit_counts, first_ids, row.program_workspace, 0, row.chunk_count
    )
    tl.debug_barrier()
    return selected_count


@triton.jit
def load_selected_chunk_ids(row, start, selected_count):
    """Return a tile of `compact_chunk_ids`'s list, padded with a chunk past the vocabulary."""
    offsets = start + row.tile_offsets
    return tl.load(row.program_workspace + offsets, offsets < selected_count, other=row.chunk_count)


@triton.jit
def _count_set_bits(bitmasks):
    pairs = bitmasks - ((bitmasks >> 1) & 0x55555555)
    nibbles = (pairs & 0x33333333) + ((pairs >> 2) & 0x33333333)
    return ((((nibbles + (nibbles >> 4)) & 0x0F0F0F0F) * 0x01010101) >> 24).to(tl.int32)


@triton.jit
def compact_token_ids(row, threshold_key, out, capacity):
    """Store in `out`, in ascending order, the first `capacity` token ids that meet the threshold.

    Return the number of ids stored, or a number of at least `capacity` if `out` is full.
    """
    threshold_value, threshold_id = unpack_key(threshold_key)
    threshold_id = tl.minimum(threshold_id, row.vocab_size - 1)  # padding ties with -inf
    chunk_starts = row.chunk_ids * CHUNK_SIZE
    is_selected = meets_threshold(row.chunk_max, chunk_starts, threshold_value, threshold_id)
    selected_count = compact_chunk_ids(row, is_selected & (chunk_starts < row.vocab_size))
    token_count = 0
    start = 0
    while (start < selected_count) & (token_count < capacity):
        chunk_ids = load_selected_chunk_ids(row, start, selected_count)
        token_ids = get_tile_token_ids(chunk_ids)
        values = load_tile(row.logits, chunk_ids, row.vocab_size, "")
        is_kept = meets_threshold(values, token_ids, threshold_value, threshold_id)
        # One 32-bit mask for each quarter of a chunk.
        bits = (1 << tl.arange(0, QUARTER_SIZE)).to(tl.uint32)[None, None, :]
        bitmasks = tl.reshape(tl.sum(tl.where(is_kept, bits, 0), 2), (4 * chunk_ids.shape[0],))
        first_ids = chunk_ids[:, None] * CHUNK_SIZE + QUARTER_SIZE * tl.arange(0, 4)[None, :]
        first_ids = tl.reshape(first_ids, bitmasks.shape)
        bit_counts = _count_set_bits(bitmasks)
        token_count = _append_set_bits(bitmasks, bit_counts, first_ids, out, token_count, capacity)
        start += row.tile_offsets.shape[0]
    tl.debug_barrier()
    return token_count
