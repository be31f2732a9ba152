"""The skinny GEMM for a weight that fits in the GPU's registers.

Such a GEMM is latency-bound. A program therefore loads all of its weights while earlier kernels
still run, so that only the load of `x` remains after the PDL wait.

The warps split K: at each step, a warp takes one span of `_SPAN` elements from every row. Both
operands are loaded straight into the registers that the tensor cores read, 16 bytes per thread.
That permutes the elements of a span, but equally in both operands, so the dot product is unchanged.
"""

import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from hotloop.ops.gemm.arguments import FusedLinearArgs
from hotloop.ops.gemm.config import GemmConfig
from hotloop.ops.gemm.epilogue import (
    apply_epilogue,
    apply_scales_and_bias,
    load_bias,
    load_channel_scales,
    load_residual,
)
from hotloop.ops.gemm.weight_layout import get_channels, get_weight_rows
from hotloop.ops.launch import Launch
from hotloop.ops.layers.norm import apply_rms_norm, compute_squares
from hotloop.ops.overlap import await_inputs, prefetch

_SPAN = tl.constexpr(32)


@triton.jit
def _get_span_rows(ROW_COUNT: tl.constexpr, WARPS: tl.constexpr):
    """Return the row of each span of a step. Triton assigns 8 consecutive spans to a warp."""
    spans = tl.arange(0, ROW_COUNT * WARPS)[:, None]
    return spans // (8 * WARPS) * 8 + spans % 8


@triton.jit
def _get_span_offsets(SPAN_COUNT: tl.constexpr, WARPS: tl.constexpr, SPAN: tl.constexpr):
    """Return the offset along K of each span in the first step."""
    return tl.arange(0, SPAN_COUNT)[:, None] // 8 % WARPS * SPAN


@triton.jit
def _load_steps(
    rows, mask, K: tl.constexpr, WARPS: tl.constexpr, SPAN: tl.constexpr, VOLATILE: tl.constexpr
):
    """Load `K` elements at `rows` [spans, 1], as a tuple with a tile [spans, SPAN] per step."""
    columns = _get_span_offsets(rows.shape[0], WARPS, SPAN) + tl.arange(0, SPAN)[None, :]
    pointers = rows + columns
    tiles = ()
    for k in tl.static_range(0, K, WARPS * SPAN):
        step_mask = mask & ((columns < K - k) | (k + WARPS * SPAN <= K))
        tiles += (tl.load(pointers + k, step_mask, 0.0, volatile=VOLATILE),)
    return tiles


@triton.jit
def _view_as_operand(tile, WARPS: tl.constexpr):
    """View `tile` [spans, _SPAN] as [warp, row, k]. No element moves to another thread."""
    ROW_COUNT: tl.constexpr = tile.shape[0] // WARPS
    tile = tile.reshape(ROW_COUNT // 8, WARPS, 8, 4, 4, 2).permute(1, 0, 2, 4, 3, 5)
    return tile.reshape(WARPS, ROW_COUNT, _SPAN)


@triton.jit
def _load_operands(rows, K: tl.constexpr, WARPS: tl.constexpr, VOLATILE: tl.constexpr):
    tiles = _load_steps(rows, True, K, WARPS, _SPAN, VOLATILE)
    operands = ()
    for step in tl.static_range(len(tiles)):
        operands += (_view_as_operand(tiles[step], WARPS),)
    return operands


@triton.jit
def _reduce_across_warps(sums):
    """Sum the last axis. Unlike `tl.sum`, pairwise sums take one pass through shared memory."""
    if sums.shape[2] == 1:
        return sums.reshape(sums.shape[0], sums.shape[1])
    else:
        even, odd = sums.reshape(sums.shape[0], sums.shape[1], sums.shape[2] // 2, 2).split()
        return _reduce_across_warps(even + odd)


@triton.jit(do_not_specialize=["M"])
def _register_resident_gemm_kernel(
    out,
    x,
    x_stride,
    M,
    weights,
    weight_scales,
    norm_weight,
    eps,
    biases,
    residual,
    residual_stride,
    layout: tl.constexpr,
    config: tl.constexpr,
    FORMAT: tl.constexpr,
    SETTLED: tl.constexpr,
    PDL: tl.constexpr,
):
    BLOCK_M: tl.constexpr = config.block_m
    BLOCK_N: tl.constexpr = layout.padded_block_n
    WARPS: tl.constexpr = config.num_warps
    K: tl.constexpr = layout.k
    STORED_K: tl.constexpr = layout.stored_k
    STORED_SPAN: tl.constexpr = _SPAN // FORMAT.pack_factor
    tile_n = tl.program_id(0)
    first_row = tl.program_id(1).to(tl.int64) * BLOCK_M
    span_rows = _get_span_rows(BLOCK_N, WARPS)
    span_channels = get_channels(tile_n, span_rows, layout)
    weight_rows = get_weight_rows(weights, span_channels, layout)
    span_mask = span_rows < layout.block_n
    x_rows = x + tl.minimum(first_row + _get_span_rows(BLOCK_M, WARPS), M - 1) * x_stride
    if not SETTLED:
        for k in tl.static_range(0, STORED_K, WARPS * STORED_SPAN):
            columns = k + _get_span_offsets(BLOCK_N * WARPS, WARPS, STORED_SPAN)
            prefetch(
                weight_rows + columns, PDL, span_mask & (columns < STORED_K) & (first_row == 0)
            )
        await_inputs(PDL)
    elif PDL:
        gdc_launch_dependents()
    if norm_weight is not None:
        gamma_rows = norm_weight + 0 * _get_span_rows(BLOCK_M, WARPS)
        gammas = _load_operands(gamma_rows, K, WARPS, VOLATILE=False)
    stored_tiles = _load_steps(weight_rows, span_mask, STORED_K, WARPS, STORED_SPAN, VOLATILE=False)
    if SETTLED and PDL:
        gdc_wait()

    rows = first_row + tl.arange(0, BLOCK_M)
    row_mask = rows < M
    channels = get_channels(tile_n, tl.arange(0, BLOCK_N), layout)
    bias = load_bias(biases, channels, layout)
    residual_values = load_residual(residual, residual_stride, rows, row_mask, tile_n, layout)
    channel_scales = load_channel_scales(weight_scales, channels, None, FORMAT)
    # To save registers, ptxas would serialize the loads of `x`. It cannot if the norm needs all of
    # them, nor if they are volatile and the last one is used first.
    x_tiles = _load_operands(x_rows, K, WARPS, VOLATILE=norm_weight is None)
    if norm_weight is not None:
        squares = compute_squares(x_tiles[0])
        for step in tl.static_range(1, len(x_tiles)):
            squares += compute_squares(x_tiles[step])
        mean_square = tl.sum(tl.sum(squares, 2, keep_dims=True), 0, keep_dims=True) / K
    warp_sums = tl.zeros((WARPS, BLOCK_N, BLOCK_M), tl.float32)
    for step in tl.static_range(len(x_tiles) - 1, -1, -1):
        x_tile = x_tiles[step]
        if norm_weight is not None:
            x_tile = apply_rms_norm(x_tile, mean_square, gammas[step], eps)
        k_start = step * WARPS * _SPAN + _get_span_offsets(BLOCK_N * WARPS, WARPS, _SPAN)
        w = FORMAT.decode(
            stored_tiles[step], weight_scales, span_channels, k_start, layout, x_tile.dtype
        )
        warp_sums = tl.dot(_view_as_operand(w, WARPS), x_tile.permute(0, 2, 1), warp_sums)
    accumulator = _reduce_across_warps(warp_sums.permute(2, 1, 0))
    y = apply_scales_and_bias(accumulator, None, channel_scales, None, bias, channels)
    apply_epilogue(out, y, residual_values, rows, row_mask, tile_n, layout)


def create_register_resident_launch(
    out: Tensor, x: Tensor, args: FusedLinearArgs, config: GemmConfig
) -> Launch:
    """The kernel includes the norm. It does not quantize `x`."""
    layout = args.create_layout(config)
    return Launch(
        _register_resident_gemm_kernel,
        (triton.cdiv(layout.n, config.block_n), triton.cdiv(len(x), config.block_m)),
        out=out,
        x=x,
        x_stride=x.stride(0),
        M=len(x),
        weights=tuple(args.weights),
        weight_scales=args.weight_scales,
        norm_weight=args.norm_weight,
        eps=args.eps,
        biases=args.biases,
        residual=args.residual,
        residual_stride=args.residual_stride,
        layout=layout,
        config=config,
        FORMAT=args.weight_format,
        SETTLED=args.settled,
        **config.get_launch_options(),
    )
