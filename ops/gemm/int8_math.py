"""Quantization of activations to int8, shared by `quantize_int8` and the GEMV."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor


class InputQuantization(NamedTuple):
    """The op arguments `input_scale`, `input_offset` and `levels`."""

    scale: Tensor | None = None
    offset: Tensor | None = None
    levels: float = 127.0

    @property
    def scale_count(self) -> int:
        return 1 if self.scale is None else len(self.scale)


@triton.jit
def quantize_row(x, mask, input_scale, input_offset, levels, scale_index, offset_index):
    """Return a row's int8 values, each in the low byte of an int32, and its scale."""
    x_fp32 = x.to(tl.float32)
    # As integers, magnitudes keep their order and NaN is the largest.
    magnitudes = tl.where(mask, x_fp32.to(tl.int32, bitcast=True) & 0x7FFFFFFF, 0)
    absmax = tl.max(magnitudes).to(tl.float32, bitcast=True)
    if input_scale is None:
        scale = tl.div_rn(absmax, levels)
        scale = tl.where(scale == 0, 1.0, scale)
    else:
        scale = tl.where(absmax == absmax, tl.load(input_scale + scale_index), absmax)
    # Masked elements are 1, because a zero dividend takes the division's slow path.
    scaled = tl.div_rn(tl.where(mask, x_fp32, 1.0), scale)
    if input_offset is not None:
        scaled += tl.load(input_offset + offset_index)
    scaled = tl.where(scaled == scaled, tl.minimum(tl.maximum(scaled, -128.0), 127.0), 0.0)
    # Adding 1.5 * 2 ** 23 rounds half to even, and leaves the integer in the low bits.
    return (scaled + 12582912.0).to(tl.int32, bitcast=True), scale
