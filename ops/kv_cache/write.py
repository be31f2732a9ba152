"""Write new keys and values into a cache."""

from collections.abc import Iterator

import triton
import triton.language as tl
from torch import Tensor

from hotloop.fake_impls import kv_cache as fake
from hotloop.fake_impls.kv_cache_layouts import get_layer_caches
from hotloop.ops.kv_cache import sample_inputs
from hotloop.ops.kv_cache.addressing import (
    check_slot,
    convert_scale,
    get_scale_stride,
    get_slot_offset,
    load_scale,
    view_as_paged,
    view_for_kernel,
)
from hotloop.ops.kv_cache.quantize import count_saturated, quantize_rows, store_quantized
from hotloop.ops.kv_cache.reference_indexing import check_index_range, scatter_rows
from hotloop.ops.launch import DEVICE_ASSERT_OPTIONS, DeviceProperties, Launch
from hotloop.ops.overlap import await_inputs, prefetch
from hotloop.ops.registry import define, define_reference

_ELEMENTS_PER_SECTOR = tl.constexpr(16)  # 16-bit values in the 32 bytes of one prefetch
_SMALL_BATCH_ELEMENTS = 1 << 14


def run_write_kv_reference(
    k: Tensor,
    v: Tensor | None,
    k_cache: Tensor,
    v_cache: Tensor | None,
    slots: Tensor,
    k_scale: Tensor | None,
    v_scale: Tensor | None,
    layer: int | None,
    saturated: Tensor | None,
) -> None:
    k_cache, v_cache = get_layer_caches(k_cache, v_cache, layer)
    check_index_range("slots", slots, k_cache.shape[:-2].numel())
    for rows, cache, scale in (k, k_cache, k_scale), (v, v_cache, v_scale):
        if rows is not None and cache is not None:
            heads = rows if rows.dim() == 3 else rows.unflatten(1, cache.shape[-2:])
            stored = quantize_rows(heads, scale, cache.dtype, slots, saturated)
            scatter_rows(view_as_paged(cache), slots, stored)


@triton.jit
def _get_input_pointers(x, strides, tokens, heads, columns):
    return x + tokens * strides[0] + heads * strides[1] + columns * strides[2]


@triton.jit
def _store_rows(cache, strides, slot, heads, columns, x, scale, mask, PAGE_SIZE: tl.constexpr):
    """Store `x`, and return 1 for each value that saturated."""
    cache += get_slot_offset(slot, strides, PAGE_SIZE)
    pointers = cache + heads * strides[2] + columns * strides[3]
    return store_quantized(pointers, x, scale, mask).to(tl.int32)


@triton.jit(
    do_not_specialize=["token_count", "slot_count"], do_not_specialize_on_alignment=["slots"]
)
def _write_kv_kernel(
    k,
    v,
    k_cache,
    v_cache,
    slots,
    k_scale,
    v_scale,
    saturated,
    k_strides,
    v_strides,
    k_cache_strides,
    v_cache_strides,
    slots_stride,
    k_scale_stride,
    v_scale_stride,
    token_count,
    slot_count,
    PAGE_SIZE: tl.constexpr,
    HEAD_COUNT: tl.constexpr,
    K_HEAD_SIZE: tl.constexpr,
    V_HEAD_SIZE: tl.constexpr,
    BLOCK_R: tl.constexpr,
    BLOCK_D: tl.constexpr,
    PDL: tl.constexpr,
):
    """A row is one head of one token. A program stores `BLOCK_D` columns of `BLOCK_R` rows."""
    first_row = tl.program_id(0).to(tl.int64) * BLOCK_R
    first_slot_pointer = slots + first_row // HEAD_COUNT * slots_stride
    rows = first_row + tl.arange(0, BLOCK_R)[:, None]
    tokens = rows // HEAD_COUNT
    heads = rows % HEAD_COUNT
    row_mask = tokens < token_count
    first_column = tl.program_id(1).to(tl.int64) * BLOCK_D
    SECTOR_COUNT: tl.constexpr = max(BLOCK_D // _ELEMENTS_PER_SECTOR, 1)
    sector_columns = first_column + tl.arange(0, SECTOR_COUNT)[None, :] * _ELEMENTS_PER_SECTOR
    prefetch(first_slot_pointer, PDL)
    k_sectors = _get_input_pointers(k, k_strides, tokens, heads, sector_columns)
    prefetch(k_sectors, PDL, row_mask & (sector_columns < K_HEAD_SIZE))
    if v is not None:
        v_sectors = _get_input_pointers(v, v_strides, tokens, heads, sector_columns)
        prefetch(v_sectors, PDL, row_mask & (sector_columns < V_HEAD_SIZE))
    await_inputs(PDL)

    # No load depends on another, so their latencies overlap.
    columns = first_column + tl.arange(0, BLOCK_D)[None, :]
    k_mask = row_mask & (columns < K_HEAD_SIZE)
    v_mask = row_mask & (columns < V_HEAD_SIZE)
    if HEAD_COUNT % BLOCK_R == 0:  # all rows belong to one token
        slot = tl.load(first_slot_pointer)
    else:
        slot = tl.load(slots + tokens * slots_stride, row_mask, other=-1)
    slot = slot.to(tl.int64)
    keys = tl.load(_get_input_pointers(k, k_strides, tokens, heads, columns), k_mask)
    k_scale_value = load_scale(k_scale, k_scale_stride, heads, row_mask)
    if v is not None:
        values = tl.load(_get_input_pointers(v, v_strides, tokens, heads, columns), v_mask)
        v_scale_value = load_scale(v_scale, v_scale_stride, heads, row_mask)

    is_valid_slot = check_slot(slot, slot_count)
    k_mask &= is_valid_slot
    saturated_counts = _store_rows(
        k_cache, k_cache_strides, slot, heads, columns, keys, k_scale_value, k_mask, PAGE_SIZE
    )
    if v is not None:
        v_mask &= is_valid_slot
        saturated_counts += _store_rows(
            v_cache, v_cache_strides, slot, heads, columns, values, v_scale_value, v_mask, PAGE_SIZE
        )
    count_saturated(saturated, saturated_counts)


def launch_write_kv(
    gpu: DeviceProperties,
    out: None,
    k: Tensor,
    v: Tensor | None,
    k_cache: Tensor,
    v_cache: Tensor | None,
    slots: Tensor,
    k_scale: Tensor | None,
    v_scale: Tensor | None,
    layer: int | None,
    saturated: Tensor | None,
) -> Iterator[Launch]:
    k_cache, v_cache = get_layer_caches(k_cache, v_cache, layer)
    k_cache = view_for_kernel(k_cache, gpu)
    page_count, page_size, head_count, k_head_size = k_cache.shape
    token_count = len(k)
    k = k.view(token_count, head_count, k_head_size)
    v_head_size = 0
    if v is not None and v_cache is not None:
        v_cache = view_for_kernel(v_cache, gpu)
        v_head_size = v_cache.shape[-1]
        v = v.view(token_count, head_count, v_head_size)
    head_size = max(k_head_size, v_head_size, 1)
    padded_head_size = triton.next_power_of_2(head_size)
    # A thread's divisions run serially, so a small batch is spread over more threads.
    padded_element_count = triton.next_power_of_2(token_count) * head_count * padded_head_size
    is_small_batch = padded_element_count <= _SMALL_BATCH_ELEMENTS
    elements_per_program = gpu.choose(256 if is_small_batch else 1024, 512)
    block_d = min(padded_head_size, elements_per_program)
    block_r = elements_per_program // block_d
    yield Launch(
        _write_kv_kernel,
        (triton.cdiv(token_count * head_count, block_r), triton.cdiv(head_size, block_d)),
        k=k,
        v=v,
        k_cache=k_cache,
        v_cache=v_cache,
        slots=slots,
        k_scale=k_scale,
        v_scale=v_scale,
        saturated=saturated,
        k_strides=k.stride(),
        v_strides=None if v is None else v.stride(),
        k_cache_strides=k_cache.stride(),
        v_cache_strides=None if v_cache is None else v_cache.stride(),
        slots_stride=slots.stride(0),
        k_scale_stride=get_scale_stride(k_scale),
        v_scale_stride=get_scale_stride(v_scale),
        token_count=token_count,
        slot_count=page_count * page_size,
        PAGE_SIZE=page_size,
        HEAD_COUNT=head_count,
        K_HEAD_SIZE=k_head_size,
        V_HEAD_SIZE=v_head_size,
        BLOCK_R=block_r,
        BLOCK_D=block_d,
        **DEVICE_ASSERT_OPTIONS,
    )


_write_kv = define(
    fake.write_kv,
    reference=run_write_kv_reference,
    launch=launch_write_kv,
    inputs=sample_inputs.create_write_inputs,
    samples=sample_inputs.WRITE_SAMPLES,
    benchmarks=sample_inputs.WRITE_BENCHMARKS,
    mutates=("k_cache", "v_cache", "saturated"),
    exact=True,
    traffic=sample_inputs.count_write_bytes,
)
_write_kv_reference = define_reference("write_kv")


def write_kv(
    k: Tensor,
    v: Tensor | None,
    k_cache: Tensor,
    v_cache: Tensor | None,
    slots: Tensor,
    k_scale: Tensor | float | None = None,
    v_scale: Tensor | float | None = None,
    layer: int | None = None,
    saturated: Tensor | None = None,
) -> None:
    k_scale = convert_scale(k_scale, k_cache)
    v_scale = convert_scale(v_scale, k_cache)
    _write_kv(k, v, k_cache, v_cache, slots, k_scale, v_scale, layer, saturated)


write_kv.__doc__ = fake.write_kv.__doc__


def fused_fp8_set_kv_buffer(
    k: Tensor,
    v: Tensor | None,
    k_cache: Tensor,
    v_cache: Tensor | None,
    cache_loc: Tensor,
    k_scale: Tensor | float | None = None,
    v_scale: Tensor | float | None = None,
    page_size: int = 16,
    use_triton: bool = True,
) -> None:
    """`write_kv` with SGLang's signature. `use_triton=False` runs the PyTorch reference."""
    if isinstance(k_cache, Tensor) and k_cache.dim() == 4 and k_cache.shape[1] != page_size:
        raise ValueError(
            f"page_size is {page_size}, but k_cache has a page size of {k_cache.shape[1]}"
        )
    k_scale = convert_scale(k_scale, k_cache)
    v_scale = convert_scale(v_scale, k_cache)
    op = _write_kv if use_triton else _write_kv_reference
    op(k, v, k_cache, v_cache, cache_loc, k_scale, v_scale)
