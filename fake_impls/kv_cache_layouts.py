"""The layouts of a KV cache and its scales, for every op that reads or writes one."""

from collections.abc import Sequence

import torch
from torch import Tensor

from hotloop.fake_impls.checks import FLOATS, check

FLOAT8 = (torch.float8_e4m3fn, torch.float8_e5m2)
CACHE_DTYPES = (*FLOAT8, *FLOATS)


def get_layer_caches(
    k_cache: Tensor, v_cache: Tensor | None, layer: int | None
) -> tuple[Tensor, Tensor | None]:
    """Return the caches as given, or with `layer`, views of the pool. A latent cache has no V."""
    if layer is None:
        return k_cache, v_cache
    return k_cache[layer, 0], k_cache[layer, 1] if k_cache.shape[1] == 2 else None


def get_paged_layers(layers: Sequence[Tensor], pages: Tensor) -> list[Tensor]:
    """Return each layer of `pages` [n, page_size, layers, ...] as a cache [pages, page_size, ...].

    `layers` may be one tensor with layers first. A [slots, ...] cache gets a page size of 1.
    """
    layer_count = pages.shape[2]
    if len(layers) == 1 and (layer_count > 1 or layers[0].dim() == pages.dim()):
        layers = layers[0].unbind()
    return [cache.unsqueeze(1) if cache.dim() == pages.dim() - 2 else cache for cache in layers]


def check_caches(
    k_cache: Tensor, v_cache: Tensor | None, layer: int | None, device: torch.device
) -> tuple[Tensor, Tensor | None]:
    """Check the caches and return `get_layer_caches` of them. K and V may differ in head size."""
    if layer is not None:
        if v_cache is not None:
            raise ValueError("v_cache must be None with layer, as k_cache is then the whole pool")
        if k_cache.dim() != 6 or not 1 <= k_cache.shape[1] <= 2:
            raise ValueError(
                "with layer, k_cache must have shape [layers, 2, pages, page_size, H, D] "
                f"(1 instead of 2 for a latent cache), got {list(k_cache.shape)}"
            )
        if not 0 <= layer < k_cache.shape[0]:
            raise IndexError(f"layer must be in [0, {k_cache.shape[0]}), got {layer}")
    k_cache, v_cache = get_layer_caches(k_cache, v_cache, layer)
    if k_cache.dim() not in (3, 4):
        raise ValueError(
            "k_cache must have shape [slots, H, D] or [pages, page_size, H, D], "
            f"got {list(k_cache.shape)}"
        )
    check("k_cache", k_cache, None, CACHE_DTYPES, device)
    check("v_cache", v_cache, (*k_cache.shape[:-1], "D"), CACHE_DTYPES, device)
    return k_cache, v_cache


def check_writable(name: str, tensor: Tensor | None) -> None:
    """Reject an expanded tensor, in which several elements share one address."""
    if tensor is None or tensor.numel() == 0:
        return
    dimensions = zip(tensor.shape, tensor.stride(), strict=True)
    if any(stride == 0 and size > 1 for size, stride in dimensions):
        raise ValueError(
            f"{name} is written, so it must not be expanded, got strides {tensor.stride()}"
        )


def check_scale(name: str, scale: Tensor | None, cache: Tensor | None) -> None:
    """A scale is None, one element, or one value per head. `cache` is from `check_caches`."""
    if scale is None:
        return
    if cache is None:
        raise ValueError(f"{name} must be None, as there is no cache for it to scale")
    check(name, scale, None, (*FLOATS, torch.float64), cache.device)
    head_count = cache.shape[-2]
    if not (scale.dim() == 1 and scale.shape[0] == head_count) and scale.numel() != 1:
        raise ValueError(
            f"{name} must have one element or shape [{head_count}], got {list(scale.shape)}"
        )


def check_counter(name: str, counter: Tensor | None, device: torch.device) -> None:
    check(name, counter, None, (torch.int64,), device)
    if counter is not None and counter.numel() != 1:
        raise ValueError(f"{name} must have one element, got shape {list(counter.shape)}")
