"""Random arguments, test samples and benchmark cases of the GEMM ops."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor


def create_fused_linear_inputs(
    device: torch.device,
    rows: int,
    output_sizes: Sequence[int] = (48,),
    k: int = 64,
    dtype: torch.dtype = torch.bfloat16,
    bias: bool = False,
    out_dtype: torch.dtype | None = None,
    norm: bool = False,
    gated: bool = False,
    residual: bool = False,
    settled: bool = False,
    padding: int = 0,
) -> tuple[Any, ...]:
    """There is a weight for each of `output_sizes`. Row strides are `padding` above row sizes."""

    def create_tensor(*shape: int, scale: float = 1.0) -> Tensor:
        padded = torch.randn(*shape[:-1], shape[-1] + padding, dtype=dtype, device=device)
        return (padded * scale)[..., : shape[-1]]

    output_width = sum(output_sizes) // 2 if gated else sum(output_sizes)
    return (
        create_tensor(rows, k),
        [create_tensor(n, k, scale=k**-0.5) for n in output_sizes],
        [create_tensor(n) for n in output_sizes] if bias else None,
        out_dtype,
        create_tensor(k) if norm else None,
        1e-5,
        gated,
        create_tensor(rows, output_width) if residual else None,
        settled,
    )


FUSED_LINEAR_SAMPLES = {
    "typical": dict(rows=5, norm=True, gated=True, settled=True),
    "empty": dict(rows=0, norm=True),
    "residual_fp16": dict(rows=1, residual=True, dtype=torch.float16),
    "stacked_bias": dict(rows=11, output_sizes=(30, 16, 9), bias=True, norm=True, padding=16),
    "pipelined": dict(rows=70, output_sizes=(88, 88), k=144, norm=True, gated=True),
    "router": dict(rows=50, output_sizes=(12,), norm=True, out_dtype=torch.float32),
    "unaligned": dict(rows=3, output_sizes=(20, 17), k=40, residual=True, padding=1),
}
FUSED_LINEAR_BENCHMARKS = {
    **{
        f"norm_gated_6144x1024_{rows}": dict(
            rows=rows, output_sizes=(6144,), k=1024, norm=True, gated=True
        )
        for rows in (1, 8, 64)
    },
    **{
        f"residual_1024x3072_{rows}": dict(rows=rows, output_sizes=(1024,), k=3072, residual=True)
        for rows in (1, 8, 64)
    },
    "norm_bias_896+128+128x896_19_fp16": dict(
        rows=19, output_sizes=(896, 128, 128), k=896, norm=True, bias=True, dtype=torch.float16
    ),
    "norm_gated_9728x896_777": dict(rows=777, output_sizes=(9728,), k=896, norm=True, gated=True),
}


def create_linear_inputs(
    device: torch.device, rows: int, n: int = 48, **variant: Any
) -> tuple[Any, ...]:
    x, weights, biases, out_dtype, *_ = create_fused_linear_inputs(device, rows, (n,), **variant)
    return x, weights[0], biases[0] if biases else None, out_dtype


LINEAR_SAMPLES = {
    "typical": dict(rows=5),
    "empty": dict(rows=0),
    "head": dict(rows=2, out_dtype=torch.float32),
    "odd_bias_fp32": dict(rows=3, n=37, k=75, bias=True, dtype=torch.float32),
}
LINEAR_BENCHMARKS = {
    **{f"{rows}x4096x1024": dict(rows=rows, n=4096, k=1024) for rows in (1, 8, 64)},
    "3x50257x768_fp16": dict(rows=3, n=50257, k=768, dtype=torch.float16),
    "37x2880x2880_strided": dict(rows=37, n=2880, k=2880, padding=16),
}


def create_quantize_int8_inputs(
    device: torch.device,
    rows: int,
    k: int = 96,
    dtype: torch.dtype = torch.bfloat16,
    padding: int = 0,
    scale_count: int = 0,
    levels: float = 127.0,
) -> tuple[Tensor, Tensor | None, Tensor | None, float]:
    """Row 1 of `x` is zero. `scale_count == 0` selects dynamic quantization."""
    x = torch.randn(rows, k + padding, dtype=dtype, device=device)[:, :k]
    x[1:2] = 0
    if not scale_count:
        return x, None, None, levels
    input_scale = 0.01 + 0.01 * torch.rand(scale_count, device=device)
    input_offset = torch.full((1,), 3.0, device=device)
    return x, input_scale, input_offset, levels


QUANTIZE_INT8_SAMPLES = {
    "typical": dict(rows=5),
    "empty": dict(rows=0),
    "static_fp16": dict(rows=3, scale_count=1, dtype=torch.float16),
    "per_row_scales": dict(rows=3, scale_count=3),
    "odd_strided_fp32": dict(rows=3, k=1031, padding=3, dtype=torch.float32, levels=127.5),
}
QUANTIZE_INT8_BENCHMARKS = {
    **{f"{rows}x2048": dict(rows=rows, k=2048) for rows in (1, 64, 8192)},
    "777x2880_strided_fp16": dict(rows=777, k=2880, padding=8, dtype=torch.float16),
}


class Int8Parameters(NamedTuple):
    weight: Tensor
    weight_scale: Tensor
    input_scale: Tensor | None = None
    input_offset: Tensor | None = None
    int_bias: Tensor | None = None


def create_int8_parameters(
    device: torch.device, shape: tuple[int, ...], static: bool
) -> Int8Parameters:
    """Create a weight [..., N, K] and its scales, such that outputs have about unit variance."""
    weight = torch.randint(-128, 128, shape, dtype=torch.int8, device=device)
    weight_scale = (0.5 + torch.rand(shape[:-1], device=device)) / (74 * shape[-1] ** 0.5)
    if not static:
        return Int8Parameters(weight, weight_scale)
    input_scale = 0.02 + 0.01 * torch.rand(shape[:-2] or (1,), device=device)
    int_bias = torch.randint(-9999, 9999, shape[:-1], dtype=torch.int32, device=device)
    input_offset = (9 * torch.randn_like(input_scale)).round()
    return Int8Parameters(weight, weight_scale, input_scale, input_offset, int_bias)


def create_int8_linear_inputs(
    device: torch.device,
    rows: int,
    n: int = 48,
    k: int = 64,
    dtype: torch.dtype = torch.bfloat16,
    static: bool = False,
    out_dtype: torch.dtype | None = None,
    fused: bool = False,
) -> tuple[Any, ...]:
    """`fused` adds a norm, a gate and a residual, and sets `settled`."""
    x = create_quantize_int8_inputs(device, rows, k, dtype, padding=16)[0]
    parameters = create_int8_parameters(device, (n, k), static)
    bias = torch.randn(n, dtype=dtype, device=device) if static else None
    arguments = (
        x,
        parameters.weight,
        parameters.weight_scale,
        bias,
        parameters.input_scale,
        parameters.input_offset,
        parameters.int_bias,
        127.0,
        out_dtype,
    )
    if not fused:
        return arguments
    norm_weight = torch.randn(k, dtype=dtype, device=device)
    residual = torch.randn(rows, n // 2, dtype=dtype, device=device)
    gated = settled = True
    return *arguments, norm_weight, 1e-5, gated, residual, settled


INT8_LINEAR_SAMPLES = {
    "typical": dict(rows=5),
    "empty": dict(rows=0),
    "odd_static_fp32": dict(rows=19, n=37, k=587, static=True, dtype=torch.float32),
    "head_fp16": dict(rows=1, dtype=torch.float16, out_dtype=torch.float32),
    "fused": dict(rows=3, n=74, fused=True),
    "gemv_fused_static": dict(rows=2, n=74, k=84, fused=True, static=True),
    "gemv_tile_loop": dict(rows=1, n=8590, k=32, fused=True),
    "prefill": dict(rows=1100, n=144, k=160),
}
INT8_LINEAR_BENCHMARKS = {
    **{f"{rows}x3648x2048": dict(rows=rows, n=3648, k=2048) for rows in (1, 64, 8192)},
    "300x9728x896_static_fp16": dict(rows=300, n=9728, k=896, static=True, dtype=torch.float16),
}


def create_head_linear_inputs(
    device: torch.device,
    rows: int,
    shape: tuple[int, int, int] = (2, 32, 64),
    dtype: torch.dtype = torch.bfloat16,
    settled: bool = True,
) -> tuple[Tensor, Tensor, bool]:
    """`shape` is the weight's. Both operands are slices of larger tensors, as in a model."""
    head_count, n, k = shape
    x = torch.randn(rows, head_count, k + 16, dtype=dtype, device=device)[:, :, :k]
    weight = torch.randn(head_count, 2 * n, k, dtype=dtype, device=device) / k**0.5
    return x, weight[:, n:], settled


HEAD_LINEAR_SAMPLES = {
    "typical": dict(rows=5),
    "empty": dict(rows=0),
    "odd_fp32": dict(rows=35, shape=(3, 137, 21), dtype=torch.float32, settled=False),
    "prefill_fp16": dict(rows=1030, dtype=torch.float16),
}
HEAD_LINEAR_BENCHMARKS = {
    **{f"{rows}x16x128x512": dict(rows=rows, shape=(16, 128, 512)) for rows in (1, 64, 4096)},
    "200x5x128x512_fp16": dict(rows=200, shape=(5, 128, 512), dtype=torch.float16),
}
