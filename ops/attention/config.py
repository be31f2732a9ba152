"""The compile-time configuration of the attention kernels."""

from dataclasses import dataclass
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from hotloop.ops.kv_cache.addressing import get_scale_stride, view_for_kernel
from hotloop.ops.launch import DeviceProperties


@dataclass(frozen=True)
class ColumnRange:
    """The columns `range(start, stop, step)` of a head, in a tile of `block_size` columns."""

    start: int
    stop: int
    step: int
    block_size: int


@dataclass(frozen=True)
class CacheLayout:
    """How K or V is loaded, and the dtype in which it is multiplied."""

    strides: tuple[int, ...]  # of a page, a token and a head
    itemsize: int  # of one cached value
    scale_stride: int | None
    load_ranges: tuple[ColumnRange, ...]  # in elements of the view that the kernel receives
    operand_ranges: tuple[ColumnRange, ...]  # in cached values. A packed load gives two.
    is_packed: bool  # whether two FP8 values are loaded as one 16-bit word
    float8_format: str | None
    has_native_e4m3: bool
    has_packed_conversion: bool  # whether one instruction converts two e4m3 values to fp16
    operand_dtype: Any


@dataclass(frozen=True)
class AttentionConfig:
    kv_head_count: int
    group_size: int  # query heads per KV head
    value_size: int
    page_size: int
    block_m: int  # query rows per program
    block_n: int  # KV tokens per iteration
    segment_size: int  # consecutive tokens of a tile that share one block table lookup
    is_decode: bool
    window: int | None
    k_layout: CacheLayout
    v_layout: CacheLayout
    is_latent: bool  # whether the values are the leading columns of the keys
    table_entry_stride: int
    seq_lens_stride: int
    query_starts_stride: int | None


def _select_operand_dtype(q: Tensor, cache: Tensor) -> Any:
    if q.dtype == cache.dtype == torch.bfloat16:
        return tl.bfloat16
    if q.itemsize == 2 and (cache.itemsize == 1 or cache.dtype == torch.float16):
        return tl.float16  # represents every FP8 value exactly
    return tl.float32


def create_cache_layout(
    gpu: DeviceProperties,
    q: Tensor,
    cache: Tensor,
    scale: Tensor | None,
    column_stops: tuple[int, ...],
    allow_packing: bool,
) -> tuple[Tensor, CacheLayout]:
    """Return the kernel's view of `cache`, and its layout in ranges that end at `column_stops`.

    With `allow_packing`, FP8 values are loaded as 16-bit words if all offsets are even, because
    only 16-bit tiles can be transposed between shared memory and the tensor cores.
    """
    is_float8 = cache.itemsize == 1
    float8_format = str(cache.dtype).removeprefix("torch.float8_") if is_float8 else None
    operand_dtype = _select_operand_dtype(q, cache)
    offsets = (*column_stops, cache.shape[3], *cache.stride()[:3], cache.storage_offset())
    is_packed = allow_packing and is_float8 and all(offset % 2 == 0 for offset in offsets)
    view = cache.view(torch.int16) if is_packed else view_for_kernel(cache, gpu)
    pack_factor = 2 if is_packed else 1

    load_ranges, operand_ranges = [], []
    for start, stop in zip((0, *column_stops), column_stops, strict=False):
        if stop > start:
            block_size = max(triton.next_power_of_2((stop - start) // pack_factor), 16)
            load_ranges.append(
                ColumnRange(start // pack_factor, stop // pack_factor, 1, block_size)
            )
            for byte_index in range(pack_factor):
                operand_ranges.append(
                    ColumnRange(start + byte_index, stop, pack_factor, block_size)
                )
    is_e4m3_to_fp16 = float8_format == "e4m3fn" and operand_dtype == tl.float16
    return view, CacheLayout(
        strides=view.stride()[:3],
        itemsize=cache.itemsize,
        scale_stride=get_scale_stride(scale),
        load_ranges=tuple(load_ranges),
        operand_ranges=tuple(operand_ranges),
        is_packed=is_packed,
        float8_format=float8_format,
        has_native_e4m3=gpu.capability >= 89,
        has_packed_conversion=gpu.capability >= 90 and is_e4m3_to_fp16,
        operand_dtype=operand_dtype,
    )
