"""RMSNorm, with or without a residual."""

from collections.abc import Generator, Iterator

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents

from hotloop.fake_impls import layers as fake
from hotloop.ops.launch import Call, DeviceProperties, Launch, LaunchCommand
from hotloop.ops.layers import sample_inputs
from hotloop.ops.overlap import await_inputs, prefetch
from hotloop.ops.registry import define

# Only the programs of the first rows start while the previous kernel runs.
_PREFETCHED_ROW_COUNT = tl.constexpr(256)


def compute_rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return (weight * torch.rms_norm(x, weight.shape, None, eps)).to(x.dtype)


def compute_add_rms_norm(
    x: Tensor, residual: Tensor, weight: Tensor, eps: float
) -> tuple[Tensor, Tensor]:
    residual_out = x + residual
    return compute_rms_norm(residual_out, weight, eps), residual_out


@triton.jit
def add_residual(x, residual):
    return (x.to(tl.float32) + residual.to(tl.float32)).to(x.dtype)


@triton.jit
def compute_squares(x):
    x_fp32 = x.to(tl.float32)
    return x_fp32 * x_fp32


@triton.jit
def apply_rms_norm(x, mean_square, weight, eps):
    """Return the RMSNorm of `x` in its dtype, rounded where transformers rounds."""
    normalized = (x.to(tl.float32) * tl.rsqrt(mean_square + eps)).to(x.dtype)
    return (normalized.to(tl.float32) * weight.to(tl.float32)).to(x.dtype)


@triton.jit(do_not_specialize=["row_count", "head_count"])
def _rms_norm_kernel(
    out,
    residual_out,
    x,
    x_strides,
    residual,
    residual_strides,
    weight,
    eps,
    row_count,
    head_count,
    N: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    PDL: tl.constexpr,
):
    """Normalize `BLOCK_M` rows of `x` [tokens, head_count, N]. The outputs are contiguous."""
    if PDL:
        gdc_launch_dependents()  # the next kernel can load its weights meanwhile
    rows = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    tokens = (rows // head_count).to(tl.int64)
    heads = (rows % head_count).to(tl.int64)
    columns = tl.arange(0, BLOCK_N)[None, :]
    mask = (rows < row_count) & (columns < N)
    out_offsets = rows.to(tl.int64) * N + columns
    if residual is not None:  # usually written several kernels earlier
        residual += tokens * residual_strides[0] + heads * residual_strides[1]
        sectors = tl.arange(0, max(BLOCK_N // 16, 1))[None, :] * 16
        prefetch(
            residual + sectors,
            PDL,
            (rows < row_count) & (rows < _PREFETCHED_ROW_COUNT) & (sectors < N),
        )
    await_inputs(PDL)
    gamma = tl.load(weight + columns, columns < N)
    values = tl.load(x + tokens * x_strides[0] + heads * x_strides[1] + columns, mask, 0.0)
    if residual is not None:
        values = add_residual(values, tl.load(residual + columns, mask, 0.0))
        tl.store(residual_out + out_offsets, values, mask)
    mean_square = tl.sum(compute_squares(values), 1, keep_dims=True) / N
    tl.store(out + out_offsets, apply_rms_norm(values, mean_square, gamma, eps), mask)


def view_or_copy(x: Tensor, *shape: int) -> Generator[LaunchCommand, None, Tensor]:
    """`reshape` for a launcher: view `x` as `shape`, after a copy if its strides allow no view."""
    try:
        return x.view(shape)
    except RuntimeError:
        contiguous = x.new_empty(x.shape)
        yield Call(Tensor.copy_, contiguous, x)
        return contiguous.view(shape)


def launch_add_rms_norm(
    gpu: DeviceProperties,
    outs: tuple[Tensor, Tensor | None],
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor,
    eps: float,
) -> Iterator[LaunchCommand]:
    out, residual_out = outs
    n = x.shape[-1]
    row_count = x.numel() // n
    if not row_count:
        return
    # Two strides address the heads in a slice of a merged QKV projection.
    head_count = x.shape[-2] if x.dim() > 2 else 1
    x = yield from view_or_copy(x, -1, head_count, n)
    if residual is not None:
        residual = yield from view_or_copy(residual, -1, head_count, n)
    block_n = triton.next_power_of_2(n)
    block_m = max(1024 // block_n, 1)
    yield Launch(
        _rms_norm_kernel,
        (triton.cdiv(row_count, block_m),),
        out=out,
        residual_out=residual_out,
        x=x,
        x_strides=x.stride()[:2],
        residual=residual,
        residual_strides=None if residual is None else residual.stride()[:2],
        weight=weight,
        eps=eps,
        row_count=row_count,
        head_count=head_count,
        N=n,
        BLOCK_M=block_m,
        BLOCK_N=block_n,
        num_warps=min(max(block_n // 512, 4), 16),
    )


def launch_rms_norm(
    gpu: DeviceProperties, out: Tensor, x: Tensor, weight: Tensor, eps: float
) -> Iterator[LaunchCommand]:
    return launch_add_rms_norm(gpu, (out, None), x, residual=None, weight=weight, eps=eps)


rms_norm = define(
    fake.rms_norm,
    reference=compute_rms_norm,
    launch=launch_rms_norm,
    inputs=sample_inputs.create_rms_norm_inputs,
    samples=sample_inputs.RMS_NORM_SAMPLES,
    benchmarks=sample_inputs.RMS_NORM_BENCHMARKS,
)
add_rms_norm = define(
    fake.add_rms_norm,
    reference=compute_add_rms_norm,
    launch=launch_add_rms_norm,
    inputs=sample_inputs.create_add_rms_norm_inputs,
    samples=sample_inputs.RMS_NORM_SAMPLES,
    benchmarks=sample_inputs.RMS_NORM_BENCHMARKS,
)
