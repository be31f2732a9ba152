"""Contracts of W8A8: int8 weights with a scale per channel, and activations quantized per row."""

import torch
from torch import Tensor

from hotloop.fake_impls.checks import FLOATS, check, check_dense_rows
from hotloop.fake_impls.layers import (
    MAX_NORM_WIDTH,
    check_residual,
    create_linear_output,
    get_output_width,
)


def check_contiguous(
    name: str,
    tensor: Tensor | None,
    shape: tuple[int | str, ...],
    dtypes: tuple[torch.dtype, ...],
    device: torch.device,
) -> None:
    check(name, tensor, shape, dtypes, device)
    if tensor is not None and not tensor.is_contiguous():
        raise ValueError(f"{name} must be contiguous, got strides {tensor.stride()}")


def check_input_quantization(
    x: Tensor,
    input_scale: Tensor | None,
    input_offset: Tensor | None,
    levels: float,
    expert_count: int = 0,
) -> None:
    """Check the arguments that quantize `x`. `expert_count` is 0 for a dense layer."""
    if not 0 < x.shape[-1] <= MAX_NORM_WIDTH:
        raise ValueError(f"x must have a width from 1 to {MAX_NORM_WIDTH}, got {x.shape[-1]}")
    offset_count = expert_count or 1
    is_per_row = not expert_count and input_scale is not None and input_scale.numel() != 1
    scale_count = x.shape[0] if is_per_row else offset_count
    check_contiguous("input_scale", input_scale, (scale_count,), (torch.float32,), x.device)
    check_contiguous("input_offset", input_offset, (offset_count,), (torch.float32,), x.device)
    if input_scale is None and input_offset is not None:
        raise ValueError("input_offset needs input_scale: dynamic quantization is symmetric")
    if not 1 <= levels <= 128:
        raise ValueError(f"levels must be from 1 to 128, got {levels}")


def quantize_int8(
    x: Tensor,
    input_scale: Tensor | None = None,
    input_offset: Tensor | None = None,
    levels: float = 127.0,
) -> tuple[Tensor, Tensor]:
    """Return int8 `q = clamp(round(x / s + input_offset))` and fp32 `s` [T], for `x` [T, K].

    `s` is `input_scale`, fp32 [1] or [T], or else each row's `max(abs(x)) / levels`, which for a
    row of zeros is 1. `input_offset` is fp32 [1]. Division is exact and ties round to even. A NaN
    becomes 0 and makes its row's `s` NaN.
    """
    check("x", x, ("T", "K"), FLOATS)
    check_dense_rows("x", x)
    check_input_quantization(x, input_scale, input_offset, levels)
    return x.new_empty(x.shape, dtype=torch.int8), x.new_empty(x.shape[0], dtype=torch.float32)


def int8_linear(
    x: Tensor,
    weight: Tensor,
    weight_scale: Tensor,
    bias: Tensor | None = None,
    input_scale: Tensor | None = None,
    input_offset: Tensor | None = None,
    int_bias: Tensor | None = None,
    levels: float = 127.0,
    out_dtype: torch.dtype | None = None,
    norm_weight: Tensor | None = None,
    eps: float = 1e-6,
    gated: bool = False,
    residual: Tensor | None = None,
    settled: bool = False,
) -> Tensor:
    """Return `(q @ weight.T + int_bias) * (s * weight_scale) + bias` for int8 `weight` [N, K].

    `q` and `s` are `quantize_int8(x, input_scale, input_offset, levels)`. `weight_scale` is fp32
    [N] and `int_bias` int32 [N]; an offset is canceled by `int_bias = -offset * weight.sum(1)`.
    The integer sum is exact, so without `norm_weight` a row's bits do not depend on the batch.

    The arguments from `out_dtype` on are those of `fused_linear`.
    """
    check("x", x, ("T", "K"), FLOATS)
    check_dense_rows("x", x)
    check_input_quantization(x, input_scale, input_offset, levels)
    check_contiguous("weight", weight, ("N", x.shape[1]), (torch.int8,), x.device)
    n = weight.shape[0]
    check_contiguous("weight_scale", weight_scale, (n,), (torch.float32,), x.device)
    check_contiguous("bias", bias, (n,), FLOATS, x.device)
    check_contiguous("int_bias", int_bias, (n,), (torch.int32,), x.device)
    check_contiguous("norm_weight", norm_weight, (x.shape[1],), FLOATS, x.device)
    out = create_linear_output(x, get_output_width("weight", n, gated), out_dtype)
    check_residual(residual, out)
    return out
