"""The W8A8 linear layer."""

from collections.abc import Iterator

import torch
from torch import Tensor

from hotloop.fake_impls import int8 as fake
from hotloop.ops.gemm import sample_inputs
from hotloop.ops.gemm.arguments import FusedLinearArgs
from hotloop.ops.gemm.dispatch import launch_gemm
from hotloop.ops.gemm.int8_math import InputQuantization
from hotloop.ops.gemm.quantize_int8 import compute_quantize_int8
from hotloop.ops.gemm.weight_formats import INT8
from hotloop.ops.launch import DeviceProperties, LaunchCommand
from hotloop.ops.layers import activation, norm
from hotloop.ops.registry import define


def compute_int8_linear(
    x: Tensor,
    weight: Tensor,
    weight_scale: Tensor,
    bias: Tensor | None,
    input_scale: Tensor | None,
    input_offset: Tensor | None,
    int_bias: Tensor | None,
    levels: float,
    out_dtype: torch.dtype | None = None,
    norm_weight: Tensor | None = None,
    eps: float = 0.0,
    gated: bool = False,
    residual: Tensor | None = None,
    settled: bool = False,
) -> Tensor:
    if norm_weight is not None:
        x = norm.compute_rms_norm(x, norm_weight, eps)
    q, row_scales = compute_quantize_int8(x, input_scale, input_offset, levels)
    # Sums of int8 products are exact in fp64.
    accumulator = q.double() @ weight.double().T + (0 if int_bias is None else int_bias)
    y = accumulator.float() * (row_scales[:, None] * weight_scale) + (0 if bias is None else bias)
    y = y.to(out_dtype or x.dtype)
    if gated:
        y = activation.compute_silu_and_mul(y)
    return y if residual is None else y + residual


def launch_int8_linear(
    gpu: DeviceProperties,
    out: Tensor,
    x: Tensor,
    weight: Tensor,
    weight_scale: Tensor,
    bias: Tensor | None,
    input_scale: Tensor | None,
    input_offset: Tensor | None,
    int_bias: Tensor | None,
    levels: float,
    out_dtype: torch.dtype | None,
    norm_weight: Tensor | None,
    eps: float,
    gated: bool,
    residual: Tensor | None,
    settled: bool,
) -> Iterator[LaunchCommand]:
    args = FusedLinearArgs(
        [weight],
        weight_format=INT8,
        weight_scales=(weight_scale,),
        settled=settled,
        norm_weight=norm_weight,
        eps=eps,
        quantization=InputQuantization(input_scale, input_offset, levels),
        int_bias=int_bias,
        biases=None if bias is None else (bias,),
        gated=gated,
        residual=residual,
    )
    return launch_gemm(gpu, out, x, args)


int8_linear = define(
    fake.int8_linear,
    reference=compute_int8_linear,
    launch=launch_int8_linear,
    inputs=sample_inputs.create_int8_linear_inputs,
    samples=sample_inputs.INT8_LINEAR_SAMPLES,
    benchmarks=sample_inputs.INT8_LINEAR_BENCHMARKS,
)
