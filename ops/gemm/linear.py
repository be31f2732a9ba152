"""Linear layers with float weights, plain and fused."""

import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from hotloop.fake_impls import layers as fake
from hotloop.ops.gemm import sample_inputs
from hotloop.ops.gemm.arguments import FusedLinearArgs
from hotloop.ops.gemm.dispatch import launch_gemm
from hotloop.ops.launch import DeviceProperties, LaunchCommand
from hotloop.ops.layers import activation, norm
from hotloop.ops.registry import define

_HAS_ONEDNN = torch.backends.mkldnn.is_available()
_MIN_ONEDNN_WEIGHT_SIZE = 1 << 16


def _multiply(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    is_cpu_fp32 = x.is_cpu and x.dtype == torch.float32 and x.numel() > 0
    is_large = weight.numel() >= _MIN_ONEDNN_WEIGHT_SIZE and weight.is_contiguous()
    if _HAS_ONEDNN and is_cpu_fp32 and is_large:
        # Twice as fast as MKL on an AMD EPYC.
        return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
    return torch.nn.functional.linear(x, weight, bias)


def _multiply_to_fp32(x: Tensor, weight: Tensor) -> Tensor:
    """Multiply 16-bit matrices with an fp32 result, for which torch has no CPU kernel."""
    if not x.is_cpu:
        return _multiply(x.float(), weight.float())
    is_bf16 = x.dtype == torch.bfloat16
    # Each block is read twice, the second time from the CPU's cache.
    block_size = 1 << 22 if is_bf16 else 1 << 19
    blocks = weight.split(max(block_size // max(x.shape[1], 1), 1))
    if not is_bf16:
        return torch.cat([_multiply(x.float(), block.float()) for block in blocks], 1)
    rounded_outputs = []
    rounding_errors = []
    for block in blocks:
        rounded = x @ block.T
        rounded_outputs.append(rounded)
        # `addmm` subtracts before it rounds, so this is the rounding error of the first GEMM.
        rounding_errors.append(torch.addmm(rounded, x, block.T, beta=-1))
    return torch.cat(rounded_outputs, 1).float() + torch.cat(rounding_errors, 1).nan_to_num_()


def compute_linear(
    x: Tensor, weight: Tensor, bias: Tensor | None, out_dtype: torch.dtype | None
) -> Tensor:
    if out_dtype in (None, x.dtype):
        return _multiply(x, weight, bias)
    y = _multiply_to_fp32(x.reshape(math.prod(x.shape[:-1]), x.shape[-1]), weight)
    y = y.view(*x.shape[:-1], len(weight))
    return y if bias is None else y + bias


def compute_fused_linear(
    x: Tensor,
    weights: Sequence[Tensor],
    biases: Sequence[Tensor] | None,
    out_dtype: torch.dtype | None,
    norm_weight: Tensor | None,
    eps: float,
    gated: bool,
    residual: Tensor | None,
    settled: bool,
) -> Tensor:
    if norm_weight is not None:
        x = norm.compute_rms_norm(x, norm_weight, eps)
    outputs = [
        compute_linear(x, weight, biases[i] if biases else None, out_dtype)
        for i, weight in enumerate(weights)
    ]
    y = torch.cat(outputs, -1)
    if gated:
        y = activation.compute_silu_and_mul(y)
    return y if residual is None else y + residual


def _launch_flattened(
    gpu: DeviceProperties, out: Tensor, x: Tensor, args: FusedLinearArgs
) -> Iterator[LaunchCommand]:
    """`launch_gemm` with the leading dimensions of `x` flattened into M."""
    if not out.numel():
        return
    m = math.prod(x.shape[:-1])
    out = out.view(m, -1)
    x = yield from norm.view_or_copy(x, m, x.shape[-1])
    if args.residual is not None:
        residual = yield from norm.view_or_copy(args.residual, *out.shape)
        args = args._replace(residual=residual)
    yield from launch_gemm(gpu, out, x, args)


def launch_linear(
    gpu: DeviceProperties,
    out: Tensor,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    out_dtype: torch.dtype | None,
) -> Iterator[LaunchCommand]:
    args = FusedLinearArgs([weight], biases=None if bias is None else (bias,))
    return _launch_flattened(gpu, out, x, args)


def launch_fused_linear(
    gpu: DeviceProperties,
    out: Tensor,
    x: Tensor,
    weights: Sequence[Tensor],
    biases: Sequence[Tensor] | None,
    out_dtype: torch.dtype | None,
    norm_weight: Tensor | None,
    eps: float,
    gated: bool,
    residual: Tensor | None,
    settled: bool,
) -> Iterator[LaunchCommand]:
    args = FusedLinearArgs(
        weights,
        settled=settled,
        norm_weight=norm_weight,
        eps=eps,
        biases=tuple(biases) if biases else None,
        gated=gated,
        residual=residual,
    )
    return _launch_flattened(gpu, out, x, args)


linear = define(
    fake.linear,
    reference=compute_linear,
    launch=launch_linear,
    inputs=sample_inputs.create_linear_inputs,
    samples=sample_inputs.LINEAR_SAMPLES,
    benchmarks=sample_inputs.LINEAR_BENCHMARKS,
)
fused_linear = define(
    fake.fused_linear,
    reference=compute_fused_linear,
    launch=launch_fused_linear,
    inputs=sample_inputs.create_fused_linear_inputs,
    samples=sample_inputs.FUSED_LINEAR_SAMPLES,
    benchmarks=sample_inputs.FUSED_LINEAR_BENCHMARKS,
)
