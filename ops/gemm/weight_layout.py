"""Addressing of stacked weights in tiles of channels.

A channel is a row of the concatenated weights. A program computes a tile of `block_n` channels,
padded to a power of two. In a gated tile, runs of gate channels alternate with the matching up
channels, so that a gate and its up value end in the same thread.
"""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from hotloop.ops.gemm.weight_formats import WeightFormat


class WeightLayout(NamedTuple):
    """A kernel's constexpr: the weights' shapes and strides, and their division into tiles."""

    first_channels: tuple[int, ...]  # of each weight
    row_strides: tuple[int, ...]  # in stored elements
    row_alignment: int  # bytes, at most 16, that divide the address of every row
    n: int  # channels of all stacked weights, or of one expert
    k: int
    stored_k: int  # stored elements per row
    output_width: int  # `n`, or half of it with a gate
    block_n: int
    padded_block_n: int
    gate_up_interleave: int  # channels per run of gates or of ups; 0 without a gate


def create_weight_layout(
    weights: Sequence[Tensor], weight_format: WeightFormat, block_n: int, gate_up_interleave: int
) -> WeightLayout:
    *first_channels, n = itertools.accumulate((weight.shape[-2] for weight in weights), initial=0)
    addresses = [weight.data_ptr() for weight in weights]
    byte_strides = [weight.stride(-2) * weight.itemsize for weight in weights]
    stored_k = weights[0].shape[-1]
    return WeightLayout(
        first_channels=tuple(first_channels),
        row_strides=tuple(weight.stride(-2) for weight in weights),
        row_alignment=math.gcd(16, *addresses, *byte_strides),
        n=n,
        k=stored_k * weight_format.pack_factor,
        stored_k=stored_k,
        output_width=n // 2 if gate_up_interleave else n,
        block_n=block_n,
        padded_block_n=triton.next_power_of_2(block_n),
        gate_up_interleave=gate_up_interleave,
    )


@triton.jit
def get_channels(tile_n, offsets, layout: tl.constexpr):
    """Return the channels at `offsets` of a tile, clamped to the last output column."""
    RUN: tl.constexpr = layout.gate_up_interleave
    if RUN:
        columns = tile_n * (layout.block_n // 2) + offsets // (2 * RUN) * RUN + offsets % RUN
        gate_channels = tl.minimum(columns, layout.output_width - 1)
        return gate_channels + offsets // RUN % 2 * layout.output_width
    else:
        return tl.minimum(tile_n * layout.block_n + offsets, layout.output_width - 1)


@triton.jit
def get_stacked_pointers(tensors, channels, layout: tl.constexpr, IS_MATRIX: tl.constexpr):
    """Return pointers to `channels` in the concatenation of the weights, or of the biases."""
    channels = channels.to(tl.int64)
    pointers = tensors[0] + channels * (layout.row_strides[0] if IS_MATRIX else 1)
    for i in tl.static_range(1, len(tensors)):
        offsets = (channels - layout.first_channels[i]) * (
            layout.row_strides[i] if IS_MATRIX else 1
        )
        candidates = tensors[i] + offsets
        pointers = tl.where(channels >= layout.first_channels[i], candidates, pointers)
    if IS_MATRIX and len(tensors) > 1:
        # Triton 3.9 loses the alignment in `tl.where`, and with it vector loads and pipelining.
        # The hint must be in this function: older versions drop a hint on the result of a call.
        ALIGNMENT: tl.constexpr = layout.row_alignment
        IS_VECTOR: tl.constexpr = len(pointers.shape) == 1
        pointers = tl.multiple_of(pointers, ALIGNMENT if IS_VECTOR else (ALIGNMENT, ALIGNMENT))
    return pointers


@triton.jit
def get_weight_rows(weights, channels, layout: tl.constexpr):
    """Return pointers to the rows `channels`, which has one dimension or two."""
    return get_stacked_pointers(weights, channels, layout, IS_MATRIX=True)
