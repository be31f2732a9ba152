"""The main loop of the attention kernels: an online softmax over the tiles of a paged sequence.

A head is a tuple of tiles, one for each of `CacheLayout.operand_ranges`. Scores are in base 2.
"""

import triton
import triton.language as tl

from hotloop.ops.attention.paged_loads import (
    get_segment_starts,
    get_token_offsets,
    load_cache_tile,
    load_page_indices,
)
from hotloop.ops.kv_cache.addressing import load_scale

_LOG2_E = tl.constexpr(1.4426950408889634)
_MIN_SCALE = tl.constexpr(2.0**-100)  # positive, so that a masked score of -inf stays -inf
INITIAL_ROW_MAX = tl.constexpr(-3e38)  # finite, so that a fully masked tile gives no NaN


@triton.jit
def get_window_start(visible_stop, config: tl.constexpr):
    """Return the first token that the query at position `visible_stop - 1` attends to."""
    if config.window is None:
        window_start = 0 * visible_stop
    else:
        window_start = tl.maximum(visible_stop - config.window, 0)
    return window_start


@triton.jit
def _convert_queries(q, config: tl.constexpr):
    """Return the queries in the operand dtype, and the scale that each row was divided by."""
    NEEDS_SCALING: tl.constexpr = (
        config.k_layout.operand_dtype == tl.float16 and q[0].dtype != tl.float16
    )
    q_scale = tl.full(
        [tl.constexpr(config.block_m)], _MIN_SCALE if NEEDS_SCALING else 1.0, tl.float32
    )
    if NEEDS_SCALING:
        # A row's maximum, rounded down to a power of two, brings it into the range of fp16.
        for i in tl.static_range(len(config.k_layout.operand_ranges)):
            q_scale = tl.maximum(q_scale, tl.max(tl.abs(q[i].to(tl.float32)), 1))
        q_scale = (q_scale.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True)
    operands = ()
    for i in tl.static_range(len(config.k_layout.operand_ranges)):
        tile = q[i].to(tl.float32) * (1 / q_scale[:, None]) if NEEDS_SCALING else q[i]
        operands += (tile.to(config.k_layout.operand_dtype),)
    return operands, q_scale


@triton.jit
def load_head_scales(cache, softmax_scale, kv_head, config: tl.constexpr):
    """Return the scale of one KV head's scores, in base 2, and the scale of its values."""
    qk_scale = softmax_scale * _LOG2_E
    qk_scale *= load_scale(cache.k_scale, config.k_layout.scale_stride, kv_head, True)
    return qk_scale, load_scale(cache.v_scale, config.v_layout.scale_stride, kv_head, True)


@triton.jit
def compute_attention(
    q,
    cache,
    qk_scale,
    v_scale,
    kv_head,
    table_row,
    pages,
    kv_start,
    kv_stop,
    loop_start,
    loop_step,
    min_visible_stop,
    visible_stops,
    config: tl.constexpr,
):
    """Attend with each row of `q` to the tokens before its entry of `visible_stops`.

    The loop visits the tiles at `range(loop_start, kv_stop, loop_step)`, and loads their tokens in
    `range(kv_start, kv_stop)`. `pages` are those of the first tile. Return the accumulators, the
    scale of each row that turns them into the output, and each row's log-sum-exp.
    """
    K_LAYOUT: tl.constexpr = config.k_layout
    V_LAYOUT: tl.constexpr = config.v_layout
    BLOCK_M: tl.constexpr = config.block_m
    BLOCK_N: tl.constexpr = config.block_n
    k_cache = cache.k + kv_head.to(tl.int64) * K_LAYOUT.strides[2]
    v_cache = cache.v + kv_head.to(tl.int64) * V_LAYOUT.strides[2]
    q, q_scale = _convert_queries(q, config)
    # The sign of `qk_scale` is applied with the mask, so that the maximum commutes with this.
    row_scale = tl.maximum(
        tl.abs(qk_scale) * q_scale, _MIN_SCALE, propagate_nan=tl.PropagateNan.ALL
    )
    last_page = (cache.page_count - 1).to(tl.uint32)

    row_max = tl.full([BLOCK_M], INITIAL_ROW_MAX, tl.float32)
    # In decode the warps share a row, so the sum across them waits until after the loop.
    row_sum = tl.zeros([BLOCK_M, BLOCK_N] if config.is_decode else [BLOCK_M], tl.float32)
    accumulators = ()
    for i in tl.static_range(len(config.v_layout.operand_ranges)):
        accumulators += (
            tl.full([BLOCK_M, tl.constexpr(V_LAYOUT.operand_ranges[i].block_size)], 0, tl.float32),
        )
    for tile_start in range(loop_start, kv_stop, loop_step):
        tile_pages = tl.minimum(pages, last_page)  # `check_sequence` reports an invalid page
        # Loading the next tile's pages here leaves all pipeline stages to the keys and values.
        next_segments = get_segment_starts(tile_start + loop_step, config)
        pages = load_page_indices(table_row, next_segments, kv_stop, config)
        k = load_cache_tile(k_cache, tile_pages, tile_start, kv_start, kv_stop, K_LAYOUT, config)
        if config.is_latent:
            v = k
        else:
            v = load_cache_tile(
                v_cache, tile_pages, tile_start, kv_start, kv_stop, V_LAYOUT, config
            )

        scores = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
        for i in tl.static_range(len(config.k_layout.operand_ranges) - 1, -1, -1):
            scores = tl.dot(q[i], k[i].T, scores, input_precision="ieee")
        if config.is_decode or (
            (tile_start < get_window_start(kv_stop, config))
            | (tile_start + BLOCK_N > min_visible_stop)
            | (qk_scale < 0)
        ):
            segment_offsets, inner_offsets = get_token_offsets(config)
            token_offsets = (segment_offsets + inner_offsets)[None, :]
            stop_offsets = (visible_stops - tile_start)[:, None]
            is_visible = token_offsets < stop_offsets
            if config.window is not None:
                is_visible &= token_offsets >= stop_offsets - config.window
            scores = tl.where(is_visible, scores * tl.where(qk_scale < 0, -1.0, 1.0), float("-inf"))

        new_row_max = tl.maximum(row_max, tl.max(scores, 1) * row_scale)
        probs = tl.exp2(scores * row_scale[:, None] - new_row_max[:, None])
        rescale = tl.exp2(row_max - new_row_max)
        row_max = new_row_max
        if config.is_decode:
            row_sum = row_sum * rescale[:, None] + probs
        else:
            row_sum = row_sum * rescale + tl.sum(probs, 1)
        probs = probs.to(V_LAYOUT.operand_dtype)
        previous = accumulators
        accumulators = ()
        for i in tl.static_range(len(config.v_layout.operand_ranges)):
            accumulators += (
                tl.dot(probs, v[i], previous[i] * rescale[:, None], input_precision="ieee"),
            )
    if config.is_decode:
        row_sum = tl.sum(row_sum, 1)
    # A row with no visible token gives zeros. One whose scores are all -inf gives 0 / 0.
    output_scale = v_scale / tl.where(visible_stops > 0, row_sum, 1.0)
    return accumulators, output_scale, row_max + tl.log2(row_sum)
