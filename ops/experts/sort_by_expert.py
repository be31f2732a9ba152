"""Sorting token-expert assignments into blocks by expert, on the device and without atomics.

An assignment id is an index into the flattened `ids`. A block holds `BLOCK_M` assignment ids of one
expert in ascending order, padded with -1. Assignments without an expert form blocks too, whose
outputs are zeros.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from hotloop.ops.launch import DEVICE_ASSERT_OPTIONS, Launch
from hotloop.ops.overlap import await_inputs


@triton.jit
def load_expert_ids(ids, assignment_ids, assignment_count, expert_count):
    """Return each assignment's expert, and whether its entry of `ids` is below `expert_count`.

    The expert is -1 for an entry that names none, and `expert_count` past `assignment_count`.
    """
    entries = tl.load(ids + assignment_ids, assignment_ids < assignment_count, -1)
    experts = tl.where((entries >= 0) & (entries < expert_count), entries, -1).to(tl.int32)
    experts = tl.where(assignment_ids < assignment_count, experts, expert_count)
    return experts, entries < expert_count


@triton.jit
def count_assignments(expert, ids, assignment_count, expert_count, SCAN_SIZE: tl.constexpr):
    """Count `expert` in the first `SCAN_SIZE` ids. Return the inclusive prefix sum and the sum."""
    experts, in_range = load_expert_ids(
        ids, tl.arange(0, SCAN_SIZE), assignment_count, expert_count
    )
    tl.device_assert(in_range, "expert id out of range")
    matches = (experts == expert).to(tl.int32)
    return tl.cumsum(matches), tl.sum(matches)


@triton.jit
def find_assignment_ids(first_rank, prefix_counts, match_count, BLOCK_M: tl.constexpr):
    """Return the block from an expert's `first_rank`-th assignment, given `count_assignments`."""
    # The id of the assignment of rank r is the number of prefix counts that are at most r.
    bins = tl.minimum(tl.maximum(prefix_counts - first_rank, 0), BLOCK_M)
    assignment_ids = tl.cumsum(tl.histogram(bins, BLOCK_M, bins < BLOCK_M))
    return tl.where(first_rank + tl.arange(0, BLOCK_M) < match_count, assignment_ids, -1)


@triton.jit(do_not_specialize=["assignment_count"])
def _sort_by_expert_kernel(
    sorted_assignment_ids,
    ids,
    assignment_count,
    expert_count,
    BLOCK_M: tl.constexpr,
    SCAN_SIZE: tl.constexpr,
    PDL: tl.constexpr,
):
    """Each program stores the blocks of one expert. Program 0 takes expert -1."""
    expert = tl.program_id(0) - 1
    offsets = tl.arange(0, SCAN_SIZE)
    await_inputs(PDL)
    preceding_counts = tl.zeros((SCAN_SIZE,), tl.int32)
    for start in range(0, assignment_count, SCAN_SIZE):
        experts, in_range = load_expert_ids(ids, start + offsets, assignment_count, expert_count)
        tl.device_assert(in_range, "expert id out of range")
        preceding_counts += (experts < expert).to(tl.int32)
    preceding_count = tl.sum(preceding_counts)
    # With one extra block per expert, the offset does not depend on how other experts are padded.
    output_start = (preceding_count // BLOCK_M + expert + 1) * BLOCK_M
    match_count = 0
    for start in range(0, assignment_count, SCAN_SIZE):
        experts = load_expert_ids(ids, start + offsets, assignment_count, expert_count)[0]
        matches = (experts == expert).to(tl.int32)
        pointers = sorted_assignment_ids + output_start + match_count + tl.cumsum(matches) - 1
        tl.store(pointers, start + offsets, matches > 0)
        match_count += tl.sum(matches)
    padding_offsets = output_start + match_count + tl.arange(0, 2 * BLOCK_M)
    padding_pointers = sorted_assignment_ids + padding_offsets
    output_end = ((preceding_count + match_count) // BLOCK_M + expert + 2) * BLOCK_M
    tl.store(padding_pointers, -1, padding_offsets < output_end)


def create_sort_launch(ids: Tensor, expert_count: int, block_m: int) -> tuple[Tensor, Launch]:
    """Return the workspace `sorted_assignment_ids` [blocks, block_m] and the launch to fill it."""
    assignment_count = ids.numel()
    block_count = assignment_count // block_m + expert_count + 1
    sorted_assignment_ids = ids.new_empty(block_count, block_m, dtype=torch.int32)
    return sorted_assignment_ids, Launch(
        _sort_by_expert_kernel,
        (expert_count + 1,),
        sorted_assignment_ids=sorted_assignment_ids,
        ids=ids,
        assignment_count=assignment_count,
        expert_count=expert_count,
        BLOCK_M=block_m,
        SCAN_SIZE=4096,
        num_warps=16,
        **DEVICE_ASSERT_OPTIONS,
    )
