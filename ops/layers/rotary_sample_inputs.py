"""Random arguments, test samples and benchmark cases of `rope` and `rope_write_kv`."""

from typing import Any

import torch
from torch import Tensor

from hotloop.ops.kv_cache.sample_inputs import create_write_inputs

_POSITION_COUNT = 50
_BF16_CACHE: dict[str, Any] = dict(stored=torch.bfloat16, scales=None)
_QWEN: dict[str, Any] = dict(heads=(16, 8), head_size=128)
_ODD_FP16: dict[str, Any] = dict(rows=777, heads=(14, 2), head_size=80, dtype=torch.float16)


def create_rotary_inputs(
    device: torch.device,
    rows: int,
    heads: tuple[int, int] = (4, 2),
    head_size: int = 32,
    dtype: torch.dtype = torch.bfloat16,
    interleaved: bool = False,
) -> tuple[Tensor, Tensor, Tensor, Tensor, bool]:
    """Return arguments of `rope`, whose `q` and `k` are views of one QKV projection."""
    q_head_count, kv_head_count = heads
    head_counts = [q_head_count, kv_head_count, kv_head_count]
    qkv = torch.randn(rows, sum(head_counts), head_size, dtype=dtype, device=device)
    q, k, _ = qkv.split(head_counts, dim=1)
    angles = 7 * torch.rand(_POSITION_COUNT, head_size // 2, device=device)
    positions = torch.randint(_POSITION_COUNT, (rows,), device=device)
    return q, k, positions, torch.cat([angles.cos(), angles.sin()], dim=1), interleaved


def create_rope_write_inputs(
    device: torch.device,
    rows: int,
    heads: tuple[int, int] = (4, 2),
    head_size: int = 32,
    dtype: torch.dtype = torch.bfloat16,
    interleaved: bool = False,
    qk_norm: bool = True,
    **cache_options: Any,
) -> tuple[Any, ...]:
    """Return arguments of `rope_write_kv`. `cache_options` are those of `create_write_inputs`."""

    def create_norm_weight() -> Tensor | None:
        return torch.randn(head_size, dtype=dtype, device=device) if qk_norm else None

    q, k, positions, cos_sin, _ = create_rotary_inputs(device, rows, heads, head_size, dtype)
    _, v, *cache_args = create_write_inputs(
        device, rows, heads[1], head_size, dtype, **cache_options
    )
    q_weight, k_weight = create_norm_weight(), create_norm_weight()
    return q, k, v, positions, cos_sin, *cache_args, q_weight, k_weight, 1e-5, interleaved


def count_rope_write_bytes(
    q: Tensor, k: Tensor, v: Tensor, positions: Tensor, cos_sin: Tensor, k_cache: Tensor, *_: Any
) -> int:
    return 2 * q.nbytes + 2 * k.numel() * (k.itemsize + k_cache.itemsize)


ROPE_SAMPLES: dict[str, dict[str, Any]] = {
    "typical": dict(rows=5),
    "empty": dict(rows=0),
    "odd_fp32": dict(rows=3, heads=(9, 3), head_size=80, dtype=torch.float32),
    "interleaved_fp16": dict(rows=1, heads=(3, 1), dtype=torch.float16, interleaved=True),
}
ROPE_BENCHMARKS: dict[str, dict[str, Any]] = {
    **{f"{rows}x16+8x128": dict(rows=rows, **_QWEN) for rows in (1, 8192)},
    "777x14+2x80_fp16": _ODD_FP16,
}

ROPE_WRITE_SAMPLES: dict[str, dict[str, Any]] = {
    "typical": dict(rows=5, **_BF16_CACHE),
    "empty": dict(rows=0),
    "fp8_padded": dict(
        rows=6, heads=(9, 3), head_size=64, scales=(3,), index_dtype=torch.int32, padded=True
    ),
    "odd_interleaved_pool": dict(
        rows=1, head_size=20, dtype=torch.float16, interleaved=True, qk_norm=False, form="pool"
    ),
}
ROPE_WRITE_BENCHMARKS: dict[str, dict[str, Any]] = {
    **{
        f"{rows}x16+8x128": dict(rows=rows, slot_count=16384, **_QWEN, **_BF16_CACHE)
        for rows in (1, 64, 8192)
    },
    "777x14+2x80_fp16_fp8": dict(slot_count=2048, **_ODD_FP16),
}
