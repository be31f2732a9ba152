"""Random arguments, test samples and benchmark cases of the attention ops."""

from collections.abc import Sequence
from itertools import accumulate, cycle, islice
from typing import Any

import torch
from torch import Tensor

from hotloop.ops.layers.rotary_sample_inputs import create_rotary_inputs

_FP8: dict[str, Any] = dict(stored=torch.float8_e4m3fn, scales=())
_CACHE_VARIANTS: dict[str, dict[str, Any]] = {"bf16": {}, "fp8": _FP8}
_QWEN: dict[str, Any] = dict(heads=(16, 8), head_size=128)
_DEEPSEEK: dict[str, Any] = dict(heads=16, value_size=512, rotary_size=64)
_ONE_LONG_SEQUENCE: dict[str, Any] = dict(rows=16, seq_lens=(32000, *[200] * 15))


def create_paged_inputs(
    device: torch.device,
    rows: int,
    seq_lens: Sequence[int] = (37, 5, 70),
    query_counts: Sequence[int] | None = None,
    heads: tuple[int, int] = (4, 2),
    head_size: int = 32,
    page_size: int = 16,
    dtype: torch.dtype = torch.bfloat16,
    stored: torch.dtype | None = None,
    scales: tuple[int, ...] | None = None,
    window: int | None = None,
    index_dtype: torch.dtype = torch.int32,
    pool: bool = False,
    padding_rows: int = 0,
) -> tuple[Any, ...]:
    """Return arguments for `rows` sequences, which cycle through `seq_lens` and `query_counts`.

    `heads` counts the query heads and the KV heads. `stored` is the dtype of the caches, and
    `scales` the shape of their scales. `q` is a strided view.
    """
    q_head_count, kv_head_count = heads
    pages_per_sequence = -(-max(seq_lens) // page_size)
    page_count = max(rows, 16) * pages_per_sequence  # the same cache shape for all small batches
    block_table = torch.zeros(rows, pages_per_sequence + 1, dtype=index_dtype, device=device)
    pages = torch.randperm(page_count, device=device)[: rows * pages_per_sequence]
    block_table[:, :-1] = pages.view(rows, pages_per_sequence)
    lengths = torch.tensor(list(islice(cycle(seq_lens), rows)), dtype=index_dtype, device=device)
    token_count, query_starts = rows, None
    if query_counts is not None:
        starts = list(accumulate(islice(cycle(query_counts), rows), initial=0))
        token_count = starts[-1] + padding_rows
        query_starts = torch.tensor(starts, dtype=index_dtype, device=device)
    q = torch.randn(token_count, sum(heads), head_size, dtype=dtype, device=device)
    q = q[:, :q_head_count]

    def create_cache(*pool_shape: int) -> Tensor:
        shape = *pool_shape, page_count, page_size, kv_head_count, head_size
        return torch.randn(shape, dtype=dtype, device=device).to(stored or dtype)

    def create_scale() -> Tensor | None:
        return None if scales is None else torch.rand(scales, device=device) + 0.5

    k_cache = create_cache(2, 2) if pool else create_cache()
    v_cache = None if pool else create_cache()
    return (
        q,
        k_cache,
        v_cache,
        block_table,
        lengths,
        query_starts,
        None,  # scale
        create_scale(),
        create_scale(),
        window,
        1 if pool else None,  # layer
    )


def create_mla_inputs(
    device: torch.device,
    rows: int,
    heads: int = 4,
    value_size: int = 32,
    rotary_size: int = 16,
    **options: Any,
) -> tuple[Any, ...]:
    """Return arguments of `mla_attention`. `options` are those of `create_paged_inputs`."""
    head_size = value_size + rotary_size
    q, cache, _, block_table, seq_lens, query_starts, _, cache_scale, _, _, layer = (
        create_paged_inputs(device, rows, heads=(heads, 1), head_size=head_size, **options)
    )
    if layer is not None:
        cache = cache[:, :1].clone()
    scale = head_size**-0.5
    return q, cache, block_table, seq_lens, value_size, scale, query_starts, cache_scale, layer


def create_mla_write_inputs(
    device: torch.device,
    rows: int,
    weight_shape: tuple[int, int, int] = (2, 32, 16),
    rotary_size: int = 16,
    dtype: torch.dtype = torch.bfloat16,
    fp8: bool = False,
    pool: bool = False,
) -> tuple[Any, ...]:
    """Return arguments of `mla_write_kv`, whose `q` and `kv` are views of one projection."""

    def create_normal(*shape: int) -> Tensor:
        return torch.randn(shape, dtype=dtype, device=device)

    head_count, latent_size, nope_size = weight_shape
    q_size = head_count * (nope_size + rotary_size)
    kv_size = latent_size + rotary_size
    q, kv = create_normal(rows, q_size + kv_size).split([q_size, kv_size], 1)
    page_size = 4
    page_count = max(rows // page_size + 1, 17)
    pool_shape = (2, 1) if pool else ()
    cache = create_normal(*pool_shape, page_count, page_size, 1, kv_size)
    slots = torch.randperm(page_count * page_size, device=device)[:rows].clone()
    slots[2::5] = -1
    key_weight = create_normal(*weight_shape) / nope_size**0.5
    norm_weight = create_normal(latent_size)
    _, _, positions, cos_sin, _ = create_rotary_inputs(device, rows, head_size=rotary_size)
    return (
        q.view(rows, head_count, nope_size + rotary_size),
        kv,
        key_weight,
        norm_weight,
        positions,
        cos_sin,
        cache.to(torch.float8_e4m3fn) if fp8 else cache,
        slots,
        torch.full((1,), 0.004, device=device) if fp8 else None,  # cache_scale
        1 if pool else None,  # layer
        torch.zeros((), dtype=torch.int64, device=device) if fp8 else None,  # saturated
        1e-5,  # eps
        not pool,  # settled
    )


def _count_bytes(q: Tensor, seq_lens: Tensor, *caches: Tensor) -> int:
    """Count the queries, an output of the same size, and each used token of each cache once."""
    token_bytes = sum(cache.shape[-2:].numel() * cache.itemsize for cache in caches)
    return 2 * q.numel() * q.itemsize + int(seq_lens.sum()) * token_bytes


def count_paged_bytes(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor | None,
    block_table: Tensor,
    seq_lens: Tensor,
    *_: Any,
) -> int:
    return _count_bytes(q, seq_lens, k_cache, k_cache if v_cache is None else v_cache)


def count_mla_bytes(
    q: Tensor, cache: Tensor, block_table: Tensor, seq_lens: Tensor, *_: Any
) -> int:
    return _count_bytes(q, seq_lens, cache)


PAGED_SAMPLES: dict[str, dict[str, Any]] = {
    "typical": dict(rows=3),
    "empty": dict(rows=0),
    "fp8_padded_pool": dict(
        rows=3, seq_lens=(70, 0, 1), pool=True, stored=torch.float8_e4m3fn, scales=(2,)
    ),
    "mixed_padded": dict(
        rows=4, seq_lens=(70, 9, 0, 20), query_counts=(35, 1, 0, 20), padding_rows=2
    ),
    "odd_fp32_window": dict(
        rows=2,
        query_counts=(7, 1),
        heads=(3, 1),
        head_size=20,
        page_size=3,
        dtype=torch.float32,
        window=4,
        index_dtype=torch.int64,
    ),
}
PAGED_BENCHMARKS: dict[str, dict[str, Any]] = {
    **{
        f"{name}_{rows}x{seq_len}": dict(rows=rows, seq_lens=(seq_len,), **_QWEN, **variant)
        for name, variant in _CACHE_VARIANTS.items()
        for rows, seq_len in ((1, 512), (1, 16384), (64, 1024))
    },
    **{
        f"prefill_{seq_len}": dict(rows=1, seq_lens=(seq_len,), query_counts=(seq_len,), **_QWEN)
        for seq_len in (512, 8192)
    },
    "3x32000_14+2x80_fp16": dict(
        rows=3, seq_lens=(32000,), heads=(14, 2), head_size=80, dtype=torch.float16
    ),
    "1x32000_among_15x200": _ONE_LONG_SEQUENCE | _QWEN,
    "prefill_700_at_9000_beside_15x200": dict(
        rows=16, seq_lens=(9000, *[200] * 15), query_counts=(700, *[1] * 15), **_QWEN
    ),
}

MLA_SAMPLES: dict[str, dict[str, Any]] = {
    "typical": dict(rows=3),
    "empty": dict(rows=0),
    "fp8_mixed_pool": dict(rows=3, seq_lens=(40, 0, 9), query_counts=(20, 0, 1), pool=True, **_FP8),
    "odd_fp32": dict(rows=2, heads=3, value_size=20, rotary_size=6, dtype=torch.float32),
}
MLA_BENCHMARKS: dict[str, dict[str, Any]] = {
    **{
        f"{name}_{rows}x{seq_len}": dict(rows=rows, seq_lens=(seq_len,), **_DEEPSEEK, **variant)
        for name, variant in _CACHE_VARIANTS.items()
        for rows, seq_len in ((1, 512), (64, 1024))
    },
    "prefill_2048": dict(rows=1, seq_lens=(2048,), query_counts=(2048,), **_DEEPSEEK),
    "1x32000_among_15x200_fp16": dict(dtype=torch.float16, **_ONE_LONG_SEQUENCE, **_DEEPSEEK),
}

MLA_WRITE_SAMPLES: dict[str, dict[str, Any]] = {
    "typical": dict(rows=5),
    "empty": dict(rows=0),
    "fp8_pool": dict(rows=3, fp8=True, pool=True),
    "prefill": dict(rows=66, weight_shape=(32, 32, 16)),
    "odd_fp32": dict(rows=35, weight_shape=(3, 137, 21), rotary_size=6, dtype=torch.float32),
}
MLA_WRITE_BENCHMARKS: dict[str, dict[str, Any]] = {
    **{
        f"{rows}x16x576": dict(rows=rows, weight_shape=(16, 512, 128), rotary_size=64)
        for rows in (1, 64, 4096)
    },
    "200x5x576_fp16_fp8": dict(
        rows=200, weight_shape=(5, 512, 128), rotary_size=64, fp8=True, dtype=torch.float16
    ),
}
