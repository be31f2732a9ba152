"""Random arguments, test samples and benchmark cases of the norm and activation ops."""

from typing import Any

import torch
from torch import Tensor


def create_rms_norm_inputs(
    device: torch.device,
    rows: int,
    shape: tuple[int, ...] = (96,),
    dtype: torch.dtype = torch.bfloat16,
    padding: int = 0,
) -> tuple[Tensor, Tensor, float]:
    """`x` is [rows, *shape], sliced from a tensor that is `padding` larger in dimension 1."""
    padded = torch.randn(rows, shape[0] + padding, *shape[1:], dtype=dtype, device=device)
    weight = torch.randn(shape[-1], dtype=dtype, device=device)
    return padded[:, : shape[0]], weight, 1e-5


def create_add_rms_norm_inputs(
    device: torch.device, rows: int, **variant: Any
) -> tuple[Tensor, Tensor, Tensor, float]:
    x, weight, eps = create_rms_norm_inputs(device, rows, **variant)
    residual = torch.randn(x.shape, dtype=x.dtype, device=device)
    return x, residual, weight, eps


RMS_NORM_SAMPLES: dict[str, dict[str, Any]] = {
    "typical": dict(rows=5),
    "empty": dict(rows=0),
    "odd_strided_fp32": dict(rows=3, shape=(1031,), padding=3, dtype=torch.float32),
    "one_token_fp16": dict(rows=1, dtype=torch.float16),
    "strided_heads": dict(rows=7, shape=(3, 64), padding=2),
    "unviewable": dict(rows=2, shape=(3, 2, 16), padding=1),
}
RMS_NORM_BENCHMARKS = {
    **{f"{rows}x4096": dict(rows=rows, shape=(4096,)) for rows in (1, 64, 8192)},
    "777x2880_strided_fp16": dict(rows=777, shape=(2880,), padding=8, dtype=torch.float16),
    "100x14x80_heads": dict(rows=100, shape=(14, 80), padding=4),
}


def create_silu_and_mul_inputs(
    device: torch.device,
    rows: int,
    n: int = 96,
    dtype: torch.dtype = torch.bfloat16,
    padding: int = 0,
) -> tuple[Tensor]:
    padded = torch.randn(rows, 2 * n + padding, dtype=dtype, device=device)
    return (padded[:, : 2 * n],)


SILU_AND_MUL_SAMPLES = {
    "typical": dict(rows=5),
    "empty": dict(rows=0),
    "odd_strided_fp32": dict(rows=3, n=1031, padding=3, dtype=torch.float32),
    "one_token_fp16": dict(rows=1, dtype=torch.float16),
}
SILU_AND_MUL_BENCHMARKS = {
    **{f"{rows}x3072": dict(rows=rows, n=3072) for rows in (1, 64, 8192)},
    "777x4900_strided_fp16": dict(rows=777, n=4900, padding=8, dtype=torch.float16),
}
