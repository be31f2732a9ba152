"""The pipelined K loop of the dense and the grouped GEMM, for every weight format."""

import triton
import triton.language as tl

from hotloop.ops.gemm.weight_layout import get_channels, get_weight_rows
from hotloop.ops.overlap import prefetch_bytes


@triton.jit
def prefetch_weight_tile(
    weights,
    tile_n,
    k_start,
    mask,
    layout: tl.constexpr,
    config: tl.constexpr,
    FORMAT: tl.constexpr,
    PDL: tl.constexpr,
):
    """Prefetch `config.prefetch_k` weights from `k_start` of each row, with one thread per row."""
    ELEMENT_SIZE: tl.constexpr = weights[0].dtype.element_ty.primitive_bitwidth // 8
    threads = tl.arange(0, 32 * config.num_warps)
    # A warp issues its requests serially, so consecutive rows go to different warps.
    offsets = threads % 32 * config.num_warps + threads // 32
    rows = get_weight_rows(weights, get_channels(tile_n, offsets, layout), layout)
    pointers = rows + k_start // FORMAT.pack_factor
    element_count = tl.minimum(layout.k - k_start, config.prefetch_k) // FORMAT.pack_factor
    prefetch_bytes(pointers, ELEMENT_SIZE * element_count, PDL, mask & (offsets < layout.block_n))


@triton.jit
def accumulate_tile(
    x_rows,
    row_mask,
    weight_rows,
    weight_scales,
    channels,
    k_start,
    layout: tl.constexpr,
    config: tl.constexpr,
    FORMAT: tl.constexpr,
):
    """Return the dot products of `x_rows` and `weight_rows` over one segment of K.

    The segment has `config.k_per_split` elements from `k_start`, which are summed in ascending
    steps of `config.block_k`. The result [rows, channels] is int32 for an int8 input, else fp32.
    """
    BLOCK_M: tl.constexpr = config.block_m
    BLOCK_N: tl.constexpr = layout.padded_block_n
    BLOCK_K: tl.constexpr = config.block_k
    K_PER_SPLIT: tl.constexpr = config.k_per_split
    PACK_FACTOR: tl.constexpr = FORMAT.pack_factor
    DTYPE: tl.constexpr = tl.int32 if FORMAT.quantizes_input else tl.float32
    # Hopper's WGMMA needs 64 rows in its first operand, which at small M only the weight has.
    SWAP_OPERANDS: tl.constexpr = BLOCK_M < 64 and BLOCK_N >= 64
    EVEN_K: tl.constexpr = layout.k % K_PER_SPLIT == 0 and K_PER_SPLIT % BLOCK_K == 0
    channel_mask = (tl.arange(0, BLOCK_N)[:, None] < layout.block_n) | (layout.block_n == BLOCK_N)
    accumulator = tl.zeros((BLOCK_N, BLOCK_M) if SWAP_OPERANDS else (BLOCK_M, BLOCK_N), DTYPE)
    for k_offset in range(0, K_PER_SPLIT, BLOCK_K):
        k = k_start + k_offset
        x_columns = k + tl.arange(0, BLOCK_K)[None, :]
        x_mask = (x_columns < layout.k) | EVEN_K
        w_columns = k // PACK_FACTOR + tl.arange(0, BLOCK_K // PACK_FACTOR)[None, :]
        w_mask = (w_columns < layout.stored_k) | EVEN_K
        stored = tl.load(weight_rows[:, None] + w_columns, w_mask & channel_mask, 0.0)
        x = tl.load(x_rows[:, None] + x_columns, x_mask & row_mask[:, None], 0.0)
        w = FORMAT.decode(stored, weight_scales, channels[:, None], k, layout, x.dtype)
        if SWAP_OPERANDS:
            accumulator = tl.dot(w, x.T, accumulator, input_precision="ieee", out_dtype=DTYPE)
        else:
            accumulator = tl.dot(x, w.T, accumulator, input_precision="ieee", out_dtype=DTYPE)
    return accumulator.T if SWAP_OPERANDS else accumulator
