"""Writing bf16 keys and values into an FP8 cache."""

import functools
import statistics
from collections.abc import Iterator
from typing import Any

import torch

from hotloop.measure.timing import compute_set_count
from suites.case import (
    DEVICE,
    FP8,
    HEAD_DIM,
    KV_HEAD_COUNT,
    PAGE_SIZE,
    TOKEN_NUMEL,
    Case,
    Implementations,
    create_random_bf16,
)
from suites.roofline import copy_tensor

TOKEN_COUNTS = (1, 64, 1024, 16384)


def create_kv_write_cases() -> Iterator[Case]:
    """k, v [sets, tokens, heads, dim] bf16; slots [sets, tokens] int64 (never 0); k_cache,
    v_cache [pages, 16, heads, dim] e4m3; k_scale, v_scale 0-d fp32. A call writes the caches."""
    slot_count = 1 << 18
    shape = slot_count // PAGE_SIZE, PAGE_SIZE, KV_HEAD_COUNT, HEAD_DIM
    cache = [torch.zeros(shape, dtype=FP8, device=DEVICE) for _ in "kv"]
    for token_count in TOKEN_COUNTS:
        traffic_bytes = 2 * token_count * TOKEN_NUMEL * 3
        set_count = compute_set_count(traffic_bytes)
        kv = create_random_bf16(set_count, 2, token_count, KV_HEAD_COUNT, HEAD_DIM)
        slots = (torch.randperm(slot_count - 1, device=DEVICE) + 1).split(token_count)[:set_count]
        case = Case(
            id={"tokens": token_count},
            bytes=traffic_bytes,
            sets=set_count,
            eager=token_count == 1,
            kv=list(kv),
            k=list(kv[:, 0]),
            v=list(kv[:, 1]),
            slots=[set_slots.clone() for set_slots in slots],
            k_cache=cache[0],
            v_cache=cache[1],
            k_scale=torch.tensor(0.5, device=DEVICE),
            v_scale=torch.tensor(0.75, device=DEVICE),
            reset=lambda: [k_or_v_cache.zero_() for k_or_v_cache in cache],
        )
        case.error = functools.partial(compute_kv_write_error, case)
        yield case


def compute_kv_write_error(case: Case, _: Any) -> float:
    """Return the fraction of written bytes that differ from (x.float() / scale).to(e4m3)."""
    mismatch_fractions = []
    for source, cache, scale in (
        (case.k[0], case.k_cache, case.k_scale),
        (case.v[0], case.v_cache, case.v_scale),
    ):
        actual = cache.view(torch.uint8).flatten(0, 1)[case.slots[0]]
        expected = (source.float() / scale).to(FP8).view(torch.uint8)
        mismatch_fractions.append((actual != expected).float().mean().item())
    return statistics.mean(mismatch_fractions)


def write_kv_with_torch(k, v, k_rows, v_rows, slots, k_scale, v_scale) -> None:
    k_rows[slots] = (k.float() / k_scale).clamp(-448, 448).to(FP8)
    v_rows[slots] = (v.float() / v_scale).clamp(-448, 448).to(FP8)


def get_kv_write_implementations(case: Case) -> Implementations:
    from sglang.kernels.ops.kvcache.fused_fp8_qkv_kv_cache import fused_fp8_qkv_kv_cache
    from vllm.v1.attention.ops.triton_reshape_and_cache_flash import triton_reshape_and_cache_flash

    flat_caches = case.k_cache.flatten(0, 1), case.v_cache.flatten(0, 1)
    scales = case.k_scale, case.v_scale
    compiled = torch.compile(write_kv_with_torch, dynamic=False, fullgraph=True)
    out = [torch.empty_like(kv, dtype=FP8) for kv in case.kv]
    return {
        "floor.convert": lambda set_index: copy_tensor(out[set_index], case.kv[set_index]),
        "sglang.cuda": lambda set_index: fused_fp8_qkv_kv_cache(
            None, case.k[set_index], case.v[set_index], *flat_caches, case.slots[set_index], *scales
        ),
        "vllm.triton": lambda set_index: triton_reshape_and_cache_flash(
            case.k[set_index],
            case.v[set_index],
            case.k_cache,
            case.v_cache,
            case.slots[set_index],
            "fp8",
            *scales,
        ),
        "torch.compile": lambda set_index: compiled(
            case.k[set_index], case.v[set_index], *flat_caches, case.slots[set_index], *scales
        ),
        "torch.eager": lambda set_index: write_kv_with_torch(
            case.k[set_index], case.v[set_index], *flat_caches, case.slots[set_index], *scales
        ),
    }
