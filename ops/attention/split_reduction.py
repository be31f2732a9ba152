"""The reduction of split-KV decode, which also checks the metadata of the whole batch.

The checks are here because an assertion is a function call, which would stall the tensor cores in
the other attention kernels.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents

from hotloop.ops.attention.decode import compute_split_count
from hotloop.ops.attention.kernel_arguments import (
    METADATA_POINTERS,
    METADATA_SIZES,
    SPLIT_LIMITS,
    BatchMetadata,
    SplitWorkspace,
)
from hotloop.ops.attention.metadata import (
    check_sequence,
    clamp_length,
    has_one_query,
    load_sequence,
)
from hotloop.ops.attention.online_softmax import INITIAL_ROW_MAX
from hotloop.ops.overlap import await_inputs


@triton.jit
def _count_partials(metadata, workspace, seq_len, row_start, row_stop, config: tl.constexpr):
    """Return the number of partial outputs to merge, or 0 if the sequence was not split."""
    split_count = compute_split_count(
        clamp_length(seq_len, metadata.max_seq_len), workspace, config
    )
    is_decode = has_one_query(metadata, row_start, row_stop, config)
    return tl.where(is_decode & (split_count > 1), split_count, 0)


@triton.jit
def _merge_partials(
    out_pointers, lse_pointers, split_count, mask, config: tl.constexpr, BLOCK_SPLITS: tl.constexpr
):
    """Return the mean of `split_count` partial outputs, weighted by the softmax of their LSEs.

    The splits are unrolled, so no reduction crosses threads. A layout conversion can still add
    barriers, so `split_count` must be equal in all warps.
    """
    Q_HEAD_COUNT: tl.constexpr = config.kv_head_count * config.group_size
    max_lse = tl.full(mask.shape, INITIAL_ROW_MAX, tl.float32)
    weight_sum = tl.full(mask.shape, 0, tl.float32)
    accumulator = tl.full(mask.shape, 0, tl.float32)
    for remaining_count in range(split_count, 0, -BLOCK_SPLITS):
        previous_max = max_lse
        partials = ()
        lses = ()
        for i in tl.static_range(BLOCK_SPLITS):
            is_valid = mask & (i < remaining_count)
            partials += (
                tl.load(out_pointers + i * Q_HEAD_COUNT * config.value_size, is_valid, other=0.0),
            )
            lses += (tl.load(lse_pointers + i * Q_HEAD_COUNT, is_valid, other=float("-inf")),)
        for i in tl.static_range(BLOCK_SPLITS):
            max_lse = tl.maximum(max_lse, lses[i])
        rescale = tl.exp2(previous_max - max_lse)
        weight_sum *= rescale
        accumulator *= rescale
        for i in tl.static_range(BLOCK_SPLITS):
            weight = tl.exp2(lses[i] - max_lse)
            weight_sum += weight
            accumulator += weight * partials[i]
        out_pointers += BLOCK_SPLITS * Q_HEAD_COUNT * config.value_size
        lse_pointers += BLOCK_SPLITS * Q_HEAD_COUNT
    return accumulator / weight_sum


@triton.jit(
    do_not_specialize=[*METADATA_SIZES, *SPLIT_LIMITS],
    do_not_specialize_on_alignment=METADATA_POINTERS,
)
def reduce_splits_kernel(
    out,
    block_table,
    seq_lens,
    query_starts,
    block_table_stride,
    q_row_count,
    max_seq_len,
    page_count,
    partial_out,
    partial_lse,
    min_splits,
    max_splits,
    config: tl.constexpr,
    BLOCK_SPLITS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
    PDL: tl.constexpr,
):
    """A sequence's first program checks it. Each other merges `BLOCK_COLUMNS` output columns."""
    Q_HEAD_COUNT: tl.constexpr = config.kv_head_count * config.group_size
    ROW_SIZE: tl.constexpr = Q_HEAD_COUNT * config.value_size
    if PDL:
        gdc_launch_dependents()  # the next kernel can prefetch while the splits are computed
    metadata = BatchMetadata(
        block_table, seq_lens, query_starts, block_table_stride, q_row_count, max_seq_len
    )
    workspace = SplitWorkspace(partial_out, partial_lse, min_splits, max_splits)
    seq_index = tl.program_id(0).to(tl.int64)
    column_block = tl.program_id(1) - 1
    if column_block < 0:
        check_sequence(metadata, seq_index, page_count, config, PDL)
    else:
        columns = column_block * BLOCK_COLUMNS + tl.arange(0, BLOCK_COLUMNS)
        if ROW_SIZE % BLOCK_COLUMNS == 0:
            mask = tl.full([BLOCK_COLUMNS], True, tl.int1)
        else:
            mask = columns < ROW_SIZE
        sequence_out = partial_out + seq_index * max_splits * ROW_SIZE
        sequence_lse = partial_lse + seq_index * max_splits * Q_HEAD_COUNT
        out_pointers = sequence_out + columns
        lse_pointers = sequence_lse + columns // config.value_size

        # This metadata is speculative. It lets the partial outputs load concurrently with the
        # reload that verifies it after the wait. If it was stale, the loop runs a second time.
        # All warps load the same values, as the merge's barriers require: this kernel starts only
        # after the prefill or decode kernel has completed its own PDL wait.
        seq_len, row, row_stop = load_sequence(metadata, seq_index, config)
        partial_count = _count_partials(metadata, workspace, seq_len, row, row_stop, config)
        is_pending = True
        while is_pending:
            await_inputs(PDL)
            new_seq_len, new_row, row_stop = load_sequence(metadata, seq_index, config)
            # The branches verify differently, or the compiler would hoist their common
            # instructions, and with them the stall on the reload, above the merge's loads.
            if partial_count > 0:
                result = _merge_partials(
                    out_pointers, lse_pointers, partial_count, mask, config, BLOCK_SPLITS
                )
                is_pending = (new_seq_len != seq_len) | (new_row != row) | (row_stop != row + 1)
                tl.store(out + row * ROW_SIZE + columns, result, mask & ~is_pending)
            else:
                is_pending = (
                    _count_partials(metadata, workspace, new_seq_len, new_row, row_stop, config) > 0
                )
            seq_len = new_seq_len
            row = new_row
            if is_pending:
                partial_count = _count_partials(metadata, workspace, seq_len, row, row_stop, config)
