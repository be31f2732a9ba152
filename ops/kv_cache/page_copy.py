"""Copy pages between per-layer caches and page-first buffers, for all layers in one launch."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from hotloop.fake_impls import kv_cache as fake
from hotloop.fake_impls.kv_cache_layouts import get_paged_layers
from hotloop.ops.kv_cache import sample_inputs
from hotloop.ops.kv_cache.addressing import get_slot_offset
from hotloop.ops.kv_cache.reference_indexing import (
    INTEGER_DTYPES,
    check_index_range,
    scatter_rows,
    view_as_integers,
)
from hotloop.ops.launch import DEVICE_ASSERT_OPTIONS, DeviceProperties, Launch
from hotloop.ops.overlap import await_inputs, prefetch
from hotloop.ops.plan import is_on_host
from hotloop.ops.registry import define

_MAX_WORD_BYTES = 4
_WORDS_PER_PREFETCH = tl.constexpr(16)


def run_page_copy_reference(
    k_layers: Sequence[Tensor],
    v_layers: Sequence[Tensor] | None,
    first_slots: Tensor,
    k_pages: Tensor,
    v_pages: Tensor | None,
    page_indices: Tensor | None,
    *,
    is_gather: bool,
) -> None:
    device = first_slots.device
    page_size = k_pages.shape[1]
    slot_count = get_paged_layers(k_layers, k_pages)[0].shape[:2].numel()
    if page_indices is None:
        page_indices = torch.arange(len(first_slots), device=device)
    is_valid = (first_slots >= 0) & (page_indices >= 0)
    first_slots = torch.where(is_valid, first_slots, -1)
    page_indices = torch.where(is_valid, page_indices, -1)
    check_index_range("first_slots", first_slots, max(slot_count - page_size + 1, 0))
    check_index_range("page_indices", page_indices, len(k_pages))
    if slot_count < page_size or not len(k_pages):  # the checks have passed, so all is padding
        return
    slots = first_slots[:, None] + torch.arange(page_size, device=device)
    slots = torch.where(is_valid[:, None], slots, -1)
    for layers, pages in (k_layers, k_pages), (v_layers, v_pages):
        if layers is None or pages is None:
            continue
        for layer_index, cache in enumerate(get_paged_layers(layers, pages)):
            if is_gather:
                rows = view_as_integers(cache)[slots // cache.shape[1], slots % cache.shape[1]]
                scatter_rows(pages[:, None, :, layer_index], page_indices, rows)
            else:
                rows = view_as_integers(pages)[page_indices, :, layer_index]
                scatter_rows(cache, slots.flatten(), rows.flatten(0, 1))


@dataclass(frozen=True)
class _CopyLayout:
    """The layout of K's or V's tensors, viewed as words."""

    cache_page_shape: tuple[int, ...]  # the cache's own page size, then the shape of a token
    cache_strides: tuple[int, ...]
    buffer_strides: tuple[int, ...]


@triton.jit
def _select_pointer(pointers, index):
    selected = pointers[0]
    for i in tl.static_range(1, len(pointers)):
        selected = tl.where(index == i, pointers[i], selected)
    return selected


@triton.jit
def _get_copy_pointers(
    layers,
    pages,
    first_slot,
    page_index,
    layer_index,
    words,
    layout: tl.constexpr,
    IS_GATHER: tl.constexpr,
):
    """Return the source and the destination of `words` in one layer of one page."""
    SHAPE: tl.constexpr = layout.cache_page_shape
    CACHE_STRIDES: tl.constexpr = layout.cache_strides
    BUFFER_STRIDES: tl.constexpr = layout.buffer_strides
    cache_pointers = _select_pointer(layers, layer_index)
    buffer_pointers = pages + page_index * BUFFER_STRIDES[0]
    buffer_pointers += layer_index.to(tl.int64) * BUFFER_STRIDES[2]
    for dim in tl.static_range(len(layout.cache_page_shape) - 1, 0, -1):
        indices = (words % SHAPE[dim]).to(tl.int64)
        cache_pointers += indices * CACHE_STRIDES[dim + 1]
        buffer_pointers += indices * BUFFER_STRIDES[dim + 2]
        words //= SHAPE[dim]
    tokens = words.to(tl.int64)
    cache_pointers += get_slot_offset(first_slot + tokens, CACHE_STRIDES, SHAPE[0])
    buffer_pointers += tokens * BUFFER_STRIDES[1]
    return (cache_pointers, buffer_pointers) if IS_GATHER else (buffer_pointers, cache_pointers)


@triton.jit
def _load_entry(first_slots, page_indices, strides, entry, IS_SPECULATIVE: tl.constexpr):
    """Return an entry's first slot and page index. A speculative load must not fill L1."""
    entry = tl.cast(entry, tl.int64)
    first_slot = tl.load(first_slots + entry * strides[0], volatile=IS_SPECULATIVE).to(tl.int64)
    page_index = entry
    if page_indices is not None:
        page_index = tl.load(page_indices + entry * strides[1], volatile=IS_SPECULATIVE)
        page_index = page_index.to(tl.int64)
    return first_slot, page_index


@triton.jit(
    do_not_specialize=["tile_count", "slot_count", "page_count"],
    do_not_specialize_on_alignment=["first_slots", "page_indices"],
)
def _copy_pages_kernel(
    k_layers,
    v_layers,
    k_pages,
    v_pages,
    first_slots,
    page_indices,
    index_strides,
    tile_count,
    slot_count,
    page_count,
    K_LAYOUT: tl.constexpr,
    V_LAYOUT: tl.constexpr,
    K_WORD_COUNT: tl.constexpr,
    V_WORD_COUNT: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    IS_GATHER: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    FIRST_WAVE_SIZE: tl.constexpr,
    PDL: tl.constexpr,
):
    """A tile is `BLOCK_SIZE` words of K and of V, in one layer of one page."""
    LAYER_COUNT: tl.constexpr = len(k_layers)
    BLOCKS_PER_LAYER: tl.constexpr = (
        max(K_WORD_COUNT, V_WORD_COUNT) + BLOCK_SIZE - 1
    ) // BLOCK_SIZE
    TILES_PER_PAGE: tl.constexpr = LAYER_COUNT * BLOCKS_PER_LAYER
    max_first_slot = slot_count - PAGE_SIZE
    tile_index = tl.program_id(0)
    if PDL and tile_index < FIRST_WAVE_SIZE:
        # Before the PDL wait the indices may be stale, which only wastes the prefetches.
        first_slot, page_index = _load_entry(
            first_slots,
            page_indices,
            index_strides,
            tile_index // TILES_PER_PAGE,
            IS_SPECULATIVE=True,
        )
        is_valid = (first_slot >= 0) & (first_slot <= max_first_slot)
        is_valid = is_valid & (page_index >= 0) & (page_index < page_count)
        first_word = tile_index // LAYER_COUNT % BLOCKS_PER_LAYER * BLOCK_SIZE
        offsets = first_word + tl.arange(0, BLOCK_SIZE // _WORDS_PER_PREFETCH) * _WORDS_PER_PREFETCH
        layer_index = tile_index % LAYER_COUNT
        k_lines, _k_unused = _get_copy_pointers(
            k_layers, k_pages, first_slot, page_index, layer_index, offsets, K_LAYOUT, IS_GATHER
        )
        prefetch(k_lines, PDL, is_valid & (offsets < K_WORD_COUNT))
        if v_pages is not None:
            v_lines, _v_unused = _get_copy_pointers(
                v_layers, v_pages, first_slot, page_index, layer_index, offsets, V_LAYOUT, IS_GATHER
            )
            prefetch(v_lines, PDL, is_valid & (offsets < V_WORD_COUNT))
    await_inputs(PDL)

    while tile_index < tile_count:
        first_slot, page_index = _load_entry(
            first_slots,
            page_indices,
            index_strides,
            tile_index // TILES_PER_PAGE,
            IS_SPECULATIVE=False,
        )
        is_padding = (first_slot < 0) | (page_index < 0)
        in_bounds = (first_slot <= max_first_slot) & (page_index < page_count)
        tl.device_assert(is_padding | in_bounds, "first_slots or page_indices is out of range")
        is_valid = in_bounds & ~is_padding
        words = tile_index // LAYER_COUNT % BLOCKS_PER_LAYER * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)
        layer_index = tile_index % LAYER_COUNT
        k_source, k_destination = _get_copy_pointers(
            k_layers, k_pages, first_slot, page_index, layer_index, words, K_LAYOUT, IS_GATHER
        )
        k_mask = is_valid & (words < K_WORD_COUNT)
        keys = tl.load(k_source, k_mask)
        if v_pages is not None:
            v_source, v_destination = _get_copy_pointers(
                v_layers, v_pages, first_slot, page_index, layer_index, words, V_LAYOUT, IS_GATHER
            )
            v_mask = is_valid & (words < V_WORD_COUNT)
            tl.store(v_destination, tl.load(v_source, v_mask), v_mask)
        tl.store(k_destination, keys, k_mask)
        tile_index += tl.num_programs(0)


def _flatten_rows(tensor: Tensor, dim: int) -> Tensor:
    """Like `flatten(dim)`, which would change the stride of a single page and so recompile."""
    shape = *tensor.shape[:dim], tensor.shape[dim:].numel()
    return tensor.as_strided(shape, (*tensor.stride()[:dim], 1))


def _view_as_words(
    layers: Sequence[Tensor], pages: Tensor
) -> tuple[tuple[Tensor, ...], Tensor, _CopyLayout]:
    """View K's or V's tensors as the widest words that all of them are aligned to."""
    caches = get_paged_layers(layers, pages)
    # A row that is contiguous on both sides is one range of bytes, whatever its last dimension.
    if caches[0][:1, :1].is_contiguous() and pages[:1, :1, :1].is_contiguous():
        caches = [_flatten_rows(cache, 2) for cache in caches]
        pages = _flatten_rows(pages, 3)
    word_bytes = _MAX_WORD_BYTES
    for tensor in *caches, pages:
        alignment = math.gcd(tensor.storage_offset(), tensor.shape[-1], *tensor.stride()[:-1])
        word_bytes = math.gcd(word_bytes, alignment * tensor.itemsize)

    def view_tensor(tensor: Tensor) -> Tensor:
        dense_rows = tensor.as_strided(tensor.shape, (*tensor.stride()[:-1], 1))
        return dense_rows.view(INTEGER_DTYPES[word_bytes])

    cache_views = tuple(map(view_tensor, caches))
    pages = view_tensor(pages)
    cache = cache_views[0]
    if cache.stride(0) == cache.shape[1] * cache.stride(1):  # a slot's offset needs no division
        cache = cache.flatten(0, 1).unsqueeze(1)
    return cache_views, pages, _CopyLayout(tuple(cache.shape[1:]), cache.stride(), pages.stride())


def launch_page_copy(
    gpu: DeviceProperties,
    out: None,
    k_layers: Sequence[Tensor],
    v_layers: Sequence[Tensor] | None,
    first_slots: Tensor,
    k_pages: Tensor,
    v_pages: Tensor | None,
    page_indices: Tensor | None,
    *,
    is_gather: bool,
) -> Iterator[Launch]:
    page_count, page_size, layer_count = k_pages.shape[:3]
    uses_host_memory = is_on_host(k_pages) or (v_pages is not None and is_on_host(v_pages))
    k_layers, k_pages, k_layout = _view_as_words(k_layers, k_pages)
    k_word_count = page_size * k_pages.shape[3:].numel()
    v_word_count, v_layout = 0, None
    if v_layers is not None and v_pages is not None:
        v_layers, v_pages, v_layout = _view_as_words(v_layers, v_pages)
        v_word_count = page_size * v_pages.shape[3:].numel()
    # For host memory, the fewest programs that saturate an H100's PCIe link. More would only slow
    # down concurrent kernels.
    if not uses_host_memory:
        block_size, max_programs = 2048, None
    elif is_gather:
        block_size, max_programs = 512, 16
    else:
        block_size, max_programs = 1024, 38
    blocks_per_layer = triton.cdiv(max(k_word_count, v_word_count), block_size)
    tile_count = len(first_slots) * layer_count * blocks_per_layer
    page_indices_stride = None if page_indices is None else page_indices.stride(0)
    yield Launch(
        _copy_pages_kernel,
        (min(tile_count, max_programs or tile_count),),
        k_layers=k_layers,
        v_layers=v_layers,
        k_pages=k_pages,
        v_pages=v_pages,
        first_slots=first_slots,
        page_indices=page_indices,
        index_strides=(first_slots.stride(0), page_indices_stride),
        tile_count=tile_count,
        slot_count=k_layers[0].shape[:2].numel(),
        page_count=page_count,
        K_LAYOUT=k_layout,
        V_LAYOUT=v_layout,
        K_WORD_COUNT=k_word_count,
        V_WORD_COUNT=v_word_count,
        PAGE_SIZE=page_size,
        IS_GATHER=is_gather,
        BLOCK_SIZE=block_size,
        FIRST_WAVE_SIZE=4 * gpu.sm_count,
        PDL=not uses_host_memory,
        **DEVICE_ASSERT_OPTIONS,
    )


def _define_page_copy(is_gather: bool) -> Callable[..., None]:
    return define(
        fake.gather_pages if is_gather else fake.scatter_pages,
        reference=functools.partial(run_page_copy_reference, is_gather=is_gather),
        launch=functools.partial(launch_page_copy, is_gather=is_gather),
        inputs=sample_inputs.create_page_copy_inputs,
        samples=sample_inputs.PAGE_COPY_SAMPLES,
        benchmarks=sample_inputs.PAGE_COPY_BENCHMARKS,
        mutates=("k_pages", "v_pages") if is_gather else ("k_layers", "v_layers"),
        exact=True,
        traffic=sample_inputs.count_page_copy_bytes,
    )


_gather_pages = _define_page_copy(is_gather=True)
_scatter_pages = _define_page_copy(is_gather=False)


def _wrap_in_list(layers: Sequence[Tensor] | Tensor | None) -> Sequence[Tensor] | None:
    return [layers] if isinstance(layers, Tensor) else layers


def gather_pages(
    k_layers: Sequence[Tensor] | Tensor,
    v_layers: Sequence[Tensor] | Tensor | None,
    first_slots: Tensor,
    k_pages: Tensor,
    v_pages: Tensor | None,
    page_indices: Tensor | None = None,
) -> None:
    k_list, v_list = _wrap_in_list(k_layers), _wrap_in_list(v_layers)
    _gather_pages(k_list, v_list, first_slots, k_pages, v_pages, page_indices)


def scatter_pages(
    k_layers: Sequence[Tensor] | Tensor,
    v_layers: Sequence[Tensor] | Tensor | None,
    first_slots: Tensor,
    k_pages: Tensor,
    v_pages: Tensor | None,
    page_indices: Tensor | None = None,
) -> None:
    k_list, v_list = _wrap_in_list(k_layers), _wrap_in_list(v_layers)
    _scatter_pages(k_list, v_list, first_slots, k_pages, v_pages, page_indices)


gather_pages.__doc__ = fake.gather_pages.__doc__
scatter_pages.__doc__ = fake.scatter_pages.__doc__
