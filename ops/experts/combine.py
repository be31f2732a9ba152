"""The weighted sum of each token's expert outputs."""

from collections.abc import Iterator

import triton
import triton.language as tl
from torch import Tensor

from hotloop.fake_impls import experts as fake
from hotloop.ops.experts import sample_inputs
from hotloop.ops.launch import DeviceProperties, Launch
from hotloop.ops.layers.norm import add_residual
from hotloop.ops.overlap import launch_dependents_and_wait
from hotloop.ops.registry import define


def compute_combine_experts(y: Tensor, weights: Tensor, residual: Tensor | None) -> Tensor:
    weighted_sum = (y * weights[:, :, None]).sum(1).to(y.dtype)
    return weighted_sum if residual is None else weighted_sum + residual


@triton.jit
def _combine_experts_kernel(
    out,
    y,
    y_strides,
    weights,
    residual,
    residual_stride,
    hidden_size,
    TOP_K: tl.constexpr,
    BLOCK_N: tl.constexpr,
    PDL: tl.constexpr,
):
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    mask = columns < hidden_size
    launch_dependents_and_wait(PDL)
    y += token * y_strides[0]
    accumulator = tl.zeros((BLOCK_N,), tl.float32)
    for top_k_index in tl.static_range(TOP_K):
        weight = tl.load(weights + token * TOP_K + top_k_index)
        expert_output = tl.load(y + columns, mask, 0.0).to(tl.float32)
        accumulator = tl.fma(expert_output, weight, accumulator)
        y += y_strides[1]
    result = accumulator.to(out.dtype.element_ty)
    if residual is not None:
        result = add_residual(result, tl.load(residual + token * residual_stride + columns, mask))
    tl.store(out + token * hidden_size + columns, result, mask)


def launch_combine_experts(
    gpu: DeviceProperties, out: Tensor, y: Tensor, weights: Tensor, residual: Tensor | None
) -> Iterator[Launch]:
    token_count, top_k, hidden_size = y.shape
    block_n = gpu.choose(512, 256) if token_count <= 128 else gpu.choose(1024, 512)
    yield Launch(
        _combine_experts_kernel,
        (token_count, triton.cdiv(hidden_size, block_n)),
        out=out,
        y=y,
        y_strides=y.stride()[:2],
        weights=weights,
        residual=residual,
        residual_stride=None if residual is None else residual.stride(0),
        hidden_size=hidden_size,
        TOP_K=top_k,
        BLOCK_N=block_n,
    )


combine_experts = define(
    fake.combine_experts,
    reference=compute_combine_experts,
    launch=launch_combine_experts,
    inputs=sample_inputs.create_combine_experts_inputs,
    samples=sample_inputs.COMBINE_EXPERTS_SAMPLES,
    benchmarks=sample_inputs.COMBINE_EXPERTS_BENCHMARKS,
)
