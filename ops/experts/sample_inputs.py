"""Random arguments, test samples and benchmark cases of the mixture-of-experts ops."""

from typing import Any, Literal

import torch
from torch import Tensor

from hotloop.ops.gemm.sample_inputs import create_int8_parameters


def create_route_experts_inputs(
    device: torch.device,
    rows: int,
    expert_count: int = 64,
    top_k: int = 6,
    dtype: torch.dtype = torch.float32,
    padded: bool = True,
    group_limited: bool = False,
) -> tuple[Any, ...]:
    """Logits are multiples of 1/4, so that they tie. If `padded`, every fourth row is padding."""
    logits = (4 * torch.randn(rows, expert_count + 3, device=device)).round().div(4).to(dtype)
    slots = torch.arange(rows, device=device) % 4 - 1 if padded else None
    arguments = logits[:, :expert_count], top_k, slots
    if not group_limited:
        return arguments
    options = dict(scale=2.5, renormalize=True, groups=8, top_groups=3)
    return *arguments, *options.values()


ROUTE_EXPERTS_SAMPLES = {
    "typical": dict(rows=5),
    "empty": dict(rows=0),
    "all_selected": dict(rows=1, expert_count=3, top_k=3, padded=False),
    "groups_bf16": dict(rows=7, expert_count=160, dtype=torch.bfloat16, group_limited=True),
}
ROUTE_EXPERTS_BENCHMARKS = {
    **{f"{rows}x64": dict(rows=rows, padded=False) for rows in (1, 64, 8192)},
    "777x160_groups": dict(rows=777, expert_count=160, group_limited=True),
}


def create_expert_linear_inputs(
    device: torch.device,
    rows: int,
    top_k: int = 2,
    shape: tuple[int, int, int] = (4, 32, 64),
    dtype: torch.dtype = torch.bfloat16,
    gated: bool = True,
    scheme: Literal["float", "dynamic", "static"] = "float",
    padded: bool = True,
    norm: bool = False,
) -> tuple[Any, ...]:
    """`shape` is the weight's. If `padded`, every third row is padding. `norm` sets `settled` too.

    As in a model, a token's experts share their input if `gated`, and otherwise have one each.
    """
    expert_count, _, k = shape
    x = torch.randn(rows, top_k, k + 16, dtype=dtype, device=device)[:, :, :k]
    ids = torch.rand(rows, expert_count, device=device).topk(top_k).indices.int()
    if padded:
        ids[2::3] = -1
    if scheme == "float":
        weight = torch.randn(shape, dtype=dtype, device=device).div_(k**0.5)
        weight_scale = input_scale = input_offset = int_bias = None
    else:
        parameters = create_int8_parameters(device, shape, static=scheme == "static")
        weight, weight_scale, input_scale, input_offset, int_bias = parameters
    norm_weight = torch.randn(k, dtype=dtype, device=device) if norm else None
    settled = norm
    return (
        x[:, 0] if gated else x,
        ids,
        weight,
        gated,
        weight_scale,
        input_scale,
        input_offset,
        int_bias,
        127.0,
        norm_weight,
        1e-5,
        settled,
    )


EXPERT_LINEAR_SAMPLES = {
    "typical": dict(rows=3, norm=True),
    "gemv": dict(rows=2, norm=True),
    "empty": dict(rows=0),
    "odd_fp32": dict(rows=7, top_k=3, shape=(5, 37, 75), dtype=torch.float32, gated=False),
    "gemv_int8": dict(rows=2, shape=(4, 38, 272), scheme="dynamic"),
    "static_fp16": dict(rows=9, dtype=torch.float16, scheme="static"),
    "gemv_static": dict(rows=1, scheme="static", gated=False),
    "norm_int8": dict(rows=6, scheme="dynamic", norm=True),
    "one_expert": dict(rows=32, top_k=1, shape=(1, 32, 64), norm=True),
    "prefill_int8": dict(rows=600, gated=False, scheme="dynamic"),
}
EXPERT_LINEAR_BENCHMARKS = {
    **{
        f"{rows}x6of64x2816x2048_{scheme}": dict(
            rows=rows, top_k=6, shape=(64, 2816, 2048), scheme=scheme, padded=False
        )
        for scheme in ("float", "dynamic")
        for rows in (1, 64, 4096)
    },
    "300x4of20x1440x2880_fp16": dict(
        rows=300, top_k=4, shape=(20, 1440, 2880), dtype=torch.float16
    ),
}


def create_combine_experts_inputs(
    device: torch.device,
    rows: int,
    top_k: int = 6,
    hidden_size: int = 96,
    dtype: torch.dtype = torch.bfloat16,
    residual: bool = True,
) -> tuple[Tensor, Tensor, Tensor | None]:
    y = torch.randn(rows, top_k + 1, hidden_size, dtype=dtype, device=device)
    weights = torch.rand(rows, top_k, device=device)
    return y[:, :top_k], weights, y[:, top_k].clone() if residual else None


COMBINE_EXPERTS_SAMPLES = {
    "typical": dict(rows=5),
    "empty": dict(rows=0),
    "odd_fp32": dict(rows=1, top_k=1, hidden_size=1031, dtype=torch.float32, residual=False),
}
COMBINE_EXPERTS_BENCHMARKS = {
    **{f"{rows}x6x2048": dict(rows=rows, hidden_size=2048) for rows in (1, 64, 8192)},
    "777x4x2880_fp16": dict(rows=777, top_k=4, hidden_size=2880, dtype=torch.float16),
}
