"""The value that a cache stores: `float32(x) / scale`, rounded to nearest even.

An FP8 cache saturates. In a wider cache an overflow becomes infinite, as in any other tensor.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.target_info import cuda_capability_geq


def quantize_rows(
    x: Tensor, scale: Tensor | None, dtype: torch.dtype, slots: Tensor, saturated: Tensor | None
) -> Tensor:
    """The reference of `store_quantized` for `x` [T, H, D]. Padding rows are not counted."""
    if scale is not None:
        x = x.float() / scale.float().reshape(-1, 1)
    if dtype.itemsize > 1:
        return x.to(dtype)
    x = x.float()
    max_value = torch.finfo(dtype).max
    if saturated is not None:
        saturated += ((x.abs() > max_value).sum((1, 2)) * (slots >= 0)).sum()
    return x.clamp(-max_value, max_value).to(dtype)


@triton.constexpr_function
def _get_float8_max(dtype):
    """`dtype` is e5m2, e4m3, or the uint8 that stands for e4m3."""
    return torch.finfo(torch.float8_e5m2 if dtype.is_fp8e5() else torch.float8_e4m3fn).max


@triton.jit
def _encode_float8(x, MANTISSA_BITS: tl.constexpr, EXPONENT_BIAS: tl.constexpr):
    """Return the FP8 bytes of in-range fp32 values. Before sm_90, Triton's casts round twice."""
    DROPPED_BITS: tl.constexpr = 23 - MANTISSA_BITS
    # The ulp of this fp32 value is the spacing of FP8's subnormals, so adding it rounds to one.
    SUBNORMAL_MAGIC: tl.constexpr = 2.0 ** (DROPPED_BITS + 1 - EXPONENT_BIAS)
    MIN_NORMAL: tl.constexpr = 2.0 ** (1 - EXPONENT_BIAS)
    magnitude = tl.abs(x)
    bits = magnitude.to(tl.int32, bitcast=True)
    rounded = bits + ((1 << (DROPPED_BITS - 1)) - 1) + ((bits >> DROPPED_BITS) & 1)
    normal = (rounded >> DROPPED_BITS) - ((127 - EXPONENT_BIAS) << MANTISSA_BITS)
    subnormal = (magnitude + SUBNORMAL_MAGIC).to(tl.int32, bitcast=True) & 0xFF
    code = tl.where(x != x, 0x7F, tl.where(magnitude < MIN_NORMAL, subnormal, normal))
    sign = (x.to(tl.int32, bitcast=True) >> 24) & 0x80
    return (code | sign).to(tl.uint8)


@triton.jit
def store_quantized(pointers, x, scale, mask):
    """Store `x` in a `view_for_kernel` of a cache, and return which stored values saturated.

    `scale` is from `load_scale`, or None to skip the division.
    """
    CACHE_DTYPE: tl.constexpr = pointers.dtype.element_ty
    scaled = x.to(tl.float32)
    if scale is not None:
        scaled = tl.div_rn(scaled, scale)
    if CACHE_DTYPE.primitive_bitwidth > 8:
        is_saturated = tl.full(scaled.shape, False, tl.int1)
        stored = scaled.to(CACHE_DTYPE)
    else:
        MAX_VALUE: tl.constexpr = _get_float8_max(CACHE_DTYPE)
        is_saturated = tl.abs(scaled) > MAX_VALUE
        if CACHE_DTYPE.is_fp8() and cuda_capability_geq(9):
            stored = scaled.to(CACHE_DTYPE)  # this conversion saturates
        else:
            scaled = tl.where(is_saturated, tl.where(scaled < 0, -MAX_VALUE, MAX_VALUE), scaled)
            if CACHE_DTYPE.is_fp8e5():
                code = _encode_float8(scaled, MANTISSA_BITS=2, EXPONENT_BIAS=15)
            else:
                code = _encode_float8(scaled, MANTISSA_BITS=3, EXPONENT_BIAS=7)
            stored = code.to(CACHE_DTYPE, bitcast=True)
    tl.store(pointers, stored, mask)
    return is_saturated & mask


@triton.jit
def count_saturated(counter, saturated_counts):
    """Add a result of `store_quantized`, or a sum of several, to `counter` unless it is None."""
    if counter is not None:
        total = tl.sum(saturated_counts.to(tl.int32))
        tl.atomic_add(counter, total.to(tl.int64), total > 0, sem="relaxed")
