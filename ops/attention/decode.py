"""Split-KV attention (Flash-Decoding) for sequences with one query.

The grid depends only on shapes. It has a program for each of the `min_splits` splits of every
sequence, then overflow programs, which process the further splits of long sequences round-robin.
Split `i` of `n` takes every `n`th tile from the `i`th, so its first pages can be loaded together
with the sequence's length. A sequence with one split is written directly to the output.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents

from hotloop.ops.attention.kernel_arguments import (
    METADATA_POINTERS,
    METADATA_SIZES,
    SPLIT_LIMITS,
    BatchMetadata,
    PagedCache,
    SplitWorkspace,
)
from hotloop.ops.attention.metadata import (
    PREFETCH_LANES,
    clamp_length,
    has_one_query,
    load_sequence,
)
from hotloop.ops.attention.online_softmax import (
    compute_attention,
    get_window_start,
    load_head_scales,
)
from hotloop.ops.attention.paged_loads import (
    get_segment_starts,
    load_page_indices,
    load_queries,
    prefetch_tokens,
    store_output,
)
from hotloop.ops.attention.work_assignment import SEQUENCE_BLOCK, assign_items, find_sequence
from hotloop.ops.overlap import await_inputs

# A longer sequence gets a split per `TOKENS_PER_SPLIT`, even in a batch that occupies every SM.
_LONG_SEQUENCE_TOKENS = tl.constexpr(1024)
TOKENS_PER_SPLIT = tl.constexpr(512)


@triton.jit
def compute_split_count(seq_len, workspace, config: tl.constexpr):
    """Return the number of splits. `seq_len == 0` gets one, which stores zeros."""
    BLOCK_N: tl.constexpr = config.block_n
    tile_count = tl.cdiv(seq_len, BLOCK_N) - get_window_start(seq_len, config) // BLOCK_N
    is_long = tile_count > _LONG_SEQUENCE_TOKENS // BLOCK_N
    split_count = tl.where(is_long, tl.cdiv(tile_count, TOKENS_PER_SPLIT // BLOCK_N), 1)
    split_count = tl.minimum(tl.maximum(split_count, workspace.min_splits), workspace.max_splits)
    return tl.maximum(tl.minimum(split_count, tile_count), 1)


@triton.jit
def _load_decode_sequence(metadata, seq_index, config: tl.constexpr):
    """Return a sequence's row of `q`, its clamped length, and whether it has exactly one query."""
    seq_len, row_start, row_stop = load_sequence(metadata, seq_index, config)
    seq_len = clamp_length(seq_len, metadata.max_seq_len)
    return row_start, seq_len, has_one_query(metadata, row_start, row_stop, config)


@triton.jit
def _get_split_start(split_index, seq_len, config: tl.constexpr):
    return (get_window_start(seq_len, config) // config.block_n + split_index) * config.block_n


@triton.jit
def _prefetch_first_tile(cache, metadata, seq_index, kv_head, split_index, config: tl.constexpr):
    """Prefetch a split's first tile before the PDL wait. Stale metadata only wastes a prefetch."""
    K_LAYOUT: tl.constexpr = config.k_layout
    V_LAYOUT: tl.constexpr = config.v_layout
    _, seq_len, is_decode = _load_decode_sequence(metadata, seq_index, config)
    table_row = metadata.block_table + seq_index * metadata.block_table_stride
    if is_decode:
        lanes = tl.arange(0, PREFETCH_LANES)
        tokens = _get_split_start(split_index, seq_len, config) + lanes
        pages = load_page_indices(
            table_row, tokens, metadata.max_seq_len, config, IS_SPECULATIVE=True
        )
        mask = (lanes < config.block_n) & (tokens < seq_len)
        mask &= pages < cache.page_count.to(tl.uint32)
        prefetch_tokens(cache.k, kv_head, pages, tokens, mask, K_LAYOUT, config)
        if not config.is_latent:
            prefetch_tokens(cache.v, kv_head, pages, tokens, mask, V_LAYOUT, config)


@triton.jit
def _compute_split(
    out,
    q,
    q_strides,
    softmax_scale,
    cache,
    metadata,
    workspace,
    seq_index,
    head_block,
    split_index,
    config: tl.constexpr,
):
    """Compute one split for `head_block`, a tile of query heads within one KV head's group."""
    BLOCK_M: tl.constexpr = config.block_m
    BLOCKS_PER_GROUP: tl.constexpr = triton.cdiv(config.group_size, BLOCK_M)
    Q_HEAD_COUNT: tl.constexpr = config.kv_head_count * config.group_size
    kv_head = head_block // BLOCKS_PER_GROUP
    heads_in_group = head_block % BLOCKS_PER_GROUP * BLOCK_M + tl.arange(0, BLOCK_M)
    q_heads = kv_head * config.group_size + heads_in_group
    head_mask = heads_in_group < config.group_size
    table_row = metadata.block_table + seq_index * metadata.block_table_stride
    q_row, seq_len, is_decode = _load_decode_sequence(metadata, seq_index, config)
    split_start = _get_split_start(split_index, seq_len, config)
    segment_starts = get_segment_starts(split_start, config)
    pages = load_page_indices(table_row, segment_starts, metadata.max_seq_len, config)
    q += q_row * q_strides[0] + q_heads.to(tl.int64) * q_strides[1]
    queries = load_queries(q, head_mask & is_decode, config)
    qk_scale, v_scale = load_head_scales(cache, softmax_scale, kv_head, config)
    split_count = compute_split_count(seq_len, workspace, config)
    if is_decode & (split_index < split_count):
        accumulators, output_scale, lse = compute_attention(
            queries,
            cache,
            qk_scale,
            v_scale,
            kv_head,
            table_row,
            pages,
            kv_start=get_window_start(seq_len, config),
            kv_stop=seq_len,
            loop_start=split_start,
            loop_step=split_count * config.block_n,
            min_visible_stop=seq_len,
            visible_stops=tl.full([BLOCK_M], seq_len, tl.int32),
            config=config,
        )
        if split_count == 1:
            out_rows = out + (q_row * Q_HEAD_COUNT + q_heads) * config.value_size
            store_output(out_rows, head_mask, accumulators, output_scale, config)
        else:
            indices = (seq_index * workspace.max_splits + split_index) * Q_HEAD_COUNT + q_heads
            partial_rows = workspace.partial_out + indices * config.value_size
            store_output(partial_rows, head_mask, accumulators, output_scale, config)
            tl.store(workspace.partial_lse + indices, lse, head_mask)


@triton.jit(
    do_not_specialize=[*METADATA_SIZES, *SPLIT_LIMITS, "batch_size", "first_wave_size"],
    do_not_specialize_on_alignment=METADATA_POINTERS,
)
def decode_attention_kernel(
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
    partial_out,
    partial_lse,
    min_splits,
    max_splits,
    batch_size,
    first_wave_size,
    config: tl.constexpr,
    PDL: tl.constexpr,
):
    """The first `first_wave_size` programs can start while the previous kernel runs."""
    BLOCKS_PER_GROUP: tl.constexpr = triton.cdiv(config.group_size, config.block_m)
    HEAD_BLOCK_COUNT: tl.constexpr = config.kv_head_count * BLOCKS_PER_GROUP
    head_block = tl.program_id(0) % HEAD_BLOCK_COUNT
    work_index = tl.program_id(0) // HEAD_BLOCK_COUNT
    seq_index = (work_index % batch_size).to(tl.int64)
    split_index = work_index // batch_size
    cache = PagedCache(k_cache, v_cache, k_scale, v_scale, page_count)
    metadata = BatchMetadata(
        block_table, seq_lens, query_starts, block_table_stride, q_row_count, max_seq_len
    )
    workspace = SplitWorkspace(partial_out, partial_lse, min_splits, max_splits)

    if PDL:
        if query_starts is not None:
            gdc_launch_dependents()  # the reduction's launch then overlaps the prefill kernel
        if (split_index < min_splits) & (tl.program_id(0) < first_wave_size):
            kv_head = head_block // BLOCKS_PER_GROUP
            _prefetch_first_tile(cache, metadata, seq_index, kv_head, split_index, config)
        await_inputs(PDL)
    if split_index < min_splits:
        _compute_split(
            out,
            q,
            q_strides,
            softmax_scale,
            cache,
            metadata,
            workspace,
            seq_index,
            head_block,
            split_index,
            config,
        )
    else:
        overflow_index = work_index - batch_size * min_splits
        overflow_count = tl.num_programs(0) // HEAD_BLOCK_COUNT - batch_size * min_splits
        item_total = 0
        for block_start in tl.range(0, batch_size, SEQUENCE_BLOCK, disable_licm=True):
            seq_indices = block_start + tl.arange(0, SEQUENCE_BLOCK)
            clamped_indices = tl.minimum(seq_indices, batch_size - 1).to(tl.int64)
            _, lengths, is_decode = _load_decode_sequence(metadata, clamped_indices, config)
            item_counts = compute_split_count(lengths, workspace, config) - min_splits
            item_counts = tl.maximum(item_counts, 0)
            item_counts = tl.where((seq_indices < batch_size) & is_decode, item_counts, 0)
            item_stops, first_item, item_total = assign_items(
                item_counts, item_total, overflow_index, overflow_count
            )
            for item in tl.range(first_item, item_total, overflow_count, disable_licm=True):
                index_in_block, overflow_split = find_sequence(item_stops, item)
                _compute_split(
                    out,
                    q,
                    q_strides,
                    softmax_scale,
                    cache,
                    metadata,
                    workspace,
                    seq_index=(block_start + index_in_block).to(tl.int64),
                    head_block=head_block,
                    split_index=min_splits + overflow_split,
                    config=config,
                )
