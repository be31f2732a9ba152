"""Loads and bounds checks of a sequence's length, query rows and pages."""

import triton
import triton.language as tl

from hotloop.ops.attention.online_softmax import get_window_start
from hotloop.ops.overlap import await_inputs, prefetch

_PAGE_BLOCK = tl.constexpr(512)  # block table entries that are checked in one iteration
_ENTRIES_PER_SECTOR = tl.constexpr(8)  # int32 entries in the 32 bytes of one prefetch
PREFETCH_LANES = tl.constexpr(128)  # one for each thread of four warps


@triton.jit
def load_sequence(metadata, seq_index, config: tl.constexpr):
    """Return a sequence's length, and the start and stop of its rows of `q`, all unchecked.

    The loads are volatile, so that one before the PDL wait leaves no stale line in L1.
    """
    seq_len = tl.load(metadata.seq_lens + seq_index * config.seq_lens_stride, volatile=True)
    if config.query_starts_stride is None:
        row_start = seq_index
        row_stop = seq_index + 1
    else:
        STRIDE: tl.constexpr = config.query_starts_stride
        query_starts = metadata.query_starts
        row_start = tl.load(query_starts + seq_index * STRIDE, volatile=True).to(tl.int64)
        row_stop = tl.load(query_starts + (seq_index + 1) * STRIDE, volatile=True).to(tl.int64)
    return seq_len, row_start, row_stop


@triton.jit
def clamp_length(length, max_length):
    return tl.minimum(tl.maximum(length, 0), max_length).to(tl.int32)


@triton.jit
def has_one_query(metadata, row_start, row_stop, config: tl.constexpr):
    if config.query_starts_stride is None:
        result = True
    else:
        result = (row_stop == row_start + 1) & (row_start >= 0) & (row_start < metadata.q_row_count)
    return result


@triton.jit
def _get_entry_range(metadata, seq_len, row_start, row_stop, config: tl.constexpr):
    """Return the start and stop of the block table entries that a sequence's queries use."""
    seq_len = clamp_length(seq_len, metadata.max_seq_len)
    query_count = clamp_length(row_stop - row_start, seq_len)
    start = get_window_start(seq_len - query_count + 1, config) // config.page_size
    return start, tl.where(query_count > 0, tl.cdiv(seq_len, config.page_size), 0)


@triton.jit
def _load_page_block(table_row, start, stop, config: tl.constexpr):
    entries = start + tl.arange(0, _PAGE_BLOCK)
    return tl.load(table_row + entries * config.table_entry_stride, entries < stop, other=0)


@triton.jit
def _check_pages(pages, page_count):
    in_bounds = (pages >= 0) & (pages < page_count)
    tl.device_assert(in_bounds, "block_table is out of range for the KV cache")


@triton.jit
def check_sequence(metadata, seq_index, page_count, config: tl.constexpr, PDL: tl.constexpr):
    """Run the PDL wait, and assert that a sequence is within `q`, `block_table` and the cache.

    The range of entries is speculated before the wait, so that the entries and the lengths that
    verify it are loaded concurrently after the wait.
    """
    table_row = metadata.block_table + seq_index * metadata.block_table_stride
    seq_len, row_start, row_stop = load_sequence(metadata, seq_index, config)
    speculative_start, speculative_stop = _get_entry_range(
        metadata, seq_len, row_start, row_stop, config
    )
    entries = speculative_start + tl.arange(0, PREFETCH_LANES) * _ENTRIES_PER_SECTOR
    prefetch(table_row + entries * config.table_entry_stride, PDL, entries < speculative_stop)
    await_inputs(PDL)

    seq_len, row_start, row_stop = load_sequence(metadata, seq_index, config)
    pages = _load_page_block(table_row, speculative_start, speculative_stop, config)
    start, stop = _get_entry_range(metadata, seq_len, row_start, row_stop, config)
    if (start != speculative_start) | (stop != speculative_stop):
        pages = _load_page_block(table_row, start, stop, config)
    if config.query_starts_stride is not None:
        is_ordered = (row_start >= 0) & (row_start <= row_stop) & (row_stop <= metadata.q_row_count)
        tl.device_assert(is_ordered, "query_starts decreases or is out of range for q")
    is_valid_length = (seq_len <= metadata.max_seq_len) | (row_stop <= row_start)
    tl.device_assert(is_valid_length, "seq_lens is out of range for block_table")
    _check_pages(pages, page_count)
    for block_start in range(start + _PAGE_BLOCK, stop, _PAGE_BLOCK):
        _check_pages(_load_page_block(table_row, block_start, stop, config), page_count)
