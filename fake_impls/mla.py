"""Contracts of the projections before and after `mla_attention`."""

from torch import Tensor

from hotloop.fake_impls.attention import MAX_LATENT_EXTRA, MAX_LATENT_SIZE
from hotloop.fake_impls.checks import FLOATS, INDICES, check, check_dense_rows
from hotloop.fake_impls.kv_cache_layouts import (
    CACHE_DTYPES,
    check_caches,
    check_counter,
    check_scale,
    check_writable,
)
from hotloop.fake_impls.layers import rope


def _check_head_weight(name: str, weight: Tensor, x: Tensor, k: int | str) -> None:
    check(name, weight, (x.shape[1], "N", k), (x.dtype,), x.device)
    check_dense_rows(name, weight)
    if 0 in weight.shape or max(weight.shape[1:]) > MAX_LATENT_SIZE:
        raise ValueError(
            f"{name} must hold matrices of 1 to {MAX_LATENT_SIZE} rows and columns, "
            f"got {list(weight.shape)}"
        )


def head_linear(x: Tensor, weight: Tensor, settled: bool = False) -> Tensor:
    """Return `y[t, h] = x[t, h] @ weight[h].T` for `x` [T, H, K] and `weight` [H, N, K].

    `settled` is as in `fused_linear`.
    """
    check("x", x, ("T", "H", "K"), FLOATS)
    check_dense_rows("x", x)
    _check_head_weight("weight", weight, x, x.shape[2])
    return x.new_empty(x.shape[0], x.shape[1], weight.shape[1])


def mla_write_kv(
    q: Tensor,
    kv: Tensor,
    key_weight: Tensor,
    norm_weight: Tensor,
    positions: Tensor,
    cos_sin: Tensor,
    cache: Tensor,
    slots: Tensor,
    cache_scale: Tensor | None = None,
    layer: int | None = None,
    saturated: Tensor | None = None,
    eps: float = 1e-6,
    settled: bool = False,
) -> Tensor:
    """Write a latent cache, and return the queries [T, H, L + R] of `mla_attention`.

    `q` is [T, H, D + R] and `kv` [T, L + R]. The last R values of each go through an interleaved
    `rope`. The first D of a query go through `head_linear` with `key_weight` [H, L, D], and the
    first L of `kv` through `rms_norm`. `kv` is then stored as by `write_kv`.
    """
    check("q", q, ("T", "H", "D + R"), FLOATS)
    _check_head_weight("key_weight", key_weight, q, "D")
    token_count, head_count, head_size = q.shape
    _, latent_size, nope_size = key_weight.shape
    rotary_size = head_size - nope_size
    if not 0 < rotary_size <= MAX_LATENT_EXTRA:
        raise ValueError(
            f"key_weight must have 1 to {MAX_LATENT_EXTRA} columns fewer than q's head size "
            f"{head_size}, got {nope_size}"
        )
    kv_size = latent_size + rotary_size
    check("kv", kv, (token_count, kv_size), (q.dtype,), q.device)
    check("norm_weight", norm_weight, (latent_size,), FLOATS, q.device)
    for name, tensor in ("kv", kv), ("norm_weight", norm_weight):
        check_dense_rows(name, tensor)
    rope(q[:, :, nope_size:], kv[:, None, latent_size:], positions, cos_sin)
    check("cache", cache, None, CACHE_DTYPES, q.device)
    k_cache, v_cache = check_caches(cache, None, layer, q.device)
    if v_cache is not None or k_cache.shape[-2] != 1 or k_cache.shape[-1] != kv_size:
        raise ValueError(
            f"cache must hold one head of size {kv_size} and no V, got {list(cache.shape)}"
        )
    check_writable("cache", k_cache)
    check("slots", slots, (token_count,), INDICES, q.device)
    check_scale("cache_scale", cache_scale, k_cache)
    check_counter("saturated", saturated, q.device)
    return q.new_empty(token_count, head_count, kv_size)
