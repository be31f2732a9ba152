"""Round-robin assignment of work items to programs, when only the device knows the item counts."""

import triton
import triton.language as tl

SEQUENCE_BLOCK = tl.constexpr(256)  # sequences whose items are counted in one iteration


@triton.jit
def assign_items(item_counts, previous_total, program_index, program_count):
    """Number the items of a block of sequences, starting at `previous_total`.

    Return the end of each sequence's items, the first item of `program_index`, and the new total.
    """
    item_stops = previous_total + tl.cumsum(item_counts)
    offset = (program_index + program_count - previous_total % program_count) % program_count
    return item_stops, previous_total + offset, tl.max(item_stops)


@triton.jit
def find_sequence(item_stops, item):
    """Return the index in the block of `item`'s sequence, and `item`'s index from its end."""
    item_stop = tl.min(tl.where(item_stops > item, item_stops, 0x7FFFFFFF))
    return tl.sum((item_stops <= item).to(tl.int32)), item_stop - 1 - item
