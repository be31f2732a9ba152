"""The GEMV: a dense or expert layer with its prologue and epilogue, for a few rows, in one launch.

A program keeps one row of `x` in registers, and loops over tiles of whole weight rows. If the
weights are settled, it loads the first tile before the PDL wait, so HBM stays busy between layers.
"""

import triton
import triton.language as tl
from torch import Tensor
from triton.language.target_info import cuda_capability_geq

from hotloop.ops.gemm.arguments import FusedLinearArgs
from hotloop.ops.gemm.config import GemmConfig
from hotloop.ops.gemm.epilogue import (
    apply_epilogue,
    apply_scales_and_bias,
    load_bias,
    load_channel_scales,
    load_residual,
)
from hotloop.ops.gemm.int8_math import quantize_row
from hotloop.ops.gemm.weight_layout import get_channels
from hotloop.ops.launch import DEVICE_ASSERT_OPTIONS, Launch
from hotloop.ops.layers.norm import apply_rms_norm, compute_squares
from hotloop.ops.overlap import await_inputs, prefetch


@triton.jit
def _compute_dp4a(a, b):
    """Return the dot product of the four int8 values in each int32 of `a` and of `b`."""
    if cuda_capability_geq(8):
        result = tl.inline_asm_elementwise(
            "dp4a.s32.s32 $0, $1, $2, 0;", "=r,r,r", [a, b], tl.int32, is_pure=True, pack=1
        )
    else:  # Triton's interpreter has no inline assembly
        result = tl.zeros_like(a)
        for shift in tl.static_range(0, 32, 8):
            result += (a << shift >> 24) * (b << shift >> 24)
    return result


@triton.jit
def _is_valid_expert(expert, expert_count):
    return (expert >= 0) & (expert < expert_count)


@triton.jit
def _load_weight_tile(
    weight,
    expert,
    expert_count,
    channels,
    layout: tl.constexpr,
    config: tl.constexpr,
    FORMAT: tl.constexpr,
):
    """Load the rows `channels` of `expert` as stored. For `dp4a`, int8 is loaded as int32."""
    PACK_FACTOR: tl.constexpr = 4 if FORMAT.quantizes_input else FORMAT.pack_factor
    STORED_K: tl.constexpr = layout.k // PACK_FACTOR
    rows = expert * layout.n + channels
    is_valid = _is_valid_expert(expert, expert_count)
    columns = tl.arange(0, config.block_k // PACK_FACTOR)[None, :]
    if FORMAT.quantizes_input:
        weight = weight.to(tl.pointer_type(tl.int32))
    pointers = weight + rows[:, None] * STORED_K + columns
    # Weights are read once, so they should not evict reusable data from L2.
    return tl.load(pointers, is_valid & (columns < STORED_K), 0.0, eviction_policy="evict_first")


@triton.jit
def _compute_tile(
    x_row,
    x_scale,
    stored,
    weight_scales,
    channel_scales,
    int_bias,
    biases,
    channels,
    layout: tl.constexpr,
    FORMAT: tl.constexpr,
):
    """Return the fp32 outputs [1, channels] of a tile, including the scales and the bias."""
    if FORMAT.quantizes_input:
        products = _compute_dp4a(stored, tl.broadcast_to(x_row[None, :], stored.shape))
    else:
        w = FORMAT.decode(stored, weight_scales, channels[:, None], 0, layout, x_row.dtype)
        products = w.to(tl.float32) * x_row.to(tl.float32)[None, :]
    accumulator = tl.sum(products, 1)[None, :]
    bias = load_bias(biases, channels, layout)
    return apply_scales_and_bias(accumulator, x_scale, channel_scales, int_bias, bias, channels)


@triton.jit(do_not_specialize=["row_count", "expert_count"])
def _gemv_kernel(
    out,
    x,
    x_strides,
    row_count,
    ids,
    expert_count,
    weight,
    weight_scales,
    int_bias,
    biases,
    input_scale,
    input_offset,
    levels,
    norm_weight,
    eps,
    residual,
    residual_stride,
    layout: tl.constexpr,
    config: tl.constexpr,
    FORMAT: tl.constexpr,
    TOP_K: tl.constexpr,
    PER_ROW_SCALE: tl.constexpr,
    SETTLED: tl.constexpr,
    PDL: tl.constexpr,
):
    """A row is a token-expert assignment. A dense layer has no `ids`, and is expert 0 of 1."""
    N: tl.constexpr = layout.n
    BLOCK_K: tl.constexpr = config.block_k
    TILES_PER_PROGRAM: tl.constexpr = config.tiles_per_program
    first_tile = tl.program_id(0) // row_count * TILES_PER_PROGRAM
    row = (tl.program_id(0) % row_count).to(tl.int64)
    offsets = tl.arange(0, layout.padded_block_n)
    columns = tl.arange(0, BLOCK_K)
    channels = get_channels(first_tile, offsets, layout)
    column_mask = columns < layout.k
    if not SETTLED:
        await_inputs(PDL)
    speculated_expert = tl.zeros_like(row)
    if ids is not None:
        # Routing has usually finished by now, but this load is speculative and is verified after
        # the wait. The id may change while the threads read it, so they agree by a reduction.
        thread_ids = ids + row + tl.zeros((32 * config.num_warps,), tl.int32)
        speculated_expert = tl.max(tl.load(thread_ids, volatile=True)).to(tl.int64)
    stored = _load_weight_tile(
        weight, speculated_expert, expert_count, channels, layout, config, FORMAT
    )
    if norm_weight is not None:
        gamma = tl.load(norm_weight + columns, column_mask, 0.0)
    if SETTLED:
        if FORMAT.has_channel_scales:  # `settled` does not cover them: load them after the wait
            scale_pointers = weight_scales[0] + (speculated_expert * N + channels)
            prefetch(scale_pointers, PDL, _is_valid_expert(speculated_expert, expert_count))
        await_inputs(PDL)

    expert = speculated_expert if ids is None else tl.load(ids + row).to(tl.int64)
    x += row // TOP_K * x_strides[0] + row % TOP_K * x_strides[1]
    x_row = tl.load(x + columns, column_mask, 0.0)
    rows = row[None]
    row_mask = tl.full((1,), True, tl.int1)
    residual_values = load_residual(residual, residual_stride, rows, row_mask, first_tile, layout)
    if expert != speculated_expert:
        stored = _load_weight_tile(weight, expert, expert_count, channels, layout, config, FORMAT)
    is_valid = _is_valid_expert(expert, expert_count)
    channel_scales = load_channel_scales(weight_scales, expert * N + channels, is_valid, FORMAT)
    if norm_weight is not None:
        x_row = apply_rms_norm(x_row, tl.sum(compute_squares(x_row)) / layout.k, gamma, eps)
    clamped_expert = tl.where(is_valid, expert, 0)
    x_scale = None
    if FORMAT.quantizes_input:
        scale_index = row if PER_ROW_SCALE else clamped_expert
        q, x_scale = quantize_row(
            x_row, column_mask, input_scale, input_offset, levels, scale_index, clamped_expert
        )
        # Pack four int8 values into each int32.
        x_row = tl.sum(tl.reshape(q & 0xFF, BLOCK_K // 4, 4) << 8 * tl.arange(0, 4)[None, :], 1)

    # Each iteration loads the next tile before it computes the current one. If the loop were
    # unrolled, ptxas would delay each tile's loads until the previous tile had been consumed.
    for i in tl.range(1, TILES_PER_PROGRAM, num_stages=1):
        next_tile = first_tile + i
        next_channels = get_channels(next_tile, offsets, layout)
        next_stored = _load_weight_tile(
            weight, expert, expert_count, next_channels, layout, config, FORMAT
        )
        next_scales = load_channel_scales(
            weight_scales, expert * N + next_channels, is_valid, FORMAT
        )
        next_residual = load_residual(residual, residual_stride, rows, row_mask, next_tile, layout)
        y = _compute_tile(
            x_row,
            x_scale,
            stored,
            weight_scales,
            channel_scales,
            int_bias,
            biases,
            clamped_expert * N + channels,
            layout,
            FORMAT,
        )
        y = tl.where(is_valid, y, 0.0)
        apply_epilogue(out, y, residual_values, rows, row_mask, next_tile - 1, layout)
        stored = next_stored
        channels = next_channels
        if channel_scales is not None:
            channel_scales = next_scales
        if residual_values is not None:
            residual_values = next_residual
    y = _compute_tile(
        x_row,
        x_scale,
        stored,
        weight_scales,
        channel_scales,
        int_bias,
        biases,
        clamped_expert * N + channels,
        layout,
        FORMAT,
    )
    y = tl.where(is_valid, y, 0.0)
    last_tile = first_tile + TILES_PER_PROGRAM - 1
    apply_epilogue(out, y, residual_values, rows, row_mask, last_tile, layout)
    if ids is not None:
        tl.device_assert(expert < expert_count, "expert id out of range")


def create_gemv_launch(
    out: Tensor, x: Tensor, args: FusedLinearArgs, config: GemmConfig, ids: Tensor | None = None
) -> Launch:
    """Multiply `x` [T, top_k, K] by one contiguous weight: [N, K], or with `ids` [E, N, K]."""
    (weight,) = args.weights
    token_count, top_k, _ = x.shape
    row_count = token_count * top_k
    layout = args.create_layout(config)
    return Launch(
        _gemv_kernel,
        (row_count * triton.cdiv(layout.n, config.block_n * config.tiles_per_program),),
        out=out,
        x=x,
        x_strides=x.stride()[:2],
        row_count=row_count,
        ids=ids,
        expert_count=1 if ids is None else len(weight),
        weight=weight,
        weight_scales=args.weight_scales,
        int_bias=args.int_bias,
        biases=args.biases,
        input_scale=args.quantization.scale,
        input_offset=args.quantization.offset,
        levels=float(args.quantization.levels),
        norm_weight=args.norm_weight,
        eps=args.eps,
        residual=args.residual,
        residual_stride=args.residual_stride,
        layout=layout,
        config=config,
        FORMAT=args.weight_format,
        TOP_K=top_k,
        PER_ROW_SCALE=ids is None and args.quantization.scale_count > 1,
        SETTLED=args.settled,
        **config.get_launch_options(),
        **({} if ids is None else DEVICE_ASSERT_OPTIONS),
    )
