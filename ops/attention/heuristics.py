"""Tile selection: the shape tuned on an H100, reduced until it fits the GPU's shared memory."""

from dataclasses import dataclass, replace

import triton
from torch import Tensor

from hotloop.ops.attention.config import CacheLayout
from hotloop.ops.launch import DeviceProperties

_MIN_BLOCK = 16  # the smallest reduction dimension of `tl.dot`
_LARGE_SHARED_MEMORY = 225 << 10


@dataclass(frozen=True)
class TileConfig:
    block_m: int  # query rows per program
    block_n: int  # KV tokens per iteration
    num_warps: int
    num_stages: int
    max_registers: int | None = None
    programs_per_sm: int = 4


def select_prefill_tile(gpu: DeviceProperties, q: Tensor, k_cache: Tensor) -> TileConfig:
    head_size = q.shape[2]
    is_low_precision = q.itemsize == 2 and k_cache.itemsize <= 2
    if head_size <= 128 and is_low_precision:
        return TileConfig(block_m=64, block_n=64, num_warps=4, num_stages=3)
    if head_size <= 256:
        return TileConfig(block_m=64, block_n=32, num_warps=4, num_stages=2)
    fits_large_tile = head_size <= 576 and gpu.shared_memory > _LARGE_SHARED_MEMORY
    if fits_large_tile and is_low_precision and q.dtype == k_cache.dtype:
        return TileConfig(block_m=64, block_n=64, num_warps=8, num_stages=2)
    return TileConfig(block_m=32, block_n=16, num_warps=8, num_stages=2)


def select_decode_tile(gpu: DeviceProperties, q: Tensor, k_cache: Tensor) -> TileConfig:
    _, _, kv_head_count, head_size = k_cache.shape
    block_m = min(triton.next_power_of_2(q.shape[1] // kv_head_count), 16)
    if head_size <= 256:
        is_small = head_size <= 128 and q.itemsize == 2 and k_cache.itemsize <= 2
        return TileConfig(
            block_m,
            block_n=64,
            num_warps=4,
            num_stages=3 if k_cache.itemsize == 1 else 2,
            max_registers=128 if is_small else None,  # lets four programs share an SM
        )
    if head_size * k_cache.itemsize > 1200:
        return TileConfig(block_m, block_n=32, num_warps=4, num_stages=2, programs_per_sm=2)
    if q.itemsize == 2 and gpu.shared_memory > _LARGE_SHARED_MEMORY:
        # One program per SM gives fewer splits, whose partial results are large.
        return TileConfig(block_m, block_n=64, num_warps=8, num_stages=3, programs_per_sm=1)
    return TileConfig(block_m, block_n=32, num_warps=4, num_stages=3, programs_per_sm=2)


def estimate_shared_memory(
    gpu: DeviceProperties, tile: TileConfig, layouts: tuple[CacheLayout, ...]
) -> int:
    """Return an upper bound in bytes. `layouts` is K's, then V's unless the cache is latent."""
    operand_sizes = [layout.operand_dtype.primitive_bitwidth // 8 for layout in layouts]
    widths = [sum(columns.block_size for columns in layout.operand_ranges) for layout in layouts]
    query_bytes = tile.block_m * widths[0] * operand_sizes[0]
    probability_bytes = tile.block_m * tile.block_n * operand_sizes[-1]
    total_bytes = query_bytes + probability_bytes
    for layout, width, operand_size in zip(layouts, widths, operand_sizes, strict=True):
        element_count = tile.block_n * width
        total_bytes += (tile.num_stages - 1) * element_count * layout.itemsize
        # An operand needs a buffer of its own if it is converted or not pipelined, and if an
        # asynchronous MMA (Hopper, data center Blackwell) reads it while the next tile arrives.
        is_async_mma = 90 <= gpu.capability < 120 and tile.block_m >= 64 and operand_size == 2
        if is_async_mma or layout.itemsize != operand_size or tile.num_stages == 1:
            total_bytes += element_count * operand_size
    if 100 <= gpu.capability < 120 and tile.block_m >= 64 and widths[-1] > 256:
        total_bytes += 64 << 10  # Triton 3.6 converts the layout of so wide an accumulator
    return total_bytes


def fit_shared_memory(
    gpu: DeviceProperties, tile: TileConfig, layouts: tuple[CacheLayout, ...]
) -> TileConfig:
    """Reduce `tile` until it fits. The smallest tile of the largest head takes 81 KB."""
    while estimate_shared_memory(gpu, tile, layouts) > gpu.shared_memory:
        if tile.block_n > _MIN_BLOCK:
            tile = replace(tile, block_n=tile.block_n // 2)
        elif tile.block_m > _MIN_BLOCK:
            tile = replace(tile, block_m=tile.block_m // 2)
        elif tile.num_stages > 1:
            tile = replace(tile, num_stages=tile.num_stages - 1)
        else:
            raise RuntimeError(
                f"no attention tile fits in shared_memory={gpu.shared_memory} bytes per program"
            )
    return tile
