"""The linear layers of a mixture of experts, with float or int8 weights."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor

from hotloop.fake_impls import experts as fake
from hotloop.ops.experts import sample_inputs
from hotloop.ops.experts.grouped_gemm import expand_to_assignments, launch_expert_gemm
from hotloop.ops.gemm.arguments import FusedLinearArgs
from hotloop.ops.gemm.int8_linear import compute_int8_linear
from hotloop.ops.gemm.int8_math import InputQuantization
from hotloop.ops.gemm.weight_formats import FLOAT, INT8
from hotloop.ops.launch import DeviceProperties, LaunchCommand
from hotloop.ops.layers import activation, norm
from hotloop.ops.registry import define


def compute_expert_linear(
    x: Tensor,
    ids: Tensor,
    weight: Tensor,
    gated: bool,
    weight_scale: Tensor | None,
    input_scale: Tensor | None,
    input_offset: Tensor | None,
    int_bias: Tensor | None,
    levels: float,
    norm_weight: Tensor | None,
    eps: float,
    settled: bool,
) -> Tensor:
    if (ids >= len(weight)).any():
        raise IndexError(
            f"ids must be below {len(weight)}, the number of experts, got {int(ids.max())}"
        )
    if norm_weight is not None:
        x = norm.compute_rms_norm(x, norm_weight, eps)
    x = expand_to_assignments(x, ids)
    y = x.new_zeros(*ids.shape, weight.shape[1])
    for expert in ids[ids >= 0].unique().tolist():
        mask = ids == expert
        if weight_scale is None:
            y[mask] = x[mask] @ weight[expert].T
        else:
            y[mask] = compute_int8_linear(
                x[mask],
                weight[expert],
                weight_scale[expert],
                bias=None,
                input_scale=None if input_scale is None else input_scale[expert],
                input_offset=None if input_offset is None else input_offset[expert],
                int_bias=None if int_bias is None else int_bias[expert],
                levels=levels,
            )
    return activation.compute_silu_and_mul(y) if gated else y


def launch_expert_linear(
    gpu: DeviceProperties,
    out: Tensor,
    x: Tensor,
    ids: Tensor,
    weight: Tensor,
    gated: bool,
    weight_scale: Tensor | None,
    input_scale: Tensor | None,
    input_offset: Tensor | None,
    int_bias: Tensor | None,
    levels: float,
    norm_weight: Tensor | None,
    eps: float,
    settled: bool,
) -> Iterator[LaunchCommand]:
    args = FusedLinearArgs(
        [weight],
        weight_format=FLOAT if weight_scale is None else INT8,
        weight_scales=None if weight_scale is None else (weight_scale,),
        settled=settled,
        norm_weight=norm_weight,
        eps=eps,
        quantization=InputQuantization(input_scale, input_offset, levels),
        int_bias=int_bias,
        gated=gated,
    )
    return launch_expert_gemm(gpu, out, x, ids, args)


def count_traffic_bytes(x: Tensor, ids: Tensor, weight: Tensor, gated: bool, *_: Any) -> int:
    """Only the weights of the selected experts are read."""
    output_width = weight.shape[1] // 2 if gated else weight.shape[1]
    selected_expert_count = len(ids[ids >= 0].unique())
    activation_bytes = (x.numel() + ids.numel() * output_width) * x.itemsize
    return activation_bytes + selected_expert_count * weight[0].nbytes


expert_linear = define(
    fake.expert_linear,
    reference=compute_expert_linear,
    launch=launch_expert_linear,
    inputs=sample_inputs.create_expert_linear_inputs,
    traffic=count_traffic_bytes,
    samples=sample_inputs.EXPERT_LINEAR_SAMPLES,
    benchmarks=sample_inputs.EXPERT_LINEAR_BENCHMARKS,
)
