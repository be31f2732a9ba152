"""Contracts of the ops that write KV caches and copy their pages."""

from collections.abc import Sequence

from torch import Tensor

from hotloop.fake_impls.checks import FLOATS, INDICES, check, check_dense_rows
from hotloop.fake_impls.kv_cache_layouts import (
    check_caches,
    check_counter,
    check_scale,
    check_writable,
    get_paged_layers,
)


def write_kv(
    k: Tensor,
    v: Tensor | None,
    k_cache: Tensor,
    v_cache: Tensor | None,
    slots: Tensor,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
    layer: int | None = None,
    saturated: Tensor | None = None,
) -> None:
    """Store row `t` of `k` and `v`, each [T, H, D] or [T, H * D], in slot `slots[t]` of its cache.

    The stored value is `float32(x) / scale`, rounded to nearest even. An FP8 cache saturates, and
    `saturated`, an int64 counter, grows by the number of values beyond its range. In any other
    cache such a value becomes infinite.
    A negative slot is padding. With `layer`, `k_cache` is a whole pool and `v_cache` is None.
    For a latent cache `v` and `v_cache` are None.
    """
    device = k_cache.device
    k_cache, v_cache = check_caches(k_cache, v_cache, layer, device)
    if (v is None) != (v_cache is None):
        raise ValueError("v must be given if there is a V cache, and None if there is not")
    check("slots", slots, ("T",), INDICES, device)
    for name, rows, cache, scale in ("k", k, k_cache, k_scale), ("v", v, v_cache, v_scale):
        check_scale(f"{name}_scale", scale, cache)
        check_writable(f"{name}_cache", cache)
        if rows is not None and cache is not None:
            head_count, head_size = cache.shape[-2:]
            row_shape = (head_count * head_size,) if rows.dim() == 2 else (head_count, head_size)
            check(name, rows, (slots.shape[0], *row_shape), FLOATS, device)
    check_counter("saturated", saturated, device)


def gather_pages(
    k_layers: Sequence[Tensor],
    v_layers: Sequence[Tensor] | None,
    first_slots: Tensor,
    k_pages: Tensor,
    v_pages: Tensor | None,
    page_indices: Tensor | None = None,
) -> None:
    """Copy slot `first_slots[i] + t` of layer `l` to `k_pages[i, t, l]`, and the same for V.

    `k_layers` has a cache per layer, or is one tensor with layers first. `k_pages` is
    [n, page_size, layers, ...], on the device or in pinned host memory. With `page_indices`, page
    `page_indices[i]` is used instead of page `i`. A negative first slot or page index is padding.
    For a latent cache both V arguments are None.
    """
    _check_page_copy(k_layers, v_layers, first_slots, k_pages, v_pages, page_indices)
    check_writable("k_pages", k_pages)
    check_writable("v_pages", v_pages)


def scatter_pages(
    k_layers: Sequence[Tensor],
    v_layers: Sequence[Tensor] | None,
    first_slots: Tensor,
    k_pages: Tensor,
    v_pages: Tensor | None,
    page_indices: Tensor | None = None,
) -> None:
    """The reverse of `gather_pages`: copy the pages into the layers."""
    _check_page_copy(k_layers, v_layers, first_slots, k_pages, v_pages, page_indices)
    for name, layers in ("k_layers", k_layers), ("v_layers", v_layers):
        for cache in layers or ():
            check_writable(name, cache)


def _check_page_copy(
    k_layers: Sequence[Tensor],
    v_layers: Sequence[Tensor] | None,
    first_slots: Tensor,
    k_pages: Tensor,
    v_pages: Tensor | None,
    page_indices: Tensor | None,
) -> None:
    k_cache = _check_layers_and_pages("k", k_layers, k_pages)
    if (v_layers is None) != (v_pages is None):
        raise ValueError("v_layers and v_pages must both be given, or both be None")
    if v_layers is not None and v_pages is not None:
        v_cache = _check_layers_and_pages("v", v_layers, v_pages)
        check("v_pages", v_pages, (*k_pages.shape[:3], *v_pages.shape[3:]))
        check("v_layers", v_cache, (*k_cache.shape[:2], *v_cache.shape[2:]), None, k_cache.device)
    entry_count = k_pages.shape[0] if page_indices is None else "n"
    check("first_slots", first_slots, (entry_count,), INDICES, k_cache.device)
    check("page_indices", page_indices, first_slots.shape, INDICES, k_cache.device)


def _is_pinned(tensor: Tensor) -> bool:
    """A fake tensor, whose storage is on the meta device, passes: the real call checks again."""
    return tensor.is_cpu and (tensor.untyped_storage().device.type == "meta" or tensor.is_pinned())


def _check_layers_and_pages(prefix: str, layers: Sequence[Tensor], pages: Tensor) -> Tensor:
    """Check K's or V's arguments, and return the paged view of the first layer."""
    layers_name = f"{prefix}_layers"
    pages_name = f"{prefix}_pages"
    if pages.dim() < 4:
        raise ValueError(
            f"{pages_name} must have shape [n, page_size, layers, ...], got {list(pages.shape)}"
        )
    caches = get_paged_layers(layers, pages) if layers and layers[0].dim() else []
    if not caches or len(caches) != pages.shape[2]:
        raise ValueError(f"{layers_name} must hold the {pages.shape[2]} layers of {pages_name}")
    first_cache = caches[0]
    if first_cache.dtype != pages.dtype:
        raise TypeError(
            f"{layers_name} has dtype {first_cache.dtype}, but {pages_name} has {pages.dtype}"
        )
    if first_cache.shape[2:] != pages.shape[3:]:
        raise ValueError(
            f"{layers_name} must hold caches [slots, ...] or [pages, page_size, ...] that end in "
            f"{list(pages.shape[3:])}, as {pages_name} does, got {list(layers[0].shape)}"
        )
    for cache in caches[1:]:
        check(layers_name, cache, first_cache.shape, (first_cache.dtype,), first_cache.device)
        dimensions = zip(first_cache.shape, first_cache.stride(), cache.stride(), strict=True)
        if any(expected != actual and size > 1 for size, expected, actual in dimensions):
            raise ValueError(f"all of {layers_name} must have the same strides")
    check_dense_rows(layers_name, first_cache)
    check_dense_rows(pages_name, pages)
    device = first_cache.device
    if pages.device != device and pages.numel() and not (first_cache.is_cuda and _is_pinned(pages)):
        raise ValueError(
            f"{pages_name} must be on {device}, as {layers_name} is, or in pinned host memory"
        )
    return first_cache
