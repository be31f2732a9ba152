"""What follows the accumulation in every GEMM kernel: scales, bias, gate, residual and the store.

The loads are functions of their own, so that a kernel can issue them early and hide their latency.
Each returns None for an absent tensor.
"""

import triton
import triton.language as tl

from hotloop.ops.gemm.weight_layout import get_stacked_pointers
from hotloop.ops.layers.activation import apply_silu_gate
from hotloop.ops.layers.norm import add_residual


@triton.jit
def _get_output_columns(row_mask, tile_n, layout: tl.constexpr):
    """Return a tile's output columns, and the mask of its valid elements."""
    CHANNELS_PER_COLUMN: tl.constexpr = 2 if layout.gate_up_interleave else 1
    COLUMN_COUNT: tl.constexpr = layout.block_n // CHANNELS_PER_COLUMN
    offsets = tl.arange(0, layout.padded_block_n // CHANNELS_PER_COLUMN)[None, :]
    columns = tile_n * COLUMN_COUNT + offsets
    return columns, row_mask[:, None] & (columns < layout.output_width) & (offsets < COLUMN_COUNT)


@triton.jit
def load_channel_scales(weight_scales, channels, mask, FORMAT: tl.constexpr):
    if FORMAT.has_channel_scales:
        return tl.load(weight_scales[0] + channels, mask)


@triton.jit
def load_bias(biases, channels, layout: tl.constexpr):
    if biases is not None:
        return tl.load(get_stacked_pointers(biases, channels, layout, IS_MATRIX=False))


@triton.jit
def load_residual(residual, residual_stride, rows, row_mask, tile_n, layout: tl.constexpr):
    """The load is volatile, so it is not sunk to its use and overlaps the loads that follow it."""
    if residual is not None:
        columns, mask = _get_output_columns(row_mask, tile_n, layout)
        return tl.load(residual + rows[:, None] * residual_stride + columns, mask, volatile=True)


@triton.jit
def add_bias(y, bias):
    if bias is not None:
        y += bias[None, :].to(tl.float32)
    return y


@triton.jit
def apply_scales_and_bias(accumulator, row_scales, channel_scales, int_bias, bias, channels):
    """Return `(accumulator + int_bias[channels]) * scales + bias` in fp32.

    `row_scales`, a scalar or a vector, and `int_bias` belong to an int8 input.
    """
    if row_scales is not None and len(row_scales.shape) == 1:
        row_scales = row_scales[:, None]
    if channel_scales is None:
        return add_bias(accumulator, bias)
    else:
        if int_bias is not None:
            accumulator += tl.load(int_bias + channels)[None, :]
        addend = 0.0 if bias is None else bias.to(tl.float32)[None, :]
        y = accumulator.to(tl.float32)
        scales = channel_scales[None, :]
        if row_scales is not None:
            scales = row_scales * scales
        return tl.fma(y, scales, addend)


@triton.jit
def apply_epilogue(out, y, residual_values, rows, row_mask, tile_n, layout: tl.constexpr):
    """Round fp32 `y` [rows, channels], apply the gate and the residual, and store the tile."""
    BLOCK_M: tl.constexpr = y.shape[0]
    BLOCK_N: tl.constexpr = y.shape[1]
    RUN: tl.constexpr = layout.gate_up_interleave
    y = y.to(out.dtype.element_ty)
    if RUN:
        gate, up = y.reshape(BLOCK_M, BLOCK_N // (2 * RUN), 2, RUN).permute(0, 1, 3, 2).split()
        y = apply_silu_gate(gate, up).reshape(BLOCK_M, BLOCK_N // 2)
    if residual_values is not None:
        y = add_residual(y, residual_values)
    columns, mask = _get_output_columns(row_mask, tile_n, layout)
    tl.store(out + rows[:, None] * layout.output_width + columns, y, mask)
