"""Attention for sequences with several queries, and zeros for the padding rows of `q`.

The rows of a tile are ordered by query and then by head within one KV head's group, so that the
group shares each load of K and V.

A masked token has probability 0, but 0 * NaN is NaN, so a non-finite value also reaches the rows of
a tile that must not attend to it. Such a tile is retried without the tokens that those rows mask.
"""

import triton
import triton.language as tl

from hotloop.ops.attention.kernel_arguments import METADATA_POINTERS, METADATA_SIZES, PagedCache
from hotloop.ops.attention.metadata import PREFETCH_LANES, clamp_length
from hotloop.ops.attention.online_softmax import (
    compute_attention,
    get_window_start,
    load_head_scales,
)
from hotloop.ops.attention.paged_loads import (
    get_segment_starts,
    load_page_indices,
    load_queries,
    store_output,
)
from hotloop.ops.attention.work_assignment import SEQUENCE_BLOCK, assign_items, find_sequence
from hotloop.ops.overlap import await_inputs, prefetch


@triton.jit
def _load_query_range(query_starts, seq_indices, batch_size, q_row_count, config: tl.constexpr):
    """Return the first row of `q` and the number of rows of each sequence.

    The indices -1 and `batch_size` stand for the padding rows before and after all sequences.
    """
    STRIDE: tl.constexpr = config.query_starts_stride
    row_start = tl.load(
        query_starts + seq_indices * STRIDE,
        (seq_indices >= 0) & (seq_indices <= batch_size),
        other=0,
    )
    row_stop = tl.load(
        query_starts + (seq_indices + 1) * STRIDE, seq_indices < batch_size, other=q_row_count
    )
    row_start = clamp_length(row_start, q_row_count)
    return row_start, tl.maximum(tl.minimum(row_stop, q_row_count).to(tl.int32) - row_start, 0)


@triton.jit
def _find_retry_rows(accumulators, output_scale, config: tl.constexpr):
    """Return which rows may have a non-finite result because of a masked token's value.

    Masked scores never reach `output_scale`, so a row where it is NaN is NaN in any retry.
    """
    checksum = tl.sum(accumulators[0], 1)
    for i in tl.static_range(1, len(config.v_layout.operand_ranges)):
        checksum += tl.sum(accumulators[i], 1)
    return ~(tl.abs(checksum) < float("inf")) & (output_scale == output_scale)


@triton.jit(
    do_not_specialize=[*METADATA_SIZES, "batch_size"],
    do_not_specialize_on_alignment=METADATA_POINTERS,
)
def prefill_attention_kernel(
    out,
    q,
    k_cache,
    v_cache,
    k_scale,
    v_scale,
    softmax_scale,
    q_strides,
    block_table,
    seq_lens,
    query_starts,
    block_table_stride,
    q_row_count,
    max_seq_len,
    page_count,
    batch_size,
    config: tl.constexpr,
    PDL: tl.constexpr,
):
    """The programs of one KV head process the query tiles of all sequences round-robin."""
    BLOCK_M: tl.constexpr = config.block_m
    BLOCK_N: tl.constexpr = config.block_n
    GROUP_SIZE: tl.constexpr = config.group_size
    kv_head = tl.program_id(0)
    program_count = tl.num_programs(1)
    cache = PagedCache(k_cache, v_cache, k_scale, v_scale, page_count)
    if PDL and (kv_head == 0) & (tl.program_id(1) == 0):
        lanes = tl.arange(0, PREFETCH_LANES).to(tl.int64)
        prefetch(query_starts + lanes * config.query_starts_stride, PDL, lanes <= batch_size)
        prefetch(seq_lens + lanes * config.seq_lens_stride, PDL, lanes < batch_size)
        table_rows = block_table + lanes * block_table_stride
        prefetch(table_rows, PDL, (lanes < batch_size) & (max_seq_len > 0))
    await_inputs(PDL)
    qk_scale, v_scale_value = load_head_scales(cache, softmax_scale, kv_head, config)

    item_total = 0
    for block_start in tl.range(-1, batch_size + 1, SEQUENCE_BLOCK, disable_licm=True):
        seq_indices = block_start + tl.arange(0, SEQUENCE_BLOCK)
        _, query_counts = _load_query_range(
            query_starts, seq_indices, batch_size, q_row_count, config
        )
        is_decode = (query_counts == 1) & (seq_indices >= 0) & (seq_indices < batch_size)
        is_skipped = is_decode | (seq_indices > batch_size)
        tile_counts = tl.where(is_skipped, 0, tl.cdiv(query_counts * GROUP_SIZE, BLOCK_M))
        item_stops, item, item_total = assign_items(
            tile_counts, item_total, tl.program_id(1), program_count
        )
        # A retry repeats this loop's body with the same item. A nested loop would let the compiler
        # hoist the tile's addresses, which then spill in the main loop.
        retry_stop = 0
        while item < item_total:
            # A sequence's last tile attends to the most tokens, so it is its first item.
            seq_index, tile_index = find_sequence(item_stops, item)
            seq_index += block_start
            row_start, query_count = _load_query_range(
                query_starts, seq_index, batch_size, q_row_count, config
            )
            seq_len = tl.load(
                seq_lens + seq_index * config.seq_lens_stride,
                (seq_index >= 0) & (seq_index < batch_size),
                other=0,
            )
            context_len = clamp_length(seq_len, max_seq_len) - query_count

            # This iteration computes the sequence's queries in `range(query_start, query_stop)`.
            tile_query_start = tile_index * BLOCK_M // GROUP_SIZE
            query_start = tile_query_start
            query_stop = tl.minimum(tl.cdiv((tile_index + 1) * BLOCK_M, GROUP_SIZE), query_count)
            if retry_stop > 0:
                query_stop = retry_stop
                if config.window is not None:
                    query_start = query_stop - 1
            tile_rows = tile_index * BLOCK_M + tl.arange(0, BLOCK_M)
            query_indices = tile_rows // GROUP_SIZE
            q_heads = kv_head * GROUP_SIZE + tile_rows % GROUP_SIZE
            row_mask = query_indices < query_stop
            q_rows = (row_start + query_indices).to(tl.int64)
            if config.window is not None:
                row_mask &= query_indices >= query_start
            q_pointers = q + q_rows * q_strides[0] + q_heads.to(tl.int64) * q_strides[1]
            queries = load_queries(q_pointers, row_mask, config)

            min_visible_stop = context_len + query_start + 1
            kv_stop = context_len + query_stop
            kv_start = get_window_start(min_visible_stop, config)
            loop_start = kv_start // BLOCK_N * BLOCK_N
            table_row = block_table + seq_index.to(tl.int64) * block_table_stride
            segment_starts = get_segment_starts(loop_start, config)
            pages = load_page_indices(table_row, segment_starts, kv_stop, config)
            accumulators, output_scale, _lse = compute_attention(
                queries,
                cache,
                qk_scale,
                v_scale_value,
                kv_head,
                table_row,
                pages,
                kv_start=kv_start,
                kv_stop=kv_stop,
                loop_start=loop_start,
                loop_step=BLOCK_N,
                min_visible_stop=min_visible_stop,
                visible_stops=context_len + query_indices + 1,
                config=config,
            )
            out_rows = q_rows * (config.kv_head_count * GROUP_SIZE) + q_heads
            out_pointers = out + out_rows * config.value_size
            store_output(out_pointers, row_mask, accumulators, output_scale, config)

            needs_retry = row_mask & _find_retry_rows(accumulators, output_scale, config)
            affected_stop = tl.max(tl.where(needs_retry, query_indices + 1, 0))
            if config.window is None:
                # The last query attends to every loaded token, so its result is final.
                retry_stop = tl.minimum(affected_stop, query_stop - 1)
            else:
                # No two queries have the same window, so each is retried alone, in reverse order.
                retry_stop = tl.where(query_stop - query_start > 1, affected_stop, query_start)
            if retry_stop <= tile_query_start:
                retry_stop = 0
                item += program_count
