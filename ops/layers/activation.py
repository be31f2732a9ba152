"""SiLU-and-multiply (SwiGLU)."""

from collections.abc import Iterator

import torch
import triton
import triton.language as tl
from torch import Tensor

from hotloop.fake_impls import layers as fake
from hotloop.ops.launch import DeviceProperties, Launch
from hotloop.ops.layers import sample_inputs
from hotloop.ops.overlap import await_inputs
from hotloop.ops.registry import define


def compute_silu_and_mul(x: Tensor) -> Tensor:
    gate, up = x.tensor_split(2, dim=-1)
    return torch.nn.functional.silu(gate) * up


@triton.jit
def apply_silu_gate(gate, up):
    """Return `silu(gate) * up` in the inputs' dtype, rounded where PyTorch rounds."""
    gate_fp32 = gate.to(tl.float32)
    silu = (gate_fp32 * tl.sigmoid(gate_fp32)).to(gate.dtype)
    return (silu.to(tl.float32) * up.to(tl.float32)).to(gate.dtype)


@triton.jit
def _silu_and_mul_kernel(
    out, x, X_STRIDE: tl.constexpr, N: tl.constexpr, BLOCK_N: tl.constexpr, PDL: tl.constexpr
):
    """`X_STRIDE` and `N` are constexprs, so loads are vectorized even if 16 divides neither."""
    TILES_PER_ROW: tl.constexpr = triton.cdiv(N, BLOCK_N)
    row = (tl.program_id(0) // TILES_PER_ROW).to(tl.int64)
    columns = tl.program_id(0) % TILES_PER_ROW * BLOCK_N + tl.arange(0, BLOCK_N)
    mask = columns < N
    await_inputs(PDL)
    gate = tl.load(x + row * X_STRIDE + columns, mask)
    up = tl.load(x + row * X_STRIDE + N + columns, mask)
    tl.store(out + row * N + columns, apply_silu_gate(gate, up), mask)


def launch_silu_and_mul(gpu: DeviceProperties, out: Tensor, x: Tensor) -> Iterator[Launch]:
    row_count, n = out.shape
    block_n = gpu.choose(1024, 512, 2048)
    grid = (row_count * triton.cdiv(n, block_n),)
    yield Launch(
        _silu_and_mul_kernel, grid, out=out, x=x, X_STRIDE=x.stride(0), N=n, BLOCK_N=block_n
    )


silu_and_mul = define(
    fake.silu_and_mul,
    reference=compute_silu_and_mul,
    launch=launch_silu_and_mul,
    inputs=sample_inputs.create_silu_and_mul_inputs,
    samples=sample_inputs.SILU_AND_MUL_SAMPLES,
    benchmarks=sample_inputs.SILU_AND_MUL_BENCHMARKS,
)
