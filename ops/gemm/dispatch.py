"""The launches of one dense GEMM with its prologue and epilogue, for any weight format."""

from collections.abc import Generator, Iterator

import torch
from torch import Tensor

from hotloop.ops.gemm.arguments import FusedLinearArgs
from hotloop.ops.gemm.config import Regime
from hotloop.ops.gemm.gemv import create_gemv_launch
from hotloop.ops.gemm.heuristics import select_gemm_config
from hotloop.ops.gemm.pipelined import create_reduce_launch, launch_pipelined_gemm
from hotloop.ops.gemm.quantize_int8 import create_quantize_launch
from hotloop.ops.gemm.register_resident import create_register_resident_launch
from hotloop.ops.launch import Call, DeviceProperties, LaunchCommand
from hotloop.ops.layers.activation import launch_silu_and_mul
from hotloop.ops.layers.norm import launch_rms_norm


def launch_gemm(
    gpu: DeviceProperties, out: Tensor, x: Tensor, args: FusedLinearArgs
) -> Iterator[LaunchCommand]:
    """Compute contiguous `out` [M, output width] from `x` [M, K]."""
    if not out.numel():
        return
    config = select_gemm_config(gpu, args.create_problem(x))
    if config.regime is Regime.GEMV:
        yield create_gemv_launch(out, x[:, None], args, config)
    elif config.regime is Regime.REGISTER_RESIDENT:
        yield create_register_resident_launch(out, x, args, config)
    else:
        x, x_scales = yield from launch_prologue(gpu, x, args)
        if config.regime is Regime.PIPELINED:
            yield from launch_pipelined_gemm(out, x, x_scales, args, config)
        else:
            yield from _launch_cublas(gpu, out, x, args)


def launch_prologue(
    gpu: DeviceProperties, x: Tensor, args: FusedLinearArgs, ids: Tensor | None = None
) -> Generator[LaunchCommand, None, tuple[Tensor, Tensor | None]]:
    """Normalize and quantize `x` [T, K] or [T, top_k, K] in at most one launch.

    Return the GEMM's input, and its row scales if it is int8. `ids` indexes per-expert scales.
    """
    if args.weight_format.quantizes_input:
        q = x.new_empty(x.shape, dtype=torch.int8)
        x_scales = x.new_empty(x.shape[:-1], dtype=torch.float32)
        rows = x[:, None] if x.dim() == 2 else x
        yield create_quantize_launch(
            q, x_scales, rows, args.quantization, args.norm_weight, args.eps, ids
        )
        return q, x_scales
    if args.norm_weight is not None:
        normalized = x.new_empty(x.shape)
        yield from launch_rms_norm(gpu, normalized, x, args.norm_weight, args.eps)
        return normalized, None
    return x, None


def _launch_cublas(
    gpu: DeviceProperties, out: Tensor, x: Tensor, args: FusedLinearArgs
) -> Iterator[LaunchCommand]:
    gemm_out = out.new_empty(len(out), sum(args.output_sizes)) if args.gated else out
    for i, out_slice in enumerate(gemm_out.split(args.output_sizes, 1)):
        bias = args.biases[i] if args.biases else None
        yield Call(_run_cublas, out_slice, x, args.weights[i], bias)
    if args.gated:
        yield from launch_silu_and_mul(gpu, out, gemm_out)
    if args.residual is not None:
        yield create_reduce_launch(out, out[None], args._replace(biases=None))


def _run_cublas(out: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None) -> None:
    if out.dtype == x.dtype:
        if bias is None:
            torch.mm(x, weight.T, out=out)
        else:
            torch.addmm(bias, x, weight.T, out=out)
        return
    if x.is_cuda:
        torch.mm(x, weight.T, out.dtype, out=out)
    else:  # under Triton's interpreter: only CUDA's `mm` has an `out_dtype`
        torch.mm(x.float(), weight.T.float(), out=out)
    if bias is not None:
        out += bias
