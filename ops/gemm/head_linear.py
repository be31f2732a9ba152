"""A batched GEMM with one small float matrix per attention head. A tile spans all of K."""

from collections.abc import Iterator
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from hotloop.fake_impls import mla as fake
from hotloop.ops.gemm import sample_inputs
from hotloop.ops.gemm.config import GemmProblem
from hotloop.ops.gemm.heuristics import select_per_head_config
from hotloop.ops.launch import Call, DeviceProperties, Launch, LaunchCommand
from hotloop.ops.overlap import await_inputs
from hotloop.ops.registry import define

MAX_TRITON_ROWS = 2048  # tokens times heads. Above this, cuBLAS is faster.


def compute_head_linear(x: Tensor, weight: Tensor, settled: bool = False) -> Tensor:
    return torch.einsum("thk,hnk->thn", x, weight)


@triton.jit
def compute_head_tile(
    out, x_rows, row_mask, weight, stride, tile, N, K, BLOCK_N, BLOCK_K, SETTLED, PDL
):
    """Run the PDL wait, and store one tile of `x_rows @ weight.T` at the row pointers `out`.

    `row_mask` masks the rows, and `weight` is [N, K].
    """
    channels = tile * BLOCK_N + tl.arange(0, BLOCK_N)
    columns = tl.arange(0, BLOCK_K)[None, :]
    if not SETTLED:
        await_inputs(PDL)
    weight_rows = weight + channels.to(tl.int64)[:, None] * stride
    w = tl.load(weight_rows + columns, (channels < N)[:, None] & (columns < K), 0.0)
    if SETTLED:
        await_inputs(PDL)
    x = tl.load(x_rows[:, None] + columns, row_mask[:, None] & (columns < K), 0.0)
    y = tl.dot(x, w.T, input_precision="ieee")
    tl.store(out[:, None] + channels[None, :], y, row_mask[:, None] & (channels < N)[None, :])


@triton.jit(do_not_specialize=["token_count"])
def _head_linear_kernel(
    out,
    x,
    x_strides,
    weight,
    weight_strides,
    token_count,
    HEAD_COUNT: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    SETTLED: tl.constexpr,
    PDL: tl.constexpr,
):
    N_TILE_COUNT: tl.constexpr = triton.cdiv(N, BLOCK_N)
    tile_n = tl.program_id(0) % N_TILE_COUNT
    head = tl.program_id(1).to(tl.int64)
    tokens = (tl.program_id(0) // N_TILE_COUNT).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)
    out += (tokens * HEAD_COUNT + head) * N
    x += tokens * x_strides[0] + head * x_strides[1]
    weight += head * weight_strides[0]
    row_mask = tokens < token_count
    compute_head_tile(
        out, x, row_mask, weight, weight_strides[1], tile_n, N, K, BLOCK_N, BLOCK_K, SETTLED, PDL
    )


def select_head_tile(tokens: int, weight: Tensor) -> dict[str, Any]:
    """Return the constexprs of a kernel that calls `compute_head_tile` with `weight` [H, N, K]."""
    head_count, n, k = weight.shape
    config = select_per_head_config(GemmProblem(tokens, n, k, operand_size=weight.itemsize))
    return dict(
        HEAD_COUNT=head_count,
        N=n,
        K=k,
        BLOCK_M=config.block_m,
        BLOCK_N=config.block_n,
        BLOCK_K=config.block_k,
    )


def create_bmm_call(out: Tensor, x: Tensor, weight: Tensor) -> Call:
    return Call(torch.bmm, x.transpose(0, 1), weight.mT, out=out.transpose(0, 1))


def launch_head_linear(
    gpu: DeviceProperties, out: Tensor, x: Tensor, weight: Tensor, settled: bool
) -> Iterator[LaunchCommand]:
    token_count, head_count, n = out.shape
    if token_count * head_count > MAX_TRITON_ROWS:
        yield create_bmm_call(out, x, weight)
        return
    tile = select_head_tile(token_count, weight)
    yield Launch(
        _head_linear_kernel,
        (triton.cdiv(token_count, tile["BLOCK_M"]) * triton.cdiv(n, tile["BLOCK_N"]), head_count),
        out=out,
        x=x,
        x_strides=x.stride()[:2],
        weight=weight,
        weight_strides=weight.stride()[:2],
        token_count=token_count,
        SETTLED=settled,
        **tile,
    )


head_linear = define(
    fake.head_linear,
    reference=compute_head_linear,
    launch=launch_head_linear,
    inputs=sample_inputs.create_head_linear_inputs,
    samples=sample_inputs.HEAD_LINEAR_SAMPLES,
    benchmarks=sample_inputs.HEAD_LINEAR_BENCHMARKS,
)
