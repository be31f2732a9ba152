"""Per-row quantization of activations to int8, optionally after an RMSNorm."""

from collections.abc import Iterator

import torch
import triton
import triton.language as tl
from torch import Tensor

from hotloop.fake_impls import int8 as fake
from hotloop.ops.gemm import sample_inputs
from hotloop.ops.gemm.int8_math import InputQuantization, quantize_row
from hotloop.ops.launch import DeviceProperties, Launch
from hotloop.ops.layers.norm import apply_rms_norm, compute_squares
from hotloop.ops.overlap import launch_dependents_and_wait, prefetch
from hotloop.ops.registry import define


def compute_quantize_int8(
    x: Tensor, input_scale: Tensor | None, input_offset: Tensor | None, levels: float
) -> tuple[Tensor, Tensor]:
    x_fp32 = x.float()
    absmax = x_fp32.abs().amax(1)
    if input_scale is None:
        # On CUDA, division by a Python scalar is a multiplication by its reciprocal.
        scale = absmax / torch.full_like(absmax, levels)
        scale = scale.masked_fill(scale == 0, 1)
    else:
        scale = torch.where(absmax.isnan(), absmax, input_scale)
    scaled = x_fp32 / scale[:, None]
    if input_offset is not None:
        scaled = scaled + input_offset
    return scaled.nan_to_num(0).clamp(-128, 127).round().to(torch.int8), scale


@triton.jit(do_not_specialize=["expert_count"])
def _quantize_int8_kernel(
    out,
    out_scales,
    x,
    x_strides,
    norm_weight,
    eps,
    input_scale,
    input_offset,
    levels,
    ids,
    expert_count,
    PER_ROW_SCALE: tl.constexpr,
    K: tl.constexpr,
    BLOCK_K: tl.constexpr,
    PDL: tl.constexpr,
):
    token = tl.program_id(0).to(tl.int64)
    top_k_index = tl.program_id(1).to(tl.int64)
    row = token * tl.num_programs(1) + top_k_index
    columns = tl.arange(0, BLOCK_K)
    mask = columns < K
    if norm_weight is not None:
        prefetch(norm_weight + tl.minimum(tl.arange(0, BLOCK_K // 16) * 16, K - 1), PDL)
    launch_dependents_and_wait(PDL)
    values = tl.load(x + token * x_strides[0] + top_k_index * x_strides[1] + columns, mask, 0.0)
    if norm_weight is not None:
        gamma = tl.load(norm_weight + columns, mask, 0.0)
        values = apply_rms_norm(values, tl.sum(compute_squares(values)) / K, gamma, eps)
    expert = 0 if ids is None else tl.minimum(tl.maximum(tl.load(ids + row), 0), expert_count - 1)
    scale_index = row if PER_ROW_SCALE else expert
    q, scale = quantize_row(values, mask, input_scale, input_offset, levels, scale_index, expert)
    tl.store(out + row * K + columns, q.to(tl.int8), mask)
    tl.store(out_scales + row, scale)


def create_quantize_launch(
    out: Tensor,
    out_scales: Tensor,
    x: Tensor,
    quantization: InputQuantization,
    norm_weight: Tensor | None = None,
    eps: float = 0.0,
    ids: Tensor | None = None,
) -> Launch:
    """Quantize `x` [T, top_k, K]. `ids` [T, top_k] indexes per-expert static scales and offsets."""
    token_count, top_k, k = x.shape
    block_k = max(triton.next_power_of_2(k), 16)
    # With few rows the latency of the divisions dominates, so more warps split a row.
    elements_per_warp = 128 if token_count * top_k <= 128 else 256
    return Launch(
        _quantize_int8_kernel,
        (token_count, top_k),
        out=out,
        out_scales=out_scales,
        x=x,
        x_strides=x.stride()[:2],
        norm_weight=norm_weight,
        eps=eps,
        input_scale=quantization.scale,
        input_offset=quantization.offset,
        levels=float(quantization.levels),
        ids=ids,
        expert_count=quantization.scale_count,
        PER_ROW_SCALE=ids is None and quantization.scale_count > 1,
        K=k,
        BLOCK_K=block_k,
        num_warps=min(max(block_k // elements_per_warp, 4), 16),
    )


def launch_quantize_int8(
    gpu: DeviceProperties,
    outs: tuple[Tensor, Tensor],
    x: Tensor,
    input_scale: Tensor | None,
    input_offset: Tensor | None,
    levels: float,
) -> Iterator[Launch]:
    out, out_scales = outs
    quantization = InputQuantization(input_scale, input_offset, levels)
    yield create_quantize_launch(out, out_scales, x[:, None], quantization)


quantize_int8 = define(
    fake.quantize_int8,
    reference=compute_quantize_int8,
    launch=launch_quantize_int8,
    inputs=sample_inputs.create_quantize_int8_inputs,
    exact=True,
    samples=sample_inputs.QUANTIZE_INT8_SAMPLES,
    benchmarks=sample_inputs.QUANTIZE_INT8_BENCHMARKS,
)
