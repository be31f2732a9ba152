"""Slot and scale addressing for every cache layout."""

from numbers import Real
from typing import Any, cast

import torch
import triton
import triton.language as tl
from torch import Tensor

from hotloop.ops.launch import DeviceProperties


def convert_scale(scale: Any, cache: Tensor) -> Tensor | None:
    """Convert a number to a tensor by a fill, which a CUDA graph can capture, unlike a host copy.

    Any other value is returned as it is, so that the op names an argument of the wrong type.
    """
    if scale is None or isinstance(scale, Tensor):
        return scale
    if isinstance(scale, (Real, torch.SymFloat)) and isinstance(cache, Tensor):
        return torch.full((), cast(float, scale), dtype=torch.float32, device=cache.device)
    return scale


def get_scale_stride(scale: Tensor | None) -> int | None:
    """Return the stride of per-head scales, or None if all heads share one scale."""
    return None if scale is None or scale.numel() == 1 else scale.stride(0)


@triton.jit
def load_scale(scale, stride, heads, mask):
    """Return the fp32 scales of `heads`, or a scalar if `stride` (`get_scale_stride`) is None."""
    if scale is None:
        value = 1.0
    elif stride is None:
        value = tl.load(scale).to(tl.float32)
    else:
        value = tl.load(scale + heads * stride, mask, other=1.0).to(tl.float32)
    return value


def view_as_paged(cache: Tensor) -> Tensor:
    """View a cache as [pages, page_size, H, D]. A [slots, H, D] cache gets a page size of 1."""
    return cache if cache.dim() == 4 else cache.unsqueeze(1)


def view_for_kernel(cache: Tensor, gpu: DeviceProperties) -> Tensor:
    """Return `view_as_paged(cache)`, as uint8 if it is e4m3, which Triton lacks before sm_89."""
    if cache.dtype == torch.float8_e4m3fn and gpu.capability < 89:
        cache = cache.view(torch.uint8)
    return view_as_paged(cache)


@triton.jit
def get_slot_offset(slot, strides, PAGE_SIZE: tl.constexpr):
    """Return the offset of a non-negative int64 `slot` in a paged cache with `strides`."""
    return slot // PAGE_SIZE * strides[0] + slot % PAGE_SIZE * strides[1]


@triton.jit
def check_slot(slot, slot_count):
    """Assert `slot < slot_count`, and return whether `slot` is in range and so not padding.

    The launch needs `DEVICE_ASSERT_OPTIONS`.
    """
    tl.device_assert(slot < slot_count, "slot index out of range for the KV cache")
    return (slot >= 0) & (slot < slot_count)
