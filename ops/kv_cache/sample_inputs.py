"""Random arguments, test samples and benchmark cases of the KV cache ops."""

from typing import Any

import torch
from torch import Tensor

_PAGE_SIZE = 16
_UNUSED_PAGE_COUNT = 3


def create_write_inputs(
    device: torch.device,
    rows: int,
    heads: int = 2,
    head_size: int = 32,
    dtype: torch.dtype = torch.bfloat16,
    stored: torch.dtype = torch.float8_e4m3fn,
    slot_count: int = 128,
    form: str = "paged",
    scales: tuple[int, ...] | None = (),
    index_dtype: torch.dtype = torch.int64,
    padded: bool = False,
    fused: bool = False,
    counted: bool = False,
) -> tuple[Any, ...]:
    """Return arguments of `write_kv`.

    `stored` is the dtype of the caches, `scales` the shape of their scales, and `form` their
    layout: "paged", "flat", "latent" or "pool". With `fused`, K and V are views of one projection.
    With `counted`, there is a saturation counter.
    """

    def create_cache(*pool_shape: int) -> Tensor:
        slot_shape = (slot_count,) if form == "flat" else (slot_count // _PAGE_SIZE, _PAGE_SIZE)
        return torch.zeros(*pool_shape, *slot_shape, heads, head_size, dtype=stored, device=device)

    def create_scale() -> Tensor | None:
        return None if scales is None else torch.rand(scales, device=device) / 100 + 0.002

    k = torch.randn(rows, heads, head_size, dtype=dtype, device=device)
    v = torch.randn_like(k)
    if fused:
        _, k, v = torch.cat([k, k, v], dim=1).flatten(1).tensor_split(3, dim=1)
    slots = torch.randperm(slot_count, dtype=index_dtype, device=device)[:rows].clone()
    if padded:
        slots[::2] = -1
    saturated = torch.zeros((), dtype=torch.int64, device=device) if counted else None
    if form == "latent":
        return k, None, create_cache(), None, slots, create_scale(), None, None, saturated
    if form == "pool":
        return k, v, create_cache(3, 2), None, slots, create_scale(), create_scale(), 1, saturated
    k_cache, v_cache = create_cache(), create_cache()
    return k, v, k_cache, v_cache, slots, create_scale(), create_scale(), None, saturated


def create_page_copy_inputs(
    device: torch.device,
    rows: int,
    layer_count: int = 2,
    page_size: int = 4,
    row_shape: tuple[int, ...] = (2, 8),
    dtype: torch.dtype = torch.bfloat16,
    page_count: int = 80,
    form: str = "paged",
    index_dtype: torch.dtype = torch.int64,
    indexed: bool = False,
    padded: bool = False,
) -> tuple[Any, ...]:
    """Return arguments of `gather_pages` and `scatter_pages` for `rows` of `page_count` pages.

    `form` is the layout of the caches: "paged", "flat", "stacked", "latent", or "head_first" for
    strided rows. With `indexed`, there are `page_indices`.
    """
    buffer_page_count = rows + _UNUSED_PAGE_COUNT if indexed else rows

    def create_random(*shape: int) -> Tensor:
        return torch.empty(shape, dtype=torch.int8, device=device).random_(1, 100).to(dtype)

    def create_layers_and_pages() -> tuple[list[Tensor], Tensor]:
        slot_shape = (page_count * page_size,) if form == "flat" else (page_count, page_size)
        if form == "stacked":
            layers = [create_random(layer_count, *slot_shape, *row_shape)]
        else:
            layers = [create_random(*slot_shape, *row_shape) for _ in range(layer_count)]
        if form == "head_first":
            layers = [cache.transpose(1, 2).contiguous().transpose(1, 2) for cache in layers]
        return layers, create_random(buffer_page_count, page_size, layer_count, *row_shape)

    def sample_indices(limit: int) -> Tensor:
        return torch.randperm(limit, dtype=index_dtype, device=device)[:rows].clone()

    k_layers, k_pages = create_layers_and_pages()
    v_layers, v_pages = (None, None) if form == "latent" else create_layers_and_pages()
    first_slots = sample_indices(page_count) * page_size
    if padded:
        first_slots[::2] = -1
    page_indices = sample_indices(buffer_page_count) if indexed else None
    return k_layers, v_layers, first_slots, k_pages, v_pages, page_indices


def count_write_bytes(k: Tensor, v: Tensor | None, k_cache: Tensor, *_: Any) -> int:
    tensor_count = 1 if v is None else 2
    return tensor_count * k.numel() * (k.itemsize + k_cache.itemsize)


def count_page_copy_bytes(
    k_layers: Any,
    v_layers: Any,
    first_slots: Tensor,
    k_pages: Tensor,
    v_pages: Tensor | None,
    *_: Any,
) -> int:
    return 2 * (k_pages.nbytes + (0 if v_pages is None else v_pages.nbytes))


WRITE_SAMPLES: dict[str, dict[str, Any]] = {
    "typical": dict(rows=5),
    "empty": dict(rows=0),
    "bf16_unscaled_flat": dict(rows=1, stored=torch.bfloat16, scales=None, form="flat"),
    "per_head_padded_counted": dict(
        rows=6, heads=3, scales=(3,), index_dtype=torch.int32, padded=True, fused=True, counted=True
    ),
    "odd_e5m2_pool": dict(
        rows=3, head_size=21, dtype=torch.float16, stored=torch.float8_e5m2, form="pool"
    ),
    "latent": dict(rows=3, heads=1, head_size=576, dtype=torch.float32, scales=(1,), form="latent"),
}
WRITE_BENCHMARKS: dict[str, dict[str, Any]] = {
    **{
        f"{rows}x8x128": dict(rows=rows, heads=8, head_size=128, slot_count=max(2 * rows, 1024))
        for rows in (1, 64, 1024, 16384)
    },
    "777x3x80_strided_fp16": dict(
        rows=777, heads=3, head_size=80, slot_count=2048, fused=True, dtype=torch.float16
    ),
}

PAGE_COPY_SAMPLES: dict[str, dict[str, Any]] = {
    "typical": dict(rows=3),
    "empty": dict(rows=0),
    "fp8_stacked_indexed_padded": dict(
        rows=4, dtype=torch.float8_e4m3fn, form="stacked", indexed=True, padded=True
    ),
    "odd_rows_flat": dict(
        rows=2,
        layer_count=3,
        row_shape=(3, 7),
        dtype=torch.uint8,
        form="flat",
        index_dtype=torch.int32,
    ),
    "head_first": dict(rows=2, dtype=torch.float32, form="head_first"),
    "latent": dict(rows=1, row_shape=(1, 576), page_count=4, form="latent"),
}
PAGE_COPY_BENCHMARKS: dict[str, dict[str, Any]] = {
    **{
        f"{rows}_pages": dict(
            rows=rows, layer_count=28, page_size=16, row_shape=(8, 128), page_count=2 * rows
        )
        for rows in (1, 32, 512)
    },
    "77_odd_pages_fp8": dict(
        rows=77,
        layer_count=5,
        page_size=12,
        row_shape=(3, 80),
        page_count=200,
        dtype=torch.float8_e4m3fn,
    ),
}
